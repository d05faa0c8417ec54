"""Batch norm, ReLU and 2×2 max-pool in one op."""
