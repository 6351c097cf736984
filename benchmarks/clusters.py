"""Generated clusters: Deployments of two-container pods in three zones, of which one in ten has no pod in the third.

One Deployment in 25 uses twice its CPU request; the requests of the others match their recommendations.
"""

import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, replace

from benchmarks.templates import build_templates
from tests.harness.pod_status import format_timestamp
from trimtab.units import DAY_S

ZONES = ("zone-a", "zone-b", "zone-c")
CONTAINERS = ("app", "proxy")
_UTILIZATION = 0.75  # The fraction of the request at which the recommendation equals the request.
_PROXY_MILLICORES, _PROXY_MIB = 50, 128
_POD_METRICS = (
    '{"metadata":{"name":"%s","namespace":"%s","creationTimestamp":"%s","labels":{"app":"%s","app.kubernetes.io/name":'
    '"%s","app.kubernetes.io/part-of":"shop","pod-template-hash":"%s","team":"platform"}},"timestamp":"%s","window":'
    '"15.012s","containers":[{"name":"app","usage":{"cpu":"%dn","memory":"%dKi"}},'
    '{"name":"proxy","usage":{"cpu":"%dn","memory":"%dKi"}}]}'
)


@dataclass(frozen=True)
class ClusterShape:
    node_count: int = 1000
    workload_count: int = 2000
    replica_count: int = 10
    namespace_count: int = 50
    has_full_zone: bool = False
    has_hostname_spread: bool = False
    has_anti_affinity: bool = False
    has_unique_labels: bool = False
    has_vpas: bool = False

    @property
    def pod_count(self):
        return self.workload_count * self.replica_count

    def scale_by(self, scale):
        node_count = max(3 * self.replica_count, round(self.node_count * scale))
        return replace(self, node_count=node_count, workload_count=max(10, round(self.workload_count * scale)))

    def __str__(self):
        return f"{self.node_count:,} nodes, {self.pod_count:,} pods in {self.workload_count:,} workloads"


class GeneratedCluster:
    """Each object is a dict of the fields of its template. A pod inherits the fields of its workload."""

    def __init__(self, shape, *, managed_fields=True):
        self.shape = shape
        self.templates = build_templates(shape, managed_fields=managed_fields)
        self.random = random.Random(7)
        self._common_fields = {"version": 1, "created": format_timestamp(time.time() - 2 * DAY_S)}
        self._serials = itertools.count()
        self.nodes = [
            self._build_fields(node=f"node-{index}", zone=ZONES[index % 3], cpu="16")
            for index in range(shape.node_count)
        ]
        self.namespaces = [self._build_fields(namespace=f"team-{index}") for index in range(shape.namespace_count)]
        self._node_cycles = {zone: itertools.cycle(self.nodes[index::3]) for index, zone in enumerate(ZONES)}
        self.pods = {}
        self.workloads = [self._build_workload(index) for index in range(shape.workload_count)]
        if shape.has_full_zone:
            self._saturate_zone(ZONES[2])

    def list_objects(self, kind):
        if kind == "Pod":
            return list(self.pods.values())
        return {
            "Node": self.nodes,
            "Namespace": self.namespaces,
            "Deployment": self.workloads,
            "ReplicaSet": self.workloads,
            "PodDisruptionBudget": self.workloads[::5],
            "VerticalPodAutoscaler": self.workloads if self.shape.has_vpas else [],
        }.get(kind, [])

    def render_object(self, template, fields):
        return self.templates[template] % (fields["workload"] | fields if "workload" in fields else fields)

    def render_objects(self, kinds=("Namespace", "Node", "Deployment", "ReplicaSet", "PodDisruptionBudget", "Pod")):
        return (self.render_object(kind, fields) for kind in kinds for fields in self.list_objects(kind))

    def render_dump(self):
        return '{"apiVersion":"v1","kind":"List","items":[' + ",".join(self.render_objects()) + "]}"

    def add_pod(self, workload, zone):
        serial = self._generate_serial()
        pod = {"workload": workload, "pod_serial": serial, "suffix": serial[-5:], "zone": zone}
        pod |= {"name": f"{workload['app']}-{workload['revision']}-{pod['suffix']}"}
        pod |= {"node": next(self._node_cycles[zone])["node"]}
        workload["zones"][zone] += 1
        self.pods[pod["name"]] = pod
        return pod

    def move_pod(self, pod, node_name):
        zone = self.nodes[int(node_name.removeprefix("node-"))]["zone"]
        pod["workload"]["zones"][pod["zone"]] -= 1
        pod["workload"]["zones"][zone] += 1
        pod |= {"node": node_name, "zone": zone}

    def remove_pod(self, pod):
        pod["workload"]["zones"][pod["zone"]] -= 1
        del self.pods[pod["name"]]

    def sample_usage(self, pod, factor=1.0):
        """Return the millicores and MiB of the application and then of the proxy, at `factor` times normal usage."""
        workload, draw_noise = pod["workload"], self.random.random
        cpu, memory = (
            factor * _UTILIZATION * (0.9 + 0.1 * draw_noise()),
            factor * _UTILIZATION * (0.99 + 0.01 * draw_noise()),
        )
        return workload["millicores"] * cpu, workload["mib"] * memory, _PROXY_MILLICORES * cpu, _PROXY_MIB * memory

    def render_pod_metrics(self, time_s, factor=1.0):
        """Yield the PodMetrics of each pod in metrics-server's order, by namespace and name."""
        timestamps = [format_timestamp(time_s - age_s) for age_s in range(15)]
        pods = list(self.pods.values())  # An atomic copy, since the server thread mutates the dict.
        pods.sort(key=lambda pod: (pod["workload"]["namespace"], pod["name"]))
        for index, pod in enumerate(pods):
            workload, (cpu, memory, proxy_cpu, proxy_memory) = pod["workload"], self.sample_usage(pod, factor)
            names = (pod["name"], workload["namespace"], timestamps[0], workload["app"], workload["app"])
            usage = (cpu * 1e6, memory * 1024, proxy_cpu * 1e6, proxy_memory * 1024)
            yield _POD_METRICS % (*names, workload["revision"], timestamps[index % 15], *usage)

    def _generate_serial(self):
        return f"{next(self._serials):08x}"

    def _build_fields(self, **fields):
        return self._common_fields | {"serial": self._generate_serial()} | fields

    def _build_workload(self, index):
        replicas, millicores, mib = (
            self.shape.replica_count,
            self.random.randrange(50, 350),
            self.random.randrange(128, 900),
        )
        is_undersized = index % 25 == 1
        workload = self._build_fields(
            app=f"app-{index}",
            namespace=self.random.choice(self.namespaces)["namespace"],
            revision=f"{self.random.getrandbits(40):010x}",
            replicas=replicas,
            fewer=replicas - 1,
            cpu=f"{millicores}m",
            memory=f"{mib}Mi",
            memory_limit=f"{2 * mib}Mi",
            proxy_cpu=f"{_PROXY_MILLICORES}m",
            proxy_memory=f"{_PROXY_MIB}Mi",
            proxy_memory_limit=f"{2 * _PROXY_MIB}Mi",
            millicores=millicores * (2 if is_undersized else 1),
            mib=mib,
            mode=("Recreate", "InPlaceOrRecreate")[index % 2],
            status="{}",
            zones=Counter(dict.fromkeys(ZONES, 0)),
        )
        zones = ZONES[:2] if index % 10 == 0 else ZONES
        for replica_index in range(replicas):
            self.add_pod(workload, zones[(index + replica_index) % len(zones)])
        return workload

    def _saturate_zone(self, zone):
        """Reduce the allocatable CPU of each node in `zone` so that no other pod fits."""
        requested_millicores = Counter()
        for pod in self.pods.values():
            requested_millicores[pod["node"]] += int(pod["workload"]["cpu"].removesuffix("m")) + _PROXY_MILLICORES
        for node in self.nodes:
            if node["zone"] == zone:
                node["cpu"] = f"{requested_millicores[node['node']] + _PROXY_MILLICORES}m"
