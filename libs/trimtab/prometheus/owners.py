"""Resolves pods, including deleted ones, to their workloads."""

import asyncio
import re

from trimtab.cluster.sizing_groups import mask_run_id
from trimtab.prometheus.namespaces import POD_LABELS, NamespaceClient
from trimtab.prometheus.workload_names import KindAndName, guess_controller_owner, guess_workload

_OWNER_METRICS = {
    "Pod": ("kube_pod_owner", "pod"),
    "ReplicaSet": ("kube_replicaset_owner", "replicaset"),
    "ReplicationController": ("kube_replicationcontroller_owner", "replicationcontroller"),
    "Job": ("kube_job_owner", "job_name"),
}
_NO_OWNER_KINDS = ("", "<none>")
_SINGLE_RUN_KINDS = ("Pod", "Job", "Workflow", "TaskRun", "SparkApplication")  # Each run is an object with a new name.
_ORDINAL_PATTERN = re.compile(r".+-[0-9]{1,2}")


class OwnerResolver:
    """The owner references of one namespace, from kube-state-metrics. The fallback is the pod's name."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._owners: dict[KindAndName, KindAndName | None] = {}

    async def load_owners(self, client: NamespaceClient, span_s: int, end_s: float) -> None:
        await asyncio.gather(*(self._load_owners_of_kind(client, kind, span_s, end_s) for kind in _OWNER_METRICS))

    def get_workload_key(self, pod: str) -> str:
        """Return the workload of `pod` as `namespace/Kind/name`.

        The copies of a static pod are one workload, and so are single runs whose names differ only in a run ID.
        """
        kind, name = self.list_owners(pod)[-1]
        if node := self._get_mirror_node(pod):
            kind, name = "StaticPod", pod.removesuffix(f"-{node}")
        elif kind in _SINGLE_RUN_KINDS and not (kind == "Pod" and _ORDINAL_PATTERN.fullmatch(name)):
            name = mask_run_id(name)
        return f"{self.namespace}/{kind}/{name}"

    def list_owners(self, pod: str) -> list[KindAndName]:
        """Return the controller of `pod`, then the owner of that controller. A pod without one is its own workload."""
        if (controller := self._find_controller(pod)) is None:
            return [guess_workload(pod)]
        owner = self._owners[controller] if controller in self._owners else guess_controller_owner(controller)
        return [controller, owner] if owner and owner[0] != "Node" else [controller]

    def is_guessed(self, pod: str) -> bool:
        """Return whether the workload of `pod` is derived from a name, and not from owner references."""
        controller = self._find_controller(pod)
        return controller is None or (controller not in self._owners and bool(guess_controller_owner(controller)))

    def is_batch_pod(self, pod: str) -> bool:
        """Return whether `pod` is expected to run to completion."""
        kind = self.list_owners(pod)[0][0]
        if kind == "Pod":  # A bare pod may be a server, unless its name has a run ID.
            return "*" in self.get_workload_key(pod)
        return kind in (*_SINGLE_RUN_KINDS, "CronJob")

    def has_pod(self, pod: str) -> bool:
        return ("Pod", pod) in self._owners

    def _get_mirror_node(self, pod: str) -> str | None:
        owner = self._owners.get(("Pod", pod))
        return owner[1] if owner and owner[0] == "Node" else None

    def _find_controller(self, pod: str) -> KindAndName | None:
        if self.has_pod(pod):
            owner = self._owners["Pod", pod]
            return owner if owner and owner[0] != "Node" else ("Pod", pod)
        # A short-lived pod may be missed by every scrape of kube-state-metrics.
        creators = ((kind, pod.rpartition("-")[0]) for kind in _OWNER_METRICS if kind != "Pod")
        return next((creator for creator in creators if creator in self._owners), None)

    async def _load_owners_of_kind(self, client: NamespaceClient, kind: str, span_s: int, end_s: float) -> None:
        metric, label = _OWNER_METRICS[kind]
        labels = f"{POD_LABELS if kind == 'Pod' else label}, owner_kind, owner_name, owner_is_controller"
        result = await client.query_instant(
            lambda select: f"group by ({labels}) (last_over_time({select(metric)}[{span_s}s]))", end_s
        )
        for series in sorted(result, key=lambda series: sorted(series.metric.items())):
            key = kind, series.metric.get(label, "")
            owner = series.metric.get("owner_kind", ""), series.metric.get("owner_name", "")
            if owner[0] in _NO_OWNER_KINDS or series.metric.get("owner_is_controller") == "false":
                self._owners.setdefault(key, None)  # An orphaned pod stays with its former controller.
            else:
                self._owners[key] = owner
