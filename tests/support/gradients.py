"""An op's output and gradients, and their distance from torch's in float64."""

import torch

from tests.support.kernel_checks import values

ACCURACY = 2e-5


def results(op, inputs, dtype=torch.float32, twice=False):
    """With `twice`, the gradients are those of the first gradients' size."""
    leaves = [t.to(dtype).detach().requires_grad_() for t in inputs]
    out = op(*leaves)
    upstream = values(out.shape, seed=9).to(dtype)
    grads = torch.autograd.grad(
        out.square() if twice else out, leaves, upstream, create_graph=twice
    )
    if twice:
        grads = torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)
    return [out.detach(), *grads]


def assert_accurate(ours, theirs, inputs, twice=False):
    found = results(ours, inputs, twice=twice)
    for a, b in zip(found, results(theirs, inputs, torch.float64, twice), strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() <= ACCURACY * b.norm().clamp(min=1)
    return found


def assert_nothing_is_lost(ours, theirs, inputs):
    """Whatever torch makes NaN or infinite is not finite in our results either."""
    for a, b in zip(results(ours, inputs), results(theirs, inputs), strict=True):
        assert not (a.isfinite() & ~b.isfinite()).any()


def assert_same_bits_on_any_number_of_threads(op, inputs):
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            found.append(results(op, inputs))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*found, rtol=0, atol=0)
