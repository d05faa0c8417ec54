"""Numba kernels with torch faces. Input that a kernel does not cover goes to torch.

An op imports its `cpu` module when it first runs: Numba takes 100 MB that plain runs must not pay.
"""

from perfnb.kernels.crop.op import crop_flip_normalize
from perfnb.kernels.norm_pool.op import batch_norm_relu_pool

__all__ = ["batch_norm_relu_pool", "crop_flip_normalize"]
