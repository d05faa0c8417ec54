"""Made-up ranks, whose messages arrive in any order."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perfnb
from perfnb.analysis.findings.straggler import stragglers
from perfnb.distributed.collector import Collector
from perfnb.distributed.messages import Sender
from perfnb.records import store
from perfnb.records.record import Mean, Record
from perfnb.records.run import Run
from perfnb.records.writer import StoreWriter


def messages(samples, steps=6, status="finished"):
    """Epochs of three steps. Its loss is always `samples`, and only rank 0 validates."""
    record, sent = Record("job", environment={"device": "cpu"}), []
    sender = Sender(record, sent.append)
    for step in range(steps):
        epoch = 1 + step // 3
        record.add_metric("train/loss", Mean.of(samples**2, samples), step, epoch, False)
        record.add_metric("train/lr", 0.1, step, epoch, False)
        record.add_step(epoch, samples, samples, 1, 1, 1, 1)
        sender.update(record)
        if step % 3 == 2:
            record.add_metric("train/loss", Mean.of(3 * samples**2, 3 * samples), step, epoch, True)
            if samples == 1:
                record.add_metric("val/loss", Mean.of(step, 1), step, epoch, True)
    record.status = status
    sender.close(record)
    return sent if status != "running" else sent[:-1]


def gathered(mail, order, status="finished", listeners=()):
    collector = Collector(Record("job"), len(mail), list(listeners))
    for rank in order:
        collector.take([(rank, mail[rank].pop(0))])
        collector.update()
    collector.close(status, None)
    return Run(collector.whole)


@given(st.permutations([0, 1, 2] * 7))
def test_the_run_does_not_depend_on_when_messages_arrive(order):
    run = gathered([messages(1), messages(2), messages(7)], order)
    assert run.steps.samples.tolist() == [10] * 6
    assert run.steps.data.tolist() == [1] * 6
    values = run.metrics.groupby("name").value.apply(list).to_dict()
    assert values == {"train/loss": [5.4] * 6, "train/lr": [0.1] * 6, "val/loss": [2, 5]}
    assert run.epochs["train/loss"].tolist() == [5.4, 5.4]


def test_what_a_dead_rank_never_sent_is_left_out_and_the_rest_is_stored():
    mail = [messages(1, status="failed"), messages(3, 3, status="running")]
    run = gathered(mail, [0] * 7 + [1] * 3, "failed", [StoreWriter(store.home())])
    stored = perfnb.load(run.id)
    assert stored.steps.samples.tolist() == [4] * 3
    assert stored.metrics.query("name == 'train/loss'").value.tolist() == [2.5] * 3
    assert "train/loss" not in stored.epochs
    assert stored.ranks[["status", "steps"]].to_numpy().tolist() == [["failed", 6], ["crashed", 3]]
    assert math.isnan(stored.ranks.waiting[0])


def test_a_damaged_rank_names_the_run_to_delete():
    run = gathered([messages(1), messages(2)], [0, 1] * 7, listeners=[StoreWriter(store.home())])
    (store.home() / run.id / "ranks" / "1" / "run.json").write_text("{")
    with pytest.raises(perfnb.PerfnbError, match=f"perfnb delete {run.id}"):
        perfnb.load(run.id)


def team(*ranks):
    """Each rank is its samples and its own seconds a step; it waits in backward for the slowest."""
    whole, longest = Record("job"), max(sum(own) for _, *own in ranks)
    for samples, data, forward, backward in ranks:
        record, wait = Record("job"), 0.001 + longest - data - forward - backward
        for _ in range(101):
            record.add_step(1, samples, data, forward, backward + wait, 0, 0)
        record.waits["backward"] = 100 * wait
        whole.ranks.append(record)
    whole.seconds["backward"] = 100 * (longest + 0.001)
    return whole


USUAL = 8, 0.001, 0.004, 0.004


@pytest.mark.parametrize(
    ("slow", "cause"),
    [
        ((8, 0.011, 0.004, 0.004), "data"),
        ((8, 0.001, 0.004, 0.014), "backward"),
        ((16, 0.003, 0.008, 0.008), "samples"),
    ],
)
def test_a_straggler_is_named_with_its_cause_and_the_time_lost(slow, cause):
    [finding] = stragglers(team(USUAL, USUAL, slow))
    assert (finding.where, finding.cause) == ("rank 2", cause)
    assert finding.share == pytest.approx(0.5)
    assert "wait 10 ms a step" in finding.message


def test_ranks_that_keep_pace_have_no_straggler():
    assert not list(stragglers(team(USUAL, (8, 0.0015, 0.0045, 0.004))))
