"""A `FakeCluster` with a ReplicaSet controller that releases, adopts, creates and deletes pods."""

from msgspec.structs import replace

from tests.support.api_builders import ZONE, build_deployment, build_pod_spec, build_replica
from tests.support.disruption_scenarios import SKEWED_NODES, SPREAD_TEMPLATE
from tests.support.fake_cluster import FakeCluster, SimulatedCrashError
from trimtab.api.annotations import DELETION_COST, RELEASED, REQUIRED_DOMAINS, STEERED
from trimtab.api.labels import POD_TEMPLATE_HASH_LABEL
from trimtab.api.objects import Owner, Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pod_requests import compute_pod_requests
from trimtab.cluster.release import build_release_patch, decode_release_marker
from trimtab.cluster.required_domains import encode_required_domains
from trimtab.cluster.selectors import build_selector
from trimtab.errors import UnavailableError

ALL_NODES = "a1 a2 b1 b2 c1 c2"
TARGET = "500m/128Mi"


def build_surge_deployment(node_names, *, app="web", max_surge=1, **fields):
    """Like `build_deployment`, with the `pod-template-hash` that the Deployment controller adds."""
    deployment, replica_set, *pods = build_deployment(node_names, app=app, max_surge=max_surge, **fields)
    labels = {"app": app, POD_TEMPLATE_HASH_LABEL: "1"}
    replica_set = replace(replica_set, selector=build_selector(labels=labels), template_labels=labels)
    return [deployment, replica_set, *(replace(pod, labels=labels) for pod in pods)]


class SurgeCluster(FakeCluster):
    """`calls` has the verbs release, undo, annotate, collect and evict. Each takes one of `scripted_responses`."""

    def __init__(self, *objects, **settings):
        super().__init__(*objects, **{"surge": True, **settings})
        self.can_create_pods = True
        self.select_node = self._select_node_with_capacity
        self.initial_uids = self.get_active_uids()
        self.min_ready_count = self.count_ready_pods()

    def get_active_uids(self):
        return {pod.uid for pod in self.list_pods() if pod.is_active}

    def count_ready_pods(self):
        return sum(pod.is_active and pod.ready for pod in self.list_pods())

    def list_released_pods(self):
        return list(self.view.released_pods.values())

    def update_workload(self, kind, name, **fields):
        self.put_object(replace(self.view.get_namespace("shop").get_workload(kind, name), **fields))

    def scale_deployment(self, replicas):
        self.update_workload("Deployment", "web", replicas=replicas)
        self.update_workload("ReplicaSet", "web-1", replicas=replicas, generation=2)

    async def execute_action(self, action, pod, grace_period_s, precondition):
        if not action.is_surge:
            return await super().execute_action(action, pod, grace_period_s, precondition)
        return await self.patch_pod(pod, build_release_patch(pod, action.newest_pod_created_s), precondition)

    async def patch_pod(self, pod, patch, precondition):
        def merge_field(name):
            merged = getattr(pod, name) | patch["metadata"].get(name, {})
            return {key: value for key, value in merged.items() if value is not None}

        if "ownerReferences" in patch["metadata"]:  # The garbage collector deletes a pod whose owner does not exist.
            return self._send_call("collect", replace(pod, terminating=True, ready=False), precondition)
        patched_pod = replace(pod, labels=merge_field("labels"), annotations=merge_field("annotations"))
        patched_pod = replace(patched_pod, is_released=decode_release_marker(patched_pod) is not None)
        verb = "release" if patched_pod.is_released else "undo" if pod.is_released else "annotate"
        return self._send_call(verb, patched_pod, precondition)

    async def evict_released_pod(self, pod, grace_period_s, precondition, *, is_fenced_by_pdb=False):
        assert pod.is_released
        self.was_fenced_by_pdb = is_fenced_by_pdb
        return self._send_call("evict", replace(pod, terminating=True, ready=False), precondition)

    def _send_call(self, verb, changed_pod, precondition):
        if not precondition():
            return Refusal(RefusalCode.TOO_SLOW, "the precondition is false")
        response = self.scripted_responses.pop(0) if self.scripted_responses else None
        if response in (None, "lost-after", "crash-after"):
            self.calls.append((self.now_s, verb, changed_pod))
            self.put_object(changed_pod)
            self._update_budgets()
        if isinstance(response, str):
            raise SimulatedCrashError if response.startswith("crash") else UnavailableError("no response")
        return response

    def _run_controllers(self):
        self.min_ready_count = min(self.min_ready_count, self.count_ready_pods())
        for replica_set in list(self.view.get_namespace("shop").by_kind.get("ReplicaSet", {}).values()):
            self._sync_replica_set(replica_set)
        for pod in self.list_pods():
            if not pod.node and pod.is_active and (node_name := self.select_node(pod)):
                self.put_object(replace(pod, node=node_name, unschedulable_message=""))
                self._ready_times_s[pod.uid] = self.now_s + self.ready_after_s
        self.min_ready_count = min(self.min_ready_count, self.count_ready_pods())
        super()._run_controllers()

    def _create_replacement(self, victim):
        """`_sync_replica_set` has already replaced `victim`."""

    def _sync_replica_set(self, replica_set):
        owner = Owner("ReplicaSet", replica_set.name, replica_set.uid)
        pods = [pod for pod in self.list_pods() if pod.is_active and pod.owner == owner and not pod.is_released]

        def get_deletion_rank(pod):
            """The order of `ActivePodsWithRanks` in kube-controller-manager."""
            colocated_count = sum(other.node == pod.node for other in pods)
            cost = int(pod.annotations.get(DELETION_COST, 0))
            return bool(pod.node), pod.phase == "Running", pod.ready, cost, -colocated_count, -pod.created_s

        for pod in sorted(pods, key=get_deletion_rank)[: max(0, len(pods) - replica_set.replicas)]:
            self.put_object(replace(pod, terminating=True, ready=False))
        for _ in range(replica_set.replicas - len(pods) if self.can_create_pods else 0):
            self.put_object(self._build_new_pod(replica_set, owner))

    def _build_new_pod(self, replica_set, owner):
        name = f"{replica_set.name}-new-{next(self._name_suffixes)}"
        pod = Pod(
            name=name,
            namespace="shop",
            uid=name,
            created_s=self.now_s,
            labels=replica_set.template_labels,
            spec=replica_set.template,
            owner=owner,
            phase="Pending",
            ready=False,
            unschedulable_message="no node is feasible",
        )
        if not self.is_admission_reachable:
            return pod
        actions = [action for action, _ in self.evictor._history.open_actions.values() if not action.replacement]
        pod = self._sizer.mutate_pod(pod, needs_larger_node=any(action.needs_larger_node for action in actions))
        for action in actions:
            if action.needs_larger_node:
                pod = replace(pod, annotations=pod.annotations | {REQUIRED_DOMAINS: "{}"})
            if (hint := action.steering_hint) and hint.owner_uid == owner.uid:
                domains = encode_required_domains(hint.target_domains)
                annotation = {REQUIRED_DOMAINS if hint.is_required else STEERED: domains}
                pod = replace(pod, annotations=pod.annotations | annotation)
        return pod

    def _select_node_with_capacity(self, pod):
        """Return the emptiest node in the emptiest zone that `pod` may use, or `None`."""
        used_names = [other.node for other in self.list_pods(pod.labels["app"]) if other.is_active]
        required_zones = pod.annotations.get(REQUIRED_DOMAINS) or pod.annotations.get(STEERED)

        def is_feasible(node):
            pods = (pod, *self.view.list_node_pods(node.name))
            cpu_millicores = sum(compute_pod_requests(each.spec).requested["cpu"] for each in pods)
            is_allowed = required_zones in (None, "{}") or f'"{node.labels[ZONE]}"' in required_zones
            return is_allowed and cpu_millicores <= node.allocatable["cpu"]

        return min(
            (node.name for node in self.view.nodes.values() if is_feasible(node)),
            key=lambda name: (sum(used_name[:1] == name[0] for used_name in used_names), used_names.count(name)),
            default=None,
        )


def build_resize_cluster(node_names="a1", *objects, deployment=None, target=TARGET, mode="Recreate", **settings):
    cluster = SurgeCluster(*build_surge_deployment(node_names, **(deployment or {})), *objects, **settings)
    cluster.proposed_purposes = ("resize",)
    return cluster.send_recommendation(target, mode=mode)


def start_surge(cluster, ready_after_s=1000):
    cluster.ready_after_s = ready_after_s
    cluster.run_until(lambda: any(action.target_node for action in cluster.get_actions("released")))
    return cluster


def assert_rolled_back(cluster):
    assert cluster.get_active_uids() == cluster.initial_uids
    assert not any(pod.is_released or RELEASED in pod.annotations for pod in cluster.list_pods())
    assert cluster.min_ready_count == len(cluster.initial_uids)
    assert "evict" not in cluster.list_call_verbs()


def build_skewed_cluster(*objects, **settings):
    objects = (*build_surge_deployment(SKEWED_NODES, template=SPREAD_TEMPLATE), *objects)
    return SurgeCluster(*objects, **({"rebalance": "policy" not in settings} | settings))


def build_fillers(node_names, cpu_millicores):
    template = build_pod_spec(cpu_millicores)
    return [build_replica(f"filler-{name}", name, namespace="other", template=template) for name in node_names.split()]
