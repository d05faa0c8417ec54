"""What the user froze in eval mode stays so, and all else trains."""

import copy

import pytest
import torch
from torch import nn

from tests.support import jobs


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls, *layers):
        return cls(*layers).eval()


def network(backbone=nn.Sequential):
    torch.manual_seed(0)
    return nn.Sequential(
        backbone(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)), nn.Linear(8, 7)
    )


def new_head_after_eval(model):
    model.eval()[1].train()


@pytest.mark.parametrize(
    ("backbone", "prepare", "frozen"),
    [
        (nn.Sequential, lambda m: m[0].requires_grad_(False).eval(), "0"),
        (nn.Sequential, lambda m: m[0].eval(), "0"),
        (nn.Sequential, lambda m: m[0][1].eval(), "0.1"),
        (nn.Sequential, lambda m: m[0].requires_grad_(False), None),
        (nn.Sequential, lambda m: m.eval(), None),
        (nn.Sequential, new_head_after_eval, None),
        (nn.Sequential, lambda m: (new_head_after_eval(m), m[0].requires_grad_(False)), "0"),
        (Pretrained.from_pretrained, lambda m: None, None),
        (Pretrained.from_pretrained, lambda m: m[0].requires_grad_(False), "0"),
    ],
)
def test_the_weights_are_those_of_a_loop_that_freezes_by_hand(backbone, prepare, frozen):
    ours = network(backbone)
    prepare(ours)
    theirs, modes = copy.deepcopy(ours), [m.training for m in ours.modules()]
    run = jobs.train(ours, jobs.loader(), val=jobs.loader(), epochs=2, seed=0, fused=False)
    if frozen:
        part = theirs.get_submodule(frozen)
        theirs.register_forward_pre_hook(lambda *_: (part.eval(), None)[1])
    torch.manual_seed(0)
    jobs.by_hand(theirs, jobs.loader(), torch.optim.Adam(theirs.parameters()), 2, jobs.loader())
    jobs.assert_same_weights(ours, theirs)
    assert [m.training for m in ours.modules()] == modes
    assert f"mode: {frozen}." in run.notes["frozen"] if frozen else "frozen" not in run.notes
