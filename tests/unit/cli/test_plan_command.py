"""`trimtab plan` on dumps."""

import json

import pytest
import yaml

from tests.harness import objects
from tests.harness.cases import CASES
from tests.harness.dumps import build_dump
from tests.harness.objects import HOSTNAME, ZONE
from tests.harness.strategy_cases import STRATEGY_CASES, build_policy_document
from tests.support.cli_runner import run_cli_in_process
from tests.support.consolidation import build_low_arguments, build_policy


@pytest.fixture
def plan_runner(tmp_path):
    def run_plan(case_names, *flags, omitted_kinds=(), extra_objects=()):
        listing = build_dump(*(CASES[case_name] for case_name in case_names.split()))
        listing["items"] = [item for item in listing["items"] if item["kind"] not in omitted_kinds] + list(
            extra_objects
        )
        (tmp_path / "dump.json").write_text(json.dumps(listing))
        return run_cli_in_process("plan", tmp_path / "dump.json", *flags)

    return run_plan


def parse_json_output(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("case_name", CASES)
def test_plan_reaches_best_spread_with_minimum_moves(plan_runner, case_name):
    case, document = CASES[case_name], parse_json_output(plan_runner(case_name, "-o", "json"))
    pod_nodes = [
        case.get_node_name(node)
        for workload in case.workloads
        for node in f"{workload.node_names} {workload.surge_node_names}".split()
    ]
    for move in document["moves"]:
        pod_nodes.remove(move["from_node"])
        pod_nodes.append(move["to"][HOSTNAME][0] if case.is_per_node else move["to"][ZONE][0] + "1")
    assert len(document["moves"]) == case.expected_evictions
    assert case.is_expected_spread(case.compute_spread(pod_nodes))
    is_soft = case_name in ("a-soft", "d-soft", "e-330", "e-big")
    assert all(move["steered"] == is_soft for move in document["moves"])
    assert document["blocked"] or case.expected_evictions or not document["violations"]


@pytest.mark.parametrize("case", STRATEGY_CASES.values(), ids=STRATEGY_CASES)
def test_plan_of_other_plugins_has_minimum_moves(tmp_path, case):
    (tmp_path / "dump.json").write_text(json.dumps(build_dump(case)))
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump(build_policy_document(case.build_profile())))
    result = run_cli_in_process("plan", tmp_path / "dump.json", "--policy", tmp_path / "policy.yaml", "-o", "json")
    moves = parse_json_output(result)["moves"]
    pod_nodes = [case.get_node_name(node) for workload in case.workloads for node in workload.node_names.split()]
    for move in moves:
        pod_nodes.remove(move["from_node"])
        pod_nodes.append(move["to"][HOSTNAME][0] if HOSTNAME in move["to"] else move["to"][ZONE][0] + "1")
    assert len(moves) == case.expected_evictions
    assert case.is_expected_spread(case.compute_spread(pod_nodes))


def test_combined_cases_need_29_moves(plan_runner):
    assert len(parse_json_output(plan_runner(" ".join(CASES), "-o", "json"))["moves"]) == 29


def test_table_lists_violations_moves_and_refusals(plan_runner):
    stdout = plan_runner("d-hard").stdout
    assert "zone-a=6 zone-b=6 zone-c=0" in stdout
    assert "no feasible node in zone-c: 2 nodes without enough free cpu" in stdout
    assert stdout.endswith("1 violation in 3 workloads; 1 move. Nothing was changed.\n")


def test_check_exits_1_only_on_violation(plan_runner):
    assert [plan_runner(case_name, "--check").exit_code for case_name in ("a", "j-protected")] == [1, 0]


def test_namespace_and_selector_filter_plan(plan_runner):
    assert {
        move["namespace"] for move in parse_json_output(plan_runner("a c", "-o", "json", "-n", "case-c"))["moves"]
    } == {"case-c"}
    assert [
        len(parse_json_output(plan_runner("a", "-o", "json", "-l", selector))["moves"])
        for selector in ("app=web", "app!=web")
    ] == [2, 0]


def test_policy_applies_and_invalid_policy_is_named(plan_runner, tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(yaml.safe_dump(objects.build_descheduler_policy(evictor={"evictLocalStoragePods": True})), "utf-16")
    assert len(parse_json_output(plan_runner("j-emptydir", "-o", "json", "--policy", path))["moves"]) == 2
    path.write_text(yaml.safe_dump(objects.build_descheduler_policy(evictor={"nodefit": True})))
    exit_code, stdout, stderr = plan_runner("a", "--policy", path)
    assert (
        (exit_code, stdout, stderr.count("\n")) == (2, "", 1) and "policy.yaml" in stderr and "args.nodefit" in stderr
    )


def test_partial_dump_reports_missing_kinds(plan_runner):
    result = plan_runner("b", "-o", "json", omitted_kinds=("Deployment", "ReplicaSet", "PodDisruptionBudget"))
    assert len(parse_json_output(result)["moves"]) == 2
    assert parse_json_output(result)["missing_kinds"] == ["ReplicaSet", "Deployment", "PodDisruptionBudget"]
    assert "kubectl get nodes," in result.stderr


def test_rollout_is_detected_without_owner_objects(plan_runner):
    assert (
        parse_json_output(plan_runner("g-oldskew", "-o", "json", omitted_kinds=("Deployment", "ReplicaSet")))["moves"]
        == []
    )


def test_missing_volumes_block_moves(plan_runner):
    document = parse_json_output(plan_runner("m-zonalpv-soft", "-o", "json", omitted_kinds=("PersistentVolume",)))
    assert (document["moves"], {refusal["code"] for refusal in document["blocked"]}) == ([], {"unknown-placement"})


def test_dump_without_nodes_suggests_kubectl_command(plan_runner):
    exit_code, _, stderr = plan_runner("a", omitted_kinds=("Node",))
    assert exit_code == 2 and "no Node objects" in stderr and "kubectl get nodes," in stderr


def test_replacement_is_simulated_at_recommended_size(plan_runner):
    recommendation = {"containerName": "app", "target": {"cpu": "500m", "memory": "128Mi"}}
    vpa = objects.build_vpa("web", "case-d-hard") | {
        "status": {"recommendation": {"containerRecommendations": [recommendation]}}
    }
    assert parse_json_output(plan_runner("d-hard", "-o", "json", extra_objects=[vpa]))["moves"] == []


@pytest.mark.parametrize(("pod_quota", "expected_move_count"), [("6", 2), ("5", 0)])
def test_move_requires_quota_for_replacement(plan_runner, pod_quota, expected_move_count):
    hard = {"pods": pod_quota}
    quota = objects.build_resource_quota("case-a", hard=hard) | {"status": {"hard": hard, "used": {"pods": "6"}}}
    document = parse_json_output(plan_runner("a", "-o", "json", extra_objects=[quota]))
    assert len(document["moves"]) == expected_move_count
    assert {refusal["code"] for refusal in document["blocked"]} == (set() if expected_move_count else {"quota"})


def test_limit_range_blocks_moves(plan_runner):
    document = parse_json_output(
        plan_runner("a", "-o", "json", extra_objects=[objects.build_limit_range("case-a", min={"cpu": "3"})])
    )
    assert (document["moves"], {refusal["code"] for refusal in document["blocked"]}) == ([], {"limit-range"})


def simulate_zone_a_outage(plan_runner, case_name):
    (impact,) = parse_json_output(plan_runner(case_name, "--lose", f"{ZONE}=zone-a", "-o", "json"))["workloads"]
    return (
        impact["lost"],
        impact["loses_all"],
        impact["broken_budgets"],
        [refusal["code"] for refusal in impact["stranded"]],
    )


def test_outage_reports_losses_pdb_violations_and_unschedulable_pods(plan_runner):
    assert simulate_zone_a_outage(plan_runner, "a-soft") == (3, False, [], [])
    assert simulate_zone_a_outage(plan_runner, "b") == (3, False, ["web"], ["hard-constraint"] * 2)
    assert simulate_zone_a_outage(plan_runner, "c-600") == (6, True, [], ["hard-constraint"] * 4)
    assert simulate_zone_a_outage(plan_runner, "m-zonalpv-soft") == (3, False, [], ["volume"] * 3)
    assert [
        plan_runner(case_name, "--lose", f"{ZONE}=zone-a", "--check").exit_code for case_name in ("a-soft", "b")
    ] == [0, 1]


def test_outage_replacements_share_remaining_capacity(plan_runner):
    filler_pods = [
        objects.build_pod(f"f-{node_suffix}", "x", cpu="3750m", nodeName=f"a-soft-{node_suffix}")
        for node_suffix in ("b1", "b2", "c1")
    ]
    filler_pods.append(objects.build_pod("f-c2", "x", cpu="4", nodeName="a-soft-c2"))
    filler_pods.append(objects.build_pod("g-b2", "x", cpu="100m", nodeName="a-soft-b2"))
    stdout = plan_runner("a-soft", "--lose", f"{ZONE}=zone-a", extra_objects=filler_pods).stdout
    assert "1 pod: the replacement would stay Pending: 4 nodes without enough free cpu" in stdout


def test_unknown_label_error_lists_existing_values(plan_runner):
    exit_code, _, stderr = plan_runner("a", "--lose", f"{ZONE}=zone-x")
    assert exit_code == 2 and "zone-a, zone-b, zone-c" in stderr
    assert plan_runner("a", "--lose", "zone-a").exit_code == 2


def test_consolidate_lists_freed_nodes_and_names_destinations(plan_runner):
    plan = parse_json_output(plan_runner("a", "--consolidate", "-o", "json"))
    moves = [move for move in plan["moves"] if move["strategy"] == "HighNodeUtilization"]
    assert {move["from_node"] for move in moves} == set(plan["freed_nodes"]) != set()
    assert not {move["to"][HOSTNAME][0] for move in moves} & set(plan["freed_nodes"])
    assert not parse_json_output(plan_runner("a", "--consolidate", "--max-node-utilization-percent=1", "-o", "json"))[
        "freed_nodes"
    ]


def test_policy_that_compares_usage_gets_note(plan_runner, tmp_path):
    arguments = build_low_arguments(metricsUtilization={"source": "KubernetesMetrics"})
    policy_path = tmp_path / "policy.json"
    policy_path.write_text(build_policy(LowNodeUtilization=arguments, providers=[{"source": "KubernetesMetrics"}]))
    plan = parse_json_output(plan_runner("a", f"--policy={policy_path}", "-o", "json"))
    assert not plan["moves"] and "usage from KubernetesMetrics, which plan does not read" in plan["notes"][0]
