"""Stand-ins for a GPU's properties and for CUDA graphs, on the CPU. They prove nothing of a GPU."""

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

T4, A100 = (7, 5), (8, 0)
CUDA = torch.device("cuda", 0)


def pretend(monkeypatch, capability=A100):
    """The speed-ups take every model to be on a GPU of this compute capability."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr("perfnb.speedups.gpu.device_of", lambda model: CUDA)


class Graphs:
    """A compiler back end with the graphs' rule for memory.

    A forward pass spoils all that earlier passes returned, unless the last was a forward pass
    with gradients.
    """

    def __init__(self, monkeypatch):
        self.replays, self._lent, self._is_pending = 0, [], False
        compile = torch.compile
        backend = aot_autograd(
            fw_compiler=self._compiler("forward"),
            bw_compiler=self._compiler("backward"),
            inference_compiler=self._compiler("inference"),
        )
        torch.compiler.reset()
        monkeypatch.setattr(torch, "compile", lambda model, mode: compile(model, backend=backend))

    def _compiler(self, kind):
        def run(graph, *inputs):
            if kind != "backward" and not self._is_pending:
                while self._lent:
                    self._lent.pop().fill_(255)  # NaN
            self.replays += kind == "forward"
            self._is_pending = kind == "forward"
            outputs = graph(*inputs)
            theirs = {x.untyped_storage().data_ptr() for x in inputs if torch.is_tensor(x)}
            storages = (out.untyped_storage() for out in outputs if torch.is_tensor(out))
            self._lent += [storage for storage in storages if storage.data_ptr() not in theirs]
            return outputs

        return lambda graph, _: make_boxed_func(lambda *inputs: run(graph, *inputs))
