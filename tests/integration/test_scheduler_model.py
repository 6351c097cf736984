"""A differential test of the scheduler model against the real kube-scheduler, on random pods and clusters.

For a long run, set SCHEDULER_SEEDS to the number of seeds and add `-s` to print the counts.
"""

import json
import os
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.harness import objects, staging
from tests.harness.api import get_condition
from tests.harness.objects import HOSTNAME, ZONE
from tests.harness.waiting import wait_until
from tests.support.api_builders import build_deployment
from tests.support.spread_planning import compute_report
from trimtab.api.records import SteeringHint
from trimtab.cluster.view import ClusterView
from trimtab.kube.conversion import convert_dict
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.plugins.volume_binding import filter_nodes_by_volumes
from trimtab.scheduling.simulation import SchedulingSimulation
from trimtab_admission.patches import build_steering_patch

SEEDS = range(int(os.environ.get("SCHEDULER_SEEDS", "1")))
POOL_COUNT, ROUND_COUNT = 8, 15
APPS = ["web", "api", "db"]
REQUIRED, PREFERRED = (
    f"{strictness}DuringSchedulingIgnoredDuringExecution" for strictness in ("required", "preferred")
)
KINDS = ["Node", "Namespace", "Pod", "Service", "PersistentVolume", "PersistentVolumeClaim"]
SCORING_STRATEGIES = {"default-scheduler": "LeastAllocated", "packer": "MostAllocated"}


class RandomNodePool:
    """A random cluster. Pools share a control plane, and are isolated by a node label and two namespaces each."""

    def __init__(self, name):
        self.name, self.rng = name, random.Random(name)
        self.namespaces = [name, f"{name}-other"]
        self.zones = [f"{name}-{zone}" for zone in "abcd"[: self.rng.randint(2, 4)]]
        self.nodes = [self._build_node(f"{name}-{index}") for index in range(self.rng.randint(3, 9))]

    def draw_boolean(self, probability):
        return self.rng.random() < probability

    def draw_sample(self, choices, max_size=2):
        return self.rng.sample(choices, self.rng.randint(1, max_size))

    def _build_node(self, name):
        rng = self.rng
        labels = {"pool": self.name, "disk": rng.choice(["ssd", "hdd"]), "generation": str(rng.randint(1, 4))}
        effects = [effect for effect in ("NoSchedule", "PreferNoSchedule") if self.draw_boolean(0.12)]
        node = objects.build_node(
            name,
            None if self.draw_boolean(0.08) else rng.choice(self.zones),
            cpu=rng.choice(["2", "4", "8"]),
            memory=rng.choice(["4Gi", "8Gi", "15Gi"]),
            pods=rng.choice(["4", "110", "110"]),
            labels=labels,
            taints=[{"key": "team", "value": rng.choice("xy"), "effect": effect} for effect in effects],
            unschedulable=self.draw_boolean(0.08),
        )
        if self.draw_boolean(0.4):
            node["status"]["allocatable"]["example.com/gpu"] = node["status"]["capacity"]["example.com/gpu"] = "1"
        if self.draw_boolean(0.4):
            node["status"]["images"] = [{"names": [objects.IMAGE], "sizeBytes": 1_500_000_000}]
        return node

    def build_supporting_objects(self):
        for namespace in self.namespaces:
            yield objects.build_namespace(namespace, labels={"pool": self.name})
        service = {"selector": {"app": "web"}, "clusterIP": "None"}
        yield {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "web", "namespace": self.name},
            "spec": service,
        }
        yield objects.build_zonal_volume(self.name, self.zones[0], claim_name="data", namespace=self.name)
        yield objects.build_pvc("data", self.name, volumeName=self.name, accessModes=["ReadOnlyMany"])

    def build_existing_pods(self):
        for index in range(self.rng.randint(2, 8)):
            pod = self.build_pod(f"existing-{index}", self.rng.choice(self.namespaces))
            pod["spec"] |= {"nodeName": self.rng.choice(self.nodes)["metadata"]["name"], "volumes": []}
            yield pod

    def build_pod(self, name, namespace):
        rng, draw_boolean = self.rng, self.draw_boolean
        spec = {"containers": [self._build_container("app")], "nodeSelector": {"pool": self.name}, "affinity": {}}
        if draw_boolean(0.25):
            spec["initContainers"] = [
                self._build_container(f"init-{index}") | ({"restartPolicy": "Always"} if draw_boolean(0.5) else {})
                for index in range(2)
            ]
        if draw_boolean(0.1):
            spec["runtimeClassName"] = "sandbox"
        if draw_boolean(0.3):
            team = {"key": "team", "value": "x"}
            choices = [
                team,
                team | {"effect": "NoSchedule"},
                {"key": "team", "operator": "Exists"},
                {"operator": "Exists"},
            ]
            spec["tolerations"] = [rng.choice(choices)]
        if draw_boolean(0.15):
            spec["affinity"]["nodeAffinity"] = {
                REQUIRED: {"nodeSelectorTerms": self.draw_sample(self._build_node_terms())}
            }
        if draw_boolean(0.25):
            terms = [
                {"weight": rng.randint(1, 100), "preference": term}
                for term in self.draw_sample(self._build_node_terms())
            ]
            spec["affinity"].setdefault("nodeAffinity", {})[PREFERRED] = terms
        for kind in ("podAffinity", "podAntiAffinity"):
            if draw_boolean(0.1):
                spec["affinity"][kind] = {REQUIRED: [self._build_pod_term() for _ in range(rng.choice([1, 1, 2]))]}
            if draw_boolean(0.15):
                term = {"weight": rng.randint(1, 100), "podAffinityTerm": self._build_pod_term()}
                spec["affinity"].setdefault(kind, {})[PREFERRED] = [term]
        if draw_boolean(0.7):
            spec["topologySpreadConstraints"] = [
                self._build_spread_constraint(key) for key in self.draw_sample([ZONE, HOSTNAME, "disk"])
            ]
        if draw_boolean(0.08):
            spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
        labels = {"app": rng.choice(["web", *APPS]), "release": rng.choice("12")}
        return objects.build_pod(name, namespace, labels=labels, **spec)

    def _build_container(self, name):
        cpu, memory = (
            self.rng.choice([None, "50m", "250m", "700m", "2"]),
            self.rng.choice([None, "100M", "1Gi", "3Gi"]),
        )
        container = objects.build_container(
            name, cpu=cpu, memory=memory, limits={"example.com/gpu": "1"} if self.draw_boolean(0.04) else None
        )
        if self.draw_boolean(0.12) and name != "init-1":
            address = self.rng.choice([{}, {"hostIP": "192.0.2.1"}, {"hostIP": "192.0.2.2"}, {"protocol": "UDP"}])
            container["ports"] = [
                {"containerPort": 80, "hostPort": 80 + (name == "app" and self.draw_boolean(0.3)), **address}
            ]
        return container

    def _build_node_terms(self):
        expressions = [
            {"key": "disk", "operator": "In", "values": ["ssd"]},
            {"key": "generation", "operator": self.rng.choice(["Gt", "Lt"]), "values": ["2"]},
            {"key": ZONE, "operator": "NotIn", "values": self.zones[:1]},
            {"key": ZONE, "operator": "Exists"},
        ]
        name = {"key": "metadata.name", "operator": "NotIn", "values": [self.nodes[0]["metadata"]["name"]]}
        return [*({"matchExpressions": [expression]} for expression in expressions), {"matchFields": [name]}]

    def _build_pod_term(self):
        namespace_scopes = [
            {},
            {},
            {"namespaces": self.namespaces[1:]},
            {"namespaceSelector": {"matchLabels": {"pool": self.name}}},
        ]
        selector = {"matchLabels": {"app": self.rng.choice(APPS)}}
        return {
            "topologyKey": self.rng.choice([ZONE, HOSTNAME]),
            "labelSelector": selector,
            **self.rng.choice(namespace_scopes),
        }

    def _build_spread_constraint(self, key):
        is_hard = self.draw_boolean(0.5)
        constraint = objects.build_spread_constraint(
            self.rng.choice(["web", *APPS]), key, is_hard=is_hard, max_skew=self.rng.choice([1, 1, 2])
        )
        options = {
            "minDomains": self.rng.randint(2, 4) if is_hard else None,
            "matchLabelKeys": ["release", "absent"],
            "nodeAffinityPolicy": "Ignore",
            "nodeTaintsPolicy": "Honor",
            "labelSelector": self.rng.choice([{}, {"matchExpressions": [{"key": "app", "operator": "Exists"}]}]),
        }
        return constraint | {name: value for name, value in options.items() if self.draw_boolean(0.15)}


def restart_scheduler_with_profiles(cluster):
    """Restart kube-scheduler with a profile for each of `SCORING_STRATEGIES`."""
    profiles = [
        {
            "schedulerName": name,
            "pluginConfig": [{"name": "NodeResourcesFit", "args": {"scoringStrategy": {"type": strategy}}}],
        }
        for name, strategy in SCORING_STRATEGIES.items()
    ]
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(cluster.write_kubeconfig(cluster.tokens["scheduler"])), "qps": 500},
        "profiles": profiles,
    }
    (path := cluster.directory / "scheduler.json").write_text(json.dumps(configuration))
    with cluster.suspend_scheduler():
        cluster.scheduler.command.append(f"--config={path}")


def build_view(api):
    return ClusterView.from_objects(convert_dict(manifest) for kind in KINDS for manifest in api.list(kind))


def predict_nodes(cache, pod):
    """Return the names of the feasible nodes and of the selectable nodes for `pod`."""
    simulation = SchedulingSimulation(cache)
    cycle = simulation.add_incoming_pod(pod).run_scheduling_cycle(
        simulation.node_resources, filter_nodes_by_volumes(cache.view, cache.node_table, pod)
    )
    return [
        {cache.node_table.names[node_index] for node_index in node_indexes}
        for node_indexes in (cycle.node_indexes, cycle.get_selectable_nodes())
    ]


def wait_for_scheduling_attempt(api, name, namespace):
    def get_pod_if_attempted():
        pod = api.get("Pod", name, namespace)
        return get_condition(pod, "PodScheduled") and pod

    return wait_until(get_pod_if_attempted, interval_s=0.005)


def compare_with_scheduler(api, cache, pod, counts):
    """Create `pod`, and return a description of any mismatch. A scheduled pod stays, and affects later pods."""
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    created_pod = convert_dict(api.create(pod))
    feasible_nodes, selectable_nodes = predict_nodes(cache, created_pod)
    actual_pod = wait_for_scheduling_attempt(api, name, namespace)
    if node := actual_pod["spec"].get("nodeName"):
        cache.view.store_object("Pod", namespace, name, convert_dict(actual_pod))
    else:
        api.delete("Pod", name, namespace)
    counts.update(
        pods=1, scheduled=bool(node), selectable_nodes=len(selectable_nodes), feasible_nodes=len(feasible_nodes)
    )
    if node in selectable_nodes if node else not feasible_nodes:
        return None
    expected = f"expected one of {selectable_nodes}, with {feasible_nodes} feasible"
    return f"{namespace}/{name} was bound to {node}, {expected}: {actual_pod['spec']} {actual_pod['status']}"


@pytest.mark.parametrize("seed", SEEDS)
def test_model_matches_scheduler_on_random_pods(cluster, seed):
    api, pools = cluster.api, [RandomNodePool(f"pool-{seed}-{index}") for index in range(POOL_COUNT)]
    restart_scheduler_with_profiles(cluster)
    overhead = {"handler": "sandbox", "overhead": {"podFixed": {"cpu": "600m", "memory": "500Mi"}}}
    api.create({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "sandbox"}, **overhead})
    for manifest in (manifest for pool in pools for manifest in pool.build_supporting_objects()):
        api.create(
            manifest | {"spec": manifest["spec"] | {"accessModes": ["ReadOnlyMany"]}}
            if "Volume" in manifest["kind"]
            else manifest
        )
    staging.add_nodes(cluster, *(node for pool in pools for node in pool.nodes))
    api.create(*(pod for pool in pools for pod in pool.build_existing_pods()))
    wait_until(lambda: all(claim["status"]["phase"] == "Bound" for claim in api.list("PersistentVolumeClaim")))
    for pool in pools:
        cluster.kubelet.set_behaviour(pool.name, stop_delay_s=3600)
        api.delete("Pod", "existing-0", pool.name, gracePeriodSeconds=3600)

    cache, counts = SchedulerCache(build_view(api), ["packer=MostAllocated"]), Counter()
    pods = [pool.build_pod(f"incoming-{index}", pool.name) for index in range(ROUND_COUNT) for pool in pools]
    for index, pod in enumerate(pods):
        pod["spec"]["schedulerName"] = "packer" if index % 3 == 0 else "default-scheduler"
    mismatches = [compare_with_scheduler(api, cache, pod, counts) for pod in pods]
    print(dict(counts))
    assert list(filter(None, mismatches)) == []
    assert 0.3 < counts["scheduled"] / counts["pods"] < 0.95


@pytest.mark.parametrize("seed", SEEDS[::4])
@pytest.mark.extended
def test_model_matches_scheduler_with_node_sampling(cluster, seed):
    rng, api = random.Random(seed), cluster.api
    zones = rng.choices(["zone-a", "zone-b", "zone-c"], weights=[5, 4, rng.choice([1, 4])], k=220)
    nodes = [objects.build_node(f"n{index}", zone, cpu=rng.choice("248")) for index, zone in enumerate(zones)]
    staging.add_nodes(cluster, *nodes)

    cache, counts, mismatches = SchedulerCache(build_view(api)), Counter(), []
    for index in range(60):
        steering_affinity = {
            "nodeAffinity": {
                PREFERRED: [{"weight": 100, "preference": objects.build_zone_selector_term(rng.choice(zones))}]
            }
        }
        constraints = [
            objects.build_spread_constraint(key=key, is_hard=False)
            for key in rng.sample([ZONE, HOSTNAME], rng.randint(1, 2))
        ]
        affinity = steering_affinity if rng.random() < 0.3 else {}
        pod = objects.build_pod(f"incoming-{index}", labels={"app": "web"}, constraints=constraints, affinity=affinity)
        mismatches.append(compare_with_scheduler(api, cache, pod, counts))
    print(dict(counts))
    assert list(filter(None, mismatches)) == []
    # The prediction includes the nodes of both BalancedAllocation formulas, of which this scheduler uses one.
    assert counts["selectable_nodes"] < counts["feasible_nodes"] * 2 / 3


def plan_and_schedule_move(cluster, name):
    """Plan a soft move for LeastAllocated, and let MostAllocated schedule the replacement, unsteered and steered.

    Return whether each of the two was scheduled in a predicted zone.
    """
    api, rng = cluster.api, random.Random(name)
    nodes = [objects.build_node(f"{name}-{zone}", zone, labels={"pool": name}) for zone in "abc"]
    staging.add_nodes(cluster, *nodes)
    node_names = [node["metadata"]["name"] for node in nodes]
    pod_count = rng.randint(4, 10)
    pod_nodes = node_names[:1] * (pod_count + 2) + node_names[1:2] * (pod_count + 1) + node_names[2:] * pod_count
    constraints = [objects.build_spread_constraint(name, is_hard=False)]
    spec = {"labels": {"app": name}, "cpu": "10m", "constraints": constraints, "nodeSelector": {"pool": name}}
    load = rng.randint(20, 85) / 100
    filler_requests = {"cpu": f"{int(4000 * load)}m", "memory": f"{int(16384 * load)}Mi"}
    filler = objects.build_pod(f"{name}-filler", nodeName=node_names[0], **filler_requests)
    # The victim, which is the first pod, exists only in the view.
    api.create(
        filler,
        *(objects.build_pod(f"{name}-{index}", nodeName=node, **spec) for index, node in enumerate(pod_nodes[1:])),
    )
    template = convert_dict(objects.build_pod(name, **spec)).spec
    deployment = build_deployment(" ".join(pod_nodes), app=name, template=template)
    view_nodes = [replace(convert_dict(node), ready=True) for node in nodes]
    workload = ClusterView.from_objects(deployment).get_workload_id(deployment[-1])
    (move,) = compute_report(*view_nodes, convert_dict(filler), *deployment, workload=workload).moves
    assert move.placement.is_steered

    results = []
    for hint in (None, SteeringHint("", 0, move.placement.target_domains, 0.0)):
        pod = objects.build_pod(f"{name}-{'steered' if hint else 'unsteered'}", schedulerName="packer", **spec)
        if hint:
            pod["spec"]["affinity"] = build_steering_patch(pod, hint)[0]["value"]
        else:
            pod["metadata"]["labels"] = {}  # So that it does not count toward the spread of the steered pod.
        api.create(pod)
        node_name = wait_for_scheduling_attempt(api, pod["metadata"]["name"], "default")["spec"]["nodeName"]
        results.append(node_name[-1] in move.placement.target_domains[ZONE])
    return results


@pytest.mark.parametrize("seed", SEEDS)
def test_steered_move_is_independent_of_scoring_strategy(cluster, seed):
    restart_scheduler_with_profiles(cluster)
    results = [plan_and_schedule_move(cluster, f"pool-{seed}-{index}") for index in range(6)]
    unsteered_results, steered_results = zip(*results, strict=True)
    print({"moves": len(results), "unsteered_misses": unsteered_results.count(False)})
    assert all(steered_results)
    assert not all(unsteered_results)
