"""Real gloo ranks. One launch runs all the jobs that end well, since starting ranks is slow."""

import numpy as np
import pytest
import torch

import perfnb
from perfnb.recording.cores import available_cores
from perfnb.views.report import html
from perfnb.views.report.text import as_text
from tests.support import ranks

LIKE_ONE_PROCESS = "dataset", "accumulated", "digits", "photos"
LIKE_ONE_PROCESS += "checkpointed", "unfrozen", "accelerated"
OTHERS = "uneven", "alike_in_length", "own_sampler", "slow_rank", "own_loop", "one_rank_profiled"
OTHERS += "rank_0_profiled", "validating_on_one", "seeded_alike", "autotuned", "overflowing"
OTHERS += "sparse", "with_batch_norm"


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "work"
    folder.mkdir()
    ranks.write_photos(folder.parent / "photos")
    done = ranks.torchrun(folder, *LIKE_ONE_PROCESS, *OTHERS)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def result(launched, monkeypatch):
    monkeypatch.setenv("PERFNB_HOME", str(launched / "store"))
    monkeypatch.chdir(launched)
    return lambda scenario, rank=0: torch.load(launched / f"{scenario}.{rank}")


@pytest.mark.parametrize("scenario", LIKE_ONE_PROCESS)
def test_two_ranks_match_one_process_at_the_doubled_batch(result, scenario):
    first, second, alone = result(scenario), result(scenario, 1), getattr(ranks, scenario)(2)
    assert first["id"] == second["id"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    ranks.assert_alike(first, alone)


def test_autotune_switches_all_ranks_alike_and_gives_them_one_answer(result):
    first, second = result("autotuned"), result("autotuned", 1)
    assert first["used"] == second["used"] and any(first["used"])
    assert first["tuning"] == second["tuning"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert second["losses"] == pytest.approx(second["stock"], rel=1e-3)


@pytest.mark.parametrize("loop", ["weights", "own_loop"])
def test_all_ranks_skip_a_step_that_overflows_on_one(result, loop):
    first, second = result("overflowing"), result("overflowing", 1)
    torch.testing.assert_close(first[loop], second[loop], rtol=0, atol=0)
    torch.testing.assert_close(first[loop], first["second_step"], rtol=0, atol=1e-4)


def test_ranks_share_the_cores_for_decoding(result):
    threads = perfnb.load(result("photos")["id"]).stages.threads["decode"]
    assert threads == max(1, min(16, available_cores() // 2))


def test_the_rank_with_the_shorter_share_keeps_in_step(result):
    first, second = result("uneven"), result("uneven", 1)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    run = perfnb.load(first["id"])
    assert run.steps.samples.tolist() == 2 * [8, 8, 6, 4, 4, 4, 4, 4, 4, 4]
    assert run.ranks.samples.tolist() == [20, 80]
    assert "its own share" in run.notes["ranks"]


def test_ranks_end_with_the_same_buffers(result):
    first, second = (result("with_batch_norm", rank)["weights"] for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["0.num_batches_tracked"] == 6


def test_sparse_gradients_are_refused(result):
    assert "sparse=False" in result("sparse") == result("sparse", 1)


def test_data_that_differs_among_ranks_is_not_shared_out_again(result):
    assert perfnb.load(result("alike_in_length")["id"]).ranks.samples.tolist() == [16, 16]


def test_a_distributed_sampler_is_followed_and_told_the_epoch(result):
    first, second = (result("own_sampler", rank)["seen"] for rank in (0, 1))
    assert sorted(first[:8] + second[:8]) == sorted(first[8:] + second[8:]) == list(range(16))
    assert first[:8] != first[8:]


@pytest.mark.parametrize("scenario", ["slow_rank", "own_loop"])
def test_a_slow_rank_is_named_with_its_cause(result, scenario):
    run = perfnb.load(result(scenario)["id"])
    [finding] = (finding for finding in run.findings if finding.kind == "straggler")
    assert (finding.where, finding.cause) == ("rank 1", "data")
    assert "Slow.__getitem__" in finding.message
    assert run.ranks.waiting[0] > run.ranks.waiting[1]
    assert run.ranks.data[1] > 29 * 8 * ranks.Slow.seconds > run.ranks.data[0]
    for page in (html.render(run._record), as_text(run._record)):
        assert "rank 0" in page and "waiting" in page


def test_profile_weights_each_ranks_loss_by_its_samples(result):
    first, second = result("own_loop"), result("own_loop", 1)
    run = perfnb.load(first["id"])
    assert run.config["model"] == "Sequential"  # not the wrapper
    assert run.steps.samples.tolist() == [15] * 30
    expected = (7 * np.array(first["losses"]) + 8 * np.array(second["losses"])) / 15
    np.testing.assert_allclose(run.metrics.query("name == 'train/loss'").value, expected, 1e-6)
    assert run.epochs["train/loss"][1] == pytest.approx(expected.mean())


def test_a_profile_that_rank_0_has_no_part_in_is_still_stored(result):
    assert perfnb.load("rank 1 alone").id == result("one_rank_profiled", 1)["id"]


def test_a_profile_of_rank_0_alone_keeps_its_steps_and_leaves_forks_terminable(result):
    found = result("rank_0_profiled")
    run = perfnb.load(found["id"])
    assert (run.status, len(run.steps), found["is_default"]) == ("interrupted", 5, True)
    assert run.ranks.status.tolist() == ["interrupted", "absent"]


def test_one_rank_may_validate_for_all(result):
    found, model = result("validating_on_one"), ranks.Net()
    model.load_state_dict(found["weights"], strict=False)
    x, y = ranks.rows(6, 1).tensors
    expected = torch.nn.functional.cross_entropy(model(x), y).item()
    assert perfnb.load(found["id"]).epochs["val/loss"][1] == pytest.approx(expected)


def test_ranks_that_were_seeded_alike_draw_apart_only_while_they_train(result):
    first, second = result("seeded_alike"), result("seeded_alike", 1)
    assert not set(first["during"]) & set(second["during"])
    assert first["after"] == second["after"]


@pytest.mark.parametrize(
    ("scenario", "error"), [("raising", "Rank 1: ZeroDivisionError"), ("dying", "Rank 1 died")]
)
def test_a_failed_rank_fails_the_run_and_is_named(tmp_path, scenario, error):
    assert ranks.torchrun(tmp_path, scenario).returncode
    run = perfnb.load("last")
    assert run.status == "failed" and run.error.startswith(error)
    assert 0 < len(run.steps) <= 120
    assert set(run.steps.samples) == {16}
