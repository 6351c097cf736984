"""The latest `DailyTotals` record of each day."""

from trimtab.api.objects import WorkloadId
from trimtab.api.records import DailyTotals
from trimtab.api.totals import RETENTION_DAYS

_BATCH_HISTORY_DAYS = 7  # Finished days, so that a daily or a weekly schedule counts in whole periods.


class DailyTotalsTable:
    """The rows stay compressed until a report needs them."""

    def __init__(self, *, dry_run: bool) -> None:
        self._dry_run = dry_run
        self.by_day: dict[int, DailyTotals] = {}

    def apply_totals(self, totals: DailyTotals) -> bool:
        """Store `totals` and return true, unless it is a duplicate, is superseded, or belongs to another run."""
        stored = self.by_day.get(totals.day)
        if totals.dry_run != self._dry_run or (stored and (stored.revision > totals.revision or stored == totals)):
            return False
        self.by_day[totals.day] = totals
        if len(self.by_day) > RETENTION_DAYS + 1:
            del self.by_day[min(self.by_day)]
        return True

    def get_batch_history(self, group: WorkloadId, today: int) -> tuple[float, float]:
        """Return for how many seconds the pods of the CronJob or Job `group` ran lately, and in how many seconds."""
        key = "/".join(group)
        days = [totals for day in range(today - _BATCH_HISTORY_DAYS, today) if (totals := self.by_day.get(day))]
        if today in self.by_day and not any(key in totals.batch_pod_s for totals in days):
            days.append(self.by_day[today])
        return sum(totals.batch_pod_s.get(key, 0) for totals in days), sum(totals.covered_s for totals in days)
