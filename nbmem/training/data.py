"""The examples of a run."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.split import hold_out
from nbmem.errors import InputError
from nbmem.models.family import Family
from nbmem.recipe import Recipe
from nbmem.runs.checks import read_data


@dataclass(frozen=True)
class Data:
    training: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @classmethod
    def read(cls, recipe: Recipe) -> "Data":
        """Empty if the recipe names no data."""
        listing, held = read_data(recipe)
        if held:
            return cls(listing.examples, held.examples, listing.skipped + held.skipped)
        return cls(*hold_out(listing.examples), listing.skipped) if listing.examples else cls()

    def fingerprint(self) -> str:
        """Equal for the same examples in the same order, wherever their folder is."""
        seen = [(Path(one.file).name, one.text, round(one.start_s, 3)) for one in self.training]
        return hashlib.sha256(repr(seen).encode()).hexdigest()

    def screened(self, family: Family) -> "Data":
        """Without what the model cannot take. It may download the model's small files, such as a tokenizer."""
        family.fetch(self.training)
        training, validation = (family.screen(Listing(list(side))) for side in (self.training, self.validation))
        for side, listing in (("training", training), ("validation", validation)):
            if not listing.examples:
                first = listing.skipped[0]
                raise InputError(f"No {side} example suits the model. For instance {first.file}: {first.reason}")
        return Data(training.examples, validation.examples, self.skipped + training.skipped + validation.skipped)
