"""Proposes a resize for each pod that deviates from its recommendation."""

from collections.abc import Iterable

from msgspec.structs import replace

from trimtab.api.autoscaling import HorizontalPodAutoscaler, VerticalPodAutoscaler
from trimtab.api.cluster_scoped import Namespace
from trimtab.api.objects import Pod, Workload, WorkloadId
from trimtab.api.policy import LimitRange
from trimtab.api.proposals import ProposalTracker
from trimtab.api.records import Proposal, Recommendation, Record, RecordBody
from trimtab.api.refusals import Refusal
from trimtab.api.topics import Topic
from trimtab.autoscaling.implicit_vpa import has_policy_metadata_changed
from trimtab.autoscaling.pod_sizer import PodSizer
from trimtab.autoscaling.policy import has_sizing_policies, is_external_recommender
from trimtab.cluster.freshness import ObjectName
from trimtab.cluster.sizing_groups import list_group_pods
from trimtab.cluster.view import Change
from trimtab.stream.processor import Processor, ProcessorContext
from trimtab.workqueue import WorkQueue

# Quotas, nodes and upstream VPA Leases change often, but only turn a resize into a refusal or back, which the gate
# evaluates itself. The updater ignores their changes, and resyncs each pod with a proposal at this interval instead.
_RESYNC_INTERVAL_S = 300.0
_MAX_PODS_PER_CYCLE = 1000  # The admission webhook may share this event loop.

_DecisionKey = str | tuple[bool, bool]  # A refusal's code, or a resize's `is_in_place` and `is_urgent`.


def _is_own_status_update(change: Change) -> bool:
    """Return whether `change` is only the reporter's write of a status, whose recommendation is already known."""
    previous, current = change
    if not isinstance(previous, VerticalPodAutoscaler) or not isinstance(current, VerticalPodAutoscaler):
        return False
    return not is_external_recommender(current.recommender) and current == replace(
        previous,
        observed_generation=current.observed_generation,
        recommendations=current.recommendations,
        conditions=current.conditions,
    )


class Updater(Processor):
    input_topics = frozenset({Topic.RECOMMENDATIONS})
    is_partitioned = True

    def __init__(self, context: ProcessorContext) -> None:
        super().__init__(context)
        self._sizer = PodSizer(self.view, self.settings)
        # Keyed by pod, so that the cost of one pod's change does not depend on the size of its workload.
        self._proposals = ProposalTracker()
        self._decision_keys: dict[ObjectName, _DecisionKey] = {}
        self._pod_queue = WorkQueue[ObjectName]()
        self._workload_queue = WorkQueue[WorkloadId]()
        self._namespace_queue = WorkQueue[str]()

    def on_change(self, change: Change) -> None:
        if _is_own_status_update(change):
            return
        for kube_object in filter(None, change):
            if isinstance(kube_object, VerticalPodAutoscaler | HorizontalPodAutoscaler) and kube_object.target:
                self._workload_queue.enqueue_key(kube_object.target)
            elif isinstance(kube_object, VerticalPodAutoscaler | LimitRange):
                self._namespace_queue.enqueue_key(kube_object.namespace)
            elif isinstance(kube_object, Namespace) and has_policy_metadata_changed(change):
                if self.context.partition in (None, self.view.get_partition(kube_object.name)):
                    self._namespace_queue.enqueue_key(kube_object.name)
            elif isinstance(kube_object, Workload) and (
                self._has_vpas(kube_object.namespace) or has_policy_metadata_changed(change)
            ):
                self._workload_queue.enqueue_key(self.view.get_workload_id(kube_object))
            elif isinstance(kube_object, Pod):
                pod_key = (kube_object.namespace, kube_object.name)
                if self._pod_queue.has_timer(pod_key) or self._has_vpas(kube_object.namespace):
                    self._pod_queue.requeue_key(pod_key)

    def on_record(self, record: Record) -> None:
        workload = self._sizer.on_record(record)
        if workload is None or not self._has_vpas(workload.namespace):
            return
        self._workload_queue.enqueue_key(workload)
        # A label selector may span workloads, of which the record names only one.
        vpa_name = record.body.vpa_name if isinstance(record.body, Recommendation) else ""
        vpa = self.view.get_namespace(workload.namespace).get_objects(VerticalPodAutoscaler).get(vpa_name)
        if vpa and vpa.target is None:
            for pod in self.view.get_namespace(workload.namespace).select_pods(vpa.selector):
                self._pod_queue.requeue_key((pod.namespace, pod.name))

    def compute_decisions(self, now_s: float) -> Iterable[RecordBody]:
        self.has_backlog = False
        if self.view.get_stale_reason(now_s, self.context.partition):
            return ()
        self._enqueue_dirty_pods(now_s)
        proposals: list[Proposal] = []
        # Newest first, so that an OOM kill does not queue behind a cold start.
        for pod_key in self._pod_queue.pop_newest_keys(_MAX_PODS_PER_CYCLE):
            proposals += self._reconcile_pod(pod_key, now_s)
        self.has_backlog = bool(self._pod_queue)
        return proposals + self._proposals.renew_expiring_proposals(now_s)

    def is_idle(self, now_s: float) -> bool:
        return not (self._pod_queue or self._workload_queue or self._namespace_queue)

    def _has_vpas(self, namespace: str) -> bool:
        return has_sizing_policies(self.view, self.settings, namespace)

    def _enqueue_dirty_pods(self, now_s: float) -> None:
        self._pod_queue.fire_timers(now_s)
        for namespace in self._namespace_queue.pop_all_keys():
            self._pod_queue.enqueue_keys((namespace, name) for name in self.view.get_namespace(namespace).pods)
        for workload in self._workload_queue.pop_all_keys():
            for pod in list_group_pods(self.view, workload):
                self._pod_queue.requeue_key((pod.namespace, pod.name))

    def _reconcile_pod(self, pod_key: ObjectName, now_s: float) -> list[Proposal]:
        namespace, pod_name = pod_key
        pod = self.view.get_namespace(namespace).pods.get(pod_name)
        decision = self._sizer.evaluate_resize(pod, now_s) if pod else None
        next_check_s = self._sizer.compute_next_check_s(pod, now_s) if pod else None
        resync_s = now_s + _RESYNC_INTERVAL_S if decision else None
        self._pod_queue.set_timer(pod_key, min(filter(None, (next_check_s, resync_s)), default=None))

        proposal_key, previous_key = WorkloadId(namespace, "Pod", pod_name), self._decision_keys.pop(pod_key, None)
        if pod is None or decision is None:
            return self._proposals.replace_for_workload(proposal_key, (), now_s) if previous_key else []
        decision_key = decision.code if isinstance(decision, Refusal) else (decision.is_in_place, decision.is_urgent)
        self._decision_keys[pod_key] = decision_key
        if previous_key and decision_key != previous_key:
            # Clearing the proposal republishes it below, so that the evictor reevaluates the pod immediately.
            self._proposals.replace_for_workload(proposal_key, (), now_s)
        is_urgent = not isinstance(decision, Refusal) and decision.is_urgent
        workload = self.view.get_workload_id(pod)
        proposal = Proposal(workload, pod.name, pod.uid, "resize", decision.reason, 0.0, is_urgent=is_urgent)
        return self._proposals.replace_for_workload(proposal_key, (proposal,), now_s)
