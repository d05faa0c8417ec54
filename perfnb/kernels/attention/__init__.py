"""Attention with dropout on the CPU, with the masks that torch would draw."""
