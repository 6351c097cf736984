"""What the console, `explain` and a replay say about the strategies other than topology spread."""

import pytest

from tests.support.api_builders import WEB, build_deployment, build_nodes, build_replica
from tests.support.cli_runner import run_cli_in_process
from tests.support.console_fixture import ConsoleFixture, build_action
from tests.support.consolidation import build_app, build_filler, plan_nodes
from tests.support.plugin_planning import DUPLICATES, FAILED, TAINTS, build_policy_text
from trimtab.api.refusals import Refusal, RefusalCode
from trimtab.api.topics import build_tombstone
from trimtab.descheduling.strategy import PlannedRemoval, build_violation
from trimtab_cli.explain.terminal import print_report


def test_blocked_violation_is_explained_until_resolved(capsys):
    refusal = Refusal(RefusalCode.NO_CAPACITY, "its replacement would stay Pending", "web-0")
    violation = build_violation(TAINTS, WEB, "pod web-0: it does not tolerate the taint", 1, refusals=[refusal])
    console = ConsoleFixture(*build_nodes(), *build_deployment("a1"), violation)
    report = console.get_workload_report()
    assert (report.spread.code, report.spread.headline) == (
        "no-room",
        f"Violates {TAINTS}, but no pod can be moved now",
    )
    print_report(report)
    assert "it does not tolerate the taint" in " ".join(capsys.readouterr().out.split())
    console.send_records(build_tombstone(violation))
    titles = {event.title for event in console.get_workload_report().timeline}
    assert titles == {f"Violates {TAINTS}", f"No longer violates {TAINTS}"}


@pytest.mark.parametrize(
    ("node_names", "expected_text"),
    [("a2 a2", "is emptied so that it can be removed"), ("a2", "--min-replicas is 2")],
)
def test_consolidation_is_explained(capsys, node_names, expected_text):
    objects = [*build_nodes(), build_filler("a1"), *build_app(node_names)]
    console = ConsoleFixture(*objects, *plan_nodes(objects).violations, consolidate=True)
    print_report(console.get_workload_report())
    output = " ".join(capsys.readouterr().out.split())
    assert "HighNodeUtilization" in output and expected_text in output


def test_removal_is_listed_in_plan_and_timeline():
    pod = build_replica("old", "a1", phase="Failed")
    violation = build_violation(FAILED, WEB, "pod old: it has failed", 1, [PlannedRemoval(WEB, pod, "failed", FAILED)])
    action = build_action("verified", "older", verb="remove", purposes=("cleanup",), is_disruptive=False)
    report = ConsoleFixture(*build_nodes(), *build_deployment("a1"), pod, violation, action).get_workload_report()
    assert report.spread.headline == f"Violates {FAILED}: 1 removal is due"
    assert [step.pod for step in report.plan] == ["old"]
    assert "Removed older" in [event.title for event in report.timeline]


def test_replay_names_strategy_and_reports_no_refusal_of_another(tmp_path, request):
    policy_path = tmp_path / "policy.yaml"
    policy_path.write_text(build_policy_text({DUPLICATES: {}}))
    recording_path = request.config.rootpath / "examples/zone-outage.jsonl.gz"
    stdout = run_cli_in_process("replay", recording_path, "--policy", policy_path).stdout
    assert f"shop/web: {DUPLICATES}: pod web-" in stdout and f"{DUPLICATES} is no longer violated" in stdout
    assert "because no profile enables" not in stdout
