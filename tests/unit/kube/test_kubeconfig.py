"""Kubeconfig errors, credential refresh and proxy selection. test_kubeconfig_parity.py compares with kubectl."""

import json
import os
import traceback

import pytest
import yaml
from aiohttp import web
from yarl import URL

from tests.harness.processes import reserve_port
from tests.support.kubeconfig_fixture import (
    CA,
    CA_DATA,
    build_exec_user,
    build_id_token,
    build_kubeconfig,
    build_oidc_user,
    fetch_request_description,
    format_exec_credential,
    issue_client_certificate,
    serve_http,
)
from trimtab.errors import TrimtabError, UnavailableError
from trimtab.kube import credentials, exec_plugin
from trimtab.kube.client import open_kube_client
from trimtab.kube.connection import select_proxy_url

TRUSTED_CLUSTER = {"certificate-authority-data": CA_DATA}
EXPIRED_ID_TOKEN, VALID_ID_TOKEN = build_id_token(1000000000), build_id_token(4102444800)


@pytest.fixture
def kubeconfig_path(tmp_path):
    return tmp_path / "config"


async def test_first_file_determines_current_context(tmp_path, monkeypatch):
    for port, name in enumerate(("staging", "production"), start=1):
        (tmp_path / name).write_text(build_kubeconfig(name, f"https://127.0.0.1:{port}"))
    monkeypatch.setenv(
        "KUBECONFIG", os.pathsep.join(str(tmp_path / file_name) for file_name in ("none", "staging", "production"))
    )
    async with open_kube_client() as default_client, open_kube_client(context="production") as explicit_client:
        assert (default_client.server, explicit_client.server) == ("https://127.0.0.1:1", "https://127.0.0.1:2")


async def test_refresh_rejects_changed_server(kubeconfig_path, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_INTERVAL_S", 0.0)
    initial_server = f"https://127.0.0.1:{reserve_port()}"
    kubeconfig_path.write_text(build_kubeconfig("a", initial_server))
    async with open_kube_client(kubeconfig_path) as kube:
        kubeconfig_path.write_text(build_kubeconfig("a", f"https://127.0.0.1:{reserve_port()}", {"token": "another"}))
        with pytest.raises(
            UnavailableError, match=f"^cannot reach the cluster at {initial_server}: connection refused$"
        ):
            await kube.send_request("GET", "/version")
        assert kube._credentials.headers == [("Authorization", "Bearer hunter2")]


async def test_pod_with_empty_home_kubeconfig_uses_service_account(tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").touch()
    for name, content in (("TOKEN", b"dummy\n"), ("CERT", CA.cert_pem.bytes())):
        (tmp_path / name).write_bytes(content)
        monkeypatch.setattr(f"kubernetes_asyncio.config.incluster_config.SERVICE_{name}_FILENAME", str(tmp_path / name))
    async with serve_http() as url:
        monkeypatch.setenv("KUBECONFIG", "")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(URL(url).port))
        assert (await fetch_request_description())["authorization"] == ["Bearer dummy"]


async def test_rotated_client_certificate_is_used(kubeconfig_path, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_INTERVAL_S", 0.0)
    pem_path = kubeconfig_path.with_name("client.pem")
    pem_path.write_bytes(b"".join(issue_client_certificate("first")))
    async with serve_http() as url:
        user = {"client-certificate": pem_path.name, "client-key": pem_path.name}
        kubeconfig_path.write_text(build_kubeconfig("a", url, user, TRUSTED_CLUSTER))
        async with open_kube_client(kubeconfig_path) as kube:
            for pem, expected_name in (
                (b"truncated", "first"),
                (b"".join(issue_client_certificate("second")), "second"),
            ):
                pem_path.write_bytes(pem)
                kube._credentials = kube._credentials._replace(lifetime_s=0.0)
                assert json.loads((await kube.send_request("GET", "/api")).body)["commonName"] == expected_name


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("", "is empty"),
        ("hunter2", "expected `object`, got `str`"),
        ("users:\n- token: hunter2: x", "is not valid YAML at line 2"),
        ("users:\n- token: *hunter2", "is not valid YAML at line 2"),
        (build_kubeconfig("a", **{"current-context": "b"}), "has no context b; pass --context with one of a"),
        (build_kubeconfig("a", clusters=[]), "has no cluster 'a'"),
        (build_kubeconfig("a", users=[]), "has no user 'a'"),
        (build_kubeconfig(users=[{"name": "test", "token": "hunter2"}]), "token belongs under user"),
        (build_kubeconfig(server=""), "server is not set"),
        (build_kubeconfig(server="https://bob:hunter2/x@127.0.0.1:1"), "must be percent-encoded"),
        (build_kubeconfig(server="https://127.0.0.1:1/hunter2@127.0.0.1:1"), "must be percent-encoded"),
        (build_kubeconfig(server="https://bob:hunter2@127.0.0.1:{port}"), "at https://127.0.0.1:[0-9]+: connection"),
        (build_kubeconfig(cluster={"proxy-url": "ftp://bob:hunter2@127.0.0.1:1"}), "proxy-url is not a URL"),
        (build_kubeconfig(cluster={"proxy-url": "socks5://bob:hunter2@127.0.0.1:{port}"}), "the SOCKS proxy failed"),
        (build_kubeconfig(cluster={"proxy-url": "http://bob:hunter2@127.0.0.1:{port}"}), "the proxy at .* refused"),
        (build_kubeconfig(cluster={"certificate-authority-data": "aHVudGVyMg=="}), "not a PEM certificate"),
        (build_kubeconfig(user={"token": "hunter2\nhunter2"}), "Authorization contains a control character"),
        (build_kubeconfig(user={"token": ["hunter2"]}), "expected `str`, got `array` - at `token`"),
        (build_kubeconfig(user={"client-certificate-data": "YQ==", "client-key-data": "YQ=="}), "unencrypted PEM pair"),
        (build_kubeconfig(user={"client-certificate-data": "YQ==", "client-key-data": "-hunter2"}), "is not base64"),
        (build_kubeconfig(user={"client-certificate-data": "YQ==", "client-key": "hunter2"}), "client-key: No such"),
        (build_kubeconfig(user=build_oidc_user(id_token="hunter2")), "the id-token is not a JWT"),
        (build_kubeconfig(user=build_oidc_user(id_token=EXPIRED_ID_TOKEN)), "no refresh-token; log in again"),
        (
            build_kubeconfig(user=build_exec_user("no-such-plugin", "hunter2", installHint="Install\nit.")),
            "no-such-plugin .*: No such file or directory; Install it.",
        ),
        (build_kubeconfig(user=build_exec_user("sh", "-c", "echo hunter2; exit 3")), "failed with exit code 3"),
        (build_kubeconfig(user=build_exec_user("echo", "hunter2")), "did not print an ExecCredential"),
        (
            build_kubeconfig(user=build_exec_user("echo", format_exec_credential(clientKeyData="hunter2"))),
            "only one of clientCertificateData and clientKeyData",
        ),
    ],
    ids=lambda value: value if value and "\n" not in value else "",
)
async def test_invalid_kubeconfig_error_is_one_line_without_secrets(kubeconfig_path, content, message):
    if content is not None:
        kubeconfig_path.write_text(content.replace("{port}", str(reserve_port())))
    with pytest.raises(TrimtabError, match=message) as error:
        await fetch_request_description(kubeconfig_path)
    assert "\n" not in str(error.value)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


async def test_settings_without_effect_are_reported(kubeconfig_path):
    user = {"token": "hunter2", "as-group": ["readers"], "password:hunter2": "", **build_exec_user("true", arg=[])}
    kubeconfig_path.write_text(build_kubeconfig(server="http://127.0.0.1:1", user=user))
    warnings = (await credentials.load_credentials(kubeconfig_path, None)).warnings
    assert [warning.partition(": ")[2] for warning in warnings] == [
        "the key as-group is unknown, also to kubectl",
        "the key arg is unknown, also to kubectl",
        "a key is unknown, also to kubectl",
        "its credentials are not sent, since the server's URL is not https",
    ]


async def test_plugin_prompt_is_shown_on_standard_error(kubeconfig_path, capfd):
    script = f"echo 'Enter the code ABCD' >&2; echo '{format_exec_credential(token='dummy')}'"
    kubeconfig_path.write_text(build_kubeconfig(user=build_exec_user("sh", "-c", script)))
    await credentials.load_credentials(kubeconfig_path, None)
    assert capfd.readouterr() == ("", "Enter the code ABCD\n")


async def test_plugin_times_out(kubeconfig_path, monkeypatch):
    monkeypatch.setattr(exec_plugin, "_TIMEOUT_S", 0.01)
    kubeconfig_path.write_text(build_kubeconfig(user=build_exec_user("sleep", "60")))
    with pytest.raises(UnavailableError, match="did not finish"):
        await credentials.load_credentials(kubeconfig_path, None)


@pytest.mark.parametrize(
    ("status", "expected_lifetime_s"), [({}, float("inf")), ({"expirationTimestamp": "2000-01-01T00:00:00Z"}, 1.0)]
)
async def test_plugin_expiry_sets_lifetime(kubeconfig_path, status, expected_lifetime_s):
    user = build_exec_user("echo", format_exec_credential(token="dummy", **status))
    kubeconfig_path.write_text(build_kubeconfig(user=user))
    assert (await credentials.load_credentials(kubeconfig_path, None)).lifetime_s == expected_lifetime_s


def build_issuer_handler(accepts_header):
    """The issuer takes the client's secret in the header or in the form, and its refresh token is single-use."""
    unused_tokens = {"first"}

    async def handle_request(request):
        if request.path == "/realm/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})
        form = await request.post()
        has_header = request.headers.get("Authorization") == "Basic ZHVtbXk6aHVudGVyMg=="
        is_authenticated = has_header if accepts_header else form.get("client_secret") == "hunter2"
        if not is_authenticated or form["refresh_token"] not in unused_tokens:
            return web.json_response({"error": "invalid_grant", "error_description": "hunter2"}, status=400)
        unused_tokens.clear()
        return web.json_response({"id_token": VALID_ID_TOKEN, "refresh_token": "second"})

    return handle_request


@pytest.mark.parametrize("accepts_header", [True, False])
async def test_expired_id_token_is_refreshed_and_saved(kubeconfig_path, accepts_header):
    def build_content(**tokens):
        user = build_oidc_user(
            f"{url}/realm/", client_secret="hunter2", idp_certificate_authority_data=CA_DATA, **tokens
        )
        return build_kubeconfig(user=user, preferences={"colors": True})

    async with serve_http(build_issuer_handler(accepts_header)) as url:
        kubeconfig_path.write_text(build_content(id_token=EXPIRED_ID_TOKEN, refresh_token="first"))
        for _ in range(2):
            headers = (await credentials.load_credentials(kubeconfig_path, None)).headers
            assert headers == [("Authorization", f"Bearer {VALID_ID_TOKEN}")]
    expected_content = build_content(id_token=VALID_ID_TOKEN, refresh_token="second")
    assert yaml.safe_load(kubeconfig_path.read_text()) == yaml.safe_load(expected_content)


@pytest.mark.parametrize(
    ("ca_data", "message"),
    [("", "its certificate is not trusted"), (CA_DATA, r"status 400 \(invalid_grant\)$")],
    ids=range(2),
)
async def test_failed_refresh_names_cause(kubeconfig_path, ca_data, message):
    async with serve_http(build_issuer_handler(accepts_header=True)) as url:
        user = build_oidc_user(f"{url}/realm", refresh_token="revoked", idp_certificate_authority_data=ca_data)
        kubeconfig_path.write_text(build_kubeconfig(user=user))
        with pytest.raises(UnavailableError, match=message):
            await credentials.load_credentials(kubeconfig_path, None)


@pytest.mark.parametrize(
    ("host", "expected_proxied"),
    [
        ("api.invalid", True),
        ("192.0.2.200", True),
        ("192.0.2.1", False),
        ("a.inner.invalid", False),
        ("inner.invalid", True),
        ("a.wild.invalid", False),
        ("a.port.invalid", False),
        ("support.invalid", True),
        ("other-port.invalid", True),
        ("[::1]", False),
    ],
)
def test_proxy_selection_matches_kubectl(monkeypatch, host, expected_proxied):
    monkeypatch.setenv("https_proxy", "127.0.0.1:1")
    monkeypatch.delenv("HTTPS_PROXY", raising=False)
    monkeypatch.setenv("NO_PROXY", ".inner.invalid, 192.0.2.0/25,*.wild.invalid,port.invalid:6443,other-port.invalid:1")
    assert select_proxy_url(URL(f"https://{host}:6443")) == (URL("http://127.0.0.1:1") if expected_proxied else None)
