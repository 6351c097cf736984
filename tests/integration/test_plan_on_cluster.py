"""`trimtab plan` on a real control plane."""

import json

from tests.harness import staging
from tests.harness.cases import CASES
from tests.harness.product import run_trimtab
from tests.support.cli_runner import run_cli_in_process
from trimtab_cli.plan.sources import KUBECTL_GET


def list_skews(plan):
    return [(violation["namespace"], violation["workload"], violation["skew"]) for violation in plan["violations"]]


def test_live_plan_matches_dumps_and_writes_nothing(cluster, tmp_path):
    cases = [CASES[name] for name in ("d-hard-pdb", "e-330", "g-oldskew", "m-zonalpv-soft")]
    staging.create_cases(cluster, *cases)
    (tmp_path / "dump.json").write_text(cluster.run_kubectl(*KUBECTL_GET.split()[1:]))
    sources = ["--kubeconfig", cluster.kubeconfig], [tmp_path / "dump.json"]
    live_plan, dump_plan = (json.loads(run_trimtab("plan", "-o", "json", *source).stdout) for source in sources)
    for key in ("violations", "moves", "blocked"):
        assert live_plan[key] == dump_plan[key]
    assert len(live_plan["moves"]) == sum(case.expected_evictions for case in cases)
    assert (live_plan["missing_kinds"], cluster.audit.list_writes(user="trimtab")) == ([], [])

    # The same cluster, since starting another takes longer than this check.
    for output_format in ("json", "yaml"):
        (tmp_path / "info").write_text(cluster.run_kubectl("cluster-info", "dump", "-A", "-o", output_format))
        info_plan = json.loads(run_cli_in_process("plan", "-o", "json", tmp_path / "info").stdout)
        assert list_skews(info_plan) == list_skews(live_plan)
        assert {"PodDisruptionBudget", "Namespace", "ResourceQuota", "LimitRange"} <= set(info_plan["missing_kinds"])
        assert any("covers 8 namespaces; unless it was made with -A" in note for note in info_plan["notes"])
