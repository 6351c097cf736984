"""How the evictor authenticates to the Prometheus server of `metricsProviders`."""

import base64
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.api_builders import build_nodes
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.policy import MetricsProvider
from trimtab.kube.responses import ApiResponse
from trimtab.prometheus.source import PrometheusSource
from trimtab_evictor import node_usage_poller
from trimtab_evictor.node_usage_poller import NodeUsagePoller

QUERY = "node_load"
SECRET = ("monitoring", "prometheus")


@pytest.fixture
async def prometheus(tmp_path, monkeypatch):
    """A loopback server that records each Authorization header, beside a service account with a dummy token."""
    (tmp_path / "token").write_text("service-account-token")
    monkeypatch.setattr(node_usage_poller, "_SERVICE_ACCOUNT_DIRECTORY", tmp_path)
    headers = []

    async def handle_query(request):
        headers.append(request.headers.get("Authorization"))
        return web.json_response({"data": {"result": [{"metric": {"instance": "a1"}, "value": [0, "0.5"]}]}})

    application = web.Application()
    application.router.add_get("/api/v1/query", handle_query)
    async with TestServer(application, host="127.0.0.1") as server:
        yield SimpleNamespace(url=str(server.make_url("/")), headers=headers)


async def poll_usage(provider, secret_data=None, source=None):
    async def send_request(method, path):
        assert (method, path) == ("GET", "/api/v1/namespaces/monitoring/secrets/prometheus")
        return ApiResponse(403) if secret_data is None else ApiResponse(200, json.dumps({"data": secret_data}).encode())

    strategy = SimpleNamespace(usage={}, list_usage_queries=lambda: {QUERY: provider})
    kube, view = SimpleNamespace(send_request=send_request), ClusterView.from_objects(build_nodes())
    await NodeUsagePoller(kube, view, strategy, source).poll_providers(0.0)
    return strategy.usage


async def test_token_of_secret_is_sent(prometheus):
    secret_data = {"prometheusAuthToken": base64.b64encode(b"dummy\n").decode()}
    usage = await poll_usage(MetricsProvider("Prometheus", prometheus.url, SECRET), secret_data)
    assert usage[QUERY].by_node == {"a1": {"MetricResource": 0.5}}
    assert prometheus.headers == ["Bearer dummy"]


@pytest.mark.parametrize("secret_data", [None, {}, {"prometheusAuthToken": "a"}])
async def test_unusable_secret_yields_no_usage(prometheus, secret_data):
    assert await poll_usage(MetricsProvider("Prometheus", prometheus.url, SECRET), secret_data) == {}
    assert prometheus.headers == []


async def test_service_account_token_is_not_sent_over_http(prometheus):
    await poll_usage(MetricsProvider("Prometheus", prometheus.url))
    assert prometheus.headers == [None]


@pytest.mark.parametrize(("path", "expected_header"), [("", "Bearer dummy"), ("other", None)])
async def test_credentials_of_prometheus_flag_serve_only_its_url(prometheus, path, expected_header):
    source = PrometheusSource(prometheus.url + path, headers={"Authorization": "Bearer dummy"})
    await poll_usage(MetricsProvider("Prometheus", prometheus.url), source=source)
    assert prometheus.headers == [expected_header]
