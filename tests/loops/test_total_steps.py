"""The planned steps are checked against the steps that the same code really makes."""

import pytest
import torch

import perfnb
from perfnb.api.scripts import Script
from perfnb.views import headlines
from tests.support import jobs

SETUP = """
import argparse, torch
from torch.utils.data import DataLoader
from tqdm import tqdm, trange
net = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.StepLR(opt, 1)
X, args, config = torch.ones(20, 4), argparse.Namespace(epochs=3, k=2), {"n": 6, "amp": False}
loader = DataLoader(X, 3)
def learn():
    net(X).mean().backward()
    opt.step()
def evaluate():
    for x in loader:
        net(x)
        break
def epoch_of(batches, epoch):
    bar = tqdm(batches, desc=f"{epoch}")
    for i, x in enumerate(bar):
        learn()
def repeat(n):
    for _ in range(n):
        learn()
class Touchy:
    reads = 0
    @property
    def n(self):
        Touchy.reads += 1
        assert Touchy.reads == 1
        return 4
"""
ACCUMULATE = "for e in range(2):\n for i, x in enumerate(loader):\n  net(x).sum().backward()\n  if "
EXACT = [
    "n = 4\nfor s in range(n): learn(); n += 1",
    "for e in range(args.epochs):\n for x in loader: learn()\n schedule.step(); evaluate()",
    "for step in trange(1, config['n'] + 1): learn()\nevaluate()",
    "for e in range(2):\n for at in range(0, len(X), 8): learn()",
    "for at in range(X.size(0) // 4): learn()",
    "for e in range(2): epoch_of(loader, e)",
    "for e in range(2):\n with tqdm(loader) as bar:\n  for x in bar: learn()",
    "for x, _ in zip(loader, range(5)):\n if config['amp']: pass\n else: learn()",
    ACCUMULATE + "(i + 1) % args.k == 0: opt.step()",
    ACCUMULATE + "(i + 1) % 3 == 0 or i == len(loader) - 1: opt.step()",
    "for s in range(4):\n for _ in range(3): net(X).sum().backward()\n opt.step()",
    "g = torch.optim.SGD([torch.ones(1)])\nfor x in loader: learn(); g.step()",
]
AT_MOST = [
    "for s in range(9):\n learn()\n if s == 4: break",
    "for s in range(9):\n if s == 4: continue\n learn()",
    "def f():\n for s in range(9):\n  learn()\n  if s == 4: return\nf()",
]
UNKNOWN = [
    "s = 0\nwhile s < 5: learn(); s += 1",
    "repeat(3); repeat(4)",
    "for s in range(3): learn()\nrepeat(2)",
    "for n in (3, 5): repeat(n)",
    "for e in range(2): repeat(3 + e)",
    "for e in range(2):\n for s in range(3 + e): learn()",
    "for size in (3, 5):\n loader = DataLoader(X, size)\n for x in loader: learn()",
    "for s in range(3):\n learn()\n learn()",
    "for e in range(2):\n repeat(3)\n learn()",
    "for e in range(2): [learn() for _ in range(3)]",
    "for e in range(2): list(map(lambda _: learn(), range(3)))",
    "for s in range(Touchy().n): learn()",
    "t = Touchy()\nfor s in range(t.n): learn()",
    "for s in (n for n in range(4)): learn()",
    "n = 4\nfor e in range(2):\n for s in range(n): learn()\n n += 1",
    ACCUMULATE + "i % 3 == 2: opt.step()\n opt.step()",
    ACCUMULATE + "str(i) in '135': opt.step()",
]


def run(tmp_path, code, **limit):
    (tmp_path / "job.py").write_text(SETUP + code)
    with perfnb.profile(display=False, **limit) as found:
        Script([tmp_path / "job.py"]).run()
    return perfnb.load(found.id)._record


@pytest.mark.parametrize("code", EXACT)
def test_known(tmp_path, code):
    record = run(tmp_path, code)
    assert (record.planned_steps, record.may_end_sooner) == (len(record.steps), False)


@pytest.mark.parametrize("code", AT_MOST)
def test_an_upper_bound_says_so(tmp_path, code):
    assert " of up to 9 steps" in headlines.position(run(tmp_path, code))


@pytest.mark.parametrize("code", UNKNOWN)
def test_unknown(tmp_path, code):
    record = run(tmp_path, code, steps=3)  # before a wrong number could be withdrawn
    assert record.planned_steps is None and "whole run" not in headlines.position(record)


def test_a_stopped_run_projects_the_whole(tmp_path):
    line = headlines.position(run(tmp_path, "repeat(10**7)", steps=6))
    assert "6 of 10,000,000 steps" in line and "stopped early · whole run about" in line


def test_loops_around_the_block_do_not_count():
    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(2):
        with perfnb.profile(display=False) as found:
            for _ in range(5):
                net(torch.ones(1, 2)).sum().backward()
                optimizer.step()
        assert found._record.planned_steps == 5


@pytest.mark.filterwarnings("ignore")
def test_lightning_is_stopped_and_knows_its_total(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = jobs.classifier()

        def training_step(self, batch, _):
            return self.net(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    trainer = lightning.Trainer(
        max_epochs=5, accelerator="cpu", accumulate_grad_batches=3, barebones=True
    )
    with perfnb.profile(display=False, steps=3) as found:
        trainer.fit(Lit(), jobs.loader(50))
    assert (trainer.global_step, len(found.steps), found._record.planned_steps) == (3, 3, 10)


@pytest.mark.filterwarnings("ignore")
def test_the_hugging_face_trainer_is_stopped_and_knows_its_total(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).mean()}

    arguments = transformers.TrainingArguments(
        tmp_path, gradient_accumulation_steps=2, save_strategy="no", report_to="none", use_cpu=True
    )
    trainer = transformers.Trainer(Net(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 64)
    with perfnb.profile(display=False, steps=5) as found:
        trainer.train()
    assert (trainer.state.global_step, len(found.steps), found._record.planned_steps) == (5, 5, 12)
