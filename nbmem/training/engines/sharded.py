"""What the FSDP and DeepSpeed engines have in common: no rank holds whole tensors, and checkpoints want them whole.

So `tensors` and `optimizer_state` hold a stand-in for each sharded tensor. It has the whole shape and no data, and
`get` and `overwrite` know how to gather and scatter it. A checkpoint is thus the same on any engine and any count of
ranks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import on_host
from nbmem.training.engines.whole import Engine

T = TypeVar("T")


class Root(nn.Module):
    """A module around the model whose `forward` runs any function.

    FSDP and DeepSpeed need each pass to enter through one `forward`, but a loss function may call any submodule.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class Access(NamedTuple):
    """How to read and write the whole of one sharded tensor. Every rank must call these together."""

    get: Callable[[], Tensor]
    overwrite: Callable[[Tensor], object]


class ShardedEngine(Engine):
    in_lockstep = True
    _root: Any  # The `Root`, as the library has wrapped it.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._access: dict[Tensor, Access] = {}  # By the stand-in.
        super().__init__(*args, **kwargs)

    def run(self, work: Callable[[], T]) -> T:
        return self._root(work)

    def get(self, tensor: Tensor) -> Tensor:
        with on_host():
            if tensor in self._access:
                return self._access[tensor].get()
            return super().get(tensor)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        with on_host(), torch.no_grad():
            if tensor in self._access:
                self._access[tensor].overwrite(value)
            else:
                super().overwrite(tensor, value)

    def unload(self) -> None:
        """Drop the optimizer's shards. The library owns the weights' shards, and the process ends soon anyway."""
        self._access.clear()
        self.optimizer_state.clear()

    def _stand_in(self, spec: Spec, access: Access, trains: bool = False) -> Tensor:
        """Return a tensor without data that stands for a whole one, which `access` reaches."""
        dtype, shape = spec
        with on_host():
            stand_in = nn.Parameter(torch.empty(tuple(shape), dtype=dtype, device="meta"), requires_grad=trains)
        self._access[stand_in] = access
        return stand_in
