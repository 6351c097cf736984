"""OAUTHBEARER tokens, from a file, a loopback token endpoint and dummy AWS credentials."""

import base64
import hashlib
import hmac
import os
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from aiokafka.conn import OAuthAuthenticator

from trimtab.errors import UnavailableError
from trimtab.stream.kafka import token_sources
from trimtab.stream.kafka.token_sources import ClientCredentialsTokenSource, MskIamTokenSource
from trimtab_cli.flags.kafka import parse_kafka_flags


@pytest.fixture
async def endpoint():
    endpoint = SimpleNamespace(requests=[], responses=[])

    async def handle_request(request):
        endpoint.requests.append((request.headers["Authorization"], dict(await request.post())))
        return endpoint.responses.pop(0)

    async with RawTestServer(handle_request) as server:
        endpoint.source = ClientCredentialsTokenSource(str(server.make_url("/")), "client", "dummy:secret", "kafka")
        yield endpoint


@pytest.fixture
def aws_environment(monkeypatch, tmp_path):
    """Leave botocore no source of credentials, on this machine or on the network."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))


async def test_each_connection_sends_current_token_file_and_extensions(tmp_path):
    path = tmp_path / "token"
    options = parse_kafka_flags(
        "127.0.0.1:1", kafka_sasl_mechanism="oauthbearer", kafka_token_file=path, kafka_sasl_extension=["pool=a=b"]
    )
    provider = options.build_client_arguments()["sasl_oauth_token_provider"]
    for token in ("first", "second"):
        path.write_text(token + "\n")
        message, _ = await OAuthAuthenticator(sasl_oauth_token_provider=provider).step(None)
        assert message == f"n,,\x01auth=Bearer {token}\x01pool=a=b\x01\x01".encode()


async def test_token_is_refreshed_early_and_reused_during_outage_until_expiry(endpoint, monkeypatch):
    async def fetch_token_at(time_s):
        monkeypatch.setattr(token_sources, "time", SimpleNamespace(monotonic=lambda: time_s))
        return await endpoint.source.fetch_token()

    endpoint.responses += [web.json_response({"access_token": token, "expires_in": "100"}) for token in "ab"]
    endpoint.responses += [web.Response(status=503) for _ in range(2)]
    assert [await fetch_token_at(time_s) for time_s in (0, 49, 51, 140)] == ["a", "a", "b", "b"]
    with pytest.raises(UnavailableError, match="HTTP 503"):
        await fetch_token_at(152)
    authorization = "Basic " + base64.b64encode(b"client:dummy%3Asecret").decode()
    assert endpoint.requests == [(authorization, {"grant_type": "client_credentials", "scope": "kafka"})] * 4


@pytest.mark.parametrize(
    ("response_arguments", "expected_error"),
    [
        ({"status": 401, "text": '{"error": "invalid_client"}'}, "HTTP 401, invalid_client"),
        ({"text": "<html>Sign in</html>"}, "HTTP 200, no access_token"),
        ({"status": 307, "headers": {"Location": "/other"}}, "HTTP 307"),
    ],
)
async def test_endpoint_error_names_cause_without_secret(endpoint, response_arguments, expected_error):
    endpoint.responses.append(web.Response(**response_arguments))
    with pytest.raises(UnavailableError, match=expected_error) as error_info:
        await endpoint.source.fetch_token()
    assert "dummy" not in f"{error_info.value} {endpoint.source!r}"


async def test_msk_token_is_url_presigned_with_sigv4(aws_environment, monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "dummy", "SESSION_TOKEN": "a+b/c="}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    token = await MskIamTokenSource("eu-west-1").fetch_token()
    assert "=" not in token
    url = urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    scope = f"{query['X-Amz-Date'][:8]}/eu-west-1/kafka-cluster/aws4_request"
    assert url.hostname == "kafka.eu-west-1.amazonaws.com"
    assert (query["Action"], query["X-Amz-Credential"]) == ("kafka-cluster:Connect", f"key/{scope}")
    assert (query["X-Amz-Expires"], query["X-Amz-Security-Token"]) == ("900", "a+b/c=")
    canonical_query = urlencode(sorted(query.items()), quote_via=quote)
    request = f"GET\n/\n{canonical_query}\nhost:{url.hostname}\n\nhost\n{hashlib.sha256().hexdigest()}"
    text = f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    digest = b"AWS4dummy"
    for part in (*scope.split("/"), text):
        digest = hmac.digest(digest, part.encode(), "sha256")
    assert signature == digest.hex()


async def test_missing_aws_credentials_are_reported(aws_environment, monkeypatch):
    with pytest.raises(UnavailableError, match="needs AWS credentials"):
        await MskIamTokenSource("eu-west-1").fetch_token()
    monkeypatch.setenv("AWS_PROFILE", "missing")
    with pytest.raises(UnavailableError, match=r"cannot load AWS credentials.*missing"):
        await MskIamTokenSource("eu-west-1").fetch_token()
