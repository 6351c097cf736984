"""The detection of OOM kills, and the conversion of pod metrics into usage batches."""

import json
from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from tests.harness import objects
from tests.support.api_builders import WEB, build_deployment, build_pod_spec, build_replica
from trimtab.api.objects import Container, ContainerStatus, Owner
from trimtab.cluster.view import ClusterView
from trimtab.errors import UnavailableError
from trimtab.kube.conversion import convert_dict
from trimtab.units import MIB
from trimtab_watcher.oom_kill_detector import OomKillDetector
from trimtab_watcher.usage_poller import MAX_BATCH_SAMPLES, SampleBatcher, compute_poll_interval_s, iter_item_pages

RUNNING, BACKING_OFF = {"running": {}}, {"waiting": {"reason": "CrashLoopBackOff"}}


def format_timestamp(time_s):
    return datetime.fromtimestamp(time_s, UTC).isoformat()


def build_terminated_state(time_s, reason="OOMKilled"):
    return {"terminated": {"reason": reason, "finishedAt": format_timestamp(time_s)}}


@pytest.mark.parametrize(
    ("states", "expected_kill_times_s"),
    [
        (
            [
                (RUNNING, {}),
                (RUNNING, build_terminated_state(10)),
                (RUNNING, build_terminated_state(10)),
                (RUNNING, build_terminated_state(20)),
            ],
            [10, 20],
        ),
        (
            [
                (RUNNING, {}),
                (build_terminated_state(10), {}),
                (BACKING_OFF, build_terminated_state(10)),
                (build_terminated_state(20), build_terminated_state(10)),
            ],
            [10, 20],
        ),
        (
            [
                (BACKING_OFF, build_terminated_state(10)),
                (build_terminated_state(20, "Error"), build_terminated_state(10)),
                (RUNNING, build_terminated_state(20, "Error")),
            ],
            [10],
        ),
    ],
)
def test_oom_kill_is_reported_once_across_container_states(states, expected_kill_times_s):
    detector, previous_pod, kills = OomKillDetector(), None, []
    for state, last_state in states:
        status = {"containerStatuses": [{"name": "app", "state": state, "lastState": last_state}]}
        pod = convert_dict(objects.build_pod("a") | {"status": status})
        kills += detector.detect_kills(pod, previous_pod, ClusterView())
        previous_pod = pod
    assert [kill.killed_s for kill in kills] == expected_kill_times_s


def test_oom_kill_has_request_from_before_resize():
    *owners, previous_pod = build_deployment("a1")
    resized_pod = replace(
        previous_pod,
        spec=build_pod_spec(memory_bytes=512 * MIB),
        container_statuses=(ContainerStatus("app", oom_killed_s=5.0),),
    )
    assert [
        kill.request_bytes
        for kill in OomKillDetector().detect_kills(resized_pod, previous_pod, ClusterView.from_objects(owners))
    ] == [128 * MIB]


def test_oom_kill_is_deferred_while_owner_is_missing():
    *owners, pod = build_deployment("a1")
    detector, pod = OomKillDetector(), replace(pod, container_statuses=(ContainerStatus("app", oom_killed_s=5.0),))
    assert detector.detect_kills(pod, None, ClusterView()) == detector.pop_deferred_kills(ClusterView()) == []
    assert [kill.workload for kill in detector.pop_deferred_kills(ClusterView.from_objects(owners))] == [WEB]


def build_metrics_item(pod, time_s, container="app", cpu="250000000n"):
    containers = [{"name": container, "usage": {"cpu": cpu, "memory": "1Ki"}}]
    item = {
        "metadata": {"name": pod, "namespace": "shop"},
        "timestamp": format_timestamp(time_s),
        "containers": containers,
    }
    return msgspec.Raw(json.dumps(item))


def run_poll(batcher, cluster_objects, *metrics_items, now_s=2000.0):
    batches = list(batcher.iter_batches(metrics_items, ClusterView.from_objects(cluster_objects), now_s))
    batcher.commit_poll()
    return [entry for batch in batches for entry in zip(batch.workloads, batch.pods, batch.times_s, strict=True)]


def test_unchanged_sample_is_not_republished():
    batcher, deployment_objects = SampleBatcher(), build_deployment("a1 a2")
    assert (
        len(run_poll(batcher, deployment_objects, build_metrics_item("web-0", 1000), build_metrics_item("web-1", 1000)))
        == 2
    )
    assert run_poll(
        batcher, deployment_objects, build_metrics_item("web-0", 1000), build_metrics_item("web-1", 1015)
    ) == [("Deployment/web", "web-1", 1015)]


def test_sample_of_earlier_pod_with_same_name_is_dropped():
    batcher = SampleBatcher()
    run_poll(
        batcher, [build_replica("db-0", "a1", owner=Owner("StatefulSet", "db", "1"))], build_metrics_item("db-0", 985)
    )
    recreated_pods = [build_replica("db-0", "a1", owner=None, created_s=1010.0)]
    assert run_poll(batcher, recreated_pods, build_metrics_item("db-0", 1000)) == []
    assert run_poll(batcher, recreated_pods, build_metrics_item("db-0", 1015)) == [("Pod/db-0", "db-0", 1015)]


def test_new_pod_has_no_samples_while_job_is_missing():
    pod = build_replica("run", "a1", owner=Owner("Job", "nightly-29", "1"), created_s=1990.0)
    assert run_poll(SampleBatcher(), [pod], build_metrics_item("run", 1999)) == []


def test_invalid_samples_do_not_affect_valid_ones():
    template = build_pod_spec(containers=(Container("setup", role="init"), Container("app")))
    invalid_items = [
        build_metrics_item("web-0", 1000, cpu="lots"),
        build_metrics_item("web-1", 1000, cpu="-1"),
        build_metrics_item("web-2", 1000, "setup"),
    ]
    invalid_items += [
        build_metrics_item("web-3", 1000, "debugger"),
        build_metrics_item("unknown", 1000),
        msgspec.Raw("null"),
    ]
    deployment_objects = build_deployment("a1 a1 a1 a1 a1", template=template)
    assert run_poll(SampleBatcher(), deployment_objects, *invalid_items, build_metrics_item("web-4", 1000)) == [
        ("Deployment/web", "web-4", 1000)
    ]


def test_large_namespace_is_split_into_bounded_batches():
    view = ClusterView.from_objects(build_deployment("a1 " * 2000))
    items = [build_metrics_item(f"web-{index}", 1000) for index in range(2000)]
    assert [len(batch.pods) for batch in SampleBatcher().iter_batches(items, view, 0)] == [
        MAX_BATCH_SAMPLES,
        2000 - MAX_BATCH_SAMPLES,
    ]


def test_poll_interval_grows_with_pod_count():
    assert [compute_poll_interval_s(pod_count) for pod_count in (10, 3000, 6000, 150_000)] == [15, 15, 30, 60]


async def read_pages(text, chunk_bytes=7):
    async def iter_chunks():
        for start in range(0, len(text), chunk_bytes):
            yield text[start : start + chunk_bytes].encode()

    return [[json.loads(bytes(item)) for item in page] async for page in iter_item_pages(iter_chunks(), page_bytes=300)]


METRICS_ITEMS = [
    {"metadata": {"name": f"web-{index}", "labels": {"separator": '},{"metadata":'}}, "window": "15s"}
    for index in range(40)
]
COMPACT_METRICS_LIST = json.dumps(
    {"kind": "PodMetricsList", "metadata": {}, "items": METRICS_ITEMS}, separators=(",", ":")
)


@pytest.mark.parametrize("chunk_bytes", [1, 7, 100, 450])
async def test_long_metrics_list_is_paged_without_loss(chunk_bytes):
    pages = await read_pages(COMPACT_METRICS_LIST, chunk_bytes)
    assert [item for page in pages for item in page] == METRICS_ITEMS
    assert max(map(len, pages)) < 10


async def test_indented_metrics_list_is_read_as_one_page():
    assert await read_pages(json.dumps({"items": METRICS_ITEMS}, indent=2)) == [METRICS_ITEMS]


async def test_truncated_metrics_list_raises_error():
    with pytest.raises(UnavailableError, match="response is not a list"):
        await read_pages(COMPACT_METRICS_LIST[:-20])
