"""The engine of interleaved trials, and what runs on it: suites, callables, sweeps and `tune`."""
