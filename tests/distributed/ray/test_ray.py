"""A real Ray cluster. One start serves all the jobs."""

import socket
import sys

import pytest
import torch

import perfnb
from perfnb import PerfnbError
from tests.support import cluster, ranks
from tests.support.jobs import missing

pytestmark = pytest.mark.timeout(700)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not cluster.can_isolate():
        missing("needs unshare, to cut Ray off from the network")
    folder = tmp_path_factory.mktemp("ray") / "work"
    folder.mkdir()
    ranks.write_photos(folder.parent / "photos")
    jobs = "too_many", "photos", "stopped", "dying"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PERFNB_HOME", str(folder / "store"))
        command = [sys.executable, "-m", "tests.support.on_ray", *jobs]
        done = cluster.beside_cluster(command, folder, timeout=680)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def result(folder, monkeypatch):
    monkeypatch.setenv("PERFNB_HOME", str(folder / "store"))
    monkeypatch.chdir(folder)
    return lambda job: torch.load(folder / job)


@pytest.mark.ray
def test_two_workers_fed_by_ray_data_match_a_local_run_and_compare_with_it(result):
    shared, alone = result("photos"), ranks.photos(2)
    ranks.assert_alike(shared, alone)
    table = perfnb.compare(alone["id"], shared["id"], display=False).table
    assert table.verdict.tolist() == ["baseline", "untested"]
    assert table.speedup.iloc[1] > 0


@pytest.mark.ray
def test_metrics_arrive_while_it_runs_and_stop_frees_the_workers(result):
    stopped = result("stopped")
    assert any(
        status == "running" and steps and points for status, steps, points in stopped["seen"]
    )
    assert (stopped["raised"], stopped["free"]) == ("KeyboardInterrupt: ", 4)
    run = perfnb.load(stopped["id"])
    assert run.status == "interrupted"
    assert run.ranks.steps.tolist() == [len(run.steps)] * 2
    assert not torch.equal(stopped["weights"]["body.0.weight"], ranks.Net().body[0].weight)


@pytest.mark.ray
def test_a_dead_worker_fails_the_run_and_keeps_what_was_recorded(result):
    dying = result("dying")
    run = perfnb.load(dying["id"])
    assert run.status == "failed" and run.error.startswith("The worker of rank 1 died")
    assert dying["raised"].endswith(run.error) and dying["free"] == 4
    assert len(run.steps) > 0 and "train/loss" in set(run.metrics.name)


@pytest.mark.ray
def test_more_workers_than_the_cluster_has_cpus_are_refused(result):
    assert result("too_many").startswith("5 workers need 5 CPUs, and the cluster has 4")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ray": "local"}, "starts no cluster"),
        ({"ray": "ray://127.0.0.1:10001"}, "Ray Client"),
        ({"ray": True}, "HOST:PORT"),
        ({"ray": "auto", "workers": 0}, "workers is 0"),
        ({"ray": "auto", "device": "cuda:1"}, "Ray picks the GPUs"),
        ({"ray": "auto", "sweep": {"lr": [1, 2]}}, "sweep takes neither"),
    ],
)
def test_what_cannot_run_is_refused_before_ray_is_touched(monkeypatch, options, cause):
    monkeypatch.setattr("perfnb.distributed.ray.planning.joined", None)
    with pytest.raises(PerfnbError, match=cause):
        perfnb.train("mlp", display=False, **options)


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(PerfnbError, match="No Ray cluster answers"):
            perfnb.train("mlp", ray=f"127.0.0.1:{closed.getsockname()[1]}", display=False)
    assert perfnb.runs().empty
