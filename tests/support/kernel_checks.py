"""The cases that the CUDA simulator and a GPU share, made of the package's own checks."""

from functools import partial

import torch

from perfnb.kernels.checks import (  # noqa: F401 - the tests take all of these from here
    Uses,
    assert_close,
    check_activation,
    check_crop,
    check_norm,
    check_pool,
    in_numba,
    norm_outcome,
    our_block,
    stock_block,
    values,
)

LAST = torch.channels_last
RESNET_POOL = {"kernel_size": 3, "stride": 2, "padding": 1}
ODD_POOL = {"kernel_size": (2, 3), "stride": (3, 1), "dilation": (2, 1), "ceil_mode": True}


def check_offset(x):
    x, var = x + 10_000, torch.zeros(x.shape[1], device=x.device)
    for options in ({"relu": False}, {"pooling": {"kernel_size": 2}}):
        in_numba(our_block, x, var.clone(), var.zero_(), training=True, momentum=1.0, **options)
        torch.testing.assert_close(var, x.double().var((0, 2, 3)).float(), rtol=2e-4, atol=0)


def device_cases(device, batch=3):
    """Ragged sizes that take several blocks and several turns of the grid, by name."""
    cases = {}
    for layout in ("nchw", "last"):
        for dtype in (torch.float32, torch.bfloat16):
            make = partial(values, layout=layout, dtype=dtype, device=device)
            name = f"{layout}-{str(dtype).removeprefix('torch.')}"
            for label, pooling in {
                "resnet": RESNET_POOL,
                "odd": ODD_POOL,
            }.items():
                cases[f"pool-{label}-{name}"] = lambda make=make, pooling=pooling: check_pool(
                    make((batch, 3, 7, 9), kind="special"), **pooling
                )
            for label, channels, options in (
                ("one-channel", 1, {"relu": False, "training": True}),
                ("eval", 3, {"relu": False, "training": False}),
                ("relu", 11, {"training": True}),
                ("2x2", 3, {"training": True, "pooling": {"kernel_size": 2}}),
                ("resnet", 5, {"training": True, "pooling": RESNET_POOL}),
            ):
                cases[f"norm-{label}-{name}"] = lambda make=make, c=channels, o=options: check_norm(
                    make((batch, c, 7, 5)), **o
                )
            for source, packed_out in (
                (torch.uint8, True),
                (torch.float32, False),
                (torch.bfloat16, True),
            ):
                cases[f"crop-{str(source).removeprefix('torch.')}-to-{name}"] = partial(
                    check_crop,
                    (batch, 3, 9, 8),
                    (5, 7),
                    layout,
                    packed_out,
                    source,
                    dtype,
                    3,
                    device,
                )
        for label, shape, options in (
            ("stride-1", (2, 4, 4), {"pooling": {"kernel_size": 2, "stride": 1, "padding": 1}}),
            ("odd", (2, 8, 7), {"pooling": ODD_POOL, "affine": False}),
            ("eval-pool", (2, 5, 6), {"pooling": {"kernel_size": 2}, "training": False}),
            ("two-pixels", (3, 1, 2), {}),
        ):
            cases[f"norm-{label}-{layout}"] = lambda layout=layout, shape=shape, options=options: (
                check_norm(
                    values((batch, *shape), layout, device=device), **{"training": True, **options}
                )
            )
        for activation in ("relu6", "silu", "hardswish", "relu"):
            cases[f"norm-{activation}-{layout}"] = lambda layout=layout, a=activation: (
                check_activation(values((batch, 3, 5, 3), layout, device=device), a, a == "relu")
            )
        cases[f"norm-288-{layout}"] = lambda layout=layout: check_norm(
            values((batch, 2, 12, 13), layout, device=device) / 3 + 288,
            training=True,
            pooling={"kernel_size": 2},
        )
        cases[f"norm-offset-{layout}"] = lambda layout=layout: check_offset(
            values((batch, 2, 20, 21), layout, device=device)
        )
    return cases
