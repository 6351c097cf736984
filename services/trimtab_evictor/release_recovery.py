"""The API calls that end a release which no open action will finish. The evictor and `trimtab restore` share them."""

from collections.abc import Callable

from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.release import ReleaseRecovery, build_owner_patch, build_surplus_patch, build_undo_patch
from trimtab_evictor.cluster_client import ClusterClient

DENIAL_CODES = (RefusalCode.FORBIDDEN, RefusalCode.REJECTED)  # A retry would be refused too.


async def apply_release_recovery(
    cluster: ClusterClient, pod: Pod, recovery: ReleaseRecovery, precondition: Callable[[], bool]
) -> Refusal | None:
    """Perform the `undo` or `evict` step of `recovery` on the released `pod`, or return why that was refused."""
    if recovery.step == "undo":
        if surplus_pod := recovery.surplus_pod:
            refusal = await cluster.patch_pod(surplus_pod, build_surplus_patch(surplus_pod), precondition)
            # Without the deletion cost, the ReplicaSet may delete `pod` and keep a replacement that is not available.
            if refusal and refusal.code not in (*DENIAL_CODES, RefusalCode.POD_CHANGED):
                return refusal
        return await cluster.patch_pod(pod, build_undo_patch(pod), precondition)
    refusal = await cluster.evict_released_pod(pod, None, precondition)
    # A PDB that outlives its Deployment never allows the eviction of the last pod.
    if refusal and refusal.code in (RefusalCode.PDB, RefusalCode.PDB_OVERLAP) and recovery.is_deployment_deleted:
        return await cluster.patch_pod(pod, build_owner_patch(pod), precondition) and refusal
    return refusal
