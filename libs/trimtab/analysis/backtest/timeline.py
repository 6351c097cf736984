"""Usage samples partitioned into hours, for a backtest."""

from dataclasses import dataclass

import numpy as np

from trimtab.errors import InvalidInputError
from trimtab.sizing.model import SeriesKey
from trimtab.sizing.table import IntArray
from trimtab.sizing.usage import UsageColumns
from trimtab.units import DAY_S, HOUR_S, format_duration

WARM_UP_HOURS = 48  # Observed, but not scored.
MAX_DAYS = 400
MAX_SERIES_HOURS = 20_000_000


@dataclass(frozen=True)
class BacktestTimeline:
    """Hours count from the first sample, and are padded to whole days."""

    usage: UsageColumns
    keys: list[SeriesKey]
    series: IntArray  # Per instance, the index of its series in `keys`.
    hour_offsets: IntArray  # The index of each hour's first sample, followed by the sample count.

    @classmethod
    def from_usage(cls, usage: UsageColumns) -> "BacktestTimeline":
        span_s = usage.time_s[-1] - usage.time_s[0]
        if span_s < WARM_UP_HOURS * HOUR_S:
            raise InvalidInputError(
                f"the usage spans {format_duration(span_s)}; a backtest scores what follows the first 48h"
            )
        if span_s >= MAX_DAYS * DAY_S:
            raise InvalidInputError(f"the usage spans {format_duration(span_s)}; a backtest takes at most {MAX_DAYS}d")
        keys = sorted({key[::2] for key in usage.keys})
        hour_count = int(span_s // DAY_S + 1) * 24
        if len(keys) * hour_count > MAX_SERIES_HOURS:
            raise InvalidInputError(
                f"{len(keys):,} containers over {hour_count:,} hours are more than the {MAX_SERIES_HOURS:,} "
                "container-hours that a backtest takes; split the file by workload"
            )
        index_by_key = {key: index for index, key in enumerate(keys)}
        hour_offsets = np.searchsorted(usage.time_s, usage.time_s[0] + HOUR_S * np.arange(hour_count + 1))
        return cls(usage, keys, np.array([index_by_key[key[::2]] for key in usage.keys]), hour_offsets)

    @property
    def scored_hours(self) -> range:
        return range(WARM_UP_HOURS, len(self.hour_offsets) - 1)

    @property
    def has_several_containers(self) -> bool:
        return len({container for _, container in self.keys}) > 1

    def get_hour_start_s(self, hour: int) -> float:
        return float(self.usage.time_s[0] + hour * HOUR_S)

    def get_series_names(self) -> list[str]:
        """Return the workload names, each with its container if the file has several container names."""
        has_several_containers = self.has_several_containers
        return [f"{workload}/{container}" if has_several_containers else workload for workload, container in self.keys]

    def get_scored_samples(self, resource: int) -> tuple[IntArray, IntArray, IntArray]:
        """Return the series, scored hour and amount of each sample of `resource` after the warm-up."""
        first_index = self.hour_offsets[WARM_UP_HOURS]
        amounts = (self.usage.cpu_millicores, self.usage.memory_bytes)[resource][first_index:]
        hours = np.repeat(np.arange(len(self.scored_hours)), np.diff(self.hour_offsets[WARM_UP_HOURS:]))
        is_valid = amounts >= 0
        return (
            self.series[self.usage.instance[first_index:][is_valid]],
            hours[is_valid],
            np.ceil(amounts[is_valid]).astype(np.int64),
        )
