"""Polling for a condition to become true, or to remain true."""

import asyncio
import inspect
import time


def wait_until(check, timeout_s=120.0, *, description=None, interval_s=0.1):
    """Return the first true result of `check`, or fail after `timeout_s`.

    An AssertionError from `check` counts as a false result.
    """
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            if result := check():
                return result
        except AssertionError as error:
            result = error
        if time.monotonic() > deadline_s:
            raise _build_timeout_error(check, timeout_s, description, result)
        time.sleep(interval_s)


async def wait_until_async(check, timeout_s=120.0, *, description=None, interval_s=0.01):
    """Return the first true result of `check`, or fail after `timeout_s`, without blocking the event loop.

    `check` may be a coroutine function. Unlike in `wait_until`, an AssertionError from it propagates.
    """
    deadline_s = time.monotonic() + timeout_s
    while not (result := await check() if inspect.iscoroutinefunction(check) else check()):
        if time.monotonic() > deadline_s:
            raise _build_timeout_error(check, timeout_s, description, result)
        await asyncio.sleep(interval_s)
    return result


def assert_remains_true(check, duration_s, *, description=None, interval_s=0.1):
    """Fail as soon as `check` is false within the next `duration_s`."""
    deadline_s = time.monotonic() + duration_s
    while time.monotonic() < deadline_s:
        if not check():
            raise AssertionError(f"condition became false within {duration_s:g} s: {description or _get_source(check)}")
        time.sleep(interval_s)


def _build_timeout_error(check, timeout_s, description, last_result):
    condition = description or _get_source(check)
    return AssertionError(f"condition not met within {timeout_s:g} s: {condition} (last result: {last_result!r})")


def _get_source(check):
    try:
        return inspect.getsource(check).strip()
    except (OSError, TypeError):
        return repr(check)
