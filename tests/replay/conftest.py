"""Turns any recording into a test.

A test that takes `recording` runs once for each file in tests/replay/recordings and examples. To add a regression test
for an incident, put its recording there, and assert the expected decisions with `replay`.
"""

import asyncio
from pathlib import Path

import pytest
from msgspec.structs import replace

from trimtab.stream.recording import Recording
from trimtab_runtime.replay import ReplayCollector, replay_recording

RECORDINGS_DIRECTORY = Path(__file__).with_name("recordings")
EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def pytest_generate_tests(metafunc):
    if "recording" in metafunc.fixturenames:
        paths = sorted([*RECORDINGS_DIRECTORY.glob("*.jsonl*"), *EXAMPLES_DIRECTORY.glob("*.jsonl*")])
        metafunc.parametrize("recording", paths, ids=lambda path: path.name)


@pytest.fixture
def replay():
    """`replay(name or path, **settings)` returns a `ReplayCollector`, with `.actions`, `.violations` and more."""

    def run_replay(path, **settings):
        recording = Recording(RECORDINGS_DIRECTORY / path)
        driver = asyncio.run(replay_recording(recording, replace(recording.header.settings, **settings)))
        return driver.get_processor(ReplayCollector)

    return run_replay
