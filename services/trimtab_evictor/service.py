"""Takes a proposal through the gate to the API call and to a verified outcome.

The methods of `Evictor` are in the order in which one action passes through them:

1. `on_record` queues the proposal.
2. `compute_decisions` has the gate evaluate the workload. An approved action is in phase `prepared`.
3. `apply_decisions` waits for admission's ack, revalidates, publishes phase `intent`, calls the API server, and
   publishes phase `done`.
4. Each later `compute_decisions` verifies the action against the view, until it reaches a final phase.

In a surge, step 3 releases the pod and publishes phase `released`. `SurgeExecutor` later evicts it, or rolls back.
"""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, dropwhile

from msgspec.structs import replace

from trimtab.api.annotations import PAUSED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import Pod, Workload
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.proposals import PROPOSAL_LIFETIME_S
from trimtab.api.records import Action, Proposal, Record, RecordBody
from trimtab.api.refusals import Refusal, RefusalCode, RequeueTrigger
from trimtab.api.topics import Topic, get_record_address
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.pdb import check_pdb
from trimtab.cluster.pod_startup import DEFAULT_STARTUP_S
from trimtab.cluster.view import Change
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.action_trackers import ActionEntry
from trimtab.disruption.admission_acks import AdmissionAcks, is_admission_required
from trimtab.disruption.gate import Gate
from trimtab.disruption.move_deferrals import MoveDeferrals
from trimtab.disruption.surge_verification import SurgeVerifier
from trimtab.disruption.verification import ActionVerifier
from trimtab.errors import UnavailableError
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab.units import DAY_S
from trimtab_evictor.cluster_client import TOO_SLOW_REFUSAL, ClusterClient
from trimtab_evictor.gate_status import GateStatusPublisher
from trimtab_evictor.node_strategies import NodeStrategyRunner, UsageSources
from trimtab_evictor.surge_executor import SurgeExecutor
from trimtab_evictor.work_queue import ProposalQueue

_ADMISSION_ACK_TIMEOUT_S = 10.0
_REVALIDATION_TTL_S = 5.0  # If the call is not sent this soon after revalidation starts, the action is abandoned.
# These two keep a round short, so that an OOM fix never waits behind thousands of resizes and the lease is renewed.
_MAX_PREPARED_ACTIONS = 8
_MAX_COST_PER_ROUND = 200  # In evaluations of one resize proposal.
_MOVE_PROPOSAL_COST = 12
_MOVE_COST_PER_NODE = 0.015
_MAX_REREAD_SIBLINGS = 32
_PRUNE_INTERVAL_S = 30.0

_POD_CHANGED_REFUSAL = Refusal(RefusalCode.POD_CHANGED, "the pod has changed since it was evaluated")
_PLAN_CHANGED_REFUSAL = Refusal(RefusalCode.PLAN_CHANGED, "the cluster changed while the action was being prepared")
_NEW_LEADER_REFUSAL = Refusal(RefusalCode.NEW_LEADER, "the evictor that prepared it has stopped")
_ACK_TIMEOUT_REFUSAL = Refusal(
    RefusalCode.NO_ADMISSION, "admission did not confirm the size or the steering hint in time"
)


class Evictor(Processor):
    input_topics = frozenset({Topic.PROPOSALS, Topic.RECOMMENDATIONS, Topic.ACTIONS, Topic.ACKS, Topic.VIOLATIONS})
    # A failed eviction affects decisions during its back-off, which is at most a day, and for a day after that.
    lookback_s = {Topic.ACTIONS: 2.0 * DAY_S, Topic.PROPOSALS: PROPOSAL_LIFETIME_S}
    needs_lease = True
    ends_releases = True  # Whether it evicts or restores every released pod in the cluster.

    def __init__(
        self,
        context: ProcessorContext,
        cluster: ClusterClient,
        sizer: PodSizer | None = None,
        usage_sources: UsageSources | None = None,
    ) -> None:
        super().__init__(context)
        self._cluster = cluster
        self._history, self._acks, self._queue = ActionHistory(), AdmissionAcks(), ProposalQueue()
        self._sizer = sizer or PodSizer(self.view, self.settings)
        self._gate = Gate(self.view, self.settings, self._history, self._acks, self._sizer)
        verifier_inputs = self._gate.cache, self.settings, self._history, self._acks, self._sizer
        self._verifier = ActionVerifier(*verifier_inputs, is_replay=cluster.is_recorded)
        self._surge_verifier = SurgeVerifier(*verifier_inputs, is_replay=cluster.is_recorded)
        self._surges = SurgeExecutor(
            context, cluster, self._history, self._gate, self._surge_verifier, is_enabled=self.ends_releases
        )
        self._nodes = NodeStrategyRunner(context, self._gate, self._history, self._acks, usage_sources)
        self._prepared_actions: dict[str, Action] = {}  # By ID: those prepared since this replica became the leader.
        self._deferrals = MoveDeferrals(self._history)
        self._statuses = GateStatusPublisher(dry_run=self.settings.dry_run)
        self._is_leading = False
        self._last_pruned_s = self._last_withdrawn_s = 0.0
        self._is_shutting_down = False

    # Step 1: queue proposals, and requeue a workload when its decision may have changed.

    def on_record(self, record: Record) -> None:
        body = record.body
        if isinstance(body, Proposal):
            self._queue.add_proposal(body, record.time_s)
        elif isinstance(body, Action):
            # A dry run may share its topics with a live run.
            if body.dry_run == self.settings.dry_run:
                self._history.record_action(body, record.time_s)
                self._prune_expired(record.time_s)
        elif get_record_address(body).topic is Topic.VIOLATIONS:
            self._nodes.on_record(record)
        elif workload := self._sizer.on_record(record):
            self._queue.requeue_changed_workload(workload)
        else:
            if not (self._is_leading and self.context.is_leader()):
                self._statuses.load_record(record)
            had_live_replica = self._acks.has_live_replica(record.time_s)
            self._acks.on_record(record)
            if not had_live_replica and self._acks.has_live_replica(record.time_s):
                self._queue.requeue_refused_workloads(RequeueTrigger.ADMISSION_AVAILABLE)

    def on_change(self, change: Change) -> None:
        changed_object = change.object
        if isinstance(changed_object, Pod) and change.new is None:
            self._history.delete_pod_entries(changed_object.uid)
        if not self._queue:
            return
        if isinstance(changed_object, Pod | Workload):
            self._queue.requeue_changed_workload(self.view.get_workload_id(changed_object))
        elif isinstance(changed_object, PodDisruptionBudget):
            self._queue.requeue_refused_workloads(RequeueTrigger.PDB_CHANGED, changed_object.namespace)
        elif isinstance(change.old, Namespace):
            if PAUSED in change.old.annotations:
                self._queue.requeue_refused_workloads(RequeueTrigger.PAUSE_CHANGED)
            if change.old.annotations != changed_object.annotations:
                self._queue.requeue_namespace(changed_object.name)
        elif isinstance(vpa := change.old, VerticalPodAutoscaler) and vpa.target:
            has_same_annotations = change.new is not None and change.new.annotations == vpa.annotations
            if not has_same_annotations:
                self._queue.requeue_changed_workload(vpa.target)

    # Step 2: evaluate the due workloads.

    def compute_decisions(self, now_s: float) -> list[RecordBody]:
        self._prune_expired(now_s)
        self.has_backlog = False
        actions: list[RecordBody] = [*self._advance_open_actions(now_s)]
        if self._can_start_action():
            self._nodes.update_tasks(now_s)
            # The node strategies come second, so that they start no task in the round in which other moves start.
            actions += self._evaluate_due_workloads(now_s)
            node_proposals = self._nodes.compute_proposals(now_s, has_backlog=self.has_backlog)
            for proposal in node_proposals:
                self._queue.add_proposal(proposal, now_s)
                self._queue.requeue_workload(proposal.workload)
            actions += self._nodes.compute_changed_violations()
            if node_proposals and not self.has_backlog:
                actions += self._evaluate_due_workloads(now_s)
        if now_s - self._last_withdrawn_s > _PRUNE_INTERVAL_S:
            self._last_withdrawn_s = now_s
            self._statuses.withdraw_unproposed(self._queue, now_s)
        return [*actions, *self._statuses.pop_records()]

    def _can_start_action(self) -> bool:
        """Return false during shutdown, and while an action is in phase `intent`: its effect on limits is unknown."""
        open_actions = self._history.open_actions.values()
        return not self._is_shutting_down and not any(action.phase == "intent" for action, _ in open_actions)

    def _evaluate_due_workloads(self, now_s: float) -> Iterator[Action]:
        """Yield the refusals to log, and the prepared actions that admission must acknowledge."""
        workloads = self._queue.iter_due_workloads(now_s, lambda code: self._gate.is_queue_blocked(code, now_s))
        total_cost, move_cost = 0, _MOVE_PROPOSAL_COST + int(_MOVE_COST_PER_NODE * len(self.view.nodes))
        for workload, max_rank in chain(
            ((workload, self._deferrals.get_max_rank(now_s)) for workload in workloads),
            (item for item in self._deferrals.iter_released_workloads(now_s) if item[0] in self._queue),
        ):
            is_round_full = len(self._prepared_actions) >= _MAX_PREPARED_ACTIONS or total_cost >= _MAX_COST_PER_ROUND
            if is_round_full and not self._queue.may_be_urgent(workload):
                self.has_backlog = total_cost >= _MAX_COST_PER_ROUND
                return
            proposals = self._queue.list_proposals(workload)
            total_cost += max(1, sum(move_cost if item.purpose == "move" else 1 for item in proposals))
            decision = self._gate.evaluate_workload(workload, proposals, now_s, max_rank)
            yield from self._queue.record_decision(workload, decision, now_s)
            self._statuses.set_refusals(workload, decision.refusals_by_purpose, now_s)
            if decision.delegated_proposal:
                self._queue.add_proposal(decision.delegated_proposal, now_s)
            if action := decision.approved_action:
                self._prepared_actions[action.id] = self._record_action(action)
                if decision.rank:
                    self._deferrals.record_action(action, decision.rank)
                if self._needs_admission_ack(action):
                    yield action
            elif decision.rank:
                self._deferrals.defer_workload(workload, decision.rank, now_s)

    def _needs_admission_ack(self, action: Action) -> bool:
        return is_admission_required(action) and not self.settings.dry_run

    # Step 3: revalidate each prepared action, and call the API server.

    async def apply_decisions(self, publish: PublishFunction) -> None:
        async for action in self._surges.end_releases():
            if action.phase == "done":
                self._queue.record_success(action.workload)
            await publish([self._record_action(action)])
        for action in list(self._prepared_actions.values()):
            if not self._can_start_action() or not self.context.is_leader():
                return
            now_s = self.context.get_time_s()
            if not self._needs_admission_ack(action) or self._acks.is_action_acknowledged(action.id, now_s):
                await self._execute_action(action, publish)

    async def _execute_action(self, prepared_action: Action, publish: PublishFunction) -> None:
        started_s = self.context.get_time_s()
        pod = self.view.get_namespace(prepared_action.workload.namespace).pods.get(prepared_action.pod)
        try:
            action = await self._check_live_objects(prepared_action, pod) or self._reevaluate_action(prepared_action)
        except UnavailableError as error:
            action = Refusal(RefusalCode.API_UNAVAILABLE, str(error))
        if isinstance(action, Refusal):
            await publish([self._abandon_action(prepared_action, action)])
            return
        assert pod is not None
        del self._prepared_actions[action.id]
        if self.settings.dry_run:
            await publish([self._record_action(replace(action, phase="simulated", detail="this is a dry run"))])
            return

        def can_send_call() -> bool:
            return self.context.is_leader() and self.context.get_time_s() - started_s <= _REVALIDATION_TTL_S

        await publish([self._record_action(replace(action, phase="intent"))])
        refusal: Refusal | None = TOO_SLOW_REFUSAL
        if can_send_call():
            # Without a response this raises and the action stays in phase `intent`, for verification to resolve.
            grace_period_s = self._gate.get_grace_period_s(action)
            refusal = await self._cluster.execute_action(action, pod, grace_period_s, can_send_call)
        if refusal:
            await publish([self._abandon_action(action, refusal)])
        elif action.is_surge:
            await publish([self._record_action(replace(action, phase="released"))])
        else:
            self._queue.record_success(action.workload)
            await publish([self._record_action(replace(action, phase="done"))])

    async def _check_live_objects(self, action: Action, pod: Pod | None) -> Refusal | None:
        """Reread `pod` and its Ready siblings from the API server, since the view can lag by seconds."""
        if pod is None:
            return _POD_CHANGED_REFUSAL
        siblings = [
            sibling
            for sibling in self.view.list_workload_pods(action.workload)
            if sibling is not pod and sibling.is_active and sibling.ready
        ]
        siblings = siblings[-_MAX_REREAD_SIBLINGS:] if action.is_disruptive and pod.ready else []
        live_pod, *live_siblings = await asyncio.gather(
            *(self._cluster.get_pod(cached_pod.namespace, cached_pod.name) for cached_pod in (pod, *siblings))
        )
        if live_pod is None or replace(live_pod, status_details=pod.status_details) != pod:
            return _POD_CHANGED_REFUSAL
        for sibling, live_sibling in zip(siblings, live_siblings, strict=True):
            if not (live_sibling and live_sibling.uid == sibling.uid and live_sibling.is_active and live_sibling.ready):
                return Refusal(RefusalCode.POD_CHANGED, f"pod {sibling.name} has just become unavailable")
        # The Eviction API enforces PDBs itself; nothing does for a resize that restarts a container, or a dry run.
        if action.is_disruptive and not action.is_surge and (action.verb == "resize" or self.settings.dry_run):
            return check_pdb(pod, await self._cluster.list_pdbs(pod.namespace))
        return None

    def _reevaluate_action(self, action: Action) -> Action | Refusal:
        """Return `action` with an up-to-date prediction if the gate still approves it, and otherwise a refusal.

        The actions that were prepared later already allow for this one. If it allowed for them too, two actions that
        compete for a node would each invalidate the other's steering hint, at every retry. The fix of an OOM loop
        takes precedence regardless.
        """
        proposals = self._queue.list_proposals(action.workload)
        with ExitStack() as stack:
            for later_action in dropwhile(lambda other: other.id != action.id, self._prepared_actions.values()):
                if later_action.id == action.id or not later_action.fixes_oom_loop:
                    stack.enter_context(self._history.exclude_action(later_action))
            decision = self._gate.evaluate_workload(action.workload, proposals, self.context.get_time_s())
        new_action = decision.approved_action
        if new_action and _get_comparison_key(new_action) == _get_comparison_key(action):
            return replace(new_action, id=action.id, started_s=action.started_s, steering_hint=action.steering_hint)
        for refused_action, refusal in decision.refused_actions:
            if refused_action.pod_uid == action.pod_uid:
                return refusal
        return _PLAN_CHANGED_REFUSAL

    # Step 4: verify the open actions, and abandon the prepared ones that cannot proceed.

    def _advance_open_actions(self, now_s: float) -> Iterator[Action]:
        entries = list(self._history.open_actions.values())
        is_view_fresh = bool(entries) and self.view.get_stale_reason(now_s) is None
        for entry in entries:
            action = entry.action
            if action.is_surge and action.phase != "prepared":
                if next_action := self._advance_surge(entry, now_s, is_view_fresh=is_view_fresh):
                    yield next_action
            elif action.phase != "prepared":
                if is_view_fresh and (next_action := self._verifier.compute_next_phase(entry, now_s)):
                    yield self._record_action(next_action)
            elif action.id not in self._prepared_actions or self._is_shutting_down:
                yield self._abandon_action(action, _NEW_LEADER_REFUSAL)
            elif self._needs_admission_ack(action) and now_s - action.started_s > _ADMISSION_ACK_TIMEOUT_S:
                yield self._abandon_action(action, _ACK_TIMEOUT_REFUSAL)

    def _advance_surge(self, entry: ActionEntry, now_s: float, *, is_view_fresh: bool) -> Action | None:
        """Record and return the next phase of a surge. A shutdown rolls it back, since no successor may come."""
        action = self._surge_verifier.compute_next_phase(entry, now_s) if is_view_fresh else None
        if action is None and self._is_shutting_down and entry.action.phase != "done":
            action = replace(entry.action, phase="abandoned", code=RefusalCode.NEW_LEADER, detail="the evictor stopped")
        if action is None:
            return None
        if action.phase in ("missed", "abandoned"):
            self._surges.request_rollback(action)
            self._queue.record_failure(action.workload, now_s)
        return self._record_action(action)

    # State that all steps share, and the processor's lifecycle.

    def _abandon_action(self, action: Action, refusal: Refusal) -> Action:
        self._prepared_actions.pop(action.id, None)
        now_s = self.context.get_time_s()
        self._queue.record_failure(action.workload, now_s, refusal.retry_after_s)
        self._statuses.set_refusals(action.workload, dict.fromkeys(action.purposes, refusal), now_s)
        return self._record_action(replace(action, phase="abandoned", code=refusal.code, detail=refusal.reason))

    def _record_action(self, action: Action) -> Action:
        """Add a new phase of `action` to the history, requeue the workloads that it affects, and return `action`."""
        self._history.record_action(action, self.context.get_time_s())
        self._queue.requeue_workload(action.workload)
        if action.verb == "evict" and (action.target_node or action.phase in ("missed", "abandoned", "simulated")):
            self._queue.requeue_waiting_moves()
        return action

    def _prune_expired(self, now_s: float) -> None:
        if now_s - self._last_pruned_s > _PRUNE_INTERVAL_S:
            self._last_pruned_s = now_s
            self._history.prune_expired(now_s)
            self._queue.prune_expired(now_s)

    def on_started_leading(self) -> None:
        self._is_leading = True
        self._prepared_actions.clear()
        self._nodes.reset_state()

    async def serve(self, publish: PublishFunction) -> None:
        await self._nodes.poll_usage()

    def begin_shutdown(self) -> None:
        self._is_shutting_down = True

    def get_pending_work(self) -> str | None:
        if not self.context.is_leader() or self.settings.dry_run:
            return None
        for action, _ in self._history.open_actions.values():
            if action.is_surge and action.phase in ("intent", "released"):
                return f"the surge of {action.workload.namespace}/{action.pod}"
        return self._surges.describe_pending_rollback()

    def is_idle(self, now_s: float) -> bool:
        """Return whether no work is pending. A slow startup, or a wait for a new node, is verified by the next run."""
        has_pending_verification = any(
            now_s - time_s <= DEFAULT_STARTUP_S
            if action.phase == "placed"
            else not (action.awaits_node and action.replacement)
            for action, time_s in self._history.open_actions.values()
        )
        return (
            not has_pending_verification
            and not self.get_pending_work()
            and self._queue.is_idle(now_s)
            and not self._deferrals
            and self._nodes.is_idle()
        )


def _get_comparison_key(action: Action) -> tuple[object, ...]:
    """Return the fields of `action` that admission has acknowledged, which revalidation must not change."""
    hint = action.steering_hint
    steering = hint and (hint.owner_generation, {key: set(domains) for key, domains in hint.target_domains.items()})
    return action.pod_uid, action.verb, action.is_disruptive, action.is_surge, action.sizes, steering
