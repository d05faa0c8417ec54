"""The `perfnb` shell command."""

from __future__ import annotations

import sys
from pathlib import Path

from perfnb.commands import parsing
from perfnb.errors import PerfnbError


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        if words == ["runs"]:
            from perfnb.views.listing import print_store

            print_store()
        elif isinstance(result := parsing.execute(words, "perfnb"), Path):
            print(f"Wrote {result}")
    except PerfnbError as error:
        print(f"perfnb: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        for line in getattr(interrupt, "_render_traceback_", list)():  # where the run so far is
            print(f"perfnb: {line}", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
