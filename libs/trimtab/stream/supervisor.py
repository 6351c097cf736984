"""The tasks of one driver: their lifetime, the first failure among them, and retries during an outage."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import structlog

from trimtab.errors import AccessDeniedError, UnavailableError

T = TypeVar("T")

RETRY_INTERVAL_S = 1.0
SHUTDOWN_TIMEOUT_S = 5.0  # for each stage of a shutdown
_LOG_THROTTLE_S = 30.0
_FIRST_STARTUP_LOG_S = 5

log = structlog.get_logger()


class Supervisor:
    """Stops the driver when any task fails, so that the other tasks never act on incomplete state."""

    def __init__(self) -> None:
        # Until the first readiness, a denied request more likely means a wrong configuration than an outage.
        self.has_been_ready = False
        self.error: BaseException | None = None  # the first failure
        self._tasks: dict[asyncio.Task[None], bool] = {}  # the value is `cancel_after_close`
        self._stop_event = asyncio.Event()
        self._last_logged_s: dict[tuple[str, ...], float] = {}

    @property
    def is_stopping(self) -> bool:
        return self._stop_event.is_set()

    @property
    def has_failed(self) -> bool:
        return self.error is not None

    def stop(self) -> None:
        self._stop_event.set()

    def stop_with_error(self, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self.error = self.error or error
        self._stop_event.set()

    async def wait_until_stopping(self) -> None:
        await self._stop_event.wait()

    def spawn_task(
        self, coroutine: Coroutine[Any, Any, None], *, cancel_after_close: bool = False
    ) -> asyncio.Task[None]:
        """Run `coroutine` as a supervised task. With `cancel_after_close`, it runs on while the driver closes."""
        task = asyncio.create_task(coroutine)
        self._tasks[task] = cancel_after_close
        task.add_done_callback(self._on_task_done)
        return task

    async def shut_down(self, close_driver: Callable[[], Awaitable[None]]) -> None:
        """Cancel the ordinary tasks, call `close_driver`, and then cancel the `cancel_after_close` tasks."""
        await _cancel_tasks([task for task, cancel_after_close in self._tasks.items() if not cancel_after_close])
        try:
            await close_driver()
        finally:
            await _cancel_tasks(list(self._tasks))

    async def retry_until_available(self, operation_name: str, operation: Callable[[], Awaitable[T]]) -> T:
        """Call `operation` every `RETRY_INTERVAL_S` seconds until it does not raise `UnavailableError`.

        An `AccessDeniedError` before the first readiness is raised instead of retried.
        """
        while True:
            try:
                return await operation()
            except UnavailableError as error:
                if isinstance(error, AccessDeniedError) and not self.has_been_ready:
                    raise
                self.log_throttled_warning("operation failed; retrying", error, operation=operation_name)
                await asyncio.sleep(RETRY_INTERVAL_S)

    def log_throttled_warning(self, event: str, error: Exception, **fields: str) -> None:
        """Log each combination of `event` and `fields` at most once in `_LOG_THROTTLE_S` seconds."""
        key = (event, *fields.values())
        if time.monotonic() - self._last_logged_s.get(key, -_LOG_THROTTLE_S) >= _LOG_THROTTLE_S:
            self._last_logged_s[key] = time.monotonic()
            log.warning(event, cause=str(error), **fields)

    async def monitor_readiness(
        self, get_unready_reason: Callable[[], str | None], get_ready_fields: Callable[[], Mapping[str, str]]
    ) -> None:
        """Poll `get_unready_reason` every second, log each transition, and set `has_been_ready`."""
        was_ready = False
        for elapsed_s in itertools.count(1):
            await asyncio.sleep(1)
            reason = get_unready_reason()
            if reason is None and not was_ready:
                log.info("ready", **get_ready_fields())
            elif reason and was_ready:
                log.warning("not ready; decisions suspended", cause=reason)
            # Nothing is logged in the first seconds, so that a startup failure prints only its error.
            elif reason and not self.has_been_ready and elapsed_s % _LOG_THROTTLE_S == _FIRST_STARTUP_LOG_S:
                log.info("starting", cause=reason)
            was_ready = reason is None
            self.has_been_ready |= was_ready

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self.stop_with_error(error)


async def _cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=SHUTDOWN_TIMEOUT_S)
