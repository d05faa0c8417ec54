"""What `%perfnb` says on its own, and the examples under each `--help`."""

from __future__ import annotations

from perfnb.commands.grammar import COMMANDS

_WIDTH = 80
# `[job.py:]` is there only in a shell, where an object comes from a file. A line that begins with
# `%%` is for a notebook alone, and one that begins with `$` for a shell.
EXAMPLES = {
    "train": {
        "%%train": "as the first line of a cell that trains",
        "train --workers 4 train.py --lr 0.1": "a script, with its own flags after its name",
        "train": "a built-in model on built-in digits, to see the dashboard",
        "train [job.py:]net [job.py:]loader --epochs 3 --name mine": "your own model and data",
        "train --plain --name stock": "stock PyTorch, to compare against",
        "train mlp --sweep batch-size=64,256": "which value is faster",
    },
    "profile": {
        "%%profile --name mine": "as the first line of a cell that trains",
        "profile --ops train.py --lr 0.1": "a script, with its own flags after its name",
        "profile --steps 200 train.py": "stop early, and project the whole run's time",
    },
    "tune": {
        "%%tune": "as the first line of a cell that trains",
        "tune --steps 500 train.py --lr 0.1": "a script, with its own flags after its name",
        "tune --allow loading,precision,compile train.py": "also what may change the result",
        "tune [job.py:]net [job.py:]loader --budget 60": "on copies of a model",
    },
    "bench": {
        "bench old.py new.py --steps 50": "is new.py faster, and does it learn as well?",
        'bench a.py "a.py --workers 4" --steps 50': "a script with arguments",
        "bench kernels": "perfnb's kernels beside torch's",
        "bench ingest": "perfnb's image loader beside a DataLoader",
        "bench [job.py:]ways": "your own dict of callables",
        "%%bench": "as the first line of a cell to time",
    },
    "compare": {
        "compare stock mine": "is mine really faster than stock?",
        "$compare stock mine --fail-if-slower 5%": "as a check in CI",
    },
    "runs": {"runs": "newest first, from $PERFNB_HOME or else .perfnb/"},
    "show": {"show": "the newest run", "show mine": "the newest run of that name"},
    "import": {"import trace.json.gz --name mine": "where does the GPU idle, and why?"},
    "export": {
        "export last report.html": "one page that needs no network",
        "export last trace.json": "a timeline to open in Perfetto",
        "export mine --to tensorboard logs": "then: tensorboard --logdir logs",
        "export mine --to csv tables": "every table of the run",
    },
    "delete": {"delete last": "the newest run"},
    "doctor": {"doctor": "a table to paste into a bug report"},
}
_FIRST_STEPS = {
    "%%tune": "on top of a cell that trains: make it faster",
    "$tune train.py": "make a script faster",
    "%%profile": "on top of a cell: where does its time go?",
    "$profile train.py": "where does a script's time go?",
    "train": "watch a built-in model train",
    "compare stock mine": "which name's runs are faster?",
}


def overview(program: str) -> str:
    single = program.replace("%%", "%")
    commands = (f"  {name:<9}{(c.on_code or c).help}" for name, c in COMMANDS.items())
    ending = f"`{single} COMMAND --help` gives its flags and examples."
    if program[0] == "%":
        ending += " Tab completes commands, flags and names."
    first_steps = _lines(_FIRST_STEPS, program)
    parts = f"usage: {single} COMMAND ...", "", *commands, "", "to begin:", *first_steps
    return "\n".join([*parts, "", ending])


def examples(name: str, program: str) -> str:
    lines = _lines(EXAMPLES.get(name, {}), program)
    return "\n".join(["", "examples:", *lines]) if lines else ""


def _lines(entries: dict[str, str], program: str) -> list[str]:
    """Format examples so that they can be pasted, with their purpose as a comment."""
    in_notebook, shown = program[0] == "%", {}
    for words, purpose in entries.items():
        if not words.startswith("$" if in_notebook else "%%"):
            start = "%%perfnb" if words[:2] == "%%" else program.replace("%%", "%")
            words = words.lstrip("%$").replace("[job.py:]", "" if in_notebook else "job.py:")
            shown[f"{start} {words}"] = purpose
    width = max(map(len, shown), default=0)
    beside = [f"  {line:<{width}}  # {purpose}" for line, purpose in shown.items()]
    if all(len(line) <= _WIDTH for line in beside):
        return beside
    return [f"  # {purpose}\n  {line}" for line, purpose in shown.items()]
