"""Reads a cluster's identity: the UID of its kube-system Namespace."""

from http import HTTPStatus

import orjson

from trimtab.kube.client import KubeClient
from trimtab.kube.responses import ApiStatusError


async def read_cluster_uid(kube: KubeClient) -> str | None:
    """List or get the Namespace. Return `None` if the account has neither permission, or it does not exist."""
    selector = "metadata.name=kube-system"
    response = await kube.send_request("GET", "/api/v1/namespaces", params={"fieldSelector": selector, "limit": 1})
    if response.status == HTTPStatus.FORBIDDEN:
        response = await kube.send_request("GET", "/api/v1/namespaces/kube-system")
    if response.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return None
    if not response.ok:
        raise ApiStatusError("read the Namespace kube-system", response)
    document = orjson.loads(response.body)
    namespaces = document.get("items", [document])
    return next((item["metadata"].get("uid") for item in namespaces if item["metadata"]["name"] == "kube-system"), None)
