"""Numba kernels behind torch-style functions, which fall back to torch for unsupported input.

An op imports its `cpu` or `cuda` module on first use, to spare plain runs Numba's 100 MB.
"""

from perfnb.kernels.crop.op import crop_flip_normalize
from perfnb.kernels.norm.op import batch_norm, batch_norm_relu_pool
from perfnb.kernels.pool.op import max_pool2d

__all__ = ["batch_norm", "batch_norm_relu_pool", "crop_flip_normalize", "max_pool2d"]
