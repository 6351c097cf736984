"""Integrates the requests of all workloads over time, at a cost per change and not per workload and second."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trimtab.analysis.accounting.day_accumulator import CLUSTER_ROW, DayAccumulator, RowKey
from trimtab.analysis.accounting.dirty_workloads import list_own_pods
from trimtab.analysis.accounting.events import build_row_key
from trimtab.api.objects import WorkloadId
from trimtab.api.totals import TotalsColumn
from trimtab.autoscaling.accounting import compute_past_requests, group_pods, is_sized
from trimtab.autoscaling.forecast import SizeForecaster, is_batch_pod
from trimtab.cluster.sizing_groups import get_group_id
from trimtab.cluster.view import ClusterView
from trimtab.sizing.table import FloatArray
from trimtab.units import MIB
from trimtab.workqueue import WorkQueue

_PODS_PER_BATCH = 6000
_WORKLOAD_COST_IN_PODS = 20


class _Rate(NamedTuple):
    """What one workload adds to its row each second."""

    row: RowKey
    amounts: FloatArray
    batch_group: str  # Set only for pods that run to completion.


class RequestIntegrator:
    def __init__(self, view: ClusterView, forecaster: SizeForecaster) -> None:
        self._view, self._forecaster = view, forecaster
        self.rates: dict[WorkloadId, _Rate] = {}
        self.dirty_workloads = WorkQueue[WorkloadId]()
        self.start_s: float | None = None  # Of the open interval.
        self._changed_s: dict[WorkloadId, float] = {}  # For the rates that began after `start_s`.
        self._ended: dict[tuple[RowKey, str], FloatArray] = {}  # The integrals of the rates that ended after it.

    def open_interval(self, start_s: float | None) -> None:
        """Discard the open interval, and begin the next at `start_s`, if that is given."""
        self.start_s, self._changed_s, self._ended = start_s, {}, {}

    def refresh_batch(self, now_s: float) -> None:
        """Recompute the rates of dirty workloads until about `_PODS_PER_BATCH` pods have been read."""
        cost = 0.0
        while self.dirty_workloads and cost < _PODS_PER_BATCH:
            workload = self.dirty_workloads.pop_oldest_key()
            if (old_rate := self.rates.pop(workload, None)) and self.start_s is not None:
                key = old_rate.row, old_rate.batch_group
                duration_s = now_s - self._changed_s.pop(workload, self.start_s)
                self._ended[key] = self._ended.get(key, 0) + old_rate.amounts * duration_s
            cost += _WORKLOAD_COST_IN_PODS
            if rate := self._compute_rate(workload):
                self.rates[workload], self._changed_s[workload] = rate, now_s
                cost += _get_pod_amount(rate.amounts)

    def discard_deleted_workloads(self) -> None:
        """Forget the dirty workloads that have no pods. No interval may be open."""
        for workload in list(self.dirty_workloads):
            if not self._view.list_workload_pods(workload):
                self.dirty_workloads.discard_key(workload)
                self.rates.pop(workload, None)

    def close_interval(self, accumulator: DayAccumulator, end_s: float) -> None:
        """Add the open interval up to `end_s` to `accumulator`, and begin the next."""
        assert self.start_s is not None, "close_interval was called without an open interval"
        for row, batch_group, amounts in self._iter_integrals(self.start_s, end_s):
            accumulator.add_amounts(row, amounts)
            if batch_group:
                run_time_s = accumulator.batch_pod_s.get(batch_group, 0) + _get_pod_amount(amounts)
                accumulator.batch_pod_s[batch_group] = run_time_s
        accumulator.covered_s += end_s - self.start_s
        accumulator.sampled_until_s = end_s
        self.open_interval(end_s)

    def _iter_integrals(self, start_s: float, end_s: float) -> Iterator[tuple[RowKey, str, FloatArray]]:
        for (row, batch_group), amounts in self._ended.items():
            yield row, batch_group, amounts
        for workload, rate in self.rates.items():
            yield rate.row, rate.batch_group, rate.amounts * (end_s - self._changed_s.get(workload, start_s))
        nodes, amounts = self._view.nodes.values(), np.zeros(len(TotalsColumn))
        amounts[TotalsColumn.NODE_S] = len(nodes)
        amounts[TotalsColumn.ALLOCATABLE_MILLICORE_S] = sum(node.allocatable.get("cpu", 0) for node in nodes)
        amounts[TotalsColumn.ALLOCATABLE_MIB_S] = sum(node.allocatable.get("memory", 0) for node in nodes) / MIB
        yield CLUSTER_ROW, "", amounts * (end_s - start_s)

    def _compute_rate(self, workload: WorkloadId) -> _Rate | None:
        if not (pods := [pod for pod in list_own_pods(self._view, workload) if pod.node and pod.is_active]):
            return None
        groups = group_pods(self._view, self._forecaster, workload, pods)
        original, actual = compute_past_requests(self._forecaster, workload, groups)
        sized_count = sum(group.pod_count for group in groups if is_sized(group))
        amounts = np.zeros(len(TotalsColumn))
        amounts[TotalsColumn.ORIGINAL_MILLICORE_S] = original.cpu_millicores
        amounts[TotalsColumn.ORIGINAL_MIB_S] = original.memory_bytes / MIB
        amounts[TotalsColumn.ACTUAL_MILLICORE_S] = actual.cpu_millicores
        amounts[TotalsColumn.ACTUAL_MIB_S] = actual.memory_bytes / MIB
        amounts[TotalsColumn.UNSIZED_POD_S] = len(pods) - sized_count
        amounts[TotalsColumn.SIZED_POD_S] = sized_count
        batch_group = "/".join(get_group_id(workload)) if is_batch_pod(pods[0]) else ""
        return _Rate(build_row_key(self._view, workload), amounts, batch_group)


def _get_pod_amount(amounts: FloatArray) -> float:
    return float(amounts[TotalsColumn.UNSIZED_POD_S] + amounts[TotalsColumn.SIZED_POD_S])
