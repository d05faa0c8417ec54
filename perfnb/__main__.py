"""The `perfnb` shell command."""

from __future__ import annotations

import sys
import warnings

from perfnb.commands import parsing
from perfnb.errors import PerfnbError


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        if words == ["runs"]:
            _list_runs()
        elif isinstance(result := parsing.execute(words, "perfnb"), str):
            print(f"Deleted run {result}.")
    except PerfnbError as error:
        print(f"perfnb: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    return 0


def _list_runs() -> None:
    from perfnb.views.listing import print_runs

    with warnings.catch_warnings(record=True) as problems:
        warnings.simplefilter("always", UserWarning)
        print_runs(parsing.execute(["runs"], "perfnb"))
    for problem in problems:
        print(f"perfnb: {problem.message}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
