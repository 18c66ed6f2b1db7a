import pytest
from rich.table import Table

from specray.cli.outputs import print_table

CELLS = ["a_task_with_a_long_name", "[b]arm", *(f"{n}.00x({n}.11-{n}.99)" for n in range(9))]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_no_cell_of_a_wide_table_is_cut(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    table = Table(*(f"heading{n}" for n in range(len(CELLS))))
    table.add_row(*CELLS)
    print_table(table)
    printed = capsys.readouterr().out
    assert [cell for cell in CELLS if cell not in printed] == []
    assert (max(map(len, printed.splitlines())) <= 80) == is_terminal
    assert (printed.count(CELLS[0]) > 1) == is_terminal
