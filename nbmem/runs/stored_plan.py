"""plan.json: what a run decided when it began, which every later start, sample and export must agree with."""

from dataclasses import dataclass
from typing import Any

from nbmem import migrations, recipe_file
from nbmem.recipe import Recipe, settings_with
from nbmem.run_plan import Plan
from nbmem.runs.base_pin import BasePin
from nbmem.runs.folder import RunFolder
from nbmem.settings import Trait

# The version of the rules for reading and splitting data. A run keeps the version that it began with.
DATA_RULES = 3


@dataclass(frozen=True)
class StoredPlan:
    """The content of a plan.json of any release."""

    values: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredPlan | None":
        """Return the plan of the run in `folder`, or None if it is not planned yet."""
        values = folder.read_plan()
        return cls(values) if values else None

    @property
    def plan(self) -> Plan:
        """What the training loop is handed."""
        return Plan.from_dict(self.values)

    @property
    def recipe(self) -> Recipe:
        """The recipe with every `auto` decided."""
        return Recipe.from_plan(self.values["recipe"])

    @property
    def pin(self) -> BasePin:
        """The base model that the run began from. Where the run recorded none, the pin accepts any."""
        return BasePin.from_dict(self.values.get("base"))

    @property
    def has_pin(self) -> bool:
        """Whether the run recorded its base."""
        return bool(self.values.get("base"))

    @property
    def task_state(self) -> Any:
        """What the task derived from the data at the start, as `Task.from_data`."""
        return migrations.stored_task_state(self.values)

    @property
    def data_rules(self) -> int:
        """The version of `DATA_RULES` that the run began with."""
        return self.values.get("data_rules", 1)

    @property
    def is_legacy(self) -> bool:
        """Whether the run reads and splits its data by version 1 of `DATA_RULES`."""
        return migrations.has_first_data_rules(self.values)

    @property
    def fingerprint(self) -> str:
        """The digest of the training examples."""
        return self.values["examples"]

    @property
    def validation_fingerprint(self) -> str | None:
        """The digest of the validation examples, if the run recorded one."""
        return self.values.get("validation_examples")

    @property
    def on_gpu(self) -> bool:
        """Whether the run was planned for a GPU."""
        return bool(self.values.get("on_gpu"))


def asked_recipe(records: RunFolder, folder: RunFolder) -> Recipe:
    """Return the recipe that the run in `folder` was started with, with its paths as they are now.

    `records` is where its recipe.yaml is: the folder itself or, in a backup, one of its checkpoints.
    """
    recipe = Recipe.load(records.recipe)
    if recipe_file.says_where_it_was_saved(records.recipe):
        return recipe

    def find(name: str, path: str) -> str:
        return path if name == "backup" else migrations.path_after_a_move(path, folder.path)

    return Recipe(**recipe_file.with_paths(recipe.to_dict(), settings_with(Trait.PATH), find))


def with_paths_of(decided: Recipe, asked: Recipe) -> Recipe:
    """Return a decided recipe with the paths of `asked`, which follow the project when it moves."""
    paths = {name: getattr(asked, name) for name in ("model", "data", "validation_data", "replay_data")}
    option_paths = {name: asked.options[name] for name in recipe_file.PATH_OPTIONS if name in asked.options}
    return decided.replace(**paths, options={**decided.options, **option_paths})
