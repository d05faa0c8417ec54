"""The default path against --plain, each run in a fresh process."""

from functools import partial

from benchmarks.rounds import in_fresh_process, interleaved, ratios, spread

ROUNDS = 5
JOBS = (
    ("--epochs=5",),
    ("--image-size=96", "--batch-size=64", "--epochs=1"),
    ("mlp",),
)


def main() -> None:
    for job in JOBS:
        in_fresh_process(*job)  # so that no timed run compiles or holds a trial
        runs = interleaved(
            {
                "tuned": partial(in_fresh_process, *job),
                "plain": partial(in_fresh_process, *job, "--plain"),
            },
            ROUNDS,
        )
        speed = {name: [run.throughput for run in side] for name, side in runs.items()}
        peak = {
            n: [r.gauges.peak_memory_bytes.max() / 1e6 for r in side] for n, side in runs.items()
        }
        print(" ".join(job))
        for label, values in (("samples a second", speed), ("peak MB", peak)):
            print(
                f"  {label}: tuned {spread(values['tuned'], '.0f')}, plain "
                f"{spread(values['plain'], '.0f')}, ratio {spread(ratios(*values.values()))}",
                flush=True,
            )
