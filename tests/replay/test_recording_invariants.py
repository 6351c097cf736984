"""Invariants of every recording."""

from tests.harness.product import run_trimtab


def test_replay_output_is_independent_of_hash_seed(recording):
    first_result, second_result = (
        run_trimtab("replay", recording, "-o", "json", env={"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert (first_result.returncode, first_result.stderr) == (0, "")
    assert first_result.stdout == second_result.stdout


def test_actions_and_refusals_have_reasons(recording, replay):
    for action in replay(recording).actions:
        assert action.reason
        assert action.phase != "refused" or (action.code and action.detail)


def test_no_pod_is_moved_without_policy(recording, replay):
    actions = replay(recording, policy=None, rebalance=False).actions
    assert not [action for action in actions if action.phase == "intent" and action.purposes == ("move",)]
