"""The totals of now: every output has the same, and the cluster settles at the planned one."""

import csv
import io
import json
import random

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from tests.support.accounting_fixture import AccountingFixture
from tests.support.api_builders import WEB, build_deployment, build_node, build_nodes, build_pod_spec, build_record
from tests.support.cli_runner import run_cli_in_process
from tests.support.console_fixture import build_recommendation, build_vpa
from tests.support.hpa_simulation import HpaSimulation, build_cpu_hpa
from tests.support.labelled_cluster import LabelledCluster, build_labelled_namespace
from tests.support.sizing_fixture import build_container
from trimtab.analysis.sizing_report import apply_init_shares, build_sizing_report, compute_report_totals
from trimtab.api.annotations import EXEMPT, HPA_AWARE, PAUSED
from trimtab.api.hpa import HpaPlan, HpaSizing
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import RESOURCES, Container, Owner, Pod, PodSpec, Resources, Workload, WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import AdmissionAck, Recommendation, UsageBatch, WorkloadBaseline
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.selectors import build_selector
from trimtab.settings import Settings
from trimtab.sizing.usage import ContainerConfig
from trimtab.units import DAY_S, GIB, MIB

LARGE_POD = build_pod_spec(1000, GIB)
ADMISSION = AdmissionAck("one")


def build_fixture(*objects, records=(), **settings):
    fixture = AccountingFixture(*build_nodes(), *objects, settings=Settings(**settings))
    fixture.send_records(*records)
    return fixture


def sum_cluster_requests(view):
    pods = [pod for pod in view.get_namespace("shop").pods.values() if pod.is_active]
    return [sum(compute_pod_requests(pod.spec).requested.get(resource, 0) for pod in pods) for resource in RESOURCES]


def observe_cluster(cluster):
    records = [*cluster.records, build_record(ADMISSION, cluster.now_s)]
    return AccountingFixture(view=cluster.view, records=records, now_s=cluster.now_s, settings=cluster.settings)


def get_forecast(fixture, name):
    forecast = fixture.get_report().forecast
    return [getattr(forecast.cpu_millicores, name), getattr(forecast.memory_bytes, name)]


def build_random_workload(rng, app):
    requests = Resources(rng.choice([50, 220, 500]), rng.choice([64, 260, 1024]) * MIB)
    mode = rng.choice([None, "Off", "Initial", "Recreate", "Recreate", "InPlace", "InPlaceOrRecreate"])
    containers = [Container("app", requests, rng.choice([Resources(), Resources(), requests]))]
    if mode not in ("InPlace", "InPlaceOrRecreate") and rng.random() < 0.5:  # The simulation resizes one container.
        containers.insert(0, Container("setup", Resources(rng.choice([100, 600]), 128 * MIB), role="init"))
    annotations = [{}, {}, {}, {PAUSED: "true"}, {EXEMPT: "true"}, {"trimtab.io/min-allowed": "cpu=400m"}]
    return build_deployment(
        " ".join(rng.sample(["a1", "a2", "b1", "b2", "c1", "c2"], rng.randint(1, 3))),
        app=app,
        template=PodSpec(tuple(containers), overhead=rng.choice([Resources(), Resources(50, 32 * MIB)])),
        labels={UPDATE_MODE_LABEL: mode} if mode else {},
        annotations=rng.choice(annotations),
    )


def assert_outputs_agree(fixture):
    report = json.loads(fixture.fetch_path("/api/report")[1])["forecast"]
    overview = json.loads(fixture.fetch_path("/api/overview")[1])
    rows = list(csv.DictReader(io.StringIO(fixture.fetch_path("/workloads.csv")[1])))
    fixture.metrics.update_gauges(fixture.now_s)
    for totals, suffix, unit in zip(overview["totals"], ("cpu_millicores", "memory_bytes"), (1000, 1), strict=True):
        for name, report_name in (("requested", "current"), ("planned", "planned"), ("advised", "possible")):
            gauge = REGISTRY.get_sample_value(f"trimtab_{name}", {"resource": totals["resource"]})
            row_sum = sum(int(row[f"{name}_{suffix}"]) for row in rows)
            assert totals[name] == report[suffix][report_name] == row_sum == round(gauge * unit)
    for row in rows:
        differs = any(row[f"planned_{suffix}"] != row[f"advised_{suffix}"] for suffix in list(report)[:2])
        assert bool(row["blocked_by"]) == differs, row


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(4, 40))]
)
def test_outputs_agree_and_cluster_converges_to_planned_total(seed):
    rng = random.Random(seed)
    objects = [item for index in range(5) for item in build_random_workload(rng, f"app{index}")]
    cluster = LabelledCluster(build_labelled_namespace(None), *objects, canary_duration_s=5)
    cluster.proposed_purposes, original = (), sum_cluster_requests(cluster.view)
    before = observe_cluster(cluster.send_history().run(2))
    assert_outputs_agree(before)
    assert get_forecast(before, "current") == original
    planned, possible = get_forecast(before, "planned"), get_forecast(before, "possible")

    cluster.proposed_purposes = ("resize",)
    for pod in cluster.run(60).list_pods():  # A new pod is not evicted for a small drift in its first 12 hours.
        cluster.update_pod(pod, started_s=0.0)
    after = observe_cluster(cluster.run(60))

    assert sum_cluster_requests(cluster.view) == planned
    assert_outputs_agree(after)
    forecasts = [get_forecast(after, name) for name in ("original", "current", "planned", "possible")]
    assert forecasts == [original, planned, planned, possible]


@pytest.mark.parametrize(
    ("extra_objects", "node_names", "settings", "expected_code", "expected_text"),
    [
        ([], "a1 b1", {}, "no-vpa", UPDATE_MODE_LABEL),
        ([build_vpa("Off")], "a1 b1", {}, "mode-off", "VerticalPodAutoscaler web"),
        ([build_vpa("Initial")], "a1 b1", {}, "mode-initial", "Initial"),
        ([build_vpa()], "a1 b1", {"dry_run": True}, "dry-run", "--dry-run"),
        ([build_vpa()], "a1", {}, "too-few-replicas", "minReplicas"),
        (
            [
                build_vpa(),
                PodDisruptionBudget(name="all", namespace="shop", selector=build_selector(), min_available=2),
            ],
            "a1 b1",
            {},
            "pdb",
            "PodDisruptionBudget all",
        ),
    ],
)
def test_row_names_blocking_setting(extra_objects, node_names, settings, expected_code, expected_text):
    objects = build_deployment(node_names, template=LARGE_POD)
    records = [build_recommendation(vpa_name="web" if extra_objects else ""), ADMISSION]
    row = build_fixture(*objects, *extra_objects, records=records, **settings).get_rows()["web"]
    assert (row.planned_cpu_millicores, row.recommended_cpu_millicores) == (1000 * row.pod_count, 250 * row.pod_count)
    assert row.blocker_code == expected_code
    assert expected_text in row.blocker_reason


def test_eviction_is_planned_only_while_admission_serves():
    objects = build_deployment("a1 b1", template=LARGE_POD)
    fixture = build_fixture(*objects, build_vpa(), records=[build_recommendation(vpa_name="web")])
    assert fixture.get_rows()["web"].blocker_code == "no-admission"
    fixture.send_records(ADMISSION)
    assert fixture.get_rows()["web"].planned_cpu_millicores == 500


def test_eviction_is_not_planned_while_webhook_is_unreachable():
    objects = build_deployment("a1 b1", template=LARGE_POD)
    fixture = build_fixture(*objects, build_vpa(), records=[build_recommendation(vpa_name="web")])
    start_s = fixture.now_s
    for index in range(8):  # The newest pod is always too new for an ack to cover it.
        fixture.advance_clock(1).send_records(AdmissionAck("one", (), start_s))
        fixture.put_objects(
            Pod(name=f"new-{index}", namespace="other", spec=LARGE_POD, created_s=fixture.now_s, phase="Succeeded")
        )
    row = fixture.get_rows()["web"]
    assert (row.planned_cpu_millicores, row.blocker_code) == (2000, "no-admission")
    assert "webhook-unreachable" in fixture.fetch_path("/api/overview")[1]
    assert_outputs_agree(fixture)
    fixture.send_records(AdmissionAck("one", (), start_s, fixture.now_s))
    assert fixture.get_rows()["web"].planned_cpu_millicores == 500


@pytest.mark.parametrize("mode", ["Off", "Recreate"])
@pytest.mark.parametrize(("used_millicores", "is_at_risk"), [(600, True), (90, False)])
def test_early_estimate_above_request_is_listed_at_its_target(mode, used_millicores, is_at_risk):
    recommendation = build_recommendation(780, GIB, vpa_name="web", can_scale_down=False, confidence=0.0)
    containers = (replace(recommendation.containers[0], lower_bound=Resources(10, MIB)),)
    objects = build_deployment("a1 b1 c1", template=build_pod_spec(100, GIB))
    fixture = build_fixture(*objects, build_vpa(mode), records=[replace(recommendation, containers=containers)])
    usage = UsageBatch("shop", ["Deployment/web"], ["web-0"], ["app"], [fixture.now_s], [used_millicores], [GIB // 2])
    fixture.send_records(ADMISSION, usage)
    row = fixture.get_rows()["web"]
    assert (row.planned_cpu_millicores, row.recommended_cpu_millicores) == (300, 3 * 780)
    assert row.risks == (("container app requests 100m CPU and needs 780m",) if is_at_risk else ())
    assert_outputs_agree(fixture)


def test_init_container_request_is_no_saving():
    template = PodSpec((Container("setup", Resources(3000), role="init"), *LARGE_POD.containers))
    fixture = build_fixture(*build_deployment("a1 b1", template=template), records=[build_recommendation()])
    row = fixture.get_rows()["web"]
    assert (row.requested_cpu_millicores, row.saving_cpu_millicores) == (6000, 0)


def test_memory_shortfall_does_not_hide_cpu_saving():
    objects = build_deployment("a1 b1", template=build_pod_spec(3000, 128 * MIB))
    fixture = build_fixture(*objects, records=[build_recommendation(100, GIB)])
    (row,) = json.loads(fixture.fetch_path("/api/overview")[1])["savings"]
    assert row["saving_cpu_millicores"] == 5800
    assert row["saving_memory_bytes"] < 0


def test_cron_job_counts_for_its_run_time_while_running_or_idle():
    template, cron_job = build_pod_spec(3600, GIB), WorkloadId("shop", "CronJob", "nightly")
    owner = Workload(workload_kind="CronJob", name="nightly", namespace="shop", uid="cron", template=template)
    job = replace(owner, workload_kind="Job", name="nightly-1", uid="job", owner=Owner("CronJob", "nightly", "cron"))
    pod = Pod(name="run", namespace="shop", spec=template, node="a1", owner=Owner("Job", job.name, job.uid))
    fixture = build_fixture(owner, records=[build_recommendation(720, workload=cron_job)])
    for _ in range(2):
        fixture.put_objects(job, replace(pod, started_s=fixture.now_s))
        fixture.advance_clock(1).advance_clock(1199)
        fixture.put_objects(pod, job, is_deleted=True)
        fixture.advance_clock(1).advance_clock(DAY_S - 1201)
    fixture.restart()
    assert (get_forecast(fixture, "current")[0], get_forecast(fixture, "possible")[0]) == (50, 10)
    assert fixture.get_report().totals.actual_cpu_millicores == 50
    fixture.put_objects(job, replace(pod, started_s=fixture.now_s))
    assert fixture.get_rows()["nightly"].saving_cpu_millicores == 40


def test_daemon_set_is_planned_per_node_type():
    agent = WorkloadId("shop", "DaemonSet", "agent")
    labels = {UPDATE_MODE_LABEL: "InPlace", "app": "agent"}
    owner = Workload(
        workload_kind="DaemonSet", name="agent", namespace="shop", uid="ds", template=LARGE_POD, labels=labels
    )
    pods = [
        Pod(
            name=node,
            uid=node,
            namespace="shop",
            spec=LARGE_POD,
            node=node,
            owner=Owner(*agent[1:], "ds"),
            labels=labels,
        )
        for node in ("a1", "b1", "c9")
    ]
    cluster = LabelledCluster(build_node("c9", cpu_millicores=32_000), owner, *pods, canary_duration_s=5)
    cluster.proposed_purposes = ()
    cluster.send_history(pods, {"a1": 100, "b1": 100, "c9": 1500}).run(2)
    planned = get_forecast(observe_cluster(cluster), "planned")
    cluster.proposed_purposes = ("resize",)
    small, _, large = cluster.run(90).list_cpu_requests()
    assert small < 200 < 1500 <= large
    assert sum_cluster_requests(cluster.view) == planned


class RecordingHpaSimulation(HpaSimulation):
    records = ()

    def send_record(self, body):
        super().send_record(body)
        if isinstance(body, Recommendation | WorkloadBaseline):
            self.records = (*self.records, build_record(body, self.now_s))

    def observe(self):
        return AccountingFixture(view=self.view, records=self.records, now_s=self.now_s)


def test_cluster_under_hpa_converges_to_planned_total():
    simulation = RecordingHpaSimulation(build_container("2000m/256Mi"), hpa=build_cpu_hpa(2, 40), replicas=3)
    simulation.record_history(2900).run_cycle()
    planned = get_forecast(simulation.observe(), "planned")

    simulation.run_load(2900, minutes=40)

    assert planned[0] < 6000
    assert sum_cluster_requests(simulation.view) == pytest.approx(planned, rel=0.02)
    assert get_forecast(simulation.observe(), "original") == pytest.approx([6000, 768 * MIB], rel=0.02)


def test_smaller_request_under_hpa_adds_replicas_to_planned_total():
    hpa = build_cpu_hpa()
    plan = HpaPlan(hpa.scaling, {"app": 300}, 5, 1000, 6000, original_mean_replicas=2)
    baseline = WorkloadBaseline(WEB, hpa_sizing=HpaSizing("stepping", requests={"app": 700}, plan=plan))
    fixture = build_fixture(
        *build_deployment("a1 b1", template=LARGE_POD),
        hpa,
        build_vpa("InPlace", annotations={HPA_AWARE: "true"}),
        records=[build_recommendation(100, GIB, vpa_name="web"), baseline],
    )
    assert get_forecast(fixture, "planned") == [5 * 300, 5 * GIB]


@pytest.mark.parametrize("seed", range(5))
def test_recommend_agrees_with_console(seed):
    rng, objects, configs = random.Random(seed), [], {}
    for app in ("api", "web", "worker"):
        containers = [
            Container(name, Resources(rng.choice([50, 500, 900]), rng.choice([64, 1024]) * MIB), role=role)
            for name, role in (("setup", "init"), ("app", "app"), ("proxy", "app"))[rng.randint(0, 1) :]
        ]
        objects += build_deployment("a1 b1 c1"[: rng.choice([2, 8])], app=app, template=PodSpec(tuple(containers)))
        configs |= {
            (f"shop/Deployment/{app}", item.name): ContainerConfig(item.requests, role=item.role) for item in containers
        }
    cluster = LabelledCluster(*objects).send_history().run(2)
    rows = apply_init_shares(build_sizing_report(cluster.recommender.model, configs, cluster.now_s))
    totals = zip(*(compute_report_totals(rows, resource) for resource in RESOURCES), strict=True)
    fixture = observe_cluster(cluster)
    for name, amounts in zip(("current", "possible"), totals, strict=True):
        assert get_forecast(fixture, name) == pytest.approx(amounts, abs=3)  # Each row's share is rounded.


@pytest.mark.parametrize(
    ("workload", "day_count", "run_minutes", "expected_millicores"),
    [("nightly", 4, 20, 50), ("shop/CronJob/nightly", 1, 20, 50), ("web", 4, 1200, 3600), ("web", 2, 20, 3600)],
)
def test_recommend_weights_usage_file_by_run_time(tmp_path, workload, day_count, run_minutes, expected_millicores):
    times_s = (day * DAY_S + 60 * minute for day in range(day_count) for minute in range(0, run_minutes, 5))
    lines = [f"{1_800_000_000 + time_s},{workload},100m,100Mi,3600m\n" for time_s in times_s]
    (path := tmp_path / "usage.csv").write_text(
        "".join(["time,workload,cpu_cores,memory_bytes,request_cpu_cores\n", *lines])
    )
    totals = json.loads(run_cli_in_process("recommend", path, "-o", "json").stdout)["totals"]
    assert totals["current"]["cpu_millicores"] == expected_millicores
