"""Isolates a dry run on shared topics: it reads live records, but live processes read none of its own.

Its keys begin with `CLUSTER/dry-run|`, which a live process skips like the keys of another cluster. They are also
compacted separately.
"""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from trimtab.api.records import Record
from trimtab.cluster.freshness import HEARTBEAT_TIMEOUT_S

# In a dry run's view, live epochs are multiples of this. A dry-run watcher takes the epochs in between, so it
# supersedes the previous live watcher and is superseded by the next one.
_LIVE_EPOCH_FACTOR = 2**20


def get_key_scope(cluster: str, *, dry_run: bool) -> str:
    """Return the part of a message key that precedes `|`."""
    return f"{cluster}/dry-run" if dry_run else cluster


def scale_live_epoch(record: Record) -> Record:
    return replace(record, epoch=record.epoch * _LIVE_EPOCH_FACTOR) if record.epoch else record


class DryRunWatcherLease:
    """Held while no live watcher feeds the view, so that each object and sample is published once."""

    epoch = 0

    def __init__(self, get_time_s: Callable[[], float]) -> None:
        self._get_time_s = get_time_s
        self._last_live_record_s = 0.0

    def observe_record(self, record: Record, view_epoch: int) -> None:
        if record.epoch % _LIVE_EPOCH_FACTOR == 0 and record.epoch >= view_epoch:
            self._last_live_record_s = min(record.time_s, self._get_time_s())

    @property
    def is_held(self) -> bool:
        return self._get_time_s() - self._last_live_record_s > HEARTBEAT_TIMEOUT_S

    async def run(self) -> None:
        await asyncio.Event().wait()
