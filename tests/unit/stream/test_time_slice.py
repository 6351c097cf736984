"""I/O is served between the CPU-bound steps that share an event loop."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from trimtab.stream import time_slice


async def run_steps(monkeypatch, step_cpu_s):
    """Run three steps of each of three tasks. Return each step's task and the number of loop iterations before it."""
    state = SimpleNamespace(cpu_s=0.0, iteration_count=0)
    monkeypatch.setattr(time_slice, "time", SimpleNamespace(thread_time=lambda: state.cpu_s))
    steps = []

    async def run_task(name):
        for _ in range(3):
            await time_slice.wait_for_time_slice()
            steps.append((name, state.iteration_count))
            state.cpu_s += step_cpu_s

    tasks = asyncio.gather(*map(run_task, "abc"))
    while not tasks.done():
        state.iteration_count += 1
        await asyncio.sleep(0)
    return steps


@pytest.mark.parametrize(("step_cpu_s", "is_io_served"), [(0.2, True), (0.001, False)])
async def test_only_long_steps_are_separated_by_io_iterations(monkeypatch, step_cpu_s, is_io_served):
    steps = await run_steps(monkeypatch, step_cpu_s)
    assert {later - earlier >= 10 for (_, earlier), (_, later) in pairwise(steps)} == {is_io_served}


async def test_tasks_with_long_steps_alternate(monkeypatch):
    assert "".join(name for name, _ in await run_steps(monkeypatch, 0.2)) == "abcabcabc"
