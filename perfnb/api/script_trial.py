"""The process that `bench` starts for one run of a script: `RUN_ID BLOCK_JSON SCRIPT ARGS`."""

from __future__ import annotations

import json
import sys

from perfnb.api.scripts import Script
from perfnb.api.user_block import Block
from perfnb.fusion.choosing import waiting_for_kernels


def main(run_id: str, keywords: str, *words: str) -> None:
    script, block = Script(words), Block("profile", **json.loads(keywords))
    block.recorder.describe(run_id=run_id)
    with waiting_for_kernels(), block.running(None, display=False):
        script.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
