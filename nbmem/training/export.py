"""From a checkpoint to the files that other libraries load. No model is in memory, only one tensor at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nbmem.errors import InputError, suggest
from nbmem.files import atomic_write, link_or_copy, writing_to
from nbmem.memory.tensor_files import Spec, TensorFile, write_tensors
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.recipe import Recipe
from nbmem.runs.folder import Export
from nbmem.techniques.lora import DOWN, adaptable, alpha_of
from nbmem.training.adapter import Adapter
from nbmem.training.delta import is_delta
from nbmem.training.weights import Weights, build_empty, stored_tensors

DEFAULT_RANK = 32  # Of an adapter that is extracted.


class SavedWeights:
    """Trained tensors as saved, or with an adapter merged in; frozen ones as they came, however they were held."""

    def __init__(self, family: Family, recipe: Recipe, saved: Sequence[Path], step: int | None = None) -> None:
        part = family.model.network()
        self._family, self._recipe, self._model = family, recipe, build_empty(part)
        self.metadata = {"step": str(step)} if step else {}
        self.written: list[Path] = []
        shapes = {name: tensor.shape for name, tensor in stored_tensors(self._model).items()}
        self.names, self._adapter = list(shapes), _adapter_in(saved, recipe)
        if self._adapter:
            self._adapter.check(shapes, recipe.model)
        self._files = [] if self._adapter else [TensorFile(path) for path in saved]
        self._weights = Weights(part, self._model, recipe, [file.path for file in self._files])
        self._trained = [name for file in self._files[:1] for name in file.specs]
        if foreign := sorted(set(self._trained) - set(self.names)):
            raise InputError(f"{recipe.model} has no tensor called {foreign[0]}. Name the model that was trained.")
        self._is_whole = len(saved) == 1 and len(self.names) == len(self._trained) and not is_delta(self._files[0])

    @property
    def dtype(self) -> torch.dtype:
        dtypes = (self.spec(name)[0] for name, _ in self._model.named_parameters())
        return max((dtype for dtype in dtypes if dtype.is_floating_point), key=lambda dtype: dtype.itemsize)

    def spec(self, name: str) -> Spec:
        return self._weights.spec(name)

    def read(self, name: str) -> Tensor:
        weight = self._weights.read(name)
        return self._adapter.merged(name, weight) if self._adapter else weight

    def write(self, file: Path, prefix: str = "", extra: Tensors | None = None) -> None:
        more = extra or {}
        self.written.append(file)
        if self._is_whole and not prefix and not more:
            link_or_copy(self._files[0].path, file)
            return
        specs = {prefix + name: self.spec(name) for name in self.names}
        specs |= {name: (tensor.dtype, tensor.shape) for name, tensor in more.items()}

        def read(name: str) -> Tensor:
            return more[name] if name in more else self.read(name.removeprefix(prefix))

        write_tensors(file, specs, read, metadata=self.metadata)

    def write_delta(self, file: Path) -> None:
        if len(self._files) == 1 and is_delta(self._files[0]):
            link_or_copy(self._files[0].path, file)
        else:
            specs = {name: self.spec(name) for name in self._trained}
            self._weights.as_base().write_delta(file, specs, self.read, metadata=self.metadata)

    def write_adapter(self, folder: Path, rank: int | None) -> None:
        """What a full fine-tune changed outside the blocks' linear layers is left out."""
        if not (adapter := self._adapter):
            base = Weights(self._family.model.network(), self._model, self._recipe)
            layers = adaptable(self._model, self._family.model.blocks(self._model))
            if not (trained := [layer for layer in layers if f"{layer}.weight" in self._trained]):
                raise InputError("No linear layer of the blocks was trained, so there is no adapter. Use format=delta.")

            def change_of(layer: str) -> Tensor:
                return self.read(f"{layer}.weight").float() - base.read(f"{layer}.weight")

            adapter = Adapter.nearest(change_of, trained, rank or DEFAULT_RANK)
        adapter.write(folder, self._family, self._model)


def _adapter_in(saved: Sequence[Path], recipe: Recipe) -> Adapter | None:
    if recipe.lora and saved[0].is_file() and any(name.endswith(DOWN) for name in TensorFile(saved[0]).specs):
        return Adapter.of_checkpoint(saved, alpha_of(recipe) / recipe.lora)
    return Adapter.read(saved[0])


def export(
    family: Family,
    recipe: Recipe,
    saved: Sequence[Path],
    to: Path,
    format: str = "model",
    step: int | None = None,
    rank: int | None = None,
) -> None:
    """`to` appears whole or not at all. Where two of the `saved` files hold a tensor, the later one counts."""
    _check_format(family, recipe, saved, format, rank)
    if not step and saved[0].is_file() and (stated := TensorFile(saved[0]).metadata.get("step", "")).isdecimal():
        step = int(stated)
    with writing_to(to):
        to.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(to) as partial:
        if format == "trained":
            link_or_copy(saved[-1], partial)
            return
        weights = SavedWeights(family, recipe, saved, step)
        if format == "delta":
            weights.write_delta(partial)
        elif format in family.exporter.formats:
            family.exporter.export_as(format, partial, weights)
        else:
            partial.mkdir()
            weights.write_adapter(partial, rank) if format == "lora" else family.exporter.export(partial, weights)
            _describe(partial, weights, step, recipe).write(partial)


def _check_format(family: Family, recipe: Recipe, saved: Sequence[Path], format: str, rank: int | None) -> None:
    if format not in (known := ["model", "trained", "delta", "lora", *family.exporter.formats]):
        raise InputError(f"{family.spec.title} cannot be exported as {format}. {suggest(format, known)}")
    if rank and format != "lora":
        raise InputError(f"rank has no effect with the format {format}. Remove it, or use the format lora.")
    if rank and recipe.lora not in (None, rank):
        raise InputError(f"This run's adapter has the rank {recipe.lora}. Leave out rank, which is for full runs.")
    if format in ("trained", "delta") and _adapter_in(saved, recipe):
        raise InputError("All that was trained is an adapter, which is smaller still. Use the format lora.")
    if format == "trained" and is_delta(TensorFile(saved[0])):
        raise InputError(f"{saved[0]} is a delta already. Leave out the format, to make the whole model of it.")


def _describe(folder: Path, weights: SavedWeights, step: int | None, recipe: Recipe) -> Export:
    """A pipeline has a folder for each network, so the weights in any but the trained one's are frozen."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    own = {folder, *(file.parent for file in weights.written)}
    frozen = [file for file in files if file.suffix == ".safetensors" and file.parent not in own]
    names = ([file.relative_to(folder).as_posix() for file in some] for some in (files, frozen))
    return Export(step, recipe.steps if isinstance(recipe.steps, int) else None, *names)
