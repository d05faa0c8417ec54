import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfnb.analysis.thinning import Envelope, Sums

chunks = st.lists(st.integers(0, 700), min_size=1, max_size=12).filter(sum)


@given(chunks, st.integers(0, 99))
def test_an_envelope_is_bounded_and_keeps_its_spikes_and_ends(sizes, seed):
    y, line = np.random.default_rng(seed).normal(size=sum(sizes)), Envelope(limit=50)
    for part in np.split(np.arange(len(y)), np.cumsum(sizes)):
        line.extend(part, y[part])
        assert len(line.x) <= 50
    assert {0, len(y) - 1, y.argmin(), y.argmax()} <= set(line.x)
    assert np.array_equal(line.y, y[line.x.astype(int)]) and (np.diff(line.x) > 0).all()


@given(chunks)
def test_sums_are_bounded_and_exact_however_the_rows_arrive(sizes):
    values, sums = np.arange(sum(sizes)) % 17.0, Sums(("v",), limit=20)
    for part in np.split(values, np.cumsum(sizes)):
        sums.extend({"v": part})
    assert len(sums["v"]) <= 20 and sums["rows"].sum() == len(values)
    assert sums["v"] == pytest.approx(np.add.reduceat(values, sums["first"].astype(int)))
