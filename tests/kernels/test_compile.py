import pytest
import torch
import torch.nn.functional as F

from perfnb import kernels
from perfnb.kernels.crop import op as crop_op
from perfnb.kernels.norm.autograd import measure, normalize
from perfnb.kernels.pool import op as pool_op
from perfnb.kernels.pool.window import Pooling, window_for
from tests.support.kernel_checks import RESNET_POOL, assert_close, values


@pytest.mark.parametrize("layout", ["nchw", "last"])
def test_the_ops_stay_in_one_compiled_graph_and_give_the_same_results(layout):
    def network(images, weight, mean, var):
        x = kernels.crop_flip_normalize(
            images, 18, 1, 2, True, 0.5, 2.0, channels_last=layout == "last"
        )
        x = kernels.batch_norm(F.conv2d(x, weight), mean, var, training=True)
        x = kernels.batch_norm_relu_pool(x, mean, var, weight[:, 0, 0, 0], training=True)
        x = kernels.batch_norm_relu_pool(x + 1, mean, var, **RESNET_POOL)
        return kernels.max_pool2d(x, 2).square().sum()

    results = []
    for function in (network, torch.compile(network, fullgraph=True)):
        weight, mean, var = values((4, 3, 3, 3)).requires_grad_(), torch.zeros(4), torch.ones(4)
        for batch in (2, 3):  # the second makes the batch size dynamic
            loss = function(values((batch, 3, 20, 20)), weight, mean, var)
            loss.backward()
        results.append([loss, weight.grad, mean, var])
    assert_close(*results, torch.float32)
    graph = torch._dynamo.explain(network)(values((2, 3, 20, 20)), weight, mean, var).graphs[0]
    assert graph.code.count("torch.ops.perfnb") == 8


@pytest.mark.parametrize("layout", ["nchw", "last"])
def test_the_ops_keep_torchs_rules_for_custom_ops(layout):
    x, weight = values((2, 3, 6, 7), layout).requires_grad_(), values((3,)).requires_grad_()
    windows = [window_for(pooling, x.shape) for pooling in (Pooling(2), Pooling(3, 2, 1))]
    boxes, ones = torch.tensor([[1, 0, 1, 1]]), torch.ones(3)
    norm_calls = []
    for window in ([], *windows):
        first = x.detach(), weight.detach(), ones.clone(), ones.clone(), 0.1, window, True
        second = x, weight, None, *measure(*first), 1e-5, "relu", window, True
        norm_calls += [(measure, first), (normalize, second)]
    for op, arguments in (
        *norm_calls,
        (pool_op._forward, (x, windows[1], True)),
        (crop_op._crop, (x.detach(), [4, 4], boxes, ones, ones, layout == "last", torch.float32)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
