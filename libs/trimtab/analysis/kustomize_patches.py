"""Renders a sizing report as Kustomize strategic-merge patches. The output is deterministic."""

from itertools import groupby
from typing import Any

import yaml

from trimtab.analysis.sizing_report import SizingReportRow, get_container_name, parse_workload_name
from trimtab.api.hpa import HpaAlternative, HpaScaling
from trimtab.api.objects import RESOURCES, ResourceName, WorkloadId
from trimtab.autoscaling.hpa.description import describe_alternative
from trimtab.autoscaling.policy import check_unnamed_hpa
from trimtab.formatting.text import escape_unprintable
from trimtab.units import MIB, format_cpu, format_memory

_KEDA_HPA_PREFIX = "keda-hpa-"
# The template of a Job or a bare pod cannot be changed, and Kustomize cannot merge into the lists of a custom kind.
_POD_SPEC_PATHS = {
    "Deployment": ("apps/v1", ("template", "spec")),
    "StatefulSet": ("apps/v1", ("template", "spec")),
    "DaemonSet": ("apps/v1", ("template", "spec")),
    "ReplicaSet": ("apps/v1", ("template", "spec")),
    "ReplicationController": ("v1", ("template", "spec")),
    "CronJob": ("batch/v1", ("jobTemplate", "spec", "template", "spec")),
}


def build_kustomize_patches(rows: list[SizingReportRow], namespace: str) -> tuple[str, list[str]]:
    """Return the YAML, and a message for each omission."""
    documents, offers, all_omissions = [], [], []
    for name, group in groupby(rows, key=lambda row: row.workload):
        workload, workload_rows = parse_workload_name(name, namespace), list(group)
        if all(row.config.is_workload_guessed for row in workload_rows):
            all_omissions.append(f"{name}: its kind and name are guessed from pod names; install kube-state-metrics")
            continue
        if workload.kind not in _POD_SPEC_PATHS:
            all_omissions.append(f"{name}: a {workload.kind} cannot be patched this way")
            continue
        container_lists: dict[str, list[dict[str, Any]]] = {}
        for row in workload_rows:
            container = get_container_name(row)
            resources, omissions = _build_resources(row)
            all_omissions += [f"{name}, container {container}: {omission}" for omission in omissions]
            if resources:
                container_lists.setdefault(_get_list_field(row), []).append({"name": container, "resources": resources})
        if container_lists:
            documents.append(_build_patch_document(workload, container_lists))
            if (plan := workload_rows[0].hpa_plan) and plan.alternative:
                offers.append(_format_alternative(workload, workload_rows, plan.scaling, plan.alternative))
    return _dump_documents(documents) + "".join(offers), all_omissions


def _format_alternative(
    workload: WorkloadId, rows: list[SizingReportRow], scaling: HpaScaling, alternative: HpaAlternative
) -> str:
    """Return the patches of `alternative` as comments, since the HPA may not be in the kustomization."""
    hpa_name = rows[0].config.hpa_name or workload.name
    spec: dict[str, Any] = {}
    if alternative.scaling.min_replicas != scaling.min_replicas:
        spec["minReplicas"] = alternative.scaling.min_replicas
    if alternative.scaling.cpu_targets != scaling.cpu_targets:
        target = {"type": "Utilization", "averageUtilization": alternative.scaling.get_target_percent("")}
        spec["metrics"] = [{"type": "Resource", "resource": {"name": "cpu", "target": target}}]
    container_lists: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        resources = {"requests": {"cpu": format_cpu(alternative.requests[row.recommendation.container])}}
        container_lists.setdefault(_get_list_field(row), []).append(
            {"name": get_container_name(row), "resources": resources}
        )
    documents = [_build_patch_document(workload, container_lists)]
    advice = f"{workload.kind} {workload.name}: {describe_alternative(scaling, alternative)}."
    if hpa_name.startswith(_KEDA_HPA_PREFIX):  # KEDA reverts any edit to its HPA.
        advice += " Change its ScaledObject, and uncomment this patch."
    else:
        metadata = documents[0]["metadata"] | {"name": hpa_name}
        documents.append(
            {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata, "spec": spec}
        )
        advice += " To accept, uncomment both patches."
    lines = _dump_documents(documents).splitlines()
    return f"## {escape_unprintable(advice)}\n" + "".join(f"# {line}\n" for line in lines)


def _dump_documents(documents: list[dict[str, Any]]) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return str(yaml.dump_all(documents, Dumper=dumper, sort_keys=False, explicit_start=True))


def _get_list_field(row: SizingReportRow) -> str:
    return "containers" if row.config.role == "app" else "initContainers"


def _build_patch_document(workload: WorkloadId, body: dict[str, Any]) -> dict[str, Any]:
    api_version, path = _POD_SPEC_PATHS[workload.kind]
    for field in reversed(path):
        body = {field: body}
    metadata = {"name": workload.name} | ({"namespace": workload.namespace} if workload.namespace else {})
    return {"apiVersion": api_version, "kind": workload.kind, "metadata": metadata, "spec": body}


def _build_resources(row: SizingReportRow) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return a container's `resources`, and the cause of each omission.

    Unchanged limits are included, so that replacing an earlier patch file does not revert a limit that it raised.
    """
    resources: dict[str, dict[str, str]] = {}
    omissions = []
    for resource in RESOURCES:
        request, limit = _round_request(row, resource), row.limits.get_amount(resource)
        if omission := _check_request(row, resource, request):
            omissions.append(omission)
        else:
            resources.setdefault("requests", {})[resource] = _format_quantity(resource, request)
            if not row.config.are_limits_known and request > (row.get_current_request(resource) or 0):
                omissions.append(f"the {resource} limit is unknown; if one is set, it must be at least the new request")
        if limit is not None:
            resources.setdefault("limits", {})[resource] = _format_quantity(resource, limit)
    return resources, omissions


def _check_request(row: SizingReportRow, resource: ResourceName, request: int) -> str | None:
    """Return why a patch must not set `request`, or `None` if it may."""
    current, subject = row.get_current_request(resource), f"the {resource} request"
    if resource == "cpu" and row.hpa_plan:
        return None
    refusal = check_unnamed_hpa(row.config.hpa_resources, resource)
    if refusal and (current is None or request == current):
        return f"{subject} stays, since {refusal.reason}"
    if current is None and not row.recommendation.can_scale_down:
        return f"{subject} is unknown, and there is too little data to lower it"
    if current is None and resource == "cpu" and row.is_throttled:
        return f"{subject} is unknown, and must not fall while the container is throttled"
    if current is None and resource == "cpu" and not row.config.has_cpu_samples:
        return f"{subject} is unknown, and there are no CPU samples"
    return None


def _round_request(row: SizingReportRow, resource: ResourceName) -> int:
    """Round memory up to whole MiB, but not past the limit, nor past a current request that is sufficient."""
    request = row.get_recommended_request(resource)
    if resource == "cpu":
        return request
    bounds = (-(-request // MIB) * MIB, row.get_current_request(resource), row.limits.get_amount(resource))
    return min(bound for bound in bounds if bound is not None and bound >= request)


def _format_quantity(resource: ResourceName, amount: int) -> str:
    return format_cpu(amount) if resource == "cpu" else format_memory(amount)
