"""A `FakeCluster` with a real recommender, for tests of the update-mode label."""

from collections import defaultdict

from msgspec.structs import replace

from tests.support.api_builders import build_record
from tests.support.fake_cluster import FakeCluster
from tests.support.recommender_fixture import START_S
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.records import Recommendation, UsageBatch, WorkloadBaseline
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.view import Change
from trimtab.stream.processor import ProcessorContext
from trimtab.units import DAY_S, MIB
from trimtab_recommender.service import Recommender

CANARY_DURATION_S = 30


def build_labelled_namespace(mode, name="shop", **annotations):
    """`annotations` are named without their prefix, as in `min_allowed`."""
    return Namespace(
        name=name,
        labels={UPDATE_MODE_LABEL: mode} if mode is not None else {},
        annotations={f"trimtab.io/{key.replace('_', '-')}": value for key, value in annotations.items()},
    )


class LabelledCluster(FakeCluster):
    def __init__(self, *objects, **settings):
        super().__init__(*objects, **{"canary_duration_s": CANARY_DURATION_S, **settings})
        self.now_s, self.proposed_purposes, self.is_recommender_running = START_S, ("resize",), True
        self.context = ProcessorContext(self.view, self.settings, partition=0, get_time_s=lambda: self.now_s)
        self.recommender = None
        self.restart_recommender()

    @property
    def sizer(self):
        return self._sizer

    def restart_recommender(self):
        snapshot = self.recommender and self.recommender.create_snapshot()
        self.recommender = Recommender(self.context)
        for store in (self.view, *self.view.namespaces.values()):
            for item in [item for items in store.by_kind.values() for item in items.values()]:
                self.recommender.on_change(Change(None, item))
        if snapshot:
            self.recommender.restore_snapshot(snapshot)
        for record in self.records:
            if isinstance(record.body, Recommendation | WorkloadBaseline):
                self.recommender.on_record(record)

    def put_object(self, item):
        if change := self.view.store_object(item.kind, item.namespace, item.name, item, self.now_s):
            self.evictor.on_change(change)
            self.recommender.on_change(change)

    def delete_object(self, item):
        change = self.view.store_object(item.kind, item.namespace, item.name, None)
        self.evictor.on_change(change)
        self.recommender.on_change(change)

    def update_pod(self, pod, **fields):
        self.put_object(replace(self.view.get_namespace("shop").pods[pod.name], **fields))

    def send_usage(self, pods, cpu_millicores=200, memory_bytes=200 * MIB, *, duration_s=1):
        """Send a sample every ten minutes of the last `duration_s`, for each container of `pods`.

        `cpu_millicores` is a number, or a dict by node name.
        """
        cpu_by_node = cpu_millicores if isinstance(cpu_millicores, dict) else defaultdict(lambda: cpu_millicores)
        rows = [
            (
                "/".join(self.view.get_workload_id(pod)[1:]),
                pod.name,
                container.name,
                self.now_s - age_s,
                cpu_by_node[pod.node],
            )
            for age_s in reversed(range(0, duration_s, 600))
            for pod in pods
            for container in pod.spec.containers
        ]
        columns = (*map(list, zip(*rows, strict=True)), [memory_bytes] * len(rows))
        self.recommender.on_record(build_record(UsageBatch("shop", *columns), self.now_s))
        return self

    def send_history(self, pods=None, *usage):
        """Send enough usage for requests to be lowered."""
        return self.send_usage(pods or self.list_pods(), *usage, duration_s=2 * DAY_S)

    def admit_replica(self, pod):
        """Return an additional replica of `pod` as admission would size it."""
        return self.sizer.mutate_pod(replace(build_replacement(self.view, pod), name=""))

    def list_cpu_requests(self):
        return sorted(get_cpu_request(pod) for pod in self.list_pods() if pod.is_active)

    def _run_evictor(self):
        for body in self.recommender.compute_decisions(self.now_s) if self.is_recommender_running else ():
            self.publish_record(body)
            self.recommender.on_record(self.records[-1])
        super()._run_evictor()


def get_cpu_request(pod):
    return pod.spec.containers[0].requests.cpu_millicores
