"""Which cluster the watcher connects to, and what it reads there."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WatcherOptions:
    kubeconfig: Path | None = None
    context: str | None = None  # a context of the kubeconfig
    metrics_interval_s: float | None = None  # `None` derives it from the cluster's size
    workload_kinds: tuple[str, ...] = ()  # custom kinds that own pods, as PLURAL.GROUP
