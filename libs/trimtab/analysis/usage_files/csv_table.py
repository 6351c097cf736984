"""Splits a CSV file, as exported by a spreadsheet or a script, into named text columns."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from trimtab.errors import InvalidInputError
from trimtab.units import MIB, format_rounded_memory

MAX_LINE_COUNT = 20_000_000
MAX_ROW_BYTES = MIB  # Arrow's block size, which a row must fit.
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE_NUMBER = 50
_PARSER_OVERHEAD_BYTES = 32 * MIB  # For Arrow's blocks and thread stacks.


@dataclass(frozen=True)
class TextColumn:
    texts: pa.Array  # Distinct before trimming, so that each is parsed once.
    codes: NDArray[np.int32]  # Per row, its index in `texts`.


class CsvTable:
    """Header matching ignores case and punctuation. Titles, empty rows, comments and repeated headers are skipped."""

    def __init__(
        self, data: bytes, name: str, required_columns: Sequence[str], optional_columns: Sequence[str]
    ) -> None:
        self._data, self.name = data, name
        self.separator, self._header_line, self._body_offset, self._header = self._find_header(required_columns)
        normalized_headers = [_normalize_header(cell) for cell in self._header]
        if duplicate_columns := [
            column
            for column in (*required_columns, *optional_columns)
            if normalized_headers.count(_normalize_header(column)) > 1
        ]:
            raise InvalidInputError(
                f"{name}, line {self._header_line}: there are two columns named {duplicate_columns[0]}"
            )
        self._column_indexes = {
            column: normalized_headers.index(_normalize_header(column))
            for column in (*required_columns, *optional_columns)
            if _normalize_header(column) in normalized_headers
        }
        if (line_count := _count_lines(data)) > MAX_LINE_COUNT:
            raise InvalidInputError(f"{name} has more than the limit of {MAX_LINE_COUNT:,} lines")
        if data.count(b'"') % 2:  # Arrow would silently read the rest of the file into an unterminated quoted field.
            deque(self._iterate_records(), maxlen=0)
        # Arrow's parser aborts the process when out of memory. Allocating its size first raises `MemoryError` instead;
        # the pages are never written.
        np.empty(len(data) + 4 * line_count * len(self._column_indexes) + _PARSER_OVERHEAD_BYTES, np.uint8)
        table = self._read_arrow_table()
        self.columns = {column: _encode_column(table[str(index)]) for column, index in self._column_indexes.items()}
        self._data_row_indexes = np.flatnonzero(~self._find_skipped_rows())
        if len(self._data_row_indexes) < table.num_rows:
            self.columns = {
                name: _encode_column(table[str(index)].take(self._data_row_indexes))
                for name, index in self._column_indexes.items()
            }

    def __len__(self) -> int:
        return len(self._data_row_indexes)

    def raise_row_error(self, row_index: int, error_message: str) -> NoReturn:
        """Raise `InvalidInputError` with `error_message` and the line number of the data row `row_index`."""
        line_numbers = (
            line_number for line_number, cells in self._iterate_records() if len(cells) == len(self._header)
        )
        line_number = next(itertools.islice(line_numbers, self._data_row_indexes[row_index], None))
        raise InvalidInputError(f"{self.name}, line {line_number}: {error_message}")

    def _find_header(self, required_columns: Sequence[str]) -> tuple[str, int, int, list[str]]:
        """Return the field separator, the header's line number, the offset of the next line and the header's cells."""
        body_offset, fewest_missing_columns = 0, list(required_columns)
        for line_number, line in enumerate(
            self._data[: MIB // 16].splitlines(keepends=True)[:_MAX_HEADER_LINE_NUMBER], 1
        ):
            body_offset += len(line)
            for separator in _SEPARATORS:
                cells = next(csv.reader([line.decode(errors="replace")], delimiter=separator))
                missing_columns = [
                    column
                    for column in required_columns
                    if _normalize_header(column) not in map(_normalize_header, cells)
                ]
                if not missing_columns:
                    return separator, line_number, body_offset, cells
                fewest_missing_columns = min(fewest_missing_columns, missing_columns, key=len)
        if len(fewest_missing_columns) < len(required_columns):
            raise InvalidInputError(
                f"{self.name}: the header has no column named {' or '.join(fewest_missing_columns)}"
            )
        raise InvalidInputError(f"{self.name}: expected CSV with the header {','.join(required_columns)}")

    def _read_arrow_table(self) -> pa.Table:
        column_types = dict.fromkeys(map(str, self._column_indexes.values()), pa.string())
        if self._body_offset == len(self._data):
            return pa.schema(column_types).empty_table()
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(self._data)[self._body_offset :]),
                pyarrow.csv.ReadOptions(column_names=list(map(str, range(len(self._header)))), use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "skip" if self._is_skipped_line(row.text) else "error",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=column_types, include_columns=list(column_types), check_utf8=False
                ),
                pa.system_memory_pool(),  # Unlike Arrow's default pool, it releases memory for NumPy to use.
            )
        except pa.ArrowInvalid as error:
            for line_number, cells in self._iterate_records():
                if len(cells) != len(self._header) and not self._is_skipped_line("".join(cells)):
                    error_message = f"there are {len(cells)} fields, but the header has {len(self._header)}"
                    raise InvalidInputError(f"{self.name}, line {line_number}: {error_message}") from error
            raise InvalidInputError(f"{self.name} is not well-formed CSV") from error

    def _is_skipped_line(self, line: str) -> bool:
        return line.startswith(("#", "```")) or not line.strip(f'{self.separator} \t"\x1a')

    def _find_skipped_rows(self) -> NDArray[np.bool_]:
        def match_cells(name: str, text: str) -> NDArray[np.bool_]:
            return np.asarray(pc.equal(self.columns[name].texts, text))[self.columns[name].codes]

        is_empty = np.all([match_cells(name, "") for name in self._column_indexes], axis=0)
        is_header = np.all(
            [match_cells(name, self._header[index].strip()) for name, index in self._column_indexes.items()], axis=0
        )
        return np.asarray(is_empty | is_header)

    def _iterate_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each record's line number and cells. This is slow, and is used only to locate errors."""
        stream = io.BytesIO(self._data)
        stream.seek(self._body_offset)
        text = io.TextIOWrapper(stream, "utf-8", newline="")
        line_number, row_length = self._header_line + 1, 0

        def read_line() -> str:
            nonlocal row_length
            content = text.readline(MAX_ROW_BYTES + 1)
            row_length += len(content)
            if row_length > MAX_ROW_BYTES:
                limit = format_rounded_memory(MAX_ROW_BYTES)
                raise InvalidInputError(f"{self.name}, line {line_number}: the row is longer than the limit of {limit}")
            return content

        reader = csv.reader(iter(read_line, ""), delimiter=self.separator, strict=True)
        try:
            for cells in reader:
                yield line_number, cells
                line_number, row_length = self._header_line + reader.line_num + 1, 0
        except csv.Error as error:
            raise InvalidInputError(f"{self.name}, line {line_number}: {error}; is a quote left open?") from error


def _count_lines(data: bytes) -> int:
    """Count line terminators as the CSV parser does: LF, CRLF or a bare CR."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header).lower()


def _encode_column(column: pa.ChunkedArray) -> TextColumn:
    encoded = column.combine_chunks().dictionary_encode()
    return TextColumn(pc.utf8_trim_whitespace(encoded.dictionary), encoded.indices.to_numpy())
