"""The recipe of a run: the values of the settings that recipe_fields.py declares.

A `Recipe` is what the user asked for, and may say `auto`. The planner turns it into a `Decided`, in which every value
is concrete.
"""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbmem import migrations, recipe_file, recipe_rules
from nbmem.errors import InputError, suggest
from nbmem.hardware import Hardware
from nbmem.recipe_fields import RecipeFields, WithoutAuto
from nbmem.settings import Setting, Trait


@dataclass(frozen=True, init=False, repr=False)
class Recipe(RecipeFields):
    """What to train, on what, and how. `auto` is nbmem's to decide; any other value is never changed."""

    def __init__(self, /, model: str | os.PathLike | None = None, **values: Any) -> None:
        options = values.pop("options", None) or {}
        if not isinstance(options, Mapping):
            raise InputError(f"`options` cannot be {options!r}. Use a mapping, such as {{'language': 'sw'}}.")
        unknown = [name for name in values if name not in SETTINGS]
        if unknown:
            raise InputError(
                f"There is no setting called {unknown[0]}. {suggest(unknown[0], SETTINGS, _OTHER_TOOLS_NAMES)} "
                f"If it is an option of the model, write options={{{unknown[0]!r}: ...}}."
            )
        values["model"] = model
        # The class is frozen, so even its own constructor cannot assign to its fields in the plain way.
        for name, setting in SETTINGS.items():
            object.__setattr__(self, name, setting.read(name, values.get(name)))
        options = {name: os.fspath(one) if isinstance(one, os.PathLike) else one for name, one in options.items()}
        object.__setattr__(self, "options", options)
        recipe_rules.check_combinations(vars(self))

    def __eq__(self, other: object) -> bool:
        """Compare options as they are written. Only their family can parse them, and a file gives 256 as "256"."""
        if not isinstance(other, Recipe) or type(other) is not type(self):
            return NotImplemented
        mine, theirs = (vars(one) | {"options": recipe_file.as_written(one.options)} for one in (self, other))
        return mine == theirs

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in self._stated().items())})"

    @property
    def compute_precision(self) -> str:
        """The precision that the model computes in. It differs from `precision` where weights are stored in 12 bits."""
        return "fp16-true" if self.precision == "int12" else self.precision

    @property
    def quantizes(self) -> bool:
        """Whether frozen layers are held in 4 or 8 bits."""
        return self.frozen_precision in ("nf4", "int8")

    @property
    def backup_place(self) -> str | None:
        """Where the backup goes. None if there is none, whether `backup` is unset or `off`."""
        return None if self.backup == "off" else self.backup

    def replace(self, **changes: Any) -> "Recipe":
        """Return a copy with some settings changed."""
        return Recipe(**self.to_dict() | changes)

    def decided(self) -> "Decided":
        """Return a copy in which whatever is still `auto` has the value of a plain PyTorch loop."""
        plain = {name: setting.plain for name, setting in SETTINGS.items()}
        if self.step_in_backward is True:
            plain["clipping"] = "previous"
        if self.clipping == "off":
            plain["max_grad_norm"] = "auto"
        values = {name: plain[name] if value == "auto" else value for name, value in vars(self).items()}
        if values["micro_batch_size"] == "auto":
            values["micro_batch_size"] = math.ceil(values["batch_size"] / self.gpus)
        values["epochs"] = None  # A decided recipe counts its length in steps.
        return Decided(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return every setting by its name."""
        return dataclasses.asdict(self)

    def to_yaml(self, folder: Path | None = None) -> str:
        """Return the settings that differ from their defaults as YAML, for a file in `folder` if that is given."""
        return recipe_file.to_yaml(self._stated(), folder, settings_with(Trait.PATH))

    def save(self, path: str | os.PathLike) -> None:
        """Write the recipe as a YAML file, which `load` reads."""
        file = Path(path).expanduser()
        file.write_text(self.to_yaml(file.parent), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Recipe":
        """Read a YAML file. Its paths are looked for beside it, so that a project works wherever it is put."""
        return cls.from_stored(recipe_file.read(Path(path).expanduser(), settings_with(Trait.PATH)))

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> "Recipe":
        """Build a recipe from the values in a file, which any release of nbmem may have written."""
        return cls(**migrations.upgrade_recipe(values))

    @classmethod
    def from_plan(cls, values: Mapping[str, Any]) -> "Recipe":
        """Build the recipe that a run's plan holds. A setting that is newer than the run stays out of its training."""
        return cls.from_stored(migrations.upgrade_planned_recipe(values))

    def _stated(self) -> dict[str, Any]:
        """Return the model, and whatever differs from the defaults."""
        defaults = Recipe().to_dict()
        return {name: value for name, value in self.to_dict().items() if name == "model" or value != defaults[name]}


class Decided(Recipe, WithoutAuto):
    """The recipe that a run is handed.

    `auto` is left only where it means no clipping, and for `objective`, which the task settles.
    """


SETTINGS: dict[str, Setting] = {f.name: f.metadata["setting"] for f in dataclasses.fields(Recipe) if f.metadata}

# What transformers, TRL and kohya's scripts call the same settings, to tell their users ours.
_OTHER_TOOLS_NAMES = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "max_train_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_checkpointing": "checkpointing",
    "lr_scheduler_type": "schedule",
    "model_name_or_path": "model",
}


def settings_with(trait: Trait, declared: Mapping[str, Setting] = SETTINGS) -> tuple[str, ...]:
    """Return the names of the settings, or of a family's options, that have this trait."""
    return tuple(name for name, setting in declared.items() if trait in setting.traits)


MEMORY_SETTINGS = settings_with(Trait.PLANNED)
FROZEN_SETTINGS = settings_with(Trait.FROZEN)


def allows(recipe: Recipe, **changes: Any) -> bool:
    """Return whether these changes go together with the recipe's other settings."""
    try:
        recipe.replace(**changes)
    except InputError:
        return False
    return True


def examples_per_rank(recipe: Recipe) -> int:
    """Return the most examples of a batch that fall to one rank."""
    return math.ceil(int(recipe.batch_size) / recipe.gpus)


def uses_deepspeed(recipe: Recipe) -> bool:
    """Return whether the engine is one of DeepSpeed's ZeRO stages."""
    return recipe.engine.startswith("zero")


def needs_process_group(recipe: Recipe) -> bool:
    """Return whether the run needs torch.distributed. FSDP and DeepSpeed do, even on one GPU."""
    return recipe.gpus > 1 or recipe.engine not in ("auto", "ddp") or bool(recipe.deepspeed_config)


def with_frozen_settings(asked: Recipe, decided: Recipe) -> Recipe:
    """Return `asked`, in which each `auto` that cannot change in mid-run has the value that was decided before."""
    names = list(FROZEN_SETTINGS)
    if asked.epochs is None:
        names.append("steps")
    return asked.replace(**{name: getattr(decided, name) for name in names if getattr(asked, name) == "auto"})


def asks_same_length(asked: Recipe, before: Recipe, decided: Recipe) -> bool:
    """Return whether `asked` leaves a run's length unchanged. It was started with `before`, and runs by `decided`."""
    same_steps = ["auto", decided.steps]
    if before.max_hours:  # The time limit may have left fewer steps than were asked for.
        same_steps.append(before.steps)
    return (
        asked.steps in same_steps
        and asked.epochs in (None, before.epochs)
        and asked.max_hours in (None, before.max_hours)
    )


def check_precision(recipe: Recipe, hardware: Hardware) -> None:
    """Raise if the recipe asks for bf16 on a GPU that has none, such as a T4."""
    if recipe.precision.startswith("bf16") and not hardware.has_bf16:
        raise InputError(
            f"There is no bf16 on {hardware.title}: it would be emulated, slowly, and attention would fall to a "
            f"kernel that needs far more memory. Use `precision={recipe.precision.replace('bf16', 'fp16')}`.",
            setting="precision",
        )
