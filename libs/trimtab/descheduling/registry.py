"""The list of descheduling strategies. The gate and the topology service plan evictions only through it."""

from msgspec.structs import replace

from trimtab.api.objects import Pod
from trimtab.api.records import SPREAD_PLUGIN, Action
from trimtab.api.refusals import Refusal
from trimtab.cluster.view import ClusterView
from trimtab.descheduling.default_evictor import find_allowing_profiles
from trimtab.descheduling.policy import DeschedulerPolicy
from trimtab.descheduling.strategies.anti_affinity import AntiAffinityStrategy
from trimtab.descheduling.strategies.duplicates import DuplicatesStrategy
from trimtab.descheduling.strategies.failed_pods import FailedPodsStrategy
from trimtab.descheduling.strategies.node_affinity import NodeAffinityStrategy
from trimtab.descheduling.strategies.node_taints import NodeTaintsStrategy
from trimtab.descheduling.strategies.node_utilization.base import NodeStrategy, check_min_replicas
from trimtab.descheduling.strategies.node_utilization.high_utilization import HighUtilizationStrategy
from trimtab.descheduling.strategies.node_utilization.low_utilization import LowUtilizationStrategy
from trimtab.descheduling.strategies.pod_lifetime import PodLifeTimeStrategy
from trimtab.descheduling.strategies.restarts import RestartsStrategy
from trimtab.descheduling.strategies.topology_spread.strategy import TopologySpreadStrategy
from trimtab.descheduling.strategy import PodCheck, Strategy
from trimtab.scheduling.cache import SchedulerCache
from trimtab.scheduling.placement_predictor import PlacementPredictor
from trimtab.settings import Settings

# By the descheduler's plugin name, in order of precedence. A strategy that must evict a particular pod precedes those
# that can choose, since its move may resolve their violations too.
STRATEGY_TYPES: dict[str, type[Strategy]] = {
    strategy_type.name: strategy_type
    for strategy_type in (
        FailedPodsStrategy,
        NodeTaintsStrategy,
        NodeAffinityStrategy,
        AntiAffinityStrategy,
        RestartsStrategy,
        PodLifeTimeStrategy,
        DuplicatesStrategy,
        TopologySpreadStrategy,
        HighUtilizationStrategy,
        LowUtilizationStrategy,
    )
}


def build_strategies(
    predictor: PlacementPredictor,
    policy: DeschedulerPolicy | None,
    settings: Settings,
    check_pod: PodCheck = lambda pod: None,
) -> list[Strategy]:
    """Instantiate the enabled strategies, and make `predictor` apply their penalties to every replacement."""
    strategies = [
        strategy_type(predictor, policy, settings, check_pod)
        for strategy_type in STRATEGY_TYPES.values()
        if strategy_type.is_enabled(policy)
    ]
    predictor.penalty_functions = {
        strategy.name: strategy.compute_penalties
        for strategy in strategies
        if type(strategy).compute_penalties is not Strategy.compute_penalties
    }
    # Utilization decides only between nodes that serve every other strategy equally. LowNodeUtilization comes first,
    # since consolidation takes no node past its targets, and so cannot move the replacement there either.
    predictor.tie_breakers = [strategy.name for strategy in reversed(strategies) if isinstance(strategy, NodeStrategy)]
    return strategies


def verify_move_outcome(cache: SchedulerCache, action: Action, replacement: Pod) -> str | None:
    """Return the failure that the strategy of the move `action` finds in its scheduled `replacement`."""
    return STRATEGY_TYPES.get(action.strategy or SPREAD_PLUGIN, Strategy).verify_outcome(cache, action, replacement)


def check_move_without_surge(
    view: ClusterView, settings: Settings, policy: DeschedulerPolicy | None, strategy: str, pod: Pod, now_s: float
) -> Refusal | None:
    """Return the refusal of `pod` that only a surge lifts: `minReplicas`, or a PDB that needs every pod.

    A move does not record which profile planned it, so each one that allows the surge must also allow the eviction.
    `--min-replicas` limits only the node strategies.
    """
    if (policy := policy and policy.select_plugin(strategy)) is None:
        return None
    is_node_strategy = issubclass(STRATEGY_TYPES.get(strategy, object), NodeStrategy)
    if is_node_strategy and (refusal := check_min_replicas(view, settings, pod)):
        return refusal
    surge_profiles = find_allowing_profiles(view, policy, pod, now_s, is_surge=True)
    for profile in () if isinstance(surge_profiles, Refusal) else surge_profiles:
        if isinstance(
            result := find_allowing_profiles(view, replace(policy, profiles=(profile,)), pod, now_s), Refusal
        ):
            return result
    return None
