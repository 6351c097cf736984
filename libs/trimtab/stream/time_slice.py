"""Shares one event loop between CPU-bound steps and I/O.

asyncio runs every ready task in each iteration, and one HTTP exchange takes several iterations. Unless the steps of
all services are serialized, a Lease renewal or an admission review waits several times for the sum of those steps.
"""

import asyncio
import time
from dataclasses import dataclass, field
from functools import lru_cache

_SLICE_CPU_S = 0.02
_IO_ITERATION_COUNT = 12  # Enough to accept a connection, read a request and write its response.


@dataclass
class _TimeSlice:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    end_cpu_s: float = 0.0


@lru_cache(maxsize=8)
def _get_time_slice(loop: asyncio.AbstractEventLoop) -> _TimeSlice:
    return _TimeSlice()


async def wait_for_time_slice() -> None:
    """Call before each CPU-bound step. Callers resume in FIFO order, and pending I/O is served between two slices."""
    time_slice = _get_time_slice(asyncio.get_running_loop())
    async with time_slice.lock:
        if time.thread_time() >= time_slice.end_cpu_s:
            for _ in range(_IO_ITERATION_COUNT):
                await asyncio.sleep(0)
            time_slice.end_cpu_s = time.thread_time() + _SLICE_CPU_S
