"""Consolidation against an exact solver, on seeded random clusters."""

import pytest

from tests.support.consolidation import ClusterShape, RandomCluster, plan_nodes

MIXED_NODES = ClusterShape(node_sizes=((4000, 16), (8000, 16), (2000, 8), (4000, 32)))
LARGE_PODS = ClusterShape(
    millicores=(500, 900, 1300, 1700), memory_mib=(1024, 3000, 5000, 7000), utilization=0.55, replicas=(2, 4)
)
SMALL_PODS = ClusterShape(
    millicores=(50, 100, 200, 300, 400),
    memory_mib=(128, 256, 512),
    utilization=0.35,
    replicas=(2, 12),
    constrained_share=0.5,
)
FULL_NODES = ClusterShape(node_sizes=((4000, 8),), utilization=0.65, constrained_share=0, pinned_share=0)
# The solver needs minutes to prove some other seeds optimal.
SEEDS_BY_SHAPE = {
    ClusterShape(): (1, 5),
    MIXED_NODES: (0, 2, 4, 5),
    LARGE_PODS: (1, 4, 5),
    SMALL_PODS: (0, 1),
    FULL_NODES: range(6),
}


@pytest.mark.parametrize(
    "seeds_by_shape", [{MIXED_NODES: (0,), FULL_NODES: (1,)}, pytest.param(SEEDS_BY_SHAPE, marks=pytest.mark.extended)]
)
def test_plan_frees_nearly_as_many_nodes_as_solver(seeds_by_shape):
    results = []
    for shape, seeds in seeds_by_shape.items():
        for cluster in (RandomCluster(shape, seed) for seed in seeds):
            plan = plan_nodes(cluster.build_objects())
            cluster.assert_valid_plan(plan)
            results.append((len(plan.freed_nodes), len(plan.moves), *cluster.solve_exactly()))
    node_count, eviction_count, best_node_count, best_eviction_count = map(sum, zip(*results, strict=True))
    assert 0.95 * best_node_count <= node_count <= best_node_count
    assert eviction_count / node_count <= 1.15 * best_eviction_count / best_node_count
