"""Speed-ups: one file each, listed in `registry.py`. `base.py` says what one must provide."""
