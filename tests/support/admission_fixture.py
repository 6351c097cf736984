"""Builders and a fixture for tests that send AdmissionReview requests to the admission service."""

from base64 import b64decode

import orjson
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import WEB, ZONE, apply_heartbeats
from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_container,
    build_container_recommendation,
)
from trimtab.api.records import Action, SteeringHint
from trimtab.kube.conversion import convert_dict
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab_admission.service import Admission

STEERING_HINT = SteeringHint("shop-web-1", 1, {ZONE: ("c",)}, NOW_S + 60)
EVICTION = Action("a-1", "prepared", "evict", WEB, "web-0", "shop-web-0", ("resize",), "test")


def build_raw_pod(**options):
    pod = objects.build_pod(None, None, labels={"app": "web"}, **options)
    pod["metadata"]["ownerReferences"] = [
        {"kind": "ReplicaSet", "name": "web-1", "uid": "shop-web-1", "controller": True}
    ]
    return pod


def send_review(admission, raw_object, **request):
    request = {"uid": "r-1", "namespace": "shop", "operation": "CREATE", "object": raw_object, **request}
    response = orjson.loads(admission.review_request(orjson.dumps({"request": request})))["response"]
    assert response["uid"] == "r-1"
    return response


def admit_object(admission, raw_object):
    """Return a copy of `raw_object` with the patch from `admission` applied."""
    response, result = send_review(admission, raw_object), orjson.loads(orjson.dumps(raw_object))
    assert response["allowed"]
    for operation in orjson.loads(b64decode(response["patch"])) if "patch" in response else []:
        *parent_keys, last_key = operation["path"].split("/")[1:]
        parent = result
        for key in parent_keys:
            parent = parent[int(key) if key.isdigit() else key]
        parent[last_key] = operation["value"]
    return result


TEMPLATE_MEMORY = "128Mi"
RECOMMENDED_MEMORY = "2Gi"


class AdmissionFixture:
    """An admission replica with a fake clock and a recommendation of `RECOMMENDED_MEMORY`."""

    def __init__(self, sizing=None):
        self.sizing = sizing or SizingFixture(build_container(f"100m/{TEMPLATE_MEMORY}"))
        self.now_s = NOW_S
        self.admission = Admission(ProcessorContext(self.sizing.view, Settings(), get_time_s=lambda: self.now_s))
        self.admission.on_record(
            self.sizing.build_recommendation_record(build_container_recommendation(f"100m/{RECOMMENDED_MEMORY}"))
        )
        self.sizing.send_recommendation(build_container_recommendation(f"100m/{RECOMMENDED_MEMORY}"))

    def attempt_creation(self, after_s=0, *, has_heartbeat=True):
        self.now_s += after_s
        if has_heartbeat:
            apply_heartbeats(self.sizing.view, self.now_s)
        self.admission.compute_decisions(self.now_s)
        return admit_object(self.admission, build_raw_pod())

    def store_pod(self, raw_pod):
        name = f"web-{self.now_s}"
        pod = replace(convert_dict(raw_pod), name=name, uid=name, namespace="shop", created_s=self.now_s)
        self.admission.on_change(self.sizing.put_object(pod))
        return pod

    def refuse_sized_pod(self):
        self.attempt_creation()
        return self.store_pod(self.attempt_creation(5))


def get_memory_request(raw_pod):
    return raw_pod["spec"]["containers"][0]["resources"]["requests"]["memory"]


def get_annotations(raw_pod):
    return raw_pod["metadata"].get("annotations") or {}
