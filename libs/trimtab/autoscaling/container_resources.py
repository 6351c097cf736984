"""Computes the request and the limit of one container resource from its target."""

import math
from typing import NamedTuple

from trimtab.api.objects import Container, ResourceName
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.autoscaling.targets import MILLICORES_PER_CORE, ResourceTarget
from trimtab.cluster.limit_ranges import AllowedRange
from trimtab.cluster.pod_resources import MIN_CHANGE_FRACTION, RESOURCE_DISPLAY_NAMES, format_resource_amount
from trimtab.sizing.algorithm import Tuning
from trimtab.units import MIB

ROUNDING_UNITS = {"cpu": 1, "memory": MIB}
MEMORY_HEADROOM = 1.05  # A limit equal to the peak would be reached by the next peak.
NEAR_LIMIT_FRACTION = 0.9
_RAISED_LIMIT_PEAK_RATIO = 1.25
_RAISED_LIMIT_REQUEST_RATIO = 1.1
_HEAP_HEADROOM = 1.25
_MAX_GROWTH_WITHOUT_OOM_KILL = 2
PEAK_ROUNDING = 1.01  # Peaks are stored rounded up, so one that equals a limit can appear to exceed it.
# A typo such as `memory: 100m` gives a limit-to-request ratio of billions. These caps exceed any node, but are valid
# in a cgroup.
_MAX_LIMIT = {"cpu": 10**8, "memory": 2**50}


class ResourceSize(NamedTuple):
    request: int | None
    limit: int | None
    refusal: Refusal | None = None  # Why the request is not at the target, or the limit is below the peak.


def has_size_changed(previous: Container, current: Container, resource: ResourceName) -> bool:
    """Return whether the request or the limit of `resource` differs, by however little."""
    if previous.requests.get_amount(resource) != current.requests.get_amount(resource):
        return True
    return previous.limits.get_amount(resource) != current.limits.get_amount(resource)


def get_min_heap_limit(container: Container, limit_bytes: int) -> int:
    """Return how far a memory limit of `limit_bytes` may fall, given the heap that `container` declares."""
    if container.has_unknown_heap:
        return limit_bytes
    return min(limit_bytes, _round_up_amount("memory", container.heap_bytes * _HEAP_HEADROOM))


def compute_proportional_limit(request: int, basis: Container, resource: ResourceName) -> int:
    """Scale the limit of `basis` by the same factor that takes its request to `request`."""
    basis_request, basis_limit = basis.requests.get_amount(resource), basis.limits.get_amount(resource) or 0
    limit = basis_limit * request // basis_request if basis_request else basis_limit
    return max(request, min(limit, _MAX_LIMIT[resource]))


def compute_covering_limit(request: int, limit: int, resource: ResourceName) -> int:
    """Return `limit`, or if `request` exceeds it, a limit with enough headroom to keep the pod Burstable."""
    return limit if request <= limit else _round_up_amount(resource, request * _RAISED_LIMIT_REQUEST_RATIO)


class ResourceCalculator(NamedTuple):
    """Applies the request and limit rules to one resource of one container."""

    current: Container  # The running container; for a new pod, the same as `template`.
    template: Container
    resource: ResourceName
    target: ResourceTarget
    limit_range: AllowedRange
    is_guaranteed: bool
    is_in_place: bool

    def compute_size(self) -> ResourceSize:
        target, current_request, current_limit = self.target, self._current_request, self._current_limit
        if current_limit == 0:
            reason = f"{self._label} has a limit of 0, above which the API server accepts no request; remove the limit"
            return ResourceSize(current_request, current_limit, Refusal(RefusalCode.ZERO_LIMIT, reason))
        if target.skip_reason and target.skip_reason.code != RefusalCode.HPA:
            return ResourceSize(current_request, current_limit, target.skip_reason)
        request, refusal = self._compute_request()
        if current_limit is None:
            return ResourceSize(request, None, refusal)
        if request is None:
            return ResourceSize(None, current_limit, refusal)
        size = (
            self._fit_to_limit(request, current_limit)
            if target.policy.requests_only
            else self._compute_size_with_limit(request)
        )
        assert size.request is not None and size.limit is not None
        request, refusal = _raise_to_max_ratio(size.request, size.limit, self.limit_range), size.refusal or refusal
        if request != size.request:
            amount = self._format_amount(request)
            reason = f"a LimitRange's maxLimitRequestRatio keeps {self._label} at {amount} or more"
            refusal = Refusal(RefusalCode.LIMIT_RANGE, reason)
        return ResourceSize(request, size.limit, target.skip_reason or refusal)

    def _compute_request(self) -> tuple[int | None, Refusal | None]:
        target, template_request = self.target, self.template.requests.get_amount(self.resource)
        if target.skip_reason:
            # An HPA's target is a percentage of the template's request, so one that was lowered is restored.
            return self._current_request and max(self._current_request, template_request or 0), target.skip_reason
        request, refusal = target.amount, None
        if (target.recommendation.uncapped_target.get_amount(self.resource) or 0) > request:
            refusal = Refusal(
                RefusalCode.MAX_ALLOWED, f"maxAllowed keeps {self._label} at {self._format_amount(request)}"
            )
        if self.limit_range.minimum > request:
            request = self.limit_range.minimum
            refusal = Refusal(
                RefusalCode.LIMIT_RANGE, f"a LimitRange keeps {self._label} at {self._format_amount(request)} or more"
            )
        floor = min(template_request or 0, self._current_request or 0)  # A rollout, not a resize, raises running pods.
        if "requests" in target.raised_fields and floor > request:
            request, refusal = floor, self._build_floor_refusal()
        if target.floor and target.floor.amount > request:
            request, refusal = target.floor
        if not target.recommendation.can_scale_down and self._current_request:
            request = max(request, min(self._current_request, self._max_allowed or self._current_request))
        return request, refusal

    def _fit_to_limit(self, request: int, limit: int) -> ResourceSize:
        fitted_request = limit if self.is_guaranteed else min(request, limit)
        if fitted_request == request and not (self.resource == "memory" and self.target.measured.oom_killed_s):
            return ResourceSize(request, limit)
        relation = "at" if fitted_request > request else "within"
        remedy = "the pod is Guaranteed" if fitted_request > request else "raise the limit"
        reason = f"RequestsOnly keeps {self._label} {relation} its limit of {self._format_amount(limit)}; {remedy}"
        return ResourceSize(fitted_request, limit, Refusal(RefusalCode.REQUESTS_ONLY, reason))

    def _compute_size_with_limit(self, request: int) -> ResourceSize:
        preserves_ratio = self.target.preserves_ratio and not self.target.skip_reason
        peak = self.target.measured.peak_usage.get_amount(self.resource) or 0
        limit = self._compute_ratio_limit(request, peak) if preserves_ratio else self._compute_default_limit(request)
        limit, refusal = max(limit, self._compute_probe_limit(preserves_ratio)), None
        if self.is_guaranteed:
            limit = max(request, min(limit, self._max_allowed or limit))
        if (growth_cap := self._get_max_limit(request, preserves_ratio)) and limit > growth_cap[0]:
            limit, refusal = growth_cap
        minimum, minimum_refusal = self._get_min_limit(request, preserves_ratio)
        if limit < minimum or (self.is_guaranteed and limit == minimum > request):
            limit, refusal = minimum, minimum_refusal if self.is_guaranteed else refusal
        if self.is_guaranteed:
            limit = self._round_to_whole_cores(limit, request)
        if self.limit_range.maximum is not None and limit > self.limit_range.maximum:
            limit = max(minimum, self._round_down_to_whole_cores(self.limit_range.maximum))
            refusal = Refusal(
                RefusalCode.LIMIT_RANGE,
                f"a LimitRange keeps the limit on {self._label} at {self._format_amount(limit)} or less",
            )
            if preserves_ratio:
                proportional_request = (
                    limit * (self._ratio_basis.requests.get_amount(self.resource) or 0) // self._basis_limit
                )
                request = min(
                    request, max(proportional_request or request, self._min_allowed, self.limit_range.minimum)
                )
        return ResourceSize(limit if self.is_guaranteed else min(request, limit), limit, refusal)

    def _compute_ratio_limit(self, request: int, peak: int) -> int:
        limit = request if self.is_guaranteed else compute_proportional_limit(request, self._ratio_basis, self.resource)
        return self._cover_peak(limit, peak)

    def _compute_default_limit(self, request: int) -> int:
        """Keep the template's limit, else the current one, unless `request` or the peak needs a higher one."""
        peak = self._get_default_peak()
        covering_limit = self._cover_request(request)
        if self.resource == "memory":
            raised_limit = max(covering_limit, _round_up_amount("memory", peak * _RAISED_LIMIT_PEAK_RATIO))
            min_sufficient_limit = peak / NEAR_LIMIT_FRACTION
        else:
            # CPU use that reaches a limit does not show the demand above it; the CPU limit probe measures that.
            raised_limit, min_sufficient_limit = max(covering_limit, peak), peak / PEAK_ROUNDING
        if self._max_allowed and raised_limit > self._max_allowed:
            is_peak_allowed = peak <= self._max_allowed * PEAK_ROUNDING
            raised_limit = max(request, self._max_allowed if is_peak_allowed else self._cover_peak(0, peak))
        if self._template_limit >= max(request, min_sufficient_limit):
            return self._template_limit
        current_limit = self._current_limit or 0
        return min(current_limit, raised_limit) if current_limit >= max(request, min_sufficient_limit) else raised_limit

    def _get_default_peak(self) -> int:
        """Return the known peak, or the bump for the last OOM kill. Under an HPA only an OOM kill raises a limit."""
        measured, policy = self.target.measured, self.target.policy
        killed_limit = measured.oom_limit_bytes if self.resource == "memory" else 0
        if self.target.skip_reason and not killed_limit:
            return 0
        ratio = policy.oom_bump_ratio or Tuning.oom_bump_ratio
        min_bump = Tuning.oom_min_bump_bytes if policy.oom_min_bump_bytes is None else policy.oom_min_bump_bytes
        bumped_limit = killed_limit and int(max(killed_limit * ratio, killed_limit + min_bump))
        return max(measured.peak_usage.get_amount(self.resource) or 0, bumped_limit)

    def _cover_request(self, request: int) -> int:
        return request if self.is_guaranteed else _round_up_amount(self.resource, request * _RAISED_LIMIT_REQUEST_RATIO)

    def _cover_peak(self, limit: int, peak: int) -> int:
        if self.resource == "memory":
            return max(limit, _round_up_amount("memory", peak * MEMORY_HEADROOM))
        return peak if peak > limit * PEAK_ROUNDING else limit

    def _compute_probe_limit(self, preserves_ratio: bool) -> int:
        if self.target.cpu_limit_probe is None:
            return 0
        maximum = self._max_allowed or self.target.cpu_limit_probe.limit_millicores
        if preserves_ratio and self._max_allowed:
            maximum = compute_proportional_limit(maximum, self._ratio_basis, self.resource)
        return min(self.target.cpu_limit_probe.limit_millicores, maximum)

    def _get_max_limit(self, request: int, preserves_ratio: bool) -> tuple[int, Refusal | None] | None:
        """Bound the growth of a container whose usage follows its limit, such as a busy loop, a cache or a heap."""
        peak = self.target.measured.peak_usage.get_amount(self.resource) or 0
        if probe := self.target.cpu_limit_probe:
            maximum = max(
                probe.max_limit_millicores, int(peak / PEAK_ROUNDING), self._template_limit, self._min_allowed
            )
            if probe.throttled_millicores * (1 + MIN_CHANGE_FRACTION) < maximum:
                return maximum, None
            amount = self._format_amount(maximum)
            reason = f"{self._label} is throttled at every limit tried, so its limit stays at {amount}"
        elif self.resource == "memory" and peak:
            if (max_bytes := self._get_max_memory_limit(request, peak, preserves_ratio)) is None:
                return None
            maximum, amount = max_bytes, self._format_amount(max_bytes)
            reason = f"the limit on {self._label} rises no further than {amount} without an OOM kill"
        else:
            return None
        remedy = "if it needs more, raise the limit in the template"
        return maximum, Refusal(RefusalCode.GROWTH_CEILING, f"{reason}; {remedy}")

    def _get_max_memory_limit(self, request: int, peak: int, preserves_ratio: bool) -> int | None:
        target, current_limit = self.target, self._current_limit or 0
        proven_limit = max(self._template_limit, target.measured.oom_limit_bytes)
        maximum = max(proven_limit * _MAX_GROWTH_WITHOUT_OOM_KILL, self._min_allowed)
        if preserves_ratio:
            maximum = compute_proportional_limit(maximum, self._ratio_basis, self.resource)
        if peak > maximum * PEAK_ROUNDING:
            is_covered = peak <= current_limit * PEAK_ROUNDING
            # A short history far above the limit was not caused by that limit, so it gets the full target.
            if not is_covered and not target.recommendation.can_scale_down:
                return None
            maximum = current_limit if is_covered else self._cover_peak(0, peak)
        if target.recommendation is target.measured:
            return maximum
        # An external recommender's target is not capped.
        return max(maximum, self._compute_ratio_limit(request, 0) if preserves_ratio else self._cover_request(request))

    def _get_min_limit(self, request: int, preserves_ratio: bool) -> tuple[int, Refusal | None]:
        """Return the minimum limit, and the refusal to report if it also determines the request of a Guaranteed pod."""
        current_limit, template_limit = self._current_limit or 0, self._template_limit
        floors: list[tuple[int, Refusal | None]] = [(0, None)]
        if "limits" in self.target.raised_fields:
            floors.append((template_limit, self._build_floor_refusal()))
        if not preserves_ratio:
            amount = self._format_amount(template_limit)
            reason = f"the pod is Guaranteed, so {self._label} stays at its limit of {amount}"
            remedy = "set controlledValues to RequestsAndLimits to have both lowered"
            floors.append((template_limit, Refusal(RefusalCode.GUARANTEED, f"{reason}; {remedy}")))
        if self.resource == "memory":
            heap_limit = get_min_heap_limit(self.current, max(current_limit, template_limit))
            amount = self._format_amount(heap_limit)
            reason = f"the heap of container {self.current.name} keeps its memory at {amount} or more"
            floors.append((heap_limit, Refusal(RefusalCode.HEAP, reason)))
            if self.is_in_place and "memory" not in self.current.restart_on_resize:
                reason = f"the limit on {self._label} is never lowered in place; the next pod gets the lower size"
                floors.append((current_limit, Refusal(RefusalCode.RUNNING_LIMIT, reason)))
        if self.target.skip_reason or (
            not self.target.recommendation.can_scale_down and request >= (self._current_request or 0)
        ):
            floors.append((current_limit, None))
        return max(floors, key=lambda floor: floor[0])

    def _round_to_whole_cores(self, amount: int, request: int) -> int:
        """Keep whole cores if the template or `request` has them, since the static CPU manager pins only those."""
        if self.resource != "cpu" or (self._template_limit % MILLICORES_PER_CORE and request % MILLICORES_PER_CORE):
            return amount
        rounded_amount = math.ceil(amount / MILLICORES_PER_CORE) * MILLICORES_PER_CORE
        is_over_maximum = self._max_allowed and rounded_amount > max(self._max_allowed, amount)
        return self._round_down_to_whole_cores(amount) if is_over_maximum else rounded_amount

    def _round_down_to_whole_cores(self, amount: int) -> int:
        if self.resource != "cpu" or not self.is_guaranteed or self._template_limit % MILLICORES_PER_CORE:
            return amount
        return max(amount // MILLICORES_PER_CORE, 1) * MILLICORES_PER_CORE

    def _build_floor_refusal(self) -> Refusal:
        return Refusal(
            RefusalCode.TEMPLATE_RAISED, f"{self._label} was raised in the template, which is a floor for 7 days"
        )

    def _format_amount(self, amount: int) -> str:
        return format_resource_amount(self.resource, amount)

    @property
    def _label(self) -> str:
        return f"the {RESOURCE_DISPLAY_NAMES[self.resource]} of container {self.current.name}"

    @property
    def _current_request(self) -> int | None:
        return self.current.requests.get_amount(self.resource)

    @property
    def _current_limit(self) -> int | None:
        return self.current.limits.get_amount(self.resource)

    @property
    def _template_limit(self) -> int:
        return self.template.limits.get_amount(self.resource) or self._current_limit or 0

    @property
    def _min_allowed(self) -> int:
        return self.target.policy.min_allowed.get_amount(self.resource) or 0

    @property
    def _max_allowed(self) -> int | None:
        return self.target.policy.max_allowed.get_amount(self.resource)

    @property
    def _ratio_basis(self) -> Container:
        """The template gives the ratio, so that a limit raised for a peak does not keep growing with its request."""
        return (
            self.template if self.template.limits.get_amount(self.resource) and not self.is_guaranteed else self.current
        )

    @property
    def _basis_limit(self) -> int:
        return self._ratio_basis.limits.get_amount(self.resource) or 1


def _round_up_amount(resource: ResourceName, amount: float) -> int:
    unit = ROUNDING_UNITS[resource]
    return math.ceil(round(amount / unit, 6)) * unit


def _raise_to_max_ratio(request: int, limit: int, limit_range: AllowedRange) -> int:
    if limit_range.max_ratio is None or limit_range.max_ratio < 1 or not limit_range.is_over_max_ratio(request, limit):
        return request
    minimum = math.ceil(limit / limit_range.max_ratio)
    return min(limit, minimum + limit_range.is_over_max_ratio(minimum, limit))
