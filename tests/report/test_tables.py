import pytest

from imatrix.report.tables import Table, TerminalLayout

TABLE = Table(["Name", "A", "B", "C"], [["模型-q4.gguf", 0.123456, None, 12345]])


@pytest.mark.parametrize(
    ("room", "lines", "hidden"),
    [
        (None, ["Name               A  B      C", "模型-q4.gguf  0.1235  -  12345"], []),
        (29, ["Name               A      C", "模型-q4.gguf  0.1235  12345"], ["B"]),
        (26, ["Name       A  B      C", "模型-q4.gguf\n      0.1235  -  12345"], []),
        (5, ["Name       A", "模型-q4.gguf\n      0.1235"], ["B", "C"]),
    ],
)
def test_a_narrow_terminal_loses_columns_by_rank_and_never_part_of_a_cell(room, lines, hidden):
    layout = TerminalLayout(TABLE, [0, 0, 2, 1], room)
    assert [layout.line(row) for row in (TABLE.headers, *TABLE.rows)] == lines
    assert layout.hidden == hidden
