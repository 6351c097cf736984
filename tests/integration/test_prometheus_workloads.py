"""Label conventions, owners, kinds of container and patches, from a real Prometheus. Each namespace is one scenario."""

import asyncio
import json

import pytest
import yaml

from tests.harness import objects
from tests.harness.prometheus import PrometheusServer
from tests.harness.waiting import wait_until_async
from tests.support import api_builders
from tests.support.cli_runner import run_cli_in_process
from tests.support.prometheus_history import NOW_S, OOM_KILL_S, OpenMetricsBuilder
from tests.support.recommender_fixture import RecommenderFixture
from trimtab.prometheus import client
from trimtab.prometheus.source import PrometheusSource
from trimtab.units import DAY_S, GIB, HOUR_S, MIB
from trimtab_recommender import backfill


def build_span(start_h, end_h=0):
    return NOW_S - int(start_h * HOUR_S), NOW_S - int(end_h * HOUR_S)


FULL_SPAN, RECENT_SPAN = build_span(26), build_span(1)


class Scenario:
    """Adds series to `namespace`. Each target's labels overwrite those of its series, as without `honor_labels`."""

    def __init__(self, history, namespace, *, state_target=(), cadvisor_target=(), interval_s=150, **labels):
        self.history, self.labels, self.interval_s = history, {"namespace": namespace, **labels}, interval_s
        self.state_target, self.cadvisor_target = dict(state_target), dict(cadvisor_target)

    def add_series(self, metric, value=1, span=FULL_SPAN, **labels):
        labels = self.labels | labels
        target = self.state_target if metric.startswith("kube_") else self.cadvisor_target
        exported_labels = {f"exported_{name}": labels[name] for name in target if name in labels}
        self.history.add_series(metric, value, labels | exported_labels | target, span, self.interval_s)

    def add_usage(self, pod, container="app", span=FULL_SPAN, memory=400 * MIB, cores=0.5, **labels):
        labels |= {"pod": pod} | ({"container": container} if container else {})
        self.add_series("container_cpu_usage_seconds_total", lambda time_s: (time_s - span[0]) * cores, span, **labels)
        self.add_series("container_memory_working_set_bytes", memory, span, **labels)

    def add_container(self, pod, container="app", span=FULL_SPAN, *, restart_policy=None, usage_span=None, **usage):
        """Add an init container if `restart_policy` is not `None`."""
        self.add_usage(pod, container, usage_span or span, **usage)
        prefix = "kube_pod_container" if restart_policy is None else "kube_pod_init_container"
        labels = {"span": span, "pod": pod, "container": container}
        self.add_series(f"{prefix}_info", **labels, **({"restart_policy": restart_policy} if restart_policy else {}))
        self.add_series(f"{prefix}_resource_requests", 2, resource="cpu", **labels)
        self.add_series(f"{prefix}_resource_limits", GIB, resource="memory", **labels)

    def add_oom_kill(self, pod, container="app", prefix="kube_pod_container"):
        labels = {"pod": pod, "container": container}
        self.add_series(f"{prefix}_status_restarts_total", lambda time_s: int(time_s >= OOM_KILL_S), **labels)
        self.add_series(f"{prefix}_status_last_terminated_reason", 1, (OOM_KILL_S, NOW_S), reason="OOMKilled", **labels)

    def add_owners(self, pod, *owners, span=FULL_SPAN):
        """`owners` are `Kind/name`, from the controller of `pod` upwards."""
        kind, name = "pod", pod
        for owner_kind, owner_name in (owner.split("/") for owner in owners):
            labels = {"job_name" if kind == "job" else kind: name, "owner_kind": owner_kind, "owner_name": owner_name}
            self.add_series(f"kube_{kind}_owner", 1, span, **labels)
            kind, name = owner_kind.lower(), owner_name

    def add_pod(self, pod, *owners, span=FULL_SPAN, **usage):
        self.add_container(pod, span=span, **usage)
        self.add_owners(pod, *owners, span=span)

    def add_deployment(self, name, revision=1, span=FULL_SPAN, **usage):
        pod = f"{name}-{revision}-a"
        self.add_pod(pod, f"ReplicaSet/{name}-{revision}", f"Deployment/{name}", span=span, **usage)
        return pod


EXPORTER_LABELS = {"namespace": "monitoring", "pod": "exporter-0", "container": "exporter"}
CONVENTIONS = {
    "exported-state": {"state_target": EXPORTER_LABELS},
    "exported-namespace": {"state_target": {"namespace": "monitoring"}},
    "exported-all": {"state_target": EXPORTER_LABELS, "cadvisor_target": EXPORTER_LABELS},
}


def add_label_scenarios(history):
    for namespace, targets in CONVENTIONS.items():
        scenario = Scenario(history, namespace, **targets)
        scenario.add_oom_kill(pod := scenario.add_deployment("web"))
        scenario.add_usage(pod, container=None, memory=9 * GIB)
        hpa = {"horizontalpodautoscaler": "web", "span": RECENT_SPAN}
        target = {"scaletargetref_kind": "Deployment", "scaletargetref_name": "web"}
        scenario.add_series("kube_horizontalpodautoscaler_info", **hpa, **target)
        metric = {"metric_name": "cpu", "metric_target_type": "utilization"}
        scenario.add_series("kube_horizontalpodautoscaler_spec_target_metric", **hpa, **metric)
    for index, site in enumerate(("east", "west"), 1):
        Scenario(history, "different-pods", site=site).add_deployment("web", index, RECENT_SPAN)
        Scenario(history, "same-cgroup", site=site).add_usage("db-0", span=RECENT_SPAN, memory=index * GIB, id="/pod1")
        Scenario(history, "different-cgroups", site=site).add_usage("db-0", span=RECENT_SPAN, id=f"/pod{index}")
        Scenario(history, "different-usage", site=site).add_usage("db-0", span=RECENT_SPAN, memory=index * GIB)
        Scenario(history, "duplicates", site=site).add_deployment("web", span=RECENT_SPAN)
        Scenario(history, "node-labels", cadvisor_target={"site": site}).add_deployment("web", index, RECENT_SPAN)
    for site, span in (("east", build_span(1, 0.05)), ("west", build_span(0.05))):
        Scenario(history, "moved-pod", site=site).add_usage("db-0", span=span, id=f"/{site}")


def add_owner_scenarios(history):
    scenario = Scenario(history, "owners")
    for revision, span, memory in ((4, build_span(26, 2), 800 * MIB), (5, build_span(2), 100 * MIB)):
        for name, kinds in (("api", ("ReplicationController", "DeploymentConfig")), ("web", ("ReplicaSet", "Rollout"))):
            owners = f"{kinds[0]}/{name}-{revision}", f"{kinds[1]}/{name}"
            scenario.add_pod(f"{name}-{revision}-a", *owners, span=span, memory=memory)
    for node in ("node-a", "node-b"):
        scenario.add_pod(f"etcd-{node}", f"Node/{node}", span=RECENT_SPAN)
    scenario.add_pod("migrate-42-a", "Job/migrate-42", span=RECENT_SPAN)

    scenario = Scenario(history, "jobs")
    for hour in range(2, 26, 2):
        scenario.add_pod(f"import-{hour}-a", f"Job/import-{hour}", span=build_span(hour, hour - 1))
    scenario = Scenario(history, "short-jobs", interval_s=30)
    for hour in range(1, 27):
        start_s = NOW_S - hour * HOUR_S + 60
        for name, duration_s in (("minute", 60), ("instant", 0)):
            owners = f"Job/{name}-{hour}", f"CronJob/{name}"
            scenario.add_pod(f"{name}-{hour}-a", *owners, span=(start_s, start_s + duration_s), cores=1)


def add_patch_scenario(history):
    scenario = Scenario(history, "patches")
    pod = scenario.add_deployment("meshed")
    scenario.add_container(pod, "istio-proxy", RECENT_SPAN)
    scenario.add_container(pod, "linkerd-proxy", RECENT_SPAN, restart_policy="Always")
    scenario.add_usage(pod, "shell", RECENT_SPAN)  # An ephemeral container.
    scenario.add_deployment("gateway", container="istio-proxy")
    for name in ("first", "second", "third"):
        scenario.add_container(scenario.add_deployment(name, container=name), "company-agent")
    scenario.add_deployment("renamed", 1, build_span(26, 0.5), container="old")
    scenario.add_deployment("renamed", 2, build_span(0.5))
    scenario.add_deployment("deleted", span=build_span(26, 3))
    scenario.add_pod("db-0", "StatefulSet/db")
    scenario.add_container("db-0", "removed", build_span(26, 2))
    scenario.add_container("db-0", "backup", restart_policy="Always")
    scenario.add_oom_kill("db-0", "backup", "kube_pod_init_container")
    scenario.add_oom_kill("db-0")
    exit_code_metric = "kube_pod_container_status_last_terminated_exitcode"
    scenario.add_series(exit_code_metric, 143, (OOM_KILL_S, NOW_S), pod="db-0", container="app")
    scenario.add_container("db-0", "metrics", RECENT_SPAN)
    scenario.add_container("db-0", "setup", restart_policy="", usage_span=build_span(26, 25))
    span = build_span(30, 29)
    scenario.add_pod("weekly-1-a", "Job/weekly-1", "CronJob/weekly", span=span, cores=3)
    scenario.add_container("weekly-1-a", "setup", span, restart_policy="", usage_span=build_span(30, 29.9), cores=3)


def build_manifests():
    def build_deployment(name, *containers):
        return objects.build_deployment(name, "patches", containers=list(map(objects.build_container, containers)))

    setup = objects.build_container("setup")
    db_containers = {
        "containers": [objects.build_container(), objects.build_container("metrics")],
        "initContainers": [setup, objects.build_sidecar("backup")],
    }
    return [
        build_deployment("meshed", "app"),
        build_deployment("gateway", "istio-proxy"),
        build_deployment("first", "first", "company-agent"),
        build_deployment("second", "second"),
        build_deployment("third", "third"),
        build_deployment("renamed", "app"),
        objects.build_stateful_set("db", "patches", **db_containers),
        objects.build_cron_job("weekly", "patches", initContainers=[setup]),
    ]


@pytest.fixture(scope="module")
def server():
    history = OpenMetricsBuilder()
    add_label_scenarios(history)
    add_owner_scenarios(history)
    add_patch_scenario(history)
    Scenario(history, "shop").add_deployment("web")
    with PrometheusServer("".join(line for lines in history.lines.values() for line in lines)) as prometheus_server:
        yield prometheus_server


def run_recommend(server, namespace, *flags):
    return run_cli_in_process(
        "recommend", "--prometheus", server.url, "--prometheus-history", "2d", "-n", namespace, *flags
    )


def read_report(server, namespace, *flags):
    result = run_recommend(server, namespace, "-o", "json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def get_target(report, workload, container="app"):
    return report["recommendations"][workload][container]["target"]


@pytest.mark.parametrize("namespace", CONVENTIONS)
def test_exported_labels_give_requests_oom_kills_and_hpa(server, namespace):
    report = read_report(server, namespace, "--prometheus-selector", f"namespace={namespace}")
    assert {name: list(rows) for name, rows in report["details"].items()} == {f"{namespace}/web": ["app"]}
    target = get_target(report, f"{namespace}/web")
    assert target["cpu_millicores"] == 2000
    assert 1.2 * GIB <= target["memory_bytes"] < 2 * GIB


@pytest.mark.parametrize("namespace", ["different-pods", "different-cgroups", "different-usage"])
def test_error_names_label_that_distinguishes_clusters(server, namespace):
    result = run_recommend(server, namespace)
    assert result.exit_code == 2
    assert """--prometheus-selector 'site="east"'""" in result.stderr
    for selector in ("site=east", 'site=~".+"'):
        assert len(read_report(server, namespace, "--prometheus-selector", selector)["details"]) == 1


@pytest.mark.parametrize("namespace", ["duplicates", "same-cgroup", "node-labels", "moved-pod"])
def test_label_that_varies_within_cluster_is_accepted(server, namespace):
    assert len(read_report(server, namespace)["details"]) == 1


def test_revisions_and_static_pods_are_grouped(server):
    report = read_report(server, "owners")
    assert {name: rows["app"]["replicas"] for name, rows in report["details"].items()} == {
        "owners/api": 1,
        "owners/etcd": 2,
        "owners/migrate-42": 1,
        "owners/web": 1,
    }
    assert all(get_target(report, name)["memory_bytes"] > 800 * MIB for name in ("owners/api", "owners/web"))


def test_one_off_jobs_are_grouped_and_totalled_by_run_time(server):
    report = read_report(server, "jobs")
    assert list(report["details"]) == ["jobs/import-*"]
    assert report["totals"]["current"]["cpu_millicores"] == pytest.approx(2000 * 12 / 24, rel=0.1)


def test_short_job_is_sized_for_cpu_while_running(server):
    report = read_report(server, "short-jobs")
    assert 1000 <= get_target(report, "short-jobs/minute")["cpu_millicores"] < 2000
    assert get_target(report, "short-jobs/instant")["cpu_millicores"] == 2000


def test_oom_kill_of_native_sidecar_raises_its_memory(server):
    assert get_target(read_report(server, "patches"), "patches/db", "backup")["memory_bytes"] >= 1.2 * GIB


def test_oom_killed_reason_after_sigterm_is_ignored(server):
    assert get_target(read_report(server, "patches"), "patches/db")["memory_bytes"] < GIB


def list_patched_containers(text):
    containers = set()
    for document in yaml.safe_load_all(text):
        pod_spec = document["spec"].get("jobTemplate", document)["spec"]["template"]["spec"]
        name = document["metadata"]["name"]
        containers |= {f"{name}/{field}/{item['name']}" for field, items in pod_spec.items() for item in items}
    return containers


@pytest.mark.parametrize("has_manifests", [False, True])
def test_api_server_accepts_patch(server, module_cluster, tmp_path, has_manifests):
    (tmp_path / "base.yaml").write_text(yaml.safe_dump_all([objects.build_namespace("patches"), *build_manifests()]))
    flags = ("--manifests", tmp_path / "base.yaml") if has_manifests else ()
    result = run_recommend(server, "patches", "-o", "patch", *flags)
    (tmp_path / "sizes.yaml").write_text(result.stdout)
    kustomization = {"resources": ["base.yaml"], "patches": [{"path": "sizes.yaml"}]}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    module_cluster.run_kubectl("apply", "-k", tmp_path)
    assert list_patched_containers(result.stdout) == {
        *(f"{name}/containers/app" for name in ("meshed", "renamed", "db", "weekly")),
        *(f"{name}/containers/{name}" for name in ("first", "second", "third")),
        "gateway/containers/istio-proxy",
        "db/initContainers/backup",
        "db/containers/metrics",
        *(["first/containers/company-agent"] if has_manifests else []),
    }
    assert "meshed, container istio-proxy" in result.stderr


async def test_backfill_is_repeated_after_partial_response(server, monkeypatch):
    send_request, partial_paths = client.PrometheusClient._send_request, {"query_range"}

    async def send_with_warning(self, path, parameters):
        status, body = await send_request(self, path, parameters)
        warnings = ["store-1 is unavailable"] if path in partial_paths else []
        return status, json.dumps(json.loads(body) | {"warnings": warnings}).encode()

    monkeypatch.setattr(client.PrometheusClient, "_send_request", send_with_warning)
    monkeypatch.setattr(client, "_RETRY_DELAYS_S", ())
    monkeypatch.setattr(backfill, "_RETRY_INTERVAL_S", 0.05)
    prometheus = backfill.SharedPrometheusSource(PrometheusSource(server.url, history_s=2 * DAY_S))
    recommender = RecommenderFixture(*api_builders.build_deployment("a1"), prometheus=prometheus)
    recommender.now_s = NOW_S
    recommender.run_cycle()
    service = recommender.service
    serve_task = asyncio.create_task(service.serve(None))
    await wait_until_async(lambda: service.is_idle(NOW_S))
    assert not service.backfilled_namespaces and not service.model.workloads
    partial_paths.clear()
    await serve_task
    assert (service.backfilled_namespaces, list(service.model.workloads)) == ({"shop"}, ["shop/Deployment/web"])
