"""`trimtab run`: runs the services, in one process or in many."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from trimtab.prometheus.source import PrometheusSource
from trimtab.stream.kafka.options import KafkaOptions
from trimtab_cli.flags.common import add_flag_groups, build_option, parse_duration_flag
from trimtab_cli.flags.kafka import parse_kafka_flags
from trimtab_cli.flags.prometheus import parse_prometheus_flags
from trimtab_cli.flags.services import parse_watcher_flags, parse_webhook_flags
from trimtab_cli.flags.settings import SettingsOverrides, parse_settings_flags
from trimtab_watcher.options import WatcherOptions


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    AUTO = "auto"
    JSON = "json"
    TEXT = "text"


@add_flag_groups(
    overrides=parse_settings_flags,
    watcher_options=parse_watcher_flags,
    webhook_options=parse_webhook_flags,
    kafka_options=parse_kafka_flags,
    prometheus_source=parse_prometheus_flags,
)
def execute_command(
    services: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SERVICE",
            help="watcher, recommender, updater, topology, evictor, admission, reporter or console. By default all; "
            "admission only where a webhook URL or Service is given.",
        ),
    ] = None,
    *,
    listen: Annotated[
        str, build_option("HOST:PORT", "For the console, /metrics, /healthz and /readyz.")
    ] = "127.0.0.1:8080",
    store: Annotated[
        str | None,
        build_option(
            "DIR|URL", "The state store: a directory, s3://, gs:// or az://.  [default: under ~/.local/state/trimtab]"
        ),
    ] = None,
    snapshot_interval: Annotated[
        str, build_option("DURATION", "The interval between snapshots of the usage history.")
    ] = "1m",
    drain_timeout: Annotated[
        str, build_option("DURATION", "After SIGTERM, how long to wait for evicted pods' replacements, and rollbacks.")
    ] = "20s",
    once: Annotated[bool, build_option(None, "Exit when nothing more can be done.", "--once")] = False,
    record: Annotated[Path | None, build_option("FILE", "Also write a recording, as `trimtab record` does.")] = None,
    recording: Annotated[
        Path | None,
        build_option("FILE", "Use no cluster: the watcher plays this recording, and actions are simulated."),
    ] = None,
    log_level: Annotated[
        LogLevel, build_option(None, "The minimum level to log.", case_sensitive=False)
    ] = LogLevel.INFO,
    log_format: Annotated[LogFormat, build_option(None, "auto is text on a terminal, else json.")] = LogFormat.AUTO,
    overrides: SettingsOverrides,
    watcher_options: WatcherOptions,
    webhook_options: Any,
    kafka_options: KafkaOptions | None,
    prometheus_source: PrometheusSource | None,
) -> None:
    """Watch a cluster and recommend sizes; resize pods that opt in, and move pods under --policy or --rebalance."""
    import asyncio

    from trimtab.settings import Settings
    from trimtab.stream.recording import Recording
    from trimtab.stream.server import parse_address
    from trimtab.telemetry import configure_logging
    from trimtab_runtime.launcher import RunOptions, run_services
    from trimtab_runtime.service_registry import ServiceDependencies, select_service_names

    configure_logging(log_level, log_format)
    parse_address(listen)
    input_recording = Recording(recording) if recording else None
    options = RunOptions(
        service_names=select_service_names(
            services or (),
            is_embedded=kafka_options is None,
            can_run_admission=bool(webhook_options or input_recording),
        ),
        settings=overrides.apply_to(input_recording.header.settings if input_recording else Settings()),
        dependencies=ServiceDependencies(
            None,
            watcher_options,
            None if input_recording else webhook_options,
            prometheus_source,
            input_recording.name if input_recording else "",
        ),
        kafka_options=kafka_options,
        listen_address=listen,
        store_location=store,
        snapshot_interval_s=parse_duration_flag("--snapshot-interval", snapshot_interval, min_s=0.1),
        drain_timeout_s=parse_duration_flag("--drain-timeout", drain_timeout),
        exits_when_idle=once,
        output_recording_path=record,
        input_recording=input_recording,
        policy_file_warnings=overrides.list_policy_file_warnings(),
    )
    asyncio.run(run_services(options))
