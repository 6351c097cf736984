"""Builds a console in this process, from a recording or from Kafka. Each source is imported lazily."""

from typing import TYPE_CHECKING

from trimtab.settings import Settings
from trimtab.stream.kafka.options import KafkaOptions

if TYPE_CHECKING:
    from trimtab_console.service import Console


def replay_console(path: str) -> "Console":
    import asyncio

    from trimtab.stream.recording import Recording
    from trimtab.telemetry import configure_logging
    from trimtab_cli.flags.settings import SettingsOverrides
    from trimtab_console.service import Console
    from trimtab_runtime.replay import replay_recording

    configure_logging("warning")
    recording = Recording(path)
    settings = SettingsOverrides({}).apply_to(recording.header.settings)
    return asyncio.run(replay_recording(recording, settings, ["console"])).get_processor(Console)


def read_console(options: KafkaOptions, cluster: str) -> "Console":
    import asyncio

    from trimtab.stream.kafka.driver import read_to_end
    from trimtab.stream.runner import ServiceDefinition
    from trimtab.telemetry import configure_logging
    from trimtab_console.service import Console

    configure_logging("warning")
    console = asyncio.run(
        read_to_end(options, Settings(cluster=cluster), ServiceDefinition("console", Console, Console))
    )
    assert isinstance(console, Console)
    return console
