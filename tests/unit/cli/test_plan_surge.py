"""`trimtab plan --surge` on a dump of six replicas at 3/3/0."""

import json

import pytest

from tests.harness import objects
from tests.harness.cases import CASES
from tests.harness.dumps import build_dump
from tests.support.cli_runner import run_cli_in_process

NAMESPACE = CASES["a"].namespace
STRICT_PDB = objects.build_pdb("web", NAMESPACE, minAvailable="100%")
FULL_QUOTA = objects.build_resource_quota(NAMESPACE, hard={"pods": "6"}) | {
    "status": {"hard": {"pods": "6"}, "used": {"pods": "6"}}
}


@pytest.fixture
def run_plan(tmp_path):
    def run_on_dump(*flags, extra_objects=(), strategy="RollingUpdate"):
        dump = build_dump(CASES["a"])
        next(item for item in dump["items"] if item["kind"] == "Deployment")["spec"]["strategy"] = {"type": strategy}
        dump["items"] += extra_objects
        (tmp_path / "dump.json").write_text(json.dumps(dump))
        result = run_cli_in_process("plan", tmp_path / "dump.json", *flags)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout) if "json" in flags else result.stdout

    return run_on_dump


def test_surge_lifts_pdb_that_needs_every_pod(run_plan):
    assert run_plan("-o", "json", extra_objects=[STRICT_PDB])["moves"] == []
    moves = run_plan("--surge", "-o", "json", extra_objects=[STRICT_PDB])["moves"]
    assert [(move["surge"], move["surge_refusal"]) for move in moves] == [(True, "")] * 2


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [({"strategy": "Recreate"}, "maxSurge above 0"), ({"extra_objects": [FULL_QUOTA]}, "for a second copy")],
)
def test_move_without_surge_gives_reason_and_is_blocked_by_strict_pdb(run_plan, options, expected_reason):
    moves = run_plan("--surge", "-o", "json", **options)["moves"]
    assert [(move["surge"], expected_reason in move["surge_refusal"]) for move in moves] == [(False, True)] * 2

    options = options | {"extra_objects": [*options.get("extra_objects", ()), STRICT_PDB]}
    document = run_plan("--surge", "-o", "json", **options)
    assert document["moves"] == []
    assert {(item["code"], expected_reason in item["reason"]) for item in document["blocked"]} == {("pdb", True)}


def test_table_has_procedure_column_only_under_surge(run_plan):
    assert "PROCEDURE" not in run_plan()
    assert run_plan("--surge").count("   surge\n") == 2
    assert run_plan("--surge", strategy="Recreate").count("   evict first: Deployment web allows no extra pod") == 2
