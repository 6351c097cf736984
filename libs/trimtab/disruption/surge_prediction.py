"""Decides whether a pod that may surge has quota and a node for its second copy, or should ask for a node."""

from typing import NamedTuple

from trimtab.api.objects import RESOURCES, Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.surge import check_surge_quota
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.candidates import Candidate, CandidateBuilder
from trimtab.scheduling.simulation import PredictedPlacement
from trimtab.scheduling.surge_placement import SurgeSimulation
from trimtab.settings import Settings

_RETRY_DELAY_S = 5.0  # The end of another workload's surge does not requeue this one.
_QUOTA_RELEASE_TIMEOUT_S = 120.0  # From an eviction until the quota's status no longer includes the pod.


class SurgePredictor(NamedTuple):
    builder: CandidateBuilder
    settings: Settings
    history: ActionHistory
    now_s: float

    def predict_placement(self, candidate: Candidate) -> PredictedPlacement | Refusal | None:
        """Return the placement of the surged replacement, or `None` if it must wait for a new node.

        A refusal with the code `NO_SURGE` means that the gate should evaluate an eviction that comes first instead.
        """
        pod, builder = candidate.pod, self.builder
        replacement = builder.predict_replacement(pod, needs_larger_node=candidate.needs_larger_node)
        if isinstance(replacement, Refusal):
            return replacement
        if refusal := check_surge_quota(builder.cache.view, replacement):
            return self._wait_or_fall_back(candidate, refusal)
        if candidate.node_request:
            return None
        if candidate.needs_larger_node:
            simulation = builder.simulate_surge(pod)
            return simulation if isinstance(simulation, Refusal) else simulation.check_larger_node()
        planned = candidate.placement or builder.predict_placement(pod, self.now_s)
        if isinstance(planned, Refusal) and not (
            self.settings.request_nodes and planned.code is not RefusalCode.WAITING
        ):
            return planned
        if isinstance(simulation := builder.simulate_surge(pod), Refusal):
            return simulation
        placement = planned
        if isinstance(planned, PredictedPlacement):
            placement = simulation.predict_placement(planned, can_steer=builder.can_steer(self.now_s))
            if isinstance(placement, Refusal) and placement.code is RefusalCode.OUTSCORED:
                # `AdmissionCheck` then waits for a replica, so that a restart of admission costs no availability.
                placement = simulation.predict_placement(planned, can_steer=True)
        if isinstance(placement, PredictedPlacement):
            return placement
        refusal = self._wait_or_fall_back(candidate, placement, simulation)
        if (
            self.settings.request_nodes
            and refusal.code is RefusalCode.NO_SURGE
            and "move" not in candidate.purposes
            and _has_larger_request(replacement, pod)
            and simulation.is_new_node_sufficient(builder.cache.node_table.all_nodes)
        ):
            return None
        return refusal

    def _wait_or_fall_back(
        self, candidate: Candidate, refusal: Refusal, simulation: SurgeSimulation | None = None
    ) -> Refusal:
        """Wait while another surge may hold what this one lacks, unless `candidate` fixes an OOM kill."""
        if not candidate.is_urgent and self._has_competing_surge(candidate.pod, refusal.code, simulation):
            reason = f"waiting for another surge to end, since {refusal.reason}"
            return Refusal(RefusalCode.MAX_SURGE, reason, until_s=self.now_s + _RETRY_DELAY_S)
        return Refusal(RefusalCode.NO_SURGE, refusal.reason)

    def _has_competing_surge(self, pod: Pod, code: RefusalCode, simulation: SurgeSimulation | None) -> bool:
        view, history = self.builder.cache.view, self.history
        entries = list(history.open_actions.values())
        if code is RefusalCode.QUOTA:
            entries += history.disruptions.list_entries_since(self.now_s - _QUOTA_RELEASE_TIMEOUT_S)
        surges = [action for action, _ in entries if action.is_surge]
        if simulation and code is RefusalCode.NO_CAPACITY:
            # A replacement without a node reserves capacity on every node to which it may be bound.
            if any(
                simulation.can_use_capacity(action.source_node) or not action.target_node
                for action in surges
                if action.target_node or not action.awaits_node
            ):
                return True
        elif any(action.workload.namespace == pod.namespace for action in surges):
            return True
        # A pod on a failed node may never finish terminating.
        return any(
            sibling.is_released and (node := view.nodes.get(sibling.node)) is not None and node.ready
            for sibling in view.list_workload_pods(view.get_workload_id(pod))
        )


def _has_larger_request(replacement: Pod, pod: Pod) -> bool:
    new_requests, old_requests = (compute_pod_requests(each.spec).requested for each in (replacement, pod))
    return any(new_requests.get(resource, 0) > old_requests.get(resource, 0) for resource in RESOURCES)
