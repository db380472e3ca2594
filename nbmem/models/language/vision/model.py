"""The network of a model that reads pictures: the language model, with its vision tower and projector in use."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nbmem.data.illustrated import Size
from nbmem.errors import InputError
from nbmem.models.language.architecture import name_of
from nbmem.models.language.model import CausalModel
from nbmem.models.language.vision import rows, tower
from nbmem.models.language.vision.dry import integers_on_host
from nbmem.models.language.vision.pictures import PIXELS, PictureProcessor
from nbmem.models.model import LoadedModel, Tensors, find_blocks
from nbmem.models.source import Source

SEEN, SEEN_COUNT = "tower outputs", "tower output count"


class VisionModel(CausalModel):
    """Any of transformers' image-text-to-text models. Until `use_pictures`, it is a language model and no more."""

    def __init__(self, source: Source, pictures: PictureProcessor, *, packs: bool | Literal["auto"]) -> None:
        super().__init__(source, packs=packs)
        self.pictures = pictures
        self.may_freeze_language = False  # Whether `train` may leave only the tower or the projector to train.
        # The pictures that each row has in a dry run, whose batches hold no values that could tell.
        self.dry_sizes: Sequence[Size] = ()

    def use_pictures(self) -> None:
        """Build and train the tower too. Rows are then never packed: equal ids do not mean equal pictures."""
        if self.pack is True:
            raise InputError("`pack` cannot join rows that have pictures. Remove it.", setting="pack")
        if not self.reads_pictures:
            self.reads_pictures = True
            self.pack = False
            self.reload(self._head_weight)

    # The network.

    @property
    def tower_name(self) -> str:
        """Return the dotted name of the vision tower."""
        network = self.architecture.skeleton
        if tower.tower_of(network) in (network, network.base_model):
            raise self.pictures.refusal("it has no vision tower")
        return name_of(tower.tower_of(network), network)

    @property
    def output_form(self) -> tower.OutputForm | None:
        """Return how the tower's outputs are kept, or None if it can run only inside the network."""
        return tower.OUTPUT_FORMS.get(self.architecture.config.model_type)

    def unused_parts(self) -> list[str]:
        if not self.reads_pictures:
            return super().unused_parts()
        return [name for name in self.architecture.towers if "audio" in name]

    def blocks(self, model: Any) -> list[nn.Module]:
        if not self.reads_pictures:
            return super().blocks(model)
        # Qwen3-VL's three projectors also repeat, but they run between the tower's blocks.
        repeated = find_blocks(tower.tower_of(model))
        return [block for block in repeated if type(block) is type(repeated[0])] + super().blocks(model)

    def _build(self) -> nn.Module:
        network = super()._build()
        if self.reads_pictures:
            tower.remember_owner(network)
        return network

    # The forward pass.

    def encode(self, module: nn.Module, batch: Tensors, dtype: torch.dtype) -> Tensors:
        """Run the tower on a batch's pictures. Return its outputs with the pictures' other inputs, but no pixels."""
        pixels = batch[rows.VALUES + PIXELS]
        if not self.output_form:
            return batch | {rows.VALUES + PIXELS: pixels.to(dtype)}
        inputs = self._dry_inputs(len(pixels)) if pixels.is_meta else rows.joined(batch)
        seen = self._see(module, inputs, dtype) if inputs else pixels.new_empty(0, 0, 0, dtype=dtype)
        # The outputs of all the rows stay together, as one row. A cache is filled one example at a time.
        outputs = {SEEN: seen[None], SEEN_COUNT: pixels.new_full((1,), len(seen), dtype=torch.long)}
        return {name: tensor for name, tensor in batch.items() if tensor is not pixels} | outputs

    def hidden_states(self, network: Any, batch: Tensors) -> Tensor:
        if not rows.has_rows(batch):
            return super().hidden_states(network, batch)
        ids = batch["ids"]
        is_dry = ids.is_meta
        inputs = self._dry_inputs(len(ids), batch.get(rows.VALUES + PIXELS)) if is_dry else rows.joined(batch)
        if not inputs:
            return super().hidden_states(network, batch)
        with contextlib.ExitStack() as stack:
            if is_dry:
                ids = self._dry_ids(*ids.shape)
                stack.enter_context(integers_on_host(network))
            if self.output_form:
                output = self.output_form.restored(_without_padding(batch[SEEN], batch[SEEN_COUNT]))
                stack.enter_context(tower.answering_with(tower.tower_of(network), output))
            return network.base_model(input_ids=ids, use_cache=False, **inputs, **self.pictures.token_types(ids))[0]

    @contextlib.contextmanager
    def showing(self, trainer: LoadedModel, inputs: Tensors) -> Iterator[None]:
        """Let the network take these pictures, which are in no cache.

        A tower whose outputs are cached is not in memory. It is loaded for them, and leaves again at once.
        """
        own_tower = tower.tower_of(trainer.model)
        if not self.output_form or tower.is_loaded(own_tower):
            yield
            return
        with trainer.load_network(self.tower_name) as loaded:
            seen = self._see(loaded, inputs, trainer.dtype)
        with tower.answering_with(own_tower, self.output_form.restored(seen)):
            yield

    def _see(self, module: nn.Module, inputs: Tensors, dtype: torch.dtype) -> Tensor:
        assert self.output_form
        with integers_on_host(module) if inputs[PIXELS].is_meta else contextlib.nullcontext():
            output = tower.run_alone(module, inputs | {PIXELS: inputs[PIXELS].to(dtype)})
        return self.output_form.kept(output).to(dtype)

    # The dry run.

    def expect_pictures(self, sizes: Sequence[Size]) -> None:
        """Give each row of a dry run these pictures.

        Only its pixels would tell a model that a tile is padding. So where some would be, all pictures are the largest.
        """
        shapes = [self.pictures.blank_inputs(size)[PIXELS].shape for size in sizes]
        if len({shape[1:] for shape in shapes}) > 1:
            sizes = [max(sizes, key=lambda size: self.pictures.tokens(size).replaced)] * len(sizes)
        self.dry_sizes = sizes

    def dry_prompts(self, trainer: LoadedModel, count: int, tokens: int) -> None:
        """Read `count` prompts of so many tokens with the largest pictures, and keep their keys and values."""
        network: Any = trainer.model
        inputs = self._dry_inputs(count)
        inputs[PIXELS] = inputs[PIXELS].to(trainer.dtype)
        ids = self._dry_ids(count, tokens)
        with self.showing(trainer, inputs), integers_on_host(network):
            output = network.base_model(input_ids=ids, use_cache=True, **inputs, **self.pictures.token_types(ids))
        network.get_output_embeddings()(output[0][:, -1])

    def _dry_inputs(self, row_count: int, like: Tensor | None = None) -> Tensors:
        """Return the inputs of so many rows' pictures: real integers, and pixels without data, typed as `like`."""
        dtype = torch.float16 if like is None else like.dtype
        pictures = [self.pictures.blank_inputs(size) for size in self.dry_sizes]
        pictures = [one | {PIXELS: torch.empty(one[PIXELS].shape, dtype=dtype, device="meta")} for one in pictures]
        return rows.join_pictures(pictures * row_count)

    def _dry_ids(self, row_count: int, tokens: int) -> Tensor:
        """Return real ids for rows of at least so many tokens, each of which begins with its pictures."""
        ids = []
        for size in self.dry_sizes:
            ids += [0] + [self.pictures.token_id] * self.pictures.tokens(size).replaced
        ids += [0] * max(1, tokens - len(ids))
        return torch.tensor(ids).repeat(row_count, 1)


def _without_padding(seen: Tensor, counts: Tensor) -> Tensor:
    """Return the tower's outputs for a batch, from those of its rows."""
    if seen.is_meta:
        return seen.flatten(0, 1)
    return torch.cat([row[:count] for row, count in zip(seen, counts.tolist(), strict=True)])
