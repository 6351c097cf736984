"""Helpers for declaring flags, and for sharing groups of flags between commands."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from trimtab.errors import InvalidInputError
from trimtab.units import parse_duration_s

CommandFunction = Callable[..., None]


class OutputFormat(StrEnum):
    TABLE = "table"  # also for output that is not a table, since all commands share TRIMTAB_OUTPUT
    JSON = "json"


def add_flag_groups(**parsers: Callable[..., Any]) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that replaces each parameter named in `parsers` with the parameters of its parser.

    The command then receives the parser's return value in the replaced parameter.
    """
    group_parameters = {name: inspect.signature(parser).parameters for name, parser in parsers.items()}

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def call_command(**flags: Any) -> None:
            parsed_groups = {
                name: parser(**{flag: flags.pop(flag) for flag in group_parameters[name]})
                for name, parser in parsers.items()
            }
            command(**flags, **parsed_groups)

        declared_parameters = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in declared_parameters if parameter.name not in parsers]
        parameters += [parameter for group in group_parameters.values() for parameter in group.values()]
        set_signature(call_command, parameters)
        return call_command

    return decorate_command


def set_signature(function: Any, parameters: list[inspect.Parameter]) -> None:
    """Make Typer see `parameters` as the keyword-only parameters of `function`."""
    keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keyword_parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def build_option(metavar: str | None, help_text: str, *names: str, **typer_arguments: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text, **typer_arguments)


OUTPUT_OPTION = build_option(None, "With json, standard output contains nothing else.", "--output", "-o")
AllNamespacesFlag = Annotated[
    bool, build_option(None, "The default; accepted for compatibility with kubectl.", "--all-namespaces", "-A")
]


def parse_duration_flag(flag: str, text: str, *, min_s: float = 0.0) -> float:
    """Return `text` in seconds. Raise `InvalidInputError`, naming `flag`, if it is invalid or below `min_s`."""
    try:
        duration_s = parse_duration_s(text)
    except InvalidInputError as error:
        raise InvalidInputError(f"{flag}: {error}") from error
    if duration_s < min_s:
        raise InvalidInputError(f"{flag} must be at least {min_s:g}s, not {text}")
    return duration_s
