"""CSV that a spreadsheet can open safely."""

import csv
import io
from collections.abc import Iterable

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if it is a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(cell, str) and (cell.startswith(_FORMULA_PREFIXES) or cell.lstrip().startswith("="))
    return f"'{cell}" if is_formula else cell


def format_safe_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV, with `escape_formula` applied to every cell."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()
