"""The stored form of one day's totals, apart from its record. Field and column names are stored formats."""

from enum import IntEnum

from trimtab.api.objects import FrozenStruct, Labels

RETENTION_DAYS = 400


class TotalsColumn(IntEnum):
    """The index of each amount in a row. It is stored under its lowercase name."""

    # Integrals over time, of the pods that have a node.
    ORIGINAL_MILLICORE_S = 0
    ORIGINAL_MIB_S = 1
    ACTUAL_MILLICORE_S = 2
    ACTUAL_MIB_S = 3
    UNSIZED_POD_S = 4
    SIZED_POD_S = 5
    # Counts of events.
    EVICTIONS = 6
    RESIZES = 7
    ROLLBACKS = 8
    OOM_KILLS_BEFORE = 9
    OOM_KILLS_AFTER = 10
    # Only in the row of the cluster, whose namespace is empty.
    NODES_FREED = 11
    NODE_S = 12
    ALLOCATABLE_MILLICORE_S = 13
    ALLOCATABLE_MIB_S = 14


class TotalsRows(FrozenStruct, frozen=True):
    """Columns of equal length. A row sums the workloads of one namespace that have the same labels."""

    namespaces: list[str] = []
    labels: list[Labels] = []
    columns: dict[str, list[int]] = {}  # A column of zeros is omitted.
    dropped_labels: list[str] = []  # Removed from every row, to limit their number.
