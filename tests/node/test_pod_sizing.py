"""Trimtab sizes real containers. The cases run concurrently, each in its own namespace."""

from fractions import Fraction

import pytest

from tests.harness import objects
from tests.harness.api import get_condition, is_ready
from tests.harness.product import TrimtabInstance
from tests.node.images import JVM_IMAGE
from tests.node.workloads import (
    EXTERNAL_RECOMMENDER,
    VPA,
    build_deployment,
    build_vpa,
    get_container_status,
    get_pod,
    run_in_container,
    set_external_target,
    wait_until,
)
from tests.support.cluster_operations import count_evictions, get_vpa_status, install_crds
from tests.support.kubelet_scenarios import build_allocation_script, build_container, build_page_cache_script
from trimtab.units import parse_quantity

REQUIRED_MEMORY_MIB = 48
KEEP_RATIO = {"controlledValues": "RequestsAndLimits"}


def build_cases():
    """Return each namespace's objects. Trimtab lowers nothing on its first day, so such targets are external."""
    allocation_script, low_limit = build_allocation_script(REQUIRED_MEMORY_MIB), {"memory": "32Mi"}
    jvm_options = [{"name": "JAVA_TOOL_OPTIONS", "value": "-Xmx192m -Xint -XX:+UseSerialGC"}]
    jvm = objects.build_container(cpu="20m", memory="512Mi", limits={"memory": "1Gi"}, image=JVM_IMAGE, env=jvm_options)
    sidecar = build_container(allocation_script, "sidecar", limits=low_limit, restartPolicy="Always")
    guaranteed = {"cpu": "200m", "memory": "32Mi"}
    return {
        "too-low": [
            build_deployment("too-low", build_container(memory="1Mi", limits={"memory": "1Mi"})),
            build_vpa("too-low", "InPlaceOrRecreate", "memory"),
        ],
        # Its test creates the VPA object, once the container is backing off.
        "oom-loop": [build_deployment("oom-loop", build_container(allocation_script, limits=low_limit))],
        "sidecar": [
            build_deployment("sidecar", build_container(), initContainers=[sidecar]),
            build_vpa("sidecar", "InPlaceOrRecreate", "memory"),
        ],
        "throttled": [
            build_deployment("throttled", build_container("while :; do :; done", cpu="40m", limits={"cpu": "50m"})),
            build_vpa("throttled", "InPlaceOrRecreate", "cpu", policy={"maxAllowed": {"cpu": "100m"}}),
        ],
        "page-cache": [
            build_deployment(
                "page-cache", build_container(build_page_cache_script(80), memory="200Mi", limits={"memory": "400Mi"})
            ),
            build_vpa("page-cache", "InPlaceOrRecreate", "memory", policy=KEEP_RATIO, **EXTERNAL_RECOMMENDER),
        ],
        "jvm": [
            build_deployment("jvm", jvm),
            build_vpa("jvm", "Recreate", "memory", policy=KEEP_RATIO, **EXTERNAL_RECOMMENDER),
        ],
        "infeasible": [
            build_deployment("infeasible", build_container(**guaranteed, limits=guaranteed)),
            build_vpa("infeasible", "InPlace", "cpu", **EXTERNAL_RECOMMENDER),
        ],
        "deferred": [
            build_deployment("deferred", build_container()),
            build_vpa("deferred", "InPlaceOrRecreate", "cpu", **EXTERNAL_RECOMMENDER),
        ],
    }


@pytest.fixture(scope="module", autouse=True)
def trimtab(cluster):
    install_crds(cluster)
    cases = build_cases()
    cluster.api.create(*map(objects.build_namespace, cases), *cases.pop("throttled"))
    # The first sample must be at the limit. From a lower one, Trimtab acts only after 10 minutes of throttling.
    wait_for_ready_pod(cluster, "throttled", lambda pod: get_usage(cluster, pod, "cpu") > 0.045)
    with TrimtabInstance(cluster, "--metrics-interval=5s"):
        wait_until(lambda: get_vpa_status(cluster, "throttled").get("recommendation"))
        cluster.api.create(*(item for items in cases.values() for item in items))
        yield


def get_actuated_amount(pod, field, resource, container="app"):
    """Return a request or limit that the kubelet reports as applied, or 0."""
    resources = get_container_status(pod, container).get("resources", {})
    return parse_quantity(resources.get(field, {}).get(resource, "0"))


def wait_for_ready_pod(cluster, namespace, predicate=lambda pod: True):
    def get_matching_pod():
        pod = get_pod(cluster, namespace)
        assert is_ready(pod), pod["status"]
        assert predicate(pod), pod["status"]
        return pod

    return wait_until(get_matching_pod)


def get_usage(cluster, pod, resource, container="app"):
    """Return the latest measured usage of `container`, or 0."""
    items = [item for item in cluster.metrics.list_pod_metrics() if item["metadata"]["name"] == pod["metadata"]["name"]]
    usages = (entry["usage"] for item in items for entry in item["containers"] if entry["name"] == container)
    return parse_quantity(next(usages, {}).get(resource, "0"))


def has_required_memory(cluster, pod, container="app"):
    return get_usage(cluster, pod, "memory", container) >= REQUIRED_MEMORY_MIB << 20


def wait_for_refusal_event(cluster, namespace, text):
    """Wait until Trimtab has reported a pending resize in an Event whose message contains `text`."""
    wait_until(
        lambda: any(
            event["reason"] == "HeldBackResizePending" and text in event["message"]
            for event in cluster.api.list("Event", namespace)
        )
    )


def test_oom_loop_ends_after_at_most_one_eviction(cluster):
    def is_backing_off():
        state = get_container_status(get_pod(cluster, "oom-loop")).get("state", {})
        return state.get("waiting", {}).get("reason") == "CrashLoopBackOff"

    wait_until(is_backing_off)
    cluster.api.create(build_vpa("oom-loop", "InPlaceOrRecreate", "memory"))
    wait_for_ready_pod(cluster, "oom-loop", lambda pod: has_required_memory(cluster, pod))
    # There is none if the resize reaches the kubelet between a restart and the next kill.
    assert count_evictions(cluster, "oom-loop") <= 1


def test_native_sidecar_is_resized_in_place_after_an_oom_kill(cluster):
    pod = wait_for_ready_pod(cluster, "sidecar", lambda pod: has_required_memory(cluster, pod, "sidecar"))
    assert get_container_status(pod, "sidecar")["restartCount"] >= 1
    assert get_container_status(pod)["restartCount"] == 0
    assert count_evictions(cluster, "sidecar") == 0


def test_page_cache_does_not_block_a_lower_request(cluster):
    pod = wait_for_ready_pod(cluster, "page-cache")
    wait_until(lambda: int(run_in_container(cluster, pod, "cat /sys/fs/cgroup/memory.current")) > 80 << 20)
    wait_until(lambda: 0 < get_usage(cluster, pod, "memory") < 24 << 20)
    # In ratio the limit would be 48Mi: above the working set, but below the usage that the kubelet compares it with.
    set_external_target(cluster, "page-cache", memory="24Mi")
    pod = wait_for_ready_pod(
        cluster, "page-cache", lambda pod: get_actuated_amount(pod, "requests", "memory") < 25 << 20
    )
    assert get_actuated_amount(pod, "limits", "memory") == 400 << 20
    assert not get_condition(pod, "PodResizeInProgress")
    assert count_evictions(cluster, "page-cache") == 0


def test_infeasible_resize_reports_the_kubelet_message_and_evicts_if_the_mode_allows(cluster):
    wait_for_ready_pod(cluster, "infeasible")
    set_external_target(cluster, "infeasible", cpu="300m")
    wait_for_refusal_event(cluster, "infeasible", 'CPU Manager policy "static"')
    assert count_evictions(cluster, "infeasible") == 0
    cluster.api.patch(VPA, "web", "infeasible", {"spec": {"updatePolicy": {"updateMode": "InPlaceOrRecreate"}}})
    wait_for_ready_pod(cluster, "infeasible", lambda pod: get_actuated_amount(pod, "requests", "cpu") > 0.29)
    assert count_evictions(cluster, "infeasible") == 1


def test_jvm_can_fill_its_heap_under_the_lowered_limit(cluster):
    wait_for_ready_pod(cluster, "jvm", lambda pod: get_usage(cluster, pod, "memory"))
    # In ratio the limit would be 128Mi, which suffices for the idle JVM but not for its 192Mi heap.
    set_external_target(cluster, "jvm", memory="64Mi")
    pod = wait_for_ready_pod(cluster, "jvm", lambda pod: get_actuated_amount(pod, "requests", "memory") == 64 << 20)
    assert get_actuated_amount(pod, "limits", "memory") == 240 << 20
    run_in_container(cluster, pod, "touch /tmp/fill")
    pod = wait_for_ready_pod(cluster, "jvm", lambda pod: get_usage(cluster, pod, "memory") > 170 << 20)
    run_in_container(cluster, pod, "until [ -e /tmp/filled ]; do sleep 1; done")
    assert get_container_status(get_pod(cluster, "jvm"))["restartCount"] == 0
    assert count_evictions(cluster, "jvm") == 1


def test_limit_too_low_to_start_is_raised(cluster):
    pod = wait_for_ready_pod(cluster, "too-low")
    assert get_actuated_amount(pod, "limits", "memory") > 1 << 20
    assert count_evictions(cluster, "too-low") == 1


def test_throttled_container_gets_a_higher_cpu_limit_in_place(cluster):
    pod = wait_for_ready_pod(cluster, "throttled", lambda pod: get_usage(cluster, pod, "cpu") > 0.055)
    cgroup_lines = run_in_container(cluster, pod, "cd /sys/fs/cgroup; cat cpu.max cpu.stat").splitlines()
    quota_us, period_us = map(int, cgroup_lines[0].split())
    assert Fraction(quota_us, period_us) == get_actuated_amount(pod, "limits", "cpu") > 0.055
    assert int(dict(map(str.split, cgroup_lines[1:]))["nr_throttled"]) > 0
    assert get_container_status(pod)["restartCount"] == 0
    assert count_evictions(cluster, "throttled") == 0


def test_deferred_resize_completes_when_capacity_is_released(cluster):
    """This runs last, because it requests most of the node's 900m of CPU and deletes the other workloads."""
    wait_for_ready_pod(cluster, "deferred")
    set_external_target(cluster, "deferred", cpu="800m")
    wait_for_refusal_event(cluster, "deferred", "Deferred")
    assert get_condition(get_pod(cluster, "deferred"), "PodResizePending")["reason"] == "Deferred"
    for namespace in build_cases().keys() - {"deferred"}:
        cluster.api.delete("Deployment", "web", namespace)
    wait_for_ready_pod(cluster, "deferred", lambda pod: get_actuated_amount(pod, "requests", "cpu") > 0.79)
    assert count_evictions(cluster, "deferred") == 0
