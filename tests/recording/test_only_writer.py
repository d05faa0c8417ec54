"""Outside `recording` and `records`, no code writes to a variable or attribute named `record`."""

import ast
from pathlib import Path

import perfnb

MUTATORS = {"append", "extend", "update", "setdefault", "pop", "clear", "add_metric", "add_step"}
EXEMPT = {
    # These build a merged or loaded record, which has no recorder.
    "distributed/ray/driver.py": {"notes", "activity", "seconds"},
    "distributed/ray/planning.py": {"name", "config", "planned_steps", "planned_epochs"},
    "trials/sweep.py": {"status", "error"},
    # These build the record of an imported trace, which was never live.
    "analysis/trace/imported.py": set(
        "trace seconds add_step environment config ops facts spans notes".split()
    ),
    "api/import_trace.py": {"findings"},
    # These prepare a rank's record before its run, or adjust or rebuild it afterwards.
    "distributed/messages.py": {"weights", "environment", "bests"},
    "distributed/ray/workers.py": {"seconds", "spans"},
    "distributed/torchrun.py": {"id"},
}


def written_fields(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in MUTATORS:
            node = node.func
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        while isinstance(node, ast.Attribute | ast.Subscript):
            owner = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
            if owner in ("record", "_record") and isinstance(node, ast.Attribute):
                yield node.attr
            node = node.value


def test_only_the_recorder_writes_a_live_record():
    example = "record.a = 1; self._record.b['k'] += 1; x.record.c.append(record.d)"
    assert set(written_fields(example)) == {"a", "b", "c"}
    root, found = Path(perfnb.__file__).parent, {}
    for path in root.rglob("*.py"):
        name, source = path.relative_to(root).as_posix(), path.read_text(encoding="utf-8")
        if not name.startswith(("recording/", "records/")) and "record." in source:
            found[name] = set(written_fields(source)) - EXEMPT.get(name, set())
    assert {name: fields for name, fields in found.items() if fields} == {}
