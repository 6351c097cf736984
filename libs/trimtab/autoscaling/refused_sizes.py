"""The annotation by which admission records that a pod with the recommended size could not be created.

It is stored on the pods that got their template's size instead, so every service sees it, also after a restart.
"""

import msgspec

from trimtab.api.annotations import MAX_ALLOWED, ORIGINAL_SIZES, SIZE_REFUSED
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import FrozenStruct, Pod, WorkloadId
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.units import DAY_S

RETRY_AFTER_S = float(DAY_S)


class RefusedSize(FrozenStruct, frozen=True):
    vpa_uid: str = msgspec.field(name="autoscaler_uid")
    vpa_generation: int = msgspec.field(name="autoscaler_generation")
    refused_s: float
    size_description: str = msgspec.field(name="size")  # For the refusal reason.
    message: str = ""  # The controller's FailedCreate message, if any.
    raised_memory: bool = False  # Memory rose and CPU did not, so a cap on memory is the cause.

    def matches_vpa(self, vpa: VerticalPodAutoscaler) -> bool:
        return (self.vpa_uid, self.vpa_generation) == (vpa.uid, vpa.generation)

    def encode_annotation(self) -> dict[str, str]:
        return {SIZE_REFUSED: msgspec.json.encode(self).decode()}

    def build_refusal(self) -> Refusal:
        cause = self.message or "see its controller's FailedCreate Events"
        reason = (
            f"a pod with the recommended size ({self.size_description}) could not be created, "
            "so pods keep the template's size"
        )
        remedy = f"To try again, change the VPA object, for example its maxAllowed, or under the label {MAX_ALLOWED}"
        return Refusal(RefusalCode.SIZE_REFUSED, f"{reason}: {cause}. {remedy}")


_DECODER = msgspec.json.Decoder(RefusedSize)


def decode_refused_size(annotation: str) -> RefusedSize | None:
    try:
        return _DECODER.decode(annotation)
    except msgspec.DecodeError:
        return None


def get_creation_key(namespace: NamespaceView, pod: Pod) -> WorkloadId:
    """Return the workload of `pod`. Pods without an owner have unique or generated names, so they share one key."""
    workload = namespace.get_admitted_workload_id(pod)
    return workload if pod.owner else workload._replace(name="")


def find_latest_annotation(namespace: NamespaceView, key: WorkloadId, stored_annotation: str) -> str:
    """Return the latest of `stored_annotation` and those of the pods under `key`, or "" if a retry has succeeded."""
    pods = (pod for pod in namespace.size_refused_pods.values() if get_creation_key(namespace, pod) == key)
    annotations = {stored_annotation, *(pod.annotations[SIZE_REFUSED] for pod in pods)}
    timed_annotations = (
        (refused_size.refused_s, annotation)
        for annotation in annotations
        if (refused_size := decode_refused_size(annotation))
    )
    refused_s, latest_annotation = max(timed_annotations, default=(0.0, ""))
    if latest_annotation and any(
        _is_sized(pod) and pod.created_s > refused_s for pod in namespace.list_workload_pods(key)
    ):
        return ""
    return latest_annotation


def find_refused_size(namespace: NamespaceView, key: WorkloadId, stored_annotation: str) -> RefusedSize | None:
    """Decode the result of `find_latest_annotation`."""
    return decode_refused_size(find_latest_annotation(namespace, key, stored_annotation))


def _is_sized(pod: Pod) -> bool:
    return ORIGINAL_SIZES in pod.annotations and SIZE_REFUSED not in pod.annotations
