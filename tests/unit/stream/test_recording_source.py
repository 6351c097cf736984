"""A recording played in place of a cluster."""

from pathlib import Path

from tests.support.fake_processors import SpyProcessor, build_service, get_processors
from trimtab.api.records import UsageBatch
from trimtab.settings import Settings
from trimtab.stream.recording import Recording
from trimtab.stream.recording_source import _Playback
from trimtab.stream.replay import ReplayDriver

SKEWED_RECORDING = Path(__file__).parents[2] / "replay" / "recordings" / "skewed-zones-v1.jsonl.gz"
START_S = 2_000_000_000.0


async def test_playback_shifts_time_repartitions_and_stays_fresh():
    driver = ReplayDriver([build_service(SpyProcessor)], Settings(), partition_count=4)
    driver.clock_s = START_S
    await driver.open()
    [spy] = get_processors(driver, SpyProcessor)
    for playback_index in range(2):
        playback = _Playback(spy.context, Recording(SKEWED_RECORDING))
        for elapsed_s in range(60):
            driver.clock_s = START_S + 60 * playback_index + elapsed_s
            await driver.publish_records(playback.iter_records_until(driver.clock_s))
        pods = driver.view.get_namespace("case-a").pods.values()
        assert sorted(pod.node[2] for pod in pods) == list("aabbcc")
        assert driver.get_stale_reason() is None
    assert all(abs(batch.times_s[0] - START_S) < 120 for batch in spy.get_bodies(UsageBatch))
    assert spy.get_bodies(UsageBatch)
