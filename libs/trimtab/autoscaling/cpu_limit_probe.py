"""The higher CPU limit that measures the demand of a throttled container, whose usage cannot exceed its limit."""

from typing import NamedTuple

from trimtab.api.autoscaling import ContainerRecommendation
from trimtab.api.objects import Container

_STEP_FACTOR = 4
_MAX_STEP_MILLICORES = 4000  # A step that only doubles the limit may be larger.
# A busy loop uses any limit, so one period of throttling raises the limit by at most this factor.
_MAX_GROWTH_FACTOR = 16
_MIN_CEILING_MILLICORES = 1600
_SAME_LIMIT_TOLERANCE = 1.15


class CpuLimitProbe(NamedTuple):
    throttled_millicores: int  # The latest limit at which the container was throttled.
    limit_millicores: int  # The limit to try; 0 if there is none.
    max_limit_millicores: int  # The template's limit, `minAllowed` and the peak usage can override this.

    def is_applicable_to(self, container: Container) -> bool:
        """Return whether `container` still has the limit at which it was throttled."""
        return 0 < (container.limits.cpu_millicores or 0) <= self.throttled_millicores * _SAME_LIMIT_TOLERANCE

    def halve_step(self) -> "CpuLimitProbe":
        """Return a probe with half the increase, or with no limit to try if that would be 20% or less."""
        step_millicores = (self.limit_millicores - self.throttled_millicores) // 2
        is_significant = step_millicores > self.throttled_millicores // 5
        return self._replace(limit_millicores=self.throttled_millicores + step_millicores if is_significant else 0)


def build_cpu_limit_probe(recommendation: ContainerRecommendation) -> CpuLimitProbe | None:
    """Return the next probe, or `None` if `recommendation` reports no throttling."""
    if recommendation.throttled_millicores is None:
        return None
    first_limit, latest_limit = recommendation.throttled_millicores
    max_limit = max(first_limit * _MAX_GROWTH_FACTOR, _MIN_CEILING_MILLICORES)
    next_limit = min(latest_limit * _STEP_FACTOR, latest_limit + max(latest_limit, _MAX_STEP_MILLICORES))
    return CpuLimitProbe(latest_limit, next_limit, max_limit)
