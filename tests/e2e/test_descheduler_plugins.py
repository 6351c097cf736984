"""The descheduler's plugins on the real scheduler: `plan`, and then a live run, on clusters that are hard for them."""

import contextlib
import functools
import json
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

from tests.harness.api import is_ready
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.staging import create_cases
from tests.harness.strategy_cases import STRATEGY_CASES, build_policy_document
from tests.harness.waiting import wait_until
from tests.support.readiness_monitor import ReadinessMonitor

# The cases of one run share a process. These plugins classify every node, so each needs a run of its own.
NODE_PLUGINS = ("LowNodeUtilization", "HighNodeUtilization")


def get_run_name(case):
    return case.plugin.name if case.plugin.name in NODE_PLUGINS else "pod-plugins"


def build_run_policy(cases):
    if cases[0].plugin.name in NODE_PLUGINS:
        profiles = [cases[0].build_profile()]
    else:
        profiles = [case.build_profile(namespaces={"include": [case.namespace]}) for case in cases]
    return build_policy_document(*profiles, nodeSelector=f"case in ({','.join(case.name for case in cases)})")


def has_converged(cluster, case):
    return (
        len(cluster.audit.list_evictions(namespace=case.namespace)) >= case.expected_evictions
        and sum(spread := case.read_spread(cluster.api)) == sum(case.initial_spread)
        and case.is_expected_spread(spread)
        and all(map(is_ready, cluster.api.list_active_pods(case.namespace)))
    )


@pytest.fixture(scope="module")
def get_run(module_cluster, tmp_path_factory):
    """Return a function that executes the run of a name once, and returns what was planned and observed."""
    cluster = module_cluster

    @functools.cache
    def execute_run(run_name):
        cases = [case for case in STRATEGY_CASES.values() if get_run_name(case) == run_name]
        policy_path = tmp_path_factory.mktemp(run_name) / "policy.yaml"
        policy_path.write_text(yaml.safe_dump(build_run_policy(cases)))
        create_cases(cluster, *cases)
        for case in cases:
            cluster.kubelet.set_behaviour(case.namespace, ready_delay_s=0.5, stop_delay_s=0.3)
        plan = run_trimtab("plan", f"--kubeconfig={cluster.kubeconfig}", f"--policy={policy_path}", "-o", "json")
        assert plan.returncode == 0, plan.stderr
        flags = (f"--policy={policy_path}", "--settle=1s")
        with ReadinessMonitor(cluster.api) as monitor, TrimtabInstance(cluster, *flags) as trimtab:
            with contextlib.suppress(AssertionError):  # the tests report which case failed
                wait_until(lambda: all(has_converged(cluster, case) for case in cases), interval_s=0.5)
            time.sleep(3)  # allow time for any unnecessary eviction to occur
            logs = trimtab.format_logs()
        move_counts = Counter(move["namespace"] for move in json.loads(plan.stdout)["moves"])
        return SimpleNamespace(monitor=monitor, planned_move_counts=move_counts, logs=logs)

    return execute_run


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.extended] * (case.plugin.name in NODE_PLUGINS))
        for name, case in STRATEGY_CASES.items()
    ],
)
def test_cluster_gets_expected_evictions(module_cluster, get_run, case):
    run = get_run(get_run_name(case))
    print(run.logs)
    evictions = module_cluster.audit.list_calls(resource="pods/eviction", namespace=case.namespace)
    assert len(evictions) == run.planned_move_counts[case.namespace] == case.expected_evictions
    assert has_converged(module_cluster, case), case.read_spread(module_cluster.api)
    assert all(run.monitor.get_max_unavailable(case.namespace, workload.name) <= 1 for workload in case.workloads)
