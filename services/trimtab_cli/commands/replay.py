"""`trimtab replay`: runs the services on a recording."""

import sys
from typing import Annotated

import typer

from trimtab_cli.flags.common import OUTPUT_OPTION, OutputFormat, add_flag_groups, build_option
from trimtab_cli.flags.settings import SettingsOverrides, parse_settings_flags


@add_flag_groups(overrides=parse_settings_flags)
def execute_command(
    file: Annotated[str, typer.Argument(help="A recording from `trimtab record`, or - for standard input.")],
    *,
    output: Annotated[OutputFormat, OUTPUT_OPTION] = OutputFormat.TABLE,
    serve: Annotated[bool, build_option(None, "Serve the console after the replay.", "--serve")] = False,
    listen: Annotated[str, build_option("HOST:PORT", "The address for --serve.")] = "127.0.0.1:8080",
    overrides: SettingsOverrides,
) -> None:
    """Show Trimtab's decisions on a recording. Its settings apply, unless a flag such as --policy replaces one."""
    import asyncio

    from trimtab.stream.recording import Recording
    from trimtab.telemetry import configure_logging
    from trimtab_cli.replay import formats
    from trimtab_runtime.replay import ReplayCollector, replay_recording, serve_console

    def print_console_url(url: str) -> None:
        print(f"The console is at {url}. Ctrl-C ends it.", file=sys.stderr)

    configure_logging("warning")
    recording = Recording(file)
    settings = overrides.apply_to(recording.header.settings)
    with asyncio.Runner() as runner:
        driver = runner.run(replay_recording(recording, settings, ["console"] if serve else []))
        print(
            (formats.format_json if output is OutputFormat.JSON else formats.format_text)(
                driver.get_processor(ReplayCollector)
            ),
            flush=True,
        )
        if recording.is_truncated:
            print(
                f"trimtab: {recording.name} is truncated, and was replayed to its last complete record", file=sys.stderr
            )
        if serve:
            runner.run(serve_console(driver, listen, print_console_url))
