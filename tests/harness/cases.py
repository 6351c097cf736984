"""Skewed clusters, each with the fewest evictions that reach its best reachable spread.

`dumps.build_dump` renders them like `kubectl get -o json`; `staging.create_cases` creates them on a control plane.
"""

from collections import Counter
from dataclasses import dataclass, field

from tests.harness import objects
from tests.harness.objects import HOSTNAME, build_spread_constraint

SIX_NODES = "a1 a2 b1 b2 c1 c2"
NO_PODS_IN_C = "a1 a1 a2 b1 b1 b2"
NO_PODS_IN_C_12 = "a1 a2 b1 b2 " * 3


@dataclass(frozen=True)
class CaseWorkload:
    """`node_names` lists each pod's node, and `surge_node_names` that of each surge pod of a rollout in progress."""

    node_names: str
    constraints: list
    name: str = "web"
    pod_options: dict = field(default_factory=dict)
    surge_node_names: str = ""
    has_zonal_volumes: bool = False


@dataclass(frozen=True)
class SpreadCase:
    """`expected_spread` counts pods per zone, or per node if `is_per_node`.

    Domains with equal initial counts are interchangeable.
    """

    name: str
    expected_evictions: int
    expected_spread: tuple[int, ...]
    workloads: list[CaseWorkload]
    nodes: str = SIX_NODES
    zone_c_spec: dict = field(default_factory=dict)
    is_zone_c_down: bool = False
    fillers: dict = field(default_factory=dict)
    """Bare pods that consume capacity: (cpu, memory) by node."""
    pdb: dict | None = None
    is_per_node: bool = False

    @property
    def namespace(self):
        return f"case-{self.name}"

    @property
    def initial_spread(self):
        return self._count_by_domain(
            node for workload in self.workloads for node in f"{workload.node_names} {workload.surge_node_names}".split()
        )

    def get_node_name(self, short_name):
        return f"{self.name}-{short_name}"

    def read_spread(self, api):
        """Return the current spread on the control plane of `api`, excluding unscheduled pods."""
        return self.compute_spread(
            pod["spec"].get("nodeName") for pod in api.list_active_pods(self.namespace, "app=web")
        )

    def compute_spread(self, node_names):
        return self._count_by_domain(name.rpartition("-")[2] for name in node_names if name)

    def is_expected_spread(self, counts):
        return sorted(zip(self.initial_spread, counts, strict=True)) == sorted(
            zip(self.initial_spread, self.expected_spread, strict=True)
        )

    def _count_by_domain(self, short_names):
        counts = Counter(short_name if self.is_per_node else short_name[0] for short_name in short_names)
        return tuple(counts[domain] for domain in (self.nodes.split() if self.is_per_node else "abc"))

    def build_nodes(self):
        specs = {short_name: self.zone_c_spec if short_name[0] == "c" else {} for short_name in self.nodes.split()}
        return [
            objects.build_node(
                self.get_node_name(short_name), f"zone-{short_name[0]}", labels={"case": self.name}, **spec
            )
            for short_name, spec in specs.items()
        ]

    def build_workload(self, workload):
        options = {
            "replicas": len(workload.node_names.split()),
            "labels": {"app": "web", "track": workload.name},
            "constraints": workload.constraints,
            "nodeSelector": {"case": self.name},
            **workload.pod_options,
        }
        if workload.has_zonal_volumes:
            claims = {"volumeClaimTemplates": [objects.build_pvc("data")]}
            return objects.build_stateful_set(workload.name, self.namespace, spec=claims, **options)
        return objects.build_deployment(workload.name, self.namespace, **options)

    def build_other_objects(self):
        """Yield the filler pods, the volumes and the PDB."""
        for short_name, (cpu, memory) in self.fillers.items():
            placement = {"nodeName": self.get_node_name(short_name), "labels": {"app": "filler"}}
            yield objects.build_pod(f"filler-{short_name}", self.namespace, cpu=cpu, memory=memory, **placement)
        for workload in self.workloads:
            for index, short_name in enumerate(workload.node_names.split() if workload.has_zonal_volumes else []):
                volume, claim = f"{self.name}-{index}", f"data-{workload.name}-{index}"
                yield objects.build_zonal_volume(
                    volume, f"zone-{short_name[0]}", claim_name=claim, namespace=self.namespace
                )
                yield objects.build_pvc(claim, self.namespace, volumeName=volume)
        if self.pdb:
            yield objects.build_pdb("web", self.namespace, **self.pdb)


def build_rollout_patch(workload):
    """Return a patch that starts a rollout which surges and then stalls, because of a long `minReadySeconds`."""
    surge = {"maxSurge": len(workload.surge_node_names.split()), "maxUnavailable": 0}
    template = {"metadata": {"annotations": {"release": "2"}}}
    return {"minReadySeconds": 500, "strategy": {"rollingUpdate": surge}, "template": template}


def build_workloads(node_names, *constraints, **options):
    return [CaseWorkload(node_names, list(constraints), **options)]


def _build_tainted_spec(effect):
    return {"taints": [{"key": "maintenance", "effect": effect}]}


ZONE_HARD, ZONE_SOFT = build_spread_constraint(), build_spread_constraint(is_hard=False)
HOST_HARD, HOST_SOFT = build_spread_constraint(key=HOSTNAME), build_spread_constraint(key=HOSTNAME, is_hard=False)
BY_REVISION = build_spread_constraint(matchLabelKeys=["pod-template-hash"])
THREE_DOMAINS = build_spread_constraint(minDomains=3)
TWO_ZONES = "a1 a2 b1 b2"
UNEVEN_ZONES = {"nodes": "a1 a2 a3 a4 b1 c1", "is_per_node": True}
UNEVEN_PODS = "a1 a2 a3 a4" + " b1 c1" * 4
CAPACITY_FOR_ONE_POD = {"c1": ("3850m", "1Gi"), "c2": ("4", "1Gi")}
HIGH_UTILIZATION = dict.fromkeys(["c1", "c2"], ("3", "14Gi"))
NO_CAPACITY_FOR_SIDECAR = dict.fromkeys(["c1", "c2"], ("3700m", "1Gi"))
SMALL_FILLERS_IN_A_AND_B = dict.fromkeys(["a1", "b1"], ("10m", "1Mi"))
CORDONED = {"unschedulable": True}
EMPTY_DIR = {
    "volumes": [{"name": "data", "emptyDir": {}}],
    "containers": [objects.build_container(volumeMounts=[{"name": "data", "mountPath": "/data"}])],
}
SIDECAR = {"initContainers": [objects.build_sidecar(cpu="250m", memory=None)]}
_PREFERRED_TERM = {"weight": 100, "preference": objects.build_zone_selector_term("zone-a", "zone-b")}
PREFERS_A_AND_B = {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [_PREFERRED_TERM]}}}
_FILLER_AFFINITY_TERM = {"topologyKey": objects.ZONE, "labelSelector": {"matchLabels": {"app": "filler"}}}
FILLER_POD_AFFINITY = {
    "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_FILLER_AFFINITY_TERM]}}
}

_ALL_CASES = [
    SpreadCase("a", 2, (2, 2, 2), build_workloads(NO_PODS_IN_C, ZONE_HARD)),
    SpreadCase("a-soft", 2, (2, 2, 2), build_workloads(NO_PODS_IN_C, ZONE_SOFT)),
    SpreadCase("b", 2, (2, 2, 2), build_workloads(NO_PODS_IN_C, ZONE_HARD), pdb={"minAvailable": 5}),
    SpreadCase("c", 4, (4, 4, 4), build_workloads(NO_PODS_IN_C_12, ZONE_HARD)),
    SpreadCase("c-600", 4, (2, 2, 2), build_workloads("a1 a2 " * 3, ZONE_HARD)),
    SpreadCase("d-hard", 1, (6, 5, 1), build_workloads(NO_PODS_IN_C_12, ZONE_HARD), fillers=CAPACITY_FOR_ONE_POD),
    SpreadCase("d-soft", 1, (6, 5, 1), build_workloads(NO_PODS_IN_C_12, ZONE_SOFT), fillers=CAPACITY_FOR_ONE_POD),
    SpreadCase(
        "d-hard-pdb",
        1,
        (6, 5, 1),
        build_workloads(NO_PODS_IN_C_12, ZONE_HARD),
        fillers=CAPACITY_FOR_ONE_POD,
        pdb={"maxUnavailable": 1},
    ),
    # The scheduler scores low utilization above a soft constraint, so only steering can rebalance these two cases.
    SpreadCase("e-330", 2, (2, 2, 2), build_workloads(NO_PODS_IN_C, ZONE_SOFT), fillers=HIGH_UTILIZATION),
    SpreadCase(
        "e-big",
        4,
        (10, 10, 10),
        build_workloads(NO_PODS_IN_C_12 * 2 + "c1 c2 " * 3, ZONE_SOFT),
        fillers=HIGH_UTILIZATION,
    ),
    SpreadCase("e-affinity", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, ZONE_SOFT, pod_options=PREFERS_A_AND_B)),
    SpreadCase(
        "e-prefertaint",
        0,
        (3, 3, 0),
        build_workloads(NO_PODS_IN_C, ZONE_SOFT),
        zone_c_spec=_build_tainted_spec("PreferNoSchedule"),
    ),
    SpreadCase("f", 4, (1, 1, 1, 1, 1, 1), build_workloads("a1 b1 " * 3, ZONE_HARD, HOST_HARD), is_per_node=True),
    SpreadCase(
        "f-uneven-soft", 0, (1, 1, 1, 1, 4, 4), build_workloads(UNEVEN_PODS, ZONE_HARD, HOST_SOFT), **UNEVEN_ZONES
    ),
    SpreadCase(
        "f-uneven-hard", 0, (1, 1, 1, 1, 4, 4), build_workloads(UNEVEN_PODS, ZONE_HARD, HOST_HARD), **UNEVEN_ZONES
    ),
    SpreadCase("g", 0, (5, 2, 2), build_workloads(SIX_NODES, BY_REVISION, surge_node_names="a1 a1 a2")),
    SpreadCase("g-oldskew", 0, (4, 4, 1), build_workloads(NO_PODS_IN_C, BY_REVISION, surge_node_names="a2 b2 c1")),
    SpreadCase("g-nokeys", 0, (3, 3, 3), build_workloads(NO_PODS_IN_C, ZONE_HARD, surge_node_names="c1 c1 c2")),
    SpreadCase("h-3zones", 2, (2, 2, 2), build_workloads(NO_PODS_IN_C, THREE_DOMAINS)),
    SpreadCase("h-33", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, THREE_DOMAINS), nodes=TWO_ZONES),
    SpreadCase("h-42", 0, (4, 2, 0), build_workloads("a1 a1 a2 a2 b1 b2", THREE_DOMAINS), nodes=TWO_ZONES),
    SpreadCase(
        "i-taint", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, ZONE_HARD), zone_c_spec=_build_tainted_spec("NoSchedule")
    ),
    SpreadCase(
        "i-taint-soft",
        0,
        (3, 3, 0),
        build_workloads(NO_PODS_IN_C, ZONE_SOFT),
        zone_c_spec=_build_tainted_spec("NoSchedule"),
    ),
    SpreadCase(
        "i-taint-honor",
        0,
        (3, 3, 0),
        build_workloads(NO_PODS_IN_C, build_spread_constraint(nodeTaintsPolicy="Honor")),
        zone_c_spec=_build_tainted_spec("NoSchedule"),
    ),
    SpreadCase("i-cordon", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, ZONE_HARD), zone_c_spec=CORDONED),
    SpreadCase("i-cordon-510", 0, (5, 1, 0), build_workloads("a1 a1 a1 a2 a2 b1", ZONE_HARD), zone_c_spec=CORDONED),
    SpreadCase("i-down-420", 0, (4, 2, 0), build_workloads("a1 a1 a2 a2 b1 b2", ZONE_HARD), is_zone_c_down=True),
    SpreadCase(
        "j-protected",
        0,
        (2, 2, 2),
        build_workloads(TWO_ZONES, ZONE_HARD)
        + build_workloads("c1 c2", ZONE_HARD, name="scratch", pod_options=EMPTY_DIR),
    ),
    SpreadCase("j-emptydir", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, ZONE_HARD, pod_options=EMPTY_DIR)),
    SpreadCase(
        "k-sidecar",
        0,
        (3, 3, 0),
        build_workloads(NO_PODS_IN_C, ZONE_HARD, pod_options=SIDECAR),
        fillers=NO_CAPACITY_FOR_SIDECAR,
    ),
    SpreadCase(
        "l-podaffinity",
        0,
        (3, 3, 0),
        build_workloads(NO_PODS_IN_C, ZONE_SOFT, pod_options=FILLER_POD_AFFINITY),
        fillers=SMALL_FILLERS_IN_A_AND_B,
    ),
    SpreadCase("m-zonalpv-hard", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, ZONE_HARD, has_zonal_volumes=True)),
    SpreadCase("m-zonalpv-soft", 0, (3, 3, 0), build_workloads(NO_PODS_IN_C, ZONE_SOFT, has_zonal_volumes=True)),
]
CASES = {case.name: case for case in _ALL_CASES}
