"""What a family tells the rest of nbmem about its models.

The same code runs on CUDA, on the CPU and on tensors that hold no data. So whatever runs on the device makes its
tensors with `device=`, draws no random numbers but dropout's, and lets no shape depend on a tensor's values.
"""

import importlib
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import Source
from nbmem.recipe import Recipe
from nbmem.runs.folder import Miss, Sample

Tensors = dict[str, Tensor]
Stored = tuple[tuple[torch.dtype, Sequence[int]], Callable[[], Tensor]]  # In a file: dtype and shape, and its reader.


@dataclass(frozen=True, kw_only=True)
class Part:
    """A network, and how to fill it with weights."""

    name: str
    build: Callable[[], nn.Module]  # Its parameters are made without data, and filled one at a time afterwards.
    weight_files: Callable[[], list[Path]]  # Safetensors or torch files. May download. Spare tensors are ignored.
    rename: Callable[[str], str] = str  # From a key in those files to a key of the module.
    # After `rename`, where the files' tensors are fused or scaled. It is given the shapes that the module wants.
    convert: Callable[[dict[str, Stored], Mapping[str, torch.Size]], dict[str, Stored]] = lambda stored, _: stored
    # For random_weights, by key and shape, where PyTorch's usual start (ones, zeros, uniform by fan-in) is wrong.
    initial_value: Callable[[str, torch.Size, torch.Generator], Tensor | None] = lambda *_: None
    fp32_layers: tuple[str, ...] = ()  # Glob patterns of layers that overflow fp16. "*" is the whole network.
    fp32_streams: bool = False  # Whether under fp16 it passes fp32 tensors to 16-bit layers, and so needs autocast.


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A network that examples pass through before the loss. While it is frozen, its outputs can be cached."""

    part: Part | str  # A network of its own, or the name of a submodule of the trained one.
    reads: Literal["file", "text"]  # All that its outputs depend on, beside the model and `settings`.
    inputs: Callable[[Example], Tensors]  # On the host, for one example.
    largest_inputs: Callable[[Sequence[Example]], Tensors]  # Only shapes and dtypes count. There may be no examples.
    run: Callable[[nn.Module, Tensors, torch.dtype], Tensors]  # A batch of inputs -> what the batch gains.
    settings: tuple[Any, ...] = ()  # The options that change its outputs.
    never_cached: str = ""  # The reason, where its inputs do not repeat.
    # Where each takes only the output of the one before, an encoder that outgrows the device runs block by block.
    blocks: Callable[[Any], list[nn.Module]] = lambda _: []
    tapped_blocks: tuple[int, ...] = ()  # Those whose outputs `run` uses itself.


class Trainer(Protocol):
    """The model as it stands in memory, lent for validation and samples: in eval mode, with no gradients."""

    model: nn.Module
    device: torch.device
    dtype: torch.dtype  # What floating inputs of the model are cast to.
    batch_size: int  # How many examples may pass through the model at once.

    def batch(self, examples: Sequence[Example]) -> Tensors:
        """These examples on the device, through the encoders, with the same noise every time."""

    def borrow(self, part: Part) -> AbstractContextManager[nn.Module]:
        """Another network, such as a decoder, on the device for as long as the context lasts."""


class Family(ABC):
    """A plain model states `network`, `inputs` and `loss`. All else has a default.

    Until `fetch` is called, only `Source.config` and `Source.local` may be used: forecasts download nothing.
    """

    never_trained: tuple[str, ...] = ()  # Glob patterns of parameters that stay frozen under any split.
    padding: ClassVar[Mapping[str, float]] = {}  # What each input is padded with in a batch, where that is not 0.
    from_data: Any = None  # What `fetch` derived from examples, as JSON. A run keeps it, and sets it before `fetch`.
    passes_per_sample: int = 1  # Of one example through the network, which tells what a sample costs beforehand.
    ranks_examples: ClassVar[bool] = False  # Whether each example has one right output, so that `worst` can tell.
    chats: bool = False  # Whether `requests` takes a conversation so far, as JSON. Known after `fetch`.
    formats: ClassVar[Mapping[str, str]] = {}  # What `export_as` can write, each with a line of help.
    lora_component: ClassVar[str] = ""  # Where a diffusers pipeline loads adapters, its name for the network.
    peft_task: ClassVar[str | None] = None  # Otherwise they are written for peft, with this `task_type`.
    export_links_save: ClassVar[bool] = False  # Whether `export` writes the weights just as a checkpoint holds them.

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        self.entry, self.source, self.options = entry, source, options

    # The model.

    @abstractmethod
    def network(self) -> Part:
        """The network that is trained."""

    def blocks(self, model: Any) -> list[nn.Module]:
        """Its repeated blocks, in the order in which they run. None contains another."""
        return find_blocks(model)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        """Modules inside or around the blocks that are worth recomputing on their own as well."""
        return []

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        """Modules, or chains that feed each other directly, that are wide inside and treat each row on its own."""
        return []

    def encoders(self) -> list[Encoder]:
        return []

    def asks_for_checkpointing(self) -> bool:
        """Whether the model's own config does, which `auto` then follows."""
        return False

    # The data.

    def fetch(self, examples: Sequence[Example]) -> None:  # noqa: B027
        """Get the small files, such as a tokenizer, and whatever is derived from the training examples."""

    def screen(self, listing: Listing) -> Listing:
        """The listing without what this model cannot take. Called after `fetch`."""
        return listing

    def variants(self, example: Example) -> list[Example]:
        """Every form in which training may pass this example to the encoders."""
        return [example]

    def vary(self, example: Example, rng: random.Random) -> Example:
        """The variant for one step."""
        return rng.choice(self.variants(example))

    def usual_lr(self, recipe: Recipe) -> float:
        """Adapters start at zero and are few, and published recipes give them about ten times the rate."""
        lr = (self.source.entry and self.source.entry.lr) or self.entry.lr
        return float(f"{min(max(10 * lr, 1e-4), 5e-4):.2g}") if recipe.lora else lr

    def usual_batch_size(self, examples: Sequence[Example]) -> int:
        return self.entry.batch_size

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        """One pass over the data. Every pass has the same number of batches."""
        order = rng.sample(list(examples), len(examples))
        starts = range(0, len(order), batch_size)
        return [[order[(start + offset) % len(order)] for offset in range(batch_size)] for start in starts]

    def advice(self, examples: Sequence[Example]) -> list[str]:
        """For the forecast: an option that would gain much on this data."""
        return []

    def bucket(self, example: Example) -> Hashable:
        """Examples can share a batch only if this is equal."""
        return None

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Example]]:
        buckets: dict[Hashable, list[Example]] = {}
        for example in examples:
            buckets.setdefault(self.bucket(example), []).append(example)
        return [alike[at : at + batch_size] for alike in buckets.values() for at in range(0, len(alike), batch_size)]

    @abstractmethod
    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        """On the host: what the loss needs of one example beside the encoders' outputs, its noise included."""

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        """`inputs` for the worst example, or with no examples the worst allowed. Only shapes and dtypes count."""
        if not examples:
            raise InputError(f"A forecast for {self.entry.title} needs the data. Set `data`. {self.entry.data_help}")
        worst = max(examples, key=lambda one: (one.duration_s, one.height * one.width, len(one.text)))
        return self.inputs(worst, torch.Generator(), training=True)

    def worst_batches(self, examples: Sequence[Example], batch_size: int) -> list[tuple[int, Tensors]]:
        """The batches that may need most memory, each as its size and one example's inputs."""
        return [(batch_size, self.largest_inputs(examples))]

    # Training and its results.

    @abstractmethod
    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        """The fp32 sum of the loss, and the count that it is a sum over. `rng` is alike in a step's micro-batches."""

    def remarks(self, trainer: Trainer, examples: Sequence[Example]) -> list[str]:
        """What the user should know before the first step."""
        return []

    def predict(self, trainer: Trainer, batch: Tensors) -> list[str]:
        """An answer for each example of a batch, where there are `scores` to give."""
        return []

    def scores(self, answers: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
        """Scores on the validation examples, other than the loss."""
        return {}

    def worst(
        self, trainer: Trainer, examples: Sequence[Example], answers: Sequence[tuple[Example, str]], count: int
    ) -> list[Miss]:
        """The validation examples that the model does worst on, worst first. `answers` are those of `predict`."""
        return []

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        """What to sample: the user's files or prompts as examples or, when none is asked for, the usual ones."""
        return []

    def sample(self, trainer: Trainer, requests: Sequence[Example], stem: Path) -> list[Sample]:
        """Try the model. The names of the files that it writes begin with `stem`."""
        return []

    def rehearse(self, trainer: Trainer, batch: Tensors) -> None:  # noqa: B027
        """For the forecast: the hungriest iteration of `predict` and of `sample`, given the worst encoded batch."""

    def export(self, folder: Path, weights: "ExportedWeights") -> None:
        """Write the model in the layout that its own library loads."""
        (folder / "config.json").write_text(json.dumps(self.source.config("config.json"), indent=2))
        weights.write(folder / "model.safetensors")

    def export_as(self, format: str, path: Path, weights: "ExportedWeights") -> None:
        """Write the model in one of `formats`."""
        raise NotImplementedError

    def comfyui_layer(self, name: str) -> str | None:
        """A linear layer's name in ComfyUI, if that needs an adapter file of its own. Fused layers share a name."""
        return None


class ExportedWeights(Protocol):
    """The trained network's state: trained tensors from a checkpoint, frozen ones as they came."""

    names: list[str]

    @property
    def dtype(self) -> torch.dtype:
        """The widest floating type among them."""

    def read(self, name: str) -> Tensor: ...

    def spec(self, name: str) -> tuple[torch.dtype, Sequence[int]]: ...

    def write(self, file: Path, prefix: str = "", extra: Tensors | None = None) -> None:
        """All of them, as one safetensors file, one tensor at a time."""


def load_family(recipe: Recipe, downloads: Path | None = None) -> Family:
    entry, source = catalog.find(recipe.model, recipe.random_weights)
    family = importlib.import_module(f"nbmem.models.{entry.name}.family").FAMILY
    return family(entry, replace(source, downloads=downloads), entry.read_options(recipe.options))


def write_tiny(family_name: str, folder: Path) -> Recipe:
    """A tiny model of the family in the hub's layout, a little made-up data, and a recipe that trains in seconds."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return importlib.import_module(f"nbmem.models.{family_name}.tiny").write_tiny(folder)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists in which some class of module repeats and has layers of its own."""
    members = [child for child in model.children() if has_layers(child)]
    if isinstance(model, nn.ModuleList | nn.Sequential) and len({type(member) for member in members}) < len(members):
        return members
    return [block for child in model.children() for block in find_blocks(child)]


def has_layers(module: nn.Module) -> bool:
    is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_callable and any(next(child.parameters(), None) is not None for child in module.children())
