"""One flag for each field of `Settings`."""

import inspect
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import json
from msgspec.structs import fields, replace

from trimtab.errors import InvalidInputError
from trimtab.files.reader import get_display_name, read_utf8
from trimtab.scheduling.profiles import parse_schedulers
from trimtab.settings import Settings
from trimtab.units import MIB
from trimtab_cli.flags.common import build_option, parse_duration_flag, set_signature

if TYPE_CHECKING:
    from trimtab.descheduling.policy_locator import LocatedPolicy

SETTINGS_HELP = {
    "cluster": "This cluster's name in records and in the store, where several clusters share them.",
    "namespace": "The namespace that Trimtab is installed in, which contains its Leases.",
    "algorithm": "The sizing algorithm: adaptive, vpa or an installed one.",
    "safety": "Above 1, requests have more headroom and usage exceeds them less often.",
    "default_update_mode": "Size workloads that have no VPA object and no trimtab.io/update-mode label in this mode.",
    "canary_duration_s": "How long a labelled workload's first lowered pod must stay healthy. 0 disables canaries.",
    "policy": "Move pods as this descheduler policy allows.",
    "rebalance": "Move pods for hard and soft spread constraints, with the default protections.",
    "default_constraints": "Also move pods that declare no spread constraint, by the scheduler's default ones.",
    "consolidate": "Empty as many nodes as possible, so that a node autoscaler can remove them.",
    "max_node_utilization_percent": "Consolidation fills no node past this percentage of any resource.",
    "max_draining_nodes": "The maximum number of nodes that consolidation empties at a time.",
    "feature_gates": "The descheduler's feature gates: EvictionsInBackground=true lets KubeVirt migrate a pod.",
    "schedulers": "A scheduler compatible with kube-scheduler, and LeastAllocated or MostAllocated. May be repeated.",
    "dry_run": "Decide and report, but write nothing to the cluster.",
    "settle_s": "How long a workload and its nodes must be unchanged before a move.",
    "evictions_per_minute": "The maximum number of evictions in any minute, across the cluster.",
    "max_unavailable_percent": "The percentage of replicas that may be unavailable after an eviction; at least one.",
    "maintenance_window": "Disrupt only at these times, such as 'Mon-Fri 22:00-06:00 Europe/Berlin'.",
    "min_replicas": "The minimum replicas to evict a pod for node utilization, or for a resize if its VPA sets none.",
    "deletion_cost": "Annotate pods so that scaling down keeps them spread. Needs permission to patch pods.",
    "max_unready_nodes_percent": "Disrupt nothing while more than this percentage of nodes is NotReady.",
    "surge": "Evict a Deployment's pod only once its replacement is available. Needs permission to patch pods.",
    "request_nodes": "Also surge a replacement that needs a new node, so that one is added. Implies --surge.",
    "surge_timeout_s": "How long a surged replacement may wait for a new node, or to be Ready, before a rollback.",
    "namespace_metrics": "Also export metrics per namespace, from the evictor and the console.",
}
# `plan` and `recommend` take --namespace as kubectl does, and would read TRIMTAB_NAMESPACE inside Trimtab's pods.
_RENAMED_FLAGS = {"namespace": "own_namespace", "schedulers": "scheduler"}
_FLAG_FIELDS = [field for field in fields(Settings) if field.name != "ignore_pause"]  # No flag overrides the pause.
_METAVARS = {
    "default_update_mode": "MODE",
    "policy": "FILE",
    "feature_gates": "NAME=BOOL",
    "maintenance_window": "TIMES",
    "schedulers": "NAME=STRATEGY",
}
_CLUSTER_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
SchedulerFlag = Annotated[list[str] | None, build_option(_METAVARS["schedulers"], SETTINGS_HELP["schedulers"])]


@dataclass(frozen=True)
class SettingsOverrides:
    """The settings that the user set explicitly, which override the defaults or those of a recording."""

    values: dict[str, Any]
    policy_name: str = ""

    def apply_to(self, base_settings: Settings) -> Settings:
        """Return `base_settings` with these overrides. Raise `InvalidInputError` if the result is invalid.

        Only the policy itself is kept from a policy file: settings are published and recorded, and the Helm values
        around a policy may contain credentials.
        """
        from trimtab.autoscaling.implicit_vpa import parse_update_mode
        from trimtab.descheduling.background_evictions import parse_feature_gates
        from trimtab.descheduling.policy_resolver import resolve_descheduler_policy
        from trimtab.disruption.maintenance_windows import parse_windows
        from trimtab.sizing.model import SizingModel

        settings = replace(base_settings, **self.values)
        SizingModel(settings.algorithm, settings.safety)
        parse_update_mode(settings.default_update_mode or "Off", "--default-update-mode")
        parse_windows(settings.maintenance_window)
        parse_schedulers(settings.schedulers)
        parse_feature_gates(settings.feature_gates)
        try:
            resolve_descheduler_policy(settings)
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.policy_name or 'the recorded policy'}: {error}") from error
        located_policy = self._locate_policy()
        return replace(settings, policy=json.encode(located_policy.document).decode()) if located_policy else settings

    def list_policy_file_warnings(self) -> tuple[str, ...]:
        """Return the warnings about the parts of the policy file that `apply_to` discards."""
        located_policy = self._locate_policy()
        return located_policy.warnings if located_policy else ()

    def _locate_policy(self) -> "LocatedPolicy | None":
        if (text := self.values.get("policy")) is None:
            return None
        from trimtab.descheduling.policy_locator import locate_policy

        return locate_policy(text)


def validate_cluster_name(name: str) -> str:
    """Return `name` if it is safe to use in record keys, consumer group names and paths."""
    if not _CLUSTER_NAME_PATTERN.fullmatch(name):
        raise InvalidInputError(f"--cluster {name!r} must be letters, digits, dots, dashes and underscores")
    return name


def validate_schedulers(declarations: list[str] | None) -> tuple[str, ...]:
    """Return the values of --scheduler as `Settings.schedulers`. Raise `InvalidInputError` if one is invalid."""
    parse_schedulers(declarations or ())
    return tuple(declarations or ())


def parse_settings_flags(**flags: Any) -> SettingsOverrides:
    values = {field.name: flags[_get_flag_name(field.name)] for field in _FLAG_FIELDS}
    values = {name: value for name, value in values.items() if value is not None}
    for name in values:
        if name.endswith("_s"):
            values[name] = parse_duration_flag("--" + _get_flag_name(name).replace("_", "-"), values[name])
    if schedulers := validate_schedulers(values.pop("schedulers", None)):
        values["schedulers"] = schedulers
    if feature_gates := values.pop("feature_gates", None):
        values["feature_gates"] = tuple(feature_gates)
    validate_cluster_name(values.get("cluster", "default"))
    if not (policy_path := values.pop("policy", None)):
        return SettingsOverrides(values | ({"policy": None} if "rebalance" in values else {}))
    if values.get("rebalance"):
        raise InvalidInputError(
            "give --policy or --rebalance, not both; TRIMTAB_POLICY and TRIMTAB_REBALANCE count too"
        )
    return SettingsOverrides(
        values | {"policy": read_utf8(policy_path, MIB).decode(), "rebalance": False}, get_display_name(policy_path)
    )


def _get_flag_name(field_name: str) -> str:
    return _RENAMED_FLAGS.get(field_name, field_name.removesuffix("_s"))


def _build_parameter(field_name: str, default: Any) -> inspect.Parameter:
    value_type: Any = type(default)
    metavar, bounds = _METAVARS.get(field_name, "NAME"), {}
    if field_name.endswith("_s"):
        value_type, metavar, default = str, "DURATION", f"{default:g}s"
    elif value_type in (int, float):
        metavar, bounds = "NUMBER", {"min": 0, "max": 100 if field_name.endswith("_percent") else None}
    elif value_type is tuple:
        value_type = list[str]
    elif default is None:
        value_type = str
    help_text = SETTINGS_HELP.get(field_name, "") + (f"  [default: {default}]" if default else "")
    annotation = Annotated[
        value_type | None, build_option(None if value_type is bool else metavar, help_text, **bounds)
    ]
    return inspect.Parameter(
        _get_flag_name(field_name), inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


set_signature(parse_settings_flags, [_build_parameter(field.name, field.default) for field in _FLAG_FIELDS])
