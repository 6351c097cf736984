"""Reports and backfill from a real Prometheus with 36 hours of data from two clusters."""

import asyncio
import json
import ssl
from dataclasses import replace

import aiohttp
import pytest
import trustme
import yaml
from aiohttp import web

from tests.harness.processes import reserve_port
from tests.harness.prometheus import PrometheusServer
from tests.harness.waiting import wait_until_async
from tests.support import api_builders
from tests.support.cli_runner import run_cli_in_process
from tests.support.prometheus_history import NOW_S, build_two_cluster_history
from tests.support.recommender_fixture import RecommenderFixture
from trimtab.api.objects import Owner
from trimtab.prometheus.source import PrometheusSource
from trimtab.units import DAY_S, GIB
from trimtab_recommender import backfill


@pytest.fixture(scope="module")
def server():
    with PrometheusServer(build_two_cluster_history()) as prometheus_server:
        yield prometheus_server


def run_recommend(url, *flags):
    scope_flags = "--prometheus-selector", "cluster=prod", "--prometheus-history", "3d"
    return run_cli_in_process("recommend", "--prometheus", url, *scope_flags, *flags)


@pytest.fixture(scope="module")
def report(server):
    result = run_recommend(server.url, "--algorithm", "vpa", "-o", "json")
    assert result.stderr == ""
    return json.loads(result.stdout)


def test_report_lists_live_workloads_and_cronjobs(report):
    containers_by_workload = {workload: list(containers) for workload, containers in report["recommendations"].items()}
    assert containers_by_workload == {
        "shop/db": ["app", "mesh"],
        "shop/nightly": ["app"],
        "shop/web": ["app"],
        "unowned/blog": ["app"],
    }


def test_report_includes_deleted_pods_and_excludes_unrelated_series(report):
    target = report["recommendations"]["shop/web"]["app"]["target"]
    assert target["cpu_millicores"] == 587
    assert GIB < target["memory_bytes"] < 1.25 * GIB
    details = report["details"]["shop/web"]["app"]
    assert (details["replicas"], details["current"]) == (2, {"cpu_millicores": 2000, "memory_bytes": 2 * GIB})


def test_five_minute_scrape_interval_gives_cpu_usage(report):
    assert 250 < report["recommendations"]["unowned/blog"]["app"]["target"]["cpu_millicores"] < 320


def test_patch_reflects_oom_kills_hpas_limits_and_sidecars(server):
    db_patch, *_ = (
        document
        for document in yaml.safe_load_all(run_recommend(server.url, "-o", "patch").stdout)
        if document["kind"] == "StatefulSet"
    )
    pod_spec = db_patch["spec"]["template"]["spec"]
    resources = pod_spec["containers"][0]["resources"]
    assert list(resources["requests"]) == ["memory"]
    assert 1200 < int(resources["requests"]["memory"][:-2]) <= int(resources["limits"]["memory"][:-2])
    assert [container["name"] for container in pod_spec["initContainers"]] == ["mesh"]


def test_multiple_clusters_require_selector(server):
    result = run_cli_in_process("recommend", "--prometheus", server.url, "-n", "shop")
    assert result.exit_code == 2
    assert "holds 2 clusters" in result.stderr


def test_label_value_is_escaped(server):
    result = run_recommend(server.url, "--prometheus-selector", """cluster='prod",namespace="shop'""")
    assert result.exit_code == 2
    assert "has no recent container_memory_working_set_bytes" in result.stderr


def test_connection_error_redacts_password():
    result = run_recommend(f"http://me:hunter2@127.0.0.1:{reserve_port()}")
    assert result.exit_code == 2
    assert "cannot reach Prometheus at http://127.0.0.1" in result.stderr and "hunter2" not in result.stderr


class AuthenticatingProxy:
    """Requires credentials and a tenant header. Its first authenticated request gets status 503."""

    def __init__(self, url):
        self.url, self.active_request_count, self.max_active_request_count, self.spans_s = url, 0, 0, []
        self.is_overloaded = True

    async def forward_request(self, request):
        is_authenticated = request.headers.get("Authorization") in ("Bearer token", "Basic bWU6cGFzcw==")
        if not is_authenticated or request.headers.get("X-Scope-OrgID") != "team-a":
            return web.Response(status=401)
        if self.is_overloaded:
            self.is_overloaded = False
            return web.Response(status=503)
        if request.path.endswith("query_range"):
            self.spans_s.append(float(request.query["end"]) - float(request.query["start"]))
        self.active_request_count += 1
        self.max_active_request_count = max(self.max_active_request_count, self.active_request_count)
        async with aiohttp.request("GET", f"{self.url}/{request.match_info['path']}", params=request.query) as response:
            body = await response.read()
        self.active_request_count -= 1
        return web.Response(status=response.status, body=body)


async def test_client_authenticates_and_limits_concurrency(server, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    for name in ("token", "pass"):
        (tmp_path / name).write_text(name + "\n")
    proxy, app, port = AuthenticatingProxy(server.url), web.Application(), reserve_port()
    app.router.add_get("/prefix/{path:.*}", proxy.forward_request)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context).start()

    async def run_through_proxy(*flags):
        url = f"https://127.0.0.1:{port}/prefix/"
        return await asyncio.to_thread(run_recommend, url, "--prometheus-header", "X-Scope-OrgID: team-a", *flags)

    ca_flags = "--prometheus-ca-file", tmp_path / "ca"
    try:
        assert "certificate" in (await run_through_proxy()).stderr
        assert "answered 401" in (await run_through_proxy(*ca_flags)).stderr
        assert "shop/web" in (await run_through_proxy(*ca_flags, "--prometheus-token-file", tmp_path / "token")).stdout
        basic_auth_flags = "--prometheus-username", "me", "--prometheus-password-file", tmp_path / "pass"
        assert "shop/web" in (await run_through_proxy(*ca_flags, *basic_auth_flags)).stdout
    finally:
        await runner.cleanup()
    assert proxy.max_active_request_count == 2
    assert max(proxy.spans_s) < DAY_S


def build_source(url):
    return backfill.SharedPrometheusSource(PrometheusSource(url, matchers=('cluster="prod"',), history_s=2 * DAY_S))


def start_recommender(url, algorithm="vpa"):
    """Return a recommender whose ten minutes of live samples overlap with the data in Prometheus."""
    recommender = RecommenderFixture(
        *api_builders.build_deployment("a1"), algorithm=algorithm, prometheus=build_source(url)
    )
    recommender.now_s = NOW_S - 600
    recommender.simulate_usage(minutes=10, pod="web-new-a")
    recommender.run_cycle()
    return recommender


def count_cpu_samples(recommender):
    return recommender.service.model.algorithms["vpa"].series["cpu_samples"].sum()


async def test_backfill_counts_samples_once_across_restarts(server):
    recommender = start_recommender(server.url)
    initial_snapshot = recommender.service.create_snapshot()
    await recommender.service.serve(None)
    assert recommender.get_container_recommendation().target.memory_bytes > GIB
    assert list(recommender.service.model.workloads) == ["shop/Deployment/web"]
    expected_count = count_cpu_samples(recommender)
    assert expected_count == pytest.approx(24 * 12 + 2 * 12 * 12, abs=3)

    for snapshot in (recommender.service.create_snapshot(), initial_snapshot):
        recommender.restart(snapshot=snapshot, prometheus=build_source(server.url))
        await recommender.service.serve(None)
        recommender.send_sample(500, GIB // 2, pod="web-new-a", time_s=NOW_S - 60)
        recommender.run_cycle()
        assert count_cpu_samples(recommender) == expected_count
        assert recommender.service.is_idle(recommender.now_s)


async def test_backfill_assigns_history_to_custom_kind_with_built_in_name(server):
    owner = Owner("StatefulSet.apps.kruise.io", "db", "uid-db")
    pod = api_builders.build_replica("db-0", "a1", app="db", owner=owner)
    recommender = RecommenderFixture(pod, prometheus=build_source(server.url))
    recommender.now_s = NOW_S
    recommender.run_cycle()
    await recommender.service.serve(None)
    assert list(recommender.service.model.workloads) == [f"shop/{owner.kind}/db"]


async def test_backfill_enables_scale_down_and_keeps_live_oom_kill(server):
    recommender = start_recommender(server.url, "adaptive")
    assert not recommender.get_container_recommendation().can_scale_down
    recommender.send_oom_kill(3 * GIB, pod="web-new-a")
    await recommender.service.serve(None)
    assert recommender.get_container_recommendation().can_scale_down
    assert recommender.get_container_recommendation().target.memory_bytes > 3 * GIB


async def test_backfill_retries_without_blocking_recommendations(server, monkeypatch):
    monkeypatch.setattr(backfill, "_RETRY_INTERVAL_S", 0.05)
    prometheus = build_source(f"http://127.0.0.1:{reserve_port()}")
    recommender = start_recommender(server.url)
    recommender.restart(prometheus=prometheus)
    recommender.run_cycle()
    serve_task = asyncio.create_task(recommender.service.serve(None))
    await wait_until_async(lambda: recommender.service.is_idle(recommender.now_s))
    assert recommender.get_container_recommendation().target.memory_bytes < GIB
    prometheus.source = replace(prometheus.source, url=server.url)
    await serve_task
    assert recommender.get_container_recommendation().target.memory_bytes > GIB
