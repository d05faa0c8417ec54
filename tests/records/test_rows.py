import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from perfnb.records import rows


@given(st.lists(st.integers(0, 9)), st.integers(-5, 30), st.none() | st.integers(-5, 30))
def test_rows_read_as_a_list_would_across_blocks(monkeypatch, counts, start, stop):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 4)
    table, expected = rows.Rows(("a", "b")), []
    for count in counts:
        new = [(len(expected) + at, -1.0) for at in range(count)]
        table.append(*new[0]) if count == 1 else table.extend(np.array(new))
        expected += [a for a, _ in new]
    assert len(table) == len(expected)
    assert table.read(start, stop)["a"].tolist() == expected[start:stop]
    assert table.pick(expected[::3])["a"].tolist() == expected[::3]
    assert table.read()["b"].tolist() == [-1] * len(expected)
