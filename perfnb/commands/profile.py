"""The flags of `profile`."""

from __future__ import annotations

from perfnb.commands import arguments, own_code
from perfnb.commands.arguments import WHOLE, Argument, number, switch
from perfnb.commands.train import SECONDS, STEPS, TENSORBOARD

PROFILE = own_code.command(
    "profile",
    "find what slows down a cell or a script, unchanged",
    (
        arguments.NAME,
        STEPS,
        SECONDS,
        switch("ops", "also time each operator: off"),
        Argument(
            "min_time", "SECONDS", number(float, "a number"), "with --ops, hide shorter ones: 0"
        ),
        Argument("log_every", "N", WHOLE, "steps between metric points: 10"),
        TENSORBOARD,
        arguments.DISPLAY,
    ),
    own_code.start_profile,
)
