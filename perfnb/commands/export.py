"""The arguments of `export`."""

from __future__ import annotations

from perfnb.commands.arguments import REF_HELP, Argument, Command, ref, text
from perfnb.records.exports import KINDS

EXPORT = Command(
    "write a run for TensorBoard, Perfetto, a browser or a spreadsheet",
    (
        Argument("ref", "REF", ref, REF_HELP, positional=True, required=True),
        Argument("path", "PATH", text, "a file or a folder; by default this one", positional=True),
        Argument("to", "|".join(KINDS), text, "by default, as the suffix of PATH says"),
    ),
)
