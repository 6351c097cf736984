"""`restore --evict`: runs a watcher and the evictor in this process until the gate grants no more evictions."""

import asyncio
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trimtab.api.objects import WorkloadId
from trimtab.api.proposals import ProposalTracker
from trimtab.api.records import Action, Proposal, Record, RecordBody
from trimtab.api.topics import Topic
from trimtab.errors import UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.field_managers import RESTORE_FIELD_MANAGER
from trimtab.settings import Settings
from trimtab.stream.embedded import EmbeddedDriver
from trimtab.stream.processor import ProcessorContext
from trimtab.stream.runner import TICK_S, ServiceDefinition
from trimtab.units import DAY_S
from trimtab_cli.restore.sizer import RestartRequest, RestoreSizer
from trimtab_evictor.cluster_client import ClusterClient, KubeCluster
from trimtab_evictor.service import Evictor
from trimtab_watcher.service import Watcher

_IDLE_CHECK_COUNT = 3
_EVICTED_PHASES = ("intent", "done", "placed", "verified", "missed")


class EvictionResults(NamedTuple):
    evictions: Mapping[str, Action]  # by pod UID: the latest phase of its eviction
    refusals: Mapping[str, str]  # by pod UID: why it was not evicted
    is_interrupted: bool = False


class RestoreEvictor(Evictor):
    """The evictor, with `requests` as its only source of proposals."""

    input_topics = frozenset({Topic.ACTIONS})
    ends_releases = False  # Outside the paused scope, a released pod belongs to a surge of the running evictor.

    def __init__(
        self,
        context: ProcessorContext,
        cluster: ClusterClient,
        requests: Mapping[str, RestartRequest],
        on_action: Callable[[Action], None],
    ) -> None:
        self._restore_sizer = RestoreSizer(context.view, context.settings, requests)
        super().__init__(context, cluster, self._restore_sizer)
        self._requests, self._on_action = requests, on_action
        self._proposals, self._has_proposed = ProposalTracker(), False
        self._last_actions: dict[str, Action] = {}  # by pod UID, except refusals

    def on_record(self, record: Record) -> None:
        super().on_record(record)
        if isinstance(action := record.body, Action):
            self._on_action(action)
            if action.phase != "refused":
                self._last_actions[action.pod_uid] = action
            if replacement := self.view.get_namespace(action.workload.namespace).pods.get(action.replacement):
                self._restore_sizer.record_replacement(replacement)

    def compute_decisions(self, now_s: float) -> list[RecordBody]:
        if self._has_proposed:
            proposals = self._proposals.renew_expiring_proposals(now_s)
        elif self.view.get_stale_reason(now_s) is None:
            proposals, self._has_proposed = self._create_proposals(now_s), True
        else:
            return []
        for proposal in proposals:
            self._queue.add_proposal(proposal, now_s)
        return super().compute_decisions(now_s)

    def is_idle(self, now_s: float) -> bool:
        return self._has_proposed and super().is_idle(now_s)

    def get_results(self, now_s: float) -> EvictionResults:
        evictions = {uid: action for uid, action in self._last_actions.items() if action.phase in _EVICTED_PHASES}
        refusals = {uid: self._format_refusal(uid, now_s) for uid in self._requests if uid not in evictions}
        return EvictionResults(evictions, refusals)

    def _create_proposals(self, now_s: float) -> list[Proposal]:
        proposals_by_workload: dict[WorkloadId, list[Proposal]] = {}
        for uid in self._requests:
            proposal = self._build_proposal(uid, now_s)
            proposals_by_workload.setdefault(proposal.workload, []).append(proposal)
        return [
            proposal
            for workload, group in proposals_by_workload.items()
            for proposal in self._proposals.replace_for_workload(workload, group, now_s)
        ]

    def _build_proposal(self, pod_uid: str, now_s: float) -> Proposal:
        pod = self._requests[pod_uid].pod
        return Proposal(self.view.get_workload_id(pod), pod.name, pod.uid, "resize", "restore", now_s + TICK_S)

    def _format_refusal(self, pod_uid: str, now_s: float) -> str:
        """Evaluate only `pod_uid` in the gate, since the audit log has only one refusal per workload and code."""
        proposal = self._build_proposal(pod_uid, now_s)
        refused_actions = self._gate.evaluate_workload(proposal.workload, [proposal], now_s).refused_actions
        action = refused_actions[0].action if refused_actions else self._last_actions.get(pod_uid)
        if action is None or not action.code:
            return self.view.get_stale_reason(now_s) or "the command stopped before it reached this pod"
        return f"{action.code}: {action.detail}"


async def evict_pods(
    kube: KubeClient,
    settings: Settings,
    workload_kinds: Sequence[str],
    requests: Mapping[str, RestartRequest],
    timeout_s: float,
    on_action: Callable[[Action], None],
) -> EvictionResults:
    """Evict the pods in `requests` through the gate, until it is idle or `timeout_s` has passed.

    No Lease is acquired: a running evictor holds it, and the pause stops that evictor from acting on these pods.
    """
    cluster = KubeCluster(kube, RESTORE_FIELD_MANAGER)
    services = [
        # Usage is not needed, so the metrics interval is as long as possible.
        ServiceDefinition("watcher", Watcher, lambda context: Watcher(context, kube, DAY_S, workload_kinds)),
        ServiceDefinition(
            "evictor", RestoreEvictor, lambda context: RestoreEvictor(context, cluster, requests, on_action)
        ),
    ]
    driver = EmbeddedDriver(services, settings, None)
    evictor = driver.runners[-1].processor
    assert isinstance(evictor, RestoreEvictor)
    interrupt_event = asyncio.Event()

    async def stop_when_finished() -> None:
        deadline_s, idle_count = time.monotonic() + timeout_s, 0
        while idle_count < _IDLE_CHECK_COUNT and time.monotonic() < deadline_s and not interrupt_event.is_set():
            await asyncio.sleep(TICK_S)
            idle_count = idle_count + 1 if evictor.is_idle(driver.get_time_s()) else 0
        evictor.begin_shutdown()
        driver.stop()

    loop, signals = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)
    for signal_number in signals:
        loop.add_signal_handler(signal_number, interrupt_event.set)
    driver.supervisor.spawn_task(stop_when_finished())
    try:
        await driver.run()
    except UnavailableError as error:
        raise UnavailableError(f"--evict cannot watch the whole cluster: {error}") from error
    finally:
        for signal_number in signals:
            loop.remove_signal_handler(signal_number)
    return evictor.get_results(driver.get_time_s())._replace(is_interrupted=interrupt_event.is_set())
