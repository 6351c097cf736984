"""Which series of the model a workload's samples go to.

The Jobs of a group use the group's series. A DaemonSet has its own, for the busiest node, and one set per node type,
whose key is the workload's key followed by `/TYPE`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import WorkloadId, get_base_kind
from trimtab.cluster.sizing_groups import UNKNOWN_NODE_TYPE, get_daemon_node_type, get_group_id
from trimtab.cluster.view import ClusterView
from trimtab.sizing.model import InstanceKey, SizingModel
from trimtab.sizing.table import IntArray
from trimtab.sizing.usage import UsageColumns


def format_workload_key(workload: WorkloadId) -> str:
    """Return the key of `workload` in the model."""
    return "/".join(workload)


@lru_cache(maxsize=65536)
def parse_workload_key(key: str) -> WorkloadId:
    """Return the workload of `key`, without any node type."""
    namespace, _, kind_and_name = key.partition("/")
    kind, _, name = kind_and_name.partition("/")
    return WorkloadId(namespace, kind, name.partition("/")[0])


def is_node_type_key(key: str) -> bool:
    return key.count("/") > 2


def get_history_key(model: SizingModel, view: ClusterView, workload: WorkloadId) -> str:
    """Return the key of the series of `workload`. A Job keeps its own if it has any, or a VPA object names it."""
    key, group = format_workload_key(workload), get_group_id(workload)
    if group is workload or key in model.workloads:
        return key
    is_targeted = view.get_namespace(workload.namespace).find_autoscalers(VerticalPodAutoscaler, workload)
    return key if is_targeted else format_workload_key(group)


class NodeTypeIndex:
    """The keys of each DaemonSet's node types. It is built on first use, and valid until the model gains a series."""

    def __init__(self, model: SizingModel) -> None:
        self._model = model
        self._keys: dict[WorkloadId, dict[str, str]] | None = None

    def get_keys(self, workload: WorkloadId) -> dict[str, str]:
        """Return the keys of `workload` by node type."""
        if get_base_kind(workload.kind) != "DaemonSet":
            return {}
        if self._keys is None:
            self._keys = {}
            for key in sorted(key for key in self._model.workloads if "/DaemonSet" in key and is_node_type_key(key)):
                self._keys.setdefault(parse_workload_key(key), {})[key.split("/", 3)[3]] = key
        return self._keys.get(workload, {})


def get_node_type_key(view: ClusterView, workload_key: str, pod_name: str) -> str | None:
    """Return the key of the node type of a DaemonSet's pod, if `view` has the pod and its node."""
    pod = view.get_namespace(parse_workload_key(workload_key).namespace).pods.get(pod_name)
    node_type = get_daemon_node_type(view, pod) if pod else ""
    return f"{workload_key}/{node_type}" if node_type not in ("", UNKNOWN_NODE_TYPE) else None


def find_node_type_instances(
    view: ClusterView, keys: Sequence[InstanceKey], workload_keys: Iterable[str]
) -> tuple[IntArray, list[InstanceKey]]:
    """Return the indexes of the DaemonSet instances in `keys`, and the key of each under its node type."""
    daemon_keys = {key for key in workload_keys if get_base_kind(parse_workload_key(key).kind) == "DaemonSet"}
    indexes, type_instances = [], []
    for index, (workload_key, pod_name, container_name) in enumerate(keys if daemon_keys else ()):
        if workload_key in daemon_keys and (type_key := get_node_type_key(view, workload_key, pod_name)):
            indexes.append(index)
            type_instances.append((type_key, pod_name, container_name))
    return np.array(indexes, np.int64), type_instances


def select_node_type_usage(view: ClusterView, usage: UsageColumns) -> UsageColumns | None:
    """Return the rows of `usage` that belong to a current DaemonSet pod, keyed by its node type."""
    key_indexes, keys = find_node_type_instances(view, usage.keys, {key[0] for key in usage.keys})
    new_indexes = np.full(len(usage.keys), -1)
    new_indexes[key_indexes] = np.arange(len(keys))
    instance = new_indexes[usage.instance]
    if not (is_selected := instance >= 0).any():
        return None
    columns = {name: column[is_selected] for name, column in vars(usage).items() if isinstance(column, np.ndarray)}
    return replace(usage, **columns | {"keys": keys, "instance": instance[is_selected]})  # type: ignore[arg-type]
