"""When the replay driver calls its processors."""

from tests.support.api_builders import build_record
from tests.support.fake_processors import (
    SpyProcessor,
    build_service,
    build_usage,
    get_processors,
)
from trimtab.settings import Settings
from trimtab.stream.replay import ReplayDriver


async def test_replay_decides_every_second_and_after_each_timestamp():
    class TimedProcessor(SpyProcessor):
        def compute_decisions(self, now_s):
            self.calls.append((now_s, len(self.records)))
            return ()

    driver = ReplayDriver([build_service(TimedProcessor)], Settings())
    await driver.replay_records(build_record(build_usage("web-0"), time_s) for time_s in (10.0, 10.0, 12.5, 11.0))
    decisions = [call for call in get_processors(driver, TimedProcessor)[0].calls if call[0] != "apply_decisions"]
    assert decisions == [(10.0, 2), (11.0, 2), (12.0, 2), (12.5, 2), (12.5, 4)]


async def test_processor_with_backlog_is_called_again_without_new_input():
    class SlicingProcessor(SpyProcessor):
        remaining_count = 3

        def compute_decisions(self, now_s):
            self.remaining_count -= 1
            self.has_backlog = self.remaining_count > 0
            return ()

    driver = ReplayDriver([build_service(SlicingProcessor)], Settings())
    await driver.replay_records([build_record(build_usage("web-0"), 10.0)])
    assert get_processors(driver, SlicingProcessor)[0].remaining_count == 0
