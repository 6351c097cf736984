"""Invariants over random templates, recommendations, policies, LimitRanges and quotas."""

import random

from tests.support.sizing_fixture import (
    NOW_S,
    SizingFixture,
    build_oom_statuses,
)
from trimtab.api.autoscaling import ContainerRecommendation, ContainerResourcePolicy, StartupBoost
from trimtab.api.objects import Container, Resources
from trimtab.api.policy import LimitRange, LimitRangeItem, ResourceQuota
from trimtab.autoscaling.resize_planner import PlannedResize
from trimtab.cluster.limit_ranges import apply_limit_range_defaults, check_limit_ranges
from trimtab.cluster.pod_resources import get_qos_class
from trimtab.cluster.replacement import build_replacement
from trimtab.units import DAY_S, GIB, MIB

CASE_COUNT = 1500


def build_random_fixture(rng):
    """Return a random fixture and its LimitRanges."""

    def generate_resources(unset_probability=0.0, scale=1.0):
        cpu, memory = (
            None if rng.random() < unset_probability else int(scale * 2 ** rng.uniform(4, 11)) for _ in range(2)
        )
        return Resources(cpu, memory and memory * 3 * MIB)

    def generate_container(name, role):
        requests, ratio = generate_resources(0.15), rng.choice([None, 1, 1, 1.5, 4])
        limits = Resources(
            *(amount and ratio and int(amount * ratio) for amount in (requests.cpu_millicores, requests.memory_bytes))
        )
        return Container(name, requests, limits, role=role, restart_on_resize=rng.choice([(), (), ("memory",)]))

    def generate_limit_range_items():
        ratio = rng.choice([(), (), (("memory", rng.choice([1.1, 1.5, 4])),)])
        return (
            LimitRangeItem(generate_resources(0.6, 0.2), generate_resources(0.6, 2), max_ratio=ratio),
        ) * rng.randint(0, 1)

    def generate_recommendation(name):
        target = generate_resources()
        fields = {"can_scale_down": rng.random() < 0.8, "oom_killed_s": rng.choice([None, NOW_S])}
        return ContainerRecommendation(name, target, target, target, peak_usage=generate_resources(0.5), **fields)

    containers = [
        generate_container(name, role) for name, role in [("mesh", "sidecar"), ("app", "app")][rng.randint(0, 1) :]
    ]
    limit_ranges = [
        LimitRange(
            name="limits",
            namespace="shop",
            container_limits=generate_limit_range_items(),
            pod_limits=generate_limit_range_items(),
        )
    ]
    quota = ResourceQuota(name="team", namespace="shop", hard={"requests.memory": rng.randint(0, 8) * GIB})
    policy_fields = rng.choice(
        [{}, {}, {"preserves_limit_ratio": True}, {"preserves_limit_ratio": True}, {"requests_only": True}]
    )
    policy = ContainerResourcePolicy(
        min_allowed=generate_resources(0.8, 0.1), max_allowed=generate_resources(0.8), **policy_fields
    )
    vpa_fields = {
        "update_mode": rng.choice(["Recreate", "InPlaceOrRecreate"]),
        "startup_boost": rng.choice([None, None, StartupBoost(factor=3)]),
    }
    fixture = SizingFixture(
        *containers,
        extra_objects=limit_ranges + [quota] * (rng.random() < 0.3),
        container_policies=(policy,),
        **vpa_fields,
    )
    return fixture.send_recommendation(
        *(generate_recommendation(container.name) for container in containers)
    ), limit_ranges


def list_limit_pairs(previous_spec, current_spec, resources=("cpu", "memory")):
    containers = zip(previous_spec.containers, current_spec.containers, strict=True)
    return [
        (previous.limits.get_amount(resource) or 0, current.limits.get_amount(resource) or 0)
        for previous, current in containers
        for resource in resources
    ]


def test_admission_preserves_validity_and_is_idempotent():
    rng, changed_count = random.Random(1), 0
    for case_index in range(CASE_COUNT):
        fixture, limit_ranges = build_random_fixture(rng)
        original_pod = build_replacement(fixture.view, fixture.pod)
        if fixture.sizer.check_quota(fixture.pod, original_pod):
            continue
        admitted_pod = fixture.sizer.mutate_pod(original_pod)
        changed_count += admitted_pod.spec != original_pod.spec
        assert fixture.sizer.check_quota(fixture.pod, admitted_pod) is None, case_index
        assert apply_limit_range_defaults(admitted_pod.spec, limit_ranges) == admitted_pod.spec, case_index
        assert fixture.sizer.mutate_pod(admitted_pod) == admitted_pod, case_index
        if get_qos_class(original_pod.spec) == "Guaranteed":
            assert get_qos_class(admitted_pod.spec) == "Guaranteed", case_index
        if not fixture.vpa.container_policies[0].preserves_limit_ratio:
            assert all(
                current >= previous for previous, current in list_limit_pairs(original_pod.spec, admitted_pod.spec)
            ), case_index
        for container in admitted_pod.spec.containers:
            for resource in ("cpu", "memory"):
                assert (container.requests.get_amount(resource) or 0) <= (
                    container.limits.get_amount(resource) or float("inf")
                ), case_index
    assert changed_count > CASE_COUNT / 4


def test_constant_recommendation_converges_with_at_most_one_eviction():
    rng, eviction_count = random.Random(2), 0
    for case_index in range(CASE_COUNT):
        fixture, limit_ranges = build_random_fixture(rng)
        now_s = rng.choice([NOW_S, DAY_S])
        fixture.update_pod(container_statuses=rng.choice([(), build_oom_statuses()]))
        resizes = []
        while isinstance(resize := fixture.evaluate_resize(now_s), PlannedResize):
            previous_spec = fixture.pod.spec
            fixture.apply_resize(resize)
            resizes.append(resize)
            assert len(resizes) <= 3, case_index
            assert not resize.is_in_place or get_qos_class(fixture.pod.spec) == get_qos_class(previous_spec), case_index
            if resize.is_in_place and not resize.restarts_container:
                assert all(
                    current >= previous
                    for previous, current in list_limit_pairs(previous_spec, fixture.pod.spec, ["memory"])
                ), case_index
            assert check_limit_ranges(previous_spec, limit_ranges) or not check_limit_ranges(
                fixture.pod.spec, limit_ranges
            ), case_index
        assert sum(not resize.is_in_place for resize in resizes) <= 1, case_index
        eviction_count += any(not resize.is_in_place for resize in resizes)
    assert eviction_count > CASE_COUNT / 10
