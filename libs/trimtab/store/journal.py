"""The records that embedded mode keeps in the store, so that rate limits, backoffs and zones survive a restart."""

import asyncio
from collections.abc import Iterable, Sequence

import structlog

from trimtab.api import codec
from trimtab.api.cluster_scoped import ZoneHistory
from trimtab.api.records import Action, DailyTotals, Record
from trimtab.api.totals import RETENTION_DAYS
from trimtab.errors import UnavailableError
from trimtab.store.bucket import StorageBucket
from trimtab.store.envelope import CorruptDataError, decode_envelope, encode_envelope
from trimtab.units import DAY_S

JOURNALED_TYPES = (Action, ZoneHistory)
RETENTION_S = 7 * DAY_S
_KIND = "trimtab-actions"
_MAX_SEGMENTS = 200
_MAX_TOTALS_SEGMENTS = 50
_MAX_REFUSALS = 5_000

log = structlog.get_logger()


class ActionJournal:
    """Each append is one numbered segment. `prune_segments` merges them and drops expired records."""

    def __init__(self, bucket: StorageBucket, key_prefix: str) -> None:
        self._bucket, self._key_prefix = bucket, key_prefix
        self._seen_numbers: set[int] = set()
        self._lock = asyncio.Lock()

    async def read_new_records(self) -> list[Record]:
        """Return the records that this instance has neither read nor written, oldest first.

        After another process has merged the segments, earlier records are returned again.
        """
        async with self._lock:
            all_numbers = await self._bucket.list_sequence_numbers(self._key_prefix)
            segment_numbers = [
                segment_number for segment_number in all_numbers if segment_number not in self._seen_numbers
            ]
            records, _ = await self._read_segments(segment_numbers)
            self._seen_numbers.update(segment_numbers)
            return records

    async def append_records(self, records: Sequence[Record]) -> None:
        async with self._lock:
            await self._write_segment(map(codec.encode_record, records))

    async def prune_segments(self, now_s: float) -> None:
        segment_numbers = await self._bucket.list_sequence_numbers(self._key_prefix)
        if len(segment_numbers) <= self._get_max_segment_count():
            return
        records, skipped_times_s = await self._read_segments(segment_numbers)
        retained_lines = [codec.encode_record(record) for record in self._select_records(records, now_s)]
        # The release that wrote the skipped lines needs them again after a rollback ends.
        retained_lines += [line for line, time_s in skipped_times_s.items() if time_s > now_s - RETENTION_S]
        async with self._lock:
            await self._write_segment(retained_lines)
        await self._bucket.delete_objects(self._key_prefix, segment_numbers)
        self._seen_numbers.difference_update(segment_numbers)

    def _get_max_segment_count(self) -> int:
        return _MAX_SEGMENTS

    def _select_records(self, records: list[Record], now_s: float) -> list[Record]:
        return _select_retained_records(records, now_s)

    async def _write_segment(self, lines: Iterable[bytes]) -> None:
        data = encode_envelope(_KIND, b"\n".join(lines))
        segment_number = max(self._seen_numbers, default=0) + 1
        while not await self._bucket.create_object(self._key_prefix, segment_number, data):
            segment_number = max([segment_number, *await self._bucket.list_sequence_numbers(self._key_prefix)]) + 1
        self._seen_numbers.add(segment_number)

    async def _read_segments(self, segment_numbers: list[int]) -> tuple[list[Record], dict[bytes, float]]:
        """Return the records, and the `time_s` of each line that was skipped for an unknown enum value or type."""
        lines: dict[bytes, None] = {}
        for segment_number in segment_numbers:
            name = f"{self._bucket.location}/{self._key_prefix}/{segment_number:012}"
            data = await self._bucket.read_object(self._key_prefix, segment_number)
            if data is None:
                raise UnavailableError(f"another process merged {name} while it was being read")
            try:
                lines |= dict.fromkeys(decode_envelope(_KIND, data, name).splitlines())
            except CorruptDataError as error:
                log.error("skipping corrupt journal segment", cause=str(error))
        records: list[Record] = []
        skipped_times_s: dict[bytes, float] = {}
        for line in lines:
            try:
                records.append(codec.decode_record(line))
            except codec.UnknownValueError as error:
                if not skipped_times_s:
                    log.warning("skipping journal records with unknown values", first_error=str(error))
                skipped_times_s[line] = error.time_s
        # A merged segment follows those that were appended during the merge.
        return sorted(records, key=lambda record: record.time_s), skipped_times_s


class TotalsJournal(ActionJournal):
    """Keeps the latest `DailyTotals` record of each day, apart from the actions, whose appends must not wait for it."""

    def _get_max_segment_count(self) -> int:
        return _MAX_TOTALS_SEGMENTS

    def _select_records(self, records: list[Record], now_s: float) -> list[Record]:
        revisions = [(record.body, record) for record in records if isinstance(record.body, DailyTotals)]
        by_day = {totals.day: record for totals, record in sorted(revisions, key=lambda entry: entry[0].revision)}
        return [by_day[day] for day in sorted(by_day)[-RETENTION_DAYS - 1 :]]


def _select_retained_records(records: list[Record], now_s: float) -> list[Record]:
    recent_records = [record for record in records if record.time_s > now_s - RETENTION_S]
    refusal_ids = [
        id(record) for record in recent_records if isinstance(record.body, Action) and record.body.phase == "refused"
    ]
    dropped_ids = set(refusal_ids[:-_MAX_REFUSALS])
    histories = [(record.body.name, id(record)) for record in recent_records if isinstance(record.body, ZoneHistory)]
    dropped_ids |= {record_id for _, record_id in histories}.difference(dict(histories).values())  # Superseded ones.
    return [record for record in recent_records if id(record) not in dropped_ids]
