"""Runs each frozen encoder over the examples that its cache lacks, one encoder at a time."""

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

MOST_OF_DEVICE = 0.75  # For an encoder's weights, if it is to load whole.
GROUP_SIZE = 32  # The examples that share one reading of each block.
Progress = Callable[[str, int, int], None]  # What is being done, how much of it is, and how much there is.


class LoadedEncoder(contextlib.ExitStack):
    """A frozen encoder on the device: whole or, where it outgrows the device, one block at a time."""

    def __init__(self, family: Family, encoder: Encoder, recipe: Recipe, device: Device) -> None:
        super().__init__()
        self._encoder, self._device, self._blocks = encoder, device, list[nn.Module]()
        left_empty = encoder.blocks if _outgrows(encoder, recipe, device) else lambda _: []
        self.module, self._engine = self.enter_context(frozen_network(family, encoder.part, recipe, device, left_empty))
        if blocks := left_empty(self.module):
            assert isinstance(encoder.part, NetworkSpec)
            self._blocks, self._read = blocks, reader(encoder.part, build_empty(encoder.part), recipe, device)
        self.group_size = GROUP_SIZE if self._blocks else 1

    def lasting_weights(self) -> list[Tensor]:
        """Those that are on the device together."""
        passing = {weight for block in self._blocks[1:] for weight in block.parameters()}
        return [weight for weight in self.module.parameters() if weight not in passing]

    def encode(self, group: Sequence[Tensors]) -> Iterator[Tensors]:
        """One example at a time, so that an entry does not depend on its neighbours.

        Each block is loaded once for the whole group. For it, every example runs the encoder anew as far as that
        block, while the blocks before it only hand on what they gave earlier.
        """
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
        def run_block(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if index != loaded:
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
        own, store = set(block.parameters()), self._engine.store
        weights = {name: weight for name, weight in self.module.named_parameters() if weight in own}
        with without_emulation():
            for name, weight in weights.items():
                store.put(weight, self._read(name), weight.dtype)
        yield
        with on_host():
            for weight in weights.values():
                store.vacate(weight, weight.dtype)


class _BlockDone(Exception):
    pass


def _each_tensor(move: Callable[[Tensor], Tensor], output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(_each_tensor(move, one) for one in output)
    return move(output) if isinstance(output, Tensor) else output


def _outgrows(encoder: Encoder, recipe: Recipe, device: Device) -> bool:
    if isinstance(encoder.part, str):
        return False
    count = sum(weight.numel() for weight in build_empty(encoder.part).parameters())
    room_bytes = Budget.of(recipe, device.hardware).device_bytes(0)
    return count * (4 if recipe.compute_precision == "fp32" else 2) > MOST_OF_DEVICE * room_bytes


def fill_cache(
    family: Family, encoder: Encoder, examples: Sequence[Example], recipe: Recipe, device: Device, progress: Progress
) -> EncoderCache:
    """Ranks split the work. Machines that do not share their cache then each make up what they lack."""
    cache, ranks = EncoderCache(_fingerprint(family, encoder, recipe), encoder.reads), device.ranks
    entries = list({cache.path(example): example for example in examples if applies(encoder, example)}.items())
    report = functools.partial(progress, "Encoding the data")
    for index, count in dict.fromkeys([(ranks.index, ranks.count), (ranks.local_index, ranks.local_count)]):
        missing = [example for path, example in entries[index::count] if not cache.holds(path)]
        with LoadedEncoder(family, encoder, recipe, device) if missing else contextlib.nullcontext() as loaded:
            outputs = _outputs(encoder, loaded, missing) if loaded else iter(())
            for example in ranks.in_rounds(missing, report):
                tensors = next(outputs)
                with on_host():
                    cache.write(example, {name: device.download(tensor) for name, tensor in tensors.items()})
                del tensors
        ranks.wait()
    return cache


def _outputs(encoder: Encoder, loaded: LoadedEncoder, examples: Sequence[Example]) -> Iterator[Tensors]:
    for start in range(0, len(examples), loaded.group_size):
        with on_host():
            group = [encoder.inputs(example) for example in examples[start : start + loaded.group_size]]
        yield from loaded.encode(group)


def _fingerprint(family: Family, encoder: Encoder, recipe: Recipe) -> tuple:
    part, path = (family.model.network(), encoder.part) if isinstance(encoder.part, str) else (encoder.part, "")
    files = [] if recipe.random_weights else [file.resolve() for file in part.weight_files()]
    # A downloaded file is named by its hash. Any other may have been replaced under the same name.
    is_users = family.source.folder or (family.source.file and family.source.file.resolve() in files) or None
    weights = [(file.name, file.stat().st_size, is_users and file.stat().st_mtime_ns) for file in files]
    model = family.source.hub_id or str(family.source.folder or family.source.name)
    precision = recipe.compute_precision, recipe.fp32_layers
    return model, part.name, path, weights or recipe.seed, encoder.settings, precision
