"""Discovery and conversion of one kind, built-in or custom, in a live cluster."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec import Raw

from trimtab.api.objects import KubeObject, Workload
from trimtab.errors import InvalidInputError, UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.conversion import convert_raw_object
from trimtab.kube.conversion.common import ApiStruct, ObjectMeta, RawObject, decode_json_as
from trimtab.kube.conversion.placeholders import build_placeholder
from trimtab.kube.kinds import API_RESOURCES, ApiResource, qualify_kind
from trimtab.kube.responses import ApiResponse, ApiStatusError

DocumentT = TypeVar("DocumentT")


class _ObjectIdentity(ApiStruct):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    generation: int = 0


class _GroupVersion(ApiStruct):
    group_version: str


class _ApiGroup(ApiStruct):
    versions: tuple[_GroupVersion, ...] = ()  # the preferred one first


class _DiscoveredResource(ApiStruct):
    name: str
    kind: str
    namespaced: bool = True


class _DiscoveredResourceList(ApiStruct):
    resources: tuple[_DiscoveredResource, ...] = ()


class ResourceSource:
    """A built-in kind."""

    def __init__(self, kind: ApiResource, *, includes_status_details: bool = False) -> None:
        self.kind, self._includes_status_details = kind, includes_status_details

    async def discover_resource(self, kube: KubeClient) -> None:
        """Prepare for a list. Raises `ApiStatusError` with status 404 if the cluster does not serve the kind."""

    async def convert_items(
        self, kube: KubeClient, items: Iterable[tuple[RawObject, bool]]
    ) -> list[tuple[KubeObject, bool]]:
        """Convert each item to its stored form. The paired flag, whether the object exists, is passed through."""
        return [(self._convert_item(item), exists) for item, exists in items]

    def _convert_item(self, item: RawObject, scale: bytes | None = None) -> KubeObject:
        try:
            return convert_raw_object(
                self.kind.name, item, scale, includes_status_details=self._includes_status_details
            )
        except InvalidInputError as error:
            identity = decode_json_as(item.metadata, _ObjectIdentity)
            return build_placeholder(
                self.kind.name, ObjectMeta(identity.name, identity.namespace, identity.uid), RawObject(), str(error)
            )


class CustomResourceSource(ResourceSource):
    """A custom workload kind, named as `kubectl` names it: `rollouts.argoproj.io` or `Rollout.argoproj.io`.

    The sources of one cluster share `groups_by_kind`, in which each registers its kind on discovery.
    """

    def __init__(self, name: str, groups_by_kind: dict[str, str]) -> None:
        self._groups_by_kind = groups_by_kind
        self._resource_name, _, self._group = name.lower().partition(".")
        if not all(part.replace("-", "").isalnum() for part in (self._resource_name, *self._group.split("."))):
            raise InvalidInputError(f"{name!r} is not a workload kind such as rollouts.argoproj.io")
        super().__init__(ApiResource(name, "", name, optional=True))
        self._has_scale_subresource = False
        self._scales: dict[str, tuple[int, bytes]] = {}  # by UID, with the generation at which it was read

    async def discover_resource(self, kube: KubeClient) -> None:
        self._scales.clear()
        for version in (await _get_discovery(kube, f"/apis/{self._group}", _ApiGroup, self.kind.plural)).versions:
            resources = (
                await _get_discovery(kube, f"/apis/{version.group_version}", _DiscoveredResourceList, self.kind.plural)
            ).resources
            for resource in resources:
                if "/" not in resource.name and self._resource_name in (resource.name, resource.kind.lower()):
                    self.kind = self._build_resource(resource, version.group_version)
                    self._has_scale_subresource = any(
                        subresource.name == f"{resource.name}/scale" for subresource in resources
                    )
                    return
        raise ApiStatusError(f"find {self.kind.plural}", ApiResponse(404))

    async def convert_items(
        self, kube: KubeClient, items: Iterable[tuple[RawObject, bool]]
    ) -> list[tuple[KubeObject, bool]]:
        workloads = []
        for item, exists in items:
            identity = decode_json_as(item.metadata, _ObjectIdentity)
            generation, scale = self._scales.pop(identity.uid, (-1, None))
            if exists and self._has_scale_subresource and generation != identity.generation:
                scale = await self._read_scale(kube, identity)
            item.api_version = self.kind.api_version
            workload = self._convert_item(item, scale)
            # The selector is part of the status, so it can be set later than the generation that it belongs to.
            if (
                exists
                and scale
                and isinstance(workload, Workload)
                and workload.selector
                and not workload.is_rolling_out
            ):
                self._scales[identity.uid] = (identity.generation, scale)
            workloads.append((workload, exists))
        return workloads

    def _build_resource(self, resource: _DiscoveredResource, api_version: str) -> ApiResource:
        kind, subject = qualify_kind(resource.kind, api_version), f"the workload kind {resource.name}.{self._group}"
        if kind in API_RESOURCES:
            raise InvalidInputError(f"{subject} is built in; remove it from --workload-kind")
        if not resource.namespaced:
            raise InvalidInputError(f"{subject} is not namespaced, which is not supported")
        if (other_group := self._groups_by_kind.setdefault(kind, self._group)) != self._group:
            raise InvalidInputError(f"{subject} has the same name as {kind}.{other_group}; give only one of them")
        return ApiResource(kind, api_version, resource.name, optional=True)

    async def _read_scale(self, kube: KubeClient, identity: _ObjectIdentity) -> bytes | None:
        response = await kube.send_request("GET", self.kind.build_path(identity.namespace, identity.name, "scale"))
        if response.status in (401, 403, 429, 502, 503, 504):
            raise ApiStatusError(f"read the scale of {self.kind.plural}", response)
        return response.body if response.ok else None  # 500 is the status for an object that lacks its replicas field


async def is_resource_served(kube: KubeClient, api_path: str, name: str) -> bool:
    """Return whether the discovery document at `api_path` lists the resource or subresource `name`."""
    return any(
        resource.name == name
        for resource in (await _get_discovery(kube, api_path, _DiscoveredResourceList, name)).resources
    )


async def _get_discovery(kube: KubeClient, path: str, document_type: type[DocumentT], resource_name: str) -> DocumentT:
    response = await kube.send_request("GET", path)
    if not response.ok:
        raise ApiStatusError(f"find {resource_name}", response)
    try:
        return decode_json_as(Raw(response.body), document_type)
    except msgspec.DecodeError as error:
        raise UnavailableError(f"{kube.server} did not describe {path}: {error}") from error


def build_custom_sources(workload_kinds: Iterable[str]) -> list[ResourceSource]:
    groups_by_kind: dict[str, str] = {}
    return [CustomResourceSource(name, groups_by_kind) for name in dict.fromkeys(workload_kinds)]


def build_sources(workload_kinds: Iterable[str], *, includes_status_details: bool = False) -> list[ResourceSource]:
    sources = (ResourceSource(kind, includes_status_details=includes_status_details) for kind in API_RESOURCES.values())
    return [*sources, *build_custom_sources(workload_kinds)]
