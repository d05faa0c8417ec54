"""The commands. Each is the `perfnb` function of the same name, unless it has a `call`."""

from __future__ import annotations

import perfnb
from perfnb.commands.arguments import REF_HELP, Argument, Command, ref, text
from perfnb.commands.bench import BENCH
from perfnb.commands.compare import COMPARE
from perfnb.commands.doctor import DOCTOR
from perfnb.commands.export import EXPORT
from perfnb.commands.profile import PROFILE
from perfnb.commands.train import TRAIN, TUNE

COMMANDS = {
    "train": TRAIN,
    "profile": PROFILE,
    "tune": TUNE,
    "bench": BENCH,
    "compare": COMPARE,
    "runs": Command("list the stored runs"),
    "show": Command("show a run's report", (Argument("ref", "REF", ref, REF_HELP, True),)),
    "import": Command(
        "turn a torch.profiler trace into a run, and show its report",
        (
            Argument("path", "PATH", text, "the trace's JSON file, plain or gzipped", True, True),
            Argument("name", "NAME", text, "the run's name; by default the file's"),
        ),
        call=lambda keywords: perfnb.show(perfnb.import_trace(**keywords)),
    ),
    "export": EXPORT,
    "delete": Command("remove a run", (Argument("ref", "REF", ref, REF_HELP, True, True),)),
    "doctor": DOCTOR,
}
