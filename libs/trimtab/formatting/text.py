"""Plain text and tables for a terminal."""

from collections.abc import Container, Iterable, Sequence


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters escaped, so that an object name cannot send commands to the terminal."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def render_table(rows: Iterable[Sequence[str]], *, right_aligned: Container[int] = (), gap_width: int = 2) -> str:
    """Return `rows`, of which the first is the header, as aligned lines that each end in a newline.

    Columns whose index is in `right_aligned` are padded on the left. Columns are `gap_width` spaces apart. Cells are
    escaped, and lines have no trailing space.
    """
    escaped_rows = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    line_format = (" " * gap_width).join(
        f"{{:{'>' if index in right_aligned else '<'}{width}}}" for index, width in enumerate(widths)
    )
    return "".join(line_format.format(*row).rstrip() + "\n" for row in escaped_rows)
