import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from perfnb.analysis.trace.intervals import Intervals

PAIRS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=8)
TIMES = np.arange(31.0)


def both(pairs):
    intervals = Intervals([start for start, _ in pairs], [end for _, end in pairs])
    return intervals, {time for start, end in pairs for time in range(start, end)}


@given(PAIRS, PAIRS)
def test_intervals_behave_like_sets_of_moments(first, second):
    (a, moments_a), (b, moments_b) = both(first), both(second)
    for found, moments in (
        (a | b, moments_a | moments_b),
        (a & b, moments_a & moments_b),
        (a - b, moments_a - moments_b),
    ):
        assert set(np.flatnonzero(found.contains(TIMES))) == moments
        assert found.seconds == len(moments)
        assert found.before(TIMES).tolist() == [sum(m < t for m in moments) for t in TIMES]
        if moments:
            assert found.after(np.arange(len(moments)) + 1).tolist() == [
                moment + 1 for moment in sorted(moments)
            ]
