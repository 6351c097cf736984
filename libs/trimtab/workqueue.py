"""A queue of keys to process, in the manner of client-go's work queue. It reads no clock."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)

_MAX_STALE_TIMERS = 10_000


class WorkQueue(Generic[KeyT]):
    """Holds each key at most once, in insertion order, so that a replay is deterministic.

    A key may also have one timer, which enqueues it later. Keys with timers must be comparable with each other.
    Length, membership and iteration concern only the keys that are enqueued now.
    """

    def __init__(self) -> None:
        self._keys: OrderedDict[KeyT, None] = OrderedDict()
        self._due_s: dict[KeyT, float] = {}
        self._timers: list[tuple[float, KeyT]] = []  # A heap; an entry is stale unless it matches `_due_s`.

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[KeyT]:
        return iter(self._keys)

    def enqueue_key(self, key: KeyT) -> None:
        """Append `key`, unless it is already enqueued."""
        self._keys[key] = None

    def enqueue_keys(self, keys: Iterable[KeyT]) -> None:
        for key in keys:
            self._keys[key] = None

    def requeue_key(self, key: KeyT) -> None:
        """Make `key` the newest, whether or not it is enqueued."""
        self._keys[key] = None
        self._keys.move_to_end(key)

    def discard_key(self, key: KeyT) -> None:
        """Remove `key` if it is enqueued. Its timer is unaffected."""
        self._keys.pop(key, None)

    def pop_oldest_key(self) -> KeyT:
        return self._keys.popitem(last=False)[0]

    def pop_newest_key(self) -> KeyT:
        return self._keys.popitem()[0]

    def pop_all_keys(self) -> list[KeyT]:
        keys = list(self._keys)
        self._keys.clear()
        return keys

    def pop_newest_keys(self, max_count: int) -> list[KeyT]:
        return [self.pop_newest_key() for _ in range(min(max_count, len(self)))]

    def has_timer(self, key: KeyT) -> bool:
        return key in self._due_s

    def set_timer(self, key: KeyT, due_s: float | None) -> None:
        """Replace the timer of `key`; `None` cancels it."""
        if due_s is None:
            self._due_s.pop(key, None)
        elif due_s != self._due_s.get(key):
            self._due_s[key] = due_s
            heapq.heappush(self._timers, (due_s, key))
            if len(self._timers) > 2 * len(self._due_s) + _MAX_STALE_TIMERS:
                self._timers = sorted((time_s, timed_key) for timed_key, time_s in self._due_s.items())

    def fire_timers(self, now_s: float) -> None:
        """Requeue each key whose timer is due at `now_s`, earliest first, and remove that timer."""
        while self._timers and self._timers[0][0] <= now_s:
            due_s, key = heapq.heappop(self._timers)
            if self._due_s.get(key) == due_s:
                del self._due_s[key]
                self.requeue_key(key)
