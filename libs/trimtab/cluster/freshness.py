"""Tracks whether one partition of the view is complete and current."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trimtab.api.records import Heartbeat, Record
from trimtab.units import format_duration

HEARTBEAT_INTERVAL_S = 3.0
HEARTBEAT_TIMEOUT_S = 15.0

ObjectName = tuple[str, str]  # namespace and name
NamesByNamespace = dict[str, set[str]]


@dataclass
class FreshnessTracker:
    """Tracks the watcher's lists and heartbeats in one partition."""

    get_stored_names: Callable[[str], NamesByNamespace]  # the objects of a kind that are in the view now
    epoch: int = 0
    object_counts: dict[str, int] = field(default_factory=dict)
    heartbeat: Heartbeat | None = None
    heartbeat_s: float = 0.0
    miscounted_kind: str = ""  # a kind whose count in the last heartbeat differs from `object_counts`
    _sequence: int = 0  # the highest of this epoch
    _list_versions: dict[str, tuple[int, int]] = field(default_factory=dict)  # the latest epoch and generation per kind
    # By kind: the stored objects that the list in progress has not included yet.
    _unlisted_names: dict[str, NamesByNamespace] = field(default_factory=dict)
    _invalidated_kinds: set[str] = field(default_factory=set)  # kinds not relisted since a record was lost

    def accept_record(self, record: Record, kind: str | None) -> bool:
        """Return whether to apply `record`: not if it is from a former watcher or an earlier list, or out of order."""
        if record.epoch < self.epoch:
            return False
        if record.epoch > self.epoch:
            self.epoch, self._sequence = record.epoch, 0
        is_late = 0 < record.sequence < self._sequence
        self._sequence = max(self._sequence, record.sequence)
        if kind is None:
            return not is_late
        list_version, current_version = (record.epoch, record.generation), self._list_versions.get(kind, (-1, -1))
        if is_late:
            # It is either a duplicate or a reordered change, so only a relist makes the view reliable again.
            if list_version >= current_version:
                self._invalidated_kinds.add(kind)
            return False
        if list_version > current_version:
            self._list_versions[kind], self._unlisted_names[kind] = list_version, self.get_stored_names(kind)
            self._invalidated_kinds.discard(kind)
        return list_version >= current_version

    def mark_object_listed(self, kind: str, namespace: str, name: str) -> None:
        if (unlisted_names := self._unlisted_names.get(kind)) and namespace in unlisted_names:
            unlisted_names[namespace].discard(name)

    def complete_list(self, kind: str) -> NamesByNamespace:
        """End the list of `kind`, and return the stored objects that it did not include."""
        return self._unlisted_names.pop(kind, {})

    def record_heartbeat(self, heartbeat: Heartbeat, time_s: float) -> None:
        self.heartbeat, self.heartbeat_s = heartbeat, time_s
        miscounted_kinds = (
            kind
            for kind, count in heartbeat.object_counts.items()
            if kind not in self._unlisted_names and self.object_counts.get(kind, 0) != count
        )
        self.miscounted_kind = next(miscounted_kinds, "")

    def mark_record_lost(self) -> None:
        """Invalidate every kind, since the kind of an unreadable record is unknown."""
        self._invalidated_kinds.update(self._list_versions)

    @property
    def kind_to_relist(self) -> str:
        """A kind that is stale until it is relisted, or "" if there is none."""
        object_counts = self.heartbeat.object_counts if self.heartbeat else {}
        return self.miscounted_kind or next((kind for kind in object_counts if kind in self._invalidated_kinds), "")

    def get_stale_reason(self, now_s: float) -> str | None:
        if self.heartbeat is None:
            return "the watcher has not finished its first list"
        age_s = now_s - self.heartbeat_s
        if age_s > HEARTBEAT_TIMEOUT_S:
            return f"the watcher has sent no heartbeat for {format_duration(age_s)}"
        if age_s < -HEARTBEAT_TIMEOUT_S:
            return f"the watcher's clock is {format_duration(-age_s)} ahead of this process's"
        for kind, cause in self.heartbeat.unhealthy_kinds.items():
            return f"the watcher cannot watch {kind} objects: {cause}"
        for kind in (
            self.heartbeat.object_counts
            if self._unlisted_names or self._invalidated_kinds or self.miscounted_kind
            else ()
        ):
            if kind in self._unlisted_names:
                return f"{kind} objects are being listed"
            if kind in self._invalidated_kinds or kind == self.miscounted_kind:
                return f"a record was lost, and {kind} objects have not been listed again"
        return None
