"""How a HorizontalPodAutoscaler scales on CPU utilisation, and the CPU requests that Trimtab sets under it."""

from typing import Literal

from trimtab.api.objects import FrozenStruct

DEFAULT_TOLERANCE = 0.1  # kube-controller-manager's --horizontal-pod-autoscaler-tolerance

CpuRequests = dict[str, int]  # In millicores, by container name.


class HpaScaling(FrozenStruct, frozen=True):
    """The fields of an HPA that determine its replica count."""

    min_replicas: int
    max_replicas: int
    # Each is a container name, which is "" for the whole pod, and its target utilisation in percent.
    cpu_targets: tuple[tuple[str, int], ...]
    has_other_metrics: bool = False
    scale_up_tolerance: float = DEFAULT_TOLERANCE
    scale_down_tolerance: float = DEFAULT_TOLERANCE

    @property
    def peak_replicas(self) -> int:
        """The replica count that the known peak must fit in."""
        return max(self.min_replicas, self.max_replicas // 2, 1)

    def get_target_percent(self, container: str) -> int | None:
        """Return the lowest target of the metrics that include `container`, or `None` if none does."""
        return min((percent for name, percent in self.cpu_targets if name in ("", container)), default=None)


class HpaAlternative(FrozenStruct, frozen=True):
    """A change to the HPA that would cost less than the best requests alone. Trimtab never applies it."""

    scaling: HpaScaling
    requests: CpuRequests
    saving_percent: int


class HpaPlan(FrozenStruct, frozen=True):
    """The cheapest safe CPU requests of a workload, from a simulation of its HPA over its demand history."""

    scaling: HpaScaling
    requests: CpuRequests  # Of the containers that a CPU metric includes.
    mean_replicas: float
    peak_millicores: int  # The known peak of those containers' usage, summed over all pods.
    # Their total request at `maxReplicas`, with `requests` and with the original ones.
    capacity_millicores: int
    original_capacity_millicores: int | None = None
    original_mean_replicas: float | None = None
    limited_by: str = ""  # What keeps `requests` from being lower, or from being high enough for the peak.
    alternative: HpaAlternative | None = None


class HpaStep(FrozenStruct, frozen=True):
    """A change of the requests whose effect on the replica count is not verified yet."""

    previous_requests: CpuRequests
    predicted_replicas: int
    started_s: float
    applied_s: float | None = None  # When every pod had the new requests.


HpaPhase = Literal["waiting", "stepping", "steady", "raised", "reverted"]


class HpaSizing(FrozenStruct, frozen=True):
    """The state of a workload whose CPU requests are sized under its HPA."""

    phase: HpaPhase = "waiting"
    detail: str = ""  # The cause of `phase`.
    requests: CpuRequests = {}  # What pods get now; empty while they keep the template's.
    plan: HpaPlan | None = None
    step: HpaStep | None = None
    backoff_until_s: float = 0.0  # No request is lowered before then.
    failure_count: int = 0  # Consecutive steps that were reverted.
