"""Ends the surges in progress, from each released pod's own annotation. No other state is needed."""

import asyncio
import time
from collections.abc import Callable

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.release import ReleaseRecovery, decode_release_marker, plan_release_recovery
from trimtab.cluster.view import ClusterView
from trimtab.errors import UnavailableError
from trimtab.kube.client import KubeClient
from trimtab.kube.field_managers import RESTORE_FIELD_MANAGER
from trimtab.kube.kinds import API_RESOURCES
from trimtab.kube.listing import list_objects
from trimtab.kube.sources import ResourceSource
from trimtab_cli.restore.report import PodOutcome, RestoreStatus
from trimtab_cli.restore.scope import RestoreScope
from trimtab_evictor.cluster_client import KubeCluster
from trimtab_evictor.release_recovery import DENIAL_CODES, apply_release_recovery

MAX_WAIT_S = 120.0  # For a PDB, or for a rollout that has deleted the pod's ReplicaSet.
_RETRY_INTERVAL_S = 1.0
_POD_RESOURCE = API_RESOURCES[Pod.KIND]
_UNHASHED_POD_RESOURCE = _POD_RESOURCE._replace(label_selector="!pod-template-hash")
_DRY_RUN_STATUSES = {"undo": RestoreStatus.WOULD_ROLL_BACK, "evict": RestoreStatus.WOULD_FINISH}


async def end_surges(
    kube: KubeClient, scope: RestoreScope, timeout_s: float, on_progress: Callable[[str], None], *, dry_run: bool
) -> list[PodOutcome]:
    """Roll back or finish each surge in `scope`. Return once a list finds no released pod, or after `timeout_s`."""
    cluster, deadline_s = KubeCluster(kube, RESTORE_FIELD_MANAGER), time.monotonic() + timeout_s
    outcomes: dict[str, PodOutcome] = {}  # by pod UID
    while True:
        namespaces = {pod.namespace for pod in await _list_released_pods(kube, scope)}
        pass_outcomes: dict[str, PodOutcome] = {}
        for namespace in sorted(namespaces):
            pass_outcomes |= await _end_namespace_surges(kube, cluster, scope, namespace, dry_run=dry_run)
        if not outcomes and pass_outcomes and not dry_run:
            on_progress(f"Ending {len(pass_outcomes)} surge(s).")
        # A pod that was blocked and is no longer released has been handled by someone else.
        outcomes = {uid: outcome for uid, outcome in outcomes.items() if outcome.status.is_complete} | pass_outcomes
        has_only_failures = all(outcome.status is RestoreStatus.FAILED for outcome in pass_outcomes.values())
        if dry_run or has_only_failures or time.monotonic() >= deadline_s:
            return list(outcomes.values())
        await asyncio.sleep(_RETRY_INTERVAL_S)


async def _list_released_pods(kube: KubeClient, scope: RestoreScope) -> list[Pod]:
    pods = await list_objects(kube, ResourceSource(_UNHASHED_POD_RESOURCE), scope.namespace)
    return [pod for pod in pods if isinstance(pod, Pod) and _is_released_in_scope(pod, scope)]


def _is_released_in_scope(pod: Pod, scope: RestoreScope) -> bool:
    if pod.terminating or (marker := decode_release_marker(pod)) is None:
        return False
    return scope.workload in (None, (pod.namespace, "Deployment", marker.deployment_name))


async def _end_namespace_surges(
    kube: KubeClient, cluster: KubeCluster, scope: RestoreScope, namespace: str, *, dry_run: bool
) -> dict[str, PodOutcome]:
    # Pods are listed first, so an owner that a later list lacks has been deleted.
    sources = [ResourceSource(API_RESOURCES[kind]) for kind in ("Pod", "ReplicaSet", "Deployment")]
    view = ClusterView.from_objects(
        [item for source in sources for item in await list_objects(kube, source, namespace)]
    )
    outcomes, changed_owners = {}, set()
    for pod in [pod for pod in view.released_pods.values() if _is_released_in_scope(pod, scope)]:
        recovery = plan_release_recovery(view, pod)
        if dry_run or recovery.step == "wait":
            status, detail = _DRY_RUN_STATUSES.get(recovery.step, RestoreStatus.BLOCKED), recovery.reason
        elif pod.owner in changed_owners:  # Its surplus pod is known only after the ReplicaSet has reacted.
            status, detail = RestoreStatus.BLOCKED, "another surge of its ReplicaSet was ended first"
        else:
            status, detail = await _apply_recovery(cluster, pod, recovery)
            if status is RestoreStatus.ROLLED_BACK:
                changed_owners.add(pod.owner)
        outcomes[pod.uid] = PodOutcome(pod.namespace, pod.name, status, detail)
    return outcomes


async def _apply_recovery(cluster: KubeCluster, pod: Pod, recovery: ReleaseRecovery) -> tuple[RestoreStatus, str]:
    try:
        refusal = await apply_release_recovery(cluster, pod, recovery, _is_always_due)
    except UnavailableError as error:
        refusal = Refusal(RefusalCode.API_UNAVAILABLE, str(error))
    if refusal is None:
        return RestoreStatus.FINISHED if recovery.step == "evict" else RestoreStatus.ROLLED_BACK, recovery.reason
    is_permanent = refusal.code in (*DENIAL_CODES, RefusalCode.PDB_OVERLAP)
    return RestoreStatus.FAILED if is_permanent else RestoreStatus.BLOCKED, f"{refusal.code}: {refusal.reason}"


def _is_always_due() -> bool:
    """The precondition of each call. This command holds no Lease that could expire."""
    return True
