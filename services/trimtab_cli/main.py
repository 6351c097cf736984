"""The `trimtab` command."""

import gc
import io
import os
import shlex
import signal
import sys
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from trimtab.errors import TrimtabError
from trimtab.formatting.text import escape_unprintable
from trimtab_cli.flags.environment import assign_environment_variables, clear_overridden_variables

# Each names a module in `commands` that defines `execute_command`.
_COMMAND_NAMES: tuple[str, ...] = (
    "run",
    "plan",
    "record",
    "replay",
    "recommend",
    "backtest",
    "explain",
    "report",
    "restore",
)


class _TrimtabCommand(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        clear_overridden_variables(ctx)
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:  # Typer would exit with 1, which `plan --check` reserves for a violation.
            _discard_stdout()
            raise typer.Exit(128 + signal.SIGPIPE) from None


def build_cli() -> Any:
    # Plain help, since Rich takes longer to import than everything else that `--help` needs.
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_declare_global_options)
    for name in _COMMAND_NAMES:
        app.command(name, cls=_TrimtabCommand)(import_module(f"trimtab_cli.commands.{name}").execute_command)
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        assign_environment_variables(command)
    return group


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("trimtab", version("trimtab"))
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Keep Kubernetes pods the right size and evenly spread. Each flag also reads TRIMTAB_<FLAG>."""


def main() -> None:
    # Nothing here multiplies large matrices, and NumPy's idle threads would spin on every core as it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The heap is large, long-lived and free of cycles; at the default thresholds the GC would scan it repeatedly.
    gc.set_threshold(50_000, 20, 20)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON, YAML and CSV are UTF-8, whatever the locale.
    try:
        sys.exit(build_cli().main(prog_name="trimtab", standalone_mode=False))
    except typer.TyperException as error:
        if len(sys.argv) > 1:
            _exit_with_error(error.format_message())
        print(error.format_message(), file=sys.stderr)  # the help
        sys.exit(2)
    except TrimtabError as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("the input is too large for the available memory")
    except OSError as error:  # such as a full disk under standard output
        _discard_stdout()
        _exit_with_error(str(error))
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)


def complete_for_kubectl() -> None:
    """Print one completion per line. kubectl calls `kubectl_complete-trimtab` with the words typed so far."""
    words = ["trimtab", *sys.argv[1:]]
    os.environ.update(_TRIMTAB_COMPLETE="complete_bash", COMP_WORDS=shlex.join(words), COMP_CWORD=str(len(words) - 1))
    main()


def _exit_with_error(message: str) -> NoReturn:
    print("trimtab:", escape_unprintable(" ".join(message.split())), file=sys.stderr)
    sys.exit(2)


def _discard_stdout() -> None:
    """Redirect standard output to the null device, so that the flush at exit does not fail again."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
