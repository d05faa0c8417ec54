"""Numba kernels with torch faces. Input that a kernel does not cover goes to torch.

An op imports its `cpu` or `cuda` module when it first runs: Numba takes 100 MB, which plain runs
must not pay.
"""

from perfnb.kernels.crop.op import crop_flip_normalize
from perfnb.kernels.norm.op import batch_norm, batch_norm_relu_pool
from perfnb.kernels.pool.op import max_pool2d

__all__ = ["batch_norm", "batch_norm_relu_pool", "crop_flip_normalize", "max_pool2d"]
