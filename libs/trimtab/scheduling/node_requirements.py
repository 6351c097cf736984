"""The node label requirements of a pod's affinity and volumes."""

from collections.abc import Iterable, Iterator

from trimtab.api.labels import HOSTNAME_LABEL
from trimtab.api.objects import NodeAffinityTerm, Pod, SelectorRequirement
from trimtab.cluster.view import ClusterView
from trimtab.scheduling.plugins.volume_binding import get_volume_node_affinities, has_shared_attachment


def is_tied_to_existing_nodes(view: ClusterView, pod: Pod) -> bool:
    """Return whether the affinity or a volume of `pod` rules out any node added later, even an identical one."""
    spec = pod.spec
    requirements = (
        *spec.node_selector,
        *get_term_requirements(spec.required_node_affinity or ()),
        *get_volume_requirements(view, pod),
    )
    # CSI drivers of local volumes use their own label keys, with the node's name as the value.
    selects_node_by_name = any(
        requirement.operator == "In"
        and (requirement.key == HOSTNAME_LABEL or any(value in view.nodes for value in requirement.values))
        for requirement in requirements
    )
    requires_colocation = any(
        term.topology_key == HOSTNAME_LABEL and not (term.is_anti_affinity or term.weight)
        for term in spec.pod_affinity_terms
    )
    return selects_node_by_name or requires_colocation or has_shared_attachment(view, pod)


def get_volume_requirements(view: ClusterView, pod: Pod) -> Iterator[SelectorRequirement]:
    for terms in get_volume_node_affinities(view, pod):
        yield from get_term_requirements(terms)


def get_term_requirements(terms: Iterable[NodeAffinityTerm]) -> Iterator[SelectorRequirement]:
    return (requirement for term in terms for requirement in (*term.match_expressions, *term.match_fields))
