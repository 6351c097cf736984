"""A move waits for the open moves of a lower rank, up to a timeout."""

from types import SimpleNamespace

from trimtab.descheduling.strategy import MoveRank
from trimtab.disruption.action_history import ActionHistory
from trimtab.disruption.move_deferrals import DEFERRAL_TIMEOUT_S, MoveDeferrals


def open_move(history, action_id):
    action = SimpleNamespace(id=action_id, purposes=("move",))
    history.open_actions[action_id] = action, 0.0
    return action


def test_move_waits_for_lower_rank_until_timeout():
    deferrals = MoveDeferrals(history := ActionHistory())
    open_move(history, "optimal")
    deferrals.defer_workload("web", MoveRank.UNBALANCED, 0)
    assert list(deferrals.iter_released_workloads(DEFERRAL_TIMEOUT_S - 1)) == []
    assert list(deferrals.iter_released_workloads(DEFERRAL_TIMEOUT_S)) == [("web", MoveRank.VIOLATING)]
    assert deferrals.get_max_rank(DEFERRAL_TIMEOUT_S) is MoveRank.VIOLATING

    history.open_actions.clear()
    assert list(deferrals.iter_released_workloads(DEFERRAL_TIMEOUT_S)) == []
    assert deferrals.get_max_rank(DEFERRAL_TIMEOUT_S) is MoveRank.OPTIMAL


def test_move_does_not_wait_for_equal_rank():
    deferrals = MoveDeferrals(history := ActionHistory())
    deferrals.record_action(open_move(history, "unbalanced"), MoveRank.UNBALANCED)
    deferrals.defer_workload("api", MoveRank.VIOLATING, 0)
    deferrals.defer_workload("web", MoveRank.UNBALANCED, 0)
    assert list(deferrals.iter_released_workloads(1)) == [("web", MoveRank.UNBALANCED)]
    assert len(deferrals) == 1
