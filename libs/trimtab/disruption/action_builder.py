"""Builds the `Action` record of a candidate that the gate has approved or refused."""

from msgspec.structs import replace

from trimtab.api.records import Action, SteeringHint
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.resize_planner import IN_PLACE_MODES
from trimtab.cluster.pod_resources import get_pod_sizes, get_running_spec, get_spec_sizes
from trimtab.cluster.pod_startup import estimate_slow_startup_s
from trimtab.cluster.rollouts import compute_workload_generation
from trimtab.descheduling.background_evictions import is_evicted_in_background
from trimtab.disruption.candidates import Candidate
from trimtab.disruption.checks.repeated_failure import count_failed_replacements
from trimtab.disruption.checks.replacement_health import list_newest_pods
from trimtab.disruption.checks.revert_backoff import count_consecutive_reverts
from trimtab.disruption.gate_context import GateContext
from trimtab.scheduling.prediction import summarize_placement

_STEERING_HINT_TTL_S = 3600.0  # A StatefulSet creates the replacement only after the victim has terminated.


def build_refused_action(candidate: Candidate, refusal: Refusal, context: GateContext) -> Action:
    action = _build_base_action(candidate, context)
    if candidate.purposes == ("resize",) and candidate.resize is None:
        # No resize was planned, so the update mode determines the verb.
        policy = context.sizer.get_policy(candidate.pod)
        if policy and policy.update_mode in IN_PLACE_MODES:
            action = replace(action, verb="resize")
    return replace(action, id=f"{action.id}/{refusal.code}", phase="refused", code=refusal.code, detail=refusal.reason)


def build_prepared_action(candidate: Candidate, context: GateContext) -> Action:
    """Return the action of a `candidate` that has passed every check, with all that verification will need."""
    action = _build_base_action(candidate, context)
    if candidate.is_disruptive:
        action = replace(action, expected_startup_s=estimate_slow_startup_s(context.view, candidate.pod))
    if candidate.verb == "evict":
        return _add_placement(_add_replacement(action, candidate, context), candidate, context)
    if candidate.resize:
        return replace(action, sizes=candidate.resize.sizes, old_sizes=get_pod_sizes(candidate.pod))
    return replace(action, deletion_cost=candidate.deletion_cost)


def _build_base_action(candidate: Candidate, context: GateContext) -> Action:
    pod = candidate.pod
    return Action(
        id=f"{pod.uid}@{context.now_s:.3f}",
        phase="prepared",
        verb=candidate.verb,
        workload=context.view.get_workload_id(pod),
        pod=pod.name,
        pod_uid=pod.uid,
        purposes=candidate.purposes,
        reason=candidate.reason,
        started_s=context.now_s,
        source_node=pod.node,
        is_disruptive=candidate.is_disruptive,
        fixes_oom_loop=candidate.fixes_oom_loop,
        strategy=candidate.strategy,
        is_surge=candidate.is_surge,
        needs_larger_node=candidate.needs_larger_node,
        surge_refusal=candidate.surge_refusal.reason if candidate.surge_refusal else "",
        is_urgent=candidate.is_surge and candidate.is_urgent,
        dry_run=context.settings.dry_run,
    )


def _add_replacement(action: Action, candidate: Candidate, context: GateContext) -> Action:
    """Return `action` with the fields that identify the replacement and give its expected size."""
    newest_pods = list_newest_pods(context.view.list_workload_pods(action.workload))
    return replace(
        action,
        sizes=context.get_replacement(candidate).admitted_sizes,
        # The running spec differs from the pod's spec after a resize that the kubelet has not actuated.
        old_sizes=get_spec_sizes(get_running_spec(candidate.pod)),
        replaces_failing_pod=candidate.is_pod_failing,
        failed_replacement_count=count_failed_replacements(candidate, context),
        is_background=is_evicted_in_background(context.settings, candidate.pod),
        generation=compute_workload_generation(context.view, action.workload),
        reverted_move_count=count_consecutive_reverts(context) if "move" in candidate.purposes else 0,
        newest_pod_created_s=newest_pods[0].created_s,
        newest_pod_uids=tuple(sorted(pod.uid for pod in newest_pods)),
    )


def _add_placement(action: Action, candidate: Candidate, context: GateContext) -> Action:
    replacement = context.get_replacement(candidate)
    placement, owner = replacement.placement, replacement.owner
    expires_s = context.now_s + _STEERING_HINT_TTL_S
    if request := candidate.node_request:
        return replace(
            action,
            awaits_node=True,
            steering_hint=SteeringHint(owner.uid, owner.generation, request.domains, expires_s, is_required=True),
            predicted_domains=request.domains,
            domain_pod_counts=request.domain_pod_counts,
        )
    if placement is None:
        reason = f"{action.reason}; no node has capacity, so the replacement is Pending until a node is added"
        return replace(action, awaits_node=True, reason=reason)
    if placement.is_steered:
        hint = SteeringHint(owner.uid, owner.generation, placement.target_domains, expires_s)
        action = replace(action, steering_hint=replace(hint, levels_spread_score=placement.levels_spread_score))
    summary = summarize_placement(context.candidate_builder.cache, candidate.pod, placement)
    return replace(
        action,
        predicted_domains=summary.domains,
        domain_pod_counts=summary.domain_pod_counts,
        reserved_nodes=summary.node_names,
    )
