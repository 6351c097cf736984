"""All use of kubernetes_asyncio: its in-cluster loader and its connection pool, including their internals.

Importing any part of it would first load a thousand generated models and APIs, which cost 35 MiB and a second in each
process. This module defers them until one is accessed. Contract tests pin the internals that it relies on.

Its kubeconfig loader is not used: it drops impersonation and other fields, and does not verify an OIDC issuer's
certificate.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import aiohttp


def _import_lazily(name: str) -> Any:
    """Make the modules of package `name` importable, and defer its `__init__` until an attribute is missing."""
    if name in sys.modules:
        return sys.modules[name]
    spec: Any = find_spec(name)
    package: Any = module_from_spec(spec)

    def load_attribute(attribute: str) -> Any:
        del package.__getattr__
        spec.loader.exec_module(package)
        return getattr(package, attribute)

    package.__getattr__ = load_attribute
    sys.modules[name] = package
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, package)
    return package


_import_lazily("kubernetes_asyncio")
_client = _import_lazily("kubernetes_asyncio.client")
_import_lazily("kubernetes_asyncio.client.models")
# The three names that the library itself imports from this package.
_client.rest = import_module("kubernetes_asyncio.client.rest")
_client.Configuration = import_module("kubernetes_asyncio.client.configuration").Configuration
_client.ApiClient = import_module("kubernetes_asyncio.client.api_client").ApiClient

from kubernetes_asyncio.client import Configuration  # noqa: E402
from kubernetes_asyncio.client.rest import RESTClientObject  # noqa: E402
from kubernetes_asyncio.config import ConfigException, load_incluster_config  # noqa: E402

__all__ = ["ConfigException", "Configuration", "create_session", "load_incluster_config"]


def create_session(connector: aiohttp.BaseConnector | None = None) -> aiohttp.ClientSession:
    """Return the session of a new `RESTClientObject`, whose own `request` encodes ten times slower.

    `connector` replaces the library's, which cannot connect through a SOCKS proxy.
    """
    configuration = Configuration()
    # Otherwise each call would search the environment and ~/.netrc in a thread, which costs as much as the call itself.
    configuration.trust_env = False
    pool: Any = RESTClientObject(configuration)
    session: aiohttp.ClientSession = pool.pool_manager
    if connector:
        session._connector = connector
    return session
