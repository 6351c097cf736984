"""The syntax of maintenance windows, and when they are open."""

from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.disruption.maintenance_windows import parse_windows
from trimtab.errors import InvalidInputError


@pytest.mark.parametrize(
    ("text", "time", "is_open"),
    [
        ("22:00-06:00", "2027-01-04T23:00Z", True),
        ("22:00-06:00", "2027-01-04T06:00Z", False),
        ("Fri 22:00-06:00", "2027-01-02T05:59Z", True),  # This date is a Saturday.
        ("Sat 22:00-06:00", "2027-01-02T05:59Z", False),
        ("friday-MON 0:00-24:00", "2027-01-03T12:00Z", True),
        ("Mon-Fri 02:00-04:00; Sat, Sun 10:00 - 11:00", "2027-01-03T10:30Z", True),
        ("02:00-03:00 Europe/Berlin", "2027-01-04T01:30Z", True),
        ("02:00-03:00 Europe/Berlin", "2027-07-05T01:30Z", False),
    ],
)
def test_window_respects_weekdays_and_time_zone(text, time, is_open):
    assert any(window.is_open(datetime.fromisoformat(time).timestamp()) for window in parse_windows(text)) == is_open


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("nights", "not a maintenance"),
        ("Mo 1:00-2:00", "not a day"),
        ("1:00-1:00", "different"),
        ("1:00-2:00 Mars", "zone"),
    ],
)
def test_malformed_window_error_names_cause(text, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        parse_windows(text)


@settings(derandomize=True, database=None)
@given(st.integers(0, 1439), st.integers(1, 1439))
def test_daily_window_is_open_for_exact_duration(start_minute, duration_minutes):
    end_minute = (start_minute + duration_minutes) % 1440
    (window,) = parse_windows(f"{start_minute // 60}:{start_minute % 60:02}-{end_minute // 60}:{end_minute % 60:02}")
    assert sum(window.is_open(minute * 60) for minute in range(1440)) == duration_minutes
