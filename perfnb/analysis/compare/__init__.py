"""Comparisons of runs, benchmarks and tuning trials."""
