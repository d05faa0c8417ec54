"""Measuring: the recorder, its clocks and its gauges."""
