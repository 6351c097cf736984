"""Which node labels the scheduling of a workload's pods depends on."""

from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import WorkloadId
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.node_requirements import get_term_requirements, get_volume_requirements
from trimtab.scheduling.plugins.volume_zone import VOLUME_LABELS


def get_scheduling_label_keys(
    cache: SchedulerCache, workload: WorkloadId, policy: DeschedulerPolicy | None = None
) -> set[str]:
    """Return the label keys used by the pods of `workload`, their volumes, terms that select them, or `policy`."""
    view, label_keys = cache.view, {HOSTNAME_LABEL, *VOLUME_LABELS}
    namespace = view.get_namespace(workload.namespace)
    pods = view.list_active_pods(workload)
    specs = {pod.spec for pod in pods}
    existing_terms = cache.request_table.existing_term_index
    label_sets = {id(pod.labels): pod.labels for pod in pods}.values()  # Replicas usually share one instance.
    for labels in {tuple(labels.items()): labels for labels in label_sets}.values():
        specs.update(pod.spec for pod in namespace.find_pods_with_matching_spread(labels))
        label_keys.update(term.topology_key for _, term in existing_terms.find_matching_keys(labels))
    requirements = [requirement for pod in pods if pod.pvc_names for requirement in get_volume_requirements(view, pod)]
    for spec in specs:
        label_keys.update(term.topology_key for term in spec.pod_affinity_terms)
        label_keys.update(constraint.topology_key for constraint in spec.topology_spread_constraints)
        requirements += spec.node_selector
        requirements += get_term_requirements((*(spec.required_node_affinity or ()), *spec.preferred_node_affinity))
    if policy:
        requirements += policy.node_selector
        requirements += [requirement for profile in policy.profiles for requirement in profile.target_selector]
    return label_keys.union(requirement.key for requirement in requirements)
