"""`trimtab run` and `trimtab record` as processes, on the real control plane."""

import json
import os
import signal

import pytest

from tests.harness import staging
from tests.harness.cases import CASES
from tests.harness.processes import ChildProcess, reserve_port
from tests.harness.product import TRIMTAB_EXECUTABLE, TrimtabInstance, run_trimtab
from tests.harness.waiting import wait_until
from trimtab.stream.recording import Recording


@pytest.fixture(scope="module")
def skewed_cluster(module_cluster):
    staging.create_cases(module_cluster, CASES["a"])
    return module_cluster


def test_interrupted_recording_is_complete_has_settings_and_writes_nothing(skewed_cluster, tmp_path):
    path = tmp_path / "cluster.jsonl.gz"
    command = [
        TRIMTAB_EXECUTABLE,
        "record",
        path,
        f"--kubeconfig={skewed_cluster.kubeconfig}",
        "--rebalance",
        "--settle=0s",
    ]
    process = ChildProcess("record", command, tmp_path, readiness_probe=lambda: '"ready"' in process.log)
    try:
        process.start()
        os.kill(process.pid, signal.SIGINT)
        assert process.wait() == 0
    finally:
        process.kill()
    assert not Recording(path).is_truncated
    assert not skewed_cluster.audit.list_writes(user="trimtab")
    replay_output = json.loads(run_trimtab("replay", path, "-o", "json").stdout)
    assert "intent" in [action["phase"] for action in replay_output["actions"]]


def test_missing_permissions_print_one_line(skewed_cluster, tmp_path):
    skewed_cluster.api.create(
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody", "namespace": "default"}}
    )
    kubeconfig = skewed_cluster.write_kubeconfig(skewed_cluster.create_token("nobody", "default"))
    result = run_trimtab("run", f"--kubeconfig={kubeconfig}", f"--store={tmp_path}", "--listen=127.0.0.1:0")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert "forbidden" in result.stderr.lower()


def test_dry_run_takes_no_lease_and_names_store_after_api_server(skewed_cluster, tmp_path):
    flags = ["--once", "--dry-run", "--rebalance", "--settle=0s", f"--listen=127.0.0.1:{reserve_port()}"]
    result = run_trimtab(
        "run", *flags, f"--kubeconfig={skewed_cluster.kubeconfig}", env={"XDG_STATE_HOME": str(tmp_path)}
    )
    assert result.returncode == 0, result.stderr
    assert "evict simulated" in [json.loads(line)["event"] for line in result.stderr.splitlines()]
    assert not skewed_cluster.audit.list_writes(user="trimtab")
    [store] = (tmp_path / "trimtab").iterdir()
    assert store.name.startswith("127.0.0.1-")


def test_one_embedded_instance_evicts_and_standby_takes_over(skewed_cluster):
    def filter_by_metric(metric_line, instances):
        return [instance for instance in instances if metric_line in (instance.fetch_path("/metrics") or "")]

    flags, leader_metric = (
        ("--rebalance", "--settle=0s", "--evictions-per-minute=1"),
        'trimtab_leader{component="evictor"} 1',
    )
    # Started together, since on a busy machine a startup could outlast the rate limit's window.
    with (
        TrimtabInstance(skewed_cluster, *flags, webhook=False, wait=False) as first_instance,
        TrimtabInstance(skewed_cluster, *flags, webhook=False, store=first_instance.store) as second_instance,
    ):
        first_instance.processes["trimtab"].wait_until_ready()
        [leader] = wait_until(
            lambda: filter_by_metric(
                'trimtab_predictions_total{outcome="verified"} 1', [first_instance, second_instance]
            )
        )
        standby = second_instance if leader is first_instance else first_instance
        assert wait_until(lambda: filter_by_metric(leader_metric, [standby, leader])) == [leader]
        assert leader.processes["trimtab"].stop() == 0
        wait_until(lambda: filter_by_metric(leader_metric, [standby]))
        # It has read its predecessor's eviction from the store, so the rate limit still applies.
        wait_until(lambda: filter_by_metric('trimtab_refusals_total{code="rate-limit"}', [standby]))
    assert len(skewed_cluster.audit.list_evictions()) == 1
