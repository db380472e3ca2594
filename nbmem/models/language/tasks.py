"""Finds the tasks that a language model can be trained on, and chooses the one that suits the data.

Each file `NAME_task.py` in this folder is one task: its `TASK` is a subclass of `LanguageTask`. The first whose `suits`
accepts the training examples is chosen, or else the supervised one. `objective` narrows the choice. A run stores the
name, and keeps that task.
"""

import dataclasses
import importlib
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import nbmem.models.language
from nbmem import migrations
from nbmem.data.conversations import Preference
from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.language.model import CausalModel, HeadWeight
from nbmem.models.language.pairs import is_pair
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import Sized
from nbmem.models.language.spec import DEFAULT_BETA, SPEC
from nbmem.models.language.template import DataTraits
from nbmem.models.model import Tensors
from nbmem.models.task import Task
from nbmem.recipe import Recipe
from nbmem.settings import matches, split_patterns

DEFAULT_TASK = "supervised"


class LanguageTask(Task[Any]):
    """A task on a language model. The model and the processor are set up before the task's own `setup` is called."""

    objective: ClassVar[str] = "sft"  # What the setting of that name calls it.

    def __init__(self, model: CausalModel, processor: TextProcessor, options: Mapping[str, Any]) -> None:
        self.model = model
        self.processor = processor

    @classmethod
    def suits(cls, examples: Sequence[Example]) -> bool:
        """Return whether this task is the one for these training examples, as the reader gave them."""
        return False

    def on_chosen(self) -> None:
        """Prepare the model for this task, before a forecast or a run first asks for its network."""


def find_tasks() -> dict[str, type[LanguageTask]]:
    """Return every task in the family's folder, by its name."""
    files = sorted(file for folder in nbmem.models.language.__path__ for file in Path(folder).glob("*_task.py"))
    modules = {file.stem: importlib.import_module(f"nbmem.models.language.{file.stem}") for file in files}
    return {stem.removesuffix("_task"): module.TASK for stem, module in modules.items()}


class TaskForData:
    """A proxy for the task that suits the data, which is not known yet when a family is built.

    The methods here are those through which a run or a forecast first shows its examples. They choose the task. Every
    other attribute is forwarded to the chosen task or, until there is one, to the supervised task.
    """

    def __init__(self, model: CausalModel, processor: TextProcessor, options: Mapping[str, Any]) -> None:
        self._model = model
        self._processor = processor
        self._tasks = {name: task_class(model, processor, options) for name, task_class in find_tasks().items()}
        self._options = options
        self._objective = "auto"
        self._train = "all"  # The setting `train`, as far as it decides whether the embedding trains.
        self._name: str | None = None
        self.from_data: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tasks[self._name or DEFAULT_TASK], name)

    def configure(self, recipe: Recipe) -> None:
        self._objective = recipe.objective
        self._train = "all" if recipe.lora else recipe.train  # A LoRA run trains single rows beside its adapters.
        if recipe.objective == "dpo":
            self._choose("dpo")  # A forecast may have no data to tell by.

    def expect(self, examples: Sequence[Example]) -> None:
        if examples and self.from_data is None and not isinstance(examples[0], Sized):
            self._choose(self._suitable_name(examples))
            # New tokens have no rows yet, and would only make the forecast's sequences a little shorter.
            self._processor.expect(dataclasses.replace(self._traits_of(examples), new_tokens=()))
        elif self.from_data and self.from_data.get("task") in self._tasks:
            self._choose(self.from_data["task"])

    def setup(self, examples: Sequence[Example]) -> None:
        """Set up the model, the processor and the task: as a stored run has recorded, or else as the data needs."""
        if self.from_data is None:
            self.from_data = self._begin(examples)
        else:
            self.from_data = self._restore(examples, self.from_data)
        task = self._tasks[self.from_data["task"]]
        task.from_data = self.from_data  # The task may add keys of its own, which the run then stores too.
        task.setup(examples)

    def default_batch_size(self, examples: Sequence[Example], family_default: int) -> int:
        return self._task_for(examples).default_batch_size(examples, family_default)

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Any]]:
        return self._task_for(examples).batches(examples, batch_size, rng)

    def worst_batches(self, examples: Sequence[Example], batch_size: int) -> list[tuple[int, Tensors]]:
        return self._task_for(examples).worst_batches(examples, batch_size)

    def _task_for(self, examples: Sequence[Example]) -> LanguageTask:
        if self._name is None and examples:
            self._choose(self._suitable_name(examples))
        return self._tasks[self._name or DEFAULT_TASK]

    def _choose(self, name: str) -> None:
        self._name = name
        self._tasks[name].on_chosen()

    def _suitable_name(self, examples: Sequence[Example]) -> str:
        objective = _objective_for(examples, self._objective)
        if objective == "dpo":
            return "dpo"
        if self._options["beta"] != DEFAULT_BETA:
            raise InputError(
                "`beta` is for DPO, and has no effect on this run, which is supervised. Remove it.", setting="beta"
            )
        candidates = [name for name, task in self._tasks.items() if task.objective == objective]
        return next((name for name in candidates if examples and self._tasks[name].suits(examples)), DEFAULT_TASK)

    def _traits_of(self, examples: Sequence[Example]) -> DataTraits:
        options = self._options
        rejected = [one.rejected for one in examples if isinstance(one, Preference) and self._name == "dpo"]
        traits = DataTraits.of([*examples, *rejected])
        if options["tool_format"] != "own" and examples and not traits.has_tools:
            raise InputError("`tool_format` has no effect, as the data has no tools. Remove it.", setting="tool_format")
        return dataclasses.replace(traits, tool_format=options["tool_format"], new_tokens=options["new_tokens"])

    def _begin(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Decide all that follows from the data and from the base's weights, and return it for the run to store."""
        self._choose(self._suitable_name(examples))
        traits = self._traits_of(examples)
        self._processor.setup(traits)
        self._model.new_rows = {}
        self._model.reload("tied")  # Read the config that was just downloaded, to compare the weights with it.
        head_weight = self._model.find_head_weight()
        self._model.reload(head_weight)
        self._model.adapted_rows = self._processor.untrained_control_ids()
        if traits.new_tokens:
            self._add_new_rows(head_weight)
            self._require_trained_rows()
            new_ids = self._processor.tokenizer.convert_tokens_to_ids(list(traits.new_tokens))
            self._model.adapted_rows = sorted({*self._model.adapted_rows, *new_ids})
        decided = {"task": self._name, "head": head_weight, "lora_rows": self._model.adapted_rows}
        return dataclasses.asdict(traits) | decided | {"packs": self._model.packs({})}

    def _restore(self, examples: Sequence[Example], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Follow what a run has stored. The base's weights may be gone by now, so they are not looked at."""
        record = migrations.upgrade_language_choices(stored)
        if "date" not in record:  # The run was stored without its data's traits.
            record = dataclasses.asdict(DataTraits.of(examples)) | record
        if record["task"] not in self._tasks:
            raise InputError(f"This run trains the task {record['task']}, which this nbmem lacks. Upgrade nbmem.")
        self._choose(record["task"])
        stored_traits = [one.name for one in dataclasses.fields(DataTraits) if one.name in record]
        self._processor.setup(DataTraits(**{name: record[name] for name in stored_traits}))
        self._model.reload(record["head"])
        if record.get("new_tokens"):
            self._add_new_rows(record["head"])
        if self._model.pack == "auto":
            self._model.pack = record.get("packs", False)
        self._model.adapted_rows = record["lora_rows"]
        return record

    def _add_new_rows(self, head_weight: HeadWeight) -> None:
        self._model.new_rows = self._processor.new_rows
        self._model.reload(head_weight)
        self._processor.expect(self._processor.traits)  # Its parts knew the number of rows before.

    def _require_trained_rows(self) -> None:
        """Raise if `train` leaves the embedding or the head frozen, where the new tokens' rows are."""
        if self._train == "all":
            return
        names = self._model.vocabulary_weight_names()
        trained = split_patterns(self._train, (SPEC.variant or SPEC).splits)
        frozen = [name for name in names if not matches(name, trained)]
        if frozen:
            wider = ",".join([self._train, *frozen])
            raise InputError(
                f"`new_tokens` need their rows of {' and '.join(frozen)} trained, which `train={self._train}` freezes. "
                f"Set `train={wider}`, or set `lora`, which trains those rows alone.",
                setting="train",
                choices={wider: "also train the embedding and the head"},
            )


def _objective_for(examples: Sequence[Example], asked: str) -> str:
    """Return `sft` or `dpo`. Raise if the data does not suit the one that is asked for, or does not tell."""
    pair_count = sum(map(is_pair, examples))
    if asked == "dpo" and examples and not pair_count:
        raise InputError(
            "`objective=dpo` needs rows with a chosen and a rejected answer, and the data has none. Name them in "
            "`columns`, as in `columns=NAME=chosen,NAME=rejected`, or remove `objective`.",
            setting="objective",
            choices={"sft": "learn to give the answers"},
        )
    if asked != "auto":
        return asked
    if 0 < pair_count < len(examples):
        raise InputError(
            f"{pair_count:,} of the {len(examples):,} examples are preference pairs, and one run has one objective. "
            "Set `objective=sft` to learn the answers and the chosen ones, or `objective=dpo` for the pairs alone.",
            setting="objective",
            choices={"sft": "learn the answers, and the chosen ones of the pairs", "dpo": "train on the pairs alone"},
        )
    return "dpo" if pair_count else "sft"
