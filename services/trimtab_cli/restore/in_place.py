"""Resizes pods back to their original sizes, and waits for their kubelets."""

import asyncio
import time
from collections.abc import Sequence

import orjson

from trimtab.api.objects import Pod
from trimtab.api.refusals import RefusalCode
from trimtab.autoscaling.restore import REFUSED_RESIZE_STATES, RESTORE_STEPS, RestoreStep, plan_resize
from trimtab.cluster.pod_resources import get_running_spec, get_spec_sizes
from trimtab.errors import AccessDeniedError, UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.field_managers import RESTORE_FIELD_MANAGER
from trimtab.kube.responses import ApiStatusError
from trimtab_cli.restore.scope import PodWithOriginals
from trimtab_evictor.cluster_client import KubeCluster

_MAX_CONCURRENT_CALLS = 16
_KUBELET_TIMEOUT_S = 30.0
_POLL_INTERVAL_S = 0.5


async def has_resize_subresource(kube: KubeClient) -> bool:
    response = await kube.send_request("GET", "/api/v1")
    if not response.ok:
        raise ApiStatusError("discover the core API", response)
    return any(resource["name"] == "pods/resize" for resource in orjson.loads(response.body)["resources"])


class InPlaceResizer:
    def __init__(self, kube: KubeClient, *, is_supported: bool) -> None:
        self._cluster = KubeCluster(kube, RESTORE_FIELD_MANAGER)
        self._is_supported = is_supported
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._pods: dict[str, Pod] = {}  # by UID, as last read
        self._rejections: dict[str, str] = {}  # by UID
        self._timed_out_uids: set[str] = set()
        self.errors: dict[str, str] = {}  # by UID: the last failure that a retry may fix

    def get_rejection(self, pod: Pod) -> str:
        """Return why the API server does not resize `pod`, or an empty string."""
        return self._rejections.get(pod.uid, "") if self._is_supported else "the cluster has no pods/resize"

    def is_resizable(self, changed_pod: PodWithOriginals) -> bool:
        return not self.get_rejection(changed_pod.pod) and plan_resize(*changed_pod) != changed_pod.pod.spec

    async def resize_pods(self, changed_pods: Sequence[PodWithOriginals]) -> None:
        """Finish each step for all pods before the next, so that the capacity which one frees is available to all."""
        self._pods = {changed_pod.pod.uid: changed_pod.pod for changed_pod in changed_pods}
        for step in RESTORE_STEPS:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for changed_pod in changed_pods:
                        tasks.create_task(self._resize_pod(changed_pod, step))
            except* AccessDeniedError as errors:
                raise errors.exceptions[0] from None

    async def _resize_pod(self, changed_pod: PodWithOriginals, step: RestoreStep) -> None:
        if (pod := self._pods.get(changed_pod.pod.uid)) is None:
            return
        if (spec := plan_resize(pod, changed_pod.originals, [step])) == pod.spec:
            return
        try:
            async with self._semaphore:
                rejection = await self._cluster.resize_pod(pod, get_spec_sizes(spec))
            if rejection is None:
                await self._wait_for_kubelet(changed_pod.pod)
        except UnavailableError as error:
            self.errors[pod.uid] = str(error)
            return
        if rejection is None:
            return
        if rejection.code == "forbidden":
            raise AccessDeniedError(f"cannot resize pod {pod.namespace}/{pod.name}: {rejection.reason}")
        if rejection.code == RefusalCode.RESIZE_REJECTED:
            self._rejections[pod.uid] = f"the API server refused the resize: {rejection.reason}"
        else:
            self.errors[pod.uid] = rejection.reason
            await asyncio.sleep(rejection.retry_after_s)

    async def _wait_for_kubelet(self, old_pod: Pod) -> None:
        """Reread the pod until the kubelet has applied or refused its spec, or `_KUBELET_TIMEOUT_S` has passed."""
        deadline_s = time.monotonic() + _KUBELET_TIMEOUT_S
        while True:
            async with self._semaphore:
                pod = await self._cluster.get_pod(old_pod.namespace, old_pod.name)
            if pod is None or pod.uid != old_pod.uid or not pod.is_active:
                del self._pods[old_pod.uid]
                return
            self._pods[pod.uid] = pod
            is_applied = get_spec_sizes(get_running_spec(pod)) == get_spec_sizes(pod.spec)
            # A condition that `old_pod` already had may be about the earlier resize.
            is_refused = pod.resize_status in REFUSED_RESIZE_STATES and pod.resize_status != old_pod.resize_status
            if is_applied or is_refused or pod.uid in self._timed_out_uids:
                return
            if time.monotonic() > deadline_s:
                self._timed_out_uids.add(pod.uid)
                return
            await asyncio.sleep(_POLL_INTERVAL_S)
