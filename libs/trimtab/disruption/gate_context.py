"""What the gate's checks read, and the predicted replacement that the last few of them share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from trimtab.api.objects import Pod, Workload, WorkloadId
from trimtab.api.records import Action, ContainerResources
from trimtab.api.refusals import Refusal
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.pod_resources import get_pod_sizes, get_spec_sizes
from trimtab.cluster.view import ClusterView
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.admission_acks import AdmissionAcks
from trimtab.disruption.candidates import Candidate, CandidateBuilder
from trimtab.disruption.surge_prediction import SurgePredictor
from trimtab.scheduling.simulation import PredictedPlacement
from trimtab.settings import Settings


class PredictedReplacement(NamedTuple):
    """The pod that `owner` would create after an eviction."""

    pod: Pod
    owner: Workload
    placement: PredictedPlacement | None  # `None` if the pod would be Pending until a node is added.
    admitted_sizes: tuple[ContainerResources, ...]  # The sizes that admission must set; empty if it need not.
    has_required_domains: bool = False

    @property
    def is_steered(self) -> bool:
        return self.has_required_domains or (self.placement is not None and self.placement.is_steered)

    @property
    def needs_admission(self) -> bool:
        return bool(self.admitted_sizes) or self.is_steered


@dataclass
class GateContext:
    """The inputs of one evaluation of `workload`. It is valid until the view or the history changes."""

    view: ClusterView
    settings: Settings
    history: ActionHistory
    acks: AdmissionAcks
    sizer: PodSizer
    candidate_builder: CandidateBuilder
    breaker_refusal: Refusal | None  # Why the circuit breaker is open, if it is.
    workload: WorkloadId
    now_s: float
    _last_prediction: tuple[Candidate, PredictedReplacement | Refusal] | None = field(default=None, init=False)

    @cached_property
    def open_actions(self) -> list[Action]:
        return self.history.list_open_actions(self.workload)

    @cached_property
    def active_pods(self) -> list[Pod]:
        return list(self.view.list_active_pods(self.workload))

    def predict_replacement(self, candidate: Candidate) -> PredictedReplacement | Refusal:
        """Return the replacement of the evicted `candidate`, or why it could not be scheduled.

        Only the last result is cached, since a workload may have thousands of candidates and a placement is large.
        """
        if self._last_prediction is None or self._last_prediction[0] is not candidate:
            self._last_prediction = candidate, self._compute_prediction(candidate)
        return self._last_prediction[1]

    def get_replacement(self, candidate: Candidate) -> PredictedReplacement:
        """Return the replacement of a `candidate` that has passed `PlacementCheck`."""
        replacement = self.predict_replacement(candidate)
        assert isinstance(replacement, PredictedReplacement), f"pod {candidate.pod.name} has no placement"
        return replacement

    def _compute_prediction(self, candidate: Candidate) -> PredictedReplacement | Refusal:
        victim, builder = candidate.pod, self.candidate_builder
        if candidate.is_surge:
            placement = SurgePredictor(builder, self.settings, self.history, self.now_s).predict_placement(candidate)
        else:
            placement = candidate.placement or builder.predict_placement(victim, self.now_s)
            if isinstance(placement, Refusal) and candidate.fixes_oom_loop and builder.is_new_node_required(victim):
                placement = None  # A node autoscaler adds a node only for a Pending pod.
        if isinstance(placement, Refusal):
            return placement
        pod = builder.predict_replacement(victim, needs_larger_node=candidate.needs_larger_node)
        owner = self.view.get_namespace(victim.namespace).get_owner(victim)
        assert isinstance(pod, Pod) and owner is not None, f"pod {victim.name} has a placement but no replacement"
        sizes = get_pod_sizes(pod)
        has_template_sizes = owner.template is not None and sizes == get_spec_sizes(owner.template)
        is_sized_by_admission = self.sizer.get_admission_vpa(victim) and (candidate.resize or not has_template_sizes)
        return PredictedReplacement(
            pod, owner, placement, sizes if is_sized_by_admission else (), candidate.node_request is not None
        )
