"""Puts a job on the Numba kernels, where they apply."""

from __future__ import annotations

import time

import torch
from torch import Tensor, nn

from perfnb.kernels import batch_norm_relu_pool
from perfnb.profiling.recorder import Recorder
from perfnb.training.job import Job


class _FusedBlock(nn.Module):
    """Stands in for a built-in batch norm and the ReLU and 2×2 max-pool after it."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        n = self.norm
        assert n.num_batches_tracked is not None and n.momentum is not None
        if n.training:
            n.num_batches_tracked.add_(1)
        return batch_norm_relu_pool(
            x, n.running_mean, n.running_var, n.weight, n.bias, n.training, n.momentum, n.eps
        )


def apply_kernels(job: Job, recorder: Recorder) -> nn.Module:
    """The module to call in place of `job.model`, with the same parameters and buffers."""
    notes, model = recorder.record.notes, job.model
    if job.settings.kernels is False:
        notes["kernels"] = "Off."
        return model
    used = []
    channels_last = job.built_in in ("convnet", "resnet18") and job.device.type == "cpu"
    if channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        used.append("channels-last convolutions")
    fuse = channels_last and job.built_in == "convnet" and job.settings.precision == "float32"
    if fuse:
        model = nn.Sequential(
            *(
                _FusedBlock(layer) if isinstance(layer, nn.BatchNorm2d) else layer
                for layer in model.children()
                if not isinstance(layer, nn.ReLU | nn.MaxPool2d)
            )
        )
        used.append("fused batch norm + ReLU + max-pool")
    images = [batches for batches in job.inputs.arrays if batches.inputs.ndim == 4]
    for batches in images:
        batches.use_kernel, batches.channels_last = True, channels_last
    if images:
        used.append("crop-flip-normalise")
    note = f"Using {', '.join(used)}." if used else "None apply."
    if not fuse:
        note += " The fused block serves only the built-in convnet, in float32 on the CPU."
    if fuse or images:
        recorder.announce("Compiling kernels, or loading them from the disk cache")
        note += " " + _compile(job, fuse)
    notes["kernels"] = note
    return model


def _compile(job: Job, fuse: bool) -> str:
    """Run each kernel once on zeros, so that compiling is part of set-up and not of a step."""
    began = time.perf_counter()
    from perfnb.kernels.jit import compile_counts

    before = compile_counts()
    for batches in job.inputs.arrays:
        for size in (batches.batch_size, 1):  # large work runs the threaded kernel
            batches.load(torch.zeros(min(size, len(batches.labels)), 4, dtype=torch.int64))
    if fuse:
        for size in (64, 2):
            x = torch.zeros(2, size, size, 32).permute(0, 3, 1, 2).requires_grad_()
            with torch.enable_grad():
                batch_norm_relu_pool(x, None, None, training=True).sum().backward()
    compiled, loaded = (now - then for now, then in zip(compile_counts(), before, strict=True))
    seconds = time.perf_counter() - began
    if compiled:
        return f"Compiled in {seconds:.1f} s; later runs load them from the disk cache."
    return f"Loaded from the disk cache in {seconds:.1f} s." if loaded else "Already loaded."
