"""Benchmark suites, and the interleaved timing that runs them."""
