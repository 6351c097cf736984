"""Flag validation of `run` and `record`."""

import json

import pytest
from msgspec.structs import fields

from tests.harness.objects import build_descheduler_policy
from tests.harness.processes import reserve_port
from tests.support.cli_runner import run_cli_in_process
from trimtab.descheduling.policy_file import parse_policy
from trimtab.settings import Settings
from trimtab_cli.flags.kafka import parse_kafka_flags
from trimtab_cli.flags.settings import SETTINGS_HELP, SettingsOverrides
from trimtab_runtime.service_registry import SERVICES, select_service_names

OAUTH_FLAGS = "--kafka=127.0.0.1:{port} --kafka-sasl-mechanism=oauthbearer"


def test_every_setting_has_help_text():
    assert SETTINGS_HELP.keys() == {field.name for field in fields(Settings)} - {"ignore_pause"}


def test_service_selection_depends_on_webhook_and_embedded_mode():
    assert select_service_names([], is_embedded=True, can_run_admission=True) == list(SERVICES)
    assert "admission" not in select_service_names([], is_embedded=True, can_run_admission=False)
    assert select_service_names(["topology"], is_embedded=True, can_run_admission=False) == ["watcher", "topology"]
    assert select_service_names(["topology"], is_embedded=False, can_run_admission=False) == ["topology"]


def test_settings_keep_only_policy_from_helm_values():
    policy = build_descheduler_policy(maxNoOfPodsToEvictPerNode=2)
    policy_values = {key: value for key, value in policy.items() if key not in ("apiVersion", "kind")}
    values = {"env": {"TOKEN": "dummy-secret"}, "suspend": True, "deschedulerPolicy": policy_values}
    overrides = SettingsOverrides({"policy": json.dumps(values)})
    settings = overrides.apply_to(Settings())
    assert "dummy-secret" not in settings.policy
    assert parse_policy(settings.policy) == parse_policy(json.dumps(policy))
    assert ["suspend" in warning for warning in overrides.list_policy_file_warnings()] == [True]


def test_sasl_enables_tls_by_default(monkeypatch):
    monkeypatch.setenv("TRIMTAB_KAFKA_PASSWORD", "dummy-secret")
    options = parse_kafka_flags("127.0.0.1:9092", kafka_sasl_mechanism="plain", kafka_username="trimtab")
    assert options.build_client_arguments()["security_protocol"] == "SASL_SSL"
    assert "dummy-secret" not in repr(options)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("run evicter", "no service 'evicter'"),
        ("run admission", "needs --webhook-url"),
        ("run --settle=soon", "--settle: 'soon' is not a duration"),
        ("run --listen=8080", "is not HOST:PORT"),
        ("run --algorithm=magic", "magic"),
        ("run --maintenance-window=never", "never"),
        ("run --cluster=../other", "--cluster"),
        ("run --policy=missing.yaml", "cannot read missing.yaml"),
        ("run --policy=invalid.yaml", "invalid.yaml"),
        ("run --policy=invalid.yaml --rebalance", "not both"),
        ("run --kafka=kafka://user:dummy-secret@127.0.0.1", "--kafka must be HOST:PORT"),
        ("run --kafka=127.0.0.1:{port} --kafka-username=me", "SASL needs"),
        ("run --kafka=127.0.0.1:{port} --kafka-compression=brotli", "--kafka-compression 'brotli' must be one of"),
        ("run --kafka=127.0.0.1:{port} --kafka-token-file=token", "need --kafka-sasl-mechanism OAUTHBEARER"),
        (f"run {OAUTH_FLAGS}", "exactly one of"),
        (f"run {OAUTH_FLAGS} --kafka-token-file=token --kafka-aws-region=eu-west-1", "exactly one of"),
        (f"run {OAUTH_FLAGS} --kafka-token-file=token --kafka-username=me", "need --kafka-token-url"),
        (f"run {OAUTH_FLAGS} --kafka-token-file=token --kafka-sasl-extension=pool", "must be NAME=VALUE"),
        (f"run {OAUTH_FLAGS} --kafka-token-url=http://127.0.0.1:1", "needs the client ID"),
        (f"run {OAUTH_FLAGS} --kafka-token-url=http://me:dummy-secret@127.0.0.1:1", "no user or password"),
        (f"run {OAUTH_FLAGS} --kafka-aws-region=Ireland", "must be a region"),
        ("run topology --kafka=127.0.0.1:{port}", "cannot reach Kafka at 127.0.0.1:{port}"),
        ("run --kubeconfig=unreachable.json", "cannot reach the cluster"),
        ("record new.jsonl --kubeconfig=unreachable.json", "cannot reach the cluster"),
        ("record new.jsonl --kafka=127.0.0.1:{port}", "cannot reach Kafka"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_no_file(tmp_path, monkeypatch, arguments, expected_error):
    port = reserve_port()
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}"}}],
        "users": [{"name": "test", "user": {"token": "dummy-secret"}}],
    }
    (tmp_path / "unreachable.json").write_text(json.dumps(kubeconfig))
    (tmp_path / "invalid.yaml").write_text("profiles: [")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    result = run_cli_in_process(*arguments.format(port=port).split())
    assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert expected_error.format(port=port) in result.stderr
    assert "dummy-secret" not in result.stderr
    assert len(list(tmp_path.iterdir())) == 2
