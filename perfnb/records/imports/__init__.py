"""Reads the files that other profilers write."""
