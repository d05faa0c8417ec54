"""Spans: the timed pieces of work at the start of a run, from which its trace is drawn."""

Span = tuple[str, str, float, float]
"""Thread, name, start and seconds."""

TRAINING = "training"
"""The name that stands for the training thread."""
STEP_END = "step"
"""A span of no length on the training thread. The nth of them ends step n."""
OPENING = "opening the view"
"""Under `profile`, the span before the run's wall time begins to count."""

MAX_TRAINING_SPANS = 10_000  # about a thousand steps
MAX_OTHER_SPANS = 20_000  # for all other threads together


def microseconds(start: float, seconds: float) -> tuple[int, int]:
    """Return a span's start and end. Rounding the end keeps adjacent spans from overlapping."""
    return round(start * 1e6), round((start + seconds) * 1e6)
