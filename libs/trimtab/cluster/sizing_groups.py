"""The pods that are sized alike where that is not one whole workload: a group of Jobs, and a DaemonSet's node type."""

import re
from functools import lru_cache

from trimtab.api.cluster_scoped import Node
from trimtab.api.labels import INSTANCE_TYPE_LABEL
from trimtab.api.objects import Pod, Workload, WorkloadId, get_base_kind
from trimtab.cluster.view import ClusterView
from trimtab.units import GIB

RANDOM_CHARACTER = "[bcdfghjklmnpqrstvwxz2456789]"  # Kubernetes generates names without vowels.
UNKNOWN_NODE_TYPE = "?"
_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_RANDOM_SEGMENT_PATTERN = re.compile(rf"{RANDOM_CHARACTER}{{5,}}|[0-9a-f]{{6,}}|.*[0-9][a-z].*")


@lru_cache(maxsize=8192)
def mask_run_id(name: str) -> str:
    """Replace the counters, dates, hashes and random suffixes in `name` with `*`."""
    first_segment, *segments = _UUID_PATTERN.sub("*", name).split("-")
    segments = ["*" if _RANDOM_SEGMENT_PATTERN.fullmatch(segment) else segment for segment in segments]
    masked_name = "-".join(re.sub(r"[0-9]+$", "*", segment) for segment in (first_segment, *segments))
    return re.sub(r"\*([-.]?\*)+", "*", masked_name)


def get_group_id(workload: WorkloadId) -> WorkloadId:
    """Return the group of a Job whose name contains a run ID, such as `export-*`. Any other workload is its own."""
    return workload._replace(name=mask_run_id(workload.name)) if get_base_kind(workload.kind) == "Job" else workload


def is_job_group(workload: WorkloadId) -> bool:
    return "*" in workload.name


def list_group_members(view: ClusterView, group: WorkloadId) -> list[WorkloadId]:
    """Return the workloads in `view` for which `get_group_id` returns `group`, oldest first."""
    if not is_job_group(group):
        return [group]
    namespace = view.get_namespace(group.namespace)
    jobs = [
        job
        for job in namespace.by_kind.get(group.kind, {}).values()
        if isinstance(job, Workload) and job.owner is None and mask_run_id(job.name) == group.name
    ]
    return [group._replace(name=job.name) for job in sorted(jobs, key=lambda job: (job.created_s, job.name))]


def list_group_pods(view: ClusterView, group: WorkloadId) -> list[Pod]:
    return [pod for workload in list_group_members(view, group) for pod in view.list_workload_pods(workload)]


def is_daemon_pod(pod: Pod) -> bool:
    return pod.owner is not None and pod.owner.base_kind == "DaemonSet"


def find_daemon_node(view: ClusterView, pod: Pod) -> Node | None:
    """Return the node of a DaemonSet's pod. Until the pod is bound, the controller names it in its node affinity."""
    if pod.node:
        return view.nodes.get(pod.node)
    node_names = (
        requirement.values[0]
        for term in pod.spec.required_node_affinity or ()
        for requirement in term.match_fields
        if (requirement.key, requirement.operator, len(requirement.values)) == ("metadata.name", "In", 1)
    )
    return view.nodes.get(next(node_names, ""))


def get_daemon_node_type(view: ClusterView, pod: Pod) -> str:
    """Return the instance type of the node of a DaemonSet's pod, else the node's size. It is "" for any other pod."""
    if not is_daemon_pod(pod):
        return ""
    if (node := find_daemon_node(view, pod)) is None:
        return UNKNOWN_NODE_TYPE
    instance_type = node.labels.get(INSTANCE_TYPE_LABEL, "")
    # k3s and RKE2 put their own name in the label, whatever the machine is.
    if instance_type not in ("", "k3s", "rke2"):
        return instance_type
    return f"{round(node.allocatable.get('cpu', 0) / 1000)}cpu-{round(node.allocatable.get('memory', 0) / GIB)}Gi"
