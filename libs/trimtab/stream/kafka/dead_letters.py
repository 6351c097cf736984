"""Decides which unreadable or lost records are reported on `dead-letters`."""

import base64

import structlog

from trimtab.api.records import DeadLetter
from trimtab.api.topics import Topic
from trimtab.stream.kafka.reader import Offsets, PartitionKey

NO_OFFSET = -1  # of a record that was lost, or was never sent
_MAX_PER_MINUTE = 100
_MAX_VALUE_BYTES = 16_384
_MAX_ERROR_CHARACTERS = 500
_LOSS_REPORT_INTERVAL_S = 30.0

log = structlog.get_logger()


class DeadLetterReporter:
    """Also reads `dead-letters`, so that a bad record in a compacted topic is not reported again at every start."""

    def __init__(self) -> None:
        self.offsets: Offsets = {}
        self._pending_letters: dict[tuple[str, int, int], DeadLetter] = {}
        self._last_reported_offsets: dict[tuple[str, int], int] = {}
        self._loss_reported_s: dict[PartitionKey, float] = {}
        self._current_minute = self._sent_count = self._dropped_count = 0

    def mark_reported(self, letter: DeadLetter) -> None:
        """Mark all offsets up to that of `letter` as reported, since its reporter read the partition in order."""
        if letter.offset != NO_OFFSET:
            self._last_reported_offsets[letter.topic, letter.partition] = letter.offset
            self._pending_letters.pop((letter.topic, letter.partition, letter.offset), None)

    def report_unreadable_record(self, key: PartitionKey, offset: int, error: str, value: bytes | None) -> None:
        if key[0] is Topic.DEAD_LETTERS or self._is_reported(key[0].value, key[1], offset):
            return
        if len(self._pending_letters) >= _MAX_PER_MINUTE:
            self._dropped_count += 1
            return
        value_base64 = base64.b64encode((value or b"")[:_MAX_VALUE_BYTES]).decode()
        letter = DeadLetter(key[0].value, key[1], offset, error[:_MAX_ERROR_CHARACTERS], value_base64)
        self._pending_letters[letter.topic, letter.partition, offset] = letter

    def report_lost_record(self, key: PartitionKey, kind: str, now_s: float) -> None:
        """Request a relist of `kind`. Repeated and never rate-limited, since the view is stale until the relist."""
        if now_s - self._loss_reported_s.get(key, -_LOSS_REPORT_INTERVAL_S) >= _LOSS_REPORT_INTERVAL_S:
            self._loss_reported_s[key] = now_s
            letter = DeadLetter(key[0].value, key[1], NO_OFFSET, f"a record was lost; {kind} objects must be relisted")
            self._pending_letters[letter.topic, letter.partition, NO_OFFSET] = letter

    def pop_pending_letters(self, now_s: float) -> list[DeadLetter]:
        """Return the letters to publish, and drop those that exceed `_MAX_PER_MINUTE`."""
        if int(now_s // 60) != self._current_minute:
            if self._dropped_count:
                log.warning("dead letter rate limit exceeded", dropped_count=self._dropped_count)
            self._current_minute, self._sent_count, self._dropped_count = int(now_s // 60), 0, 0
        letters = []
        for letter in self._pending_letters.values():
            if self._is_reported(letter.topic, letter.partition, letter.offset):
                continue
            if self._sent_count >= _MAX_PER_MINUTE and letter.offset != NO_OFFSET:
                self._dropped_count += 1
                continue
            self._sent_count += 1
            letters.append(letter)
            log.warning(
                "dead letter", cause=letter.error, topic=letter.topic, partition=letter.partition, offset=letter.offset
            )
        self._pending_letters.clear()
        return letters

    def _is_reported(self, topic: str, partition: int, offset: int) -> bool:
        return 0 <= offset <= self._last_reported_offsets.get((topic, partition), NO_OFFSET)
