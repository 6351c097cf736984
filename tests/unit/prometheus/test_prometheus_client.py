"""Partial responses and SigV4, against a loopback server and with dummy credentials."""

import asyncio
import hashlib
import hmac
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.cli_runner import run_cli_in_process
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.prometheus import client
from trimtab.prometheus.source import PrometheusSource
from trimtab_cli.flags.prometheus import parse_prometheus_flags

EMPTY_RESULT = {"status": "success", "data": {"result": []}}


@pytest.fixture
async def server(monkeypatch):
    """Answers with `bodies` in turn, and repeats the last one."""
    monkeypatch.setattr(client, "_RETRY_DELAYS_S", (0, 0, 0))
    state = SimpleNamespace(requests=[], bodies=[EMPTY_RESULT], status=200)

    async def handle_request(request):
        state.requests.append(request)
        return web.json_response(state.bodies[min(len(state.requests), len(state.bodies)) - 1], status=state.status)

    async with RawTestServer(handle_request) as test_server:
        state.url = str(test_server.make_url("/workspaces/ws-1"))
        yield state


@pytest.fixture
def aws_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    for name, value in {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "dummy", "SESSION_TOKEN": "session"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)


async def run_query(url, query="up", **options):
    async with client.open_client(PrometheusSource(url, **options)) as prometheus_client:
        return await prometheus_client.query_instant(query, 0)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"warnings": ["PromQL info: not a counter", "receive series from store-1: EOF"]}, "series from store-1: EOF"),
        ({"warnings": ["3 more warning annotations omitted"]}, "3 more"),
        ({"isPartial": True}, "isPartial"),
    ],
)
async def test_partial_response_is_retried_then_exits_2(server, fields, expected_message):
    server.bodies = [{"status": "success", "data": []} | fields]
    result = await asyncio.to_thread(run_cli_in_process, "recommend", "--prometheus", server.url)
    assert (result.exit_code, result.stdout, len(server.requests)) == (2, "", 4)
    assert expected_message in result.stderr


async def test_complete_response_replaces_partial_one(server):
    server.bodies = [EMPTY_RESULT | {"isPartial": True}, {"data": {"result": [{"metric": {}, "value": [0, "7"]}]}}]
    assert [series.value[1] for series in await run_query(server.url)] == [7]


async def test_promql_annotations_are_ignored(server):
    annotations = ["PromQL info: not a counter", "PromQL warning: range too short", "2 more info annotations omitted"]
    server.bodies = [EMPTY_RESULT | {"warnings": annotations, "infos": ["a note"], "isPartial": False}]
    assert await run_query(server.url) == []
    assert len(server.requests) == 1


async def test_sigv4_signature_matches_received_request(server, aws_environment):
    query = 'max by (pod) (up{job=~"a/b+c,.*",team!="é"}[5m] offset 1s)'
    await run_query(server.url, query, aws_region="eu-west-1")
    (request,) = server.requests
    assert request.query["query"] == query
    header_names = ("host", "x-amz-date", "x-amz-security-token")
    canonical_request = (
        "GET",
        request.path,
        urlencode(sorted(request.query.items()), quote_via=quote),
        "".join(f"{name}:{request.headers[name]}\n" for name in header_names),
        ";".join(header_names),
        hashlib.sha256().hexdigest(),
    )
    timestamp = request.headers["x-amz-date"]
    scope = f"{timestamp[:8]}/eu-west-1/aps/aws4_request"
    request_hash = hashlib.sha256("\n".join(canonical_request).encode()).hexdigest()
    digest = b"AWS4dummy"
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{request_hash}"):
        digest = hmac.digest(digest, part.encode(), "sha256")
    assert request.headers["Authorization"] == (
        f"AWS4-HMAC-SHA256 Credential=key/{scope}, SignedHeaders={';'.join(header_names)}, Signature={digest.hex()}"
    )


async def test_sigv4_errors_name_cause(server, aws_environment, monkeypatch):
    server.status, server.bodies = 403, [{"message": "not authorized to perform: aps:QueryMetrics"}]
    with pytest.raises(UnavailableError, match="aps:QueryMetrics"):
        await run_query(server.url, aws_region="eu-west-1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(UnavailableError, match="--prometheus-aws-region needs AWS credentials"):
        await run_query(server.url, aws_region="eu-west-1")


def test_aws_region_comes_from_flag_or_workspace_url():
    workspace_url, loopback_url = "https://aps-workspaces.us-east-2.amazonaws.com/workspaces/ws-1", "http://127.0.0.1"
    assert parse_prometheus_flags(workspace_url).aws_region == "us-east-2"
    assert parse_prometheus_flags(loopback_url).aws_region is None
    assert parse_prometheus_flags(loopback_url, prometheus_aws_region="eu-west-1").aws_region == "eu-west-1"
    with pytest.raises(InvalidInputError, match="cannot be combined"):
        parse_prometheus_flags(loopback_url, prometheus_aws_region="eu-west-1", prometheus_username="me")
    with pytest.raises(InvalidInputError, match="must be a region"):
        parse_prometheus_flags(loopback_url, prometheus_aws_region="Ireland")
