"""Which admission replicas are live, and which prepared actions they have acknowledged."""

from typing import NamedTuple

from trimtab.api.records import Action, AdmissionAck, Record, Tombstone
from trimtab.api.topics import Topic

ACK_INTERVAL_S = 3.0
ACK_TIMEOUT_S = 10.0


def is_admission_required(action: Action) -> bool:
    """Return whether `action` relies on admission to size or steer the replacement pod."""
    return action.verb == "evict" and bool(action.sizes or action.steering_hint)


class _ReceivedAck(NamedTuple):
    ack: AdmissionAck
    time_s: float


class AdmissionAcks:
    """The latest ack of each admission replica. A replica is live for `ACK_TIMEOUT_S` after an ack."""

    def __init__(self) -> None:
        self._latest_by_replica: dict[str, _ReceivedAck] = {}
        self._live_since_s: dict[str, float] = {}

    def on_record(self, record: Record) -> None:
        body = record.body
        if isinstance(body, AdmissionAck):
            latest = self._latest_by_replica.get(body.replica)
            if record.time_s >= (latest.time_s if latest else 0.0):
                self._latest_by_replica[body.replica] = _ReceivedAck(body, record.time_s)
                self._live_since_s.setdefault(body.replica, record.time_s)
        elif isinstance(body, Tombstone) and body.topic == Topic.ACKS:
            self._latest_by_replica.pop(body.key, None)

    def has_live_replica(self, now_s: float) -> bool:
        return bool(self.list_live_acks(now_s))

    def is_action_acknowledged(self, action_id: str, now_s: float) -> bool:
        """Return whether every live replica has acknowledged `action_id`; any of them may admit the replacement."""
        acks = self.list_live_acks(now_s)
        return bool(acks) and all(action_id in ack.action_ids for ack in acks)

    def has_replica_live_since(self, start_s: float, now_s: float) -> bool:
        return any(self._live_since_s[ack.replica] <= start_s for ack in self.list_live_acks(now_s))

    def list_live_acks(self, now_s: float) -> list[AdmissionAck]:
        """Delete the replicas that have timed out, and return the acks of the others."""
        self._latest_by_replica = {
            replica: latest
            for replica, latest in self._latest_by_replica.items()
            if now_s - latest.time_s <= ACK_TIMEOUT_S
        }
        self._live_since_s = {replica: self._live_since_s[replica] for replica in self._latest_by_replica}
        return [latest.ack for latest in self._latest_by_replica.values()]
