"""Loads the cluster and the policy for `trimtab plan`."""

from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.analysis.cluster_plan import build_placeholder_owners
from trimtab.api.cluster_scoped import PersistentVolume
from trimtab.api.objects import Pod
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.plugin_arguments import LowNodeUtilizationArguments
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
from trimtab.errors import InvalidInputError
from trimtab.files.reader import get_display_name, read_utf8
from trimtab.kube.dump import ClusterDump, read_dump
from trimtab.settings import Settings
from trimtab.units import MIB
from trimtab_console.formatters import format_count

KUBECTL_GET = (
    "kubectl get nodes,namespaces,priorityclasses,pv,pvc,pods,deployments,replicasets,statefulsets,services,pdb"
    ",quota,limits,csinodes -A -o json"
)
_PLACEHOLDER_EFFECT = "replacements are assumed to match the running pods"
_MISSING_KIND_EFFECTS = {
    "ReplicaSet": _PLACEHOLDER_EFFECT,
    "StatefulSet": _PLACEHOLDER_EFFECT,
    "Deployment": "a rollout in progress may not be detected",
    "PodDisruptionBudget": "no PDB was checked",
    "PersistentVolumeClaim": "pods with claims are not moved",
    "PersistentVolume": "pods with claims are not moved",
    "CSINode": "volume attachment limits were not checked",
    "Namespace": "namespaces' labels and exemptions were not checked",
    "Service": "the scheduler's default constraints may count too many pods",
    "ResourceQuota": "no quota was checked",
    "LimitRange": "no LimitRange was applied to replacements",
}


class LoadedCluster(NamedTuple):
    view: ClusterView
    notes: list[str]
    missing_kinds: list[str]


def load_policy(path: str | None, settings: Settings) -> DeschedulerPolicy:
    text = None if path is None else read_utf8(path, MIB).decode()
    try:
        policy = resolve_descheduler_policy(replace(settings, policy=text))
    except InvalidInputError as error:
        raise InvalidInputError(f"{get_display_name(path or '')}: {error}") from error
    assert policy is not None
    return policy


def list_usage_notes(policy: DeschedulerPolicy) -> list[str]:
    """Return a note if a profile compares measured usage, which only a running evictor has."""
    arguments = (profile.arguments for profile in policy.profiles)
    sources = {item.metrics_source for item in arguments if isinstance(item, LowNodeUtilizationArguments)}
    return [
        f"LowNodeUtilization compares usage from {source}, which plan does not read, so it shows no move of that"
        " profile and no consolidation; trimtab run --dry-run does"
        for source in sorted(filter(None, sources))
    ]


def load_cluster_from_files(paths: list[str], policy: DeschedulerPolicy) -> LoadedCluster:
    dump = read_dump(paths, includes_status_details=policy.reads_status_details)
    if missing_kinds := [kind for kind in ("Node", "Pod") if kind not in dump.kinds]:
        display_names = ", ".join(map(get_display_name, paths))
        raise InvalidInputError(
            f"{display_names}: no {' or '.join(missing_kinds)} objects; make the dump with: {KUBECTL_GET}"
        )
    cluster = _build_cluster(dump)
    if namespace_count := dump.cluster_info_namespace_count:
        cluster.notes.append(
            f"the cluster-info dump covers {format_count(namespace_count, 'namespace')}; unless it was made with -A,"
            " other pods are missing, so the nodes' free capacity is overestimated"
        )
    if cluster.missing_kinds:
        cluster.notes.append(f"if the cluster has such objects, make the dump with: {KUBECTL_GET}")
    return cluster


def load_cluster_from_api(
    kubeconfig: Path | None, context: str | None, workload_kinds: list[str], policy: DeschedulerPolicy
) -> LoadedCluster:
    """Read all namespaces, even if the plan covers only one, since all pods consume node capacity."""
    import asyncio

    from trimtab.kube.client import open_kube_client
    from trimtab.kube.listing import list_cluster
    from trimtab.telemetry import configure_logging

    configure_logging("warning")  # Otherwise the client's warnings would go to standard output.

    async def read_cluster() -> ClusterDump:
        async with open_kube_client(kubeconfig, context) as kube:
            return await list_cluster(
                kube, workload_kinds=workload_kinds, includes_status_details=policy.reads_status_details
            )

    return _build_cluster(asyncio.run(read_cluster()))


def _build_cluster(dump: ClusterDump) -> LoadedCluster:
    missing_kinds = [kind for kind in _list_required_kinds(dump) if kind not in dump.kinds]
    placeholders = build_placeholder_owners(dump.objects, dump.kinds)
    other_kinds = sorted({placeholder.kind for placeholder in placeholders}.difference(missing_kinds))
    notes = [
        *dump.warnings,
        *(f"no {kind} objects were read, so {_PLACEHOLDER_EFFECT}" for kind in other_kinds),
        *(f"no {kind} objects were read, so {_MISSING_KIND_EFFECTS[kind]}" for kind in missing_kinds),
    ]
    return LoadedCluster(
        ClusterView.from_objects([*dump.objects, *placeholders]),
        notes,
        missing_kinds,
    )


def _list_required_kinds(dump: ClusterDump) -> list[str]:
    """Return the kinds that could affect the plan for the pods in `dump`."""
    pods = [kube_object for kube_object in dump.objects if isinstance(kube_object, Pod)]
    required_kinds = {"PodDisruptionBudget", "Namespace"} | {pod.owner.kind for pod in pods if pod.owner}
    if dump.cluster_info_namespace_count:  # In other dumps, their absence usually means that there are none.
        required_kinds |= {"ResourceQuota", "LimitRange"}
    if any("pod-template-hash" in pod.labels for pod in pods):
        required_kinds.add("Deployment")
    if any(pod.pvc_names for pod in pods):
        required_kinds |= {"PersistentVolumeClaim", "PersistentVolume"}
    if any(isinstance(kube_object, PersistentVolume) and kube_object.csi_driver for kube_object in dump.objects):
        required_kinds.add("CSINode")
    if any(pod.owner and not pod.spec.topology_spread_constraints for pod in pods):
        required_kinds.add("Service")
    return [kind for kind in _MISSING_KIND_EFFECTS if kind in required_kinds]
