"""An evictor in a simulated cluster, on a virtual clock.

Every pod is proposed for every purpose, so only the gate protects it.
"""

import asyncio
import itertools
from collections import Counter

from msgspec.structs import replace

from tests.support.api_builders import apply_heartbeats, build_nodes, build_record
from tests.support.sizing_fixture import build_container_recommendation
from trimtab.api.annotations import DELETION_COST, MANAGED_DELETION_COST
from trimtab.api.autoscaling import VerticalPodAutoscaler
from trimtab.api.objects import WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.records import Action, AdmissionAck, Proposal, Recommendation
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.selectors import match_selector
from trimtab.cluster.view import ClusterView
from trimtab.errors import UnavailableError
from trimtab.settings import Settings
from trimtab.stream.processor import ProcessorContext
from trimtab_evictor.cluster_client import RecordedCluster
from trimtab_evictor.service import Evictor

_EVENT_LOOP = asyncio.new_event_loop()


class SimulatedCrashError(Exception):
    """Simulates the immediate termination of the evictor's process."""


class FakeCluster(RecordedCluster):
    """Simulates the API server, the controllers, the scheduler and admission. Tests inject faults by attribute."""

    is_recorded = False

    def __init__(self, *objects, **settings):
        self.view = ClusterView.from_objects([*build_nodes(), *objects])
        super().__init__(self.view)
        self.settings = Settings(**{"settle_s": 0, **settings})
        self.now_s = 600.0
        self.records = []  # The content of all topics.
        self.calls = []  # The (time_s, verb, pod) of each API call that took effect.
        # One for each of the next calls: a Refusal, "lost-before", "lost-after", "crash-before" or "crash-after".
        self.scripted_responses = []
        self.is_watcher_running = self.is_admission_running = self.is_admission_reachable = self.is_leader = True
        self.proposed_purposes = ("move", "resize")
        self.is_call_applied = True  # If false, a call succeeds and leaves the pod unchanged.
        self.ready_after_s = 3
        self.select_node = self._select_node_in_emptiest_zone
        self.is_stuck_terminating = lambda pod: False
        self.on_call = lambda action, pod: None
        self._sizer = PodSizer(self.view, self.settings)
        self._name_suffixes = itertools.count()
        self._ready_times_s = {}  # By pod UID: when the pod becomes Ready.
        self.restart()

    def restart(self):
        """Replace the evictor with a new one, which has read all `records`."""
        context = ProcessorContext(
            self.view, self.settings, get_time_s=lambda: self.now_s, is_leader=lambda: self.is_leader
        )
        self.evictor = Evictor(context, self)
        for record in self.records:
            self.evictor.on_record(record)
        self.evictor.on_started_leading()

    def publish_record(self, body):
        record = build_record(body, self.now_s)
        self.records.append(record)
        self._sizer.on_record(record)
        self.evictor.on_record(record)

    def put_object(self, item):
        if change := self.view.store_object(item.kind, item.namespace, item.name, item, self.now_s):
            self.evictor.on_change(change)

    def delete_object(self, item):
        self.evictor.on_change(self.view.store_object(item.kind, item.namespace, item.name, None))

    def send_recommendation(self, target, app="web", mode="Recreate", **fields):
        workload = WorkloadId("shop", "Deployment", app)
        self.put_object(
            VerticalPodAutoscaler(name=app, namespace="shop", uid=f"vpa-{app}", target=workload, update_mode=mode)
        )
        self.publish_record(
            Recommendation(workload, (build_container_recommendation(target, **fields),), "adaptive", app, f"vpa-{app}")
        )
        return self

    def list_pods(self, app=None):
        return [pod for pod in self.view.get_namespace("shop").pods.values() if app in (None, pod.labels["app"])]

    def count_pods_by_zone(self, app="web"):
        pod_counts = Counter(pod.node[:1] for pod in self.list_pods(app) if pod.is_active)
        return sorted((pod_counts[zone] for zone in "abc"), reverse=True)

    def get_actions(self, phase):
        bodies = (record.body for record in self.records)
        return [body for body in bodies if isinstance(body, Action) and body.phase == phase]

    def list_action_codes(self, phase):
        return [action.code for action in self.get_actions(phase)]

    def list_call_verbs(self):
        return [verb for _, verb, _ in self.calls]

    def list_refusal_codes(self):
        return {action.code for action in self.get_actions("refused")}

    def get_evicted_pod_names(self):
        return [pod.name for _, verb, pod in self.calls if verb == "evict"]

    def run(self, duration_s):
        """Advance the clock by `duration_s` in steps of one second, and return `self`."""
        for _ in range(duration_s):
            self.now_s += 1
            self._run_controllers()
            if self.is_watcher_running:
                apply_heartbeats(self.view, self.now_s)
            for pod in self.list_pods() if self.now_s % 10 == 1 else ():
                for purpose in self.proposed_purposes:
                    proposal = Proposal(
                        self.view.get_workload_id(pod), pod.name, pod.uid, purpose, "hint", self.now_s + 300
                    )
                    self.evictor.on_record(build_record(proposal, self.now_s))
            try:
                self._run_evictor()
            except SimulatedCrashError:
                self.restart()
        return self

    def run_minutes(self, minute_count):
        """Like `run`, but faster: simulate only the last ten seconds of each minute."""
        for _ in range(minute_count):
            self.now_s += 50
            self.run(10)
        return self

    def run_until(self, predicate, timeout_s=120):
        """Run until `predicate` returns a true value, and return that value."""
        for _ in range(timeout_s):
            if result := predicate():
                return result
            self.run(1)
        raise AssertionError(f"predicate is still false after timeout_s={timeout_s}")

    async def execute_action(self, action, pod, grace_period_s, precondition):
        response = self.scripted_responses.pop(0) if self.scripted_responses else None
        if response in (None, "lost-after", "crash-after"):
            self.on_call(action, pod)
            self.calls.append((self.now_s, action.verb, pod))
            if self.is_call_applied:
                self._apply_action(action, pod)
        if isinstance(response, str):
            raise SimulatedCrashError if response.startswith("crash") else UnavailableError("no response")
        return response

    def _run_evictor(self):
        async def publish(bodies):
            for body in bodies:
                self.publish_record(body)

        self._acknowledge_actions([])
        actions = self.evictor.compute_decisions(self.now_s)
        for action in actions:
            self.publish_record(action)
        self._acknowledge_actions(
            [action.id for action in actions if isinstance(action, Action) and action.phase == "prepared"]
        )
        try:
            _EVENT_LOOP.run_until_complete(self.evictor.apply_decisions(publish))
        except UnavailableError:
            return

    def _acknowledge_actions(self, action_ids):
        if self.is_admission_running:
            self.evictor.on_record(build_record(AdmissionAck("one", tuple(action_ids)), self.now_s))

    def _apply_action(self, action, pod):
        if action.verb == "evict":
            self.put_object(replace(pod, terminating=True, ready=False))
        elif action.verb == "remove":
            self.delete_object(pod)
        elif action.verb == "annotate":
            self.put_object(
                replace(
                    pod, annotations=dict.fromkeys((DELETION_COST, MANAGED_DELETION_COST), str(action.deletion_cost))
                )
            )
        else:
            (size,) = action.sizes
            container = replace(pod.spec.containers[0], requests=size.requests, limits=size.limits)
            self.put_object(replace(pod, spec=replace(pod.spec, containers=(container,))))
        self._update_budgets()

    def _run_controllers(self):
        for pod in self.list_pods():
            if pod.terminating and not self.is_stuck_terminating(pod):
                self.delete_object(pod)
                self._create_replacement(pod)
            elif pod.node and self._ready_times_s.get(pod.uid, float("inf")) <= self.now_s:
                del self._ready_times_s[pod.uid]
                self.put_object(replace(pod, phase="Running", ready=True, ready_since_s=self.now_s))
        self._update_budgets()

    def _create_replacement(self, victim):
        name = f"{victim.labels['app']}-new-{next(self._name_suffixes)}"
        pod = replace(
            build_replacement(self.view, victim), name=name, uid=name, created_s=self.now_s, started_s=self.now_s
        )
        pod = self._sizer.mutate_pod(pod) if self.is_admission_reachable else pod
        node = self.select_node(victim)
        self.put_object(replace(pod, node=node, phase="Pending"))
        self._ready_times_s[name] = self.now_s + self.ready_after_s

    def _select_node_in_emptiest_zone(self, victim):
        used_names = [pod.node for pod in self.list_pods(victim.labels["app"]) if pod.is_active]
        ready_names = [name for name, node in self.view.nodes.items() if node.ready]
        return min(
            ready_names,
            key=lambda name: (sum(used_name[:1] == name[0] for used_name in used_names), used_names.count(name)),
        )

    def _update_budgets(self):
        for budget in list(self.view.get_namespace("shop").get_objects(PodDisruptionBudget).values()):
            pods = [pod for pod in self.list_pods() if match_selector(budget.selector, pod.labels)]
            healthy_count, desired_count = sum(pod.ready for pod in pods), budget.min_available
            allowed_count = max(0, healthy_count - desired_count)
            self.put_object(
                replace(
                    budget,
                    current_healthy=healthy_count,
                    desired_healthy=desired_count,
                    disruptions_allowed=allowed_count,
                )
            )
