"""Finds the tasks that a language model can be trained on, and chooses the one that suits the data.

Each file `NAME_task.py` in this folder is one task: its `TASK` is a subclass of `LanguageTask`. The first whose `suits`
accepts the training examples is chosen, or else the supervised one. A run stores the name, and keeps that task.
"""

import dataclasses
import importlib
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbmem.models.language
from nbmem import migrations
from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.language.model import CausalModel
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.template import DataTraits
from nbmem.models.model import Tensors
from nbmem.models.task import Task

DEFAULT_TASK = "supervised"


class LanguageTask(Task[Any]):
    """A task on a language model. The model and the processor are set up before the task's own `setup` is called."""

    def __init__(self, model: CausalModel, processor: TextProcessor, options: Mapping[str, Any]) -> None:
        self.model = model
        self.processor = processor

    @classmethod
    def suits(cls, examples: Sequence[Example]) -> bool:
        """Return whether this task is the one for these training examples, as the reader gave them."""
        return False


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
        self._name: str | None = None
        self.from_data: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tasks[self._name or DEFAULT_TASK], name)

    def setup(self, examples: Sequence[Example]) -> None:
        """Set up the model, the processor and the task: as a stored run has recorded, or else as the data needs."""
        if self.from_data is None:
            self.from_data = self._begin(examples)
        else:
            self.from_data = self._restore(examples, self.from_data)
        task = self._tasks[self.from_data["task"]]
        self._name = self.from_data["task"]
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
            self._name = self._suitable_name(examples)
        return self._tasks[self._name or DEFAULT_TASK]

    def _suitable_name(self, examples: Sequence[Example]) -> str:
        return next((name for name, task in self._tasks.items() if examples and task.suits(examples)), DEFAULT_TASK)

    def _begin(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Decide all that follows from the data and from the base's weights, and return it for the run to store."""
        traits = DataTraits.of(examples)
        self._processor.setup(traits)
        self._model.reload("tied")  # Read the config that was just downloaded, to compare the weights with it.
        head_weight = self._model.find_head_weight()
        self._model.reload(head_weight)
        self._model.adapted_rows = self._processor.untrained_control_ids()
        decided = {"task": self._suitable_name(examples), "head": head_weight, "lora_rows": self._model.adapted_rows}
        return dataclasses.asdict(traits) | decided | {"packs": self._model.packs({})}

    def _restore(self, examples: Sequence[Example], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Follow what a run has stored. The base's weights may be gone by now, so they are not looked at."""
        record = migrations.upgrade_language_choices(stored)
        if "date" not in record:  # The run was stored without its data's traits.
            record = dataclasses.asdict(DataTraits.of(examples)) | record
        if record["task"] not in self._tasks:
            raise InputError(f"This run trains the task {record['task']}, which this nbmem lacks. Upgrade nbmem.")
        self._processor.setup(DataTraits(record["chats"], record["thinks"], record["has_system"], record["date"]))
        self._model.reload(record["head"])
        if self._model.pack == "auto":
            self._model.pack = record.get("packs", False)
        self._model.adapted_rows = record["lora_rows"]
        return record
