"""Logging, and every Prometheus metric that Trimtab exports. No label has a workload or pod name."""

import logging
import os
import sys
from collections.abc import Mapping

import structlog
from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

# Metrics of one process.
READY = Gauge("trimtab_ready", "1 while /readyz answers 200.")
VIEW_FRESH = Gauge("trimtab_view_fresh", "1 while the view of the cluster is fresh enough for decisions.")
LEADER = Gauge("trimtab_leader", "1 while this process leads the service, 0 while it stands by.", ["component"])
PARTITIONS = Gauge("trimtab_partitions", "Partitions assigned to this process.", ["component"])
LAG_RECORDS = Gauge("trimtab_lag_records", "Records on Kafka that this process has yet to read.", ["topic"])
DECIDE_SECONDS = Histogram(
    "trimtab_decide_seconds", "Time spent in one round of decisions.", ["component"], buckets=(0.001, 0.01, 0.1, 1, 10)
)
SNAPSHOT_TIMESTAMP_SECONDS = Gauge(
    "trimtab_snapshot_timestamp_seconds", "When state was last saved or loaded.", ["component"]
)
STORE_FAILURES = Counter("trimtab_store_failures", "Calls to the object store that failed.")
STORE_CONFLICTS = Counter("trimtab_store_conflicts", "Snapshots not saved because another process wrote first.")
PUBLISH_FAILURES = Counter("trimtab_publish_failures", "Times that records could not be made durable.")

# Counted by the process that publishes the record, so `sum` is right and a restart counts nothing again.
RECORDS = Counter("trimtab_records", "Records published.", ["topic"])
SAMPLES = Counter("trimtab_samples", "Usage samples published.")
DEAD_LETTERS = Counter("trimtab_dead_letters", "Records that were unreadable or lost.", ["topic"])
ACTIONS = Counter("trimtab_actions", "Steps of evictions, resizes and annotations.", ["verb", "purpose", "phase"])
REFUSALS = Counter("trimtab_refusals", "Actions that the gate refused.", ["code"])
PREDICTIONS = Counter("trimtab_predictions", "Checked outcomes: verified or missed.", ["outcome"])
SURGES = Counter("trimtab_surges", "Surges that ended: evicted, failed or interrupted.", ["procedure", "outcome"])

# Metrics of the whole cluster. Each evictor and console exports them, so take the `max`.
VIOLATIONS = Gauge("trimtab_violations", "Spread constraints now violated.", ["topology", "constraint"])
STRATEGY_VIOLATIONS = Gauge("trimtab_strategy_violations", "Violations of each descheduler plugin.", ["strategy"])
STRATEGY_EVICTIONS = Counter("trimtab_strategy_evictions", "Evictions for each descheduler plugin.", ["strategy"])
SKEW_EXCESS = Gauge("trimtab_skew_excess", "Skew beyond maxSkew, summed over violations.", ["topology", "constraint"])
RELEASED_PODS = Gauge("trimtab_released_pods", "Pods that a surge has released, and that have no owner.")
FAILING_PODS = Gauge("trimtab_failing_pods", "Pods that fail within a day of Trimtab lowering their size.", ["cause"])
SIZE_REFUSED_WORKLOADS = Gauge(
    "trimtab_size_refused_workloads", "Workloads whose sized pod could not be created in the last hour."
)
ROLLBACKS = Gauge(
    "trimtab_rollbacks", "Surges rolled back in the last hour, failed canaries and reverted HPA steps.", ["kind"]
)
WEBHOOK_UNREACHABLE = Gauge("trimtab_webhook_unreachable", "1 while new pods bypass a registered webhook.")
BREAKER_OPEN = Gauge("trimtab_breaker_open", "1 while the circuit breaker is open.")
PAUSED = Gauge("trimtab_paused", "Objects that are annotated trimtab.io/paused.", ["scope"])
BLOCKED_WORKLOADS = Gauge("trimtab_blocked_workloads", "Workloads that the gate refuses now.", ["code"])
MISSING_ZONE_WORKLOADS = Gauge(
    "trimtab_missing_zone_workloads", "Workloads that are skewed because this zone has no eligible node.", ["zone"]
)
REQUESTED_RESOURCES = Gauge(
    "trimtab_requested", "Requests of workloads that have a recommendation, in cores or bytes.", ["resource"]
)
RECOMMENDED_RESOURCES = Gauge(
    "trimtab_advised", "Their requests if every recommendation were applied, in cores or bytes.", ["resource"]
)
PLANNED_RESOURCES = Gauge(
    "trimtab_planned", "Their requests after the changes that the settings allow, in cores or bytes.", ["resource"]
)
ORIGINAL_RESOURCES = Gauge("trimtab_original", "Their requests without Trimtab, in cores or bytes.", ["resource"])

# Only under `--namespace-metrics`.
NAMESPACE_FAILING_PODS = Gauge(
    "trimtab_namespace_failing_pods", "trimtab_failing_pods by namespace.", ["namespace", "cause"]
)
NAMESPACE_BLOCKED_WORKLOADS = Gauge(
    "trimtab_namespace_blocked_workloads", "trimtab_blocked_workloads by namespace.", ["namespace", "code"]
)
NAMESPACE_REQUESTS = Gauge(
    "trimtab_namespace_requests",
    "trimtab_original, trimtab_requested, trimtab_planned and trimtab_advised by namespace.",
    ["namespace", "resource", "total"],
)
NAMESPACE_ACTIONS = Counter("trimtab_namespace_actions", "API calls that succeeded.", ["namespace", "verb"])

# These log every reconnection attempt, whereas Trimtab logs the lost connection once.
_VERBOSE_LIBRARIES = ("aiokafka", "faust", "mode")


def replace_series(gauge: Gauge, values: Mapping[tuple[str, ...], float]) -> None:
    """Make `values`, by label values, the only series of `gauge`."""
    gauge.clear()
    for labels, value in values.items():
        gauge.labels(*labels).set(value)


def configure_logging(level: str = "info", style: str = "auto") -> None:
    """Log to standard error. `style` is `text`, `json` (one object per line), or `auto` for text on a terminal."""
    is_text = sys.stderr.isatty() if style == "auto" else style == "text"
    metadata_processors: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if is_text else "iso"),
    ]
    # A plain traceback, since a rich one prints local variables, and those may contain secrets.
    renderers: list[structlog.typing.Processor] = [structlog.processors.format_exc_info]
    if is_text:
        use_colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        renderers.append(
            structlog.dev.ConsoleRenderer(colors=use_colors, exception_formatter=structlog.dev.plain_traceback)
        )
    else:
        renderers.append(structlog.processors.JSONRenderer(default=str))
    level_number = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[*metadata_processors, *renderers],
        wrapper_class=structlog.make_filtering_bound_logger(level_number),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
    handler = logging.StreamHandler()
    remove_metadata = structlog.stdlib.ProcessorFormatter.remove_processors_meta
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=metadata_processors, processors=[remove_metadata, *renderers]
        )
    )
    # Never below WARNING, since at DEBUG the client libraries log requests with their credentials.
    logging.basicConfig(handlers=[handler], level=max(level_number, logging.WARNING), force=True)
    for name in _VERBOSE_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING if level_number == logging.DEBUG else logging.CRITICAL + 1)
