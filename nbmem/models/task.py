"""The second part of a family: what the model learns. It turns examples into batches, a loss and metrics."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.metrics import Tallies
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.reference import Reference
from nbmem.recipe import Recipe
from nbmem.runs.folder import WorstExample

E = TypeVar("E", bound=Example)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """A network that examples pass through before the loss. While it is frozen, its outputs can be cached."""

    # A network of its own, or the name of a submodule of the trained one.
    part: NetworkSpec | str
    # The field of an example that the encoder's outputs depend on. It is the key of the encoder's cache.
    reads: Literal["file", "text"]
    # Makes its inputs for one example, on the host.
    inputs: Callable[[Any], Tensors]
    # Makes the largest inputs among these examples, for the forecast. Only shapes and dtypes count.
    largest_inputs: Callable[[Sequence[Any]], Tensors]
    # Runs the module on a batch of inputs, and returns the tensors that join the batch.
    run: Callable[[nn.Module, Tensors, torch.dtype], Tensors]
    # The values of the options that change its outputs.
    settings: tuple[Any, ...] = ()
    # If its inputs differ at every step, the reason, for messages. Its outputs are then not cached.
    never_cached: str = ""
    # Blocks that each take only the output of the one before. If the encoder does not fit, they load in turn.
    blocks: Callable[[Any], list[nn.Module]] = lambda _: []
    # The indices of the blocks whose outputs `run` itself uses.
    tapped_blocks: tuple[int, ...] = ()


class Label(NamedTuple):
    """An example's one right output, with what the user is shown of its input."""

    input: str  # The prompt, or the name of the clip.
    text: str
    file: str | None = None  # The clip or the picture that the model is given.


class Task(ABC, Generic[E]):
    """Trains a model on examples of type E. Only `inputs` and `loss` are required.

    A forecast downloads nothing, so until `setup` is called a task may use only `Source.config` and `Source.local`.
    """

    # The value that each input is padded with in a batch. Inputs that are not listed are padded with 0.
    padding: ClassVar[Mapping[str, float]] = {}
    # Whether each example has one right output, so that `worst_examples` can rank them.
    has_one_right_output: ClassVar[bool] = False
    # What `setup` derived from the examples, as JSON. A run stores it, and restores it before `setup` on a resume.
    from_data: Any = None
    # The share of the model's default learning rate that suits it.
    lr_share: ClassVar[float] = 1.0
    # Whether the model's dropout is on in training.
    uses_dropout: ClassVar[bool] = True
    # What the base model makes of each example, if the loss compares with that.
    reference: Reference | None = None

    # Getting ready.

    def configure(self, recipe: Recipe) -> None:
        """Read the settings that bear on which task this is, as soon as the family is built."""
        if recipe.objective not in ("auto", "sft"):
            raise InputError(
                f"`objective={recipe.objective}` is for language models, and {recipe.model} is none. Remove it.",
                setting="objective",
            )

    def expect(self, examples: Sequence[E]) -> None:
        """Look at the training examples before a forecast first asks for the network. It must download nothing."""

    def is_configured_for(self, recipe: Recipe) -> bool:
        """Return whether `configure` would change nothing, so that a forecast may keep this task's dry runs."""
        return True

    def setup(self, examples: Sequence[E]) -> None:
        """Download the small files, such as a tokenizer, and derive what depends on the training examples."""

    def preprocess(self, listing: Listing) -> Listing:
        """Return the examples as the model will see them, with those that it cannot take moved to `skipped`."""
        return listing

    def preprocessing_bytes(self, examples: Sequence[E]) -> int:
        """Return the host RAM that `preprocess` will add for these examples, for the forecast."""
        return 0

    def encoders(self) -> list[Encoder]:
        """Return the networks that examples pass through before the loss."""
        return []

    def advice(self, examples: Sequence[E]) -> list[str]:
        """Return advice for the forecast to show, on options that would help much with this data."""
        return []

    def probe_examples(self, training: Sequence[E]) -> list[E]:
        """Return the training examples that `probe` is to be given. Frozen encoders cache them too."""
        return []

    def probe(self, trainer: LoadedModel, examples: Sequence[E]) -> None:
        """Run the base model before the first step, to settle what only it can tell, such as the language of clips.

        Every rank calls it. It may add to `from_data`, and may refuse the run.
        """

    def notices(self, trainer: LoadedModel, examples: Sequence[E]) -> list[str]:
        """Return what the user should know before the first step. It may run the model on these examples."""
        return []

    # From examples to batches.

    def variants(self, example: E) -> list[E]:
        """Return every augmentation of an example that training may use, so that encoders can cache them all."""
        return [example]

    def vary(self, example: E, rng: random.Random) -> E:
        """Choose the variant that one step uses."""
        return rng.choice(self.variants(example))

    def decided_options(self, examples: Sequence[E]) -> dict[str, Any]:
        """Return the options left at `auto` whose value a decided recipe must state, to train the same way again."""
        return {}

    def highest_default_lr(self, recipe: Recipe) -> float:
        """Return a limit on a full fine-tune's default learning rate. The recipe has the `decided_options`."""
        return math.inf

    def default_batch_size(self, examples: Sequence[E], family_default: int) -> int:
        """Return the batch size for `auto`. A task may depart from its family's default to suit the data."""
        return family_default

    def batches(self, examples: Sequence[E], batch_size: int, rng: random.Random) -> list[list[E]]:
        """Shuffle the examples into one epoch's batches. Every epoch must have the same number of them."""
        order = rng.sample(list(examples), len(examples))
        starts = range(0, len(order), batch_size)
        # The last batch wraps around to the first examples, so that it is full.
        return [[order[(start + offset) % len(order)] for offset in range(batch_size)] for start in starts]

    def bucket(self, example: E) -> Hashable:
        """Return a key, such as a picture's size, that must be equal for examples to share a batch."""
        return None

    def validation_batches(self, examples: Sequence[E], batch_size: int) -> list[list[E]]:
        """Group the examples into batches, each example once and in a fixed order."""
        buckets: dict[Hashable, list[E]] = {}
        for example in examples:
            buckets.setdefault(self.bucket(example), []).append(example)
        return [alike[at : at + batch_size] for alike in buckets.values() for at in range(0, len(alike), batch_size)]

    @abstractmethod
    def inputs(self, example: E, generator: torch.Generator, training: bool) -> Tensors:
        """Make, on the host, the tensors that the loss needs of one example. Noise is drawn from `generator`."""

    def largest_inputs(self, examples: Sequence[E]) -> Tensors:
        """Return `inputs` for the example that needs most memory. Only shapes and dtypes count.

        A task that can be forecast without data overrides this, and then returns the largest inputs that it allows.
        """
        if not examples:
            raise InputError("A forecast for this model needs the data. Set `data`.", setting="data")
        largest = max(examples, key=lambda example: example.extent)
        return self.inputs(largest, torch.Generator(), training=True)

    def worst_batches(self, examples: Sequence[E], batch_size: int) -> list[tuple[int, Tensors]]:
        """Return the batches that may need most memory, each as its number of rows and the inputs of one row."""
        return [(batch_size, self.largest_inputs(examples))]

    # The loss and the metrics.

    @abstractmethod
    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        """Return the fp32 sum of the batch's loss, and the count that it is a sum over.

        A sum and a count, unlike a mean, add up exactly over micro-batches and ranks. `rng` starts in the same state
        for every micro-batch of a step.
        """

    def tallies(self, trainer: LoadedModel, batch: Tensors) -> Tallies:
        """Return a tally of the `loss` for each row of a batch, and of any other metric that needs no output.

        This takes the rows one at a time. A task that can tell them apart in one forward pass overrides it.
        """
        row_count = len(next(iter(batch.values())))
        rows = [{name: tensor[at : at + 1] for name, tensor in batch.items()} for at in range(row_count)]
        sums_and_counts = [self.loss(trainer.model, row, trainer.dtype, random.Random(0)) for row in rows]
        return {"loss": [(float(loss_sum), float(count)) for loss_sum, count in sums_and_counts]}

    def metrics(self, examples: Sequence[E]) -> list[str]:
        """Return the names of the metrics beside the loss that suit these examples. The first decides the verdict."""
        return []

    def label(self, example: E) -> Label | None:
        """Return the example's one right output, if it has one."""
        return None

    def outputs(self, trainer: LoadedModel, examples: Sequence[E]) -> list[str]:
        """Return the model's output for each of these examples, which all have a `label`."""
        raise NotImplementedError

    def answering_passes(self, examples: Sequence[E]) -> tuple[int, int]:
        """Return about how many passes of one token `outputs` takes: for the base model, and for one that has learned.

        It is for the forecast, and may be left at zero where outputs take little time beside training.
        """
        return 0, 0

    def origin(self, example: E) -> Hashable:
        """Return a value that is equal for examples that come from one, and so are one piece of evidence."""
        return example.identity

    def worst_examples(
        self, trainer: LoadedModel, losses: Sequence[tuple[E, float]], outputs: Sequence[tuple[E, str]], count: int
    ) -> list[WorstExample]:
        """Return the validation examples that the model does worst on, worst first.

        `losses` has every example with its loss, and `outputs` those that the model has answered.
        """
        return []
