"""When a process stops: at a signal, after a duration, or once it is idle."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable

import structlog

from trimtab.errors import TrimtabError, UnavailableError
from trimtab.stream.driver import Driver
from trimtab.stream.runner import TICK_S, drain_runners

_REQUIRED_IDLE_TICKS = 3  # longer than a change takes to pass through every service
_BLOCKED_TIMEOUT_S = 300

log = structlog.get_logger()


async def run_until_signal(
    driver: Driver, drain_timeout_s: float = 0.0, before_open: Callable[[], Awaitable[None]] | None = None
) -> None:
    """Run `driver`. The first SIGINT or SIGTERM drains it for up to `drain_timeout_s`; a second stops it at once."""

    def set_signal_handler(handler: Callable[[], object]) -> None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, handler)

    async def drain_and_stop() -> None:
        set_signal_handler(driver.stop)
        await drain_runners(driver.runners, drain_timeout_s)
        driver.stop()

    set_signal_handler(lambda: driver.supervisor.spawn_task(drain_and_stop()))
    gc.freeze()  # The imported modules are permanent, so the garbage collector need not traverse them.
    try:
        await driver.run(before_open)
    except TrimtabError:
        raise
    except Exception:
        log.exception("stopped by a bug in Trimtab; please report it")
        raise SystemExit(1) from None


async def stop_after_duration(driver: Driver, duration_s: float) -> None:
    """Stop `duration_s` after the view is complete, so that even the shortest recording can be replayed."""
    while driver.get_unready_reason():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    await asyncio.sleep(duration_s)
    driver.stop()


async def stop_when_idle(driver: Driver) -> None:
    """Implement `--once`. Raise `UnavailableError` if `driver` stays unready or on standby for too long."""
    idle_ticks, blocked_s = 0, 0.0
    while idle_ticks < _REQUIRED_IDLE_TICKS:
        await asyncio.sleep(TICK_S)
        idle_ticks = idle_ticks + 1 if driver.is_idle() else 0
        standby_runner = next((runner for runner in driver.runners if not runner.is_leader()), None)
        blocked_reason = driver.get_unready_reason() or (
            standby_runner and f"another Trimtab holds the lease of the {standby_runner.service.name}"
        )
        blocked_s = blocked_s + TICK_S if blocked_reason else 0
        if blocked_s > _BLOCKED_TIMEOUT_S:
            raise UnavailableError(f"--once timed out after {_BLOCKED_TIMEOUT_S} s: {blocked_reason}")
    log.info("all services idle; exiting")
    driver.stop()
