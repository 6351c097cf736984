"""Computes a workload's baseline: recently raised resources, deleted HPAs and the sizes of injected containers."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from trimtab.api.objects import RESOURCES, Pod, PodSpec, WorkloadId
from trimtab.api.records import ContainerResources, HpaBaseline, ResourceField, TemplateIncrease, WorkloadBaseline
from trimtab.autoscaling.refused_sizes import find_latest_annotation
from trimtab.cluster.namespace_view import NamespaceView
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.pod_resources import ContainerResourceKey, get_containers_by_name, get_spec_sizes
from trimtab.units import DAY_S

TEMPLATE_FLOOR_TTL_S = 7.0 * DAY_S
# KEDA deletes its HPA while paused. Under an HPA, usage per pod stays at the target, so it does not show the demand.
ABSENT_HPA_TTL_S = 1.0 * DAY_S


def find_raised_fields(
    previous_sizes: Iterable[ContainerResources], current_sizes: Iterable[ContainerResources]
) -> Iterator[tuple[ContainerResourceKey, ResourceField]]:
    """Yield each field that is higher in `current_sizes`. Unset means 0 for a request, infinity for a limit."""
    previous_by_container = {size.container: size for size in previous_sizes}
    for size in current_sizes:
        previous_size = previous_by_container.get(size.container, size)
        for resource in RESOURCES if previous_size != size else ():
            if (size.requests.get_amount(resource) or 0) > (previous_size.requests.get_amount(resource) or 0):
                yield (size.container, resource), "requests"
            if (size.limits.get_amount(resource) or 0) > (previous_size.limits.get_amount(resource) or float("inf")):
                yield (size.container, resource), "limits"


def compute_baseline(
    namespace: NamespaceView, workload: WorkloadId, previous_baseline: WorkloadBaseline | None, now_s: float
) -> WorkloadBaseline | None:
    """Update `previous_baseline` from the current template and HPAs. Return `None` if `workload` is unknown."""
    revisions = _list_revisions(namespace, workload, now_s)
    pods = namespace.list_workload_pods(workload)
    if previous_baseline is None and not revisions and not pods:
        return None
    # Without a previous baseline, the ReplicaSets of earlier revisions show increases from before the first run.
    baseline = previous_baseline or WorkloadBaseline(workload)
    for created_s, template in (
        [(now_s, template) for _, template in revisions[-1:]] if previous_baseline else revisions
    ):
        baseline = _apply_template(baseline, get_spec_sizes(template), created_s)
    baseline = _sample_newest_pod(baseline, pods)
    hpas = {
        hpa.name: hpa if hpa.expires_s else replace(hpa, expires_s=now_s + ABSENT_HPA_TTL_S) for hpa in baseline.hpas
    }
    for hpa in namespace.find_hpas(workload):
        hpas[hpa.name] = HpaBaseline(hpa.name, hpa.utilization_metrics)
    return replace(
        baseline,
        refused_size=find_latest_annotation(namespace, workload, baseline.refused_size),
        increases=tuple(increase for increase in baseline.increases if increase.expires_s > now_s),
        hpas=tuple(hpa for hpa in hpas.values() if hpa.utilization_metrics and (hpa.expires_s or now_s) >= now_s),
    )


def get_next_expiry_s(baseline: WorkloadBaseline) -> float | None:
    entries: tuple[TemplateIncrease | HpaBaseline, ...] = (*baseline.increases, *baseline.hpas)
    return min((entry.expires_s for entry in entries if entry.expires_s), default=None)


def get_current_sizes(namespace: NamespaceView, workload: WorkloadId) -> tuple[ContainerResources, ...]:
    return next((get_spec_sizes(template) for _, template in _list_revisions(namespace, workload, 0.0)[-1:]), ())


def has_undeclared_container(baseline: WorkloadBaseline, pod: Pod) -> bool:
    return not get_containers_by_name(pod.spec).keys() <= {size.container for size in baseline.sizes}


def _sample_newest_pod(baseline: WorkloadBaseline, pods: list[Pod]) -> WorkloadBaseline:
    """An in-place resize leaves no record of the original size, so it is taken from each pod as it first appears."""
    newest_pod = max(pods, key=lambda pod: (pod.created_s, pod.name), default=None)
    if newest_pod is None or not has_undeclared_container(baseline, newest_pod):
        return baseline
    if baseline.sampled_s is not None and newest_pod.created_s <= baseline.sampled_s:
        return baseline
    declared_names = {size.container for size in baseline.sizes}
    sizes = get_spec_sizes(restore_originals(newest_pod.spec, decode_originals(newest_pod)))
    undeclared_sizes = tuple(size for size in sizes if size.container not in declared_names)
    return replace(baseline, undeclared_sizes=undeclared_sizes, sampled_s=newest_pod.created_s)


def _list_revisions(namespace: NamespaceView, workload: WorkloadId, now_s: float) -> list[tuple[float, PodSpec]]:
    """Return the templates with their creation times, the current one last. An unwatched kind has only ReplicaSets."""
    owners = namespace.list_workload_objects(workload)
    workload_object = namespace.get_workload(workload.kind, workload.name)
    replica_sets = sorted(
        (owner for owner in owners if owner is not workload_object and owner.kind == "ReplicaSet"),
        # After a rollback the current ReplicaSet is not the newest, but the others are scaled to zero.
        key=lambda owner: (bool(owner.replicas), owner.created_s, owner.name),
    )
    revisions = [(owner.created_s, owner.template) for owner in replica_sets if owner.template]
    return (
        [*revisions, (now_s, workload_object.template)] if workload_object and workload_object.template else revisions
    )


def _apply_template(
    baseline: WorkloadBaseline, sizes: tuple[ContainerResources, ...], changed_s: float
) -> WorkloadBaseline:
    if sizes == baseline.sizes:
        return baseline
    increases = {(increase.container, increase.resource, increase.field): increase for increase in baseline.increases}
    for (container, resource), field in find_raised_fields(baseline.sizes, sizes):
        increases[container, resource, field] = TemplateIncrease(
            container, resource, field, changed_s + TEMPLATE_FLOOR_TTL_S
        )
    return replace(baseline, sizes=sizes, increases=tuple(increases.values()))
