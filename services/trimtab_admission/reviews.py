"""Answers AdmissionReviews from memory."""

from base64 import b64encode

import orjson
import structlog

from trimtab.api.annotations import CANARY, REQUIRED_DOMAINS, SIZE_REFUSED, UNREADABLE
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import Pod
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.required_domains import encode_required_domains
from trimtab.kube.conversion import convert_dict
from trimtab_admission import patches
from trimtab_admission.canary_claims import CanaryClaims
from trimtab_admission.fallback import CreationMonitor
from trimtab_admission.patches import JsonObject
from trimtab_admission.pending_evictions import PendingEvictions

log = structlog.get_logger()

_MIRROR_POD_ANNOTATION = "kubernetes.io/config.mirror"  # The API object of a static pod, which has no effect.


class AdmissionReviewer:
    def __init__(
        self,
        sizer: PodSizer,
        pending_evictions: PendingEvictions,
        creations: CreationMonitor,
        canary_claims: CanaryClaims,
    ) -> None:
        self._canary_claims = canary_claims
        self._sizer, self._pending_evictions, self._creations = sizer, pending_evictions, creations
        # Before its first sync, the view may lack a LimitRange that would refuse a size. Afterwards a stale view
        # is used, since pods would otherwise lose their sizes whenever Kafka is unavailable.
        self.has_synced = False

    def review_request(self, body: bytes, now_s: float) -> bytes | None:
        """Return the encoded response, or `None` if `body` is not an AdmissionReview."""
        try:
            request = orjson.loads(body)["request"]
            response = {"uid": request["uid"], "allowed": True}
        except (ValueError, LookupError, TypeError):
            return None
        try:
            response |= self._build_response(request, now_s)
        except Exception:
            # Fail open: neither a bug nor an unexpected object may prevent its creation.
            log.exception("review failed; admitting the object unchanged")
        return orjson.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    def _build_response(self, request: JsonObject, now_s: float) -> JsonObject:
        raw_object = request.get("object")
        if not isinstance(raw_object, dict) or request.get("subResource"):
            return {}
        metadata = raw_object.get("metadata") or {}
        raw_object = raw_object | {
            "metadata": metadata | {"namespace": request.get("namespace") or metadata.get("namespace")}
        }
        if raw_object.get("kind") == VerticalPodAutoscaler.KIND:
            return _review_vpa(raw_object, request.get("oldObject"))
        if raw_object.get("kind") == Pod.KIND and request.get("operation") == "CREATE" and self.has_synced:
            return _build_patch_response(
                self._build_pod_patch(raw_object, now_s, is_dry_run=bool(request.get("dryRun")))
            )
        return {}

    def _build_pod_patch(self, raw_object: JsonObject, now_s: float, *, is_dry_run: bool) -> list[JsonObject]:
        pod = convert_dict(raw_object)
        if (
            not isinstance(pod, Pod)
            or not pod.spec.containers
            or {UNREADABLE, _MIRROR_POD_ANNOTATION} & pod.annotations.keys()
        ):
            return []
        if not self._sizer.is_admission_enabled(pod):
            return []
        victim = self._pending_evictions.find_victim(pod)
        needs_larger_node = self._pending_evictions.needs_larger_node(pod)
        admitted = self._sizer.mutate_pod(pod, victim, needs_larger_node=needs_larger_node)
        # On a reinvocation, `pod` has the annotation from the call that made its claim.
        needs_claim = CANARY in admitted.annotations and CANARY not in pod.annotations and not is_dry_run
        if needs_claim and not self._canary_claims.try_claim(pod, now_s):
            admitted = self._sizer.mutate_pod(pod, victim, may_be_canary=False, needs_larger_node=needs_larger_node)
        if SIZE_REFUSED in admitted.annotations:
            patch, annotations = [], {SIZE_REFUSED: admitted.annotations[SIZE_REFUSED]}
        else:
            patch, annotations = patches.build_size_patch(raw_object, pod, admitted), {}
        vpa = self._sizer.get_admission_vpa(pod)
        if vpa and not annotations:
            annotations = patches.build_size_annotations(admitted, vpa.name)
        if needs_larger_node:  # The evictor evicts a pod with this annotation if it is still Pending after its surge.
            annotations |= {REQUIRED_DOMAINS: encode_required_domains({})}
        if hint := self._pending_evictions.get_steering_hint(pod, now_s):
            patch += patches.build_steering_patch(raw_object, hint)
            patch += patches.build_score_leveling_patch(raw_object) if hint.levels_spread_score else []
            annotations |= patches.build_steering_annotations(hint)
        patch += patches.build_annotation_patch(raw_object, annotations)
        if patch and not is_dry_run and (fallback := self._creations.record_attempt(admitted, vpa, now_s)):
            return patches.build_annotation_patch(raw_object, fallback.annotations)
        return patch


def _review_vpa(raw_object: JsonObject, old_object: JsonObject | None) -> JsonObject:
    spec = raw_object.get("spec")
    # An object that is already stored keeps its labels and finalizers editable, whatever its spec.
    if not isinstance(spec, dict) or (old_object and old_object.get("spec") == spec):
        return {}
    vpa = convert_dict(raw_object)
    if isinstance(vpa, VerticalPodAutoscaler) and vpa.validation_error:
        return {"allowed": False, "status": {"code": 422, "reason": "Invalid", "message": vpa.validation_error}}
    if not spec.get("updatePolicy"):
        return _build_patch_response([patches.build_add_operation("/spec/updatePolicy", {"updateMode": "Recreate"})])
    if spec["updatePolicy"].get("updateMode") == "Auto":
        return {"warnings": ["updateMode Auto is deprecated and means Recreate; InPlaceOrRecreate disrupts less"]}
    return {}


def _build_patch_response(patch: list[JsonObject]) -> JsonObject:
    return {"patchType": "JSONPatch", "patch": b64encode(orjson.dumps(patch)).decode()} if patch else {}
