"""36 hours of cAdvisor and kube-state-metrics series from two clusters, in OpenMetrics format."""

import time

from trimtab.units import GIB, HOUR_S, MIB

NOW_S = int(time.time()) // 300 * 300
START_S = NOW_S - 36 * HOUR_S
ROLLOUT_S = NOW_S - 12 * HOUR_S
OOM_KILL_S = NOW_S - 2 * HOUR_S


class OpenMetricsBuilder:
    def __init__(self):
        self.lines = {}

    def add_series(self, metric, value, labels, span=(START_S, NOW_S), interval_s=120):
        labels = ",".join(
            f'{name}="{text}"' for name, text in {"cluster": "prod", "namespace": "shop", **labels}.items()
        )
        times_s = range(span[0], span[1] + 1, interval_s)
        sample_lines = (
            f"{metric}{{{labels}}} {value(time_s) if callable(value) else value} {time_s}\n" for time_s in times_s
        )
        self.lines.setdefault(metric, []).extend(sample_lines)

    def add_container(self, pod, cores, memory_bytes, span=(START_S, NOW_S), interval_s=120, **labels):
        labels = {"pod": pod, "container": "app", **labels}
        self.add_series(
            "container_cpu_usage_seconds_total", lambda time_s: (time_s - span[0]) * cores, labels, span, interval_s
        )
        self.add_series("container_memory_working_set_bytes", memory_bytes, labels, span, interval_s)

    def add_owner(self, label, name, kind, owner, span=(START_S, NOW_S)):
        labels = {label: name, "owner_kind": kind, "owner_name": owner, "owner_is_controller": "true"}
        self.add_series(f"kube_{label.removesuffix('_name')}_owner", 1, labels, span)

    def add_resource(self, field, pod, resource, value):
        self.add_series(
            f"kube_pod_container_resource_{field}", value, {"pod": pod, "container": "app", "resource": resource}
        )


def build_two_cluster_history():
    history = OpenMetricsBuilder()
    old_span, new_span = (START_S, ROLLOUT_S), (ROLLOUT_S, NOW_S)
    for pod, span, memory in (
        ("web-old-a", old_span, GIB),
        ("web-new-a", new_span, GIB // 2),
        ("web-new-b", new_span, GIB // 2),
    ):
        history.add_container(pod, 0.5, memory, span, job="kubelet")
        history.add_container(pod, 0.5, memory, span, job="scraped-twice")
        history.add_container(pod, 9, 9 * GIB, span, container="")
        history.add_owner("pod", pod, "ReplicaSet", pod[:-2], span)
        history.add_resource("requests", pod, "cpu", 2)
        history.add_resource("requests", pod, "memory", 2 * GIB)
    for revision in ("web-old", "web-new"):
        history.add_owner("replicaset", revision, "Deployment", "web")
    history.add_container("web-new-a", 30, 30 * GIB, cluster="test")

    db_labels = {"pod": "db-0", "container": "app"}
    history.add_container("db-0", 1, 900 * MIB)
    history.add_owner("pod", "db-0", "StatefulSet", "db")
    history.add_resource("requests", "db-0", "cpu", 4)
    history.add_resource("limits", "db-0", "memory", GIB)
    history.add_series("kube_pod_container_status_restarts_total", lambda time_s: int(time_s >= OOM_KILL_S), db_labels)
    history.add_series(
        "kube_pod_container_status_last_terminated_reason", 1, db_labels | {"reason": "OOMKilled"}, (OOM_KILL_S, NOW_S)
    )
    hpa_labels = {"horizontalpodautoscaler": "db"}
    history.add_series(
        "kube_horizontalpodautoscaler_info",
        1,
        hpa_labels | {"scaletargetref_kind": "StatefulSet", "scaletargetref_name": "db"},
    )
    history.add_series(
        "kube_horizontalpodautoscaler_spec_target_metric",
        80,
        hpa_labels | {"metric_name": "cpu", "metric_target_type": "utilization"},
    )
    for name, policy in (("mesh", "Always"), ("migrate", "")):
        history.add_container("db-0", 0.1, 50 * MIB, container=name)
        history.add_series("kube_pod_init_container_info", 1, db_labels | {"container": name, "restart_policy": policy})

    job_span = (START_S + HOUR_S, START_S + 2 * HOUR_S)
    history.add_container("nightly-1-a", 0.2, 800 * MIB, job_span)
    history.add_owner("pod", "nightly-1-a", "Job", "nightly-1", job_span)
    history.add_owner("job_name", "nightly-1", "CronJob", "nightly", job_span)
    history.add_container("uninstalled-0", 1, GIB, job_span)
    history.add_container("blog-6d4b75cb6d-x7k2p", 0.25, 400 * MIB, interval_s=300, namespace="unowned")
    return "".join(line for lines in history.lines.values() for line in lines)
