"""Runs each frozen encoder over the examples that its cache lacks, one encoder at a time.

An encoder can be larger than the GPU, as Flux's T5 is. It is then loaded one block at a time, without our knowing
anything of its forward pass. For each block, every example of a group runs the encoder from its start: the earlier
blocks only hand back what they gave before, the loaded block computes, and an exception ends the pass there. A last
pass with every block's output at hand gives the result.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.memory.budget import Budget
from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host, without_emulation, wrap_forward
from nbmem.models.family import Family
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.task import Encoder
from nbmem.recipe import Recipe
from nbmem.techniques.encoder_cache import EncoderCache
from nbmem.training.build import frozen_network, reader
from nbmem.training.loader import applies
from nbmem.training.weights import build_empty

MOST_OF_DEVICE = 0.75  # An encoder whose weights take a larger share of the device's memory runs block by block.
GROUP_SIZE = 32  # So many examples pass through each block while it is loaded.
Progress = Callable[[str, int, int], None]  # Called with the name of the phase, the count done and the total.


class LoadedEncoder(contextlib.ExitStack):
    """A frozen encoder on the device: whole or, where it outgrows the device, one block at a time."""

    def __init__(self, family: Family, encoder: Encoder, recipe: Recipe, device: Device) -> None:
        super().__init__()
        self._encoder = encoder
        self._device = device
        left_empty = encoder.blocks if _outgrows(encoder, recipe, device) else lambda _: []
        self.module, self._engine = self.enter_context(frozen_network(family, encoder.part, recipe, device, left_empty))
        self._blocks = left_empty(self.module)  # Empty where the encoder is loaded whole.
        self.group_size = 1
        if self._blocks:
            assert isinstance(encoder.part, NetworkSpec)
            self._read = reader(encoder.part, build_empty(encoder.part), recipe, device)
            self.group_size = GROUP_SIZE

    def lasting_weights(self) -> list[Tensor]:
        """Return as many weights as are on the device at once: those outside the blocks, and the first block's."""
        in_later_blocks = {weight for block in self._blocks[1:] for weight in block.parameters()}
        return [weight for weight in self.module.parameters() if weight not in in_later_blocks]

    def encode(self, group: Sequence[Tensors]) -> Iterator[Tensors]:
        """Yield the outputs for each example of a group. Each runs alone, so that none depends on its neighbours."""
        kept: list[dict[int, Any]] = [{} for _ in group]  # On the host: each example's outputs, by their block.
        for index in range(len(self._blocks)):
            with self._loaded(self._blocks[index]):
                for inputs, outputs in zip(group, kept, strict=True):
                    with contextlib.suppress(_BlockDone):
                        self._run(inputs, outputs, index)
                    if index - 1 not in self._encoder.tapped_blocks:
                        outputs.pop(index - 1, None)
        for inputs, outputs in zip(group, kept, strict=True):
            yield self._run(inputs, outputs, None)

    def _run(self, inputs: Tensors, kept: dict[int, Any], loaded: int | None) -> Tensors:
        """Run the encoder on one example. If a block is `loaded`, keep its output and raise `_BlockDone` after it."""

        def run_block(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if index != loaded:
                # If this block's output was dropped, only skipped blocks read it, so the latest output stands in.
                return _each_tensor(self._device.upload, kept.get(index, kept[max(kept)]))
            output = forward(*args, **kwargs)
            with on_host():
                kept[index] = _each_tensor(self._device.download, output)
            raise _BlockDone

        with contextlib.ExitStack() as undo, torch.no_grad(), self._engine.forward_pass():
            for index, block in enumerate(self._blocks):
                wrap_forward(block, functools.partial(run_block, index), undo)
            batch = {name: self._device.upload(tensor)[None] for name, tensor in inputs.items()}
            outputs = self._encoder.run(self.module, batch, self._engine.precision.dtype)
            return {name: tensor[0] for name, tensor in outputs.items()}

    @contextlib.contextmanager
    def _loaded(self, block: nn.Module) -> Iterator[None]:
        """Hold one block's weights on the device for as long as the context lasts."""
        store = self._engine.store
        own = set(block.parameters())
        weights = {name: weight for name, weight in self.module.named_parameters() if weight in own}
        with without_emulation():
            for name, weight in weights.items():
                store.put(weight, self._read(name), weight.dtype)
        yield
        with on_host():
            for weight in weights.values():
                store.vacate(weight, weight.dtype)


class _BlockDone(Exception):
    """Ends a forward pass once the loaded block has run."""


def _each_tensor(move: Callable[[Tensor], Tensor], output: Any) -> Any:
    """Apply `move` to a block's output, which is a tensor or a tuple that holds some."""
    if isinstance(output, tuple):
        return tuple(_each_tensor(move, one) for one in output)
    return move(output) if isinstance(output, Tensor) else output


def _outgrows(encoder: Encoder, recipe: Recipe, device: Device) -> bool:
    """Return whether an encoder's weights are too large to be on the device all at once."""
    if isinstance(encoder.part, str):
        return False
    count = sum(weight.numel() for weight in build_empty(encoder.part).parameters())
    room_bytes = Budget.of(recipe, device.hardware).device_bytes(0)
    bytes_per_parameter = 4 if recipe.compute_precision == "fp32" else 2
    return count * bytes_per_parameter > MOST_OF_DEVICE * room_bytes


def fill_cache(
    family: Family, encoder: Encoder, examples: Sequence[Example], recipe: Recipe, device: Device, progress: Progress
) -> EncoderCache:
    """Encode the examples that the encoder's cache lacks, and return that cache."""
    cache = EncoderCache(_fingerprint(family, encoder, recipe), encoder.reads)
    ranks = device.ranks
    entries = list({cache.path(example): example for example in examples if applies(encoder, example)}.items())
    report = functools.partial(progress, "Encoding the data")

    # First all ranks split the work. Then the ranks of each machine split what its own cache still lacks.
    rounds = [(ranks.index, ranks.count)]
    if ranks.local_count != ranks.count:
        rounds.append((ranks.local_index, ranks.local_count))
    for index, count in rounds:
        missing = [example for path, example in entries[index::count] if not cache.holds(path)]
        with contextlib.ExitStack() as unload:
            outputs: Iterator[Tensors] = iter(())
            if missing:
                loaded = unload.enter_context(LoadedEncoder(family, encoder, recipe, device))
                outputs = _outputs(encoder, loaded, missing)
            for example in ranks.in_rounds(missing, report):  # A rank with nothing to do still takes part.
                tensors = next(outputs)
                with on_host():
                    cache.write(example, {name: device.download(tensor) for name, tensor in tensors.items()})
                del tensors  # Or they would still be on the device beside the next example's.
        ranks.wait()
    return cache


def _outputs(encoder: Encoder, loaded: LoadedEncoder, examples: Sequence[Example]) -> Iterator[Tensors]:
    for start in range(0, len(examples), loaded.group_size):
        with on_host():
            group = [encoder.inputs(example) for example in examples[start : start + loaded.group_size]]
        yield from loaded.encode(group)


def _fingerprint(family: Family, encoder: Encoder, recipe: Recipe) -> tuple:
    """Return all that an encoder's outputs depend on, beside the example.

    The cache's folder is named by it, so a change to its form would orphan every stored cache.
    """
    source = family.source
    if isinstance(encoder.part, str):
        network, path = family.model.network(), encoder.part
    else:
        network, path = encoder.part, ""
    files = [] if recipe.random_weights else [file.resolve() for file in network.weight_files()]
    # A downloaded file is named by its hash. A user's own may have been replaced under the same name.
    are_the_users = bool(source.folder) or bool(source.file and source.file.resolve() in files)
    weights = [(file.name, file.stat().st_size, file.stat().st_mtime_ns if are_the_users else None) for file in files]
    model = source.hub_id or str(source.folder or source.name)
    precision = recipe.compute_precision, recipe.fp32_layers
    return model, network.name, path, weights or recipe.seed, encoder.settings, precision
