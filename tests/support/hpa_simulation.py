"""A `SizingSimulation` with an HPA controller, which is written independently of the product's model of it."""

import math

import msgspec
from msgspec.structs import replace

from tests.support.api_builders import WEB
from tests.support.sizing_simulation import SizingSimulation
from trimtab.api.annotations import HPA_AWARE
from trimtab.api.autoscaling import HorizontalPodAutoscaler
from trimtab.api.hpa import HpaScaling
from trimtab.units import MIB


def build_cpu_hpa(min_replicas=2, max_replicas=20, cpu_targets=(("", 70),), name="web", **scaling_fields):
    return HorizontalPodAutoscaler(
        name=name,
        namespace="shop",
        target=WEB,
        utilization_metrics=tuple(("cpu", container) for container, _ in cpu_targets),
        scaling=HpaScaling(min_replicas, max_replicas, cpu_targets, **scaling_fields),
    )


class HpaSimulation(SizingSimulation):
    """Container `app` uses `idle_millicores` plus its share of the load. Any other container uses a fifth of that."""

    def __init__(self, *containers, hpa=None, replicas=None, **vpa_fields):
        self.hpa = hpa or build_cpu_hpa()
        node_names = " ".join(["a1"] * (replicas or self.hpa.scaling.min_replicas))
        vpa_fields = {"update_mode": "InPlace", "annotations": {HPA_AWARE: "true"}, **vpa_fields}
        super().__init__(*containers, node_names=node_names, extra_objects=[self.hpa], **vpa_fields)
        self.idle_millicores = 0
        self.replica_counts = []
        self.run_cycle()

    @property
    def sizing(self):
        return self.service._baselines.get_hpa_sizing(WEB)

    def send_record(self, body):
        super().send_record(msgspec.json.decode(msgspec.json.encode(body), type=type(body)))

    def get_cpu_requests(self, name="app"):
        containers = (container for pod in self.pods for container in pod.spec.containers)
        return {container.requests.cpu_millicores for container in containers if container.name == name}

    def record_history(self, load_millicores, hours=26):
        """Send hourly samples, without resizing or scaling."""
        for _ in range(hours):
            self.now_s += 3600
            self._send_usage(load_millicores)
        return self

    def run_load(self, load_millicores, minutes, *, is_scaled=True):
        for _ in range(minutes):
            self.now_s += 60
            self._send_usage(load_millicores)
            self.reconcile_pods()
            if is_scaled:
                self.scale_workload(self._compute_replicas(load_millicores))
        return self

    def scale_workload(self, replicas):
        while len(self.pods) < replicas:
            name = f"web-new-{next(self._pod_numbers)}"
            state = {"node": "a1", "phase": "Running", "ready": True, "started_s": self.now_s, "created_s": self.now_s}
            self.put_objects(replace(self.admit_new_pod(), name=name, uid=name, **state))
        self.delete_objects(*self.pods[replicas:])
        owners = self.view.get_namespace("shop").list_workload_objects(WEB)
        self.put_objects(*(replace(owner, replicas=replicas) for owner in owners))
        self.replica_counts.append(replicas)

    def _get_usage(self, container_name, load_millicores):
        return (self.idle_millicores + load_millicores / len(self.pods)) / (1 if container_name == "app" else 5)

    def _send_usage(self, load_millicores):
        for pod in self.pods:
            for container in pod.spec.containers:
                usage = self._get_usage(container.name, load_millicores)
                self.send_sample(usage, 200 * MIB, pod=pod.name, containers=[container.name])

    def _compute_replicas(self, load_millicores):
        scaling, pod_count, proposals = self.hpa.scaling, len(self.pods), []
        for name, percent in scaling.cpu_targets:
            containers = [item for pod in self.pods for item in pod.spec.containers if name in ("", item.name)]
            usage = sum(self._get_usage(container.name, load_millicores) for container in containers)
            ratio = 100 * usage // sum(container.requests.cpu_millicores for container in containers) / percent
            proposals.append(pod_count if abs(ratio - 1) <= 0.1 else math.ceil(pod_count * ratio))
        return min(max(*proposals, scaling.min_replicas), scaling.max_replicas)
