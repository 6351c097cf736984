"""Every use of aiokafka's internals. They apply to Faust's consumers too."""

import asyncio
from collections.abc import Mapping
from typing import Any

import structlog
from aiokafka import errors
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import OAuthAuthenticator
from aiokafka.consumer.fetcher import Fetcher

from trimtab.errors import TrimtabError
from trimtab.stream.kafka.token_sources import TokenSource

_original_close = Fetcher.close
_original_oauth_step = OAuthAuthenticator.step

log = structlog.get_logger()


async def _close_without_cancelling_caller(fetcher: Any) -> None:
    """`Fetcher.close` cancels and awaits each fetch. One in a retry backoff leaks `CancelledError` to the caller."""
    try:
        await _original_close(fetcher)
    except asyncio.CancelledError:
        for fetch_task in fetcher._pending_tasks:
            fetch_task.cancel()
        if (task := asyncio.current_task()) and task.cancelling():
            raise


def patch_fetcher_close() -> None:
    Fetcher.close = _close_without_cancelling_caller


def has_coordination_failed(consumer: Any) -> bool:
    """Return whether the group coordination task has ended, as when a fenced broker returns an empty broker list."""
    coordinator = getattr(consumer, "_coordinator", None)
    return coordinator is not None and bool(coordinator._coordination_task.done())


async def _run_oauth_step(authenticator: Any, challenge: bytes | None) -> Any:
    """A broker rejects a token with a challenge and no error code (RFC 7628), which aiokafka treats as success."""
    if challenge:
        raise errors.SaslAuthenticationFailed(f"the broker rejected the token: {challenge.decode(errors='replace')}")
    return await _original_oauth_step(authenticator, challenge)


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Adapts a `TokenSource`. aiokafka never reauthenticates: it reconnects when the broker ends an expired session."""

    def __init__(self, source: TokenSource, extensions: Mapping[str, str]) -> None:
        OAuthAuthenticator.step = _run_oauth_step
        self._source, self._extensions = source, extensions
        self._has_last_fetch_succeeded = False

    async def token(self) -> str:
        try:
            token = await self._source.fetch_token()
        except TrimtabError as error:
            # aiokafka only logs the cause, and its log is off. At startup, `prepare_topics` reports it.
            if self._has_last_fetch_succeeded:
                log.warning("Kafka token unavailable", cause=str(error))
            self._has_last_fetch_succeeded = False
            # aiokafka retries after an `OSError`. Most other exceptions would end its background tasks permanently.
            raise ConnectionError(str(error)) from error
        self._has_last_fetch_succeeded = True
        return token

    def extensions(self) -> Mapping[str, str]:
        return self._extensions
