"""Each op against torch, on any device. The CPU, the CUDA simulator and a GPU share these."""

from functools import partial

import torch
import torch.nn.functional as F

from perfnb import kernels
from perfnb.kernels import usage

LAST = torch.channels_last
RESNET_POOL = {"kernel_size": 3, "stride": 2, "padding": 1}


class Uses(list):
    """Observes which way calls went, so that a silent fall back to torch cannot pass a test."""

    count = list.append

    def setting_up(self, activity):
        return usage.nullcontext()

    @property
    def ran(self):
        return {use[4] for use in self}


def in_numba(op, *args, **options):
    with usage.observed_by(uses := Uses()):
        result = op(*args, **options)
    assert uses.ran == {"numba"}, uses
    return result


def values(shape, layout="nchw", dtype=torch.float32, kind="normal", device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator) * 3
    if kind != "normal":
        x = x.round()  # many ties
    if kind == "special":
        pick = torch.randint(12, shape, generator=generator)
        for number, value in enumerate((torch.nan, torch.inf, -torch.inf, -torch.inf)):
            x[pick == number] = value
    x = x.to(device, dtype)
    if layout == "sliced":
        return x.repeat_interleave(2, -1)[..., ::2]
    return x.to(memory_format=LAST) if layout == "last" else x


def assert_close(found, expected, dtype, tolerance=1e-4):
    for a, b in zip(found, expected, strict=True):
        scale = max(1.0, float(b.detach().nan_to_num(0, 0, 0).abs().max()))
        limit = scale * (tolerance if dtype == torch.float32 else 0.02)
        torch.testing.assert_close(a.cpu().double(), b.double(), rtol=0, atol=limit, equal_nan=True)


def check_pool(x, **pooling):
    ours, theirs = x.detach().requires_grad_(), x.detach().cpu().float().requires_grad_()
    found, indices = in_numba(kernels.max_pool2d, ours, **pooling, return_indices=True)
    expected, expected_indices = F.max_pool2d(theirs.contiguous(), **pooling, return_indices=True)
    untracked = in_numba(kernels.max_pool2d, x.detach(), **pooling)
    for out in (found, untracked):
        torch.testing.assert_close(out.cpu(), expected.to(x.dtype), rtol=0, atol=0, equal_nan=True)
        assert out.is_contiguous() == F.max_pool2d(x, **pooling).is_contiguous()
    assert torch.equal(indices.cpu(), expected_indices)
    grad = values(found.shape, dtype=x.dtype, seed=1)
    found.backward(grad.to(x.device))
    expected.backward(grad.float())
    assert_close([ours.grad], [theirs.grad], x.dtype, 1e-6)


def stock_block(x, *args, pooling=None, relu=True, **options):
    out = F.batch_norm(x, *args, **options)
    out = F.relu(out) if relu else out
    return F.max_pool2d(out, **pooling) if pooling else out


def our_block(x, *args, pooling=None, relu=True, **options):
    if not relu:
        return kernels.batch_norm(x, *args, **options)
    return kernels.batch_norm_relu_pool(x, *args, **options, **(pooling or {"kernel_size": None}))


def norm_outcome(op, x, affine=True, exact=False, **options):
    """The output, the running statistics and every gradient. One weight is zero, some negative."""
    generator = torch.Generator().manual_seed(1)
    vectors = torch.randn(4, x.shape[1], generator=generator)
    vectors[1] = vectors[1].abs() + 0.5
    vectors[2, x.shape[1] // 2] *= x.shape[1] == 1
    rounded = x.dtype
    x, vectors = (x.cpu().double(), vectors.double()) if exact else (x, vectors.to(x.device))
    mean, var, weight, bias = (v.clone() for v in vectors)
    leaves = [t.detach().requires_grad_() for t in ((x, weight, bias) if affine else (x,))]
    out = op(leaves[0], mean, var, *leaves[1:], momentum=0.3, **options)
    out.backward(torch.randn(out.shape, generator=generator).to(rounded).to(out))
    return [out, mean, var, *(leaf.grad for leaf in leaves)]


def check_norm(x, tolerance=1e-4, **options):
    found = norm_outcome(partial(in_numba, our_block), x, **options)
    expected = norm_outcome(stock_block, x, exact=True, **options)
    assert_close(found, expected, x.dtype, tolerance)
    assert found[0].dtype == found[3].dtype == x.dtype
    assert found[0].is_contiguous() == expected[0].is_contiguous()


def check_offset(x):
    x, var = x + 10_000, torch.zeros(x.shape[1], device=x.device)
    for options in ({"relu": False}, {"pooling": {"kernel_size": 2}}):
        in_numba(our_block, x, var.clone(), var.zero_(), training=True, momentum=1.0, **options)
        torch.testing.assert_close(var, x.double().var((0, 2, 3)).float(), rtol=2e-4, atol=0)


def check_crop(shape, size, layout, packed_out, source, target, reach=6, device="cpu", seed=0):
    torch.manual_seed(seed)
    images = torch.randint(256, shape).to(source)
    images = images.to(memory_format=LAST) if layout == "last" else images
    (top, left), flip = torch.randint(-reach, reach + 1, (2, shape[0])), torch.rand(shape[0]) < 0.5
    mean, std = torch.rand(2, shape[1]) * 99 + 1
    options = {"channels_last": packed_out, "dtype": target}
    arguments = images.to(device), size, top, left, flip, mean, std
    found = in_numba(kernels.crop_flip_normalize, *arguments, **options)
    assert found.is_contiguous(memory_format=LAST if packed_out else torch.contiguous_format)
    for n, image in enumerate(F.pad(images.float(), [40] * 4)):
        crop = image[:, 40 + top[n] :, 40 + left[n] :][:, : size[0], : size[1]]
        expected = ((crop.flip(2) if flip[n] else crop) - mean[:, None, None]) / std[:, None, None]
        assert torch.equal(found[n].cpu(), expected.to(target))


def device_cases(device, batch=3):
    """Ragged sizes that take several blocks and several turns of the grid, by name."""
    cases = {}
    for layout in ("nchw", "last"):
        for dtype in (torch.float32, torch.bfloat16):
            make = partial(values, layout=layout, dtype=dtype, device=device)
            name = f"{layout}-{str(dtype).removeprefix('torch.')}"
            for label, pooling in {
                "resnet": RESNET_POOL,
                "odd": {
                    "kernel_size": (2, 3),
                    "stride": (3, 1),
                    "dilation": (2, 1),
                    "ceil_mode": True,
                },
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
        cases[f"norm-offset-{layout}"] = lambda layout=layout: check_offset(
            values((batch, 2, 20, 21), layout, device=device)
        )
    return cases
