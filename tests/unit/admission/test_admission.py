"""The webhook's responses, and the acknowledgements that it publishes for the evictor."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import orjson
import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.admission_fixture import EVICTION, STEERING_HINT, admit_object, build_raw_pod, send_review
from tests.support.api_builders import ZONE, apply_heartbeats, build_record
from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_container,
    build_container_recommendation,
    parse_resources,
)
from trimtab.api.autoscaling import StartupBoost
from trimtab.api.policy import ResourceQuota
from trimtab.api.records import ContainerResources, Tombstone
from trimtab.errors import InvalidInputError
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab.stream.runner import drain_runners
from trimtab.units import GIB
from trimtab_admission.options import WebhookOptions
from trimtab_admission.service import Admission

PREFERRED_TERMS_KEY = "preferredDuringSchedulingIgnoredDuringExecution"


def build_admission(sizing, *containers, **settings):
    context = ProcessorContext(sizing.view, Settings(**settings), get_time_s=lambda: NOW_S)
    admission = Admission(context, options=WebhookOptions(service="trimtab"))
    admission.on_record(sizing.build_recommendation_record(*containers))
    admission.compute_decisions(NOW_S)
    return admission


@asynccontextmanager
async def serve_admission(sizing, *containers):
    """Yield a serving `Admission` and its published records. A dry run acknowledges actions without a cluster."""
    admission, published_bodies = build_admission(sizing, *containers, dry_run=True), []

    async def publish(record_bodies):
        published_bodies.extend(record_bodies)

    task = asyncio.create_task(admission.serve(publish))
    await asyncio.sleep(0)
    yield admission, published_bodies
    task.cancel()
    await asyncio.wait([task])


def test_pod_is_sized_and_annotated_and_keeps_other_fields():
    admission = build_admission(
        SizingFixture(build_container("100m/128Mi")),
        build_container_recommendation("250m/256Mi"),
        build_container_recommendation("20m/32Mi", "mesh"),
    )
    pod = build_raw_pod(
        limits={"memory": "256Mi", "example.com/gpu": "1"},
        initContainers=[objects.build_container("setup"), objects.build_sidecar("mesh")],
        annotations={"team": "shop"},
    )
    admitted_pod = admit_object(admission, pod)
    assert admitted_pod["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "250m", "memory": "256Mi"},
        "limits": {"memory": "256Mi", "example.com/gpu": "1"},
    }
    assert [container["resources"]["requests"]["cpu"] for container in admitted_pod["spec"]["initContainers"]] == [
        "100m",
        "20m",
    ]
    annotations = admitted_pod["metadata"]["annotations"]
    assert (annotations["team"], annotations["vpaObservedContainers"]) == ("shop", "app, mesh")
    assert annotations["vpaUpdates"] == (
        "Pod resources updated by web: container 0: cpu request, memory request; "
        "container 1: cpu request, memory request"
    )


def test_reinvocation_sizes_injected_sidecar_without_repeating_boost_or_steering():
    sizing = SizingFixture(build_container("100m/128Mi"), startup_boost=StartupBoost(factor=2))
    admission = build_admission(
        sizing, build_container_recommendation("250m/256Mi"), build_container_recommendation("20m/32Mi", "mesh")
    )
    admission.on_record(build_record(replace(EVICTION, steering_hint=STEERING_HINT), NOW_S))
    first_result = admit_object(admission, build_raw_pod())
    assert "patch" not in send_review(admission, first_result)
    first_result["spec"]["containers"].append(objects.build_container("mesh"))
    second_result = admit_object(admission, first_result)
    assert [container["resources"]["requests"]["cpu"] for container in second_result["spec"]["containers"]] == [
        "500m",
        "40m",
    ]
    assert len(second_result["spec"]["affinity"]["nodeAffinity"][PREFERRED_TERMS_KEY]) == 1
    original_resources = orjson.loads(second_result["metadata"]["annotations"]["vpaCpuStartupBoost/app"])
    assert original_resources == {"requests": {"cpu": "100m", "memory": "128Mi"}}


def test_steering_term_is_appended_to_existing_preferences():
    admission = build_admission(SizingFixture(build_container("100m/128Mi"), update_mode="Off"))
    admission.on_record(build_record(replace(EVICTION, steering_hint=STEERING_HINT, phase="done"), NOW_S))
    existing_term = {"weight": 5, "preference": objects.build_zone_selector_term("a")}
    admitted_pod = admit_object(
        admission, build_raw_pod(affinity={"nodeAffinity": {PREFERRED_TERMS_KEY: [existing_term]}, "podAffinity": {}})
    )
    steering_term = {"weight": 100, "preference": objects.build_zone_selector_term("c")}
    assert admitted_pod["spec"]["affinity"] == {
        "nodeAffinity": {PREFERRED_TERMS_KEY: [existing_term, steering_term]},
        "podAffinity": {},
    }
    assert admitted_pod["metadata"]["annotations"] == {"trimtab.io/steered": f"{ZONE}=c"}


@pytest.mark.parametrize(
    "updated_fields",
    [
        {"phase": "placed"},
        {"phase": "abandoned"},
        {"dry_run": True},
        {"steering_hint": replace(STEERING_HINT, expires_s=NOW_S)},
        {"steering_hint": replace(STEERING_HINT, owner_generation=0)},
        {"steering_hint": replace(STEERING_HINT, owner_uid="another")},
    ],
)
def test_steering_stops_on_action_end_expiry_or_owner_change(updated_fields):
    admission = build_admission(SizingFixture(build_container("100m/128Mi"), update_mode="Off"))
    for fields in ({}, updated_fields):
        admission.on_record(build_record(replace(EVICTION, **{"steering_hint": STEERING_HINT, **fields}), NOW_S))
    assert "patch" not in send_review(admission, build_raw_pod())


@pytest.mark.parametrize(("used_gib", "target"), [(3, "100m/2Gi"), (2, "100m/3Gi")], ids=["still charged", "released"])
def test_replacement_is_credited_once_with_evicted_pod_quota(used_gib, target):
    quota = ResourceQuota(name="team", namespace="shop", hard={"memory": 4 * GIB}, used={"memory": used_gib * GIB})
    sizing = SizingFixture(build_container("100m/1Gi"), extra_objects=[quota])
    admission = build_admission(sizing, build_container_recommendation(target))
    admission.on_record(build_record(replace(EVICTION, phase="done"), NOW_S))
    sizing.view.store_object("Pod", "shop", "web-0", None)
    assert (
        admit_object(admission, build_raw_pod(memory="1Gi"))["spec"]["containers"][0]["resources"]["requests"]["memory"]
        == "2Gi"
    )


def test_sizing_requires_initial_sync_but_tolerates_stale_view():
    sizing = SizingFixture(build_container("100m/128Mi"))
    admission = Admission(ProcessorContext(sizing.view, Settings()))
    admission.on_record(sizing.build_recommendation_record(build_container_recommendation("250m/256Mi")))
    assert "patch" not in send_review(admission, build_raw_pod())
    admission.compute_decisions(NOW_S)
    admission.compute_decisions(NOW_S + 3600)
    assert "patch" in send_review(admission, build_raw_pod())


@pytest.mark.parametrize(
    "raw_object",
    [
        None,
        [],
        {"kind": "Pod"},
        {"kind": "Pod", "metadata": 3},
        {"kind": "Widget"},
        build_raw_pod(cpu="lots"),
        build_raw_pod(containers=None),
        build_raw_pod(annotations={"kubernetes.io/config.mirror": "1"}),
    ],
)
def test_malformed_or_unsupported_object_is_allowed_unchanged(raw_object):
    admission = build_admission(
        SizingFixture(build_container("100m/128Mi")), build_container_recommendation("250m/256Mi")
    )
    assert send_review(admission, raw_object) == {"uid": "r-1", "allowed": True}


@pytest.mark.parametrize("body", [b"", b"[]", b"{}", b'{"request": 1}', b"\xff"])
def test_invalid_review_gets_no_response(body):
    assert build_admission(SizingFixture()).review_request(body) is None


def test_vpa_is_defaulted_and_validated():
    admission, vpa_without_policy = build_admission(SizingFixture()), objects.build_vpa()
    del vpa_without_policy["spec"]["updatePolicy"]
    assert admit_object(admission, vpa_without_policy)["spec"]["updatePolicy"] == {"updateMode": "Recreate"}
    assert "Auto is deprecated" in send_review(admission, objects.build_vpa(mode="Auto"))["warnings"][0]
    invalid_vpa = objects.build_vpa(updatePolicy={"minReplicas": 0})
    assert send_review(admission, invalid_vpa)["status"]["message"] == "minReplicas must be at least 1, not 0"
    assert send_review(admission, invalid_vpa, operation="UPDATE", oldObject=invalid_vpa)["allowed"]


async def test_action_is_acknowledged_only_when_sizes_match():
    sizing = SizingFixture(build_container("100m/128Mi"))
    async with serve_admission(sizing, build_container_recommendation("200m/256Mi")) as (admission, _):
        sizes = (ContainerResources("app", parse_resources("250m/256Mi"), parse_resources("-/-")),)
        admission.on_record(build_record(replace(EVICTION, sizes=sizes, steering_hint=STEERING_HINT), NOW_S))
        assert [ack.action_ids for ack in admission.compute_decisions(NOW_S)] == [()]
        admission.on_record(sizing.build_recommendation_record(build_container_recommendation("250m/256Mi")))
        assert [ack.action_ids for ack in admission.compute_decisions(NOW_S + 0.1)] == [("a-1",)]
        assert [ack.action_ids for ack in admission.compute_decisions(NOW_S + 30)] == [()], "the view is stale"


async def test_acks_repeat_while_serving_and_are_deleted_on_shutdown():
    sizing = SizingFixture(build_container("100m/128Mi"))
    assert not build_admission(sizing).compute_decisions(NOW_S)
    async with serve_admission(sizing) as (admission, published_bodies):
        apply_heartbeats(sizing.view, NOW_S)
        assert [len(admission.compute_decisions(NOW_S + offset_s)) for offset_s in range(5)] == [1, 0, 0, 1, 0]
    assert [type(body) for body in published_bodies] == [Tombstone]
    assert not admission.compute_decisions(NOW_S + 9)


async def test_drain_stops_acks_and_waits_for_pending_replacements():
    admission = build_admission(
        SizingFixture(build_container("100m/128Mi")), build_container_recommendation("250m/256Mi")
    )
    admission._unready_reason = None
    completed_eviction = replace(EVICTION, phase="done", steering_hint=STEERING_HINT)
    admission.on_record(build_record(completed_eviction, NOW_S))
    assert admission.compute_decisions(NOW_S)
    runners = [SimpleNamespace(processor=admission, wakeup_event=asyncio.Event())]
    await drain_runners(runners, 0)
    admission.on_record(build_record(replace(EVICTION, id="a-2", pod="web-1", steering_hint=STEERING_HINT), NOW_S))
    assert [type(container) for container in admission.compute_decisions(NOW_S)] == [Tombstone]
    assert admission.get_pending_work() == "the replacement of shop/web-0"
    assert "affinity" in admit_object(admission, build_raw_pod())["spec"]
    admission.on_record(build_record(replace(completed_eviction, replacement="web-9"), NOW_S))
    assert admission.get_pending_work() is None


@pytest.mark.parametrize("url", ["http://localhost:1", "localhost:1", "https://", "https://h:x", "https://h/path"])
def test_malformed_webhook_url_is_rejected(url):
    with pytest.raises(InvalidInputError, match="https://HOST:PORT"):
        WebhookOptions(url=url)
