"""Whether the replacement of an evicted pod would be created, and would have enough memory."""

from collections.abc import Iterable

from msgspec.structs import replace

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.objects import Pod
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.container_resources import PEAK_ROUNDING
from trimtab.cluster.limit_ranges import apply_limit_range_defaults, check_limit_ranges, list_limit_ranges
from trimtab.cluster.pod_resources import format_resource_amount, get_containers_by_name, get_running_spec
from trimtab.cluster.resource_quotas import QuotaEvaluator
from trimtab.cluster.view import ClusterView


def check_replacement_quota(view: ClusterView, victim: Pod, replacement: Pod) -> Refusal | None:
    """Refuse if a ResourceQuota or a LimitRange would reject `replacement`, even after `victim` is deleted."""
    namespace = view.get_namespace(victim.namespace)
    limit_ranges = list_limit_ranges(namespace)
    spec = apply_limit_range_defaults(replacement.spec, limit_ranges) if limit_ranges else replacement.spec
    refusal = check_limit_ranges(spec, limit_ranges) or QuotaEvaluator(namespace, victim).check_spec(spec)
    return refusal and replace(refusal, pod=victim.name)


def check_replacement_memory(
    victim: Pod, replacement: Pod, measurements: Iterable[ContainerRecommendation]
) -> Refusal | None:
    """Refuse if `replacement` has a memory limit below both that of `victim` and the usage in `measurements`.

    A replacement that admission does not size loses a raised limit, which the workload may still need.
    """
    running_containers = get_containers_by_name(get_running_spec(victim))
    replacement_containers = get_containers_by_name(replacement.spec)
    for measured in measurements:
        name = measured.container
        if name not in running_containers or name not in replacement_containers:
            continue
        peak_bytes = int((measured.peak_usage.memory_bytes or 0) / PEAK_ROUNDING)
        required_bytes = max(peak_bytes, measured.recent_usage.memory_bytes or 0, measured.oom_limit_bytes + 1)
        limit = replacement_containers[name].limits.memory_bytes
        if limit and limit < min(required_bytes, running_containers[name].limits.memory_bytes or required_bytes):
            reason = (
                f"the memory limit of container {name} would fall to {format_resource_amount('memory', limit)}, "
                f"and it needs {format_resource_amount('memory', required_bytes)}"
            )
            return Refusal(RefusalCode.LIMIT_BELOW_USAGE, reason, victim.name)
    return None
