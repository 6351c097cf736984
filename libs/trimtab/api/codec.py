"""JSON encoding and decoding of records."""

import re
from typing import Any

import msgspec

from trimtab.api.records import SCHEMA_VERSION, Record, Tombstone
from trimtab.api.topics import Topic
from trimtab.errors import InvalidInputError
from trimtab.units import MIB, format_rounded_memory

MAX_RECORD_BYTES = 4 * MIB
# msgspec raises ValidationError for every mismatch, so only the message identifies these two.
_UNKNOWN_ENUM_VALUE = re.compile(r"Invalid enum value ")
_UNKNOWN_TYPE_TAG = re.compile(r"Invalid value .* - at `\$(\.body)?\.type`$")


class UnknownValueError(InvalidInputError):
    """A record has an enum value or a type tag that this release does not define. Readers skip the record."""

    def __init__(self, error: Exception, time_s: float) -> None:
        super().__init__(f"the record may be from a later release: {error}")
        self.time_s = time_s


class _VersionHeader(msgspec.Struct):
    version: int


class _RecordEnvelope(_VersionHeader):
    cluster: str
    time_s: float
    body: msgspec.Raw


_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(Record)
_TOMBSTONE_TOPICS = (Topic.RECOMMENDATIONS, Topic.VIOLATIONS, Topic.ACKS)


def encode_record(record: Record) -> bytes:
    return _encoder.encode(record)


def decode_record(data: bytes) -> Record:
    """Decode `data`, ignoring unknown fields so that a release can add fields without a new schema version.

    Raises `UnknownValueError` for an unknown enum value or type tag, and `InvalidInputError` for any other invalid
    `data`.
    """
    check_record_size(data)
    try:
        record = _decoder.decode(data)
    except (ValueError, RecursionError) as error:
        _check_version(_decode_version(data))
        if is_unknown_value_error(error) and (envelope := _decode_envelope(data)):
            raise UnknownValueError(error, envelope.time_s) from error
        raise InvalidInputError(f"not a Trimtab record: {error}") from error
    _check_version(record.version)
    body = record.body
    if isinstance(body, Tombstone) and body.topic not in _TOMBSTONE_TOPICS:
        raise InvalidInputError(f"topic {body.topic!r} does not accept tombstones")
    return record


def check_record_size(data: bytes) -> None:
    if len(data) > MAX_RECORD_BYTES:
        raise InvalidInputError(
            f"a record of {len(data):,} bytes is over the limit of {format_rounded_memory(MAX_RECORD_BYTES)}"
        )


def is_unknown_value_error(error: Exception) -> bool:
    """Return whether msgspec raised `error` for an unknown enum value or type tag."""
    return any(pattern.match(str(error)) for pattern in (_UNKNOWN_ENUM_VALUE, _UNKNOWN_TYPE_TAG))


def _decode_envelope(data: bytes) -> _RecordEnvelope | None:
    """Return `None` for malformed JSON, which decoding a `Record` misses if it stops earlier at an unknown value."""
    try:
        return msgspec.json.decode(data, type=_RecordEnvelope)
    except (ValueError, RecursionError):
        return None


def _decode_version(data: bytes) -> int:
    try:
        return msgspec.json.decode(data, type=_VersionHeader).version
    except (ValueError, RecursionError):
        return SCHEMA_VERSION


def _check_version(version: int) -> None:
    if version != SCHEMA_VERSION:
        raise InvalidInputError(f"the record has version {version}, and this release reads version {SCHEMA_VERSION}")


def get_serialized_fields(value: msgspec.Struct) -> dict[str, Any]:
    """Return every field of `value` under its serialized name, which `msgspec.structs.asdict` ignores."""
    return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
