"""The command that would let Trimtab act on a workload that it leaves unchanged."""

import json
import shlex

from trimtab.api.annotations import EXEMPT, HPA_AWARE, PAUSED, is_annotation_enabled
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.labels import UPDATE_MODE_LABEL, ZONE_LABEL
from trimtab.api.objects import KubeObject, Pod, WorkloadId
from trimtab.autoscaling.implicit_vpa import ImplicitVpa
from trimtab_console.store.policy_limits import POLICY_SETTINGS
from trimtab_console.store.state import ConsoleState

_SUGGESTED_MODE = "InPlaceOrRecreate"
_FLAGS_BY_CODE = {"no-policy": "--rebalance", "surge-off": "--surge"}
_ANNOTATIONS_BY_CODE = {"paused": PAUSED, "exempt": EXEMPT}
_SPREAD_KINDS = ("Deployment", "StatefulSet")


def build_remedy_command(state: ConsoleState, workload: WorkloadId, pods: list[Pod], code: str) -> str:
    """Return the command for the status `code`, or "" if it needs none or no single command would do."""
    if flag := _FLAGS_BY_CODE.get(code):
        return f"trimtab run {flag}"
    if annotation := _ANNOTATIONS_BY_CODE.get(code):
        return _build_removal_command(state, workload, pods, annotation)
    if code == "no-constraints":
        return _build_spread_command(state, workload)
    vpa = state.sizing.find_vpa(workload)
    if vpa and not isinstance(vpa, ImplicitVpa):
        return _build_vpa_command(vpa, code)
    if code in ("no-vpa", "mode-off", "mode-initial"):
        return _format_command("label", workload, f"{UPDATE_MODE_LABEL}={_SUGGESTED_MODE}", "--overwrite")
    if code == "too-few-replicas":
        return "trimtab run --min-replicas=1"
    if code in POLICY_SETTINGS and (annotation := POLICY_SETTINGS[code][1]):
        return _build_removal_command(state, workload, pods, annotation)
    return ""


def _build_vpa_command(vpa: VerticalPodAutoscaler, code: str) -> str:
    target = WorkloadId(vpa.namespace, "vpa", vpa.name)
    update_policy: dict[str, object]
    if code in ("mode-off", "mode-initial"):
        update_policy = {"updateMode": _SUGGESTED_MODE}
    elif code == "too-few-replicas":
        update_policy = {"minReplicas": 1}
    elif code == "hpa" and HPA_AWARE not in vpa.annotations:
        return _format_command("annotate", target, f"{HPA_AWARE}=true")
    else:
        return _format_command("edit", target) if code in (*POLICY_SETTINGS, "invalid-vpa", "size-refused") else ""
    return _format_patch_command(target, {"updatePolicy": update_policy})


def _build_removal_command(state: ConsoleState, workload: WorkloadId, pods: list[Pod], annotation: str) -> str:
    """Return the command that removes `annotation` from the nearest scope that has it."""
    namespaces = state.view.get_objects(Namespace)
    scopes: list[KubeObject | None] = [state.view.get_workload(workload), namespaces.get(workload.namespace)]
    scopes += [namespaces.get(state.settings.namespace)] if annotation == PAUSED else []
    for scope in (*scopes, *pods):
        if scope is not None and is_annotation_enabled(scope.annotations, annotation):
            return _format_command("annotate", WorkloadId(scope.namespace, scope.kind, scope.name), f"{annotation}-")
    return ""


def _build_spread_command(state: ConsoleState, workload: WorkloadId) -> str:
    workload_object = state.view.get_workload(workload)
    if workload.kind not in _SPREAD_KINDS or workload_object is None or (workload_object.replicas or 0) < 2:
        return ""
    if len(state.list_zones()) < 2 or not workload_object.template_labels:
        return ""
    constraint = {
        "maxSkew": 1,
        "topologyKey": ZONE_LABEL,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": dict(workload_object.template_labels)},
    }
    return _format_patch_command(workload, {"template": {"spec": {"topologySpreadConstraints": [constraint]}}})


def _format_patch_command(target: WorkloadId, spec: dict[str, object]) -> str:
    return _format_command("patch", target, "--type=merge", "-p", json.dumps({"spec": spec}, separators=(",", ":")))


def _format_command(verb: str, target: WorkloadId, *arguments: str) -> str:
    namespace_arguments = ("-n", target.namespace) if target.namespace else ()
    return shlex.join(("kubectl", verb, target.kind.lower(), target.name, *namespace_arguments, *arguments))
