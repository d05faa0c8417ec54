"""A sweep: each combination of settings trained several times, in turns, and each run stored."""

from __future__ import annotations

import dataclasses
import itertools
import secrets
import time
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from perfnb.errors import PerfnbError, nearest
from perfnb.memory import heap
from perfnb.options import Options, described
from perfnb.recording.recorder import Recorder
from perfnb.records import format, store
from perfnb.records.record import Record
from perfnb.records.writer import StoreWriter
from perfnb.training import session
from perfnb.training.job import device_for, label, make_job
from perfnb.trials.copies import copies, refuse_one_shot, starting_state
from perfnb.trials.interleaving import Report, Trials, describe
from perfnb.trials.isolation import Isolation

_WARM_UP_STEPS = 2


def combinations(options: Options, sweep: Any, prefix: str | None) -> dict[str, Options]:
    """Each candidate's options, by its name. The first values make the baseline."""
    if not isinstance(sweep, Mapping) or not sweep:
        raise PerfnbError(f"sweep is {sweep!r:.40}; give a dict such as {{'prefetch': [0, 2]}}.")
    axes = [_axis(str(key), values) for key, values in sweep.items()]
    found: dict[str, Options] = {}
    for picks in itertools.product(*axes):
        name = " ".join([*([prefix] if prefix else []), *(word for word, _, _ in picks)])
        store.check_name(name)
        found[name] = dataclasses.replace(options, **{key: value for _, key, value in picks})
        found[name].speedups()  # refuses those that exclude each other
        refuse_one_shot(found[name], "data", "val")
    return found


def _axis(given: str, values: Any) -> list[tuple[str, str, Any]]:
    key = given.replace("-", "_")
    if key not in (known := described(Options)):
        raise PerfnbError(
            f"{given!r} cannot be swept; name one of train's settings.{nearest(key, known)}"
        )
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    values = list(values) if is_list else []
    if not values:
        raise PerfnbError(f"The sweep has no list of values for {key}; give one, such as [1, 2].")
    words = [_word(value) for value in values]
    # The same value twice is a fair question: it shows how much runs differ by chance.
    words = [w if words.count(w) == 1 else f"{w}#{at + 1}" for at, w in enumerate(words)]
    return [(f"{key}={word}", key, value) for word, value in zip(words, values, strict=True)]


def _word(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value if value is None or hasattr(value, "__float__") else label(value))


class Sweep:
    def __init__(self, candidates: dict[str, Options], repeats: int, report: Report) -> None:
        self.records: dict[str, list[Record]] = {name: [] for name in candidates}
        self._candidates, self._repeats, self._report = candidates, repeats, report
        self._group = secrets.token_hex(4)
        self._state = starting_state(*candidates.values())
        self._isolation: Isolation | None = None
        self._round = self._started = 0

    def run(self) -> None:
        self._isolate()
        for name in self._candidates:
            self._report(0, f"warming up {name}")
            self._warm_up(name, self._isolation)
        trials = Trials(self._candidates, self._state, may_fail=self._candidates)
        for _ in range(self._repeats):
            self._round += 1
            trials.round(self._trial)
            if not trials.running:
                raise next(iter(trials.errors.values()))
        if self._isolation and heap.changed_for_good():
            warnings.warn(
                "Runs without the cache may be faster here than in a fresh process, since a large "
                "job has changed this one's allocator for good; restart it to be sure.",
                stacklevel=1,
            )

    def _isolate(self) -> None:
        """Fork the trials if only some retain the heap, which would speed up the others too."""
        stock = [n for n, options in self._candidates.items() if "cache" not in options.speedups()]
        if len(stock) in (0, len(self._candidates)):
            return
        options = self._candidates[stock[0]]
        device = device_for(options.model, options.device)
        if device.type != "cpu":
            return
        self._report(0, "warming up")
        self._isolation, began = Isolation(device), time.perf_counter()
        if self._warm_up(stock[0]):
            seconds = 3 * (time.perf_counter() - began) + 5
            self._isolation.prove(partial(_first_steps, options), seconds)

    def _warm_up(self, name: str, isolation: Isolation | None = None) -> bool:
        """Return whether its first steps ran. Round 1 stores any error but a PerfnbError."""
        work = partial(_first_steps, self._candidates[name])
        trials = Trials([name], self._state, may_fail=[name])
        trials.warm_up(lambda _: isolation.run(work) if isolation else work())
        if isinstance(error := trials.errors.get(name), PerfnbError):
            raise error
        return error is None

    def _trial(self, name: str) -> float:
        done = self._started / (self._repeats * len(self._candidates))
        self._report(done, f"round {self._round} of {self._repeats} · {name}")
        self._started += 1
        place = list(self._candidates).index(name)
        trial = {"group": self._group, "round": self._round, "place": place}
        record = Record(name, config={"trial": trial})
        work = partial(_stored_run, self._candidates[name], record)
        try:
            record = self._isolation.run(work) if self._isolation else work()
        except Exception as error:
            if record.status == "running":  # it failed before its first step, or in a child
                _store_failure(record, error)
            self._started += self._repeats - self._round
            raise
        finally:
            self.records[name].append(record)
        return 1 / record.throughput if record.throughput else float("nan")


def _first_steps(options: Options) -> float:
    with copies(dataclasses.replace(options, steps=_WARM_UP_STEPS)) as own:
        job, recorder = make_job(own), Recorder(Record("warm-up"))
        job.inputs = dataclasses.replace(job.inputs, val=None)
        session.run(job, recorder)
    return recorder.record.wall


def _stored_run(options: Options, record: Record) -> Record:
    with copies(options) as own:
        recorder = Recorder(record)
        job = make_job(own)
        job.config.update(record.config)
        session.describe(job, recorder)
        recorder.listen(StoreWriter(store.home()))
        with recorder.running():
            session.run(job, recorder)
    return record


def _store_failure(record: Record, error: Exception) -> None:
    folder = store.home() / record.id
    if (folder / format.HEADER).exists():
        vars(record).update(vars(format.read_record(folder)))
    record.status, record.error = "failed", record.error or describe(error)
    StoreWriter(store.home()).close(record)
