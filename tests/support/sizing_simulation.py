"""Runs the real recommender and sizer against a simulated workload, on a virtual clock."""

import itertools

from msgspec.structs import replace

from tests.support import api_builders
from tests.support.recommender_fixture import START_S, RecommenderFixture, build_vpa
from tests.support.sizing_fixture import apply_sizes
from trimtab.api.objects import ContainerStatus, PodSpec
from trimtab.api.records import Recommendation, Tombstone, WorkloadBaseline
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.replacement import build_replacement
from trimtab.settings import Settings
from trimtab.units import MIB
from trimtab_watcher.oom_kill_detector import OomKillDetector

MINUTES_PER_HOUR = 60


class SizingSimulation(RecommenderFixture):
    """The Deployment shop/web. Planned resizes are applied immediately, at least `min_resize_interval_s` apart."""

    def __init__(
        self, *containers, node_names="a1 b1 c1", nodes=None, extra_objects=(), algorithm="adaptive", **vpa_fields
    ):
        workload_objects = api_builders.build_deployment(node_names, template=PodSpec(containers))
        workload_objects[2:] = [replace(pod, started_s=START_S) for pod in workload_objects[2:]]
        self.vpa = build_vpa(**vpa_fields)
        super().__init__(
            *(nodes or api_builders.build_nodes()), *workload_objects, self.vpa, *extra_objects, algorithm=algorithm
        )
        self.sizer = PodSizer(self.view, Settings())
        self.resizes = []  # Tuples of the time, the pod and the `PlannedResize`.
        self.min_resize_interval_s = 0
        self.reuses_names = False  # A replacement has the name of its predecessor, as in a StatefulSet.
        self._pod_numbers = itertools.count()

    @property
    def pods(self):
        return list(self.view.get_namespace("shop").pods.values())

    @property
    def eviction_count(self):
        return sum(not resize.is_in_place for _, _, resize in self.resizes)

    def send_record(self, body):
        super().send_record(body)
        if isinstance(body, Recommendation | WorkloadBaseline | Tombstone):
            self.sizer.on_record(api_builders.build_record(body, self.now_s))

    def run_minutes(self, minutes, usage, *, interval_s=300):
        """Simulate `usage`: millicores and MiB, or a function from a pod to them. A CPU limit caps the usage."""
        for _ in range(int(minutes * 60 // interval_s)):
            self.now_s += interval_s
            for pod in self.pods:
                cpu_millicores, memory_mib = usage(pod) if callable(usage) else usage
                for container in pod.spec.containers:
                    used_millicores = min(cpu_millicores, container.limits.cpu_millicores or cpu_millicores)
                    self.send_sample(used_millicores, memory_mib * MIB, pod=pod.name, containers=[container.name])
            self.reconcile_pods()
        return self

    def report_container_status(self, pod, **status):
        """Set the `status` of container `app`, and send any OOM kill or eviction that the watcher detects in it."""
        self.put_objects(
            updated_pod := replace(pod, container_statuses=(ContainerStatus("app", restart_count=1, **status),))
        )
        for kill in OomKillDetector().detect_kills(updated_pod, None, self.view):
            self.send_record(kill)
        return self

    def reconcile_pods(self):
        self.run_cycle()
        for pod in self.pods:
            if self.resizes and self.now_s - self.resizes[-1][0] < self.min_resize_interval_s:
                break
            if isinstance(decision := self.sizer.evaluate_resize(pod, self.now_s), PlannedResize):
                self.resizes.append((self.now_s, pod, decision))
                if decision.is_in_place:
                    self.put_objects(replace(pod, spec=apply_sizes(pod.spec, decision.sizes)))
                else:
                    self.recreate_pod(pod)
        return self

    def admit_new_pod(self):
        """Return an additional replica as admission would size it."""
        return self.sizer.mutate_pod(replace(build_replacement(self.view, self.pods[0]), name=""))

    def diagnose_vpa(self):
        """Return the refusal that the VPA object's status would report."""
        return self.sizer.diagnose_vpa(self.vpa, self.now_s)

    def recreate_pod(self, pod):
        uid = f"web-new-{next(self._pod_numbers)}"
        name = pod.name if self.reuses_names else uid
        admitted_pod = self.sizer.mutate_pod(build_replacement(self.view, pod))
        self.delete_objects(pod)
        self.put_objects(
            replace(admitted_pod, name=name, uid=uid, node=pod.node, phase="Running", ready=True, started_s=self.now_s)
        )

    def advance_clock(self, duration_s):
        self.now_s += duration_s
        self.run_cycle()
        return self

    def set_template(self, *containers):
        """Set the template of the Deployment and of its ReplicaSet."""
        owners = self.view.get_namespace("shop").list_workload_objects(api_builders.WEB)
        self.put_objects(*(replace(owner, template=PodSpec(containers)) for owner in owners))
