"""Which pods `trimtab restore` acts on, and their original sizes."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import KubeObject, Pod, Workload, WorkloadId, get_base_kind
from trimtab.api.policy import LimitRange
from trimtab.autoscaling.restore import OriginalSizes, find_original_sizes
from trimtab.cluster.pod_resources import ResizedFields
from trimtab.cluster.view import ClusterView
from trimtab.errors import InvalidInputError
from trimtab.kube.client import KubeClient
from trimtab.kube.conversion.common import RawObject
from trimtab.kube.field_managers import get_resized_fields
from trimtab.kube.kinds import API_RESOURCES
from trimtab.kube.listing import list_objects
from trimtab.kube.responses import ApiStatusError
from trimtab.kube.sources import ResourceSource, build_custom_sources
from trimtab_cli.workload_name import WorkloadName
from trimtab_console.store.workload_lookup import match_workloads, matches_kind, select_workload

BUILT_IN_WORKLOAD_KINDS = (
    "Deployment",
    "ReplicaSet",
    "StatefulSet",
    "DaemonSet",
    "ReplicationController",
    "CronJob",
    "Job",
    Pod.KIND,
)
_NAMESPACE_NAME_PATTERN = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class RestoreScope(NamedTuple):
    namespace: str = ""  # empty for all namespaces
    workload: WorkloadId | None = None
    has_built_in_owner: bool = True  # false if a custom resource is, or owns, `workload`


class PodWithOriginals(NamedTuple):
    pod: Pod
    originals: OriginalSizes


class _PodSource(ResourceSource):
    """Also reads `managedFields`, which `Pod` omits."""

    def __init__(self) -> None:
        super().__init__(API_RESOURCES[Pod.KIND])
        self.resized_fields: dict[str, ResizedFields] = {}  # by pod UID

    async def convert_items(
        self, kube: KubeClient, items: Iterable[tuple[RawObject, bool]]
    ) -> list[tuple[KubeObject, bool]]:
        items = list(items)
        pods = await super().convert_items(kube, items)
        for (envelope, _), (pod, _) in zip(items, pods, strict=True):
            self.resized_fields[pod.uid] = get_resized_fields(envelope.metadata)
        return pods


class ScopeReader:
    """Reads only namespaced objects, so a user with permissions in one namespace can restore it."""

    def __init__(self, kube: KubeClient, workload_kinds: Sequence[str]) -> None:
        self._kube = kube
        self._custom_sources = build_custom_sources(workload_kinds)
        self._custom_kind_names = [name.partition(".")[0].removesuffix("s") for name in workload_kinds]

    async def resolve_scope(self, workload: str | None, namespace: str | None) -> RestoreScope:
        """Without `namespace`, use the one in `workload`, else that of the kubeconfig's context."""
        if workload is None:
            namespace = validate_namespace(self._kube.namespace if namespace is None else namespace)
            response = await self._kube.send_request("GET", API_RESOURCES[Namespace.KIND].build_path("", namespace))
            if response.status == 404:
                raise InvalidInputError(f"namespace {namespace} does not exist")
            return RestoreScope(namespace)
        names = parse_workload(workload, namespace, self._kube.namespace, self._custom_kind_names)
        views = {names[0].namespace: await self._read_view(names[0].namespace, _PodSource())}
        for name in names[1:]:
            try:
                views[name.namespace] = await self._read_view(name.namespace, _PodSource())
            except ApiStatusError as error:
                if error.status != 403:
                    raise
                views[name.namespace] = ClusterView()
        matches: set[WorkloadId] = set()
        workloads_by_namespace = {
            name: set(view.get_namespace(name).list_workload_ids()) for name, view in views.items()
        }
        for name in names:
            namespace_view = views[name.namespace].get_namespace(name.namespace)
            matches |= match_workloads(namespace_view, workloads_by_namespace[name.namespace], name.name, name.kind)
        workload_id = select_workload(matches, workloads_by_namespace[names[0].namespace], *names[0])
        return RestoreScope(
            workload_id.namespace, workload_id, _has_built_in_owner(views[workload_id.namespace], workload_id)
        )

    async def list_pods(self, scope: RestoreScope) -> list[PodWithOriginals]:
        """List the active pods of `scope`."""
        source = _PodSource()
        view = await self._read_view(scope.namespace, source)
        pods: Iterable[Pod] = (pod for namespace in view.namespaces.values() for pod in namespace.pods.values())
        if scope.workload:
            pods = view.list_workload_pods(scope.workload)
        return [
            PodWithOriginals(pod, find_original_sizes(view, pod, source.resized_fields[pod.uid]))
            for pod in pods
            if pod.is_active
        ]

    async def _read_view(self, namespace: str, pod_source: _PodSource) -> ClusterView:
        # Pods are listed first, so the owner of each is in a later list.
        owner_sources = [ResourceSource(API_RESOURCES[kind]) for kind in BUILT_IN_WORKLOAD_KINDS if kind != Pod.KIND]
        objects: list[KubeObject] = []
        for source in (
            pod_source,
            *owner_sources,
            *self._custom_sources,
            ResourceSource(API_RESOURCES[LimitRange.KIND]),
        ):
            objects += await list_objects(self._kube, source, namespace)
        return ClusterView.from_objects(objects)


def validate_namespace(name: str) -> str:
    if not _NAMESPACE_NAME_PATTERN.fullmatch(name):
        raise InvalidInputError(f"{name!r} is not a valid namespace name")
    return name


def parse_workload(
    text: str, namespace: str | None, context_namespace: str, custom_kinds: Sequence[str] = ()
) -> list[WorkloadName]:
    """Return each interpretation of `text`. Without `namespace`, `jobs/web` can be KIND/NAME or NAMESPACE/NAME."""
    first_part, *other_parts = text.split("/")
    is_kind = bool(first_part) and any(
        matches_kind(get_base_kind(first_part), kind) for kind in (*BUILT_IN_WORKLOAD_KINDS, *custom_kinds)
    )
    if namespace is not None:
        names = [WorkloadName.from_argument(text, validate_namespace(namespace))]
        if names[0].namespace != namespace:
            raise InvalidInputError(f"WORKLOAD {text!r} is not in --namespace {namespace}")
    elif not other_parts:
        names = [WorkloadName.from_argument(text, context_namespace)]
    elif len(other_parts) == 1 and is_kind:
        names = [WorkloadName.from_argument(f"{context_namespace}/{text}", None)]
        names += [WorkloadName.from_argument(text, None)] if _NAMESPACE_NAME_PATTERN.fullmatch(first_part) else []
    else:
        names = [WorkloadName.from_argument(text, None)]
    validate_namespace(names[0].namespace)
    return names


def _has_built_in_owner(view: ClusterView, workload_id: WorkloadId) -> bool:
    workload: Workload | None = view.get_workload(workload_id)
    if workload_id.kind == Pod.KIND:
        return True
    return workload_id.kind in BUILT_IN_WORKLOAD_KINDS and workload is not None and workload.owner is None
