"""What the host does to run the CUDA kernels, with stand-ins for the device and the compiler."""

import ctypes
import sys
from collections import Counter, defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from perfnb.kernels import backends, gpu
from tests.support.kernel_checks import RESNET_POOL, our_block, values

# These launch nothing on a GPU.
ALLOCATIONS = {"empty", "new_empty"}
VIEWS = {"detach", "permute", "as_strided", "view"}


@pytest.fixture
def launches(monkeypatch):
    """Sends CPU tensors down the CUDA path, and lists the launches in place of running them."""
    seen = []
    monkeypatch.setattr(backends, "device_kind", lambda x: "cuda")
    monkeypatch.setattr(gpu, "launch", lambda kernel, blocks, *args: seen.append(args))
    return seen


def torch_ops(work):
    """Return what `work` returns, and the torch ops that it calls, also inside custom ops."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = work()
    events = [event for event in profiler.events() if event.name.startswith("aten::")]
    outermost = [event for event in events if event.cpu_parent not in events]
    return result, Counter(event.name.removeprefix("aten::") for event in outermost)


def block_arguments(shape, layout, dtype):
    x = values(shape, layout, dtype).requires_grad_()
    mean, var, weight, bias = (torch.ones(shape[1], dtype=dtype) for _ in range(4))
    return x, mean, var, weight.requires_grad_(), bias.requires_grad_()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["nchw", "last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pooling", [None, {"kernel_size": 2}, RESNET_POOL])
def test_a_block_takes_three_launches_each_way(launches, pooling, dtype, layout, training):
    x, mean, var, *affine = block_arguments((2, 3, 6, 6), layout, dtype)
    out, forward = torch_ops(
        lambda: our_block(x, mean, var, *affine, training=training, pooling=pooling)
    )
    copies = forward.pop("stack", 0)  # eval mode keeps a copy of the running statistics
    assert copies == (not training)
    assert len(launches) + copies == (3 if training or pooling else 2)
    launches.clear()
    grad = torch.ones_like(out)
    _, backward = torch_ops(lambda: torch.autograd.grad(out, [x, *affine], grad))
    assert len(launches) == 3
    for ops in (forward, backward):
        assert set(ops) <= ALLOCATIONS | VIEWS, ops
        assert 0 < sum(ops[name] for name in ALLOCATIONS) <= 5, ops


@pytest.mark.parametrize("layout", ["nchw", "last"])
def test_the_pooled_block_moves_its_input_five_times(launches, layout):
    x, *vectors = block_arguments((4, 32, 96, 96), layout, torch.float32)
    out = our_block(x, *vectors, training=True, pooling={"kernel_size": 2})
    out.backward(torch.ones_like(out))
    # A kernel reads or writes each of its tensors once.
    moved = sum(a.nbytes for args in launches for a in args if isinstance(a, torch.Tensor))
    assert 5 <= moved / x.nbytes < 5.3


def test_strided_vectors_go_to_torch_since_kernels_take_bare_pointers(launches):
    x, mean, var = values((2, 3, 4, 4)), *torch.ones(3, 2).T
    our_block(x, mean, var, training=True)
    assert not launches and not torch.equal(mean, torch.ones(3))


def test_a_dispatch_mode_still_sees_the_ops(launches):
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **(kwargs or {}))

    names, arguments = [], block_arguments((2, 3, 4, 4), "last", torch.float32)
    with Names():
        our_block(*arguments, training=True, pooling=RESNET_POOL).sum().backward()
    assert len([name for name in names if name.startswith("perfnb::")]) == 3 and len(launches) == 6


class FakeCuda:
    """Stands in for `numba.cuda`, a compiled kernel and the driver, and notes their calls."""

    def __init__(self, monkeypatch):
        self.names, self.calls, self.errors, self.contexts = [], [], [], []
        self.gpus, self.toolchain, self.stream = defaultdict(nullcontext), "old driver", 7
        self.status = 0
        self.overloads, self.library, self.handle = {"only": self}, self, 5
        monkeypatch.setattr(gpu, "cuda", self)
        monkeypatch.setattr(gpu, "_toolchain", lambda: self.toolchain)
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=self))
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=self.stream)
        )

    def jit(self, signature, cache=False):
        if self.errors:
            raise self.errors.pop()
        return lambda function: self.names.append((function.__qualname__, cache)) or self

    def get_cufunc(self):
        return self

    CUfunction = int

    def cuCtxGetCurrent(self):
        return 0, "context"

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuLaunchKernel(self, function, blocks, *rest):
        assert (function, self.contexts) == (5, ["context"])
        stream, parameters, _ = rest[-3:]
        kinds = ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32, ctypes.c_float
        addresses = (ctypes.c_void_p * 4).from_address(parameters)
        found = [kind.from_address(at).value for kind, at in zip(kinds, addresses, strict=True)]
        self.calls.append((blocks, stream, *found))
        return (self.status,)


@pytest.fixture
def cuda(monkeypatch):
    yield FakeCuda(monkeypatch)
    gpu._launcher.cache_clear()


def kernel_for(constant):
    return lambda x, pair, number: constant


def test_one_compiled_kernel_serves_every_grid_and_stream(cuda):
    x, kernel, turns = torch.ones(4), kernel_for(1), [(2, 7), (3, 9), (2, 0)]
    for blocks, cuda.stream in turns:
        gpu.launch(kernel, blocks, x[1:], (3, -blocks), 0.5)
    assert len(cuda.names) == 1 and not cuda.contexts
    assert cuda.calls == [(b, stream, x.data_ptr() + 4, 3, -b, 0.5) for b, stream in turns]


def test_a_launch_that_the_driver_refuses_is_an_error(cuda):
    cuda.status = SimpleNamespace(name="CUDA_ERROR_INVALID_VALUE")
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        gpu.launch(kernel_for(1), 1, torch.ones(1), (1, 2), 0.5)
    assert not cuda.contexts


def test_the_disk_cache_has_a_name_for_each_toolchain_source_constant_and_dtype(cuda, monkeypatch):
    def name(constant=1, dtype=torch.float32):
        gpu._launcher.cache_clear()
        gpu.launch(kernel_for(constant), 1, torch.ones(1, dtype=dtype), (1, 2), 0.5)
        return cuda.names[-1]

    names = [name(), name(2), name(dtype=torch.bfloat16)]
    assert name() == names[0] and names[0][1]
    cuda.toolchain = "new driver"
    names.append(name())
    monkeypatch.setattr(gpu, "_sources", lambda: "edited")
    assert len({*names, name()}) == 5


def test_an_unwritable_cache_is_passed_over_and_an_error_is_not_remembered(cuda):
    x, kernel = torch.ones(1), kernel_for(1)
    cuda.errors = [RuntimeError("cannot cache function"), MemoryError()]
    with pytest.raises(MemoryError):
        gpu.launch(kernel, 1, x, (1, 2), 0.5)
    gpu.launch(kernel, 1, x, (1, 2), 0.5)
    assert [cached for _, cached in cuda.names] == [False] and len(cuda.calls) == 1
