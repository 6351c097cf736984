"""Reaction latency on a real control plane and Kafka. These are wall times, so they need an idle machine."""

import asyncio
import ssl
import time
from base64 import b64decode

import aiohttp
import numpy as np
import orjson

from benchmarks.measurement import Measurement
from benchmarks.seeding import install_crds
from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.control_plane import ControlPlane
from tests.harness.kafka import provide_kafka
from tests.harness.product import TrimtabInstance
from tests.harness.staging import add_nodes, wait_for_ready_pods
from tests.harness.waiting import wait_until

_WORKLOAD_COUNT = 100
_MODES = ("Recreate", "InPlace")
_PODS_PER_S = 200
_REVIEW_COUNT = 3000
_STABILIZATION_S = 3
# Between OOM kills or violations. No small multiple is a whole second, so events do not align with service ticks.
_EVENT_INTERVAL_S = 0.43


def measure_latency(options):
    """Each service in a process of its own, on Kafka and a real control plane. 99th percentiles."""
    names = [f"web-{index}" for index in range(options.scale_count(_WORKLOAD_COUNT))]
    flags = ("--rebalance", f"--settle={_STABILIZATION_S}s", "--evictions-per-minute=600")
    with ControlPlane() as cluster, provide_kafka() as kafka:
        pods = _create_workloads(cluster, names)
        with TrimtabInstance(cluster, *flags, kafka=kafka):
            time.sleep(_STABILIZATION_S)
            yield _build_p99_measurement(
                "An OOM kill to its resize or eviction call", _measure_oom_latencies_s(cluster, pods), 2000
            )
            yield _build_p99_measurement(
                "A settled violation to its first eviction", _measure_spread_latencies_s(cluster, names), 2000
            )
            (configuration,) = cluster.api.list("MutatingWebhookConfiguration")
            reviews = _measure_review_latencies_s(
                configuration["webhooks"][0]["clientConfig"], pods, options.scale_count(_REVIEW_COUNT)
            )
            yield _build_p99_measurement(f"Admission at {_PODS_PER_S} pods a second", asyncio.run(reviews), 10)


def _build_p99_measurement(name, times_s, target_ms):
    median_ms, p99_ms = np.percentile(times_s, [50, 99]) * 1000
    return Measurement(name, p99_ms, "ms", maximum=target_ms, note=f"median {median_ms:.1f} ms of {len(times_s):,}")


def _create_workloads(cluster, names):
    install_crds(cluster)
    add_nodes(
        cluster, *(objects.build_node(zone, f"zone-{zone}", cpu="128", memory="256Gi", pods="500") for zone in "abc")
    )
    for index, name in enumerate(names):
        workload = objects.build_deployment(name, replicas=2, limits={"memory": "128Mi"})
        cluster.api.create(workload, objects.build_vpa(name, mode=_MODES[index % 2]))
    return {name: wait_for_ready_pods(cluster, "default", name, 2) for name in names}


def _measure_spread_latencies_s(cluster, names):
    """Create orphan pods spread 2/2/0, then a ReplicaSet that adopts them and starts the stabilization period."""
    cluster.api.create(objects.build_namespace("skewed"))
    for name in names:
        for index, node in enumerate("aabb"):
            options = {
                "labels": {"app": name},
                "constraints": [objects.build_spread_constraint(name)],
                "nodeName": node,
            }
            cluster.api.create(objects.build_pod(f"{name}-{index}", "skewed", **options))
    wait_until(lambda: all(map(is_ready, cluster.api.list_active_pods("skewed"))), interval_s=1)
    time.sleep(_STABILIZATION_S)
    stabilized_times_s = {}
    for name in names:
        owner = objects.build_deployment(
            name, "skewed", replicas=4, constraints=[objects.build_spread_constraint(name)]
        )
        stabilized_times_s[name] = time.time() + _STABILIZATION_S
        cluster.api.create(owner | {"kind": "ReplicaSet"})
        time.sleep(_EVENT_INTERVAL_S)
    return _wait_for_latencies_s(
        stabilized_times_s, lambda: cluster.audit.list_evictions(namespace="skewed"), lambda pod: pod.rpartition("-")[0]
    )


def _measure_oom_latencies_s(cluster, pods):
    """Return the time from each injected OOM kill until the API server receives the resize or eviction."""
    kill_times_s = {}
    for pod, _ in pods.values():
        kill_times_s[pod["metadata"]["name"]] = time.time()
        cluster.kubelet.inject_oom_kill("default", pod["metadata"]["name"])
        time.sleep(_EVENT_INTERVAL_S)
    return _wait_for_latencies_s(
        kill_times_s, lambda: cluster.audit.list_evictions() + cluster.audit.list_resizes(), str
    )


def _wait_for_latencies_s(trigger_times_s, list_calls, get_key):
    def find_first_call_times_s():
        times_s = {get_key(call.name): call.time_s for call in reversed(list_calls())}
        return times_s.keys() >= trigger_times_s.keys() and times_s

    call_times_s = wait_until(find_first_call_times_s)
    return [call_times_s[key] - trigger_time_s for key, trigger_time_s in trigger_times_s.items()]


async def _measure_review_latencies_s(client_config, pods, review_count):
    """Send `review_count` requests at a fixed rate, without waiting for responses, and return their latencies."""
    bodies = [orjson.dumps({"request": _build_admission_request(pod)}) for _, pod in pods.values()]
    ssl_context = ssl.create_default_context(cadata=b64decode(client_config["caBundle"]).decode())

    async def time_request(session, body):
        started_s = time.perf_counter()
        async with session.post(client_config["url"], data=body, ssl=ssl_context) as response:
            assert "patch" in (await response.json())["response"]
        return time.perf_counter() - started_s

    async with aiohttp.ClientSession() as session:
        tasks, start_s = [], time.perf_counter()
        for index in range(review_count):
            await asyncio.sleep(start_s + index / _PODS_PER_S - time.perf_counter())
            tasks.append(asyncio.create_task(time_request(session, bodies[index % len(bodies)])))
        return await asyncio.gather(*tasks)


def _build_admission_request(pod):
    metadata = {key: pod["metadata"][key] for key in ("generateName", "labels", "ownerReferences", "managedFields")}
    spec = pod["spec"] | {"nodeName": "", "containers": [objects.build_container(limits={"memory": "128Mi"})]}
    new_pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    return {"uid": "review", "namespace": "default", "operation": "CREATE", "object": new_pod}
