import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from perfnb.kernels.dropout import cpu, op
from tests.support.gradients import results
from tests.support.kernel_checks import values


@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 20), st.integers(1, 30), st.integers(1, 30)),
    order=st.permutations(range(4)),
    p=st.floats(1e-9, 1 - 1e-6),
    earlier=st.integers(0, 700) | st.sampled_from([0, 623, 624, 625]),
    twice=st.booleans(),
)
def test_it_gives_torchs_bits_and_leaves_torchs_state(shape, order, p, earlier, twice):
    x, outcomes = values(shape, kind="special").permute(order), []
    assert op.refusal(x) is None
    for dropout in (op.with_kernels, F.dropout):
        torch.manual_seed(earlier)
        torch.rand(earlier)
        torch.randn(earlier % 2)  # which keeps a second normal number in the state
        found = results(lambda x, dropout=dropout: dropout(x, p), [x], twice=twice)
        outcomes.append([*found, torch.get_rng_state(), torch.tensor(found[0].is_contiguous())])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [311, 312, 313, 1872, 1873, 2184, 2185])
def test_a_mask_may_end_anywhere_in_the_generators_block(count):
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    for _ in range(3):
        expected = torch.empty(count).bernoulli_(0.5, generator=theirs).bool()
        assert torch.equal(cpu.draw(count, 0.5, ours), expected)
        assert torch.equal(ours.get_state(), theirs.get_state())


def test_the_last_bit_of_a_draw_counts():
    draws = torch.rand(50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for keep, is_kept in ((float(draws[7]), False), (float(draws[7]) + 2**-53, True)):
        mask = cpu.draw(50, keep, torch.Generator().manual_seed(0))
        assert torch.equal(mask, draws < keep) and mask[7] == is_kept


def test_memory_with_gaps_or_repeats_is_refused():
    assert op.refusal(values((4, 6), "sliced")) and op.refusal(values((1, 6)).expand(4, 6))
