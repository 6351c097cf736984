"""The only writer of `DailyTotals`. It runs beside the evictor, under the evictor's lease."""

from trimtab.analysis.accounting import events
from trimtab.analysis.accounting.day_accumulator import (
    DayAccumulator,
    TotalsEvent,
    build_event_id,
    is_event_counted,
)
from trimtab.analysis.accounting.dirty_workloads import list_affected_workloads
from trimtab.analysis.accounting.request_integrator import RequestIntegrator
from trimtab.analysis.accounting.totals_table import DailyTotalsTable
from trimtab.api.objects import Pod
from trimtab.api.records import Action, DailyTotals, Recommendation, Record, WorkloadBaseline
from trimtab.api.topics import Topic
from trimtab.api.totals import TotalsColumn
from trimtab.autoscaling.accounting import group_pods, is_sized
from trimtab.autoscaling.forecast import SizeForecaster
from trimtab.cluster.pod_requests import is_workload_pod
from trimtab.cluster.view import Change
from trimtab.descheduling.plugin_arguments import HighNodeUtilizationArguments
from trimtab.stream.processor import Processor, ProcessorContext
from trimtab.units import DAY_S, HOUR_S

_TICK_INTERVAL_S = 1.0
# The interval between records grows with the uptime, so that a new installation has a report at once.
_MIN_INTERVAL_S, _MAX_INTERVAL_S, _INTERVAL_PER_UPTIME = 5.0, 300.0, 0.25
_EVENT_DELAY_PER_WORKLOAD_S = 0.006  # Events are published sooner: within a minute at 10,000 workloads.
# A shorter gap, as from a restart or a stale view, is filled with the requests at its end. A longer one is omitted.
_MAX_GAP_S = 900.0
_MAX_OOM_KILL_AGE_S = HOUR_S  # A pod's status shows its last kill for as long as it runs.
_NODE_DRAIN_TIMEOUT_S = HOUR_S


class TotalsRecorder(Processor):
    """Each record identifies the events that it includes, so a successor that rereads the actions counts none twice."""

    input_topics = frozenset({Topic.RECOMMENDATIONS, Topic.ACTIONS, Topic.ACKS})

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self._forecaster = SizeForecaster(context.view, context.settings)
        self._integrator = RequestIntegrator(context.view, self._forecaster)
        self._table = DailyTotalsTable(dry_run=context.settings.dry_run)
        self._accumulators: dict[int, DayAccumulator] = {}
        self._changed_days: set[int] = set()
        self._pending_events: dict[str, TotalsEvent] = {}
        # These wait for a fresh view, without which their labels and original sizes are unknown.
        self._pending_actions: dict[tuple[str, str], tuple[Action, float]] = {}
        self._pending_kills: dict[str, tuple[Pod, float]] = {}
        self._drained_nodes: dict[str, float] = {}  # When consolidation last evicted a pod from each.
        self._started_s: float | None = None
        self._tick_s = self._published_s = self._pruned_s = 0.0

    def on_change(self, change: Change) -> None:
        rates = self._integrator.rates
        self._integrator.dirty_workloads.enqueue_keys(list_affected_workloads(self.view, change, rates, ""))
        if isinstance(pod := change.new, Pod) and pod.container_statuses:
            old_pod = change.old if isinstance(change.old, Pod) and change.old.uid == pod.uid else None
            for container, killed_s in events.list_new_oom_kills(pod, old_pod):
                if killed_s > self.context.get_time_s() - _MAX_OOM_KILL_AGE_S:
                    # This update may already have resized the pod.
                    self._pending_kills[build_event_id(pod.uid, container, killed_s)] = old_pod or pod, killed_s

    def on_record(self, record: Record) -> None:
        body = record.body
        if isinstance(body, Action):
            if events.is_counted_phase(body):
                self._pending_actions.setdefault((body.id, body.phase), (body, record.time_s))
        elif isinstance(body, DailyTotals):
            if self._table.apply_totals(body):  # Another process wrote it.
                self._accumulators.clear()
                self._changed_days.clear()
                self._integrator.open_interval(None)
                if not self.context.is_leader() and self.context.get_time_s() >= self._pruned_s + _MAX_INTERVAL_S:
                    self._prune_standby_state(self.context.get_time_s())
        elif not isinstance(body, Recommendation):  # Original sizes depend only on baselines.
            if isinstance(body, WorkloadBaseline):
                previous = self._forecaster.store.get_baseline(body.workload)
                for event in events.iter_size_rollbacks(self.view, previous, body, record.time_s):
                    self._add_event(event)
                self._integrator.dirty_workloads.enqueue_key(body.workload)
            self._forecaster.on_record(record)

    def flush_totals(self, now_s: float) -> list[DailyTotals]:
        """Return the records that include everything up to `now_s`."""
        self._integrate_requests(now_s)
        self._collect_events(now_s)
        return self._build_totals(now_s)

    def is_idle(self, now_s: float) -> bool:
        return not (self._pending_events or self._pending_actions)

    def compute_decisions(self, now_s: float) -> list[DailyTotals]:
        if now_s < self._tick_s + _TICK_INTERVAL_S or self.view.get_stale_reason(now_s):
            return []
        self._integrate_requests(now_s)
        self._collect_events(now_s)
        uptime_s = 0.0 if self._started_s is None else now_s - self._started_s
        event_delay_s = _EVENT_DELAY_PER_WORKLOAD_S * len(self._integrator.rates)
        interval_s = min(max(_INTERVAL_PER_UPTIME * uptime_s, _MIN_INTERVAL_S, event_delay_s), _MAX_INTERVAL_S)
        due_s = self._published_s + (event_delay_s if self._pending_events else interval_s)
        return self._build_totals(now_s) if self._changed_days or now_s >= due_s else []

    def _integrate_requests(self, now_s: float) -> None:
        integrator = self._integrator
        if integrator.start_s is not None and now_s - self._tick_s > _MAX_GAP_S:
            self._close_intervals(self._tick_s)
            integrator.open_interval(now_s)
        self._close_intervals(now_s // DAY_S * DAY_S)
        self._tick_s = now_s
        integrator.refresh_batch(now_s)
        if self._started_s is None and not integrator.dirty_workloads:
            self._started_s = self._published_s = now_s
        if integrator.start_s is None and self._started_s is not None:
            sampled_until_s = max((totals.sampled_until_s for totals in self._table.by_day.values()), default=0.0)
            integrator.open_interval(sampled_until_s if abs(now_s - sampled_until_s) <= _MAX_GAP_S else now_s)

    def _close_intervals(self, end_s: float) -> None:
        """Add the time up to `end_s` to the days that it belongs to."""
        while (start_s := self._integrator.start_s) is not None and start_s < end_s:
            day = int(start_s // DAY_S)
            self._integrator.close_interval(self._get_changed_accumulator(day), min(end_s, (day + 1) * DAY_S))

    def _collect_events(self, now_s: float) -> None:
        for action, time_s in self._pending_actions.values():
            self._add_event(events.build_action_event(self.view, action, time_s))
            if action.phase == "done" and action.strategy == HighNodeUtilizationArguments.PLUGIN:
                self._drained_nodes[action.source_node] = time_s
        for event_id, (pod, killed_s) in self._pending_kills.items():
            workload = self.view.get_workload_id(pod)
            was_sized = is_sized(group_pods(self.view, self._forecaster, workload, [pod])[0])
            column = TotalsColumn.OOM_KILLS_AFTER if was_sized else TotalsColumn.OOM_KILLS_BEFORE
            row = events.build_row_key(self.view, workload)
            self._add_event(TotalsEvent(event_id, int(killed_s // DAY_S), killed_s, row, column))
        self._pending_actions, self._pending_kills = {}, {}
        for node_name, evicted_s in list(self._drained_nodes.items()):
            if now_s > evicted_s + _NODE_DRAIN_TIMEOUT_S:
                del self._drained_nodes[node_name]
            elif not any(map(is_workload_pod, self.view.list_node_pods(node_name))):
                del self._drained_nodes[node_name]
                self._add_event(events.build_freed_node_event(node_name, evicted_s))

    def _prune_standby_state(self, now_s: float) -> None:
        """Drop what the leader has counted, and the keys of deleted workloads."""
        self._pruned_s = now_s
        self._pending_actions = {
            key: (action, time_s)
            for key, (action, time_s) in self._pending_actions.items()
            if not self._is_counted(events.build_action_event(self.view, action, time_s))
        }
        self._pending_kills = {
            event_id: kill for event_id, kill in self._pending_kills.items() if kill[1] > now_s - _MAX_OOM_KILL_AGE_S
        }
        self._pending_events = {
            event.id: event for event in self._pending_events.values() if not self._is_counted(event)
        }
        self._integrator.discard_deleted_workloads()

    def _is_counted(self, event: TotalsEvent) -> bool:
        totals = self._table.by_day.get(event.day)
        return totals is not None and is_event_counted(totals, event)

    def _add_event(self, event: TotalsEvent) -> None:
        if not self._is_counted(event):
            self._pending_events.setdefault(event.id, event)

    def _get_changed_accumulator(self, day: int) -> DayAccumulator:
        self._changed_days.add(day)
        if day not in self._accumulators:
            totals = self._table.by_day.get(day) or DailyTotals(day, dry_run=self.settings.dry_run)
            self._accumulators[day] = DayAccumulator(totals)
        return self._accumulators[day]

    def _build_totals(self, now_s: float) -> list[DailyTotals]:
        self._close_intervals(now_s)
        for event in self._pending_events.values():
            self._get_changed_accumulator(event.day).add_event(event)
        records = [self._accumulators[day].build_totals(now_s) for day in sorted(self._changed_days)]
        for totals in records:
            self._table.apply_totals(totals)
        today = int(now_s // DAY_S)
        self._accumulators = {day: accumulator for day, accumulator in self._accumulators.items() if day == today}
        self._pending_events, self._changed_days, self._published_s = {}, set(), now_s
        return records
