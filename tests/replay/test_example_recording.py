"""The examples that `make demo` shows."""

import re
from pathlib import Path

from tests.support.cli_runner import run_cli_in_process

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "zone-outage.jsonl.gz"


def test_example_verifies_two_resizes_and_two_moves(replay):
    actions = replay(EXAMPLE_PATH).actions
    verified = [(action.workload.name, action.purposes) for action in actions if action.phase == "verified"]
    assert verified == [("checkout", ("resize",))] * 2 + [("web", ("move",))] * 2
    assert len([action for action in actions if action.phase == "intent"]) == 4
    assert "pdb" in [action.code for action in actions if action.phase == "refused"]


def test_example_summary_is_short_and_mentions_pdb():
    summary = run_cli_in_process("replay", EXAMPLE_PATH).stdout
    assert len(summary.splitlines()) < 45
    for expected_text in (
        "3/3/0 by zone",
        "because PDB web allows no disruption",
        "4 pods to evict",
        "0 violations left",
    ):
        assert expected_text in summary


def test_demo_plans_show_plugin_surge_and_consolidation(request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    commands = re.findall(r"/trimtab (plan .*)", Path("Makefile").read_text())
    policy_result, consolidation_result = (run_cli_in_process(*command.split()) for command in commands)
    assert re.search(r"RemovePodsViolatingNodeTaints +surge", policy_result.stdout)
    assert "would free 1 node" in consolidation_result.stdout
    assert policy_result.stderr == consolidation_result.stderr == ""
