"""DaemonSets per node type, and groups of Jobs."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.api_builders import build_node, build_pod_spec, build_replica
from tests.support.labelled_cluster import LabelledCluster, build_labelled_namespace, get_cpu_request
from tests.support.recommender_fixture import build_vpa
from trimtab.api.annotations import CANARY
from trimtab.api.labels import INSTANCE_TYPE_LABEL, UPDATE_MODE_LABEL
from trimtab.api.objects import Owner, Workload, WorkloadId
from trimtab.cluster.sizing_groups import get_daemon_node_type
from trimtab.scheduling.node_table import build_node_name_terms
from trimtab.sizing.usage import UsageColumns
from trimtab.units import DAY_S, GIB, MIB
from trimtab_recommender.history_keys import select_node_type_usage

AGENT = WorkloadId("shop", "DaemonSet", "agent")
LARGE_NODE = build_node("d1", cpu_millicores=96_000, memory_bytes=384 * GIB)


def build_daemon_pod(node_name, template, **fields):
    spec = replace(template, required_node_affinity=build_node_name_terms((node_name,)))
    owner = Owner("DaemonSet", "agent", "agent")
    return replace(build_replica(f"agent-{node_name}", node_name, app="agent", template=spec, owner=owner), **fields)


def build_daemon_cluster(*objects, cpu_millicores=100, mode="InPlace", **settings):
    template = build_pod_spec(cpu_millicores, 512 * MIB)
    daemon_set = Workload(workload_kind="DaemonSet", name="agent", namespace="shop", uid="agent", template=template)
    pods = [build_daemon_pod(name, template) for name in ("a1", "b1", "d1")]
    settings = {"canary_duration_s": 0, **settings}
    cluster = LabelledCluster(build_labelled_namespace(mode), LARGE_NODE, daemon_set, *pods, *objects, **settings)
    return cluster, pods[:2], pods[2:]


def admit_daemon_pod(cluster, node_name):
    pod = build_daemon_pod(node_name, cluster.view.get_workload(AGENT).template, name="", node="")
    return get_cpu_request(cluster.sizer.mutate_pod(pod))


@pytest.mark.parametrize(
    ("instance_type", "expected"), [("m7i.large", "m7i.large"), ("k3s", "4cpu-16Gi"), ("", "4cpu-16Gi")]
)
def test_node_type_is_instance_type_else_size(instance_type, expected):
    cluster, (pod, _), _ = build_daemon_cluster(build_node("a1", labels={INSTANCE_TYPE_LABEL: instance_type}))
    assert get_daemon_node_type(cluster.view, pod) == expected


@pytest.mark.parametrize("vpas", [[], [build_vpa(target=AGENT, update_mode="InPlace")]])
def test_each_node_type_gets_its_own_size(vpas):
    new_type_node = build_node("e1", cpu_millicores=8000)
    cluster, small_pods, large_pods = build_daemon_cluster(new_type_node, *vpas)
    cluster.send_history(small_pods + large_pods, {"a1": 30, "b1": 30, "d1": 1100}).run(2).restart_recommender()
    small_cpu, other_small_cpu, large_cpu = cluster.run(20).list_cpu_requests()
    assert small_cpu == other_small_cpu < 60 and large_cpu >= 1100
    assert [admit_daemon_pod(cluster, name) for name in ("c1", "d1", "e1", "unknown")] == [
        small_cpu,
        large_cpu,
        100,
        100,
    ]


def test_busiest_node_lowers_a_type_without_history():
    cluster, _, large_pods = build_daemon_cluster(cpu_millicores=2000)
    (cpu,) = set(cluster.send_history(large_pods, 500).run(20).list_cpu_requests())
    assert 500 <= cpu < 1000


def test_each_node_type_has_its_own_canary():
    cluster, small_pods, large_pods = build_daemon_cluster(cpu_millicores=2000, canary_duration_s=30)
    cluster.send_history(small_pods + large_pods, {"a1": 30, "b1": 30, "d1": 500}).run(20)
    assert [get_cpu_request(pod) < 2000 for pod in sorted(cluster.list_pods(), key=lambda pod: pod.name)] == [
        True,
        False,
        True,
    ]
    cluster.run_until(lambda: max(cluster.list_cpu_requests()) < 2000)


@pytest.mark.parametrize("service_node", ["a1", ""])
def test_daemon_leaves_capacity_for_bound_and_pending_pods(service_node):
    service = build_replica(
        "web-0", service_node, template=build_pod_spec(3500), phase="Running" if service_node else "Pending"
    )
    cluster, small_pods, _ = build_daemon_cluster(service)
    cluster.send_history(small_pods, 1000).run(20)
    pod = cluster.view.get_namespace("shop").pods["agent-a1"]
    assert get_cpu_request(pod) == 100
    assert "the other pods of node a1" in cluster.sizer.evaluate_resize(pod, cluster.now_s).reason
    assert 490 <= admit_daemon_pod(cluster, "a1") <= 500
    assert (admit_daemon_pod(cluster, "b1") >= 1000) == bool(service_node)


def run_job(cluster, name, *, labels=None, phase="Succeeded", duration_s=1):
    """Admit the pod of a new Job before the view has the Job, run it to `phase`, and return it."""
    template = build_pod_spec(1000, GIB)
    job = Workload(workload_kind="Job", name=name, namespace="shop", uid=name, template=template, labels=labels or {})
    pod = build_replica(f"{name}-x", "", template=template, owner=Owner("Job", name, name))
    pod = replace(cluster.sizer.mutate_pod(pod), node="a1")
    for item in (job, pod):
        cluster.put_object(item)
    cluster.send_usage([pod], duration_s=duration_s).run(1).update_pod(pod, phase=phase, ready=False)
    cluster.run(1)
    for item in (pod, job):
        cluster.delete_object(item)
    cluster.run(1)
    return pod


def test_jobs_of_a_group_share_history_and_canary():
    cluster = LabelledCluster(build_labelled_namespace("Initial"))
    run_job(cluster, "export-20260101", duration_s=2 * DAY_S)
    cluster.restart_recommender()
    cluster.run(1)
    canary, successor = run_job(cluster, "export-20260102"), run_job(cluster, "export-20260103")
    assert get_cpu_request(canary) == get_cpu_request(successor) < 500
    assert (CANARY in canary.annotations, CANARY in successor.annotations) == (True, False)
    assert get_cpu_request(run_job(cluster, "import-20260103")) == 1000
    assert [key for key in cluster.recommender.model.workloads if "export" in key] == ["shop/Job/export-*"]


def test_failed_job_sets_floor_for_its_group():
    cluster = LabelledCluster(build_labelled_namespace("Initial"))
    run_job(cluster, "export-1", duration_s=2 * DAY_S)
    assert get_cpu_request(run_job(cluster, "export-2", phase="Failed")) < 500
    assert get_cpu_request(run_job(cluster, "export-3")) == 1000


def test_group_whose_last_job_is_off_is_not_sized():
    cluster = LabelledCluster(build_labelled_namespace("Initial"), canary_duration_s=0)
    run_job(cluster, "export-1", labels={UPDATE_MODE_LABEL: "Off"}, duration_s=2 * DAY_S)
    assert get_cpu_request(run_job(cluster, "export-2")) == 1000


def test_backfill_copies_current_daemon_pods_to_their_node_types():
    cluster, _, _ = build_daemon_cluster()
    keys = [("shop/DaemonSet/agent", name, "app") for name in ("agent-deleted", "agent-d1", "agent-a1")]
    values = np.arange(4.0)
    usage = select_node_type_usage(cluster.view, UsageColumns(keys, np.array([0, 2, 1, 2]), *[values] * 4))
    assert [usage.keys[index][0].rpartition("/")[2] for index in usage.instance] == [
        "4cpu-16Gi",
        "96cpu-384Gi",
        "4cpu-16Gi",
    ]
    assert usage.cpu_millicores.tolist() == [1, 2, 3]
