"""A place that keeps a run's backup. `folder_backup.py` and `hub_backup.py` implement it.

A backup is laid out like the run's own folder, so the code that reads a run reads a backup too. It has one more file,
the claim, which says which run the backup belongs to.
"""

import json
import socket
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbmem import migrations
from nbmem.runs import own_files
from nbmem.runs.folder import RunFolder, write_record

CLAIM_LASTS_S = 180


class Owner(NamedTuple):
    """One run, in one folder on one machine."""

    began_at: float  # The time of its first event, which tells it from other runs.
    folder: str
    machine: str

    @classmethod
    def of(cls, run: RunFolder) -> "Owner":
        return cls(run.first_event()["time"], str(run.path), socket.gethostname())


@dataclass(frozen=True)
class Claim:
    """A backup's backup.json. It does the job of a file lock, which would not reach across machines."""

    began_at: float
    folder: str
    machine: str
    # Until this Unix time, other machines assume that the owner is still training.
    claimed_until: float
    # The size of each file of the export. It is empty unless the export is that of the newest checkpoint.
    model: dict[str, int]
    # Every exported file that nbmem has written to this backup, and so may replace or delete.
    results: list[str]

    @classmethod
    def read(cls, backup: RunFolder) -> "Claim | None":
        """Return the folder's claim, or None if it is missing, damaged or another program's."""
        try:
            stored = json.loads(backup.backup_note.read_bytes())
            results = [name for name in migrations.result_names_in_claim(stored) if own_files.stays_inside(name)]
            owner = Owner(stored["began_at"], stored["folder"], stored["machine"])
            return cls(*owner, stored["claimed_until"], stored["model"], results)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @classmethod
    def for_start(cls, run: RunFolder, backup: RunFolder, lasts_s: float) -> "Claim":
        """Return a claim for `run`, which keeps what is known about the files that are in the backup already."""
        earlier = cls.read(backup)
        results = own_files.result_names(backup)
        if earlier:
            results.update(earlier.results)
        return cls(*Owner.of(run), time.time() + lasts_s, earlier.model if earlier else {}, sorted(results))

    def write(self, backup: RunFolder) -> None:
        write_record(self, backup.backup_note)

    @property
    def owner(self) -> Owner:
        return Owner(self.began_at, self.folder, self.machine)

    @property
    def is_held_elsewhere(self) -> bool:
        """Whether another machine is training the run at this moment."""
        return self.machine != socket.gethostname() and time.time() < self.claimed_until


def is_backup(folder: RunFolder) -> bool:
    """Return whether this folder is a run's backup, rather than a run."""
    return Claim.read(folder) is not None


@dataclass(frozen=True)
class BackupState:
    """A backup's progress. These are the fields of a `backup` event, and of `run.backup`."""

    folder: str  # The backup's address.
    step: int = 0  # Of its newest complete checkpoint.
    confirmed_step: int = 0  # Of the newest that is known to have arrived. Only on Drive can it lag behind `step`.
    model: bool = False  # Whether the export is there too.
    problem: str = ""  # Why the last try failed, if it did.


class Remote(ABC):
    """Stores one run's files somewhere else. It decides how they are stored, and `backup.Copier` decides when.

    Every method that sends files first checks that the claim is still the run's own. It raises `NoRoom` where the place
    is full, and any other error where another try may succeed.
    """

    # The value of the `backup` setting: a folder, or hf://OWNER/NAME.
    address: str
    # The local folder from which the backup is read: the backup itself, or the files downloaded from the Hub.
    view: RunFolder

    def __str__(self) -> str:
        return self.address

    @abstractmethod
    def is_at(self, address: str) -> bool:
        """Return whether `address` names this same place, however it is spelled."""

    # Before a run starts. A folder is read where it is, and is made by `claim`, so the first four do nothing for it.

    def fetch_records(self) -> None:  # noqa: B027
        """Bring enough into `view` to tell which run the backup holds, and its latest step."""

    def fetch_checkpoints(self) -> None:  # noqa: B027
        """Bring the checkpoints and the samples into `view`."""

    def discard_downloads(self) -> None:  # noqa: B027
        """Delete what the two methods above have downloaded."""

    def create(self) -> None:  # noqa: B027
        """Make the place if it is new, and raise if it cannot be written to."""

    @abstractmethod
    def has_result(self) -> bool:
        """Return whether the export of the newest checkpoint is complete there, going by `view`."""

    @abstractmethod
    def claim(self, run: RunFolder) -> None:
        """Make the backup this run's own."""

    # While it trains.

    @abstractmethod
    def state_at_start(self, earlier: BackupState | None, saved_step: int) -> BackupState:
        """Return the backup's progress. `earlier` is what the run last recorded about this place."""

    def extend_claim(self, run: RunFolder, seconds: float) -> None:  # noqa: B027
        """Make the claim expire `seconds` from now. Claims on the Hub do not expire, so there this does nothing."""

    def needs_checkpoint(self, step: int, state: BackupState, is_last: bool) -> bool:
        """Return whether the checkpoint of `step` should be sent at this moment."""
        return step != state.step

    @abstractmethod
    def send_checkpoint(self, run: RunFolder, checkpoint: Path, state: BackupState) -> bool:
        """Send a checkpoint with the records that a resume needs. Return whether it is known to have arrived."""

    def after_checkpoint(self, run: RunFolder, state: BackupState) -> None:  # noqa: B027
        """Do what may wait until the run has recorded the new checkpoint, such as pruning older ones."""

    @abstractmethod
    def send_best(self, run: RunFolder, state: BackupState, is_last: bool) -> None:
        """Update the backup's best checkpoint to match the run's, unless the room is needed for something else."""

    @abstractmethod
    def send_records(self, run: RunFolder) -> None:
        """Send the records, the samples and the plots."""

    @abstractmethod
    def send_result(self, run: RunFolder, sizes: dict[str, int], state: BackupState) -> None:
        """Send the export. `sizes` is from `own_files.result_sizes`."""
