"""The commands. Each is the `perfnb` function of the same name."""

from __future__ import annotations

from perfnb.commands.arguments import REF_HELP, Argument, Command, ref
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
    "export": EXPORT,
    "delete": Command("remove a run", (Argument("ref", "REF", ref, REF_HELP, True, True),)),
    "doctor": DOCTOR,
}
