"""The settings that decisions depend on. A recording carries them, so they contain no address and no secret."""

from msgspec import Struct


class Settings(Struct, frozen=True, kw_only=True):
    cluster: str = "default"
    namespace: str = "trimtab"  # Trimtab's own, which contains the leases
    algorithm: str = "adaptive"
    safety: float = 1.0  # a higher value gives fewer shortfalls and more unused capacity
    default_update_mode: str = ""  # of the workloads that have no VPA object and no label; "" for none
    canary_duration_s: float = 600.0
    policy: str | None = None  # the text of a descheduler policy file
    rebalance: bool = False
    default_constraints: bool = False
    consolidate: bool = False
    max_node_utilization_percent: int = 90
    max_draining_nodes: int = 1
    feature_gates: tuple[str, ...] = ()  # each a comma-separated list of NAME=true or NAME=false
    schedulers: tuple[str, ...] = ()  # NAME=STRATEGY for each compatible scheduler, in addition to the defaults
    dry_run: bool = False
    settle_s: float = 30.0
    evictions_per_minute: int = 30
    max_unavailable_percent: int = 10
    maintenance_window: str = ""
    min_replicas: int = 2
    deletion_cost: bool = False
    max_unready_nodes_percent: int = 20
    surge: bool = False
    request_nodes: bool = False  # implies `surge`
    surge_timeout_s: float = 600.0
    namespace_metrics: bool = False
    ignore_pause: bool = False  # only for `trimtab restore`, which acts on the scope that it has paused

    @property
    def is_surge_enabled(self) -> bool:
        return self.surge or self.request_nodes


def get_skipped_namespaces(settings: Settings) -> tuple[str, str]:
    """Return the namespaces that bypass the webhook, so that neither the cluster nor Trimtab needs it to start."""
    return "kube-system", settings.namespace
