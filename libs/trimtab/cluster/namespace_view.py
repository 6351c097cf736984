"""One namespace's objects, with the indexes that decisions query."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from trimtab.api.annotations import SIZE_REFUSED
from trimtab.api.autoscaling import HorizontalPodAutoscaler, VerticalPodAutoscaler
from trimtab.api.labels import UPDATE_MODE_LABEL
from trimtab.api.objects import KubeObject, Owner, Pod, PodSpec, Selector, Service, Workload, WorkloadId, get_base_kind
from trimtab.api.policy import PodDisruptionBudget
from trimtab.cluster.interning import intern_name, intern_object, intern_pod
from trimtab.cluster.selectors import SelectorIndex, match_selector

KeyT = TypeVar("KeyT", bound=Hashable)
NameT = TypeVar("NameT", bound=Hashable)
ValueT = TypeVar("ValueT")
ObjectT = TypeVar("ObjectT", bound=KubeObject)
KindAndName = tuple[str, str]
PodUsageFunction = Callable[[PodSpec], Mapping[str, int]]

# These are replaced with each rollout or run, so their owner is the workload even if its kind is not watched.
_SHORT_LIVED_KINDS = ("ReplicaSet", "Job")
_MAX_LINEAR_SCAN_PODS = 32  # Matching this many pods is cheaper than indexing another label.
_MAX_OWNER_DEPTH = 8  # owner references can form a cycle


def update_dict_index(index: dict[KeyT, dict[NameT, ValueT]], key: KeyT, name: NameT, value: ValueT | None) -> None:
    """Set `index[key][name]` to `value`. A `value` of `None` deletes the entry, and its group if that is empty."""
    if value is not None:
        index.setdefault(key, {})[name] = value
    elif (group := index.get(key)) is not None:
        group.pop(name, None)
        if not group:
            del index[key]


def update_list_index(index: dict[KeyT, list[ValueT]], key: KeyT, value: ValueT, *, is_present: bool) -> None:
    """Add `value` to `index[key]`, or remove it. For small groups, a list takes a third of a dict's memory."""
    if not is_present:
        index[key].remove(value)
        if not index[key]:
            del index[key]
    elif key in index:
        index[key].append(value)
    else:
        index[key] = [value]


class ObjectStore:
    """Objects by kind and name."""

    def __init__(self) -> None:
        self.by_kind: dict[str, dict[str, KubeObject]] = {}

    def get_objects(self, kind: type[ObjectT]) -> Mapping[str, ObjectT]:
        return self.by_kind.get(kind.KIND, {})  # type: ignore[return-value]  # `cast` would double the cost.

    def replace_object(
        self, kind: str, name: str, old_object: KubeObject | None, new_object: KubeObject | None
    ) -> None:
        """Replace the stored `old_object` with `new_object`. `None` means no object."""
        if new_object is not None and kind != "Pod":
            intern_object(new_object)
        elif new_object is not None and old_object is not None:
            intern_name(new_object, old_object)
        update_dict_index(self.by_kind, kind, name if new_object is None else new_object.name, new_object)
        if old_object is not None:
            self._update_indexes(old_object, is_present=False)
        if new_object is not None:
            self._update_indexes(new_object, is_present=True)

    def _update_indexes(self, item: KubeObject, *, is_present: bool) -> None:
        """Add `item` to a subclass's indexes, or remove it."""


class NamespaceView(ObjectStore):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._pods_by_owner: dict[KindAndName, dict[str, Pod]] = {}
        self._workloads_by_owner: dict[KindAndName, list[Workload]] = {}
        self._autoscalers_by_target: dict[WorkloadId, list[VerticalPodAutoscaler | HorizontalPodAutoscaler]] = {}
        # Only label keys that a selector has queried, since pods may carry labels unique to each.
        self._pods_by_label: dict[str, dict[str, dict[str, Pod]]] = {}
        self._selector_indexes: dict[str, SelectorIndex[str]] = {}
        self._pods_by_pvc: dict[str, dict[str, Pod]] = {}
        self._spread_index: SelectorIndex[KindAndName] | None = None  # built on first use
        self._usage_totals: dict[PodUsageFunction, Counter[str]] = {}
        # Replicas share an interned owner and labels, and are usually looked up one after another.
        self._last_resolved_owner: tuple[Owner | None, WorkloadId | None] = None, None
        self._last_selecting_names: dict[str, tuple[Mapping[str, str] | None, Sequence[str]]] = {}  # by kind
        self.size_refused_pods: dict[str, Pod] = {}  # those annotated SIZE_REFUSED, by name
        self.update_mode_label_count = 0  # the objects that have the label, on themselves or their template
        # The ReplicaSets and ReplicationControllers that have no owner, and so may select on no hash.
        self.standalone_controllers: dict[KindAndName, Workload] = {}

    @property
    def pods(self) -> Mapping[str, Pod]:
        return self.get_objects(Pod)

    def get_workload(self, kind: str, name: str) -> Workload | None:
        item = self.by_kind.get(kind, {}).get(name)
        return item if isinstance(item, Workload) else None

    def get_owner(self, item: Pod | Workload) -> Workload | None:
        """Return the direct owner of `item`, if it is in the view. One recreated with another UID does not match."""
        owner = item.owner and self.get_workload(item.owner.kind, item.owner.name)
        return owner if owner and item.owner and owner.uid == item.owner.uid else None

    def get_workload_id(self, item: Pod | Workload) -> WorkloadId:
        """Return the topmost owner of `item`."""
        owner, workload = self._last_resolved_owner
        if workload is None or item.owner is not owner or not isinstance(item, Pod):
            workload = self._resolve_workload_id(item)
            if isinstance(item, Pod) and item.owner and self.get_workload(item.owner.kind, item.owner.name):
                self._last_resolved_owner = item.owner, workload
        return workload

    def _resolve_workload_id(self, item: Pod | Workload) -> WorkloadId:
        top_owner = Owner(item.kind, item.name, item.uid) if isinstance(item, Workload) else item.owner
        if top_owner is None or top_owner.kind == "Node":
            return WorkloadId(self.name, "Pod", item.name)
        for _ in range(_MAX_OWNER_DEPTH):
            current_owner = (
                item
                if top_owner.uid == item.uid and top_owner.kind == item.kind
                else self.get_workload(top_owner.kind, top_owner.name)
            )
            if current_owner is None:
                # A pod can arrive before its ReplicaSet, whose name contains the Deployment's name.
                hash_suffix = "-" + item.labels.get("pod-template-hash", "")
                if top_owner.kind == "ReplicaSet" and top_owner.name.endswith(hash_suffix):
                    return WorkloadId(self.name, "Deployment", top_owner.name.removesuffix(hash_suffix))
                break
            if current_owner.owner is None or not (
                top_owner.kind in _SHORT_LIVED_KINDS or self.get_owner(current_owner)
            ):
                break
            top_owner = current_owner.owner
        return WorkloadId(self.name, top_owner.kind, top_owner.name)

    def get_admitted_workload_id(self, pod: Pod) -> WorkloadId:
        """Like `get_workload_id`, for a pod that may reach the webhook before its Job reaches the view."""
        workload = self.get_workload_id(pod)
        if workload.kind == "Job" and self.get_workload("Job", workload.name) is None:
            cron_job_name, _, schedule_time = workload.name.rpartition("-")
            if schedule_time.isdigit() and self.get_workload("CronJob", cron_job_name):
                return WorkloadId(self.name, "CronJob", cron_job_name)
        return workload

    def list_workload_ids(self, *, includes_empty: bool = False) -> list[WorkloadId]:
        """Return every workload that has a pod, sorted. `includes_empty` adds the others, such as an idle CronJob."""
        items: list[Pod | Workload] = [next(iter(pods.values())) for pods in self._pods_by_owner.values()]
        for kind, objects in self.by_kind.items() if includes_empty else ():
            items += (item for item in objects.values() if isinstance(item, Workload)) if kind != Pod.KIND else ()
        return sorted(set(map(self.get_workload_id, items)))

    def find_qualified_workloads(self) -> dict[WorkloadId, WorkloadId]:
        """Return each workload whose kind includes its API group, by its ID without the group, if that is unique.

        kube-state-metrics reports an owner's kind without its group.
        """
        workloads_by_base_id: dict[WorkloadId, list[WorkloadId]] = {}
        for workload in self.list_workload_ids():
            workloads_by_base_id.setdefault(workload._replace(kind=get_base_kind(workload.kind)), []).append(workload)
        return {
            base_id: workloads[0]
            for base_id, workloads in workloads_by_base_id.items()
            if len(workloads) == 1 and workloads[0] != base_id
        }

    def list_workload_objects(self, workload: WorkloadId) -> list[Workload]:
        """Return the objects of `list_owner_keys` that are in the view."""
        return [owner for key in self.list_owner_keys(workload) if (owner := self.get_workload(*key))]

    def list_owner_keys(self, workload: WorkloadId) -> list[KindAndName]:
        """Return the key of `workload`, then those of its descendants, such as a Deployment's ReplicaSets."""
        keys = [(workload.kind, workload.name)]
        for owner in keys:
            children = self._workloads_by_owner.get(owner, ())
            keys += [child_key for child in children if (child_key := (child.kind, child.name)) not in keys]
        return keys

    def list_workload_pods(self, workload: WorkloadId) -> list[Pod]:
        """Return all pods of `workload`, including terminating and terminal ones."""
        return [pod for owner in self.list_owner_keys(workload) for pod in self._pods_by_owner.get(owner, {}).values()]

    def select_pods(self, selector: Selector | None) -> Iterator[Pod]:
        if selector is None:
            return
        groups: list[Mapping[str, Pod]] = [self.pods]
        pod_count, remaining_requirements = len(self.pods), selector
        for index, requirement in enumerate(selector):
            if requirement.operator == "In":
                by_value = self._get_label_index(requirement.key)
                matching_groups = [by_value[value] for value in dict.fromkeys(requirement.values) if value in by_value]
                if (matching_count := sum(map(len, matching_groups))) < pod_count:
                    groups, pod_count = [*matching_groups], matching_count
                    remaining_requirements = selector[:index] + selector[index + 1 :]
                if pod_count <= _MAX_LINEAR_SCAN_PODS:
                    break
        labels, is_match = None, False
        for group in groups:
            for pod in group.values():
                if pod.labels is not labels:  # Replicas usually share one interned instance.
                    labels, is_match = pod.labels, match_selector(remaining_requirements, pod.labels)
                if is_match:
                    yield pod

    def find_selecting_objects(self, kind: type[ObjectT], labels: Mapping[str, str]) -> list[ObjectT]:
        """Return the PDBs, Services or label-selecting VPAs whose selector matches `labels`, sorted by name."""
        if not (index := self._selector_indexes.get(kind.KIND)):
            return []
        last_labels, names = self._last_selecting_names.get(kind.KIND, (None, ()))
        if labels is not last_labels:
            names = sorted(index.find_matching_keys(labels))
            self._last_selecting_names[kind.KIND] = labels, names
        return [self.get_objects(kind)[name] for name in names] if names else []

    def has_selectors(self, kind: type[ObjectT]) -> bool:
        return bool(self._selector_indexes.get(kind.KIND))

    def find_autoscalers(self, kind: type[ObjectT], workload: WorkloadId) -> list[ObjectT]:
        """Return the autoscalers of type `kind` that target `workload`, oldest first."""
        autoscalers: Iterable[KubeObject] = self._autoscalers_by_target.get(workload, ())
        matches = (autoscaler for autoscaler in autoscalers if isinstance(autoscaler, kind))
        return sorted(matches, key=lambda autoscaler: (autoscaler.created_s, autoscaler.name))

    def find_hpas(self, workload: WorkloadId) -> list[HorizontalPodAutoscaler]:
        """Return the HPAs that target `workload` or a descendant, such as the Deployment of a custom resource."""
        if not self.get_objects(HorizontalPodAutoscaler):
            return []
        targets = (WorkloadId(self.name, *key) for key in self.list_owner_keys(workload))
        return [
            hpa
            for target in targets
            if target in self._autoscalers_by_target
            for hpa in self.find_autoscalers(HorizontalPodAutoscaler, target)
        ]

    def get_total_usage(self, get_usage: PodUsageFunction) -> Mapping[str, int]:
        """Return the sum of `get_usage` over the active pods. The first call starts an incrementally updated total."""
        if (total := self._usage_totals.get(get_usage)) is None:
            total = self._usage_totals[get_usage] = Counter()
            for pod in self.pods.values():
                if pod.is_active:
                    total.update(get_usage(pod.spec))
        return total

    def list_pvc_pods(self, pvc_name: str) -> Iterable[Pod]:
        return self._pods_by_pvc.get(pvc_name, {}).values()

    def find_pods_with_matching_spread(self, labels: Mapping[str, str]) -> list[Pod]:
        """Return one pod of each owner whose spread constraints may count a pod that has `labels`."""
        if self._spread_index is None:
            self._spread_index = SelectorIndex()
            for owner_key in self._pods_by_owner:
                self._update_spread_index(self._spread_index, owner_key)
        return [
            next(reversed(self._pods_by_owner[owner_key].values()))
            for owner_key in sorted(self._spread_index.find_matching_keys(labels))
        ]

    def _update_spread_index(self, index: SelectorIndex[KindAndName], owner_key: KindAndName) -> None:
        """Index `owner_key` under the requirements that the selectors of all its constraints have in common."""
        pods = self._pods_by_owner.get(owner_key)
        constraints = next(reversed(pods.values())).spec.topology_spread_constraints if pods else ()
        selectors = [constraint.selector for constraint in constraints if constraint.selector]
        common_requirements = selectors[0] if selectors else None
        for selector in selectors[1:]:
            common_requirements = tuple(filter(selector.__contains__, common_requirements or ()))
        index.set_selector(owner_key, common_requirements)

    def _get_label_index(self, key: str) -> dict[str, dict[str, Pod]]:
        if key not in self._pods_by_label:
            by_value = self._pods_by_label[key] = {}
            for pod in self.pods.values():
                if (value := pod.labels.get(key)) is not None:
                    by_value.setdefault(value, {})[pod.name] = pod
        return self._pods_by_label[key]

    def _update_indexes(self, item: KubeObject, *, is_present: bool) -> None:
        if UPDATE_MODE_LABEL in item.labels or (
            isinstance(item, Workload) and UPDATE_MODE_LABEL in item.template_labels
        ):
            self.update_mode_label_count += 1 if is_present else -1
        if isinstance(item, Pod):
            self._update_pod_indexes(item, is_present=is_present)
            return
        self._last_resolved_owner = None, None
        if isinstance(item, Workload) and item.owner:
            update_list_index(self._workloads_by_owner, (item.owner.kind, item.owner.name), item, is_present=is_present)
        elif isinstance(item, Workload) and item.kind in ("ReplicaSet", "ReplicationController"):
            if is_present:
                self.standalone_controllers[item.kind, item.name] = item
            else:
                del self.standalone_controllers[item.kind, item.name]
        if isinstance(item, VerticalPodAutoscaler | HorizontalPodAutoscaler) and item.target:
            update_list_index(self._autoscalers_by_target, item.target, item, is_present=is_present)
        if isinstance(item, PodDisruptionBudget | Service | VerticalPodAutoscaler):
            self._last_selecting_names.pop(item.kind, None)
            self._selector_indexes.setdefault(item.kind, SelectorIndex()).set_selector(
                item.name, item.selector if is_present else None
            )

    def _update_pod_indexes(self, pod: Pod, *, is_present: bool) -> None:
        owner_key = _get_owner_key(pod)
        if not is_present:
            update_dict_index(self._pods_by_owner, owner_key, pod.name, None)
        elif siblings := self._pods_by_owner.get(owner_key):
            intern_pod(pod, next(reversed(siblings.values())), None)
            siblings[pod.name] = pod
        else:
            intern_pod(pod, None, self.get_owner(pod))
            owner_key = _get_owner_key(pod)  # now made of interned strings
            self._pods_by_owner[owner_key] = {pod.name: pod}
        if self._usage_totals and pod.is_active:
            for get_usage, total in self._usage_totals.items():
                (total.update if is_present else total.subtract)(get_usage(pod.spec))
        if SIZE_REFUSED in pod.annotations:
            if is_present:
                self.size_refused_pods[pod.name] = pod
            else:
                del self.size_refused_pods[pod.name]
        for pvc_name in pod.pvc_names:
            update_dict_index(self._pods_by_pvc, pvc_name, pod.name, pod if is_present else None)
        if self._spread_index is not None:
            self._update_spread_index(self._spread_index, owner_key)
        for key, by_value in self._pods_by_label.items():
            if (value := pod.labels.get(key)) is not None:
                update_dict_index(by_value, value, pod.name, pod if is_present else None)


def _get_owner_key(pod: Pod) -> KindAndName:
    return (pod.owner.kind, pod.owner.name) if pod.owner and pod.owner.kind != "Node" else ("Pod", pod.name)
