"""What a pod's template specifies: its size without Trimtab, and the fields that were raised recently."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from trimtab.api.objects import Pod, PodSpec, WorkloadId
from trimtab.api.records import CLUSTER_SCOPE, ContainerResources, ResourceField, WorkloadBaseline
from trimtab.autoscaling.baselines import find_raised_fields, get_current_sizes
from trimtab.autoscaling.caching import LastValueCache, get_replica_key
from trimtab.autoscaling.recommendations import MAX_CLOCK_SKEW_S, RecommendationStore
from trimtab.cluster.limit_ranges import apply_limit_range_defaults, list_limit_ranges
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.pod_resources import ContainerResourceKey, build_spec, get_spec_sizes
from trimtab.cluster.replacement import build_replacement
from trimtab.cluster.view import ClusterView

_REVISION_LABEL = "controller-revision-hash"

RaisedFields = dict[ContainerResourceKey, tuple[ResourceField, ...]]


class _WorkloadRevisions(NamedTuple):
    known_hashes: set[str | None]  # The revision labels of its pods, and `None` for a pod without one.
    current_sizes: tuple[ContainerResources, ...]


class TemplateResolver:
    """Combines the templates in the view with the recommender's baselines."""

    def __init__(self, view: ClusterView, store: RecommendationStore) -> None:
        self._view, self._store = view, store
        self._spec_cache = LastValueCache[PodSpec]()
        self._revisions_cache = LastValueCache[_WorkloadRevisions]()

    def get_template_spec(self, pod: Pod, workload: WorkloadId) -> PodSpec:
        """Return the spec that `pod` would have without Trimtab, injected containers included."""
        undeclared_sizes = self._store.get_baseline(workload).undeclared_sizes
        key = (get_replica_key(self._view, pod), pod.spec, pod.annotations, undeclared_sizes)
        return self._spec_cache.get_or_compute_value(key, self._build_template_spec, pod, undeclared_sizes)

    def get_raised_fields(self, pod: Pod, workload: WorkloadId) -> RaisedFields:
        """Return the requests and limits that were raised in the template recently, and are therefore floors."""
        raised_fields: RaisedFields = {}
        for key, field in self._iter_raised_fields(pod, self._store.get_baseline(workload)):
            raised_fields[key] = (*raised_fields.get(key, ()), field)
        return raised_fields

    def _build_template_spec(self, pod: Pod, undeclared_sizes: tuple[ContainerResources, ...]) -> PodSpec:
        replacement = build_replacement(self._view, pod)
        spec = replacement.spec if isinstance(replacement, Pod) else restore_originals(pod.spec, decode_originals(pod))
        if not undeclared_sizes:
            return spec
        sizes_by_container = {size.container: size for size in undeclared_sizes}
        containers = (
            replace(container, requests=size.requests, limits=size.limits)
            if (size := sizes_by_container.get(container.name))
            else container
            for container in spec.containers
        )
        return replace(spec, containers=tuple(containers))

    def _iter_raised_fields(
        self, pod: Pod, baseline: WorkloadBaseline
    ) -> Iterator[tuple[ContainerResourceKey, ResourceField]]:
        yield from (((increase.container, increase.resource), increase.field) for increase in baseline.increases)
        if not baseline.sizes:
            return
        # The first pod of a changed template reaches admission before the recommender, or the view, has the change.
        namespace = self._view.get_namespace(pod.namespace)
        revisions = self._revisions_cache.get_or_compute_value(
            (self._view.revision, baseline.workload), _collect_revisions, namespace, baseline.workload
        )
        yield from find_raised_fields(baseline.sizes, revisions.current_sizes)
        owner = namespace.get_owner(pod)
        # A StatefulSet or a DaemonSet remains the owner across revisions, so only its pods show which are known.
        if owner is None or pod.labels.get(_REVISION_LABEL) not in revisions.known_hashes:
            baseline_spec = apply_limit_range_defaults(build_spec(baseline.sizes), list_limit_ranges(namespace))
            yield from find_raised_fields(get_spec_sizes(baseline_spec), get_spec_sizes(pod.spec))
        # A new ReplicaSet can reach the view before the change to its Deployment does.
        elif (
            owner.template and owner.created_s > self._view.get_freshness(CLUSTER_SCOPE).heartbeat_s - MAX_CLOCK_SKEW_S
        ):
            yield from find_raised_fields(baseline.sizes, get_spec_sizes(owner.template))


def _collect_revisions(namespace: NamespaceView, workload: WorkloadId) -> _WorkloadRevisions:
    hashes = {pod.labels.get(_REVISION_LABEL) for pod in namespace.list_workload_pods(workload)}
    return _WorkloadRevisions(hashes | {None}, get_current_sizes(namespace, workload))
