"""The work queue that every service uses."""

from trimtab.workqueue import WorkQueue


def build_queue(keys):
    queue = WorkQueue()
    queue.enqueue_keys(keys)
    return queue


def test_enqueue_keeps_position_and_requeue_moves_to_end():
    queue = build_queue("abca")
    assert list(queue) == ["a", "b", "c"]
    queue.requeue_key("a")
    assert (queue.pop_oldest_key(), queue.pop_newest_key(), queue.pop_all_keys()) == ("b", "a", ["c"])
    assert not queue


def test_only_latest_timer_per_key_fires():
    queue = WorkQueue()
    for key, due_s in (("a", 1), ("a", 9), ("b", 3), ("c", 2), ("d", 1), ("d", None)):
        queue.set_timer(key, due_s)
    queue.fire_timers(5)
    assert queue.pop_all_keys() == ["c", "b"]
    assert queue.has_timer("a") and not queue.has_timer("b")
    queue.fire_timers(9)
    assert list(queue) == ["a"]


def test_replaced_timers_do_not_accumulate():
    queue = WorkQueue()
    for due_s in range(50_000):
        queue.set_timer("a", due_s)
    assert len(queue._timers) < 20_000
    queue.fire_timers(49_998)
    assert not queue
