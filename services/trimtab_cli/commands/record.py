"""`trimtab record`: writes the watcher's records to a file."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.stream.kafka.options import KafkaOptions
from trimtab_cli.flags.common import add_flag_groups, build_option, parse_duration_flag
from trimtab_cli.flags.kafka import parse_kafka_flags
from trimtab_cli.flags.services import parse_watcher_flags
from trimtab_cli.flags.settings import SettingsOverrides, parse_settings_flags
from trimtab_watcher.options import WatcherOptions


@add_flag_groups(watcher_options=parse_watcher_flags, overrides=parse_settings_flags, kafka_options=parse_kafka_flags)
def execute_command(
    file: Annotated[Path, typer.Argument(help="A new file of JSON lines; compressed if its name ends in .gz.")],
    *,
    duration: Annotated[str | None, build_option("DURATION", "Stop after this long.  [default: at Ctrl-C]")] = None,
    since: Annotated[str | None, build_option("DURATION", "With --kafka, include this much earlier usage.")] = None,
    watcher_options: WatcherOptions,
    overrides: SettingsOverrides,
    kafka_options: KafkaOptions | None,
) -> None:
    """Record a cluster, or Kafka's topics, for `trimtab replay`. Nothing is changed."""
    import asyncio

    from trimtab.telemetry import configure_logging
    from trimtab_runtime.launcher import record_inputs

    if since and not kafka_options:
        raise InvalidInputError("--since needs --kafka: a cluster keeps no usage history")
    configure_logging()
    duration_s = parse_duration_flag("--duration", duration) if duration else None
    since_s = parse_duration_flag("--since", since or "0")
    record_count = asyncio.run(
        record_inputs(file, overrides.apply_to, watcher_options, kafka_options, duration_s, since_s)
    )
    if not record_count:
        raise UnavailableError(f"stopped before the first record, so there is no {file}")
    print(f"Wrote {record_count:,} records to {file}.", file=sys.stderr)
