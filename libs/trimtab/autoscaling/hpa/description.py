"""Describes plans and their progress, for `recommend`, the console and the status of a VPA object."""

from trimtab.api.hpa import CpuRequests, HpaAlternative, HpaPlan, HpaScaling, HpaSizing
from trimtab.units import append_core_unit, format_cpu

_BOUND_DESCRIPTIONS = {
    "peak": "a smaller request would not fit the known peak in half of maxReplicas",
    "idle": "a smaller request would keep idle pods near the HPA's target",
    "startup": "a smaller request would not cover a pod's start-up",
    "maximum": "a CPU limit or maximum keeps the request too low for the known peak, so raise it or maxReplicas",
}


def describe_plan(plan: HpaPlan) -> list[str]:
    """Return clauses on the replica count, the capacity at `maxReplicas`, the binding rule and any alternative."""
    replicas, capacity = f"{plan.mean_replicas:.1f}", _format_cores(plan.capacity_millicores)
    if plan.original_capacity_millicores is not None:
        replicas = f"from {plan.original_mean_replicas:.1f} to {replicas}"
        capacity = f"from {_format_cores(plan.original_capacity_millicores)} to {capacity}"
    clauses = [
        f"mean replicas {replicas}",
        f"CPU capacity at maxReplicas ({plan.scaling.max_replicas}) {capacity} cores, "
        f"for a known peak of {append_core_unit(_format_cores(plan.peak_millicores))}",
        _BOUND_DESCRIPTIONS.get(plan.limited_by),
        plan.alternative and describe_alternative(plan.scaling, plan.alternative),
    ]
    return [clause for clause in clauses if clause]


def describe_alternative(scaling: HpaScaling, alternative: HpaAlternative) -> str:
    changes = []
    if alternative.scaling.cpu_targets != scaling.cpu_targets:
        changes.append(f"a CPU target of {min(percent for _, percent in alternative.scaling.cpu_targets)}%")
    if alternative.scaling.min_replicas != scaling.min_replicas:
        changes.append(f"minReplicas {alternative.scaling.min_replicas}")
    return f"an HPA with {' and '.join(changes)} would save another {alternative.saving_percent}%"


def describe_progress(sizing: HpaSizing) -> str:
    """Return a clause on the phase of `sizing`."""
    if sizing.step:
        activity = "resizing pods" if sizing.step.applied_s is None else "verifying the replica count"
        return (
            f"{activity} after a step from {format_requests(sizing.step.previous_requests)} to "
            f"{format_requests(sizing.requests)}, with at most {sizing.step.predicted_replicas} replicas predicted"
        )
    if sizing.phase in ("raised", "reverted"):
        return f"CPU requests were {sizing.phase} to {format_requests(sizing.requests)}, since {sizing.detail}"
    if sizing.phase == "waiting":
        return f"CPU requests do not change, since {sizing.detail}"
    return f"CPU requests are {format_requests(sizing.requests)}, as planned"


def format_requests(requests: CpuRequests) -> str:
    if len(requests) == 1:
        return append_core_unit(format_cpu(*requests.values()))
    return " + ".join(f"{append_core_unit(format_cpu(amount))} ({name})" for name, amount in requests.items())


def _format_cores(millicores: int) -> str:
    return f"{millicores / 1000:g}"
