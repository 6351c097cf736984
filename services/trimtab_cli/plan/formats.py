"""Renders a cluster plan or an outage simulation as tables or as JSON."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from trimtab.analysis.cluster_plan import ClusterPlan
from trimtab.analysis.outage_simulation import OutageResult, WorkloadImpact
from trimtab.api.codec import get_serialized_fields
from trimtab.api.objects import Pod, WorkloadId
from trimtab.api.records import SPREAD_PLUGIN, PodMove, Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.descheduling.strategy import PlannedMove, PlannedRemoval
from trimtab.formatting.text import escape_unprintable, render_table
from trimtab_console.formatters import format_count

_MAX_ITEMS_PER_CELL = 6
_KUBECTL_GAP_WIDTH = 3
_ENDED_POD_REFUSAL = Refusal(RefusalCode.NO_SURGE, "it has ended, and needs no replacement")


def format_json(result: ClusterPlan | OutageResult, missing_kinds: list[str], notes: list[str]) -> str:
    document = _serialize_plan(result) if isinstance(result, ClusterPlan) else _serialize_outage(result)
    document |= {"missing_kinds": missing_kinds, "notes": notes}
    return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"


def format_tables(result: ClusterPlan | OutageResult) -> str:
    return "\n".join(_render_plan(result) if isinstance(result, ClusterPlan) else _render_outage(result))


def _list_evictions(plan: ClusterPlan) -> list[PlannedMove | PlannedRemoval]:
    return [*plan.moves, *plan.removals]


def _serialize_workload(workload: WorkloadId) -> dict[str, Any]:
    return {"namespace": workload.namespace, "workload": workload.name, "kind": workload.kind}


def _get_surge_refusal(plan: ClusterPlan, pod: Pod) -> Refusal | None:
    return (plan.surge_refusals or {}).get((pod.namespace, pod.name), _ENDED_POD_REFUSAL)


def _serialize_procedure(plan: ClusterPlan, pod: Pod) -> dict[str, Any]:
    """Use the keys of an `Action`."""
    if plan.surge_refusals is None:
        return {}
    refusal = _get_surge_refusal(plan, pod)
    return {"surge": refusal is None, "surge_refusal": refusal.reason if refusal else ""}


def _serialize_plan(plan: ClusterPlan) -> dict[str, Any]:
    return {
        "violations": [
            get_serialized_fields(violation) | _serialize_workload(violation.workload) | {"moves": len(violation.moves)}
            for violation in plan.violations
        ],
        "moves": [
            _serialize_workload(move.workload)
            | get_serialized_fields(move.build_record())
            | _serialize_procedure(plan, move.pod)
            for move in _list_evictions(plan)
        ],
        "freed_nodes": plan.freed_nodes,
        "blocked": [
            _serialize_workload(workload) | get_serialized_fields(refusal) for workload, refusal in plan.refusals
        ],
    }


def _serialize_outage(outage: OutageResult) -> dict[str, Any]:
    return {
        "lose": {"key": outage.label_key, "value": outage.label_value, "nodes": outage.node_count},
        "workloads": [
            get_serialized_fields(impact) | _serialize_workload(impact.workload) | {"at_risk": impact.is_at_risk}
            for impact in outage.impacts
        ],
    }


def _render_plan(plan: ClusterPlan) -> Iterator[str]:
    if rows := [_build_violation_row(violation) for violation in plan.violations if violation.is_spread]:
        yield render_table([["VIOLATION", "KEY", "KIND", "SKEW/MAX", "PODS"], *rows], gap_width=_KUBECTL_GAP_WIDTH)
    if rows := [[str(item.workload), item.strategy, item.reason] for item in plan.violations if not item.is_spread]:
        yield render_table([["VIOLATION", "STRATEGY", "REASON"], *rows], gap_width=_KUBECTL_GAP_WIDTH)
    if moves := [move.build_record() for move in _list_evictions(plan)]:
        rows = [["MOVE", "POD", "FROM", "TO", "STRATEGY"]]
        rows += ([*_build_move_row(number, move), move.strategy] for number, move in enumerate(moves, start=1))
        if all(move.strategy == SPREAD_PLUGIN for move in moves):
            rows = [row[:-1] for row in rows]
        if plan.surge_refusals is not None:
            refusals = (_get_surge_refusal(plan, move.pod) for move in _list_evictions(plan))
            procedures = ["PROCEDURE", *(f"evict first: {item.reason}" if item else "surge" for item in refusals)]
            rows = [[*row, procedure] for row, procedure in zip(rows, procedures, strict=True)]
        yield render_table(rows, gap_width=_KUBECTL_GAP_WIDTH)
    if plan.refusals:
        yield render_table([["BLOCKED", "REASON"], *_build_refusal_rows(plan.refusals)], gap_width=_KUBECTL_GAP_WIDTH)
    totals = f"{format_count(len(plan.violations), 'violation')} in {format_count(plan.workload_count, 'workload')}"
    freed_text = f", which would free {format_count(len(plan.freed_nodes), 'node')}" if plan.freed_nodes else ""
    yield f"{totals}; {format_count(len(moves), 'move')}{freed_text}. Nothing was changed.\n"


def _build_violation_row(violation: Violation) -> list[str]:
    constraint_kind = "default" if violation.is_default_constraint else "hard" if violation.is_hard else "soft"
    return [
        str(violation.workload),
        violation.topology_key,
        constraint_kind,
        f"{violation.skew}/{violation.max_skew}",
        _format_pod_counts(violation.domain_pod_counts, violation.pending_pod_count),
    ]


def _build_move_row(number: int, move: PodMove) -> list[str]:
    target = "; ".join(
        " or ".join(domains[:2]) + " or another" * (len(domains) > 2) for domains in move.target_domains.values()
    )
    target = "(removed)" if move.is_removal else target
    return [str(number), f"{move.namespace}/{move.pod}", move.source_node, target + " (steered)" * move.is_steered]


def _build_refusal_rows(refusals: Sequence[tuple[WorkloadId, Refusal]]) -> Iterator[list[str]]:
    """Yield one row per workload and reason."""
    pod_names_by_reason: dict[tuple[WorkloadId, str], list[str]] = {}
    for workload, refusal in refusals:
        pod_names_by_reason.setdefault((workload, refusal.reason), []).extend(filter(None, [refusal.pod]))
    for (workload, reason), pod_names in pod_names_by_reason.items():
        yield [str(workload), f"{_join_truncated(pod_names, ', ')}: {reason}" if pod_names else reason]


def _render_outage(outage: OutageResult) -> Iterator[str]:
    rows = [
        [str(impact.workload), f"{impact.lost_pod_count} of {impact.pod_count}", "; ".join(_describe_risks(impact))]
        for impact in outage.impacts
        if impact.is_at_risk
    ]
    if rows:
        yield render_table([["AT RISK", "PODS LOST", "REASON"], *rows], gap_width=_KUBECTL_GAP_WIDTH)
    label = escape_unprintable(f"{outage.label_key}={outage.label_value}")
    lost_pod_count = sum(impact.lost_pod_count for impact in outage.impacts)
    losses = f"{format_count(outage.node_count, 'node')} and {format_count(lost_pod_count, 'pod')}"
    risk = f"{len(rows)} of the {format_count(len(outage.impacts), 'workload')} affected would be at risk"
    yield f"Losing {label} takes {losses}; {risk}. Nothing was changed.\n"


def _describe_risks(impact: WorkloadImpact) -> Iterator[str]:
    if impact.loses_all_pods:
        yield "loses every Ready pod"
    for pdb_name in impact.violated_pdbs:
        yield f"violates PDB {pdb_name}"
    for reason, pod_count in Counter(refusal.reason for refusal in impact.unschedulable_pods).items():
        yield f"{format_count(pod_count, 'pod')}: {reason}"


def _format_pod_counts(pod_counts: Mapping[str, int], pending_count: int) -> str:
    """Return `a=3 b=3 +1 Pending`. If the list must be truncated, the domains with the most pods come first."""
    items = pod_counts.items() if len(pod_counts) <= _MAX_ITEMS_PER_CELL else Counter(pod_counts).most_common()
    suffix = f" +{pending_count} Pending" if pending_count else ""
    return _join_truncated([f"{domain}={pod_count}" for domain, pod_count in items], " ") + suffix


def _join_truncated(items: Sequence[str], separator: str) -> str:
    return separator.join([*items[:_MAX_ITEMS_PER_CELL], *["..."] * (len(items) > _MAX_ITEMS_PER_CELL)])
