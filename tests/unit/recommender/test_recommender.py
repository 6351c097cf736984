"""The recommender's policies, publishing, restarts and retention."""

import math

import pytest

from tests.support import api_builders
from tests.support.recommender_fixture import RecommenderFixture, build_vpa, build_web_objects
from trimtab.api.autoscaling import ContainerResourcePolicy
from trimtab.api.objects import Resources, WorkloadId
from trimtab.api.records import Recommendation, Tombstone, WorkloadBaseline
from trimtab.api.topics import Topic
from trimtab.cluster.selectors import build_selector
from trimtab.sizing.algorithm import UPDATE_METHOD_COLUMN, UpdateMethod
from trimtab.units import DAY_S, GIB, HOUR_S, MIB

ALGORITHMS = ["vpa", "adaptive"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_workload_without_vpa_gets_recommendation(algorithm):
    recommender = RecommenderFixture(*build_web_objects(), algorithm=algorithm)
    assert recommender.run_cycle() == []
    recommender.simulate_usage()
    assert recommender.get_recommendation().vpa_name == ""
    assert recommender.get_container_recommendation().target.memory_bytes >= 600 * MIB
    assert recommender.get_container_recommendation().recent_usage == Resources(500, 600 * MIB)


def test_stale_view_publishes_nothing():
    recommender = RecommenderFixture(*build_web_objects())
    recommender.simulate_usage()
    assert list(recommender.service.compute_decisions(recommender.now_s)) == []
    assert len(recommender.run_cycle()) == 1


def test_cold_start_is_split_into_calls_and_publishes_baselines_first(monkeypatch):
    monkeypatch.setattr("trimtab_recommender.service._MAX_WORKLOADS_PER_CALL", 2)
    recommender, apps = RecommenderFixture(), [f"app-{index}" for index in range(7)]
    for app in apps:
        vpa = build_vpa(app, target=WorkloadId("shop", "Deployment", app))
        recommender.put_objects(*api_builders.build_deployment("a1", app=app), vpa)
        recommender.send_sample(500, GIB, app=app)
    batches = [recommender.run_cycle()]
    while recommender.service.has_backlog:
        assert not recommender.service.is_idle(recommender.now_s)
        batches.append(recommender.run_cycle())
    assert max(map(len, batches)) == 2
    assert sorted(record.vpa_name for batch in batches for record in batch) == apps
    assert [type(body) for body in recommender.topic_records] == [WorkloadBaseline] * 7 + [Recommendation] * 7


def test_new_vpa_policy_applies_immediately():
    recommender = RecommenderFixture(*build_web_objects())
    recommender.simulate_usage(containers=("app", "proxy"))
    uncapped_target = recommender.get_recommendation().containers[0].target
    policies = (
        ContainerResourcePolicy("*", is_off=True),
        ContainerResourcePolicy("app", min_allowed=Resources(900, 0), max_allowed=Resources(0, 300 * MIB)),
    )
    recommender.put_objects(build_vpa(container_policies=policies, generation=3))
    assert (recommender.get_recommendation().vpa_name, recommender.get_recommendation().vpa_generation) == ("web", 3)
    assert (
        recommender.get_container_recommendation().target,
        recommender.get_container_recommendation().uncapped_target,
    ) == (
        Resources(900, 300 * MIB),
        uncapped_target,
    )


def test_controlled_resources_and_integer_cpu_are_applied():
    annotations = {"vpa-post-processor.kubernetes.io/app_integerCPU": "true"}
    recommender = RecommenderFixture(
        *build_web_objects(),
        build_vpa(
            container_policies=(ContainerResourcePolicy(controlled_resources=("cpu",)),), annotations=annotations
        ),
    )
    recommender.simulate_usage()
    assert recommender.get_container_recommendation().target == Resources(1000, None)


def test_disabled_container_does_not_share_pod_minimum():
    recommender = RecommenderFixture(
        *build_web_objects(), build_vpa(container_policies=(ContainerResourcePolicy("proxy", is_off=True),))
    )
    recommender.simulate_usage(1, MIB, containers=("app", "proxy"))
    assert recommender.get_container_recommendation().target == Resources(25, 250 * MIB)


def test_vpa_sets_oom_bump_ratio():
    recommender = RecommenderFixture(
        *build_web_objects(), build_vpa(container_policies=(ContainerResourcePolicy(oom_bump_ratio=3.0),))
    )
    recommender.send_oom_kill(GIB)
    assert 3 * GIB < recommender.get_container_recommendation().target.memory_bytes < 4 * GIB
    assert recommender.get_container_recommendation().oom_killed_s == recommender.now_s


@pytest.mark.parametrize(
    ("mode", "expected_method"),
    [("Off", UpdateMethod.MANUAL), ("Recreate", UpdateMethod.EVICTION), ("InPlace", UpdateMethod.IN_PLACE)],
)
def test_update_mode_sets_update_method(mode, expected_method):
    recommender = RecommenderFixture(*build_web_objects(), build_vpa(update_mode=mode))
    recommender.simulate_usage()
    recommender.run_cycle()
    assert recommender.service.model.tuning[UPDATE_METHOD_COLUMN][0] == expected_method


def test_algorithm_selected_by_vpa_inherits_history():
    recommender = RecommenderFixture(*build_web_objects(), algorithm="adaptive")
    recommender.simulate_usage(minutes=2 * 1440, interval_s=300)
    recommender.run_cycle()
    recommender.put_objects(build_vpa(recommender="vpa"))
    assert recommender.get_recommendation().algorithm == "vpa"
    assert 500 < recommender.get_container_recommendation().target.cpu_millicores < 700
    assert recommender.get_container_recommendation().upper_bound.cpu_millicores < 1500


@pytest.mark.parametrize("fields", [{"recommender": "someone-else"}, {"validation_error": "minReplicas is 0"}])
def test_external_or_invalid_vpa_is_ignored(fields):
    recommender = RecommenderFixture(*build_web_objects(), build_vpa(**fields))
    recommender.simulate_usage()
    assert recommender.get_recommendation().vpa_name == ""


def test_selector_recommendation_covers_all_workloads():
    api_objects = api_builders.build_deployment("a1", app="api")
    recommender = RecommenderFixture(
        *build_web_objects(), *api_objects, build_vpa("both", target=None, selector=build_selector())
    )
    recommender.simulate_usage(2000, 300 * MIB, app="api")
    recommender.simulate_usage(100, 2 * GIB)
    shared_target = recommender.get_container_recommendation(WorkloadId("shop", "Deployment", "api")).target
    assert shared_target.cpu_millicores > 2000 and shared_target.memory_bytes > 2 * GIB
    recommender.delete_objects(*api_objects)
    recommender.run_cycle()
    assert recommender.published.get_by_vpa("shop", "both").containers[0].target.cpu_millicores < 200


def test_selector_recommendation_is_kept_without_pods():
    objects = build_web_objects()
    recommender = RecommenderFixture(*objects, build_vpa(target=None, selector=build_selector(labels={"app": "web"})))
    recommender.simulate_usage()
    expected = recommender.get_recommendation()
    recommender.delete_objects(*objects[2:])
    assert recommender.get_recommendation() == expected


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_late_duplicate_oom_kill_counts_once(algorithm):
    recommenders = [RecommenderFixture(*build_web_objects(), algorithm=algorithm) for _ in range(2)]
    for delivery_count, recommender in enumerate(recommenders, start=1):
        recommender.simulate_usage(minutes=30)
        killed_s = recommender.now_s - 600
        recommender.send_oom_kill(GIB, killed_s=killed_s)
        recommender.simulate_usage(500, 1100 * MIB)
        recommender.restart()
        if delivery_count == 2:
            recommender.send_oom_kill(GIB, killed_s=killed_s)
    assert recommenders[0].get_container_recommendation() == recommenders[1].get_container_recommendation()
    assert recommenders[0].get_container_recommendation().target.memory_bytes > GIB


def test_recommendation_is_republished_after_topic_loss():
    recommender = RecommenderFixture(*build_web_objects())
    recommender.simulate_usage()
    expected = recommender.get_recommendation()
    recommender.service.on_records_lost(Topic.RECOMMENDATIONS)
    assert (recommender.run_cycle(), recommender.run_cycle()) == ([expected], [])


def test_steady_usage_is_rarely_republished():
    recommender = RecommenderFixture(*build_web_objects(), build_vpa(), algorithm="adaptive")
    recommender.simulate_usage(minutes=3 * 1440, interval_s=300)
    recommender.run_cycle()
    records = []
    for minute in range(120):
        recommender.simulate_usage(495 + minute % 10, (595 + minute % 7) * MIB)
        records += recommender.run_cycle()
    assert len(records) <= 2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_restart_publishes_nothing(algorithm):
    recommender = RecommenderFixture(*build_web_objects(), build_vpa(), algorithm=algorithm)
    recommender.simulate_usage(minutes=90)
    recommender.run_cycle()
    recommender.restart()
    assert recommender.run_cycle() == []


def test_switching_algorithms_preserves_history():
    control_recommender, switched_recommender = (
        RecommenderFixture(*build_web_objects()),
        RecommenderFixture(*build_web_objects()),
    )
    for recommender in (control_recommender, switched_recommender):
        recommender.simulate_usage(minutes=2 * 1440, interval_s=300)
    switched_recommender.restart("adaptive")
    assert switched_recommender.get_recommendation().algorithm == "adaptive"
    assert switched_recommender.get_container_recommendation().can_scale_down
    for recommender in (control_recommender, switched_recommender):
        recommender.simulate_usage(900, minutes=600, interval_s=300)
    switched_recommender.restart("vpa")
    assert switched_recommender.get_container_recommendation() == control_recommender.get_container_recommendation()


def test_invalid_samples_are_ignored():
    control_recommender, noisy_recommender = (
        RecommenderFixture(*build_web_objects()),
        RecommenderFixture(*build_web_objects()),
    )
    noisy_recommender.send_sample(9000, 9 * GIB, time_s=noisy_recommender.now_s + DAY_S)
    noisy_recommender.send_sample(9000, 9 * GIB, time_s=1.0)
    noisy_recommender.send_sample(math.nan, -5)
    noisy_recommender.send_sample(math.inf, math.nan, containers=("ghost",))
    for recommender in (control_recommender, noisy_recommender):
        recommender.simulate_usage(minutes=5)
    assert noisy_recommender.get_container_recommendation() == control_recommender.get_container_recommendation()


def test_recreated_workload_keeps_recommendation():
    recommender = RecommenderFixture(*build_web_objects())
    recommender.simulate_usage(minutes=30)
    expected = recommender.get_container_recommendation()
    recommender.delete_objects(*build_web_objects())
    assert [type(body) for body in recommender.run_cycle()] == [Tombstone]
    recommender.now_s += 60
    recommender.run_cycle()
    recommender.put_objects(*build_web_objects())
    assert recommender.get_container_recommendation() == expected


def test_removed_containers_and_workloads_expire():
    recommender = RecommenderFixture(*build_web_objects())
    recommender.simulate_usage(containers=("app", "old"))
    recommender.simulate_usage(minutes=120)
    assert recommender.get_container_recommendation().container == "app"
    recommender.delete_objects(*build_web_objects())
    recommender.now_s += 28 * DAY_S + HOUR_S
    recommender.run_cycle()
    assert not recommender.service.model.series.index_by_key and not recommender.service.model.instances.index_by_key


@pytest.mark.parametrize(("vpas", "absent_days"), [([], 27), ([build_vpa()], 40)])
def test_recreated_workload_keeps_memory_peak(vpas, absent_days):
    recommender = RecommenderFixture(*vpas, *build_web_objects(), algorithm="adaptive")
    recommender.simulate_usage(minutes=30)
    expected_peak = recommender.get_container_recommendation().peak_usage
    recommender.delete_objects(*build_web_objects())
    recommender.now_s += absent_days * DAY_S
    recommender.run_cycle()
    assert recommender.service.model.series.index_by_key
    recommender.put_objects(*build_web_objects())
    assert recommender.get_container_recommendation().peak_usage == expected_peak


def test_idle_workload_keeps_history():
    recommender = RecommenderFixture(*api_builders.build_deployment(""))
    recommender.simulate_usage(containers=("app", "injected"))
    recommender.now_s += 40 * DAY_S
    assert len(recommender.get_recommendation().containers) == 2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_rollouts_do_not_grow_state(algorithm):
    def get_state_bytes():
        model = recommender.service.model
        tables = [*model.get_series_tables().values(), *model.get_instance_tables().values()]
        return sum(array.nbytes for table in tables for array in table.save(len(table)).values())

    recommender, state_sizes = RecommenderFixture(*api_builders.build_deployment(""), algorithm=algorithm), []
    for rollout in range(1000):
        pod = api_builders.build_replica(f"web-{rollout}", "a1")
        recommender.put_objects(pod)
        recommender.simulate_usage(minutes=5, interval_s=300, pod=pod.name)
        recommender.delete_objects(pod)
        if rollout % 5 == 0:
            recommender.run_cycle()
            state_sizes.append(get_state_bytes())
    assert state_sizes[-1] <= 1.1 * state_sizes[2]
