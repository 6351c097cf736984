"""The format of every object in the store: one line of JSON with a version and a checksum, then the content."""

import zlib

import msgspec

from trimtab.errors import InvalidInputError

FORMAT_VERSION = 1


class CorruptDataError(Exception):
    """The object is truncated, or does not match its checksum."""


class _EnvelopeVersion(msgspec.Struct):
    format: str
    version: int


class _EnvelopeHeader(_EnvelopeVersion):
    crc32: int


def encode_envelope(kind: str, content: bytes) -> bytes:
    return msgspec.json.encode(_EnvelopeHeader(kind, FORMAT_VERSION, zlib.crc32(content))) + b"\n" + content


def decode_envelope(kind: str, data: bytes, name: str) -> bytes:
    """Return the content of `data`, or raise `CorruptDataError`. `name` identifies the object in error messages."""
    line, _, content = data.partition(b"\n")
    try:
        header_version = msgspec.json.decode(line, type=_EnvelopeVersion)
        if header_version.format == kind and header_version.version > FORMAT_VERSION:
            raise InvalidInputError(
                f"{name} has {kind} format {header_version.version}, and this release reads format {FORMAT_VERSION}: "
                "run a newer Trimtab, or give another --store"
            )
        header = msgspec.json.decode(line, type=_EnvelopeHeader)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorruptDataError(f"{name} has no readable header") from error
    if header.format != kind or header.crc32 != zlib.crc32(content):
        raise CorruptDataError(f"{name} does not match its checksum")
    return content
