"""The annotations that Trimtab reads or writes. Records carry no others, since annotations may contain secrets."""

# On a workload or a namespace: none of its pods is changed. On Trimtab's own namespace: no pod is changed.
PAUSED = "trimtab.io/paused"
EXEMPT = "trimtab.io/exempt"  # on a pod, a workload or a namespace: it is never disrupted
MAINTENANCE_WINDOW = "trimtab.io/maintenance-window"  # on a workload, its VPA object or a namespace
# On a workload or a namespace: the resource policy of the label `trimtab.io/update-mode`.
MIN_ALLOWED = "trimtab.io/min-allowed"
MAX_ALLOWED = "trimtab.io/max-allowed"
CONTROLLED_RESOURCES = "trimtab.io/controlled-resources"
CONTROLLED_VALUES = "trimtab.io/controlled-values"
CANARY = "trimtab.io/canary"  # on a pod that admission lowered ahead of its siblings
HPA_AWARE = "trimtab.io/hpa-aware"  # on a VPA object: "true" has CPU requests sized under an HPA on CPU utilisation
STEERED = "trimtab.io/steered"  # on a pod that admission steered
RELEASED = "trimtab.io/released"  # on a pod that a surge released from its ReplicaSet: a `ReleaseMarker` as JSON
REQUIRED_DOMAINS = "trimtab.io/required-domains"  # on a node request's pod: the node affinity that admission added
ORIGINAL_SIZES = "trimtab.io/original-sizes"  # on a pod that admission sized: its original requests and limits
SIZE_REFUSED = "trimtab.io/size-refused"  # on a pod that has its template's size since a sized pod was not created
OBSERVED_CONTAINERS = "vpaObservedContainers"  # on a pod under a VPA object: the containers that admission saw
UNREADABLE = "trimtab.io/unreadable"  # only in records: the decoding error of an object that a placeholder replaces
MANAGED_DELETION_COST = "trimtab.io/deletion-cost"  # the cost that Trimtab set, as opposed to another writer's
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"  # on a pod or a node
SCALE_DOWN_DISABLED = "cluster-autoscaler.kubernetes.io/scale-down-disabled"  # on a node
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SAFE_TO_EVICT_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"

_ALLOWED_PREFIXES = (
    "trimtab.io/",
    DELETION_COST,
    DO_NOT_DISRUPT,
    SCALE_DOWN_DISABLED,
    SAFE_TO_EVICT,
    SAFE_TO_EVICT_VOLUMES,
    "descheduler.alpha.kubernetes.io/",
    "kubernetes.io/config.mirror",
    "kubernetes.io/config.source",
    OBSERVED_CONTAINERS,
    "vpaCpuStartupBoost/",
    "vpa-post-processor.kubernetes.io/",
)


def filter_annotations(annotations: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in annotations.items() if key.startswith(_ALLOWED_PREFIXES)}


def is_annotation_enabled(annotations: dict[str, str], key: str) -> bool:
    """Return whether `key` has any value but `false`, which is safe since these annotations only restrict Trimtab."""
    return annotations.get(key, "false").lower() != "false"
