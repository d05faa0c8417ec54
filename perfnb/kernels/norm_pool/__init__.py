"""Batch norm, ReLU and a 2×2 max-pool in one pass over channels-last input, on the CPU."""
