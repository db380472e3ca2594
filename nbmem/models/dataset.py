"""The examples of a run."""

import hashlib
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tenacity

from nbmem import places
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.split import hold_out
from nbmem.errors import InputError
from nbmem.files import atomic_write
from nbmem.models.reading import read_data
from nbmem.places import cache_folder
from nbmem.recipe import Recipe

if TYPE_CHECKING:
    from nbmem.models.family import Family

FETCH_TRIES = 4


@dataclass(frozen=True)
class Dataset:
    training: list[Example] = field(default_factory=list)
    validation: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, recipe: Recipe) -> "Dataset":
        """Empty if the recipe names no data."""
        listing, held = read_data(recipe)
        if held:
            training, validation = listing.examples, held.examples
        else:
            training, validation = hold_out(listing.examples)
            held = Listing()
        # Repeats come after the split, so that no example is on both sides of it.
        training = [one for one in training for _ in range(one.repeats)] + listing.prior
        skipped, notices = dict.fromkeys(listing.skipped + held.skipped), dict.fromkeys(listing.notices + held.notices)
        return cls(training, validation, list(skipped), list(notices))

    def fingerprint(self) -> str:
        """Equal for the same examples in the same order, wherever their folder is."""
        own = [one for one in self.training if not one.is_prior]
        seen = [(Path(one.file).name, " ".join(one.captions) or one.text, round(one.start_s, 3)) for one in own]
        return hashlib.sha256(repr(seen).encode()).hexdigest()

    def on_local_disk(self, notify: Callable[[str], None]) -> "Dataset":
        """With copies of whatever is on Google Drive, which is slow, and fails now and then."""
        if not (far := self.files_on_drive()):
            return self
        home, drives = cache_folder("drive"), _drive_prefixes()
        notify(f"Copying {len(far):,} files from Google Drive to the local disk.")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: _fetch(file, Path(f"{home}{file}")), far))

        def moved(examples: list[Example]) -> list[Example]:
            return [replace(one, file=f"{home}{one.file}") if one.file.startswith(drives) else one for one in examples]

        return replace(self, training=moved(self.training), validation=moved(self.validation))

    def files(self) -> set[Path]:
        return set(map(Path, {one.file for one in self.training + self.validation}))

    def files_on_drive(self) -> list[Path]:
        """An example may be a folder of frames."""
        drives = _drive_prefixes()
        far = {Path(one.file) for one in self.training + self.validation if one.file.startswith(drives)}
        return [file for path in far for file in (path.iterdir() if path.is_dir() else [path]) if file.is_file()]

    def preprocessed(self, family: "Family") -> "Dataset":
        """Without what the model cannot take. It may download the model's small files, such as a tokenizer."""
        family.task.setup(self.training)
        training, validation = (
            family.task.preprocess(Listing(list(side))) for side in (self.training, self.validation)
        )
        for side, listing in (("training", training), ("validation", validation)):
            if not listing.examples:
                first = listing.skipped[0]
                raise InputError(f"No {side} example suits the model. For instance, {first.file} {first.reason}.")
        skipped, notices = self.skipped + training.skipped + validation.skipped, self.notices + training.notices
        return Dataset(training.examples, validation.examples, skipped, notices)


def _drive_prefixes() -> tuple[str, ...]:
    return tuple(f"{drive}/" for drive in places.mounted_drives())


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(OSError),
    stop=tenacity.stop_after_attempt(FETCH_TRIES),
    wait=tenacity.wait_exponential(),
    reraise=True,
)
def _fetch(file: Path, copy: Path) -> None:
    facts = [(one.stat().st_size, int(one.stat().st_mtime)) for one in (file, copy) if one.exists()]
    if len(facts) < 2 or facts[0] != facts[1]:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(copy, shared=True) as partial:
            shutil.copy2(file, partial)
