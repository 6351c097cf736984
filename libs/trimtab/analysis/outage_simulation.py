"""Simulates the simultaneous failure of all nodes with one label value."""

from collections.abc import Callable, Iterator

from msgspec import field
from msgspec.structs import replace

from trimtab.api.cluster_scoped import Node
from trimtab.api.objects import FrozenStruct, KubeObject, Pod, Taint, WorkloadId
from trimtab.api.policy import PodDisruptionBudget
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.pdb import compute_desired_healthy, count_expected_pods
from trimtab.cluster.view import ClusterView
from trimtab.errors import InvalidInputError
from trimtab.scheduling.fit_error import build_fit_error
from trimtab.scheduling.placement_predictor import DEFAULT_SETTINGS, PlacementPredictor
from trimtab.scheduling.simulation import SchedulingQueue, SchedulingSimulation, Victim
from trimtab.settings import Settings

_UNREACHABLE_TAINTS = tuple(
    Taint("node.kubernetes.io/unreachable", "", effect) for effect in ("NoSchedule", "NoExecute")
)
_MAX_LISTED_VALUES = 10


class WorkloadImpact(FrozenStruct, frozen=True, omit_defaults=False):
    workload: WorkloadId
    pod_count: int = field(name="pods")
    lost_pod_count: int = field(name="lost")
    loses_all_pods: bool = field(name="loses_all")  # No Ready pod remains.
    # The PDBs that have too few healthy pods until the replacements are Ready.
    violated_pdbs: tuple[str, ...] = field(name="broken_budgets")
    # One refusal for each lost pod whose replacement is unschedulable or cannot be predicted.
    unschedulable_pods: tuple[Refusal, ...] = field(name="stranded")

    @property
    def is_at_risk(self) -> bool:
        return self.loses_all_pods or bool(self.violated_pdbs or self.unschedulable_pods)


class OutageResult(FrozenStruct, frozen=True):
    label_key: str
    label_value: str
    node_count: int
    impacts: tuple[WorkloadImpact, ...]  # Of every workload that loses a pod, the most severe first.


def simulate_outage(
    view: ClusterView,
    label_key: str,
    label_value: str,
    settings: Settings = DEFAULT_SETTINGS,
    mutate_pod: Callable[[Pod], Pod] = lambda pod: pod,
) -> OutageResult:
    """Return the impact of a failure of the nodes labelled `label_key=label_value`.

    `view` must contain all namespaces, and is not modified. Failed nodes stay registered, so their domain still
    determines the global minimum of a spread constraint. Raise `InvalidInputError` if no node has the label.
    `mutate_pod` sizes each replacement as admission would.
    """
    failed_nodes = _select_node_names(view, label_key, label_value)
    lost_pods_by_workload: dict[WorkloadId, list[Pod]] = {}
    for pod in sorted((pod for node in failed_nodes for pod in view.list_node_pods(node)), key=lambda pod: pod.name):
        if pod.is_active and not (pod.owner and pod.owner.is_node_bound):
            lost_pods_by_workload.setdefault(view.get_workload_id(pod), []).append(pod)

    predictor = PlacementPredictor(
        ClusterView.from_objects(_iter_objects_after_outage(view, failed_nodes)), mutate_pod, settings
    )
    queue, pdb_finder = predictor.get_scheduling_queue(), _PdbViolationFinder(view, failed_nodes)
    impacts = []
    # kube-scheduler schedules pods in descending order of priority.
    for workload, lost_pods in sorted(
        lost_pods_by_workload.items(), key=lambda entry: (-entry[1][0].spec.priority, entry[0])
    ):
        pods = [pod for pod in view.list_workload_pods(workload) if pod.is_active]
        impact = WorkloadImpact(
            workload,
            pod_count=len(pods),
            lost_pod_count=len(lost_pods),
            loses_all_pods=not any(pod.ready and pod.node and pod.node not in failed_nodes for pod in pods),
            violated_pdbs=pdb_finder.find_violated_pdbs(lost_pods),
            unschedulable_pods=tuple(_schedule_replacements(predictor, queue, lost_pods)),
        )
        impacts.append(impact)
    return OutageResult(label_key, label_value, len(failed_nodes), tuple(sorted(impacts, key=_get_severity_key)))


def _select_node_names(view: ClusterView, label_key: str, label_value: str) -> set[str]:
    if node_names := {node.name for node in view.nodes.values() if node.labels.get(label_key) == label_value}:
        return node_names
    values = sorted({node.labels[label_key] for node in view.nodes.values() if label_key in node.labels})
    hint = f"its values are {', '.join(values[:_MAX_LISTED_VALUES])}" if values else "no node has that key"
    raise InvalidInputError(f"no node is labelled {label_key}={label_value}; {hint}")


def _get_severity_key(impact: WorkloadImpact) -> tuple[int, int, int, WorkloadId]:
    """An outage that lasts comes first, then a brief one, then lost capacity. Ties go to the larger loss."""
    severity = 4 * impact.loses_all_pods + 2 * bool(impact.unschedulable_pods) + bool(impact.violated_pdbs)
    return -severity, -len(impact.unschedulable_pods), -impact.lost_pod_count, impact.workload


def _iter_objects_after_outage(view: ClusterView, failed_nodes: set[str]) -> Iterator[KubeObject]:
    for scope in (view, *view.namespaces.values()):
        for objects_by_name in scope.by_kind.values():
            for kube_object in objects_by_name.values():
                if isinstance(kube_object, Node) and kube_object.name in failed_nodes:
                    yield replace(kube_object, ready=False, taints=kube_object.taints + _UNREACHABLE_TAINTS)
                elif not (isinstance(kube_object, Pod) and kube_object.node in failed_nodes):
                    yield kube_object


def _schedule_replacements(
    predictor: PlacementPredictor, queue: SchedulingQueue, lost_pods: list[Pod]
) -> list[Refusal]:
    """Store each replacement on its most likely node in `predictor.view`. Return a refusal for each that has none."""
    simulation = SchedulingSimulation(predictor.cache, queue)
    victims, refusal_by_pod = predictor.build_victims(simulation, [replace(pod, node="") for pod in lost_pods])
    refusals, replacements = list(refusal_by_pod.values()), []
    for victim in victims:
        node_index = _select_node(simulation, victim)
        if isinstance(node_index, Refusal):
            refusals.append(node_index)
        else:
            simulation.move_pod(victim, node_index)
            spec, node_name = victim.equivalence_class.incoming_pod.pod.spec, simulation.node_table.names[node_index]
            replacements.append(replace(victim.pod, spec=spec, node=node_name))
    for pod in replacements:
        predictor.view.store_object(pod.kind, pod.namespace, pod.name, pod)
    return refusals


def _select_node(simulation: SchedulingSimulation, victim: Victim) -> int | Refusal:
    """Return the index of the most likely Ready node for the replacement of `victim`, or the fit error."""
    ready_nodes, equivalence_class = simulation.node_table.ready_nodes, victim.equivalence_class
    cycle = equivalence_class.incoming_pod.run_scheduling_cycle(
        simulation.node_resources, equivalence_class.volume_nodes & ready_nodes
    )
    if cycle.node_indexes.size:
        return int(cycle.get_selectable_nodes()[0])
    fit_error = build_fit_error(cycle.filters, ready_nodes)
    reason = f"the replacement would stay Pending: {fit_error.reason}"
    if fit_error.code == RefusalCode.HARD_SPREAD_CONSTRAINT:
        reason += "; ScheduleAnyway or nodeTaintsPolicy: Honor would let it run"
    return Refusal(fit_error.code, reason, victim.pod.name)


class _PdbViolationFinder:
    """Evaluates each PDB once, since one PDB can select the pods of many workloads."""

    def __init__(self, view: ClusterView, failed_nodes: set[str]) -> None:
        self._view, self._failed_nodes = view, failed_nodes
        self._is_violated_by_pdb: dict[tuple[str, str], bool] = {}

    def find_violated_pdbs(self, lost_pods: list[Pod]) -> tuple[str, ...]:
        """Return the sorted names of the violated PDBs that select a Ready pod in `lost_pods`."""
        namespace = self._view.get_namespace(lost_pods[0].namespace)
        pdb_by_name = {
            pdb.name: pdb
            for pod in lost_pods
            if pod.ready
            for pdb in namespace.find_selecting_objects(PodDisruptionBudget, pod.labels)
        }
        return tuple(name for name, pdb in sorted(pdb_by_name.items()) if self._is_violated(pdb))

    def _is_violated(self, pdb: PodDisruptionBudget) -> bool:
        key = pdb.namespace, pdb.name
        if key not in self._is_violated_by_pdb:
            pods = self._view.get_namespace(pdb.namespace).select_pods(pdb.selector)
            healthy_count = sum(pod.is_active and pod.ready and pod.node not in self._failed_nodes for pod in pods)
            desired_count = compute_desired_healthy(pdb, count_expected_pods(self._view, pdb))
            self._is_violated_by_pdb[key] = healthy_count < desired_count
        return self._is_violated_by_pdb[key]
