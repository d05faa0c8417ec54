"""Runs timed trials in turns and in isolation, for `bench`, sweeps and `tune`."""
