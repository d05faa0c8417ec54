"""Lightning's and transformers' own trainers."""

import pytest
import torch
import torch.nn.functional as F

import perfnb
from tests.support import jobs

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_speedups_keep_the_result(fit, reference, monkeypatch):
    """`fit` trains a new model and returns it."""
    monkeypatch.setattr("perfnb.tuning.in_loop._BLOCK_SECONDS", 1e-9)
    draws = torch.get_rng_state()
    with perfnb.faster(fused=False):
        jobs.assert_same_weights(fit(), reference)
    for block in (perfnb.faster(), perfnb.autotune(display=False)):
        with block:
            model = fit()
        jobs.assert_same_weights(model, reference, rtol=1e-4, atol=1e-5)
        assert torch.equal(torch.get_rng_state(), draws)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning(accumulate, tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = jobs.classifier(dropout=0.2), []

        def training_step(self, batch, _):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch, _):
            self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def fit():
        model = Lit()
        lightning.Trainer(
            max_epochs=3,
            accelerator="cpu",
            accumulate_grad_batches=accumulate,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
        ).fit(model, jobs.loader(50, shuffle=True), jobs.loader(40, 8))
        return model

    reference = fit()
    with perfnb.profile(display=False, log_every=1) as run:
        model = fit()
    jobs.assert_same_weights(model, reference)
    epoch = [16, 16, 16, 2] if accumulate == 1 else [32, 18]
    assert run.steps.samples.tolist() == epoch * 3
    assert run.steps.epoch.tolist() == [e for e in (1, 2, 3) for _ in epoch]
    losses = torch.tensor(model.losses).view(-1, accumulate).mean(1)
    assert jobs.series(run, "train/loss").tolist() == pytest.approx(losses.tolist(), rel=1e-5)
    assert set(jobs.series(run, "train/lr")) == {0.01}
    assert (run.breakdown > 0).all() and "net.0" in set(run.modules.path)
    assert_speedups_keep_the_result(fit, reference, monkeypatch)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_transformers(accumulate, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(30, (30, 12), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": at % 2} for at, row in enumerate(tokens)]

    def fit():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes)
        arguments = transformers.TrainingArguments(
            tmp_path,
            num_train_epochs=2,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=accumulate,
            eval_strategy="epoch",
            logging_steps=1,
            save_strategy="no",
            optim="adamw_torch",
            report_to="none",
            use_cpu=True,
        )
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:20])
        trainer.train()
        return model, [entry for entry in trainer.state.log_history if "loss" in entry]

    reference, _ = fit()
    with perfnb.profile(display=False, log_every=1) as run:
        model, history = fit()
    jobs.assert_same_weights(model, reference)
    epoch = [8, 8, 8, 6] if accumulate == 1 else [16, 14]
    assert run.steps.samples.tolist() == epoch * 2
    assert run.steps.epoch.tolist() == [e for e in (1, 2) for _ in epoch]
    for ours, theirs in (("train/loss", "loss"), ("train/lr", "learning_rate")):
        logged = [entry[theirs] for entry in history]
        assert jobs.series(run, ours).tolist() == pytest.approx(logged, rel=1e-3)
    assert (run.breakdown > 0).all() and "bert.encoder.layer.0" in set(run.modules.path)
    assert_speedups_keep_the_result(lambda: fit()[0], reference, monkeypatch)
