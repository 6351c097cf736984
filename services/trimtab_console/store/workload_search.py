"""Finds workloads by the names of their pods, and workloads that have no pods."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from trimtab.api.objects import Workload, WorkloadId
from trimtab.cluster.view import ClusterView

MAX_DELETED_PODS = 20_000


class DeletedPodIndex:
    """The workloads of the most recently deleted pods."""

    def __init__(self) -> None:
        self.workloads: OrderedDict[tuple[str, str], WorkloadId] = OrderedDict()  # by namespace and pod name

    def add_pod(self, pod_name: str, workload: WorkloadId) -> None:
        key = (workload.namespace, pod_name)
        self.workloads[key] = workload
        self.workloads.move_to_end(key)
        if len(self.workloads) > MAX_DELETED_PODS:
            self.workloads.popitem(last=False)


def find_pod_workloads(
    view: ClusterView, deleted_pods: DeletedPodIndex, text: str, *, matches_substring: bool
) -> set[WorkloadId]:
    """Return the workloads of the live or deleted pods that `text` names, as `NAME`, `pod/NAME` or `NAMESPACE/NAME`."""
    prefix, _, pod_name = text.rpartition("/")
    if not pod_name:
        return set()
    workloads = set()
    is_any_namespace = prefix in ("", "po", "pod", "pods")
    for namespace in view.namespaces.values() if is_any_namespace else (view.get_namespace(prefix),):
        pods = namespace.pods
        names: Iterable[str] = (name for name in pods if pod_name in name) if matches_substring else (pod_name,)
        workloads |= {view.get_workload_id(pods[name]) for name in names if name in pods}
    return workloads | {
        workload
        for (namespace_name, name), workload in deleted_pods.workloads.items()
        if (pod_name in name if matches_substring else pod_name == name)
        and (is_any_namespace or prefix == namespace_name)
    }


def iter_top_level_workloads(view: ClusterView) -> Iterator[WorkloadId]:
    for namespace in view.namespaces.values():
        for objects in namespace.by_kind.values():
            if isinstance(next(iter(objects.values()), None), Workload):
                for item in objects.values():
                    if isinstance(item, Workload) and item.owner is None:
                        yield WorkloadId(item.namespace, item.kind, item.name)
