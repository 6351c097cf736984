"""Fixtures for the real components. tests/harness implements them."""

import os

import hypothesis
import pytest
import structlog

from tests.harness import processes
from tests.harness.programs import MissingProgramError

collect_ignore = ["node"]  # `make test-node` runs these.


def pytest_configure():
    # Generate the same examples on every run, and keep results independent of machine load.
    suppressed_checks = [hypothesis.HealthCheck.too_slow]
    hypothesis.settings.register_profile(
        "seeded", derandomize=True, deadline=None, suppress_health_check=suppressed_checks
    )
    hypothesis.settings.load_profile("seeded")
    clean_environment = processes.build_clean_environment()
    for name in os.environ.keys() - clean_environment.keys():
        del os.environ[name]
    os.environ.update(clean_environment)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgramError) and os.environ.get("CI") != "true":
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], str(call.excinfo.value))
    elif report.failed:
        report.sections += [
            (f"{type(component).__name__} logs", component.format_logs()) for component in processes.open_components
        ]
    return report


@pytest.fixture(autouse=True)
def reset_logging():
    """A command that runs in the test process sets the log level, which must not filter a later test's logs."""
    yield
    structlog.reset_defaults()


def _provide_control_plane():
    from tests.harness.control_plane import ControlPlane

    with ControlPlane() as cluster:
        yield cluster


cluster = pytest.fixture(_provide_control_plane, name="cluster")
"""A fresh control plane for one test."""
module_cluster = pytest.fixture(_provide_control_plane, name="module_cluster", scope="module")
"""One control plane for all the tests of a file, which must use separate namespaces."""


@pytest.fixture(scope="session")
def kafka():
    """A shared broker with an `address`. Use `generate_topic_prefix()`; to stop Kafka, start a `KafkaBroker`."""
    from tests.harness.kafka import provide_kafka

    with provide_kafka() as broker:
        yield broker


@pytest.fixture(scope="module")
def s3():
    from tests.harness.s3 import S3Server

    with S3Server() as server:
        yield server
