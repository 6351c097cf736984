"""The pod that a controller would create to replace an evicted pod."""

from functools import lru_cache

from msgspec.structs import replace

from trimtab.api.annotations import STEERED
from trimtab.api.cluster_scoped import PriorityClass
from trimtab.api.objects import RESOURCES, UNSET_RESOURCES, Container, NodeAffinityTerm, Pod, PodSpec, Resources
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.cluster.limit_ranges import apply_limit_range_defaults, list_limit_ranges
from trimtab.cluster.original_resources import decode_originals, restore_originals
from trimtab.cluster.required_domains import remove_required_domains
from trimtab.cluster.selectors import apply_match_label_keys
from trimtab.cluster.view import ClusterView

STEER_WEIGHT = 100
# Other controllers create the replacement at once, while the victim is still terminating.
REPLACE_AFTER_DELETION_KINDS = ("StatefulSet", "DaemonSet")


def build_replacement(view: ClusterView, victim: Pod, newer_sibling: Pod | None = None) -> Pod | Refusal:
    """Return the template of the owner of `victim`, plus what other admission plugins added to `victim`, unsized.

    The result keeps the name of `victim`. If `newer_sibling` is given, the injected scheduling fields are taken from
    it, since it reflects the current admission configuration.
    """
    if victim.owner is None or victim.owner.kind == "Node":
        return Refusal(RefusalCode.NO_OWNER, "no controller would replace it", victim.name)
    owner = view.get_namespace(victim.namespace).get_owner(victim)
    if owner is None or owner.terminating:
        state = "is being deleted" if owner else "is not known, so neither is its replacement"
        return Refusal(RefusalCode.NO_OWNER, f"its {victim.owner.kind} {victim.owner.name} {state}", victim.name)
    # A dump may lack the kind; a cluster always has the system's classes.
    class_name, priority_classes = (
        owner.template.priority_class_name if owner.template else "",
        view.get_objects(PriorityClass),
    )
    if class_name and priority_classes and class_name not in priority_classes:
        return Refusal(
            RefusalCode.PRIORITY_CLASS,
            f"its replacement would be refused: no PriorityClass {class_name} exists",
            victim.name,
        )
    labels = victim.labels | owner.template_labels
    spec = (
        _predict_admitted_spec(view, owner.template, victim, newer_sibling)
        if owner.template
        else _revert_trimtab_changes(victim)
    )
    if spec.pod_affinity_terms:
        terms = (
            replace(
                term,
                selector=apply_match_label_keys(term.selector, labels, term.match_label_keys, term.mismatch_label_keys),
            )
            for term in spec.pod_affinity_terms
        )
        spec = replace(spec, pod_affinity_terms=tuple(terms))
    return Pod(
        name=victim.name,
        namespace=victim.namespace,
        labels=labels,
        annotations=owner.template_annotations,
        spec=victim.spec if spec == victim.spec else spec,  # a shared spec is looked up faster
        owner=victim.owner,
        pvc_names=victim.pvc_names,
        phase="Pending",
        ready=False,
    )


def get_unsteered_spec(pod: Pod) -> PodSpec:
    """Return the spec of `pod` without the terms by which admission steered it."""
    spec = remove_required_domains(pod)
    return _remove_steering_term(spec) if STEERED in pod.annotations else spec


@lru_cache(maxsize=4096)
def _remove_steering_term(spec: PodSpec) -> PodSpec:
    terms = spec.preferred_node_affinity
    if not (hint_indexes := [index for index, term in enumerate(terms) if term.weight == STEER_WEIGHT]):
        return spec
    return replace(spec, preferred_node_affinity=terms[: hint_indexes[-1]] + terms[hint_indexes[-1] + 1 :])


def _revert_trimtab_changes(pod: Pod) -> PodSpec:
    """Return the spec of `pod` without Trimtab's sizes and steering term, which admission computes for each pod."""
    return restore_originals(get_unsteered_spec(pod), decode_originals(pod))


def _predict_admitted_spec(view: ClusterView, template: PodSpec, victim: Pod, newer_sibling: Pod | None) -> PodSpec:
    """Merge `template` with the fields that admission is assumed to add again. Fields set in `template` win."""
    observed = _revert_trimtab_changes(victim)
    if newer_sibling is not None and newer_sibling.spec != victim.spec:
        sizes = {
            "containers": observed.containers,
            "pod_requests": observed.pod_requests,
            "pod_limits": observed.pod_limits,
        }
        observed = replace(_revert_trimtab_changes(newer_sibling), **sizes)
    if limit_ranges := list_limit_ranges(view.get_namespace(victim.namespace)):
        template = apply_limit_range_defaults(template, limit_ranges)
    declared = {container.name: container for container in template.containers}
    containers = [
        _merge_container(declared.pop(container.name, container), container) for container in observed.containers
    ]
    template_keys = {requirement.key for requirement in template.node_selector}
    priority = observed.priority
    if template.priority_class_name not in ("", observed.priority_class_name):
        priority_class = view.get_objects(PriorityClass).get(template.priority_class_name)
        priority = priority_class.value if priority_class else 0
    # The DaemonSet controller pins each pod to its node.
    is_daemon_pod = victim.owner is not None and victim.owner.base_kind == "DaemonSet"
    is_narrower = is_daemon_pod or _is_narrower_affinity(
        observed.required_node_affinity, template.required_node_affinity
    )
    has_default_scheduler = template.scheduler_name == PodSpec().scheduler_name
    return PodSpec(
        containers=(*containers, *declared.values()),
        pod_requests=_merge_resources(template.pod_requests, observed.pod_requests),
        pod_limits=_merge_resources(template.pod_limits, observed.pod_limits),
        overhead=observed.overhead,
        node_selector=(
            *template.node_selector,
            *(requirement for requirement in observed.node_selector if requirement.key not in template_keys),
        ),
        required_node_affinity=observed.required_node_affinity if is_narrower else template.required_node_affinity,
        preferred_node_affinity=(
            *template.preferred_node_affinity,
            *(term for term in observed.preferred_node_affinity if term not in template.preferred_node_affinity),
        ),
        pod_affinity_terms=max(template.pod_affinity_terms, observed.pod_affinity_terms, key=len),
        tolerations=tuple(dict.fromkeys((*observed.tolerations, *template.tolerations))),
        topology_spread_constraints=max(
            template.topology_spread_constraints, observed.topology_spread_constraints, key=len
        ),
        scheduler_name=observed.scheduler_name if has_default_scheduler else template.scheduler_name,
        priority=priority,
        priority_class_name=template.priority_class_name or observed.priority_class_name,
        node_name=template.node_name,
        has_local_storage=template.has_local_storage or observed.has_local_storage,
        empty_dirs=observed.empty_dirs,
        has_host_path=template.has_host_path or observed.has_host_path,
        has_resource_claims=template.has_resource_claims or observed.has_resource_claims,
        has_scheduling_gates=template.has_scheduling_gates,
        has_ephemeral_volumes=template.has_ephemeral_volumes or observed.has_ephemeral_volumes,
        has_inline_disks=template.has_inline_disks or observed.has_inline_disks,
        has_active_deadline=template.has_active_deadline,
    )


def _merge_container(declared: Container, observed: Container) -> Container:
    if declared == observed:
        return observed
    return replace(
        declared,
        requests=_merge_resources(declared.requests, observed.requests),
        limits=_merge_resources(declared.limits, observed.limits),
        heap_bytes=max(declared.heap_bytes, observed.heap_bytes),  # A webhook may inject heap options.
        has_unknown_heap=declared.has_unknown_heap or observed.has_unknown_heap,
        other_requests=tuple(sorted(dict(observed.other_requests + declared.other_requests).items())),
    )


def _merge_resources(declared: Resources, observed: Resources) -> Resources:
    if observed == UNSET_RESOURCES:
        return declared
    return Resources(
        *(
            observed.get_amount(resource) if declared.get_amount(resource) is None else declared.get_amount(resource)
            for resource in RESOURCES
        )
    )


def _is_narrower_affinity(
    observed: tuple[NodeAffinityTerm, ...] | None, declared: tuple[NodeAffinityTerm, ...] | None
) -> bool:
    """Return whether each term of `observed` has all the requirements of some term of `declared`."""
    if observed is None or declared is None:
        return declared is None
    return all(
        any(
            {*observed_term.match_expressions, *observed_term.match_fields}
            >= {*declared_term.match_expressions, *declared_term.match_fields}
            for declared_term in declared
        )
        for observed_term in observed
    )
