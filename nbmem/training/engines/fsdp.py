"""FSDP2: each rank keeps some rows of each matrix, with their gradients and optimizer state."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import fake_ranks, local, on_host
from nbmem.techniques.offload import own_weights
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.training.engines.sharded import Access, Root, ShardedEngine


class FsdpEngine(ShardedEngine):
    def _load_weights(self, read: Callable[[str], Tensor], absent: set[int]) -> None:
        """A block is cut up as soon as it is loaded, so no rank ever holds the whole model."""
        if self.device.dry:
            self._undo.enter_context(fake_ranks(self.device.ranks.count))
        self._undo.enter_context(self.device.meter.following_resizes())
        with on_host():
            mesh = init_device_mesh("cuda" if self.device.is_cuda else "cpu", (self.device.ranks.count,))
        self._root, blocks = Root(self.model), self.layout.blocks
        units = dict(zip(blocks, own_weights(self.model, blocks), strict=True))
        in_blocks = {weight for weights in units.values() for weight in weights}
        units[self._root] = [weight for weight in self.model.parameters() if weight not in in_blocks]
        names = {weight: name for name, weight in self.tensors.items()}
        for unit, weights in units.items():
            for weight in weights:
                self._load_weight(names[weight], weight, read, absent)
            sharded = {weight for weight in weights if id(weight) not in absent and self._is_worth_sharding(weight)}
            ignored = set(unit.parameters()) - sharded
            module: Any = fully_shard(unit, mesh=mesh, reshard_after_forward=unit in blocks, ignored_params=ignored)
            module.set_gradient_divide_factor(1.0)  # Losses are sums over a count that all ranks share.
            module.set_force_sum_reduction_for_comms(True)
            for weight in sharded:
                self.store.vacate(weight, weight.dtype)
        for first in list[Any](blocks[:1]):  # Or it would fetch ahead the block that the last validation ended with.
            first.set_modules_to_backward_prefetch([first])
        for name, weight in self.model.named_parameters():
            if local(weight) is not weight:
                self.device.meter.tag(local(weight), "weights")
                self.tensors[name] = self._whole(weight, (weight.dtype, weight.shape), len(weight))

    def _is_worth_sharding(self, weight: Tensor) -> bool:
        """Vectors are too small to matter. FSDP wants one dtype among what trains, so fp32 layers stay whole."""
        count = self.device.ranks.count
        has_rows_for_all = weight.ndim > 1 and (count - 1) * math.ceil(len(weight) / count) < len(weight)
        return has_rows_for_all and not self.precision.keeps_fp32(weight)

    def _start_state(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        own = super()._start_state(name, local(weight))
        specs = OPTIMIZERS[self.recipe.optimizer].state(weight.shape)
        self.optimizer_state[name] = {
            key: piece if piece.shape == specs[key][1] else self._whole(piece, specs[key], len(weight))
            for key, piece in own.items()
        }
        return own

    def _whole(self, piece: Tensor, spec: Spec, rows: int) -> Tensor:
        """Stands in for the tensor that has `piece` on this rank, and is cut as a weight of so many rows is."""
        ranks, size = self.device.ranks, math.prod(spec[1])
        piece_size = math.ceil(rows / ranks.count) * size // rows

        def own() -> Tensor:
            return local(piece).detach().view(-1)

        access = Access(
            get=lambda: ranks.join(own(), piece_size).view(-1)[:size].view(tuple(spec[1])),
            overwrite=lambda value: own().copy_(value.reshape(-1).split(piece_size)[ranks.index]),
        )
        return self._stand_in(spec, access, trains=piece.requires_grad)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        self._root(lambda: None)  # What lies outside the blocks is gathered, and stays so.
        try:
            yield
        finally:
            self._root.reshard()
