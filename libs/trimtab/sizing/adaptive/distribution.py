"""Converts a series' usage history to and from `History`, the format of checkpoints and other algorithms."""

import numpy as np

from trimtab.sizing.adaptive import usage_history
from trimtab.sizing.adaptive.usage_history import HISTORY_DAYS, HISTORY_HOURS, UNSET_TIME, SeriesState
from trimtab.sizing.algorithm import History
from trimtab.sizing.table import FloatArray, IntArray
from trimtab.units import DAY_S, HOUR_S

# `History` has no time resolution, so every hour gets these quantiles as its order statistics.
_HOUR_QUANTILES = np.array([0.99, 0.85, 0.5])


def export_history(state: SeriesState) -> History | None:
    """Return the distribution of the single series in `state`, or `None` if it is empty. Modifies `state`."""
    if state["open_hour"][0] == UNSET_TIME:
        return None
    usage_history.aggregate_open_hour(state)
    has_data = usage_history.compute_hour_ages(state["laps"], state["open_hour"] + 1)[0] > 0
    cpu = _compute_distribution(
        state["ranked"][0][:, has_data].ravel(), usage_history.RANK_WEIGHTS.repeat(has_data.sum())
    )
    days, levels = usage_history.unpack_days(state["days"][0, usage_history.DAILY_MEMORY :].max(axis=0))
    memory = _compute_distribution(levels[days != UNSET_TIME], None)
    return History(float(state["first_s"][0]), float(state["last_s"][0]), *cpu, *memory)


def import_history(state: SeriesState, history: History) -> None:
    """Fill the hours and days that the single series in `state` has not observed from `history`."""
    last_hour = int(history.last_s // HOUR_S)
    hours = np.arange(max(int(history.first_s // HOUR_S), last_hour - HISTORY_HOURS + 1), last_hour + 1)
    state["open_hour"][0] = max(state["open_hour"][0], last_hour)
    state["first_s"][0] = min(state["first_s"][0], history.first_s)
    state["last_s"][0] = max(state["last_s"][0], history.last_s)
    state["reviews"] += len(hours)

    if len(history.cpu_shares):
        hours = hours[
            usage_history.compute_hour_ages(state["laps"], state["open_hour"] + 1)[0, hours % HISTORY_HOURS] == 0
        ]
        order_statistics = _compute_quantiles(history.cpu_millicores, history.cpu_shares, _HOUR_QUANTILES)
        usage_history.record_hours(state, np.zeros_like(hours), hours, order_statistics)

    last_day = int(history.last_s // DAY_S)
    days = np.arange(last_day, max(int(history.first_s // DAY_S), last_day - HISTORY_DAYS + 1) - 1, -1)
    for peak_kind, amounts, probabilities in (
        (usage_history.DAILY_CPU, history.cpu_millicores, history.cpu_shares),
        (usage_history.DAILY_MEMORY, history.memory_bytes, history.memory_shares),
    ):
        if len(probabilities):
            # The order of the peaks is unknown. Assigning the highest to the latest day is conservative.
            peaks = _compute_quantiles(amounts, probabilities, np.linspace(1, 0, len(days), endpoint=False))
            np.maximum.at(state["days"][0, peak_kind], days % HISTORY_DAYS, usage_history.pack_days(days, peaks))


def _compute_distribution(levels: IntArray, weights: np.ndarray | None) -> tuple[FloatArray, FloatArray]:
    distinct_levels, inverse_indexes = np.unique(levels, return_inverse=True)
    level_weights = np.bincount(inverse_indexes, weights)
    return np.ceil(usage_history.decode_levels(distinct_levels)), level_weights / max(level_weights.sum(), 1e-9)


def _compute_quantiles(amounts: FloatArray, probabilities: FloatArray, quantiles: FloatArray) -> FloatArray:
    return amounts[np.minimum(np.searchsorted(probabilities.cumsum(), quantiles), len(amounts) - 1)]
