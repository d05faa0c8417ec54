"""Reuse of memory: a cache of buffers, and retention of the C heap."""
