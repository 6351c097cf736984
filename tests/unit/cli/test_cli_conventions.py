"""Conventions of all commands: environment variables, kubectl's flags, exit codes and memory limits."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.cases import CASES
from tests.harness.dumps import build_dump
from tests.harness.processes import reserve_port
from tests.harness.product import TRIMTAB_EXECUTABLE
from tests.support.cli_runner import run_cli_in_process
from trimtab_cli.main import build_cli

RECORDING_PATH = Path(__file__).parents[2] / "replay/recordings/skewed-zones-v1.jsonl.gz"
CSV_HEADER, CSV_ROW = "time,workload,cpu_cores,memory_bytes\n", "1767900000,shop/web,1,1000000\n"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, /proc and RLIMIT_AS")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    (tmp_path / "dump.json").write_text(json.dumps(build_dump(CASES["a"])))
    (tmp_path / "usage.csv").write_text(CSV_HEADER + CSV_ROW)
    monkeypatch.chdir(tmp_path)


def test_flag_variables_exist_and_avoid_service_link_names():
    flags = [flag for command in build_cli().commands.values() for flag in command.params if flag.opts[0][0] == "-"]
    assert all(flag.envvar.startswith("TRIMTAB_") and flag.help for flag in flags)
    service_link_pattern = re.compile(r"TRIMTAB(_(CONSOLE|WEBHOOK|KAFKA|METRICS))?_(PORT|SERVICE_HOST|SERVICE_PORT)")
    assert [flag.envvar for flag in flags if service_link_pattern.match(flag.envvar)] == []


def test_version_and_short_help_flags_work():
    assert re.fullmatch(r"trimtab \d+\.\d+\.\d+\n", run_cli_in_process("--version").stdout)
    assert run_cli_in_process("plan", "-h") == run_cli_in_process("plan", "--help")


def test_all_namespaces_overrides_namespace_variable(monkeypatch):
    monkeypatch.setenv("TRIMTAB_NAMESPACE", "other")
    assert run_cli_in_process("plan", "dump.json", "--check").exit_code == 0
    assert run_cli_in_process("plan", "dump.json", "--check", "-A").exit_code == 1
    assert "shop/web" in run_cli_in_process("recommend", "usage.csv", "-A").stdout


def test_source_flag_overrides_conflicting_variable(monkeypatch):
    unreachable_url = f"http://127.0.0.1:{reserve_port()}"
    monkeypatch.setenv("TRIMTAB_PROMETHEUS", unreachable_url)
    monkeypatch.setenv("TRIMTAB_RECORDING", str(RECORDING_PATH))
    assert run_cli_in_process("recommend", "usage.csv").exit_code == 0
    assert "cannot reach a console" in run_cli_in_process("explain", "shop/web", "--server", unreachable_url).stderr


def test_policy_variable_conflicts_with_rebalance_flag(monkeypatch):
    monkeypatch.setenv("TRIMTAB_POLICY", "policy.yaml")
    assert "not both" in run_cli_in_process("replay", RECORDING_PATH, "--rebalance").stderr


def test_repeatable_flag_variable_splits_on_lines(monkeypatch):
    monkeypatch.setenv("TRIMTAB_PROMETHEUS_HEADER", "Authorization: Bearer dummy-secret\nX-Scope-OrgID: a")
    context = build_cli().commands["recommend"].make_context("recommend", [])
    assert list(context.params["prometheus_header"]) == ["Authorization: Bearer dummy-secret", "X-Scope-OrgID: a"]


def test_error_message_escapes_control_characters():
    assert "\x1b" not in run_cli_in_process("plan", "\x1b[2Jdump.json").stderr


def test_empty_recording_is_rejected():
    Path("empty.jsonl").write_text('{"format":"trimtab-recording","version":1}\n')
    assert run_cli_in_process("replay", "empty.jsonl") == (2, "", "trimtab: empty.jsonl holds no records\n")


def test_closed_pipe_exits_141_without_message():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as closed_pipe:
        result = subprocess.run([TRIMTAB_EXECUTABLE, "plan", "dump.json"], stdout=closed_pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")


@linux_only
def test_stdout_write_failure_prints_one_line_error():
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(
            [TRIMTAB_EXECUTABLE, "plan", "dump.json"], stdout=full_device, stderr=subprocess.PIPE, text=True
        )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "No space left" in result.stderr


@linux_only
def test_usage_file_exceeding_memory_is_rejected_without_abort():
    Path("large.csv").write_text(CSV_HEADER + CSV_ROW * 3_000_000)
    limited_script = """
import resource, trimtab.analysis.usage_files.reader, trimtab_cli.main, trimtab_cli.recommend.formats
current_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (current_bytes + 150 * 2**20,) * 2)
trimtab_cli.main.main()
"""
    result = subprocess.run(
        [sys.executable, "-c", limited_script, "recommend", "large.csv"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (2, "trimtab: large.csv is too large for the available memory\n")
