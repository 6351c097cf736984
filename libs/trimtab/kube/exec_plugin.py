"""Runs a kubeconfig's credential plugin (`client.authentication.k8s.io`)."""

import asyncio
import os
import subprocess
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.files.safe_yaml import load_documents, remove_nulls
from trimtab.kube.kubeconfig import Cluster, EntryLocation, ExecConfig

_TIMEOUT_S = 120.0  # a plugin may have to wait for a login in a browser
_KILL_TIMEOUT_S = 1.0  # `wait` also waits for the pipe, which the plugin's own child may keep open
_CLUSTER_EXTENSION_NAME = "client.authentication.k8s.io/exec"


class PluginCredential(Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _PluginOutput(Struct, rename="camel"):
    api_version: str
    status: PluginCredential


async def run_exec_plugin(
    config: ExecConfig, user_location: EntryLocation, cluster: Cluster, ca_pem: bytes
) -> PluginCredential:
    """The plugin inherits standard error, where it prints its login prompt and its errors.

    An error quotes neither its arguments nor its output, which may contain credentials.
    """
    display_name = f"the credential plugin {config.command} of {user_location}"
    is_interactive = config.interactive_mode != "Never" and os.isatty(0)
    if config.interactive_mode == "Always" and not is_interactive:
        raise InvalidInputError(f"{display_name} has interactiveMode: Always, but standard input is not a terminal")
    spec: dict[str, Any] = {"interactive": is_interactive}
    if config.provide_cluster_info:
        spec["cluster"] = _build_cluster_info(cluster, ca_pem)
    exec_info = msgspec.json.encode({"kind": "ExecCredential", "apiVersion": config.api_version, "spec": spec})
    environment = os.environ | {variable.name: variable.value for variable in config.env}
    try:
        process = await asyncio.create_subprocess_exec(
            user_location.resolve_path(config.command) if os.sep in config.command else config.command,
            *config.args,
            env=environment | {"KUBERNETES_EXEC_INFO": exec_info.decode()},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "its args or env are invalid"
        install_hint = "".join(filter(str.isprintable, " ".join(config.install_hint.split())))
        raise InvalidInputError(
            "; ".join(filter(None, (f"cannot run {display_name}: {cause}", install_hint)))
        ) from None
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, _ = await process.communicate()
    except TimeoutError:
        raise UnavailableError(f"{display_name} did not finish in {_TIMEOUT_S:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                process.kill()
                await asyncio.wait_for(process.wait(), _KILL_TIMEOUT_S)
    if process.returncode:
        raise UnavailableError(f"{display_name} failed with exit code {process.returncode}")
    return _parse_output(output, config.api_version, display_name)


def _build_cluster_info(cluster: Cluster, ca_pem: bytes) -> dict[str, Any]:
    optional_fields = {
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": ca_pem,
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
        "min-connection-pool-size": cluster.min_connection_pool_size,
    }
    config = next((entry.extension for entry in cluster.extensions if entry.name == _CLUSTER_EXTENSION_NAME), None)
    return {"server": cluster.server, "config": config} | {
        key: value for key, value in optional_fields.items() if value
    }


def _parse_output(output: bytes, api_version: str, display_name: str) -> PluginCredential:
    try:
        # client-go accepts YAML as well as JSON.
        content = next((document.content for document in load_documents(output, "")), None)
        plugin_output = msgspec.convert(remove_nulls(content), _PluginOutput)
    except (InvalidInputError, msgspec.ValidationError):
        raise UnavailableError(f"{display_name} did not print an ExecCredential with a valid status") from None
    credential = plugin_output.status
    if plugin_output.api_version != api_version:
        raise InvalidInputError(
            f"{display_name} returned apiVersion {plugin_output.api_version}, expected {api_version}"
        )
    if bool(credential.client_certificate_data) != bool(credential.client_key_data):
        raise UnavailableError(f"{display_name} returned only one of clientCertificateData and clientKeyData")
    if not credential.token and not credential.client_key_data:
        raise UnavailableError(f"{display_name} returned neither a token nor a client certificate")
    return credential
