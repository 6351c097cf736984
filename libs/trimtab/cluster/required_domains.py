"""The required node affinity that admission gives the replacement of a node request."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from trimtab.api.annotations import REQUIRED_DOMAINS
from trimtab.api.objects import Pod, PodSpec


def encode_required_domains(domains: Mapping[str, Sequence[str]]) -> str:
    return msgspec.json.encode(domains).decode()


def remove_required_domains(pod: Pod) -> PodSpec:
    """Return the spec of `pod` without the requirements that its annotation lists."""
    if REQUIRED_DOMAINS not in pod.annotations or pod.spec.required_node_affinity is None:
        return pod.spec
    try:
        domains = msgspec.json.decode(pod.annotations[REQUIRED_DOMAINS], type=dict[str, set[str]])
    except (ValueError, RecursionError):
        return pod.spec
    terms = tuple(
        replace(
            term,
            match_expressions=tuple(
                requirement
                for requirement in term.match_expressions
                if requirement.operator != "In" or set(requirement.values) != domains.get(requirement.key)
            ),
        )
        for term in pod.spec.required_node_affinity
    )
    # A term is left empty only if the pod had no required affinity of its own.
    has_own_terms = any(term.match_expressions or term.match_fields for term in terms)
    return replace(pod.spec, required_node_affinity=terms if has_own_terms else None)
