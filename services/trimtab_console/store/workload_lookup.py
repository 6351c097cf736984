"""Resolves a name that a user typed to a workload."""

import re
from difflib import get_close_matches

from trimtab.api.objects import Workload, WorkloadId, get_base_kind
from trimtab.api.records import Action
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.errors import InvalidInputError
from trimtab.kube.kinds import qualify_kind
from trimtab_console.formatters import format_name_list
from trimtab_console.store.event_log import EventLog
from trimtab_console.store.state import ConsoleState

_KIND_SHORT_NAMES = {
    "deploy": "deployment",
    "sts": "statefulset",
    "ds": "daemonset",
    "rs": "replicaset",
    "rc": "replicationcontroller",
    "cj": "cronjob",
    "po": "pod",
}
_API_VERSION_PATTERN = re.compile(r"\.v\d+(?:(?:alpha|beta)\d+)?\.")  # in KIND.VERSION.GROUP
_MAX_SUGGESTION_CANDIDATES = 200  # difflib is slow
_MAX_NAME_LENGTH = 253


class NoSuchResourceError(InvalidInputError):
    """The requested workload, zone or page does not exist."""


def matches_kind(text: str, kind: str) -> bool:
    """Return whether `text` is empty or names `kind` as kubectl does: `deploy`, `deployments` or `deployment.apps`."""
    name, _, group = _API_VERSION_PATTERN.sub(".", text.lower(), count=1).partition(".")
    base_kind = get_base_kind(kind)
    if group and qualify_kind(base_kind, group) != kind:
        return False
    return _KIND_SHORT_NAMES.get(name, name) in ("", base_kind.lower(), base_kind.lower() + "s")


def match_workloads(view: NamespaceView, workloads: set[WorkloadId], name: str, kind: str) -> set[WorkloadId]:
    """Return the `workloads` with this `name` and `kind`, else the workloads that own such an object in `view`.

    A `kind` without an API group prefers the built-in kind to a custom kind with the same name, as in kubectl.
    """
    matches = {workload for workload in workloads if workload.name == name and matches_kind(kind, workload.kind)}
    if kind:
        matches = {workload for workload in matches if workload.kind == get_base_kind(workload.kind)} or matches
    if not matches:
        candidates = (
            objects.get(name) for object_kind, objects in view.by_kind.items() if matches_kind(kind, object_kind)
        )
        matches = {view.get_workload_id(candidate) for candidate in candidates if isinstance(candidate, Workload)}
    if not matches and matches_kind(kind, "Pod") and name in view.pods:
        matches = {view.get_workload_id(view.pods[name])}
    return matches


def select_workload(
    matches: set[WorkloadId], workloads: set[WorkloadId], namespace: str, name: str, kind: str
) -> WorkloadId:
    """Return the only member of `matches`.

    Raise `InvalidInputError` if there are several, and `NoSuchResourceError`, with a suggestion from `workloads`, if
    there is none.
    """
    if len(matches) > 1:
        choices = " or ".join(sorted(map(_format_qualified_name, matches)))
        raise InvalidInputError(f"several workloads are named {namespace}/{name}; give {choices}")
    if not matches:
        raise NoSuchResourceError(_format_not_found_message(namespace, name, kind, workloads))
    return matches.pop()


def find_workload(state: ConsoleState, namespace: str, name: str, kind: str, now_s: float) -> WorkloadId:
    """Return the workload called `name`, or the owner of a ReplicaSet or a pod, even an evicted one, of that name."""
    event_log = state.activity.event_log
    workloads = {*state.summaries.list_workloads(namespace), *event_log.list_workloads(namespace)}
    matches = match_workloads(state.view.get_namespace(namespace), workloads, name, kind)
    if not matches and matches_kind(kind, "Pod"):
        owner = state.deleted_pods.workloads.get((namespace, name))
        matches = {owner} if owner else _find_workloads_by_logged_pod(event_log, namespace, name)
    if not matches:  # A deleted workload, which a search for one of its pods links to.
        deleted_workloads = {owner for owner in state.deleted_pods.workloads.values() if owner.namespace == namespace}
        matches = {owner for owner in deleted_workloads if owner.name == name and matches_kind(kind, owner.kind)}
    if not matches and (stale_reason := state.view.get_stale_reason(now_s)):
        raise NoSuchResourceError(
            f"cluster {state.settings.cluster} shows no {namespace}/{name} so far, but {stale_reason}"
        )
    return select_workload(matches, workloads, namespace, name, kind)


def _find_workloads_by_logged_pod(event_log: EventLog, namespace: str, pod_name: str) -> set[WorkloadId]:
    return {
        workload
        for workload in event_log.list_workloads(namespace)
        if any(
            isinstance(entry.body, Action) and entry.body.pod == pod_name for entry in event_log.list_entries(workload)
        )
    }


def _format_qualified_name(workload: WorkloadId) -> str:
    return f"{workload.namespace}/{workload.kind.lower()}/{workload.name}"


def _format_not_found_message(namespace: str, name: str, kind: str, workloads: set[WorkloadId]) -> str:
    if not workloads:
        return f"there is no workload in namespace {namespace}"
    names = sorted({workload.name for workload in workloads})
    candidates = sorted(names, key=lambda candidate: (candidate[:2] != name[:2], abs(len(candidate) - len(name))))
    if close_matches := get_close_matches(name[:_MAX_NAME_LENGTH], candidates[:_MAX_SUGGESTION_CANDIDATES], n=1):
        suggestion = min(workload for workload in workloads if workload.name == close_matches[0])
        hint = f"did you mean {_format_qualified_name(suggestion)}?"
    else:
        hint = f"it has {format_name_list(names, 5)}"
    return f"there is no {kind or 'workload'} {name} in namespace {namespace}; {hint}"
