"""The arguments of `tune`."""

from __future__ import annotations

from dataclasses import replace

from perfnb.commands.arguments import DISPLAY, NAME, Argument, Command, number
from perfnb.commands.train import JOB

_HELD = (
    "prefetch",
    "cache",
    "kernels",
    "workers",
    "threads",
    "channels_last",
    "fused",
    "freeze_gc",
)
_HELP = {
    **dict.fromkeys(_HELD, "hold this at a value; it is tried otherwise"),
    "precision": "bfloat16 has that tried too; it changes the numbers",
    "compile": "have torch.compile tried too; it costs start-up time",
    "plain": "no effect: the baseline is stock PyTorch",
}
_JOB = [replace(argument, help=_HELP.get(argument.keyword, argument.help)) for argument in JOB]
_BUDGET = Argument("budget", "SECONDS", number(float, "seconds"), "the most that it may take: 60")

TUNE = Command(
    "try speed-ups on copies of a model, and say which help",
    (*_JOB[:2], _BUDGET, *_JOB[2:], NAME, DISPLAY),
    epilog="Give your own objects as {objects}.",
)
