"""Tables of named NumPy columns, in which algorithms keep their state, and the index of their keys."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trimtab.errors import InvalidInputError

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
KeyT = TypeVar("KeyT", bound=Hashable)


@dataclass(frozen=True)
class Column:
    """A column whose rows are arrays of `shape`, initialized to `fill`."""

    dtype: DTypeLike = np.float64
    fill: float = 0
    shape: tuple[int, ...] = ()


class Table:
    """Columns of equal length. Unused rows contain the fill value.

    `reserve` reallocates the arrays, so do not keep a reference to a column between calls.
    """

    def __init__(self, **columns: Column) -> None:
        self._columns = columns
        self._capacity = 0
        self._arrays = {name: np.zeros((0, *column.shape), column.dtype) for name, column in columns.items()}

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __len__(self) -> int:
        return self._capacity

    def reserve(self, row_count: int) -> None:
        if row_count <= self._capacity:
            return
        capacity = max(row_count, self._capacity * 5 // 4)
        for name, column in self._columns.items():
            resized_array = np.zeros((capacity, *column.shape), column.dtype)
            resized_array[: self._capacity] = self._arrays[name]
            if column.fill != 0:
                resized_array[self._capacity :] = column.fill
            self._arrays[name] = resized_array
        self._capacity = capacity

    def clear(self, indexes: IntArray) -> None:
        for name, column in self._columns.items():
            self._arrays[name][indexes] = column.fill

    def copy_rows(self, indexes: IntArray, source: "Table", source_indexes: IntArray) -> None:
        for name, array in self._arrays.items():
            array[indexes] = source[name][source_indexes]

    def save(self, row_count: int) -> dict[str, NDArray[Any]]:
        """Return views of the first `row_count` rows, by column name."""
        return {name: array[:row_count] for name, array in self._arrays.items()}

    def load(self, saved_columns: Mapping[str, NDArray[Any]]) -> None:
        """Copy `saved_columns` into the table. A missing column keeps its fill value, so a release may add one."""
        for name in self._columns.keys() & saved_columns.keys():
            actual_shape, expected_shape = saved_columns[name].shape[1:], self._columns[name].shape
            if actual_shape != expected_shape:
                raise InvalidInputError(
                    f"snapshot column {name!r} has row shape {actual_shape}, expected {expected_shape}"
                )
            self.reserve(len(saved_columns[name]))
            self._arrays[name][: len(saved_columns[name])] = saved_columns[name]


class KeyIndex(Generic[KeyT]):
    """Allocates a table index for each key, reusing the indexes of removed keys."""

    def __init__(self, keys: Iterable[KeyT | None] = ()) -> None:
        self.keys: list[KeyT | None] = list(keys)
        self.index_by_key: dict[KeyT, int] = {key: index for index, key in enumerate(self.keys) if key is not None}
        self._free_indexes: list[int] = [index for index, key in enumerate(self.keys) if key is None]

    def add(self, key: KeyT) -> int:
        if self._free_indexes:
            index = self._free_indexes.pop()
            self.keys[index] = key
        else:
            index = len(self.keys)
            self.keys.append(key)
        self.index_by_key[key] = index
        return index

    def remove(self, index: int) -> None:
        key, self.keys[index] = self.keys[index], None
        if key is not None:
            del self.index_by_key[key]
            self._free_indexes.append(index)
