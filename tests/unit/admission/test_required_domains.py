"""The required node affinity of a node request."""

import pytest
from msgspec.structs import replace

from tests.harness.objects import build_zone_selector_term
from tests.support.admission_fixture import (
    EVICTION,
    STEERING_HINT,
    AdmissionFixture,
    admit_object,
    build_raw_pod,
    get_annotations,
    get_memory_request,
)
from tests.support.api_builders import build_record
from tests.support.sizing_fixture import build_container_recommendation
from trimtab.kube.conversion import convert_dict

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
REQUEST = replace(EVICTION, phase="released", is_surge=True, steering_hint=replace(STEERING_HINT, is_required=True))
POOL_TERMS = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [name]}]} for name in ("x", "y")]


def start_admission(action):
    fixture = AdmissionFixture()
    fixture.admission.on_record(build_record(action, fixture.now_s))
    fixture.attempt_creation()
    return fixture.admission


@pytest.mark.parametrize("own_terms", [[], POOL_TERMS])
def test_zone_is_required_in_every_term_and_ignored_once_scheduled(own_terms):
    options = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": own_terms}}}} if own_terms else {}
    admission, raw_pod = start_admission(REQUEST), build_raw_pod(**options)
    admitted = admit_object(admission, raw_pod)
    zone_expressions = build_zone_selector_term("c")["matchExpressions"]
    assert admitted["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] == [
        {"matchExpressions": term.get("matchExpressions", []) + zone_expressions} for term in own_terms or [{}]
    ]
    assert admit_object(admission, admitted) == admitted

    own_affinity = convert_dict(raw_pod).spec.required_node_affinity
    assert convert_dict(admitted).spec.required_node_affinity != own_affinity
    admitted["spec"]["nodeName"] = "c1"
    assert convert_dict(admitted).spec.required_node_affinity == own_affinity


def test_no_second_pod_gets_required_zone():
    admission = start_admission(replace(REQUEST, replacement="web-1"))
    assert "affinity" not in admit_object(admission, build_raw_pod())["spec"]


@pytest.mark.parametrize(("replacement", "is_capped"), [("", False), ("web-1", True)])
def test_only_first_pod_of_request_for_larger_node_exceeds_every_node(replacement, is_capped):
    fixture = AdmissionFixture()
    fixture.admission.on_record(
        fixture.sizing.build_recommendation_record(build_container_recommendation("100m/900Gi"))
    )
    action = replace(REQUEST, steering_hint=None, needs_larger_node=True, replacement=replacement)
    fixture.admission.on_record(build_record(action, fixture.now_s))
    admitted = fixture.attempt_creation()
    assert (get_memory_request(admitted) != "900Gi") == is_capped
    assert get_annotations(admitted).get("trimtab.io/required-domains") == (None if is_capped else "{}")
