"""Applies the limit rules to the rows of a sizing report, so that every format shows the sizes of the patch."""

import dataclasses
from itertools import groupby

from msgspec.structs import replace

from trimtab.analysis.sizing_report import SizingReportRow
from trimtab.api.autoscaling import DEFAULT_CONTAINER_POLICY
from trimtab.api.objects import RESOURCES, Container, PodSpec, ResourceName
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.constraints import SizingConstraints, fit_to_targets
from trimtab.autoscaling.cpu_limit_probe import build_cpu_limit_probe
from trimtab.autoscaling.policy import check_unnamed_hpa
from trimtab.autoscaling.targets import ResourceTarget
from trimtab.cluster.pod_resources import RESOURCE_DISPLAY_NAMES, format_resource_amount


def apply_limit_rules(rows: list[SizingReportRow]) -> list[SizingReportRow]:
    """Return `rows`, which must be grouped by workload, with limits set.

    Removed containers and those with unknown limits are unchanged.
    """
    return [row for _, group in groupby(rows, key=lambda row: row.workload) for row in _fit_workload(list(group))]


def _fit_workload(rows: list[SizingReportRow]) -> list[SizingReportRow]:
    rows_with_limits = [row for row in rows if row.config.are_limits_known and not row.is_removed]
    if not rows_with_limits:
        return rows
    spec = PodSpec(tuple(map(_build_container, rows_with_limits)))
    targets = {
        (row.recommendation.container, resource): _build_resource_target(row, resource)
        for row in rows_with_limits
        for resource in RESOURCES
    }
    result = fit_to_targets(spec, targets, SizingConstraints(()))
    containers = {container.name: container for container in result.spec.containers}
    return [
        _update_row(row, containers[name], [result.refusals.get((name, resource)) for resource in RESOURCES])
        if (name := row.recommendation.container) in containers
        else row
        for row in rows
    ]


def _build_container(row: SizingReportRow) -> Container:
    return Container(row.recommendation.container, row.config.requests, row.config.limits)


def _build_resource_target(row: SizingReportRow, resource: ResourceName) -> ResourceTarget:
    target = row.get_recommended_request(resource)
    skip_reason = check_unnamed_hpa(row.config.hpa_resources, resource)
    probe = build_cpu_limit_probe(row.recommendation) if resource == "cpu" and not skip_reason else None
    return ResourceTarget(
        amount=target,
        lower_bound=target,
        upper_bound=target,
        recommendation=row.recommendation,
        policy=DEFAULT_CONTAINER_POLICY,
        measured=row.recommendation,
        skip_reason=skip_reason,
        cpu_limit_probe=probe if probe and probe.is_applicable_to(_build_container(row)) else None,
    )


def _update_row(row: SizingReportRow, container: Container, refusals: list[Refusal | None]) -> SizingReportRow:
    target, upstream_target, reasons = row.recommendation.target, row.upstream_target, []
    for resource, refusal in zip(RESOURCES, refusals, strict=True):
        request, limit = container.requests.get_amount(resource), container.limits.get_amount(resource)
        if request is not None and request != row.get_recommended_request(resource):
            target = target.replace_amount(resource, request)
            upstream_target = upstream_target and upstream_target.replace_amount(resource, request)
            # The reason of a `guaranteed` refusal names a field of a VPA object, which a report does not have.
            if request == limit and (refusal is None or refusal.code in ("guaranteed", "hpa")):
                reasons.append(
                    f"the pod is Guaranteed, so the {RESOURCE_DISPLAY_NAMES[resource]} request equals its limit"
                )
            elif refusal:
                reasons.append(refusal.reason)
        if limit != row.config.limits.get_amount(resource):
            reasons.append(
                f"the {RESOURCE_DISPLAY_NAMES[resource]} limit rises to {format_resource_amount(resource, limit)}"
            )
    recommendation = replace(row.recommendation, target=target, reason="; ".join([*reasons, row.recommendation.reason]))
    return dataclasses.replace(
        row, recommendation=recommendation, upstream_target=upstream_target, limits=container.limits
    )
