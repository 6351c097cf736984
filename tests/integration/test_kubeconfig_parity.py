"""A kubeconfig makes Trimtab send what it makes the real kubectl send."""

import asyncio
import json
import os
import subprocess

import pytest

from tests.harness.programs import ensure_program
from tests.support.kubeconfig_fixture import (
    CA,
    CA_DATA,
    build_exec_user,
    build_id_token,
    build_kubeconfig,
    build_oidc_user,
    encode_base64,
    fetch_request_description,
    format_exec_credential,
    issue_client_certificate,
    serve_http,
    serve_proxy,
)
from trimtab.errors import TrimtabError
from trimtab.kube.client import open_kube_client

CERTIFICATE_PEM, KEY_PEM = issue_client_certificate("alice")
CERTIFICATE_FILES = {"client-certificate": "client.crt", "client-key": "client.key"}
CERTIFICATE_DATA = {
    "client-certificate-data": encode_base64(CERTIFICATE_PEM),
    "client-key-data": encode_base64(KEY_PEM),
}
TRUSTED_CLUSTER = {"certificate-authority-data": CA_DATA}
IMPERSONATION = {
    "as": "viewer",
    "as-uid": "42",
    "as-groups": ["readers", "team a, b"],
    "as-user-extra": {"example.com/scope": ["one", "two"], "100%": ["é"]},
}
RELATIVE_PLUGIN = build_exec_user("./plugin")
OIDC_USER = build_oidc_user(id_token=build_id_token(4102444800))


def build_printing_plugin(**status):
    return build_exec_user("printf", "%s", format_exec_credential(**status))


# The keyword arguments of `build_kubeconfig`. In `server`, {} is the server's host and port.
VALID_CASES = {
    "impersonation": {"user": {"token": "dummy", **IMPERSONATION}},
    "token file": {"user": {"tokenFile": "token"}},
    "token file and token": {"user": {"token": "dummy", "tokenFile": "token"}},
    "missing token file and token": {"user": {"token": "dummy", "tokenFile": "missing"}},
    "password": {"user": {"username": "bob", "password": "p:é"}},
    "certificate files": {"user": CERTIFICATE_FILES, "cluster": {"certificate-authority": "ca.crt"}},
    "certificate data and token": {"user": CERTIFICATE_DATA | {"token": "dummy"}},
    "oidc": {"user": OIDC_USER},
    "oidc and token": {"user": OIDC_USER | {"token": "dummy"}},
    "relative plugin": {"user": RELATIVE_PLUGIN | IMPERSONATION},
    "plugin and token": {"user": RELATIVE_PLUGIN | {"token": "dummy"}},
    "plugin and certificate": {"user": RELATIVE_PLUGIN | CERTIFICATE_FILES},
    "plugin with certificate": {
        "user": build_printing_plugin(clientCertificateData=CERTIFICATE_PEM.decode(), clientKeyData=KEY_PEM.decode())
    },
    "null and unknown fields": {"user": {"token": "dummy", "exec": None, "As": "x"}, "preferences": {"colors": True}},
    "user information in URL": {"server": "https://bob:p%40ss@{}"},
    "path prefix": {"server": "https://{}/k8s/clusters/c-1/?a=b"},
    "no verification or compression": {"cluster": {"insecure-skip-tls-verify": True, "disable-compression": True}},
    "server name": {"cluster": TRUSTED_CLUSTER | {"tls-server-name": "kubernetes.invalid"}},
}
INVALID_CASES = {
    "groups without user": {"user": {"token": "dummy", "as-groups": ["readers"]}},
    "token and password": {"user": {"token": "dummy", "username": "bob", "password": "dummy"}},
    "certificate twice": {"user": CERTIFICATE_FILES | CERTIFICATE_DATA},
    "certificate without key": {"user": {"token": "dummy", "client-certificate": "client.crt"}},
    "missing token file": {"user": {"tokenFile": "missing"}},
    "two plugins": {"user": OIDC_USER | RELATIVE_PLUGIN},
    "removed provider": {"user": {"auth-provider": {"name": "gcp", "config": {"access-token": "dummy"}}}},
    "expired id-token": {"user": build_oidc_user(id_token=build_id_token(1000000000))},
    "plugin needs terminal": {"user": build_exec_user("./plugin", interactiveMode="Always")},
    "plugin of other version": {"user": build_exec_user("./plugin", apiVersion="client.authentication.k8s.io/v1beta1")},
    "plugin without credential": {"user": build_printing_plugin()},
    "authority twice": {"cluster": TRUSTED_CLUSTER | {"certificate-authority": "ca.crt"}},
    "authority without verification": {"cluster": TRUSTED_CLUSTER | {"insecure-skip-tls-verify": True}},
    "no authority": {"cluster": {}},
    "wrong server name": {"cluster": TRUSTED_CLUSTER | {"tls-server-name": "other.invalid"}},
    "proxy scheme": {"cluster": TRUSTED_CLUSTER | {"proxy-url": "socks4://127.0.0.1:1"}},
    "duplicate name": {"users": [{"name": "test", "user": {"token": "dummy"}}] * 2},
}


@pytest.fixture
def kubeconfig_path(tmp_path, monkeypatch):
    """Set `KUBECONFIG` to a path outside the working directory, beside the files that the cases refer to."""
    files = {"ca.crt": CA.cert_pem.bytes(), "client.crt": CERTIFICATE_PEM, "client.key": KEY_PEM, "token": b"file\n"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "plugin").write_text(
        f"""#!/bin/sh
        printf %s "$KUBERNETES_EXEC_INFO" > "$0.input"
        printf '{format_exec_credential(token="plugin%s")}' "$SUFFIX"
        """
    )
    (tmp_path / "plugin").chmod(0o700)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    return tmp_path / "config"


@pytest.fixture
async def server_url():
    async with serve_http(certificate_names=("127.0.0.1", "kubernetes.invalid")) as url:
        yield url


async def run_kubectl(*arguments):
    """Return the JSON that kubectl prints, or None if it fails."""
    command = [ensure_program("kubectl"), *arguments]
    result = await asyncio.to_thread(subprocess.run, command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    return None if result.returncode else json.loads(result.stdout)


async def fetch_kubectl_description():
    return await run_kubectl("get", "--raw", "/api")


def write_case(path, server_url, case):
    server = case.get("server", "https://{}").format(server_url.removeprefix("https://"))
    path.write_text(build_kubeconfig(**{"cluster": TRUSTED_CLUSTER} | case | {"server": server}))


@pytest.mark.parametrize("name", VALID_CASES)
async def test_request_matches_kubectl(kubeconfig_path, server_url, name):
    write_case(kubeconfig_path, server_url, VALID_CASES[name])
    expected_description = await fetch_kubectl_description()
    if name == "path prefix":  # `--raw` replaces the prefix, which kubectl's other requests keep.
        expected_description["path"] = "/k8s/clusters/c-1/api"
    assert await fetch_request_description() == expected_description


@pytest.mark.parametrize("name", INVALID_CASES)
async def test_kubeconfig_that_kubectl_rejects_is_an_error(kubeconfig_path, server_url, name):
    write_case(kubeconfig_path, server_url, INVALID_CASES[name])
    assert await fetch_kubectl_description() is None
    with pytest.raises(TrimtabError):
        await fetch_request_description()


@pytest.mark.parametrize("prefix", ["http://", ""])
async def test_credentials_are_not_sent_without_tls(kubeconfig_path, prefix):
    async with serve_http(certificate_names=()) as url:
        user = {"token": "dummy", "as": "viewer"}
        kubeconfig_path.write_text(build_kubeconfig(server=url.replace("http://", prefix), user=user))
        description = await fetch_request_description()
        assert description == await fetch_kubectl_description() and "authorization" not in description


async def test_files_are_merged_as_by_kubectl(kubeconfig_path, server_url, monkeypatch):
    directory = kubeconfig_path.parent
    (directory / "first").mkdir()
    (directory / "first/token").write_text("first")
    files = {
        "empty": "",
        "comment": "# No entries.\n",
        "first/config": "users: []\nusers: [{name: test, user: {tokenFile: token}}]\nclusters: null\n",
        "second": build_kubeconfig(
            "test", server_url, {"token": "second", "as": "x"}, {"certificate-authority": "ca.crt"}
        ),
        "third": build_kubeconfig("other"),
    }
    for name, content in files.items():
        (directory / name).write_text(content)
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", *(str(directory / name) for name in ("missing", *files))]))
    description = await fetch_request_description()
    assert description == await fetch_kubectl_description() and description["authorization"] == ["Bearer first"]


@pytest.mark.parametrize("provides_cluster_info", [True, False])
async def test_plugin_input_matches_kubectl(kubeconfig_path, server_url, provides_cluster_info):
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": ["a"]}}]
    cluster = {"certificate-authority": "ca.crt", "tls-server-name": "kubernetes.invalid", "extensions": extensions}
    user = build_exec_user("./plugin", provideClusterInfo=provides_cluster_info, env=[{"name": "SUFFIX", "value": "1"}])
    write_case(kubeconfig_path, server_url, {"user": user, "cluster": cluster})
    plugin_inputs = []
    for fetch_description in (fetch_kubectl_description, fetch_request_description):
        assert (await fetch_description())["authorization"] == ["Bearer plugin1"]
        plugin_inputs.append(json.loads(kubeconfig_path.with_name("plugin.input").read_text()))
    assert plugin_inputs[0] == plugin_inputs[1]


@pytest.mark.parametrize("scheme", ["socks5", "http"])
async def test_proxy_tunnel_matches_kubectl(kubeconfig_path, scheme):
    async with serve_http(certificate_names=["kubernetes.invalid"]) as url, serve_proxy(scheme) as (address, tunnels):
        cluster = {"proxy-url": f"{scheme}://bob:p%40ss@{address}", "tls-server-name": "kubernetes.invalid"}
        case = {"user": CERTIFICATE_DATA, "cluster": TRUSTED_CLUSTER | cluster}
        write_case(kubeconfig_path, url.replace("127.0.0.1", "localhost"), case)
        assert await fetch_request_description() == await fetch_kubectl_description()
    assert len(tunnels) >= 2 and set(tunnels) == {("localhost", "p@ss")}


async def test_api_server_treats_impersonating_admin_as_viewer(cluster):
    path = cluster.write_kubeconfig(user={"token": cluster.tokens["trimtab"], **IMPERSONATION})
    expected_review = await run_kubectl("auth", "whoami", "-o", "json", f"--kubeconfig={path}", f"--cache-dir={path}.d")
    async with open_kube_client(path) as kube:
        body = {key: expected_review[key] for key in ("apiVersion", "kind")}
        response = await kube.send_request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body=body)
        assert json.loads(response.body)["status"] == expected_review["status"]
        assert (await kube.send_request("GET", "/api/v1/nodes")).status == 403
