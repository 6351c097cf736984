"""A TLS client context that follows the rotation of its files."""

import ssl
from pathlib import Path
from typing import Any, Self

import structlog

from trimtab.errors import InvalidInputError

log = structlog.get_logger()


class ReloadingSslContext(ssl.SSLContext):
    """Creates each connection from the current content of the files, since aiokafka keeps one context for life.

    asyncio calls only `wrap_bio`, so this context's own certificates and settings are never used.
    """

    def __new__(cls, *_: Path | None) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> None:
        self._paths = (ca_file, cert_file, key_file)
        self._file_contents = self._read_files()
        self._current_context = _build_context(*self._paths)

    def wrap_bio(self, *arguments: Any, **keyword_arguments: Any) -> ssl.SSLObject:
        if (file_contents := self._read_files()) != self._file_contents:
            self._file_contents = file_contents
            try:
                self._current_context = _build_context(*self._paths)
                log.info("Kafka TLS files reloaded")
            except InvalidInputError as error:
                # A rotation may replace the certificate before its key.
                log.warning("Kafka TLS files not reloaded; using the previous ones", cause=str(error))
        return self._current_context.wrap_bio(*arguments, **keyword_arguments)

    def _read_files(self) -> list[bytes] | None:
        try:
            return [path.read_bytes() for path in self._paths if path and path.is_file()]
        except OSError:
            return None


def _build_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InvalidInputError(f"cannot use --kafka-ca-file {ca_file}: {error.strerror}") from error
    if cert_file:
        try:
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise InvalidInputError(f"cannot use --kafka-cert-file {cert_file} and its key: {error}") from error
    return context
