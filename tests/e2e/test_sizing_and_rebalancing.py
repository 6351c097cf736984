"""All services with the real scheduler: embedded for every skewed cluster, and one process per service on Kafka."""

import contextlib
import dataclasses
import json
import time
from types import SimpleNamespace

import pytest
import yaml

from tests.harness import objects
from tests.harness.api import is_ready
from tests.harness.cases import CASES
from tests.harness.control_plane import ControlPlane
from tests.harness.product import TrimtabInstance, run_trimtab
from tests.harness.staging import create_cases
from tests.harness.waiting import wait_until
from tests.support.cluster_operations import get_requests, install_crds
from tests.support.readiness_monitor import ReadinessMonitor
from trimtab.units import MIB, parse_amount, parse_millicores

# Skewed cases whose six pods are also undersized: a hard constraint, a soft one, and a soft one that needs steering.
UNDERSIZED_CASES = [dataclasses.replace(CASES[name], name=f"sized-{name}") for name in ("a", "a-soft", "e-330")]
KAFKA_CASE_NAMES = ("a", "a-soft", "b", "d-hard", "e-330")


def are_all_pods_ready(api, case):
    return all(map(is_ready, api.list_active_pods(case.namespace, "app=web")))


def has_converged(api, case):
    """Check the spread as well as readiness: between an eviction and its replacement, all pods are Ready too."""
    return case.is_expected_spread(case.read_spread(api)) and are_all_pods_ready(api, case)


@contextlib.contextmanager
def run_cases(directory, case_names, kafka=None):
    cases = [CASES[name] for name in case_names]
    policy_path = directory / "policy.yaml"
    policy_path.write_text(yaml.safe_dump(objects.build_descheduler_policy()))
    with ControlPlane() as cluster:
        install_crds(cluster)
        cluster.metrics.install()
        create_cases(cluster, *cases, *UNDERSIZED_CASES)
        for case in UNDERSIZED_CASES:
            cluster.metrics.set_usage(case.namespace, "web", cpu="250m", memory="400Mi")
            cluster.api.create(objects.build_vpa("web", case.namespace))
        for case in [*cases, *UNDERSIZED_CASES]:
            cluster.kubelet.set_behaviour(case.namespace, ready_delay_s=0.5, stop_delay_s=0.3)
        expected_eviction_count = sum(case.expected_evictions for case in cases) + 6 * len(UNDERSIZED_CASES)
        flags = (f"--policy={policy_path}", "--settle=2s", "--evictions-per-minute=200", "--metrics-interval=1s")
        with ReadinessMonitor(cluster.api) as monitor, TrimtabInstance(cluster, *flags, kafka=kafka) as trimtab:
            with contextlib.suppress(AssertionError):  # the tests report which case failed
                wait_until(lambda: len(cluster.audit.list_evictions()) >= expected_eviction_count, 120, interval_s=0.5)
                wait_until(
                    lambda: all(has_converged(cluster.api, case) for case in [*cases, *UNDERSIZED_CASES]),
                    interval_s=0.5,
                )
            time.sleep(5)  # allow time for any unnecessary eviction to occur
            yield SimpleNamespace(cluster=cluster, monitor=monitor, trimtab=trimtab)


@pytest.fixture(scope="class")
def embedded_run(tmp_path_factory):
    with run_cases(tmp_path_factory.mktemp("embedded"), CASES) as run:
        yield run


@pytest.fixture(scope="class")
def kafka_run(tmp_path_factory, kafka):
    with run_cases(tmp_path_factory.mktemp("kafka"), KAFKA_CASE_NAMES, kafka) as run:
        yield run


def assert_converged(run, case, expected_eviction_count):
    api = run.cluster.api
    pods = api.list_active_pods(case.namespace, "app=web")
    assert (
        len(run.cluster.audit.list_calls(resource="pods/eviction", namespace=case.namespace)) == expected_eviction_count
    )
    assert case.is_expected_spread(case.read_spread(api))
    assert are_all_pods_ready(api, case)
    assert run.monitor.get_max_unavailable(case.namespace) <= max(1, len(pods) // 10)


def assert_sized_and_spread(run, case):
    assert_converged(run, case, 6)
    for pod in run.cluster.api.list_active_pods(case.namespace, "app=web"):
        requests = get_requests(pod)
        assert 250 <= parse_millicores(requests["cpu"]) <= 400
        assert 400 * MIB <= parse_amount(requests["memory"]) <= 600 * MIB


def assert_report_matches_audit_log(run, *source_flags):
    report = json.loads(run_trimtab("report", *source_flags, "-o", "json").stdout)
    for namespace, totals in report["namespaces"].items():
        assert totals["evictions"] == len(run.cluster.audit.list_calls(resource="pods/eviction", namespace=namespace))
    assert report["totals"]["evictions"] == len(run.cluster.audit.list_evictions())
    pods = [pod for case in UNDERSIZED_CASES for pod in run.cluster.api.list_active_pods(case.namespace, "app=web")]
    cpu, totals = report["forecast"]["cpu_millicores"], report["namespaces"][UNDERSIZED_CASES[0].namespace]
    assert cpu["planned"] == cpu["current"] >= sum(parse_millicores(get_requests(pod)["cpu"]) for pod in pods)
    assert totals["original_cpu_millicores"] < totals["actual_cpu_millicores"]


class TestEmbedded:
    @pytest.mark.parametrize("name", CASES)
    def test_skewed_cluster_gets_expected_evictions(self, embedded_run, name):
        assert_converged(embedded_run, CASES[name], CASES[name].expected_evictions)

    @pytest.mark.parametrize("case", UNDERSIZED_CASES, ids=lambda case: case.name)
    def test_undersized_skewed_pods_are_evicted_once_each(self, embedded_run, case):
        assert_sized_and_spread(embedded_run, case)

    def test_report_matches_audit_log(self, embedded_run):
        assert_report_matches_audit_log(embedded_run, f"--server={embedded_run.trimtab.url}")


class TestOnKafka:
    @pytest.mark.parametrize("name", KAFKA_CASE_NAMES)
    def test_skewed_cluster_gets_expected_evictions(self, kafka_run, name):
        assert_converged(kafka_run, CASES[name], CASES[name].expected_evictions)

    @pytest.mark.parametrize("case", UNDERSIZED_CASES, ids=lambda case: case.name)
    def test_undersized_skewed_pods_are_evicted_once_each(self, kafka_run, case):
        assert_sized_and_spread(kafka_run, case)

    def test_report_matches_audit_log(self, kafka_run, kafka):
        prefix_flag = f"--topic-prefix={kafka_run.trimtab.topic_prefix}"
        assert_report_matches_audit_log(kafka_run, f"--kafka={kafka.address}", prefix_flag)
