"""Dropout on the CPU, with the masks that torch would draw."""
