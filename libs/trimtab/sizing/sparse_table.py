"""A table that allocates rows only for the indexes that need one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.sizing.table import Column, IntArray, Table

_ROW_COLUMN = "row"


class SparseTable(Table):
    """Maps each index to a row of `rows`, or to -1. The methods of `Table` take indexes, and carry the rows along."""

    def __init__(self, **columns: Column) -> None:
        super().__init__(**{_ROW_COLUMN: Column(np.int32, -1)})
        self.rows = Table(**columns)
        self.row_count = 0  # Free rows included.
        self._free_rows: list[int] = []

    def get_rows(self, indexes: IntArray) -> IntArray:
        return self[_ROW_COLUMN][indexes].astype(np.int64)

    def get_or_add_rows(self, indexes: IntArray) -> IntArray:
        for index in np.unique(indexes[self.get_rows(indexes) < 0]).tolist():
            if not self._free_rows:
                self._free_rows.append(self.row_count)
                self.row_count += 1
            self[_ROW_COLUMN][index] = self._free_rows.pop()
        self.rows.reserve(self.row_count)
        return self.get_rows(indexes)

    def clear(self, indexes: IntArray) -> None:
        rows = self.get_rows(indexes)
        rows = np.unique(rows[rows >= 0])
        self.rows.clear(rows)
        self._free_rows += rows.tolist()
        super().clear(indexes)

    def copy_rows(self, indexes: IntArray, source: Table, source_indexes: IntArray) -> None:
        assert isinstance(source, SparseTable)
        source_rows = source.get_rows(source_indexes)
        has_row = source_rows >= 0
        self.clear(indexes)
        self.rows.copy_rows(self.get_or_add_rows(indexes[has_row]), source.rows, source_rows[has_row])

    def save(self, row_count: int) -> dict[str, NDArray[Any]]:
        return super().save(row_count) | self.rows.save(self.row_count) if self.row_count else {}

    def load(self, saved_columns: Mapping[str, NDArray[Any]]) -> None:
        super().load(saved_columns)
        self.rows.load(saved_columns)
        if _ROW_COLUMN in saved_columns:
            self.row_count = int(self[_ROW_COLUMN].max(initial=-1)) + 1
            self._free_rows = np.setdiff1d(np.arange(self.row_count), self[_ROW_COLUMN]).tolist()
