"""A recording: a header line, then one line for each record that the watcher published."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import msgspec
import structlog
from msgspec.structs import replace

from trimtab.api import codec
from trimtab.api.records import Heartbeat, Record
from trimtab.api.topics import Topic, get_record_address
from trimtab.errors import InvalidInputError
from trimtab.files.reader import TruncatedFileError, get_display_name, read_utf8
from trimtab.settings import Settings
from trimtab.stream.processor import Processor, ProcessorContext, PublishFunction
from trimtab.units import GIB

RECORDING_FORMAT = "trimtab-recording"
FORMAT_VERSION = 1
MAX_RECORDING_BYTES = 4 * GIB
MAX_PARTITIONS = 1024
INPUT_TOPICS = frozenset({Topic.OBJECTS, Topic.NODES, Topic.METRICS})
_FLUSH_INTERVAL_S = 1.0
_MAX_PENDING_LINES = 1000
_MAX_TIME_S = 253_402_300_799  # the end of the year 9999

log = structlog.get_logger()


class _RecordingVersion(msgspec.Struct):
    format: str
    version: int


class RecordingHeader(_RecordingVersion):
    partition_count: int = msgspec.field(default=1, name="partitions")
    settings: Settings = Settings()


class Recording:
    """A truncated file, as a killed writer leaves it, sets `is_truncated` and is read to its last complete record."""

    def __init__(self, path: str | Path) -> None:
        self.name = get_display_name(path)
        self._has_logged_skip = False
        try:
            self._text, self.is_truncated = read_utf8(path, MAX_RECORDING_BYTES), False
        except TruncatedFileError as error:
            self._text, self.is_truncated = error.partial_data, True
        self.header = self._read_header(next(self._iter_lines(), (0, b""))[1])

    def iter_records(self) -> Iterator[Record]:
        """Yield the records of `INPUT_TOPICS`. A replay recomputes any others that the file holds."""
        lines = self._iter_lines()
        next(lines)
        for line_number, line in lines:
            try:
                record = codec.decode_record(line)
                if not 0 <= record.time_s <= _MAX_TIME_S:
                    raise InvalidInputError(f"{record.time_s} is not a time in Unix seconds")
            except codec.UnknownValueError as error:
                if not self._has_logged_skip:
                    self._has_logged_skip = True
                    log.warning(
                        "skipping records with unknown values", file=self.name, line=line_number, error=str(error)
                    )
                continue
            except InvalidInputError as error:
                if _is_truncated_line(line):
                    self.is_truncated = True
                    return
                raise InvalidInputError(f"{self.name}, line {line_number}: {error}") from error
            if record.cluster == self.header.settings.cluster and get_record_address(record.body).topic in INPUT_TOPICS:
                yield record

    def _iter_lines(self) -> Iterator[tuple[int, bytes]]:
        return ((line_number, line) for line_number, line in enumerate(io.BytesIO(self._text), 1) if not line.isspace())

    def _read_header(self, line: bytes) -> RecordingHeader:
        try:
            header_version = msgspec.json.decode(line, type=_RecordingVersion)
        except (msgspec.DecodeError, RecursionError):
            header_version = None
        if header_version is None or header_version.format != RECORDING_FORMAT:
            raise InvalidInputError(f"{self.name} is not a recording; `trimtab record` makes one")
        if header_version.version != FORMAT_VERSION:
            raise InvalidInputError(
                f"{self.name} has recording format {header_version.version}, "
                f"and this release reads format {FORMAT_VERSION}"
            )
        try:
            header = msgspec.json.decode(line, type=RecordingHeader)
        except msgspec.DecodeError as error:
            raise InvalidInputError(f"{self.name} has a malformed first line: {error}") from error
        if not 1 <= header.partition_count <= MAX_PARTITIONS:
            raise InvalidInputError(
                f"{self.name} names {header.partition_count} partitions; the limit is 1 to {MAX_PARTITIONS}"
            )
        return header


def _is_truncated_line(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return line.startswith(b"{") and not line.endswith(b"\n")
    return False


class RecordingWriter:
    """Never replaces a file, since a recording of an incident cannot be repeated."""

    def __init__(self, path: Path, settings: Settings, partition_count: int = 1) -> None:
        self.path = path
        self.record_count = 0
        try:
            if path.is_file() and path.stat().st_size:
                raise InvalidInputError(f"{path} exists already; remove it or give another name")
            is_compressed = path.suffix.lower() == ".gz"
            self._file = cast(IO[bytes], gzip.GzipFile(path, "wb", 6, mtime=0)) if is_compressed else path.open("wb")
        except OSError as error:
            raise self._build_write_error(error) from error
        self._pending_lines = [
            msgspec.json.encode(RecordingHeader(RECORDING_FORMAT, FORMAT_VERSION, partition_count, settings))
        ]

    def write(self, record: Record) -> None:
        self._pending_lines.append(codec.encode_record(record))
        self.record_count += 1
        if len(self._pending_lines) >= _MAX_PENDING_LINES:
            self.flush()

    def flush(self) -> None:
        lines, self._pending_lines = self._pending_lines, []
        try:
            self._file.write(b"".join(line + b"\n" for line in lines))
            self._file.flush()
        except OSError as error:
            raise self._build_write_error(error) from error

    def close(self) -> None:
        with self._file:
            self.flush()
        if not self.record_count and self.path.is_file():
            self.path.unlink()

    def _build_write_error(self, error: OSError) -> InvalidInputError:
        return InvalidInputError(f"cannot write {self.path}: {error.strerror}")


class Recorder(Processor):
    input_topics = INPUT_TOPICS

    def __init__(self, context: ProcessorContext, writer: RecordingWriter, metrics_lookback_s: float = 0.0) -> None:
        super().__init__(context)
        self.lookback_s = {Topic.METRICS: metrics_lookback_s}
        self._writer = writer
        self._started_s = self._flushed_s = round(context.get_time_s(), 3)

    def on_record(self, record: Record) -> None:
        # Kafka's history arrives partition by partition, so it is recorded as the initial state, at the start time.
        if record.time_s >= self._started_s:
            self._writer.write(record)
        elif not isinstance(record.body, Heartbeat):
            self._writer.write(replace(record, time_s=self._started_s))

    async def apply_decisions(self, publish: PublishFunction) -> None:
        now_s = self.context.get_time_s()
        if abs(now_s - self._flushed_s) >= _FLUSH_INTERVAL_S:
            self._flushed_s = now_s
            self._writer.flush()
