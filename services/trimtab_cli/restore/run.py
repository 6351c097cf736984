"""The phases of `trimtab restore`, in order: pause, end surges, resize in place, evict, report."""

import asyncio
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trimtab.api.records import Action
from trimtab.autoscaling.restore import find_changed_fields, find_restart_reason
from trimtab.formatting.text import escape_unprintable
from trimtab.kube.client import KubeClient, open_kube_client
from trimtab.settings import Settings
from trimtab_cli.restore.eviction import EvictionResults, evict_pods
from trimtab_cli.restore.in_place import InPlaceResizer, has_resize_subresource
from trimtab_cli.restore.pause import apply_pause, format_resume_command, plan_pause
from trimtab_cli.restore.report import (
    PodOutcome,
    RestoreStatus,
    build_eviction_outcome,
    build_outcome,
    build_remaining_outcome,
    format_report,
)
from trimtab_cli.restore.scope import PodWithOriginals, RestoreScope, ScopeReader
from trimtab_cli.restore.sizer import RestartRequest
from trimtab_cli.restore.surges import MAX_WAIT_S, end_surges

# Time for a running Trimtab to see the pause and finish its current API call. A longer lag is safe, since the evictor
# rereads each pod before it acts.
_PAUSE_PROPAGATION_S = 2.0
_MAX_RESIZE_PASSES = 3


@dataclass(frozen=True)
class RestoreOptions:
    workload: str | None
    namespace: str | None
    all_namespaces: bool
    dry_run: bool
    evict: bool
    surges_only: bool
    timeout_s: float
    min_replicas: int
    schedulers: tuple[str, ...]
    own_namespace: str | None
    workload_kinds: Sequence[str]


async def run_restore(options: RestoreOptions, kubeconfig: Path | None, context: str | None) -> int:
    """Return the exit code."""
    async with open_kube_client(kubeconfig, context) as kube:
        reader = ScopeReader(kube, options.workload_kinds)
        scope = (
            RestoreScope()
            if options.all_namespaces
            else await reader.resolve_scope(options.workload, options.namespace)
        )
        if options.surges_only:
            outcomes = await _end_and_report_surges(kube, options, scope)
            if not outcomes:
                print("No surge is in progress.")
            return _get_exit_code(options, outcomes)
        resizer = InPlaceResizer(kube, is_supported=await has_resize_subresource(kube))
        return await _RestoreOperation(kube, options, reader, scope, resizer).run()


class _RestoreOperation:
    def __init__(
        self,
        kube: KubeClient,
        options: RestoreOptions,
        reader: ScopeReader,
        scope: RestoreScope,
        resizer: InPlaceResizer,
    ) -> None:
        self._kube, self._options, self._reader, self._scope, self._resizer = kube, options, reader, scope, resizer
        self._initial_pods: dict[str, PodWithOriginals] = {}  # by UID, as first listed
        self._remaining_pods: dict[str, PodWithOriginals] = {}  # by UID, as last listed
        self._active_uids: set[str] = set()

    async def run(self) -> int:
        options = self._options
        await self._refresh_pods()
        await self._pause_scope()
        surge_outcomes = await _end_and_report_surges(self._kube, options, self._scope)
        results = EvictionResults({}, {})
        if not options.dry_run:
            if surge_outcomes:
                await self._refresh_pods()
            await self._resize_in_place()
            if options.evict:
                results = await self._evict_remaining_pods()
        outcomes = [self._get_outcome(uid, results) for uid in self._initial_pods]
        print(
            "\n" + (format_report(outcomes, "Pods") if outcomes else "No running pod has a size that Trimtab changed.")
        )
        if any(outcome.status is RestoreStatus.NEEDS_RESTART for outcome in outcomes):
            command = "Without --dry-run, --evict" if options.dry_run else "--evict"
            print(f"{command} replaces the pods that need a restart, as far as PDBs and maxUnavailable allow.")
        if results.is_interrupted:
            return 128 + signal.SIGINT
        return _get_exit_code(options, [*surge_outcomes, *outcomes])

    async def _refresh_pods(self) -> None:
        pods = await self._reader.list_pods(self._scope)
        self._active_uids = {entry.pod.uid for entry in pods}
        self._remaining_pods = {entry.pod.uid: entry for entry in pods if find_changed_fields(*entry)}
        self._initial_pods = self._remaining_pods | self._initial_pods

    async def _pause_scope(self) -> None:
        dry_run = self._options.dry_run
        changed_namespaces = {entry.pod.namespace for entry in self._remaining_pods.values()}
        targets, note = await plan_pause(self._kube, self._scope, self._options.own_namespace, changed_namespaces)
        print(f"Cluster: {self._kube.server}" + "; this is a dry run" * dry_run)
        if note:
            print(note)
        has_paused = False
        for target in targets:
            is_new = await apply_pause(self._kube, target, dry_run=dry_run)
            has_paused |= is_new
            print(f"{('Would pause' if dry_run else 'Paused') if is_new else 'Already paused:'} {target}.")
        if targets and not dry_run:
            print(f"To resume: {format_resume_command(targets)}", flush=True)
        if has_paused and not dry_run:
            await asyncio.sleep(_PAUSE_PROPAGATION_S)
            await self._refresh_pods()

    async def _resize_in_place(self) -> None:
        """Resize in several passes, to retry failed calls and cover pods that Trimtab sized before it saw the pause."""
        for _ in range(_MAX_RESIZE_PASSES):
            if not (resizable_pods := list(filter(self._resizer.is_resizable, self._remaining_pods.values()))):
                return
            _print_progress(f"Resizing {len(resizable_pods)} pod(s) in place.")
            await self._resizer.resize_pods(resizable_pods)
            await self._refresh_pods()

    async def _evict_remaining_pods(self) -> EvictionResults:
        options, requests = self._options, {}
        for uid, changed_pod in self._remaining_pods.items():
            rejection = self._resizer.get_rejection(changed_pod.pod)
            if find_restart_reason(*changed_pod, rejection):
                requests[uid] = RestartRequest(*changed_pod, rejection)
        if not requests:
            return EvictionResults({}, {})
        _print_progress(f"Evicting {len(requests)} pod(s) through the gate. Ctrl-C stops and reports.")
        settings = Settings(min_replicas=options.min_replicas, schedulers=options.schedulers, ignore_pause=True)
        results = await evict_pods(
            self._kube, settings, options.workload_kinds, requests, options.timeout_s, _print_action
        )
        await self._refresh_pods()
        return results

    def _get_outcome(self, uid: str, results: EvictionResults) -> PodOutcome:
        initial_pod, remaining_pod = self._initial_pods[uid], self._remaining_pods.get(uid)
        if action := results.evictions.get(uid):
            is_sized = action.replacement_uid in self._remaining_pods
            return build_eviction_outcome(initial_pod, action, is_replacement_sized=is_sized)
        if remaining_pod is None:
            return build_outcome(
                initial_pod, RestoreStatus.RESTORED if uid in self._active_uids else RestoreStatus.DELETED
            )
        rejection = self._resizer.get_rejection(remaining_pod.pod)
        if uid in results.refusals and find_restart_reason(*remaining_pod, rejection):
            return build_outcome(remaining_pod, RestoreStatus.BLOCKED, results.refusals[uid])
        error = self._resizer.errors.get(uid, "")
        return build_remaining_outcome(remaining_pod, rejection, error, dry_run=self._options.dry_run)


async def _end_and_report_surges(kube: KubeClient, options: RestoreOptions, scope: RestoreScope) -> list[PodOutcome]:
    outcomes = await end_surges(
        kube, scope, min(options.timeout_s, MAX_WAIT_S), _print_progress, dry_run=options.dry_run
    )
    if outcomes:
        print("\n" + format_report(outcomes, "Surges"), flush=True)
    return outcomes


def _get_exit_code(options: RestoreOptions, outcomes: Sequence[PodOutcome]) -> int:
    return 0 if options.dry_run or all(outcome.status.is_complete for outcome in outcomes) else 1


def _print_action(action: Action) -> None:
    pod = f"{action.workload.namespace}/{action.pod}"
    if action.phase == "done" and not action.replacement:
        _print_progress(f"{pod}: evicted")
    elif action.phase in ("refused", "abandoned"):
        _print_progress(f"{pod}: blocked by {action.code}: {action.detail}")
    elif action.phase in ("verified", "missed"):
        _print_progress(f"{pod}: {action.detail}")


def _print_progress(text: str) -> None:
    print(escape_unprintable(text), file=sys.stderr)
