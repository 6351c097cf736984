"""Stored forms of VerticalPodAutoscalers, their checkpoints, and HorizontalPodAutoscalers."""

from typing import Literal

from msgspec import field
from msgspec.structs import replace

from trimtab.api.hpa import HpaScaling
from trimtab.api.objects import (
    RESOURCES,
    UNSET_RESOURCES,
    FrozenStruct,
    KubeObject,
    ResourceName,
    Resources,
    Selector,
    WorkloadId,
)


class StartupBoost(FrozenStruct, frozen=True):
    """Extra CPU while a pod starts."""

    factor: int | None = None
    quantity_millicores: int | None = None
    duration_s: int = 0


class ContainerResourcePolicy(FrozenStruct, frozen=True):
    container: str = "*"
    is_off: bool = field(default=False, name="off")
    min_allowed: Resources = UNSET_RESOURCES
    max_allowed: Resources = UNSET_RESOURCES
    controlled_resources: tuple[ResourceName, ...] = field(default=RESOURCES, name="controlled")
    requests_only: bool = False
    # Whether `controlledValues: RequestsAndLimits` is set explicitly.
    preserves_limit_ratio: bool = field(default=False, name="keeps_ratio")
    startup_boost: StartupBoost | None = field(default=None, name="boost")
    oom_bump_ratio: float | None = None
    oom_min_bump_bytes: int | None = None
    memory_window_s: int | None = None
    memory_window_count: int | None = None

    def clamp_amount(self, resource: ResourceName, amount: int) -> int:
        """Raise `amount` to `min_allowed`, then lower it to `max_allowed`. A bound of zero is ignored."""
        amount = max(amount, self.min_allowed.get_amount(resource) or 0)
        return min(amount, self.max_allowed.get_amount(resource) or amount)


DEFAULT_CONTAINER_POLICY = ContainerResourcePolicy()


class EvictionRequirement(FrozenStruct, frozen=True):
    resources: tuple[ResourceName, ...]
    requires_higher_target: bool = field(name="target_higher")


class ContainerRecommendation(FrozenStruct, frozen=True):
    container: str
    target: Resources
    lower_bound: Resources = field(default=UNSET_RESOURCES, name="lower")
    upper_bound: Resources = field(default=UNSET_RESOURCES, name="upper")
    uncapped_target: Resources = field(default=UNSET_RESOURCES, name="uncapped")
    peak_usage: Resources = field(default=UNSET_RESOURCES, name="peak")  # known peaks, which a limit must stay above
    recent_usage: Resources = field(default=UNSET_RESOURCES, name="used")  # the maximum over the replicas
    can_scale_down: bool = field(default=True, name="may_shrink")  # false while there is too little data
    oom_killed_s: float | None = None  # the latest OOM kill that the target accounts for
    oom_limit_bytes: int = 0  # the highest memory limit under which it was recently killed
    confidence: float = 1.0  # 0 to 1
    reason: str = ""
    throttled_millicores: tuple[int, int] | None = None  # the first and the latest CPU limit that throttled it

    def pin_cpu(self, millicores: int) -> "ContainerRecommendation":
        """Return a copy whose CPU target and bounds all equal `millicores`."""
        names = ("target", "lower_bound", "upper_bound", "uncapped_target")
        return replace(self, **{name: getattr(self, name).replace_amount("cpu", millicores) for name in names})


class Condition(FrozenStruct, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    since_s: float = 0.0


UpdateMode = Literal["Off", "Initial", "Recreate", "InPlaceOrRecreate", "InPlace"]


class VerticalPodAutoscaler(KubeObject, frozen=True, kw_only=True, tag="Autoscaler"):
    KIND = "VerticalPodAutoscaler"
    generation: int = 0
    target: WorkloadId | None = None
    selector: Selector | None = None  # the v1beta1 form, in place of a target
    update_mode: UpdateMode = field(default="Recreate", name="mode")  # `Auto` is read as `Recreate`
    recommender: str = "default"
    min_replicas: int | None = None
    evict_after_oom_s: int | None = None
    initial_delay_s: int = 0  # from its creation, during which it sizes no pod
    unknown_fields: tuple[str, ...] = ()  # of `updatePolicy`
    eviction_requirements: tuple[EvictionRequirement, ...] = ()
    container_policies: tuple[ContainerResourcePolicy, ...] = field(default=(), name="policies")
    startup_boost: StartupBoost | None = field(default=None, name="boost")
    # Why the spec is invalid. An invalid VPA changes no pod.
    validation_error: str = field(default="", name="invalid")
    observed_generation: int = 0
    # From its status, which Trimtab or another recommender wrote.
    recommendations: tuple[ContainerRecommendation, ...] = field(default=(), name="advice")
    conditions: tuple[Condition, ...] = ()

    def get_container_policy(self, container: str) -> ContainerResourcePolicy:
        """Return the policy for `container`, else the one for `*`, else the default. They are never merged."""
        by_name = (
            {policy.container: policy for policy in reversed(self.container_policies)}
            if self.container_policies
            else {}
        )
        return by_name.get(container) or by_name.get("*") or DEFAULT_CONTAINER_POLICY


class HistogramCheckpoint(FrozenStruct, frozen=True):
    reference_s: float | None = None
    total_weight: float = 0.0
    bucket_weights: dict[int, int] = {}


class VpaCheckpoint(KubeObject, frozen=True, kw_only=True, tag="Checkpoint"):
    KIND = "VerticalPodAutoscalerCheckpoint"
    vpa_name: str = field(name="autoscaler")
    container: str
    version: str = "v3"
    first_sample_s: float | None = None
    last_sample_s: float | None = None
    sample_count: int = 0
    cpu_histogram: HistogramCheckpoint = field(default=HistogramCheckpoint(), name="cpu")
    memory_histogram: HistogramCheckpoint = field(default=HistogramCheckpoint(), name="memory")


class HorizontalPodAutoscaler(KubeObject, frozen=True, kw_only=True, tag="HorizontalAutoscaler"):
    KIND = "HorizontalPodAutoscaler"
    target: WorkloadId
    # Each is a resource and a container name, which is "" for the whole pod.
    utilization_metrics: tuple[tuple[ResourceName, str], ...] = field(default=(), name="utilization_of")
    scaling: HpaScaling | None = None  # set if it scales on CPU utilisation
