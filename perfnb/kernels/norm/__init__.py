"""Batch norm, with or without a ReLU. The fused ops are built on its kernels."""
