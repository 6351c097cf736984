"""Decides which rows of a sizing report are in a pod template.

Kustomize fails on a patch for a missing workload. For a missing container it adds one without an image, which the API
server rejects.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from trimtab.analysis.sizing_report import SizingReportRow, get_container_name, parse_workload_name
from trimtab.api.objects import PodSpec, Workload, WorkloadId

# Sidecars that the webhooks of service meshes, secret stores, telemetry agents and cloud providers inject.
_INJECTED_NAME_PATTERN = re.compile(
    r"(istio|linkerd|azwi|queue)-proxy|linkerd-debug|envoy|(envoy|consul|kuma|gke-gcsfuse)-sidecar|consul-dataplane"
    r"|daprd|(vault|jaeger|traffic|cloudwatch)-agent|otc-container|xray-daemon|telegraf|csql-.+"
)
_MIN_SHARING_WORKLOADS = 3

NameAndImage = tuple[str, str]
SelectedRows = tuple[list[SizingReportRow], list[str]]  # With a message for each omission.


def select_rows_by_manifests(
    rows: list[SizingReportRow], manifests: Iterable[Workload], namespace: str
) -> SelectedRows:
    """Keep the rows whose container is in `manifests`, and take its role from there."""
    templates: dict[WorkloadId, PodSpec | None] = {
        WorkloadId(manifest.namespace, manifest.kind, manifest.name): manifest.template
        for manifest in manifests
        if manifest.owner is None  # A controller would revert the patch.
    }
    selected_rows, omissions = [], []
    for row in rows:
        workload, name = parse_workload_name(row.workload, namespace or "default"), get_container_name(row)
        if (template := templates.get(workload)) is None:
            omissions.append(f"{row.workload}: it is not in --manifests, or a controller owns it")
        elif container := next((container for container in template.containers if container.name == name), None):
            config = replace(row.config, role=container.role, is_workload_guessed=False)
            selected_rows.append(replace(row, config=config))
        else:
            omissions.append(f"{_describe_row(row)}: it is not in the pod template")
    return selected_rows, list(dict.fromkeys(omissions))


def select_rows_by_usage(rows: list[SizingReportRow]) -> SelectedRows:
    """Omit deleted workloads, removed containers, and containers that a webhook may have injected."""
    omissions = [f"{row.workload}: it was deleted" for row in rows if row.config.is_workload_deleted]
    omissions += [f"{_describe_row(row)}: the latest samples do not include it" for row in rows if row.is_removed]
    rows = [row for row in rows if not (row.is_removed or row.config.is_workload_deleted)]
    for find_suspects, cause in (
        (_find_known_sidecars, "a webhook usually injects it"),
        (_find_shared_sidecars, "several workloads have it, so a webhook may inject it"),
    ):
        suspects = find_suspects(rows)
        # A template has at least one regular container, such as the `istio-proxy` of a gateway.
        workloads = {row.workload for row in rows if row.config.role == "app" and _get_identity(row) not in suspects}
        remaining_rows = []
        for row in rows:
            if _get_identity(row) in suspects and (row.workload in workloads or row.config.role != "app"):
                omissions.append(f"{_describe_row(row)}: {cause}; if it is in the pod template, pass --manifests")
            else:
                remaining_rows.append(row)
        rows = remaining_rows
    return rows, list(dict.fromkeys(omissions))


def _find_known_sidecars(rows: list[SizingReportRow]) -> set[NameAndImage]:
    return {_get_identity(row) for row in rows if _INJECTED_NAME_PATTERN.fullmatch(row.recommendation.container)}


def _find_shared_sidecars(rows: list[SizingReportRow]) -> set[NameAndImage]:
    """Return the containers that several workloads have, and none as its only regular container."""
    app_rows = [row for row in rows if row.config.role == "app"]
    container_counts = Counter(row.workload for row in app_rows)
    main_containers = {_get_identity(row) for row in app_rows if container_counts[row.workload] == 1}
    workload_counts = Counter(map(_get_identity, rows))
    return {
        identity for identity, count in workload_counts.items() if count >= _MIN_SHARING_WORKLOADS
    } - main_containers


def _get_identity(row: SizingReportRow) -> NameAndImage:
    return row.recommendation.container, row.config.image


def _describe_row(row: SizingReportRow) -> str:
    return f"{row.workload}, container {get_container_name(row)}"
