"""The evictor's calls to the cluster, and the refusals that their responses map to."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import orjson

from trimtab.api.annotations import DELETION_COST, MANAGED_DELETION_COST
from trimtab.api.objects import Pod
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import Action, ActionVerb, ContainerResources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.in_place import build_resize_patch
from trimtab.cluster.release import build_release_patch
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.background_evictions import EVICTION_STARTED_MESSAGE
from trimtab.kube.conversion import convert_dict, convert_object
from trimtab.kube.conversion.common import RawObject, decode_json_as
from trimtab.kube.field_managers import EVICTOR_FIELD_MANAGER, RESTORE_FIELD_MANAGER, get_restore_time_s
from trimtab.kube.kinds import API_RESOURCES
from trimtab.kube.responses import ApiResponse, ApiStatusError, RequestAbortedError

if TYPE_CHECKING:
    from trimtab.kube.client import KubeClient

_POD_RESOURCE = API_RESOURCES["Pod"]
# Together with `precondition`, this fences an evictor whose process is suspended during a call.
_SERVER_TIMEOUT = "10s"
_MAX_PAUSE_LAG_S = 60.0  # A hung watch is detected within 35 s, and the view counts as fresh for 15 s more.
_STRATEGIC_MERGE_PATCH = "application/strategic-merge-patch+json"
# The API server's admission plugins deny a request with these while their caches or a quota's status are incomplete.
_TRANSIENT_ADMISSION_MESSAGES = ("not yet ready to handle request", "status unknown for quota")
# By verb: the HTTP method, the subresource and the content type.
_ENDPOINTS = {
    "evict": ("POST", "/eviction", "application/json"),
    "resize": ("PATCH", "/resize", _STRATEGIC_MERGE_PATCH),
    "annotate": ("PATCH", "", _STRATEGIC_MERGE_PATCH),
}


TOO_SLOW_REFUSAL = Refusal(RefusalCode.TOO_SLOW, "the checks had expired before the API call could be sent")
_RECENTLY_RESTORED_REFUSAL = Refusal(
    RefusalCode.PAUSED, "`trimtab restore` resized the pod less than a minute ago", retry_after_s=10.0
)


class ClusterClient(Protocol):
    """Every call raises `UnavailableError` if its result is unknown."""

    is_recorded: bool  # The cluster is a recording, on which calls have no effect.

    async def get_pod(self, namespace: str, name: str) -> Pod | None: ...

    async def list_pdbs(self, namespace: str) -> list[PodDisruptionBudget]: ...

    async def execute_action(
        self, action: Action, pod: Pod, grace_period_s: int | None, precondition: Callable[[], bool]
    ) -> Refusal | None:
        """Apply `action` to `pod`, or return why the call was refused. For a surge, this releases `pod`.

        The call takes effect within 10 s of a time at which `precondition` returned true, or never.
        """

    async def patch_pod(self, pod: Pod, patch: dict[str, Any], precondition: Callable[[], bool]) -> Refusal | None: ...

    async def evict_released_pod(
        self, pod: Pod, grace_period_s: int | None, precondition: Callable[[], bool], *, is_fenced_by_pdb: bool = False
    ) -> Refusal | None:
        """Evict `pod` only if it is still released, which a resourceVersion precondition enforces for a late call.

        Pass `is_fenced_by_pdb` if the PDB of `pod` allows exactly one disruption, and so would refuse the call after a
        rollback. The call then has no resourceVersion precondition: the API server checks that only after it has used
        the PDB's allowance, so a conflict with any writer of the pod's status would block a retry for two minutes.
        Nor has the one retry after such a conflict, so that frequent status writes cannot block the eviction.
        """


class KubeCluster:
    """The `ClusterClient` of a live API server."""

    is_recorded = False

    def __init__(self, kube: "KubeClient", field_manager: str = EVICTOR_FIELD_MANAGER) -> None:
        self._kube, self._field_manager = kube, field_manager
        self._restore_times_s: dict[str, float] = {}  # By pod UID: when `trimtab restore` resized it.

    async def get_pod(self, namespace: str, name: str) -> Pod | None:
        if (body := await self._read_pod(namespace, name)) is None:
            return None
        pod = convert_object("Pod", body)
        if self._field_manager != RESTORE_FIELD_MANAGER:
            self._record_restore(pod.uid, get_restore_time_s(decode_json_as(body, RawObject).metadata))
        return pod if isinstance(pod, Pod) else None

    async def list_pdbs(self, namespace: str) -> list[PodDisruptionBudget]:
        response = await self._kube.send_request("GET", API_RESOURCES[PodDisruptionBudget.KIND].build_path(namespace))
        if not response.ok:
            raise ApiStatusError("list poddisruptionbudgets", response)
        budgets = (
            convert_dict({**raw_budget, "kind": PodDisruptionBudget.KIND})
            for raw_budget in orjson.loads(response.body)["items"]
        )
        return [budget for budget in budgets if isinstance(budget, PodDisruptionBudget)]

    async def execute_action(
        self, action: Action, pod: Pod, grace_period_s: int | None, precondition: Callable[[], bool]
    ) -> Refusal | None:
        """Send the UID of `pod` with each call, since a StatefulSet reuses the pod's name for its replacement."""
        if pod.uid in self._restore_times_s:
            return _RECENTLY_RESTORED_REFUSAL
        if action.verb == "resize":
            return await self.resize_pod(pod, action.sizes, precondition)
        if action.is_surge:
            return await self.patch_pod(pod, build_release_patch(pod, action.newest_pod_created_s), precondition)
        if action.verb == "annotate":
            return await self._send_write_request(
                "annotate", pod, _build_deletion_cost_patch(pod, action), precondition
            )
        refusal = await self._send_write_request("evict", pod, _build_eviction(pod, grace_period_s), precondition)
        has_started = refusal and refusal.code is RefusalCode.THROTTLED and EVICTION_STARTED_MESSAGE in refusal.reason
        return None if has_started and action.is_background else refusal

    async def patch_pod(self, pod: Pod, patch: dict[str, Any], precondition: Callable[[], bool]) -> Refusal | None:
        return await self._send_write_request("annotate", pod, patch, precondition)

    async def evict_released_pod(
        self, pod: Pod, grace_period_s: int | None, precondition: Callable[[], bool], *, is_fenced_by_pdb: bool = False
    ) -> Refusal | None:
        eviction = _build_eviction(pod, grace_period_s)
        if (version := await self._read_released_pod_version(pod)) and not is_fenced_by_pdb:
            versioned_eviction = _build_eviction(pod, grace_period_s, resourceVersion=version)
            refusal = await self._send_write_request("evict", pod, versioned_eviction, precondition)
            if refusal is None or refusal.code is not RefusalCode.POD_CHANGED:
                return refusal
            version = await self._read_released_pod_version(pod)
        if version is None:
            return Refusal(RefusalCode.POD_CHANGED, "the pod is no longer released")
        return await self._send_write_request("evict", pod, eviction, precondition)

    async def resize_pod(
        self, pod: Pod, sizes: tuple[ContainerResources, ...], precondition: Callable[[], bool] | None = None
    ) -> Refusal | None:
        return await self._send_write_request("resize", pod, build_resize_patch(pod, sizes), precondition)

    async def _read_released_pod_version(self, pod: Pod) -> str | None:
        """Return the resourceVersion of `pod`, or `None` if it is no longer released."""
        body = await self._read_pod(pod.namespace, pod.name)
        if body is None or not isinstance(live_pod := convert_object("Pod", body), Pod) or not live_pod.is_released:
            return None
        return str(orjson.loads(body)["metadata"]["resourceVersion"])

    async def _read_pod(self, namespace: str, name: str) -> bytes | None:
        response = await self._kube.send_request("GET", _POD_RESOURCE.build_path(namespace, name))
        if response.status == 404:
            return None
        if not response.ok:
            raise ApiStatusError("get pods", response)
        return response.body

    async def _send_write_request(
        self, verb: ActionVerb, pod: Pod, body: dict[str, Any], precondition: Callable[[], bool] | None
    ) -> Refusal | None:
        method, subresource, content_type = _ENDPOINTS[verb]
        try:
            response = await self._kube.send_request(
                method,
                _POD_RESOURCE.build_path(pod.namespace, pod.name) + subresource,
                body=body,
                content_type=content_type,
                params={"timeout": _SERVER_TIMEOUT, "fieldManager": self._field_manager},
                precondition=precondition,
            )
        except RequestAbortedError:
            return TOO_SLOW_REFUSAL
        return None if response.ok else _convert_error_response(verb, pod.name, response)

    def _record_restore(self, pod_uid: str, restore_time_s: float | None) -> None:
        """Block actions on `pod_uid` for `_MAX_PAUSE_LAG_S` after `restore_time_s`.

        Each kind has its own watch, so the view can show a restored pod before the pause that preceded the restore.
        """
        if restore_time_s is not None:
            self._restore_times_s[pod_uid] = restore_time_s
        oldest_s = time.time() - _MAX_PAUSE_LAG_S
        self._restore_times_s = {uid: time_s for uid, time_s in self._restore_times_s.items() if time_s > oldest_s}


def _build_eviction(pod: Pod, grace_period_s: int | None, **preconditions: str) -> dict[str, Any]:
    return {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid, **preconditions}, "gracePeriodSeconds": grace_period_s},
    }


def _build_deletion_cost_patch(pod: Pod, action: Action) -> dict[str, Any]:
    cost = str(action.deletion_cost)
    return {"metadata": {"uid": pod.uid, "annotations": {DELETION_COST: cost, MANAGED_DELETION_COST: cost}}}


def _convert_error_response(verb: ActionVerb, pod_name: str, response: ApiResponse) -> Refusal:
    status, message = response.status, response.message
    if status == 429:
        code = RefusalCode.PDB if b"DisruptionBudget" in response.body else RefusalCode.THROTTLED
        return Refusal(code, message, retry_after_s=response.retry_after_s or 0.0)
    if status == 500 and "more than one PodDisruptionBudget" in message:
        return Refusal(RefusalCode.PDB_OVERLAP, message, retry_after_s=600.0)
    if status >= 500:
        raise ApiStatusError(f"{verb} pod {pod_name}", response)
    # A missing RBAC permission must not map to RESIZE_REJECTED, which makes a resize fall back to an eviction.
    if status == 401 or (status == 403 and "cannot " in message and " resource " in message):
        return Refusal(RefusalCode.FORBIDDEN, message, retry_after_s=60.0)
    if status == 403 and any(fragment in message for fragment in _TRANSIENT_ADMISSION_MESSAGES):
        return Refusal(RefusalCode.API_UNAVAILABLE, message, retry_after_s=5.0)
    # A server with no `pods/resize` responds with 404 without naming the pod.
    if status == 409 or (status == 404 and pod_name in message) or "metadata.uid" in message:
        return Refusal(RefusalCode.POD_CHANGED, message)
    return Refusal(RefusalCode.RESIZE_REJECTED if verb == "resize" else RefusalCode.REJECTED, message)


class RecordedCluster:
    """Reads from the view and changes nothing. Only the recording's later records can show a call's effect."""

    is_recorded = True

    def __init__(self, view: ClusterView) -> None:
        self._view = view

    async def get_pod(self, namespace: str, name: str) -> Pod | None:
        return self._view.get_namespace(namespace).pods.get(name)

    async def list_pdbs(self, namespace: str) -> list[PodDisruptionBudget]:
        return list(self._view.get_namespace(namespace).get_objects(PodDisruptionBudget).values())

    async def execute_action(
        self, action: Action, pod: Pod, grace_period_s: int | None, precondition: Callable[[], bool]
    ) -> Refusal | None:
        return None

    async def patch_pod(self, pod: Pod, patch: dict[str, Any], precondition: Callable[[], bool]) -> Refusal | None:
        return None

    async def evict_released_pod(
        self, pod: Pod, grace_period_s: int | None, precondition: Callable[[], bool], *, is_fenced_by_pdb: bool = False
    ) -> Refusal | None:
        return None
