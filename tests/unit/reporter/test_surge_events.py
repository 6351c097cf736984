"""The Events of a surge, and of an eviction to which none applies."""

import pytest

from tests.support.console_fixture import build_action
from trimtab_reporter.event_recorder import EventQueue, build_pending_event


@pytest.mark.parametrize(
    ("phase", "fields", "expected_reason", "expected_text"),
    [
        ("released", {}, "Surging", "the replacement starts first"),
        ("released", {"awaits_node": True}, "NodeRequested", "the node autoscaler adds"),
        ("done", {"detail": "replacement web-1 is available"}, "Evicted", "; replacement web-1 is available"),
        ("done", {"is_surge": False, "surge_refusal": "it uses host port 80"}, "Evicted", "since it uses host port 80"),
        ("missed", {"detail": "it stayed Pending", "paused_until_s": 60}, "RolledBack", "Pending. The backoff lasts"),
        ("abandoned", {"code": "recovered"}, "RolledBack", "keeps running"),
        ("abandoned", {"code": "pod-changed", "replacement": "web-1"}, "HeldBackPodChanged", "Did not evict"),
    ],
)
def test_event_names_procedure(phase, fields, expected_reason, expected_text):
    event = build_pending_event(build_action(phase, **{"is_surge": True, **fields}), 0.0)
    assert event.reason == expected_reason
    assert expected_text in event.message


def test_repeated_released_records_give_one_event_on_workload_and_pod():
    queue = EventQueue()
    for fields in ({}, {"replacement": "web-1"}, {"replacement": "web-1", "target_node": "c1"}):
        queue.record_action(build_action("released", is_surge=True, **fields), 1.0)
    assert [event.is_for_pod for event in queue.pop_due_events(1.0)] == [False, True]
