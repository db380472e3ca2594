"""The examples of a run: read from the user's files, split into training and validation, and fitted to the model."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem import migrations
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.mixture import Mixture, WeightedSet
from nbmem.data.split import hold_out, leaked, without_leaks
from nbmem.data_sets import DataSets, short_names
from nbmem.errors import InputError
from nbmem.list_digest import digest_of_list
from nbmem.models import drive_copies
from nbmem.models.general_data import read_general
from nbmem.models.reading import joined, read_data, read_sets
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
    mixture: Mixture | None = None  # Only if the sets in `data` have weights.

    @classmethod
    def read(cls, recipe: Recipe, data_rules: int = DATA_RULES) -> "Dataset":
        """Read and split the recipe's data. The result is empty if it names none.

        A stored run passes the `data_rules` that it began with, and so gets the same examples on each side.
        """
        is_legacy = data_rules == 1
        sets, given = read_sets(recipe, is_legacy)
        listing = joined(sets)
        if given and not is_legacy:
            listing = without_leaks(listing, given)
        for side in filter(None, (listing, given)):
            side.examples = migrations.as_read_then(side.examples, data_rules)
        skipped = list(listing.skipped)
        notices = list(listing.notices)
        if given:
            training, validation = listing.examples, given.examples
            skipped += given.skipped
            notices += given.notices
        elif is_legacy:
            training, validation = migrations.first_split(listing.examples)
        elif len(sets) > 1:
            training, validation = _hold_out_of_each(sets, recipe.data)
        else:
            training, validation = hold_out(
                listing.examples, migrations.held_out_count(data_rules, len(listing.examples))
            )
        if training and not validation:
            notices.append(NOTHING_TO_VALIDATE_ON)
        # Repeats come after the split, so that no example is on both sides of it.
        training = [example for example in training for _ in range(example.repeats)] + listing.prior
        general = read_general(recipe)
        return cls(
            training,
            validation,
            _distinct(skipped),
            _distinct(notices + general.notices),
            is_held_out=not given,
            data_rules=data_rules,
            general=general.examples,
            mixture=_mixture_of(recipe.data, sets, training),
        )

    @functools.cached_property
    def first_epoch(self) -> list[Example]:
        """The examples of one epoch: all the training ones, unless the sets have weights."""
        return self.mixture.epoch(self.training, 0) if self.mixture else self.training

    @property
    def to_sample_from(self) -> list[Example]:
        """The examples that default samples are made from: the validation ones, or else the first training ones."""
        return self.validation or [example for example in self.training[:SAMPLED_FROM] if not example.is_prior]

    def fingerprint(self) -> str:
        """Return a digest that is equal for the same training examples in the same order, wherever their folder is."""
        return self._training_digest

    @functools.cached_property
    def _training_digest(self) -> str:
        digest = _fingerprint([example for example in self.training if not example.is_prior])
        return digest_of_list([digest, repr(self.mixture.quotas)]) if self.mixture else digest

    def validation_fingerprint(self) -> str:
        """Return the same kind of digest of the validation examples."""
        return _fingerprint(self.validation)

    def validation_source_fingerprint(self) -> str:
        """Return a digest of the validation examples as they were read, which is the same for every tokenizer."""
        return _fingerprint([getattr(example, "source", example) for example in self.validation])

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
        mixture = Mixture.of(self.mixture.sets, kept) if self.mixture else None
        if mixture:
            notices.append(mixture.describe())
        return replace(self, training=kept, validation=held, skipped=skipped, notices=notices, mixture=mixture)


def _hold_out_of_each(sets: Sequence[Listing], data: DataSets | None) -> tuple[list[Example], list[Example]]:
    """Split each set on its own, so that none is held out whole, and validation has about the shares of training."""
    weights = list(data.values()) if isinstance(data, dict) else [len(one.examples) for one in sets]
    splits = [hold_out(one.examples) for one in sets]
    _, most_held = max(zip(weights, (len(held) for _, held in splits), strict=True))
    training: list[Example] = []
    validation: list[Example] = []
    for one, weight, (kept, held) in zip(sets, weights, splits, strict=True):
        wanted = math.ceil(most_held * weight / max(weights))
        if 0 < wanted < len(held):
            kept, held = hold_out(one.examples, wanted)
        training += kept
        validation += held
    in_another_set = leaked(training, validation)
    if len(in_another_set) == len(training):
        return training + validation, []
    return [example for at, example in enumerate(training) if at not in in_another_set], validation


def _mixture_of(data: DataSets | None, sets: Sequence[Listing], training: Sequence[Example]) -> Mixture | None:
    if not isinstance(data, dict):
        return None
    files = [frozenset(example.file for example in one.examples) for one in sets]
    return Mixture.of(list(map(WeightedSet, short_names(list(data)), data.values(), files)), training)


def _require_some(side: str, listing: Listing) -> None:
    if not listing.examples:
        first = listing.skipped[0]
        raise InputError(f"No {side} example suits the model. For instance, {first.file} {first.reason}.")


def _distinct(values: list) -> list:
    return list(dict.fromkeys(values))


def _fingerprint(examples: Sequence[Example]) -> str:
    return digest_of_list(repr(example.fingerprint_key) for example in examples)
