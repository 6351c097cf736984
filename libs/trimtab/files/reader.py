"""Reads an input file: a path or `-`, plain or gzip, in UTF-8 or the encoding of its byte-order mark."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO

from trimtab.errors import InvalidInputError
from trimtab.units import MIB, format_rounded_memory

_GZIP_MAGIC = b"\x1f\x8b"
# Even a dump of identical pods reaches under a third of this ratio, so a gzip bomb is rejected before the size limit.
MAX_COMPRESSION_RATIO = 500
# Parsed size follows the number of values, not of bytes. Kubernetes objects have over 10 bytes per value, so they
# reach MAX_COMPRESSION_RATIO first.
MAX_VALUES_PER_COMPRESSED_BYTE = 50
MAX_OBJECT_VALUES = 100_000  # Per JSON or YAML object. A pod has about 500.
EXPANSION_CHECK_THRESHOLD_BYTES = 4 * MIB  # A list of empty objects takes 30 times its size once parsed.


class TruncatedFileError(InvalidInputError):
    """A gzip file ends too early. `partial_data` is the content that could be decompressed."""

    def __init__(self, message: str, partial_data: bytes) -> None:
        super().__init__(message)
        self.partial_data = partial_data


def get_display_name(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def estimate_value_count(text: bytes | memoryview) -> int:
    """Count the delimiters that start a value in JSON, YAML or CSV, without parsing. Those inside strings count too."""
    chunks = (bytes(text[start : start + MIB]) for start in range(0, len(text), MIB))
    return sum(len(chunk) - len(chunk.translate(None, b",{[\n")) for chunk in chunks)


def read_utf8(path: str | Path, limit_bytes: int, filter_text: Callable[[bytes], bytes] = bytes) -> bytes:
    """Return the text at `path` as UTF-8 with no byte-order mark. `limit_bytes` also applies after decompression.

    What `filter_text` removes from the text need not be valid UTF-8.
    """
    name = get_display_name(path)
    try:
        data = _read_bytes(path, limit_bytes)
        encoding = json.detect_encoding(data)
        data = filter_text(data if encoding == "utf-8" else data.decode(encoding).encode())
        if not data.isascii():
            data.decode()
        return data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInputError(f"{name} is a corrupt gzip file: {error}") from error
    except MemoryError as error:
        raise InvalidInputError(f"{name} is too large for the available memory") from error
    except OSError as error:
        raise InvalidInputError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{name}, line {line}: this is not UTF-8 or UTF-16 text; save it as UTF-8") from error


def _read_bytes(path: str | Path, limit_bytes: int) -> bytes:
    if str(path) == "-":
        data = _read_with_limit(sys.stdin.buffer, limit_bytes, path)
    else:
        with Path(path).open("rb") as stream:
            data = _read_with_limit(stream, limit_bytes, path)
    if not data.startswith(_GZIP_MAGIC):
        return data
    # Measure first and keep nothing, so that a gzip bomb costs no memory.
    with gzip.open(compressed_stream := io.BytesIO(data)) as gzip_file:
        size_bytes = value_count = 0
        try:
            while chunk := gzip_file.read1(MIB):
                size_bytes += len(chunk)
                _check_size(size_bytes, limit_bytes, path)
                value_count += estimate_value_count(chunk)
                if size_bytes > EXPANSION_CHECK_THRESHOLD_BYTES:
                    _check_expansion(size_bytes, value_count, compressed_stream.tell(), path)
        except EOFError as error:
            partial_data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(size_bytes)
            raise TruncatedFileError(
                f"{get_display_name(path)} is a corrupt gzip file: {error}", partial_data
            ) from error
        gzip_file.seek(0)
        return gzip_file.read(size_bytes)


def _check_expansion(size_bytes: int, value_count: int, compressed_bytes: int, path: str | Path) -> None:
    for amount, limit, unit in (
        (size_bytes, MAX_COMPRESSION_RATIO, "times its size"),
        (value_count, MAX_VALUES_PER_COMPRESSED_BYTE, "values per compressed byte"),
    ):
        if amount > limit * compressed_bytes:
            raise InvalidInputError(
                f"{get_display_name(path)} decompresses to more than the limit of {limit} {unit}; decompress it first"
            )


def _read_with_limit(stream: IO[bytes], limit_bytes: int, path: str | Path) -> bytes:
    size_bytes = 0
    if stream.seekable():
        start_offset = stream.tell()
        size_bytes = stream.seek(0, io.SEEK_END) - start_offset
        _check_size(size_bytes, limit_bytes, path)
        stream.seek(start_offset)
    # A single read if the size is known. BytesIO does not copy it unless the file has grown since.
    buffer = io.BytesIO(stream.read(size_bytes))
    buffer.seek(0, io.SEEK_END)
    while chunk := stream.read(MIB):
        buffer.write(chunk)
        _check_size(buffer.tell(), limit_bytes, path)
    return buffer.getvalue()


def _check_size(size_bytes: int, limit_bytes: int, path: str | Path) -> None:
    if size_bytes > limit_bytes:
        raise InvalidInputError(
            f"{get_display_name(path)} contains more than the limit of {format_rounded_memory(limit_bytes)}"
        )


def read_secret(path: str | Path) -> str:
    """Return the token or password at `path`, without surrounding whitespace."""
    secret = read_utf8(path, MIB).decode().strip()
    if not secret or not secret.isprintable():
        raise InvalidInputError(f"{get_display_name(path)} must contain one line of text")
    return secret
