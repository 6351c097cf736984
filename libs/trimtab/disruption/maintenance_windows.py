"""Parses maintenance windows, such as `Mon-Fri 22:00-06:00 Europe/Berlin; Sat,Sun 00:00-24:00`."""

import re
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from trimtab.errors import InvalidInputError

_WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MINUTES_PER_DAY = 24 * 60
# Groups: weekdays, start hour, start minute, end hour, end minute, time zone.
_WINDOW_PATTERN = re.compile(r"([A-Za-z, -]*?) *([0-9]{1,2}):([0-5][0-9]) *- *([0-9]{1,2}):([0-5][0-9]) *(\S*)")


class MaintenanceWindow(NamedTuple):
    weekdays: frozenset[int]  # The days on which it opens, with Monday as 0. It may close on the following day.
    start_minute: int
    duration_minutes: int
    time_zone: tzinfo

    def is_open(self, now_s: float) -> bool:
        local_time = datetime.fromtimestamp(now_s, self.time_zone)
        minute_of_day = local_time.hour * 60 + local_time.minute
        day_offset, elapsed_minutes = divmod(minute_of_day - self.start_minute, _MINUTES_PER_DAY)
        return elapsed_minutes < self.duration_minutes and (local_time.weekday() + day_offset) % 7 in self.weekdays


@lru_cache(maxsize=1024)
def parse_windows(text: str) -> tuple[MaintenanceWindow, ...]:
    """Parse the semicolon-separated windows in `text`. Raise `InvalidInputError` if one is malformed."""
    return tuple(_parse_window(part.strip()) for part in text.split(";") if part.strip())


def _parse_window(text: str) -> MaintenanceWindow:
    match = _WINDOW_PATTERN.fullmatch(text)
    if match is None:
        raise InvalidInputError(f"{text!r} is not a maintenance window such as 'Mon-Fri 22:00-06:00 Europe/Berlin'")
    start_minute, end_minute = (int(match[group]) * 60 + int(match[group + 1]) for group in (2, 4))
    if start_minute >= _MINUTES_PER_DAY or end_minute > _MINUTES_PER_DAY or start_minute == end_minute:
        raise InvalidInputError(f"the maintenance window {text!r} needs two different times between 00:00 and 24:00")
    try:
        time_zone = ZoneInfo(match[6]) if match[6] else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInputError(f"{match[6]!r} is not a time zone such as UTC or Europe/Berlin") from None
    duration_minutes = (end_minute - start_minute) % _MINUTES_PER_DAY or _MINUTES_PER_DAY
    return MaintenanceWindow(_parse_weekdays(match[1] or "mon-sun"), start_minute, duration_minutes, time_zone)


def _parse_weekdays(text: str) -> frozenset[int]:
    weekdays: set[int] = set()
    for weekday_range in text.split(","):
        first_name, _, last_name = weekday_range.partition("-")
        first_weekday, last_weekday = _parse_weekday(first_name), _parse_weekday(last_name or first_name)
        weekdays.update((first_weekday + offset) % 7 for offset in range((last_weekday - first_weekday) % 7 + 1))
    return frozenset(weekdays)


def _parse_weekday(text: str) -> int:
    prefix = text.strip().lower()
    for weekday, name in enumerate(_WEEKDAY_NAMES):
        if len(prefix) >= 3 and name.startswith(prefix):
            return weekday
    raise InvalidInputError(f"{text.strip()!r} is not a day such as Mon or Saturday")
