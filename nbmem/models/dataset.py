"""The examples of a run: read from the user's files, split into training and validation, and fitted to the model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem import migrations
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.split import hold_out, without_leaks
from nbmem.errors import InputError
from nbmem.list_digest import digest_of_list
from nbmem.models import drive_copies
from nbmem.models.general_data import read_general
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe
from nbmem.runs.stored_plan import DATA_RULES

if TYPE_CHECKING:
    from nbmem.models.family import Family

NOTHING_TO_VALIDATE_ON = (
    "No example can be held out apart from the rest, so all train and there is no score. Set `validation_data` for one."
)
SAMPLED_FROM = 64  # Without validation examples, default samples come from this many training examples.


def read_sides(recipe: Recipe, is_legacy: bool = False) -> tuple[Listing, Listing | None]:
    """Read `data`, and `validation_data` if there is any. Examples that are in both are left out of `data`."""
    listing, validation = read_data(recipe, is_legacy)
    if validation and not is_legacy:
        listing = without_leaks(listing, validation)
    return listing, validation


def require_mostly_usable(usable_count: int, skipped: Sequence[Skipped], max_skipped: float) -> None:
    """Raise if more than the share `max_skipped` of the examples cannot be used."""
    total = usable_count + len(skipped)
    if len(skipped) <= max_skipped * total:
        return
    raise InputError(
        f"{len(skipped):,} of the {total:,} examples cannot be used. For instance, {skipped[0].file} "
        f"{skipped[0].reason}. `nbmem data` lists them all. Fix them, or set `max_skipped=1` to train on the rest.",
        setting="max_skipped",
        choices={"1": f"Train on the other {usable_count:,}"},
    )


@dataclass(frozen=True)
class Dataset:
    """A run's examples. `training` lists each example once for each of its repeats. `validation` may be empty."""

    training: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    is_held_out: bool = False  # Whether nbmem chose the validation examples, and not the user.
    data_rules: int = DATA_RULES  # The version of the rules that it was read and split by.
    general: list[Example] = field(default_factory=list)  # From `replay_data`, shuffled.

    @classmethod
    def read(cls, recipe: Recipe, is_legacy: bool = False, data_rules: int = DATA_RULES) -> "Dataset":
        """Read and split the recipe's data. The result is empty if it names none.

        A stored run passes the `data_rules` that it began with, and so gets the same examples on each side.
        """
        is_legacy = is_legacy or data_rules == 1
        listing, given = read_sides(recipe, is_legacy)
        skipped = list(listing.skipped)
        notices = list(listing.notices)
        if given:
            training, validation = listing.examples, given.examples
            skipped += given.skipped
            notices += given.notices
        elif is_legacy:
            training, validation = migrations.first_split(listing.examples)
        else:
            training, validation = hold_out(
                listing.examples, migrations.held_out_count(data_rules, len(listing.examples))
            )
        if training and not validation:
            notices.append(NOTHING_TO_VALIDATE_ON)
        # Repeats come after the split, so that no example is on both sides of it.
        training = [example for example in training for _ in range(example.repeats)] + listing.prior
        general = read_general(recipe)
        notices = _distinct(notices + general.notices)
        return cls(training, validation, _distinct(skipped), notices, not given, data_rules, general.examples)

    @property
    def to_sample_from(self) -> list[Example]:
        """The examples that default samples are made from: the validation ones, or else the first training ones."""
        return self.validation or [example for example in self.training[:SAMPLED_FROM] if not example.is_prior]

    def fingerprint(self) -> str:
        """Return a digest that is equal for the same training examples in the same order, wherever their folder is."""
        return self._training_digest

    @functools.cached_property
    def _training_digest(self) -> str:
        return _fingerprint([example for example in self.training if not example.is_prior])

    def validation_fingerprint(self) -> str:
        """Return the same kind of digest of the validation examples."""
        return _fingerprint(self.validation)

    def general_fingerprint(self) -> str:
        """Return the same kind of digest of the examples in `replay_data`."""
        return _fingerprint(self.general)

    def files(self) -> set[Path]:
        """Return the files and folders that the examples are in."""
        examples = self.training + self.validation + self.general
        return {Path(file) for file in {file for example in examples for file in example.files}}

    def files_on_drive(self) -> list[Path]:
        """Return those of the examples' files that are on Google Drive."""
        return drive_copies.files_on_drive(self.training + self.validation)

    def on_local_disk(self, notify: Callable[[str], None]) -> "Dataset":
        """Copy whatever is on Google Drive to this machine, and return the examples with the copies' paths."""
        files = self.files_on_drive()
        if not files:
            return self
        notify(f"Copying {len(files):,} files from Google Drive to the local disk.")
        drive_copies.copy_to_cache(files)
        training = drive_copies.in_cache(self.training)
        return replace(self, training=training, validation=drive_copies.in_cache(self.validation))

    def preprocessed(self, family: "Family") -> "Dataset":
        """Set the task up, and return the examples as the model will see them, without those that it cannot take.

        That may download the model's small files, such as a tokenizer.
        """
        task = family.task
        task.setup(self.training)
        training = task.preprocess(Listing(list(self.training)))
        _require_some("training", training)
        validation = task.preprocess(Listing(list(self.validation))) if self.validation else Listing()
        if self.validation and not self.is_held_out:
            _require_some("validation", validation)

        notices = self.notices + training.notices
        kept, held = training.examples, validation.examples
        if self.validation and not held:  # By chance, only unusable examples were held out.
            kept, held = hold_out(kept, migrations.held_out_count(self.data_rules, len(kept)))
            if not held:
                notices.append(NOTHING_TO_VALIDATE_ON)
        skipped = _distinct(self.skipped + training.skipped + validation.skipped)
        return replace(self, training=kept, validation=held, skipped=skipped, notices=notices)


def _require_some(side: str, listing: Listing) -> None:
    if not listing.examples:
        first = listing.skipped[0]
        raise InputError(f"No {side} example suits the model. For instance, {first.file} {first.reason}.")


def _distinct(values: list) -> list:
    return list(dict.fromkeys(values))


def _fingerprint(examples: Sequence[Example]) -> str:
    return digest_of_list(repr(example.fingerprint_key) for example in examples)
