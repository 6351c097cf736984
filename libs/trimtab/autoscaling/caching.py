"""Single-entry caching. Callers evaluate the replicas of a workload consecutively, so one entry is enough."""

from collections.abc import Callable
from typing import Generic, TypeVar, TypeVarTuple

from trimtab.api.objects import Pod
from trimtab.cluster.view import ClusterView

Value = TypeVar("Value")
Arguments = TypeVarTuple("Arguments")


class LastValueCache(Generic[Value]):
    """The most recently computed value. Keys are compared for equality, so they need not be hashable."""

    __slots__ = ("_key", "_value")
    _value: Value

    def __init__(self) -> None:
        self._key = object()

    def get_or_compute_value(self, key: object, compute: Callable[[*Arguments], Value], *args: *Arguments) -> Value:
        """Return `compute(*args)`, unless `key` equals the previous key. `key` must cover all that `compute` reads."""
        if key != self._key:
            self._value = compute(*args)
            self._key = key
        return self._value


def get_replica_key(view: ClusterView, pod: Pod) -> object:
    """Return a key shared by pods of one workload that match the same selectors, until `view` changes."""
    owner = pod.owner if pod.owner and pod.owner.kind != "Node" else pod.name
    return view.revision, pod.namespace, owner, pod.labels
