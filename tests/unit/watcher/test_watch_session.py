"""The lifetime of a watch session's heartbeats."""

import asyncio
from unittest.mock import AsyncMock

from trimtab_watcher.watch_session import WatchSession


async def test_heartbeat_loop_is_cancelled_despite_simultaneous_health_change():
    """Otherwise heartbeats would report stopped watches as healthy."""
    session = WatchSession(kube=AsyncMock(), sources=[], publisher=AsyncMock(), poller=AsyncMock())
    heartbeat_task = asyncio.create_task(session._run_heartbeat_loop())
    await asyncio.sleep(0.2)
    session._health_change_event.set()
    heartbeat_task.cancel()
    await asyncio.wait([heartbeat_task], timeout=2)
    assert heartbeat_task.cancelled()
