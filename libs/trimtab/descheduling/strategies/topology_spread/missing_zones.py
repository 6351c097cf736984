"""Adds the violations that exist only because a zone has lost all its eligible nodes."""

from msgspec.structs import replace

from trimtab.api.labels import ZONE_LABEL
from trimtab.api.objects import WorkloadId
from trimtab.api.records import Violation
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.api.topics import get_record_address
from trimtab.descheduling.strategy import ViolationReport
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.missing_zones import MissingZoneSkew, list_missing_zone_skews


def add_missing_zones(cache: SchedulerCache, workload: WorkloadId, report: ViolationReport) -> ViolationReport:
    """Return `report`, with the missing zones of `workload` counted as empty. Its moves stay the same."""
    if not (missing_skews := list_missing_zone_skews(cache, workload)):
        return report
    violations = {get_record_address(violation): violation for violation in report.violations}
    worst_skews = {
        missing_skew.existing_skew.constraint.is_hard: missing_skew
        for missing_skew in sorted(missing_skews, key=lambda missing_skew: missing_skew.skew)
    }
    refusals = list(report.refusals)
    for missing_skew in worst_skews.values():
        violation = _build_violation(workload, missing_skew)
        refusals += violation.refusals
        if existing := violations.get(get_record_address(violation)):
            violation = replace(
                violation,
                pending_pod_count=existing.pending_pod_count,
                moves=existing.moves,
                refusals=(*existing.refusals, *violation.refusals),
            )
        violations[get_record_address(violation)] = violation
    return report._replace(violations=tuple(violations.values()), refusals=tuple(dict.fromkeys(refusals)))


def _build_violation(workload: WorkloadId, missing_skew: MissingZoneSkew) -> Violation:
    constraint, zones = missing_skew.existing_skew.constraint, missing_skew.missing_zones
    cause = f"{' and '.join(zones)} had an eligible node in the last 7 days, and none is left"
    remedy = "add a node there; --request-nodes asks the node autoscaler for one, if a pod may move and can surge"
    pod_counts = missing_skew.existing_skew.get_domain_pod_counts() | dict.fromkeys(zones, 0)
    return Violation(
        workload=workload,
        topology_key=ZONE_LABEL,
        is_hard=constraint.is_hard,
        max_skew=constraint.max_skew,
        skew=missing_skew.skew,
        domain_pod_counts=dict(sorted(pod_counts.items())),
        reason=f"skew on {ZONE_LABEL} is {missing_skew.skew}, over maxSkew {constraint.max_skew}: {cause}",
        is_default_constraint=constraint.is_default,
        refusals=(Refusal(RefusalCode.MISSING_ZONE, f"{cause}; {remedy}"),),
        missing_zones=zones,
    )
