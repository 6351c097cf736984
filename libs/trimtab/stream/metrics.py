"""Metrics derived from the records, so that no processor depends on Prometheus."""

from collections import Counter
from collections.abc import Iterable

import structlog

from trimtab import telemetry
from trimtab.api.cluster_scoped import ZoneHistory
from trimtab.api.records import Action, DeadLetter, Record, UsageBatch, Violation
from trimtab.api.topics import Topic, get_record_address
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.stream.processor import Processor, ProcessorContext

# Any other key is counted as "other", since users choose those freely.
_TOPOLOGY_LABELS = {"topology.kubernetes.io/zone": "zone", "kubernetes.io/hostname": "hostname"}
_SURGE_OUTCOMES = {"done": "evicted", "missed": "failed", "abandoned": "interrupted"}

log = structlog.get_logger()


def count_published_records(records: Iterable[Record]) -> None:
    record_counts: Counter[Topic] = Counter()
    for record in records:
        body = record.body
        record_counts[get_record_address(body).topic] += 1
        if isinstance(body, UsageBatch):
            telemetry.SAMPLES.inc(len(body.pods))
        elif isinstance(body, DeadLetter):
            telemetry.DEAD_LETTERS.labels(body.topic).inc()
        elif isinstance(body, Action):
            _count_action(body)
    for topic, count in record_counts.items():
        telemetry.RECORDS.labels(topic.value).inc(count)


def _count_action(action: Action) -> None:
    telemetry.ACTIONS.labels(action.verb, "+".join(sorted(action.purposes)), action.phase).inc()
    if action.phase == "done" and action.strategy:
        telemetry.STRATEGY_EVICTIONS.labels(action.strategy).inc()
    if action.phase == "refused":
        telemetry.REFUSALS.labels(action.code).inc()
    elif action.phase in ("verified", "missed"):
        telemetry.PREDICTIONS.labels(action.phase).inc()
    if action.is_surge and (outcome := _SURGE_OUTCOMES.get(action.phase)):
        telemetry.SURGES.labels("request-node" if action.awaits_node else "surge", outcome).inc()
    log_event = log.warning if action.phase == "missed" else log.info
    pod = f"{action.workload.namespace}/{action.pod}"
    log_event(f"{action.verb} {action.phase}", pod=pod, reason=action.reason, detail=action.detail, action=action.id)


class ClusterMetricsCollector(Processor):
    """Tracks violations, and updates the cluster-wide gauges at each scrape."""

    input_topics = frozenset({Topic.VIOLATIONS})

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self._violations = CompactedTable(Violation)
        self._reported_strategies: set[str] = set()

    def on_record(self, record: Record) -> None:
        self._violations.on_record(record)

    def update_gauges(self, now_s: float) -> None:
        self._update_skew_gauges()
        telemetry.RELEASED_PODS.set(len(self.view.released_pods))
        self._update_strategy_gauge()
        self._update_missing_zone_gauge()

    def _update_strategy_gauge(self) -> None:
        violations = (violation for violations in self._violations.by_workload.values() for violation in violations)
        counts = Counter(violation.strategy for violation in violations)
        self._reported_strategies.update(counts)
        for strategy in self._reported_strategies:
            telemetry.STRATEGY_VIOLATIONS.labels(strategy).set(counts[strategy])

    def _update_skew_gauges(self) -> None:
        excesses_by_labels: dict[tuple[str, str], list[int]] = {
            (topology, kind): [] for topology in (*_TOPOLOGY_LABELS.values(), "other") for kind in ("hard", "soft")
        }
        for violations in self._violations.by_workload.values():
            for violation in (violation for violation in violations if violation.is_spread):
                labels = (
                    _TOPOLOGY_LABELS.get(violation.topology_key, "other"),
                    "hard" if violation.is_hard else "soft",
                )
                excesses_by_labels[labels].append(max(0, violation.skew - violation.max_skew))
        for labels, skew_excesses in excesses_by_labels.items():
            telemetry.VIOLATIONS.labels(*labels).set(len(skew_excesses))
            telemetry.SKEW_EXCESS.labels(*labels).set(sum(skew_excesses))

    def _update_missing_zone_gauge(self) -> None:
        workload_counts = Counter(dict.fromkeys(self.view.get_objects(ZoneHistory), 0))
        for violations in self._violations.by_workload.values():
            workload_counts.update({zone for violation in violations for zone in violation.missing_zones})
        for zone, workload_count in workload_counts.items():
            telemetry.MISSING_ZONE_WORKLOADS.labels(zone).set(workload_count)
