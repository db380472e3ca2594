"""The FSDP2 engine: each rank keeps some rows of each matrix, with their gradients and optimizer state.

FSDP gathers a block's weights for its forward and its backward pass, and adds up their gradients. The updates are
nbmem's own, on each rank's rows. Whatever is not sharded is handled as in the ordinary engine.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from nbmem.memory.patches import fake_ranks
from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import is_sharded, local, on_host
from nbmem.techniques.offload import own_weights
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.training.engines.sharded import Access, Root, ShardedEngine
from nbmem.training.engines.whole import Reader


class FsdpEngine(ShardedEngine):
    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        self._root(lambda: None)  # An empty forward pass gathers the weights outside the blocks, until `reshard`.
        try:
            yield
        finally:
            self._root.reshard()

    def _load_weights(self, read: Reader) -> None:
        """Load the blocks one by one and shard each at once, so that no rank ever holds the whole model."""
        if self.device.dry:
            self._undo.enter_context(fake_ranks(self.device.ranks.count))
        self._undo.enter_context(self.device.meter.following_resizes())
        with on_host():
            mesh = init_device_mesh("cuda" if self.device.is_cuda else "cpu", (self.device.ranks.count,))
        self._root = Root(self.model)
        names = {weight: name for name, weight in self.tensors.items()}
        for unit, weights in self._units().items():
            for weight in weights:
                self._load_weight(names[weight], weight, read)
            self._shard(unit, weights, mesh)

        if self.layout.blocks:
            # Nothing comes after the first block in backward. Left alone, FSDP would fetch ahead the block that the
            # last validation ended with.
            first: Any = self.layout.blocks[0]
            first.set_modules_to_backward_prefetch([first])
        for name, weight in self.model.named_parameters():  # FSDP has replaced the sharded ones.
            if is_sharded(weight):
                self.device.meter.tag(local(weight), "weights")
                self.tensors[name] = self._whole(weight, (weight.dtype, weight.shape), rows=len(weight))

    def _units(self) -> dict[nn.Module, list[nn.Parameter]]:
        """Return the modules that are gathered as one, with their weights: each block, and last all the rest."""
        blocks = self.layout.blocks
        units = dict(zip(blocks, own_weights(self.model, blocks), strict=True))
        in_blocks = {weight for weights in units.values() for weight in weights}
        units[self._root] = [weight for weight in self.model.parameters() if weight not in in_blocks]
        return units

    def _shard(self, unit: nn.Module, weights: Sequence[nn.Parameter], mesh: DeviceMesh) -> None:
        sharded = {weight for weight in weights if self._is_worth_sharding(weight)}
        ignored = set(unit.parameters()) - sharded
        is_block = unit is not self._root
        module: Any = fully_shard(unit, mesh=mesh, reshard_after_forward=is_block, ignored_params=ignored)
        # Gradients are added and not averaged, because losses are sums over a count that all ranks share.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        for weight in sharded:
            self.store.vacate(weight, weight.dtype)  # FSDP has copied this rank's rows.

    def _is_worth_sharding(self, weight: Tensor) -> bool:
        # Vectors are too small to matter. FSDP wants one dtype among what trains, so fp32 layers stay whole.
        if weight.ndim < 2 or self.precision.keeps_fp32(weight) or id(weight) in self._absent_ids:
            return False
        if weight in self.host_tables:
            return False
        count = self.device.ranks.count
        rows_before_last_rank = (count - 1) * math.ceil(len(weight) / count)
        return rows_before_last_rank < len(weight)

    def _start_state(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Make the state for this rank's rows. A checkpoint sees stand-ins for the pieces that are not whole."""
        own_state = super()._start_state(name, local(weight))
        whole_specs = OPTIMIZERS[self.recipe.optimizer].state(weight.shape)
        self.optimizer_state[name] = dict(own_state)
        for key, piece in own_state.items():
            _, whole_shape = whole_specs[key]
            if piece.shape != whole_shape:
                self.optimizer_state[name][key] = self._whole(piece, whole_specs[key], rows=len(weight))
        return own_state

    def _whole(self, piece: Tensor, spec: Spec, rows: int) -> Tensor:
        """Return a stand-in for the full tensor of which this rank has `piece`.

        The tensor is divided among the ranks in the same proportions as a weight that has `rows` rows.
        """
        ranks = self.device.ranks
        _, shape = spec
        size = math.prod(shape)
        piece_size = math.ceil(rows / ranks.count) * size // rows  # The last rank's may be smaller.

        def own_numbers() -> Tensor:
            return local(piece).detach().view(-1)

        def get() -> Tensor:
            return ranks.join(own_numbers(), piece_size).view(-1)[:size].view(tuple(shape))

        def overwrite(value: Tensor) -> None:
            own_numbers().copy_(value.reshape(-1).split(piece_size)[ranks.index])

        return self._stand_in(spec, Access(get, overwrite), trains=piece.requires_grad)
