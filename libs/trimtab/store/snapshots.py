"""One partition's state, saved with fencing: a former owner cannot overwrite the current owner's snapshot."""

from typing import NamedTuple

import msgspec
import structlog
from msgspec.structs import asdict, replace

from trimtab.errors import TrimtabError
from trimtab.store.bucket import StorageBucket
from trimtab.store.envelope import CorruptDataError, decode_envelope, encode_envelope

_KIND = "trimtab-snapshot"
_RETAINED_SNAPSHOT_COUNT = 3
_MAX_HEADER_BYTES = 64 * 1024

log = structlog.get_logger()


class OwnershipLostError(TrimtabError):
    """Another process has become the owner of these snapshots."""


class LogPosition(msgspec.Struct, frozen=True):
    """The first record that the state does not include. Embedded mode has none."""

    topic: str = ""
    offset: int = 0
    # The latest Kafka timestamp before `offset`, which distinguishes this log from a recreated one.
    max_timestamp_s: float = msgspec.field(default=0.0, name="newest_s")
    # The positions in the other topics that the state has been built from.
    previous_positions: tuple["LogPosition", ...] = msgspec.field(default=(), name="previous")

    def switch_topic(self, topic: str) -> "LogPosition":
        """Return the position in `topic`, which is its start if the state includes none of its records."""
        positions = {
            position.topic: position for position in (*self.previous_positions, replace(self, previous_positions=()))
        }
        current_position = positions.pop(topic, LogPosition(topic))
        return replace(
            current_position, previous_positions=tuple(position for position in positions.values() if position.offset)
        )


class _StoredPosition(LogPosition, frozen=True):
    saved_s: float = 0.0


class Snapshot(NamedTuple):
    state: bytes
    position: LogPosition = LogPosition()


class SnapshotStore:
    """Each save creates the next sequence number. A new owner saves immediately, so the former owner's save fails."""

    def __init__(self, bucket: StorageBucket, key_prefix: str) -> None:
        self._bucket, self._key_prefix = bucket, key_prefix
        self._last_sequence_number = 0

    async def load_snapshot(self) -> Snapshot | None:
        """Return the newest valid snapshot, or `None`. The next save follows the highest stored sequence number."""
        sequence_numbers = await self._bucket.list_sequence_numbers(self._key_prefix)
        self._last_sequence_number = max(sequence_numbers, default=0)
        for sequence_number in reversed(sequence_numbers):
            data = await self._bucket.read_object(self._key_prefix, sequence_number)
            if data is None:
                return await self.load_snapshot()
            try:
                line, _, state = decode_envelope(_KIND, data, self._format_object_name(sequence_number)).partition(
                    b"\n"
                )
            except CorruptDataError as error:
                log.error("skipping corrupt snapshot", cause=str(error))
            else:
                return Snapshot(state, msgspec.json.decode(line, type=LogPosition))
        return None

    async def read_save_time_s(self) -> float | None:
        """Return when the newest snapshot was saved, reading only its header, or `None` if there is no snapshot."""
        if not (sequence_numbers := await self._bucket.list_sequence_numbers(self._key_prefix)):
            return None
        if (head := await self._bucket.read_head(self._key_prefix, sequence_numbers[-1], _MAX_HEADER_BYTES)) is None:
            return await self.read_save_time_s()
        data, modified_s = head
        try:
            header = msgspec.json.decode(data.partition(b"\n")[2].partition(b"\n")[0], type=_StoredPosition)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return modified_s
        # `saved_s` is optional. The modification time is the last resort, since copying a store changes it.
        return header.saved_s or header.max_timestamp_s or modified_s

    @property
    def location(self) -> str:
        return f"{self._bucket.location}/{self._key_prefix}"

    async def save_snapshot(self, snapshot: Snapshot, saved_s: float = 0.0) -> None:
        """Write `snapshot` and prune old ones. Raise `OwnershipLostError` if another process has saved since."""
        sequence_number = self._last_sequence_number + 1
        header = _StoredPosition(**asdict(snapshot.position), saved_s=saved_s)
        data = encode_envelope(_KIND, msgspec.json.encode(header) + b"\n" + snapshot.state)
        if not await self._bucket.create_object(self._key_prefix, sequence_number, data):
            raise OwnershipLostError(f"another process has written {self._format_object_name(sequence_number)}")
        # The sequence number may have been free only because a later owner has already pruned it.
        sequence_numbers = await self._bucket.list_sequence_numbers(self._key_prefix)
        if max(sequence_numbers, default=0) > sequence_number:
            await self._bucket.delete_objects(self._key_prefix, [sequence_number])
            raise OwnershipLostError(f"another process has written {self._format_object_name(sequence_numbers[-1])}")
        self._last_sequence_number = sequence_number
        await self._bucket.delete_objects(self._key_prefix, sequence_numbers[:-_RETAINED_SNAPSHOT_COUNT])

    def _format_object_name(self, sequence_number: int) -> str:
        return f"{self.location}/{sequence_number:012}"
