"""The trained network as an export sees it: a checkpoint, a delta or an adapter, laid over its base model.

No model is in memory, only one tensor at a time. Frozen tensors come from the base as it was released, however the
run held them. Before any of them is read, the base is checked against the `BasePin` of the run and of the file.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nbmem import places
from nbmem.errors import InputError
from nbmem.files import clone_or_copy
from nbmem.memory.tensor_files import Spec, TensorFile, write_tensors
from nbmem.models.family import Family
from nbmem.models.file_digests import digest_of, digest_of_download
from nbmem.models.model import Tensors
from nbmem.recipe import Recipe
from nbmem.runs import checkpoints
from nbmem.runs.base_pin import BasePin
from nbmem.techniques import lora
from nbmem.training.adapter import Adapter
from nbmem.training.adapter_files import read_adapter, weights_file_of
from nbmem.training.delta import is_delta
from nbmem.training.strength import Blend, adapter_at, check_strength
from nbmem.training.weights import Weights, build_empty, stored_tensors
from nbmem.units import GIB

SPARE_DISK_BYTES = GIB  # What a copy of a checkpoint must leave free, for the run's records.
FROM_DATA_KEY = "nbmem_from_data"  # In a header: what the task derived from the run's data, for `nbmem merge`.


class SavedWeights:
    """Every tensor of the trained network. Where two of the `saved` files hold a tensor, the later one counts.

    With a `strength` other than 1, each tensor is the base's plus that share of its change.
    """

    def __init__(
        self, family: Family, recipe: Recipe, saved: Sequence[Path], step: int | None = None, strength: float = 1.0
    ) -> None:
        check_strength(strength, recipe)
        self.strength = strength
        self._family = family
        self._recipe = recipe
        self._network = family.model.network()
        self.saved = list(saved)
        self.model = build_empty(self._network)  # On `meta`.
        self.names = list(stored_tensors(self.model))
        self.written: list[Path] = []  # The files that `write` has made.
        self._links: list[Path] = []  # The exported files that are still hard links to the checkpoint.

        first = TensorFile(weights_file_of(saved[0]))
        stated_step = first.metadata.get("step", "")
        self.step = step or (int(stated_step) if stated_step.isdecimal() else None)
        self.is_delta = is_delta(first)
        self._trained_on = BasePin.from_header(first.metadata)

        self.adapter = self._find_adapter(first)
        self.trained_names = [] if self.adapter else list(first.specs)
        if self.adapter:
            self.adapter.check_fits(self.model, recipe.model)
        if self.adapter and strength != 1:
            self.adapter = adapter_at(strength, self.adapter, self.base if self.adapter.rows else None)
        foreign = sorted(set(self.trained_names) - set(self.names))
        if foreign:
            raise InputError(f"{recipe.model} has no tensor called {foreign[0]}. Name the model that was trained.")
        self._holds_everything = len(self.trained_names) == len(self.names) and not self.is_delta and strength == 1

    # Reading.

    @property
    def dtype(self) -> torch.dtype:
        """The widest floating-point type among the parameters."""
        dtypes = (self.spec(name)[0] for name, _ in self.model.named_parameters())
        return max((dtype for dtype in dtypes if dtype.is_floating_point), key=lambda dtype: dtype.itemsize)

    def spec(self, name: str) -> Spec:
        """Return a tensor's dtype and shape without reading it."""
        return self._weights_with(name).spec(name)

    def read(self, name: str) -> Tensor:
        """Read one tensor onto the host, with the adapter merged in if there is one."""
        weight = self._values_of(name).read(name)
        return self.adapter.merged(name, weight, self.model) if self.adapter else weight

    def slices(self, name: str) -> Iterator[Tensor]:
        """Yield one tensor in consecutive slices of rows. One that an adapter changes comes whole."""
        layer = name.rpartition(".")[0]
        if self.adapter and (layer in self.adapter.factors or layer in self.adapter.rows):
            return iter([self.read(name)])
        return self._values_of(name).slices(name)

    def header(self) -> dict[str, str]:
        """Return the metadata that lets a delta, an adapter or the trained tensors be merged on any machine."""
        pin = self._family.pin()
        is_same_commit = pin.commit and pin.commit == self._trained_on.commit and not self._trained_on.local_files
        if self._trained_on.name and not is_same_commit:  # For the same commit, the family's pin may have more digests.
            pin = self._trained_on
        return self._step_header() | pin.to_header() | {FROM_DATA_KEY: json.dumps(self._family.task.from_data)}

    @functools.cached_property
    def base(self) -> Weights:
        """The base model's tensors. They are checked, and downloaded, only when they are first needed."""
        self._check_base()
        return Weights(self._network, self.model, self._recipe)

    def _check_base(self) -> None:
        """Raise if the base's weights are not those that were trained on."""
        source, pin = self._family.source, self._trained_on
        source.check_files()
        if self._recipe.random_weights or self.is_delta:  # A delta has a digest of each tensor, which says more.
            return
        if not (pin.commit or pin.local_files):  # Another library wrote it, or a release that recorded no base.
            return
        known = {*pin.local_files.values(), *pin.hub_files.values()}
        for file in self._network.weight_files():
            is_download = source.is_download(file)
            if is_download and pin.commit == source.commit and not pin.local_files:
                continue
            if (digest_of_download(file) if is_download else digest_of(file)) not in known:
                raise InputError(
                    f"{self._recipe.model} is not the base that {self.saved[0].name} was trained from, which was "
                    f"{pin.title}: {file.name} has other content. Set `model` to that model as it was then.",
                    setting="model",
                )

    # Writing.

    def write(self, file: Path, prefix: str = "", extra: Tensors | None = None) -> None:
        """Write every tensor to one safetensors file, with `prefix` before each name, and add the `extra` tensors."""
        extra = extra or {}
        self.written.append(file)
        if self._holds_everything and len(self.saved) == 1 and not prefix and not extra:
            self.copy_saved_file(file)
            return
        specs = {prefix + name: self.spec(name) for name in self.names}
        specs |= {name: (tensor.dtype, tensor.shape) for name, tensor in extra.items()}

        def read(key: str) -> Tensor | Iterable[Tensor]:
            name = key.removeprefix(prefix)
            if key in extra:
                return extra[key]
            return self.slices(name)

        write_tensors(file, specs, read, metadata=self._step_header())

    def copy_saved_file(self, target: Path) -> None:
        """Put the one saved file into an export as it is. Call `replace_links` when the export is complete."""
        (file,) = self.saved
        is_checkpoint = file.with_name(checkpoints.MANIFEST).exists()  # Any other file is the user's.
        if is_checkpoint:
            with contextlib.suppress(OSError):  # Some disks have no hard links, and none links to another disk.
                target.hardlink_to(file.resolve())
                self._links.append(target)
                return
        clone_or_copy(file, target)

    def replace_links(self) -> None:
        """Replace each link to the checkpoint by a copy, so that changing the export cannot change the checkpoint.

        This comes last, so that the copy never takes room that the rest of the export needs. Where there is no room
        for it, as for Flux on Colab, the link stays, and the file is made read-only.
        """
        for link in self._links:
            if places.free_bytes(link.parent) >= link.stat().st_size + SPARE_DISK_BYTES:
                clone_or_copy(self.saved[0], link)
            else:
                link.chmod(0o444)
        self._links.clear()

    def _step_header(self) -> dict[str, str]:
        header = {"step": str(self.step)} if self.step else {}
        if self.strength != 1:
            header["strength"] = f"{self.strength:g}"
        return header

    def _values_of(self, name: str) -> Weights | Blend:
        if self.strength != 1 and name in self.trained_names:
            return Blend(self._trained, self.base, self.strength)
        return self._weights_with(name)

    def _weights_with(self, name: str) -> Weights:
        """Return the trained weights if they hold this tensor, and otherwise the base's."""
        return self._trained if name in self.trained_names else self.base

    @functools.cached_property
    def _trained(self) -> Weights:
        return Weights(self._network, self.model, self._recipe, self.saved)

    def _find_adapter(self, first: TensorFile) -> Adapter | None:
        recipe = self._recipe
        if recipe.lora and any(name.endswith(lora.DOWN) for name in first.specs):
            scale = lora.alpha_of(recipe) / recipe.lora
            return Adapter.of_checkpoint(self.saved, scale, self.model, lambda name: self.base.read(name))
        return read_adapter(first.path)
