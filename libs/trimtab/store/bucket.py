"""A directory or a cloud bucket, as numbered objects that are created once and never changed."""

import asyncio
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import LocalStore, from_url

from trimtab import telemetry
from trimtab.errors import AccessDeniedError, InvalidInputError, UnavailableError

_CLOUD_SCHEMES = ("s3", "gs", "az")
# The callers retry and log each failure; the client's own retries would be silent for minutes.
_CLOUD_OPTIONS: dict[str, Any] = {"retry_config": {"max_retries": 1, "retry_timeout": timedelta(seconds=5)}}


class StorageBucket:
    def __init__(self, location: str) -> None:
        url = urlsplit(location)
        if url.username or url.query:
            raise InvalidInputError("--store takes no credentials or query; put those in the environment")
        self.location = location
        self._directory: Path | None = None
        self._has_create_only_writes = False
        self._store: Any
        try:
            if url.scheme in _CLOUD_SCHEMES:
                self._store = from_url(location, **_CLOUD_OPTIONS)
            elif "://" in location and url.scheme != "file":
                raise InvalidInputError(f"--store {location} is neither a directory nor an s3://, gs:// or az:// URL")
            else:
                self._directory = Path(location.removeprefix("file://")).expanduser()
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._store = LocalStore(self._directory)
        except (exceptions.BaseError, OSError) as error:
            raise UnavailableError(f"cannot open the store {location}: {_format_error(error)}") from error

    async def list_sequence_numbers(self, key_prefix: str) -> list[int]:
        """Return the numbers of the objects under `key_prefix`, in ascending order."""
        with self._translate_errors("list"):
            listing = await self._store.list_with_delimiter_async(key_prefix)
        names = (metadata["path"].rpartition("/")[2] for metadata in listing["objects"])
        return sorted(int(name) for name in names if name.isdecimal())

    async def list_directories(self, key_prefix: str) -> list[str]:
        with self._translate_errors("list"):
            listing = await self._store.list_with_delimiter_async(key_prefix)
        return sorted(prefix.rpartition("/")[2] for prefix in listing["common_prefixes"])

    async def read_head(self, key_prefix: str, sequence_number: int, max_bytes: int) -> tuple[bytes, float] | None:
        """Return an object's first `max_bytes` bytes and its modification time, or `None` if it has been deleted."""
        path = _build_object_path(key_prefix, sequence_number)
        with self._translate_errors("read"):
            try:
                metadata = await self._store.head_async(path)
                length = min(max_bytes, metadata["size"])
                data = await self._store.get_range_async(path, start=0, length=length) if length else b""
            except FileNotFoundError:
                return None
        return bytes(data), metadata["last_modified"].timestamp()

    async def read_object(self, key_prefix: str, sequence_number: int) -> bytes | None:
        """Return the content of an object, or `None` if it does not exist."""
        with self._translate_errors("read"):
            try:
                return bytes(
                    await (await self._store.get_async(_build_object_path(key_prefix, sequence_number))).bytes_async()
                )
            except FileNotFoundError:
                return None

    async def create_object(self, key_prefix: str, sequence_number: int, data: bytes) -> bool:
        """Create an object atomically. Return false if `sequence_number` already exists under `key_prefix`."""
        await self.verify_create_only_writes(key_prefix)
        path = _build_object_path(key_prefix, sequence_number)
        with self._translate_errors("write to"):
            is_created = await self._put_if_absent(path, data)
            if is_created and self._directory:
                await asyncio.to_thread(_flush_to_disk, self._directory / path)
        return is_created

    async def verify_create_only_writes(self, key_prefix: str) -> None:
        """Raise `InvalidInputError` unless a second create of a temporary object under `key_prefix` is refused.

        Some S3-compatible servers and proxies ignore `If-None-Match`. Returns immediately after the first success.
        """
        if self._has_create_only_writes:
            return
        path = f"{key_prefix}/probe-{secrets.token_hex(8)}"
        with self._translate_errors("write to"):
            await self._put_if_absent(path, b"1")
            try:
                is_overwritten = await self._put_if_absent(path, b"2")
            finally:
                with suppress(exceptions.BaseError, OSError):
                    await self._store.delete_async(path)
        if is_overwritten:
            raise self._build_create_only_error("ignores")
        self._has_create_only_writes = True

    async def _put_if_absent(self, path: str, data: bytes) -> bool:
        try:
            await self._store.put_async(path, data, mode="create")
        except exceptions.AlreadyExistsError:
            return False
        except (NotImplementedError, exceptions.BaseError) as error:
            if isinstance(error, NotImplementedError) or "501 Not Implemented" in str(error):
                raise self._build_create_only_error("does not implement") from error
            raise
        return True

    def _build_create_only_error(self, verb: str) -> InvalidInputError:
        return InvalidInputError(
            f"the store {self.location} {verb} create-only writes (If-None-Match: *), so two processes could "
            "overwrite each other's state: upgrade its server, or give another --store"
        )

    async def delete_objects(self, key_prefix: str, sequence_numbers: list[int]) -> None:
        with self._translate_errors("delete from"):
            for sequence_number in sequence_numbers:
                try:
                    await self._store.delete_async(_build_object_path(key_prefix, sequence_number))
                except FileNotFoundError:
                    continue

    @contextmanager
    def _translate_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            telemetry.STORE_FAILURES.inc()
            is_denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
            error_class = AccessDeniedError if is_denied or "403 Forbidden" in str(error) else UnavailableError
            raise error_class(f"cannot {verb} the store {self.location}: {_format_error(error)}") from error


def _build_object_path(key_prefix: str, sequence_number: int) -> str:
    return f"{key_prefix}/{sequence_number:012}"


def _format_error(error: Exception) -> str:
    """Return the message of `error` without the debug dump that obstore appends."""
    return " ".join(str(error).partition("\n\nDebug source")[0].split())[:400]


def _flush_to_disk(path: Path) -> None:
    for synced_path in (path, path.parent):
        descriptor = os.open(synced_path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
