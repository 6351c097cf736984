"""Buffers `metrics` records into batches, because the model's cost is mostly per batch."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress

import numpy as np

from trimtab.api.objects import WorkloadId
from trimtab.api.records import OomKill, UsageBatch
from trimtab.cluster.pod_resources import get_running_spec
from trimtab.cluster.sizing_groups import get_group_id
from trimtab.cluster.view import ClusterView
from trimtab.sizing.model import InstanceKey, SizingModel
from trimtab.sizing.table import FloatArray
from trimtab.units import DAY_S
from trimtab_recommender.history_keys import find_node_type_instances, get_history_key, parse_workload_key

# A future sample would make all later ones appear out of order; one from 1970 would fake a long history.
CLOCK_SKEW_S = 300
_MAX_SAMPLE_AGE_S = 400 * DAY_S


def _get_cpu_limit(view: ClusterView, key: InstanceKey) -> float:
    """Return the CPU limit of the instance `key`, as `SizingModel.resolve_cpu_limits` specifies."""
    workload, pod_name, container_name = key
    pod = view.get_namespace(parse_workload_key(workload).namespace).pods.get(pod_name)
    if pod is None:
        return 0
    limits = (
        container.limits.cpu_millicores
        for container in get_running_spec(pod).containers
        if container.name == container_name
    )
    return next(limits, None) or np.nan


def _route_samples(
    model: SizingModel, view: ClusterView, workload_keys: list[str], keys: list[InstanceKey], columns: list[FloatArray]
) -> tuple[list[InstanceKey], list[FloatArray]]:
    """Move the rows of Jobs to their groups, and copy those of DaemonSets to their node types."""
    group_keys = {key: get_history_key(model, view, parse_workload_key(key)) for key in workload_keys if "/Job" in key}
    if group_keys:
        keys = [(group_keys[key[0]], *key[1:]) if key[0] in group_keys else key for key in keys]
    indexes, type_keys = find_node_type_instances(view, keys, (key for key in workload_keys if "/DaemonSet" in key))
    if not type_keys:
        return keys, columns
    return keys + type_keys, [np.concatenate((column, column[indexes])) for column in columns]


class SampleBuffer:
    def __init__(self) -> None:
        self._clear_samples()

    def __len__(self) -> int:
        return len(self.keys)

    def add_record(self, body: UsageBatch | OomKill, sent_s: float) -> None:
        if isinstance(body, OomKill):
            self._oom_kills[len(self.keys)] = body
            _, kind, name = body.workload
            columns = [f"{kind}/{name}"], [body.pod], [body.container], [body.killed_s], [np.nan], [np.nan]
            body = UsageBatch(body.workload.namespace, *columns)
        workload_keys = {name: f"{body.namespace}/{name}" for name in dict.fromkeys(body.workloads)}
        self.workloads.update(dict.fromkeys(workload_keys.values()))
        self.keys += zip(map(workload_keys.__getitem__, body.workloads), body.pods, body.containers, strict=True)
        self._times_s += body.times_s
        self._sent_s += [sent_s] * len(body.pods)
        self._cpu_millicores += body.cpu_millicores
        self._memory_bytes += body.memory_bytes

    def flush_to_model(
        self, model: SizingModel, view: ClusterView, apply_tuning: Callable[[Iterable[WorkloadId]], None]
    ) -> None:
        """Add the buffered samples to `model`, first calling `apply_tuning` with the workloads of new series."""
        columns = self._times_s, self._sent_s, self._cpu_millicores, self._memory_bytes
        times_s, sent_s, cpu, memory = (np.fromiter(column, np.float64, len(column)) for column in columns)
        requests, limits = np.full(len(self), np.nan), np.zeros(len(self))
        for index, oom_kill in self._oom_kills.items():
            # A pod evicted by the kubelet never reached its limit, which may be many times its demand.
            requests[index], limits[index] = oom_kill.request_bytes, 0 if oom_kill.evicted else oom_kill.limit_bytes
        keys, values = self.keys, [times_s, cpu, memory, requests, limits]
        workload_keys = list(self.workloads)
        self._clear_samples()
        has_valid_time = (times_s <= sent_s + CLOCK_SKEW_S) & (times_s > sent_s - _MAX_SAMPLE_AGE_S)
        if not has_valid_time.all():
            keys, values = list(compress(keys, has_valid_time)), [column[has_valid_time] for column in values]
        keys, values = _route_samples(model, view, workload_keys, keys, values)
        instances = model.get_or_add_instances(keys)
        is_new_series = np.isinf(model.series_metadata["last_s"][model.get_series_indexes(instances)])
        if is_new_series.any():
            new_keys = {key[0] for key in compress(keys, is_new_series)}
            new_groups = {get_group_id(parse_workload_key(key)) for key in new_keys}
            apply_tuning(
                workload for workload in map(parse_workload_key, workload_keys) if get_group_id(workload) in new_groups
            )
        model.resolve_cpu_limits(instances, partial(_get_cpu_limit, view))
        model.add_samples(instances, *values)

    def _clear_samples(self) -> None:
        self.keys: list[InstanceKey] = []
        self.workloads: dict[str, None] = {}
        self._times_s: list[float] = []
        self._sent_s: list[float] = []
        self._cpu_millicores: list[float] = []
        self._memory_bytes: list[float] = []
        self._oom_kills: dict[int, OomKill] = {}
