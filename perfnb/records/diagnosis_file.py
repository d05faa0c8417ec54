"""diagnosis.json: what a run learns only at its end. It is apart so that listing stays quick."""

from __future__ import annotations

import json
from dataclasses import asdict, astuple, fields
from typing import Any

from perfnb.records import spans
from perfnb.records.diagnosis import Finding, Frame, Stack
from perfnb.records.record import Record

NAME = "diagnosis.json"


def encode(record: Record) -> bytes:
    frames: dict[Frame, int] = {}
    stacks = [
        {**vars(stack), "frames": [frames.setdefault(f, len(frames)) for f in stack.frames]}
        for stack in record.stacks
    ]
    content = {
        "findings": [asdict(finding) for finding in record.findings],
        "modules": record.modules,
        "ops": record.ops,
        "facts": record.facts,
        "frames": [astuple(frame) for frame in frames],
        "stacks": stacks,
        "spans": spans.encode(record.spans),
    }
    return json.dumps(content, separators=(",", ":")).encode()


def decode(data: bytes, record: Record) -> None:
    content = json.loads(data)
    frames = [Frame(*frame) for frame in content["frames"]]
    record.findings = [Finding(**_known(Finding, finding)) for finding in content["findings"]]
    record.modules, record.ops, record.facts = content["modules"], content["ops"], content["facts"]
    if "spans" in content:
        record.spans = spans.decode(content["spans"])
    for stack in content["stacks"]:
        stack["frames"] = tuple(frames[at] for at in stack["frames"])
        stack["slow_steps"] = {int(step): s for step, s in dict(stack["slow_steps"]).items()}
        record.stacks.append(Stack(**_known(Stack, stack)))


def _known(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}
