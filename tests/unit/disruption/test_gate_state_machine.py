"""Every API call that takes effect satisfies the gate's invariants, under random cluster and evictor faults."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from msgspec.structs import replace

from tests.support.api_builders import build_deployment, build_pod_spec, build_spread_constraint
from tests.support.fake_cluster import FakeCluster
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.selectors import build_selector

EVICTIONS_PER_MINUTE = 3
REPLICAS = {"web": 6, "big": 20, "guarded": 4}
MIN_AVAILABLE = 3
APPS = st.sampled_from(list(REPLICAS))


class GateStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        workloads = (
            build_deployment(
                "a1 b1 " * (replica_count // 2),
                app=app,
                template=build_pod_spec(10, topology_spread_constraints=(build_spread_constraint(app),)),
            )
            for app, replica_count in REPLICAS.items()
        )
        selector = build_selector(labels={"app": "guarded"})
        budget = PodDisruptionBudget(name="guarded", namespace="shop", selector=selector, min_available=MIN_AVAILABLE)
        objects = (item for workload in workloads for item in workload)
        self.cluster = FakeCluster(*objects, budget, rebalance=True, evictions_per_minute=EVICTIONS_PER_MINUTE)
        self.cluster.on_call = self.check_call

    def check_call(self, action, pod):
        cluster, app = self.cluster, pod.labels["app"]
        assert cluster.is_leader
        assert cluster.view.get_stale_reason(cluster.now_s) is None
        assert cluster.get_actions("intent")[-1].id == action.id
        assert pod.uid not in {evicted_pod.uid for _, _, evicted_pod in cluster.calls}
        assert sum(cluster.now_s - time_s <= 60 for time_s, _, _ in cluster.calls) < EVICTIONS_PER_MINUTE
        assert all(
            failure.paused_until_s <= cluster.now_s
            for failure in cluster.get_actions("missed")
            if failure.workload.name == app
        )
        if pod.ready:
            remaining_count = sum(sibling.ready for sibling in cluster.list_pods(app)) - 1
            assert REPLICAS[app] - remaining_count <= max(1, REPLICAS[app] // 10)
            assert app != "guarded" or remaining_count >= MIN_AVAILABLE

    @rule(duration_s=st.sampled_from([1, 2, 5, 35, 65]))
    def advance_time(self, duration_s):
        self.cluster.run(duration_s)

    @rule(app=APPS, index=st.integers(0, 19), is_ready=st.booleans())
    def set_readiness(self, app, index, is_ready):
        pod = self.cluster.list_pods(app)[index % REPLICAS[app]]
        if pod.is_active and pod.node:
            self.cluster.put_object(replace(pod, ready=is_ready))
        self.cluster.run(1)

    @rule(app=APPS, size=st.sampled_from(["10m/128Mi", "50m/256Mi"]))
    def send_recommendation(self, app, size):
        self.cluster.send_recommendation(size, app).run(1)

    @rule(
        response=st.sampled_from(
            ["lost-before", "lost-after", "crash-before", "crash-after", Refusal(RefusalCode.PDB, "429")]
        )
    )
    def fail_next_call(self, response):
        self.cluster.scripted_responses.append(response)

    @rule(
        attribute=st.sampled_from(
            ["is_watcher_running", "is_admission_running", "is_admission_reachable", "is_leader"]
        ),
        is_healthy=st.booleans(),
    )
    def set_component_health(self, attribute, is_healthy):
        setattr(self.cluster, attribute, is_healthy)

    @rule(delay_s=st.sampled_from([0, 3, 50]))
    def set_startup_delay(self, delay_s):
        self.cluster.ready_after_s = delay_s

    @rule()
    def restart_evictor(self):
        self.cluster.restart()

    @rule(random=st.randoms(use_true_random=False))
    def redeliver_shuffled_records(self, random):
        recent_records = self.cluster.records[-20:]
        for record in random.sample(recent_records, len(recent_records)):
            self.cluster.evictor.on_record(record)


TestGate = GateStateMachine.TestCase
TestGate.settings = settings(max_examples=40, stateful_step_count=25)
