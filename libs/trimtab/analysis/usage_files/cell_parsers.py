"""Parses CSV cells: numbers, quantities, timestamps and booleans in the formats that spreadsheets export.

Each parser takes the distinct texts of one column and returns one value for each, NaN for an empty cell.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser as date_parser

from trimtab.sizing.table import BoolArray, FloatArray
from trimtab.units import parse_quantity

_NULL_MARKERS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEAN_VALUES = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), 1.0) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n", *_NULL_MARKERS), 0.0
)
_PLAIN_NUMBER_PATTERN = r"^[0-9]{1,20}(\.[0-9]{1,30})?$"
_UNIT_SUFFIX_PATTERN = r"\s?[A-Za-z]*$"
_DAY_AND_MONTH_PATTERN = re.compile(r"([0-9]{1,2})([/.-])([0-9]{1,2})\2[0-9]{2,4}\b")
_YEAR_2200_S = 7_258_118_400


class InvalidCellError(Exception):
    """A cell cannot be parsed. The caller finds the line number from `text`."""

    def __init__(self, text: str, error_message: str) -> None:
        super().__init__(f"{text[:60]!r} {error_message}")
        self.text = text


def detect_decimal_separator(columns: Sequence[pa.Array], field_separator: str) -> str:
    """Return the decimal separator of `columns`. `1,234` is ambiguous, so it is inferred from the other numbers."""
    texts = pa.concat_arrays(columns)
    texts_with_separator = texts.filter(pc.or_(pc.match_substring(texts, ","), pc.match_substring(texts, ".")))
    if field_separator == "," and not pc.any(pc.match_substring(texts_with_separator, ",")).as_py():
        return "."
    is_ambiguous = _match_pattern(texts_with_separator, r"^[1-9][0-9]{0,2}[.,][0-9]{3}" + _UNIT_SUFFIX_PATTERN)
    unambiguous_texts = texts_with_separator.filter(~is_ambiguous)
    candidates = {
        candidate
        for candidate, thousands_separator in (".,", ",.")
        if _match_pattern(
            unambiguous_texts, rf"^[^{candidate}]*[{candidate}][^.,]*$|[{thousands_separator}].*[{thousands_separator}]"
        ).any()
    }
    if len(candidates) == 1:
        return candidates.pop()
    ambiguous_texts = [
        text for text in texts_with_separator.filter(is_ambiguous).to_pylist() if candidates or "," in text
    ]
    if ambiguous_texts and (candidates or field_separator != ";"):
        raise InvalidCellError(
            ambiguous_texts[0], "may have decimals or thousands; write numbers without thousands separators"
        )
    return "," if candidates or ambiguous_texts else "."


def parse_amounts(texts: pa.Array, decimal_separator: str, amounts_per_unit: int) -> FloatArray:
    """Return the numbers or quantities in `texts` times `amounts_per_unit`, rounded up without float error."""
    normalized_texts = _normalize_decimal_separator(texts, decimal_separator)
    values = _parse_plain_numbers(normalized_texts)
    nearest_amounts = np.round(values * amounts_per_unit)
    amounts: FloatArray = nearest_amounts + (values > nearest_amounts / amounts_per_unit)
    # A float cannot tell 0.1 from 0.10000000000000000001, which rounds up.
    amounts[(values == nearest_amounts / amounts_per_unit) & (pc.binary_length(normalized_texts).to_numpy() > 16)] = (
        np.nan
    )
    thousands_pattern = re.compile(
        rf"[1-9][0-9]{{0,2}}([{',' if decimal_separator == '.' else '.'}'\s][0-9]{{3}})+(?![0-9])"
    )

    def parse_exact_amount(text: str) -> float:
        if integer_part := thousands_pattern.match(text):
            text = re.sub(r"\D", "", integer_part[0]) + text[integer_part.end() :]
        text = re.sub(r"\s(?=[A-Za-z]+$)|(?<=[kMGTi])B$", "", text.replace(decimal_separator, "."))
        return math.ceil(parse_quantity(text) * amounts_per_unit)

    return _parse_remaining_cells(
        amounts, texts, parse_exact_amount, "is not a number or a quantity such as 250m or 512Mi"
    )


def parse_timestamps_s(texts: pa.Array, decimal_separator: str) -> FloatArray:
    """Parse epoch times (in seconds, milli-, micro- or nanoseconds) or dates. The default time zone is UTC."""
    values = _parse_plain_numbers(_normalize_decimal_separator(texts, decimal_separator))
    if len(values) and ((values > 30_000) & (values < 60_000)).all() and (values % 1).any():
        raise InvalidCellError(texts[0].as_py(), "looks like a spreadsheet's day number; format the column as dates")
    values /= 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nan_to_num(values))
    is_day_first = _detect_day_first(texts.filter(np.isnan(values)).to_pylist())
    error_message = "is not a time such as 2026-01-31T09:30:00Z or 1769851800"
    values = _parse_remaining_cells(values, texts, lambda text: _parse_date_s(text, is_day_first), error_message)
    if (out_of_range_indexes := np.flatnonzero((values > _YEAR_2200_S) | (values < 0))).size:
        raise InvalidCellError(texts[out_of_range_indexes[0]].as_py(), error_message)
    return values


def parse_positive_integers(texts: pa.Array, *, is_percent: bool) -> FloatArray:
    """Parse whole numbers from 1 to 999,999. They may have zeros as decimals and, if `is_percent`, a percent sign."""
    pattern = re.compile(r"\+?0*([1-9][0-9]{0,5})([.,](0{1,2}|0{4,}))?" + (r"(\s?%)?" if is_percent else ""))

    def parse_integer(text: str) -> float:
        if (match := pattern.fullmatch(text)) is None:
            raise ValueError(text)
        return int(match[1])

    expected = "a whole percentage above 0, such as 70" if is_percent else "a whole number above 0"
    return _parse_remaining_cells(np.full(len(texts), np.nan), texts, parse_integer, f"is not {expected}")


def parse_booleans(texts: pa.Array) -> FloatArray:
    try:
        return np.array([_BOOLEAN_VALUES[text.lower().replace(",", ".")] for text in texts.to_pylist()])
    except KeyError:
        text = next(text for text in texts.to_pylist() if text.lower().replace(",", ".") not in _BOOLEAN_VALUES)
        raise InvalidCellError(text, "is neither 1 nor 0") from None


def is_missing_name(text: str) -> bool:
    """Whether `text` is empty or a null marker such as `N/A`. Lowercase words such as `none` are valid names."""
    return text.lower() in _NULL_MARKERS and not (text.isalpha() and text.islower())


def _match_pattern(texts: pa.Array, pattern: str) -> BoolArray:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def _normalize_decimal_separator(texts: pa.Array, decimal_separator: str) -> pa.Array:
    """Replace decimal commas by points. Existing points may then group thousands, so they are masked as `_`."""
    return texts if decimal_separator == "." else pc.replace_substring(pc.replace_substring(texts, ".", "_"), ",", ".")


def _parse_plain_numbers(texts: pa.Array) -> FloatArray:
    is_plain = _match_pattern(texts, _PLAIN_NUMBER_PATTERN)
    values = np.full(len(texts), np.nan)
    values[is_plain] = texts.filter(is_plain).cast(pa.float64()).to_numpy()
    return values


def _parse_remaining_cells(
    values: FloatArray, texts: pa.Array, parse: Callable[[str], float], error_message: str
) -> FloatArray:
    unparsed_indexes = np.flatnonzero(np.isnan(values))
    for index, text in zip(unparsed_indexes.tolist(), texts.take(unparsed_indexes).to_pylist(), strict=True):
        try:
            if text.lower() not in _NULL_MARKERS:
                values[index] = parse(text)
        except (ValueError, OverflowError):
            raise InvalidCellError(text, error_message) from None
    return values


def _detect_day_first(texts: list[str]) -> bool:
    dates = [match for text in texts if (match := _DAY_AND_MONTH_PATTERN.match(text))]
    is_day_first = any(int(date[1]) > 12 or date[2] == "." for date in dates)
    is_month_first = any(int(date[3]) > 12 for date in dates)
    if is_day_first == is_month_first and (ambiguous_dates := [date for date in dates if int(date[1]) != int(date[3])]):
        raise InvalidCellError(
            ambiguous_dates[0].string, "may have the day or the month first; write dates as 2026-01-31"
        )
    return is_day_first


def _parse_date_s(text: str, is_day_first: bool) -> float:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        is_day_first = is_day_first and _DAY_AND_MONTH_PATTERN.match(text) is not None
        # dateutil fills missing fields from `default`, so two different defaults reveal an incomplete date.
        timestamp, control_timestamp = (
            date_parser.parse(text, default=default, dayfirst=is_day_first, tzinfos=_resolve_utc_offset_s)
            for default in (datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 3, tzinfo=UTC))
        )
        if timestamp != control_timestamp:
            raise
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()


def _resolve_utc_offset_s(name: str | None, offset_s: int | None) -> int:
    if name and offset_s is None:
        raise ValueError(f"time zone name {name!r} is ambiguous")
    return offset_s or 0
