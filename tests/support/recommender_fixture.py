"""A recommender with its own cluster view and clock, which a test drives step by step."""

from tests.support import api_builders
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.records import OomKill, Recommendation, UsageBatch
from trimtab.api.topics import get_record_address
from trimtab.cluster.compacted_table import CompactedTable
from trimtab.cluster.view import Change, ClusterView
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.units import MIB
from trimtab_recommender.service import Recommender

START_S = 1_767_225_600.0


def build_vpa(name="web", **fields):
    return VerticalPodAutoscaler(
        **{"name": name, "namespace": "shop", "uid": name, "target": api_builders.WEB, **fields}
    )


def build_web_objects():
    return api_builders.build_deployment("a1 b1")


class RecommenderFixture:
    def __init__(self, *objects, algorithm="vpa", **service_arguments):
        self.view, self.now_s = ClusterView(), START_S
        self.topic_records = []
        self.published = CompactedTable(Recommendation)
        self.start_service(algorithm, **service_arguments)
        self.put_objects(*objects)

    def start_service(self, algorithm, **service_arguments):
        context = ProcessorContext(self.view, Settings(algorithm=algorithm), partition=0, get_time_s=lambda: self.now_s)
        self.service = Recommender(context, **service_arguments)

    def restart(self, algorithm=None, snapshot=None, **service_arguments):
        snapshot = snapshot or self.service.create_snapshot()
        self.start_service(algorithm or self.service.settings.algorithm, **service_arguments)
        for namespace in self.view.namespaces.values():
            for cluster_object in [
                cluster_object
                for objects_by_name in namespace.by_kind.values()
                for cluster_object in objects_by_name.values()
            ]:
                self.service.on_change(Change(None, cluster_object))
        self.service.restore_snapshot(snapshot)
        for body in self.topic_records:
            self.send_record(body)

    def put_objects(self, *objects):
        for cluster_object in objects:
            if change := self.view.store_object(
                cluster_object.kind, cluster_object.namespace, cluster_object.name, cluster_object
            ):
                self.service.on_change(change)

    def delete_objects(self, *objects):
        for cluster_object in objects:
            self.service.on_change(
                self.view.store_object(cluster_object.kind, cluster_object.namespace, cluster_object.name, None)
            )

    def send_record(self, body):
        self.service.on_record(api_builders.build_record(body, self.now_s))

    def simulate_usage(self, cpu_millicores=500, memory_bytes=600 * MIB, *, minutes=1, interval_s=60, **sample_options):
        for _ in range(minutes * 60 // interval_s):
            self.now_s += interval_s
            self.send_sample(cpu_millicores, memory_bytes, **sample_options)

    def send_sample(self, cpu_millicores, memory_bytes, *, app="web", pod=None, containers=("app",), time_s=None):
        for container in containers:
            sample = (
                f"Deployment/{app}",
                pod or f"{app}-0",
                container,
                time_s or self.now_s,
                cpu_millicores,
                memory_bytes,
            )
            self.send_record(UsageBatch("shop", *([value] for value in sample)))

    def send_oom_kill(self, request_bytes, pod="web-0", killed_s=None):
        self.send_record(OomKill(api_builders.WEB, pod, "app", killed_s or self.now_s, request_bytes, request_bytes))

    def run_cycle(self):
        api_builders.apply_heartbeats(self.view, self.now_s)
        records = list(self.service.compute_decisions(self.now_s))
        self.topic_records += records
        for body in records:
            self.published.on_record(api_builders.build_record(body))
            self.send_record(body)
        return [body for body in records if not get_record_address(body).key.endswith("/baseline")]

    def get_recommendation(self, workload=api_builders.WEB):
        self.run_cycle()
        (recommendation,) = self.published.list_for_workload(workload)
        return recommendation

    def get_container_recommendation(self, workload=api_builders.WEB):
        (recommendation,) = self.get_recommendation(workload).containers
        return recommendation
