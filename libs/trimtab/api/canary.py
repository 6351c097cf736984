"""The stored state of a labelled workload's canaries. It is part of `WorkloadBaseline`."""

from trimtab.api.objects import FrozenStruct, ResourceName, Resources

RequestsByContainer = dict[str, Resources]


class CanaryTrial(FrozenStruct, frozen=True):
    """The observation of the one pod that runs with lower requests than the proven ones."""

    pod: str
    pod_uid: str
    requests: RequestsByContainer  # Only those that are lower than the proven ones.
    observed_s: float  # When the pod was first seen on a node with `requests`.
    max_restart_count: int  # Over all containers, with the restarts that the resize itself causes.
    started_s: float | None = None  # Since when it has been Ready with `requests`.
    ready_since_s: float | None = None  # As the pod reported it at `started_s`.


class CanaryFloor(FrozenStruct, frozen=True):
    """The minimum request after a failed canary. Amounts are in millicores or bytes."""

    container: str
    resource: ResourceName
    amount: int
    failed_amount: int
    cause: str
    retry_s: float | None = None  # When `amount` falls to just above `failed_amount`; `None` once it has.


class CanaryState(FrozenStruct, frozen=True):
    proven_requests: RequestsByContainer = {}  # The lowest with which a pod is known to run.
    node_type: str = ""  # A DaemonSet has one state per node type.
    floors: tuple[CanaryFloor, ...] = ()
    trial: CanaryTrial | None = None
