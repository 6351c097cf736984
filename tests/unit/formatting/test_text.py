from trimtab.formatting.text import render_table


def test_table_aligns_columns_and_strips_trailing_space():
    rows = [("NAME", "PODS", "REASON"), ("checkout", "2", "ok")]
    assert render_table(rows, right_aligned={1}) == "NAME      PODS  REASON\ncheckout     2  ok\n"
    assert render_table(rows, gap_width=3) == "NAME       PODS   REASON\ncheckout   2      ok\n"


def test_table_escapes_cells_before_measuring_width():
    assert render_table([("\x1b", "{0}"), ("a", "b")]) == "\\x1b  {0}\na     b\n"
