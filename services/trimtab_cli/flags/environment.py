"""Reads each flag from the environment variable TRIMTAB_<FLAG>."""

from typing import Any

# Mutually exclusive parameters. One that is on the command line overrides the environment variables of the others.
# --policy and --rebalance are omitted, since the protections of a policy must never be dropped silently.
_EXCLUSIVE_GROUPS = (
    {"file", "prometheus"},
    {"checkpoint", "prometheus"},
    {"server", "recording", "kafka"},
    {"namespace", "all_namespaces"},
)
_COMBINABLE_PARAMETERS = {"run": {"recording", "kafka"}}  # by command; `run` can publish a recording to Kafka


def assign_environment_variables(command: Any) -> None:
    for parameter in command.params:
        if flag := next((name for name in parameter.opts if name.startswith("--")), None):
            parameter.envvar = "TRIMTAB_" + flag.removeprefix("--").replace("-", "_").upper()
            parameter.split_envvar_value = str.splitlines  # a header or a path may contain spaces


def clear_overridden_variables(context: Any) -> None:
    """Set each parameter of `context` to `None` if it came from the environment and conflicts with a flag."""

    def find_parameters_from(source: str) -> set[str]:
        names = context.params.keys() - _COMBINABLE_PARAMETERS.get(context.info_name, set())
        return {name for name in names if context.params[name] and context.get_parameter_source(name).name == source}

    flag_names, environment_names = find_parameters_from("COMMANDLINE"), find_parameters_from("ENVIRONMENT")
    for group in _EXCLUSIVE_GROUPS:
        if group & flag_names:
            context.params.update(dict.fromkeys(group & environment_names))
