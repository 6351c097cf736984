"""Records when the containers of one namespace ran."""

import math
from dataclasses import dataclass, field

import numpy as np

from trimtab.sizing.model import SeriesKey
from trimtab.sizing.usage import UsageColumns


@dataclass(slots=True)
class SampleRange:
    first_s: float = math.inf
    last_s: float = -math.inf
    sample_count: int = 0


PodActivity = dict[str, SampleRange]  # By container.


@dataclass
class NamespaceActivity:
    pods_by_workload: dict[str, dict[str, PodActivity]] = field(default_factory=dict)
    series_with_cpu: set[SeriesKey] = field(default_factory=set)
    first_s: float = math.inf

    def add_usage(self, usage: UsageColumns) -> None:
        """Add the rows of `usage` that have a sample. An OOM kill alone does not show that a container ran."""
        key_count, has_cpu = len(usage.keys), usage.cpu_millicores >= 0
        is_sample = has_cpu | (usage.memory_bytes >= 0)
        instance, time_s = usage.instance[is_sample], usage.time_s[is_sample]
        first_s, last_s = np.full(key_count, np.inf), np.full(key_count, -np.inf)
        np.minimum.at(first_s, instance, time_s)
        np.maximum.at(last_s, instance, time_s)
        sample_counts = np.bincount(instance, minlength=key_count)
        self.series_with_cpu.update(usage.keys[index][::2] for index in np.unique(usage.instance[has_cpu]).tolist())
        self.first_s = float(first_s.min(initial=self.first_s))
        for index, (workload, pod, container) in enumerate(usage.keys):
            pod_activity = self.pods_by_workload.setdefault(workload, {}).setdefault(pod, {})
            sample_range = pod_activity.setdefault(container, SampleRange())
            sample_range.first_s = min(sample_range.first_s, float(first_s[index]))
            sample_range.last_s = max(sample_range.last_s, float(last_s[index]))
            sample_range.sample_count += int(sample_counts[index])


def get_first_sample_s(pod: PodActivity) -> float:
    return min(sample_range.first_s for sample_range in pod.values())


def get_last_sample_s(pod: PodActivity) -> float:
    return max(sample_range.last_s for sample_range in pod.values())
