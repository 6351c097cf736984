"""docker-compose.yml as parsed by Compose. Its commands run as local processes, with no Docker engine."""

import json
import subprocess

import pytest

from tests.harness.cases import CASES
from tests.harness.chart import ROOT
from tests.harness.kafka import generate_topic_prefix
from tests.harness.processes import Component, build_clean_environment, fetch_url, reserve_port
from tests.harness.product import SERVICES, TRIMTAB_EXECUTABLE
from tests.harness.programs import ensure_program
from tests.harness.staging import create_cases
from tests.harness.waiting import wait_until


def load_compose_services(*override_files, **variables):
    file_flags = [f"--file={name}" for name in ("docker-compose.yml", *override_files)]
    command = [ensure_program("docker-compose"), *file_flags, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=build_clean_environment() | variables))["services"]


class ComposeStack(Component):
    log_line_count = 15

    def __init__(self, services, kafka, s3, **env):
        self._services = {name: service for name, service in services.items() if "build" in service}
        self._substitutions = {"kafka:9092": kafka.address, "http://s3:8333": s3.endpoint}
        s3_credentials = services["s3"]["environment"]
        self._substitutions |= {s3_credentials["AWS_SECRET_ACCESS_KEY"]: s3.env["AWS_SECRET_ACCESS_KEY"]}
        self._substitutions |= {s3_credentials["AWS_ACCESS_KEY_ID"]: s3.env["AWS_ACCESS_KEY_ID"]}
        self._env = env | {"TRIMTAB_TOPIC_PREFIX": generate_topic_prefix()}
        self.urls = {}

    def open(self):
        for name, service in self._services.items():
            address = f"127.0.0.1:{reserve_port()}"
            self.urls[name] = url = f"http://{address}"
            mounts = {volume["target"]: volume["source"] for volume in service["volumes"]}
            substitutions = self._substitutions | mounts | {"0.0.0.0:8080": address}
            env = {key: substitutions.get(value, value) for key, value in service["environment"].items()} | self._env
            self.add_process(
                name,
                [TRIMTAB_EXECUTABLE, *service["command"]],
                env=env,
                readiness_probe=lambda url=url: fetch_url(f"{url}/readyz"),
            )
        self.start()

    def fetch_page(self, name, path="/metrics"):
        return fetch_url(self.urls[name] + path) or ""


def test_compose_defines_all_services_and_binds_loopback():
    services = load_compose_services()
    assert set(services) == {*SERVICES, "kafka", "s3"}
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", [])] == ["127.0.0.1"]


def test_stack_replays_example_recording(kafka, s3):
    with ComposeStack(load_compose_services(), kafka, s3, TRIMTAB_SNAPSHOT_INTERVAL="1s") as stack:
        wait_until(lambda: 'trimtab_records_total{topic="recommendations"}' in stack.fetch_page("recommender"))
        wait_until(lambda: "web" in stack.fetch_page("console", "/workloads"))
        wait_until(lambda: s3.store.list().collect(), description="a snapshot is in the store")


@pytest.mark.extended
def test_stack_with_kubeconfig_is_dry_run(cluster, kafka, s3):
    create_cases(cluster, CASES["a"])
    variables = {"CLUSTER_KUBECONFIG": str(cluster.kubeconfig), "CLUSTER_USER": "1000", "TRIMTAB_REBALANCE": "true"}
    with ComposeStack(
        load_compose_services("deploy/compose.cluster.yml", **variables), kafka, s3, TRIMTAB_SETTLE="1s"
    ) as stack:
        wait_until(lambda: 'phase="simulated"' in stack.fetch_page("evictor"))
    assert cluster.audit.list_writes() == []
