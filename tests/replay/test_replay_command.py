"""`trimtab replay`, on a recording in format 1 that later releases must still read."""

import gzip
import json
from pathlib import Path

import pytest

from tests.harness.processes import ChildProcess, fetch_url, reserve_port
from tests.harness.product import TRIMTAB_EXECUTABLE
from tests.support.cli_runner import run_cli_in_process

RECORDING_PATH = Path(__file__).with_name("recordings") / "skewed-zones-v1.jsonl.gz"
RECORDING_BYTES = gzip.decompress(RECORDING_PATH.read_bytes())


def replay_to_json(path, *flags):
    result = run_cli_in_process("replay", path, "-o", "json", *flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_replay_reproduces_recorded_evictions(replay):
    collector = replay(RECORDING_PATH.name)
    assert [action.pod[-5:] for action in collector.actions if action.phase == "verified"] == ["5mqml", "qwms2"]
    assert sorted(collector.violations[0].domain_pod_counts.values()) == [0, 3, 3]


def test_json_lists_recommendations_violations_and_actions():
    document = replay_to_json(RECORDING_PATH)
    assert document["recommendations"]["case-a/web"]["app"].keys() == {"target", "lowerBound", "upperBound"}
    assert document["recommendations"]["case-a/web"]["app"]["target"]["cpu_millicores"] >= 40
    assert {
        (violation["namespace"], violation["workload"], violation["skew"]) for violation in document["violations"]
    } == {
        ("case-a", "web", 3),
        ("case-a", "web", 2),
    }
    assert [action["phase"] for action in document["actions"]].count("intent") == 2


def test_summary_lists_usage_violation_evictions_and_refusal():
    summary = run_cli_in_process("replay", RECORDING_PATH).stdout
    for expected_text in (
        "MEAN USAGE",
        "3/3/0 by zone",
        "evict web-6675768bc6-5mqml from",
        "blocked: do not evict",
        "2 pods to evict",
    ):
        assert expected_text in summary


def test_policy_flag_overrides_recorded_policy(tmp_path):
    (tmp_path / "policy.yaml").write_text("apiVersion: descheduler/v1alpha2\nkind: DeschedulerPolicy\nprofiles: []\n")
    document = replay_to_json(RECORDING_PATH, "--policy", tmp_path / "policy.yaml")
    assert document["violations"]
    assert "intent" not in [action["phase"] for action in document["actions"]]


@pytest.mark.parametrize(
    "content",
    [
        RECORDING_BYTES,
        RECORDING_BYTES.replace(b"\n", b"\r\n\r\n"),
        RECORDING_BYTES.decode().encode("utf-16"),
        b"\xef\xbb\xbf" + RECORDING_BYTES.rstrip(),
    ],
    ids=["plain", "blank lines and CRLF", "UTF-16", "byte-order mark and no last newline"],
)
def test_result_is_independent_of_encoding_and_line_endings(tmp_path, content):
    (tmp_path / "recording").write_bytes(content)
    assert run_cli_in_process("replay", tmp_path / "recording") == run_cli_in_process("replay", RECORDING_PATH)


@pytest.mark.parametrize(
    "content", [RECORDING_BYTES[:-50], gzip.compress(RECORDING_BYTES)[:-60]], ids=["plain", "gzip"]
)
def test_truncated_recording_replays_with_warning(tmp_path, content):
    (tmp_path / "recording").write_bytes(content)
    result = run_cli_in_process("replay", tmp_path / "recording")
    assert (result.exit_code, "2 pods to evict" in result.stdout, "is truncated" in result.stderr) == (0, True, True)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"", "is not a recording"),
        (b'{"kind": "List", "items": []}', "is not a recording"),
        (RECORDING_BYTES.replace(b'"version":1', b'"version":2', 1), "has recording format 2"),
        (RECORDING_BYTES.replace(b'"partitions":1', b'"partitions":0', 1), "names 0 partitions"),
        (RECORDING_BYTES.replace(b'"policy":null', b'"policy":"["', 1), "the recorded policy"),
        (RECORDING_BYTES.replace(b"\n", b"\n{oops\n", 1), "line 2: not a Trimtab record"),
        (RECORDING_BYTES.replace(b'\n{"version":1', b'\n{"version":7', 1), "line 2: the record has version 7"),
        (RECORDING_BYTES.replace(b'"time_s":1', b'"time_s":1001', 1), "is not a time in Unix seconds"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_malformed_recording_prints_one_line_error(tmp_path, content, expected_error):
    (tmp_path / "recording").write_bytes(content)
    result = run_cli_in_process("replay", tmp_path / "recording", "-o", "json")
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert expected_error in result.stderr


def test_serve_runs_console_until_signal(tmp_path):
    listen_address = f"127.0.0.1:{reserve_port()}"
    command = [TRIMTAB_EXECUTABLE, "replay", RECORDING_PATH, "--serve", f"--listen={listen_address}"]
    process = ChildProcess(
        "replay", command, tmp_path, readiness_probe=lambda: fetch_url(f"http://{listen_address}/readyz")
    )
    try:
        process.start()
        assert "5mqml" in fetch_url(f"http://{listen_address}/api/workloads/case-a/web", 60)
        assert process.stop() == 0
    finally:
        process.kill()
