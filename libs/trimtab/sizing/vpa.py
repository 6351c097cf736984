"""The Vertical Pod Autoscaler's algorithm with its default flags, reproducing its results exactly."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from trimtab.sizing.algorithm import Algorithm, Estimates, History, Samples
from trimtab.sizing.histogram import (
    CPU_BUCKETS,
    HALF_LIFE_S,
    MEMORY_BUCKETS,
    DecayingHistograms,
    build_histogram_columns,
    compute_distribution,
)
from trimtab.sizing.model import MAX_AMOUNT
from trimtab.sizing.segmented_scan import advance_timestamps, compute_exclusive_maximum
from trimtab.sizing.table import Column, FloatArray, IntArray
from trimtab.units import DAY_S, MIB, format_duration

_QUANTILES = (0.5, 0.9, 0.95)  # Lower bound, target, upper bound.
_SAFETY_MARGIN = 0.15
_POD_MIN_REQUESTS = np.array([25.0, 250 * MIB])
_CPU_SAMPLE_WEIGHT = 0.1
_SAMPLES_PER_DAY = 1440


class Vpa(Algorithm):
    """The 90th percentile of CPU samples and of daily memory peaks, plus 15%. Ignores update method and safety."""

    bounds_tolerance = 0.0
    series_columns: ClassVar[dict[str, Column]] = {
        **build_histogram_columns("cpu"),
        **build_histogram_columns("memory"),
        "first_s": Column(fill=np.inf),
        "last_s": Column(fill=-np.inf),
        "cpu_samples": Column(np.int64),
    }
    instance_columns: ClassVar[dict[str, Column]] = {
        "window_end_s": Column(fill=np.inf),
        "usage_peak": Column(),
        "oom_peak": Column(),
        "memory_s": Column(fill=-np.inf),
    }

    @property
    def cpu_histograms(self) -> DecayingHistograms:
        return DecayingHistograms.from_table(self.series, "cpu", CPU_BUCKETS)

    @property
    def memory_histograms(self) -> DecayingHistograms:
        return DecayingHistograms.from_table(self.series, "memory", MEMORY_BUCKETS)

    def observe(self, samples: Samples) -> None:
        has_cpu_sample = ~np.isnan(samples.cpu_millicores)
        cpu_series, time_s = samples.series[has_cpu_sample], samples.time_s[has_cpu_sample]
        self.cpu_histograms.add_samples(
            cpu_series, samples.cpu_millicores[has_cpu_sample], np.full(len(cpu_series), _CPU_SAMPLE_WEIGHT), time_s
        )
        self.record_sample_counts(cpu_series, time_s, 1)
        if peak_updates := list(self._compute_peak_updates(samples, *self._find_peak_candidates(samples))):
            series, amounts, weights, timestamps_s = np.array(peak_updates).T
            self.memory_histograms.add_samples(series.astype(np.int64), amounts, weights, timestamps_s)

    def record_sample_counts(self, series: IntArray, time_s: FloatArray, cpu_sample_counts: int | IntArray) -> None:
        """Update the time range and the CPU sample count of `series`, from which confidence is computed."""
        np.minimum.at(self.series["first_s"], series, time_s)
        np.maximum.at(self.series["last_s"], series, time_s)
        np.add.at(self.series["cpu_samples"], series, cpu_sample_counts)

    def estimate(self, series: IntArray, now_s: float) -> Estimates:
        span_s = np.maximum(self.series["last_s"][series] - self.series["first_s"][series], 0)
        history_days = np.minimum(span_s / DAY_S, self.series["cpu_samples"][series] / _SAMPLES_PER_DAY)
        percentiles = np.stack(
            [
                self.cpu_histograms.compute_percentiles(series, _QUANTILES),
                self.memory_histograms.compute_percentiles(series, _QUANTILES),
            ],
            axis=-1,
        )
        lower, target, upper = percentiles + np.floor(percentiles * _SAFETY_MARGIN)
        with np.errstate(divide="ignore", invalid="ignore"):
            uncertainty_factor = 1 + 0.001 / history_days[:, None]
            lower = lower * (1 / (uncertainty_factor * uncertainty_factor))
            upper = np.nan_to_num(upper * (1 + 1 / history_days[:, None]))
        min_requests = np.floor(_POD_MIN_REQUESTS * (1 / self.tuning["containers"][series, None]))
        target, lower, upper = (
            np.clip(amounts, min_requests, MAX_AMOUNT).astype(np.int64) for amounts in (target, lower, upper)
        )
        return Estimates(
            target=target,
            lower=lower,
            upper=upper,
            peak=np.zeros_like(target),
            confidence=history_days / (1 + history_days),
            # VPA expresses uncertainty by wide bounds, but after only an OOM kill the CPU bounds are at the minimum.
            enough_data=self.series["cpu_samples"][series] > 0,
            reason=lambda index: f"90th percentile plus 15%, from {format_duration(span_s[index])} of usage",
        )

    def history(self, series: int) -> History | None:
        if not self.series["cpu_samples"][series]:
            return None
        first_s, last_s = self.series["first_s"][series], self.series["last_s"][series]
        cpu, memory = (
            compute_distribution(histograms.buckets, histograms.weights[series])
            for histograms in (self.cpu_histograms, self.memory_histograms)
        )
        return History(first_s, last_s, *cpu, *memory)

    def seed(self, series: int, history: History) -> None:
        span_s = history.last_s - history.first_s
        # The decayed weight equals that of one replica sampled once a minute.
        effective_days = (1 - 0.5 ** (span_s / HALF_LIFE_S)) / np.log(2)
        for histograms, amounts, probabilities, total_weight in (
            (
                self.cpu_histograms,
                history.cpu_millicores,
                history.cpu_shares,
                _CPU_SAMPLE_WEIGHT * (1 + effective_days * _SAMPLES_PER_DAY),
            ),
            (self.memory_histograms, history.memory_bytes, history.memory_shares, 1 + effective_days),
        ):
            timestamps_s = np.full(len(amounts), history.last_s)
            histograms.add_samples(
                np.full(len(amounts), series), np.maximum(amounts - 1, 0), probabilities * total_weight, timestamps_s
            )
        sample_count = int(span_s / DAY_S * _SAMPLES_PER_DAY)
        self.record_sample_counts(
            np.array([series, series]), np.array([history.first_s, history.last_s]), np.array([1, sample_count])
        )

    def _find_peak_candidates(self, samples: Samples) -> tuple[IntArray, FloatArray]:
        """Return the indexes of the samples that may change a peak, in order, and each one's previous sample time."""
        sample_indexes = np.flatnonzero(~(np.isnan(samples.memory_bytes) & np.isnan(samples.oom_request_bytes)))
        sample_indexes = sample_indexes[np.argsort(samples.instance[sample_indexes], kind="stable")]
        instance, time_s = samples.instance[sample_indexes], samples.time_s[sample_indexes]
        usage = np.nan_to_num(samples.memory_bytes[sample_indexes], nan=-1)
        previous_s = advance_timestamps(self.instances["memory_s"], instance, time_s, np.arange(len(sample_indexes)))

        is_first_sample = np.diff(instance, prepend=-1) != 0
        window_ends_s = self.instances["window_end_s"]
        is_new_instance = is_first_sample & np.isinf(window_ends_s[instance])
        window_ends_s[instance[is_new_instance]] = time_s[is_new_instance]
        window_index = np.floor(
            (time_s - window_ends_s[instance]) / self.tuning["memory_window_s"][samples.series[sample_indexes]]
        )
        previous_peak = compute_exclusive_maximum(
            np.cumsum(is_first_sample | (np.diff(window_index, prepend=0) != 0)), usage
        )
        previous_peak = np.where(
            window_index < 0, np.maximum(previous_peak, self.instances["usage_peak"][instance]), previous_peak
        )

        candidates = np.flatnonzero((usage > previous_peak) | ~np.isnan(samples.oom_request_bytes[sample_indexes]))
        candidates = candidates[np.argsort(sample_indexes[candidates])]
        return sample_indexes[candidates], previous_s[candidates]

    def _compute_peak_updates(
        self, samples: Samples, sample_indexes: IntArray, previous_s: FloatArray
    ) -> Iterator[tuple[float, ...]]:
        """Yield (series, bytes, weight, timestamp) for the histogram, which has one peak per instance and window."""
        window_ends_s, usage_peaks, oom_peaks = (
            self.instances[name] for name in ("window_end_s", "usage_peak", "oom_peak")
        )

        def update_peak(peaks: FloatArray, amount: float) -> Iterator[tuple[float, ...]]:
            window_end_s, peak = window_ends_s.item(instance), max(usage_peaks.item(instance), oom_peaks.item(instance))
            if time_s >= window_end_s:
                window_end_s = window_ends_s[instance] = (
                    window_end_s + ((time_s - window_end_s) // window_s + 1) * window_s
                )
                usage_peaks[instance] = oom_peaks[instance] = 0
            elif 0 < peak < amount:
                yield series, peak, -1, window_end_s
            else:
                return
            peaks[instance] = amount
            yield series, amount, 1, window_end_s

        columns = (samples.series, samples.instance, samples.time_s, samples.memory_bytes, samples.oom_request_bytes)
        windows_s = self.tuning["memory_window_s"][samples.series[sample_indexes]]
        column_lists = [column[sample_indexes].tolist() for column in columns] + [
            previous_s.tolist(),
            windows_s.tolist(),
        ]
        for series, instance, time_s, usage, oom_request, previous_sample_s, window_s in zip(
            *column_lists, strict=True
        ):
            if usage >= 0:
                yield from update_peak(usage_peaks, usage)
            if oom_request >= 0 and time_s >= previous_sample_s - window_s:
                oom_bytes = max(oom_request, usage_peaks.item(instance))
                bumped_amounts = (
                    oom_bytes + self.tuning["oom_min_bump_bytes"][series],
                    oom_bytes * self.tuning["oom_bump_ratio"][series],
                )
                yield from update_peak(oom_peaks, min(int(max(bumped_amounts)), MAX_AMOUNT))
