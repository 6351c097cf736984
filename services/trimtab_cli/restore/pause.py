"""Which objects to annotate so that a scope is paused, and the calls that annotate them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import orjson

from trimtab.api.annotations import PAUSED, is_annotation_enabled
from trimtab.api.cluster_scoped import Lease, Namespace
from trimtab.errors import InvalidInputError
from trimtab.kube.client import KubeClient
from trimtab.kube.field_managers import RESTORE_FIELD_MANAGER
from trimtab.kube.kinds import API_RESOURCES
from trimtab.kube.listing import list_objects
from trimtab.kube.responses import ApiStatusError
from trimtab.kube.sources import ResourceSource
from trimtab.settings import Settings
from trimtab_cli.restore.scope import RestoreScope

_WEBHOOK_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_POD_WEBHOOK = "pods.trimtab.io"
_EVICTOR_LEASE = "trimtab-evictor"
_FALLBACK_LEASE_NAMESPACE = "default"  # holds the Lease of a Trimtab whose own namespace does not exist


class PauseTarget(NamedTuple):
    kind: str
    name: str
    namespace: str = ""

    @property
    def path(self) -> str:
        return API_RESOURCES[self.kind].build_path(self.namespace, self.name)

    def __str__(self) -> str:
        return f"{self.kind.lower()} {'/'.join(filter(None, (self.namespace, self.name)))}"


class PausePlan(NamedTuple):
    targets: list[PauseTarget]
    note: str = ""  # why `targets` are not simply the scope


class DetectedInstallations(NamedTuple):
    """The Trimtab installations that Leases and webhook configurations reveal."""

    own_namespaces: set[str]
    has_unknown: bool  # a Trimtab may be running whose own namespace is not known


async def plan_pause(
    kube: KubeClient, scope: RestoreScope, own_namespace: str | None, changed_namespaces: Collection[str]
) -> PausePlan:
    """Return the objects to annotate to pause `scope`. `changed_namespaces` have a pod to restore."""
    if scope.workload and scope.has_built_in_owner:
        return PausePlan([PauseTarget(scope.workload.kind, scope.workload.name, scope.namespace)])
    if scope.namespace:
        note = "Trimtab may not watch the custom resource that owns these pods, so the pause covers their namespace."
        return PausePlan([PauseTarget(Namespace.KIND, scope.namespace)], note if scope.workload else "")
    namespaces = {
        namespace.name for namespace in await list_objects(kube, ResourceSource(API_RESOURCES[Namespace.KIND]), "")
    }
    return plan_cluster_pause(await _find_installations(kube), own_namespace, namespaces, changed_namespaces)


def plan_cluster_pause(
    installations: DetectedInstallations,
    own_namespace: str | None,
    namespaces: set[str],
    changed_namespaces: Collection[str],
) -> PausePlan:
    """Pause Trimtab's own namespace. Where that would not stop it, or there is none, pause the other namespaces."""
    if own_namespace is not None and own_namespace not in namespaces:
        raise InvalidInputError(f"--own-namespace {own_namespace} does not exist; omit the flag to have it detected")
    names, note = installations.own_namespaces | ({own_namespace} if own_namespace else set()), ""
    if not names <= namespaces or (installations.has_unknown and own_namespace is None):
        names = namespaces
        note = "Trimtab may be running, and its own namespace is unknown or missing, so every namespace is paused."
    elif not names:
        names = (namespaces & {Settings().namespace}) | set(changed_namespaces)
        note = "No running Trimtab was found. The pause applies if it is started again." if names else ""
    return PausePlan([PauseTarget(Namespace.KIND, name) for name in sorted(names)], note)


async def apply_pause(kube: KubeClient, target: PauseTarget, *, dry_run: bool) -> bool:
    """Annotate `target`, unless `dry_run`. Return false if it is already paused."""
    response = await kube.send_request("GET", target.path)
    if response.ok and is_annotation_enabled(orjson.loads(response.body)["metadata"].get("annotations") or {}, PAUSED):
        return False
    if response.ok and not dry_run:
        response = await kube.send_request(
            "PATCH",
            target.path,
            body={"metadata": {"annotations": {PAUSED: "true"}}},
            content_type="application/merge-patch+json",
            params={"fieldManager": RESTORE_FIELD_MANAGER},
        )
    if not response.ok:
        raise ApiStatusError(f"pause {target}", response)
    return True


def format_resume_command(targets: list[PauseTarget]) -> str:
    """Return the kubectl command that resumes `targets`, which are one workload or any number of namespaces."""
    kind, _, namespace = targets[0]
    namespace_flag = f" -n {namespace}" if namespace else ""
    return f"kubectl annotate {kind.lower()} {' '.join(target.name for target in targets)}{namespace_flag} {PAUSED}-"


async def _find_installations(kube: KubeClient) -> DetectedInstallations:
    """Find Trimtab's namespaces: each contains an evictor Lease, and is excluded by a webhook's namespaceSelector."""
    leases = await _list_items(
        kube, API_RESOURCES[Lease.KIND].build_path(), {"fieldSelector": f"metadata.name={_EVICTOR_LEASE}"}
    )
    configurations = await _list_items(kube, _WEBHOOK_CONFIGURATIONS, {})
    own_namespaces = {lease["metadata"]["namespace"] for lease in leases or ()} - {_FALLBACK_LEASE_NAMESPACE}
    for webhook in (
        webhook for configuration in configurations or () for webhook in configuration.get("webhooks") or ()
    ):
        if webhook["name"] == _POD_WEBHOOK:
            own_namespaces |= _get_own_namespaces(webhook)
    has_fallback_lease = _FALLBACK_LEASE_NAMESPACE not in own_namespaces and any(
        lease["metadata"]["namespace"] == _FALLBACK_LEASE_NAMESPACE and lease.get("spec", {}).get("holderIdentity")
        for lease in leases or ()
    )
    return DetectedInstallations(own_namespaces, has_unknown=leases is None or has_fallback_lease)


def _get_own_namespaces(webhook: dict[str, Any]) -> set[str]:
    """Return the namespaces that the first match expression of `webhook` excludes. Some providers append others."""
    expressions = webhook.get("namespaceSelector", {}).get("matchExpressions") or [{}]
    excluded_namespaces = set(expressions[0].get("values") or ())
    return (excluded_namespaces - {"kube-system"}) or excluded_namespaces


async def _list_items(kube: KubeClient, path: str, params: dict[str, str]) -> list[dict[str, Any]] | None:
    """Return `None` if the user may not list `path`."""
    response = await kube.send_request("GET", path, params=params)
    if response.status == 403:
        return None
    if not response.ok:
        raise ApiStatusError(f"list {path.rpartition('/')[2]}", response)
    return orjson.loads(response.body)["items"] or []
