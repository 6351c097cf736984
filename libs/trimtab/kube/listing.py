"""A one-time, read-only list of a live cluster's objects."""

import asyncio
from collections.abc import Iterable

from trimtab.api.objects import KubeObject
from trimtab.kube.backoff import compute_backoff_s
from trimtab.kube.client import KubeClient
from trimtab.kube.dump import ClusterDump
from trimtab.kube.list_watch import list_pages
from trimtab.kube.responses import ApiStatusError
from trimtab.kube.sources import ResourceSource, build_sources

_REQUIRED_KINDS = ("Node", "Pod")
_SERVICE_ONLY_KINDS = ("Lease", "VerticalPodAutoscalerCheckpoint")
_MAX_ATTEMPTS = 5


async def list_cluster(
    kube: KubeClient, namespace: str = "", workload_kinds: Iterable[str] = (), *, includes_status_details: bool = False
) -> ClusterDump:
    """List every kind. A forbidden kind is omitted with a warning, unless it is Pod or Node.

    If `namespace` is given, the pods of other namespaces are omitted, and so is their load on the nodes.
    """
    dump = ClusterDump()
    for source in build_sources(workload_kinds, includes_status_details=includes_status_details):
        if source.kind.name in _SERVICE_ONLY_KINDS:
            continue
        try:
            objects = await list_objects(kube, source, namespace if source.kind.namespaced else "")
        except ApiStatusError as error:
            if error.status not in (403, 404) or source.kind.name in _REQUIRED_KINDS:
                raise
            if error.status == 403 or not source.kind.optional:
                dump.warnings.append(str(error))
            continue
        dump.kinds.add(source.kind.name)
        dump.objects += objects
        for item in objects:
            dump.warn_if_unreadable(item)
    return dump


async def list_objects(kube: KubeClient, source: ResourceSource, namespace: str) -> list[KubeObject]:
    """List one kind in `namespace`, or in all if it is empty. Retry if the list expires or is throttled."""
    failure_count = 0
    while True:
        try:
            await source.discover_resource(kube)
            pages = list_pages(kube, source.kind, namespace)
            return [item async for page in pages for item, _ in await source.convert_items(kube, page.items)]
        except ApiStatusError as error:
            failure_count += 1
            if error.status not in (410, 429) or failure_count == _MAX_ATTEMPTS:
                raise
            await asyncio.sleep(compute_backoff_s(failure_count, error))
