"""The closed loop on a temporary control plane and Kafka, one process per service.

`python -m examples.live_demo FILE` also records it, which is how zone-outage.jsonl.gz is generated.
"""

import math
import random
import sys
from collections import Counter

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.chart import CHART_DIRECTORY
from tests.harness.control_plane import ControlPlane
from tests.harness.kafka import provide_kafka
from tests.harness.product import SERVICES, TrimtabInstance, run_trimtab
from tests.harness.staging import add_nodes, create_bound_workload
from tests.harness.waiting import wait_until
from trimtab.units import DAY_S, HOUR_S

NAMESPACE = "shop"
FLAGS = ("--rebalance", "--settle=5s", "--metrics-interval=100ms")


def build_daily_usage(mean, amplitude, unit):
    """Return a function from time to usage: a daily cycle of relative `amplitude` around `mean`, plus noise."""
    rng = random.Random(mean)
    return lambda time_s: (
        f"{mean * (1 + amplitude * (math.sin(math.tau * time_s / DAY_S) + rng.uniform(-0.3, 0.3))):.0f}{unit}"
    )


def create_workloads(cluster):
    for crd in (CHART_DIRECTORY / "crds").iterdir():
        cluster.apply_file(crd)
    add_nodes(cluster)
    cluster.api.create(objects.build_namespace(NAMESPACE), objects.build_pdb("web", NAMESPACE, minAvailable=5))
    zone_constraints = [objects.build_spread_constraint("web", is_hard=False)]
    workloads = (
        ("web", "a1 a2 b1 b2 c1 c2", {"cpu": "250m", "memory": "256Mi", "constraints": zone_constraints}, 150, 190),
        ("checkout", "a1 b1", {"cpu": "1500m", "memory": "4Gi"}, 90, 310),
        ("search", "a2 b2", {"cpu": "200m", "memory": "512Mi"}, 380, 700),
    )
    for name, nodes, options, millicores, mebibytes in workloads:
        create_bound_workload(
            cluster, objects.build_deployment(name, NAMESPACE, replicas=len(nodes.split()), **options), nodes.split()
        )
        cluster.metrics.set_usage(
            NAMESPACE,
            name,
            cpu=build_daily_usage(millicores, 0.3, "m"),
            memory=build_daily_usage(mebibytes, 0.05, "Mi"),
        )
    cluster.kubelet.set_behaviour(NAMESPACE, ready_delay_s=3, stop_delay_s=1)


def list_ready_pods(cluster, app):
    return [
        pod
        for pod in cluster.api.list_active_pods(NAMESPACE, f"app={app}")
        if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]
    ]


def format_spread(cluster):
    zone_counts = Counter(pod["spec"]["nodeName"][0] for pod in list_ready_pods(cluster, "web"))
    return "/".join(str(zone_counts[zone]) for zone in "abc")


def list_checkout_requests(cluster):
    return [pod["spec"]["containers"][0]["resources"]["requests"] for pod in list_ready_pods(cluster, "checkout")]


def demonstrate_sizing(cluster):
    print_progress("Loading two days of synthetic usage.")
    cluster.metrics.backdate_samples(50 * HOUR_S, step_s=900)
    cluster.metrics.install()
    wait_until(lambda: cluster.metrics.is_caught_up, 300)
    initial_requests = list_checkout_requests(cluster)[0]
    print_progress(
        f"checkout requests {initial_requests['cpu']} CPU and {initial_requests['memory']}. "
        "Creating a VPA object for it, mode Recreate."
    )
    cluster.api.create(objects.build_vpa("checkout", NAMESPACE))
    wait_until(
        lambda: (
            len(current_requests := list_checkout_requests(cluster)) == 2 and initial_requests not in current_requests
        ),
        120,
    )
    updated_requests = list_checkout_requests(cluster)[0]
    print_progress(f"checkout now requests {updated_requests['cpu']} CPU and {updated_requests['memory']}.")


def demonstrate_outage(cluster):
    print_progress(f"web runs at {format_spread(cluster)} across three zones. Taking zone c down.")
    cluster.kubelet.fail_zone("zone-c")
    wait_until(lambda: sum(map(int, format_spread(cluster).split("/"))) == 6, 120)
    print_progress(
        f"web runs at {format_spread(cluster)}, and Kubernetes would not rebalance it. Bringing zone c back."
    )
    cluster.kubelet.recover_zone("zone-c")
    wait_until(lambda: format_spread(cluster) == "2/2/2", 120)
    print_progress(
        f"web runs at {format_spread(cluster)} again. "
        f"The API server saw {len(cluster.audit.list_evictions())} evictions in all."
    )


def print_progress(text):
    print(text, flush=True)


def main(recording_path=None):
    print_progress("Starting a real control plane and Kafka; the first run downloads them.")
    with ControlPlane() as cluster, provide_kafka() as kafka:
        create_workloads(cluster)
        with TrimtabInstance(cluster, *FLAGS, kafka=kafka, wait=False, services=()) as trimtab:
            for service in SERVICES:
                flags = [f"--record={recording_path}"] if recording_path and service == "watcher" else []
                trimtab.add_service(service, None, *flags).start(wait=False)
            for process in trimtab.processes.values():
                process.wait_until_ready()
            print_progress(
                f"Trimtab runs as {len(trimtab.processes)} processes. Its console is at {trimtab.url} until the end."
            )
            demonstrate_sizing(cluster)
            demonstrate_outage(cluster)
            for name in ("checkout", "web"):
                print_progress("\n" + run_trimtab("explain", f"{NAMESPACE}/{name}", f"--server={trimtab.url}").stdout)
            trimtab.processes["watcher"].stop()  # Stopping the watcher closes the recording.


if __name__ == "__main__":
    main(*sys.argv[1:])
