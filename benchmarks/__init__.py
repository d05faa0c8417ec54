"""The measurements behind docs/benchmarks.md. Run them on a quiet machine."""
