"""The chart's alert rules and dashboard, and the CI workflow, checked with their own tools."""

import json
import re
import subprocess
from pathlib import Path

import yaml
from prometheus_client import REGISTRY

import trimtab.telemetry  # noqa: F401
from tests.harness.chart import CHART_DIRECTORY, ROOT, render_chart
from tests.harness.programs import ensure_program, ensure_promtool

ALERTS_PATH, DASHBOARD_PATH = CHART_DIRECTORY / "files/alerts.yaml", CHART_DIRECTORY / "files/dashboard.json"


def assert_command_succeeds(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_alerts_fire_only_on_faults():
    assert_command_succeeds(ensure_promtool(), "check", "rules", ALERTS_PATH)
    assert_command_succeeds(ensure_promtool(), "test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_dashboard_queries_parse(tmp_path):
    queries = [
        target["expr"] for panel in json.loads(DASHBOARD_PATH.read_text())["panels"] for target in panel["targets"]
    ]
    rules = [
        {"record": f"query_{index}", "expr": re.sub(r"\$__\w+", "5m", query)} for index, query in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert_command_succeeds(ensure_promtool(), "check", "rules", tmp_path / "rules.yaml")


def test_alerts_and_dashboard_use_exported_metrics():
    suffixes = {"counter": "_total", "histogram": "_bucket"}
    exported_names = {metric.name + suffixes.get(metric.type, "") for metric in REGISTRY.collect()}
    assert set(re.findall(r"trimtab_\w+", ALERTS_PATH.read_text() + DASHBOARD_PATH.read_text())) <= exported_names


def test_chart_includes_alerts_and_dashboard_unchanged():
    manifests = {
        manifest["kind"]: manifest for manifest in render_chart(monitoring={"prometheusRule": True, "dashboard": True})
    }
    assert manifests["PrometheusRule"]["spec"] == yaml.safe_load(ALERTS_PATH.read_text())
    assert manifests["ConfigMap"]["data"] == {"trimtab.json": DASHBOARD_PATH.read_text()}


def test_github_workflow_is_valid():
    assert_command_succeeds(ensure_program("actionlint"), ".github/workflows/ci.yml")
