"""Stored forms of the objects that limit a namespace's disruptions and resources."""

from msgspec import field

from trimtab.api.objects import UNSET_RESOURCES, FrozenStruct, KubeObject, ResourceName, Resources, Selector


class PodDisruptionBudget(KubeObject, frozen=True, kw_only=True, tag="Budget"):
    KIND = "PodDisruptionBudget"
    selector: Selector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    always_allow_unhealthy: bool = False
    is_status_current: bool = field(default=True, name="observed")  # its status describes its latest spec
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    expected_pods: int = 0


class LimitRangeItem(FrozenStruct, frozen=True):
    minimum: Resources = UNSET_RESOURCES
    maximum: Resources = UNSET_RESOURCES
    default_limits: Resources = UNSET_RESOURCES
    default_requests: Resources = UNSET_RESOURCES
    max_ratio: tuple[tuple[ResourceName, float], ...] = ()


class LimitRange(KubeObject, frozen=True, kw_only=True):
    KIND = "LimitRange"
    container_limits: tuple[LimitRangeItem, ...] = field(default=(), name="container")
    pod_limits: tuple[LimitRangeItem, ...] = field(default=(), name="pod")


class ResourceQuota(KubeObject, frozen=True, kw_only=True, tag="Quota"):
    """Amounts are keyed by the quota's resource names, such as `requests.cpu`; CPU is in millicores."""

    KIND = "ResourceQuota"
    hard: dict[str, int] = {}
    used: dict[str, int] = {}
    scopes: Selector = ()  # the key is the scope's name
