"""The schedulers that the model applies to: profiles of kube-scheduler, which differ only in their scoring strategy."""

from collections.abc import Iterable
from enum import StrEnum

from trimtab.errors import InvalidInputError


class ScoringStrategy(StrEnum):
    """The `scoringStrategy.type` of the NodeResourcesFit plugin."""

    LEAST_ALLOCATED = "LeastAllocated"
    MOST_ALLOCATED = "MostAllocated"


_DEFAULT_STRATEGIES = {
    "default-scheduler": ScoringStrategy.LEAST_ALLOCATED,
    # GKE's optimize-utilization autoscaling profile, which Autopilot uses, sets this name on new pods.
    "gke.io/optimize-utilization-scheduler": ScoringStrategy.MOST_ALLOCATED,
}


def parse_schedulers(declarations: Iterable[str]) -> dict[str, ScoringStrategy]:
    """Return the strategy by scheduler name: the defaults, overridden by the `NAME=STRATEGY` in `declarations`."""
    strategies: dict[str, ScoringStrategy] = {}
    for declaration in declarations:
        name, _, strategy = declaration.partition("=")
        if name.split() != [name] or strategy not in tuple(ScoringStrategy):
            expected_forms = " or ".join(f"NAME={choice}" for choice in ScoringStrategy)
            raise InvalidInputError(f"--scheduler {declaration!r} must be {expected_forms}")
        if strategies.setdefault(name, ScoringStrategy(strategy)) != strategy:
            raise InvalidInputError(f"--scheduler declares {name} as both {strategies[name]} and {strategy}")
    return _DEFAULT_STRATEGIES | strategies
