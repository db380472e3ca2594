"""A run's backup in a private repository on the Hugging Face Hub.

A commit arrives complete or not at all, so one checkpoint there is enough: each commit adds the new one and removes the
old. This module chooses the files for each commit. `hub_commits.py` makes the commit, and frees the old files' room.

The account's quota cannot be queried, so only a refused commit shows that it is full. Then the best checkpoint and an
outdated export are deleted, and the commit is tried once more. The checkpoint to resume from is never deleted for room.
"""

import math
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from nbmem import places
from nbmem.cache_ledger import files_under
from nbmem.errors import InputError
from nbmem.files import NoRoom, link_or_copy, remove, remove_files
from nbmem.hub import REPOSITORY, call_in_subprocess
from nbmem.runs import checkpoints, hub_commits, own_files
from nbmem.runs.folder import RunFolder
from nbmem.runs.own_files import Part
from nbmem.runs.remote import BackupState, Claim, Owner, Remote
from nbmem.seeds import seed_for

DOWNLOAD_PREFIX = "nbmem-"  # With a hash, so that no folder of the user's in the cache has the name.


class HubRemote(Remote):
    """A backup at hf://OWNER/NAME. The run that was started last owns it."""

    def __init__(self, repository: str) -> None:
        self.repository = repository
        self.address = places.HUB_SCHEME + repository
        self.view = RunFolder(places.cache_home() / "hub" / f"{DOWNLOAD_PREFIX}{seed_for(repository):014x}")
        self._best_loss: float | None = None  # Of the best checkpoint there. Infinite for none, and None if unknown.
        self._has_room_for_best = True

    @classmethod
    def at(cls, address: str) -> "HubRemote":
        """Return the backup at an address that the user has typed."""
        repository = _repository_in(address)
        if not REPOSITORY.fullmatch(repository):
            raise InputError(
                f"{address} names no repository. Give hf://OWNER/NAME, such as hf://my-name/whisper-run.",
                setting="backup",
            )
        return cls(repository)

    def is_at(self, address: str) -> bool:
        return places.is_on_hub(address) and _repository_in(address).lower() == self.repository.lower()

    # Before a run starts.

    def fetch_records(self) -> None:
        self.discard_downloads()
        hub_commits.download_records(self.repository, self.view)

    def fetch_checkpoints(self) -> None:
        call_in_subprocess(f"download from {self}", hub_commits.download_checkpoints, self.repository, self.view.path)

    def discard_downloads(self) -> None:
        remove_files(downloaded_files(self.view), within=self.view.path)

    def create(self) -> None:
        hub_commits.create(self.repository)

    def has_result(self) -> bool:
        claim = Claim.read(self.view)
        return bool(claim and claim.model)

    def claim(self, run: RunFolder) -> None:
        hub_commits.claim(self.repository, run)

    # While it trains.

    def state_at_start(self, earlier: BackupState | None, saved_step: int) -> BackupState:
        state = earlier or BackupState(self.address)
        if not state.step:
            self._best_loss = math.inf
        return state

    def send_checkpoint(self, run: RunFolder, checkpoint: Path, state: BackupState) -> bool:
        names = [checkpoints.MANIFEST, *checkpoints.Checkpoint.open(checkpoint).hashes]
        files = {f"saves/{checkpoint.name}/{name}": checkpoint / name for name in names}
        files |= _by_name(run, own_files.records(run) + own_files.views(run))
        # An export there is of the older checkpoint, and goes with it.
        self._commit_making_room(run, files, [Part.CHECKPOINT, Part.RESULT], model={})
        return True

    def send_best(self, run: RunFolder, state: BackupState, is_last: bool) -> None:
        loss = checkpoints.best_loss(run.saves)
        if loss == self._best_loss or not (self._has_room_for_best or is_last):
            return
        best = run.saves / checkpoints.BEST
        files = {}
        if checkpoints.exists(best):
            files = _by_name(run, [best / checkpoints.MANIFEST, best / checkpoints.WEIGHTS])
        try:
            self._commit(run, files, [Part.BEST])
            self._best_loss = loss
        except NoRoom:
            self._delete_for_room(run, [Part.BEST])  # The backup's best checkpoint is out of date.

    def send_records(self, run: RunFolder) -> None:
        self._commit_making_room(run, _by_name(run, own_files.records(run) + own_files.views(run)), [])

    def send_result(self, run: RunFolder, sizes: dict[str, int], state: BackupState) -> None:
        files = _by_name(run, [own_files.result_folder(run) / name for name in sizes])
        try:
            self._commit_making_room(run, files, [Part.RESULT], model=sizes)
        except NoRoom as error:
            advice = f"The checkpoint holds all that was trained, and `nbmem resume {self}` makes the model"
            raise NoRoom(f"{error} {advice}") from None

    def _commit_making_room(
        self, run: RunFolder, files: dict[str, Path], replaces: Collection[Part], model: dict[str, int] | None = None
    ) -> None:
        try:
            self._commit(run, files, replaces, model)
        except NoRoom:
            self._delete_for_room(run, [Part.BEST, Part.RESULT] if Part.RESULT in replaces else [Part.BEST])
            self._commit(run, files, replaces, model)

    def _delete_for_room(self, run: RunFolder, parts: Collection[Part]) -> None:
        """Delete these parts from the backup, and send no further best checkpoint until the run ends."""
        self._commit(run, {}, parts, model={} if Part.RESULT in parts else None)
        self._best_loss = math.inf
        self._has_room_for_best = False

    def _commit(
        self, run: RunFolder, files: dict[str, Path], replaces: Collection[Part], model: dict[str, int] | None = None
    ) -> None:
        """Commit `files`, keyed by their remote names, and remove all other files of the parts in `replaces`."""
        staged = RunFolder(run.upload)
        try:
            _stage(files, staged)
            arguments = [self.repository, str(staged.path), Owner.of(run), list(replaces), model]
            no_room = call_in_subprocess(f"upload to {self}", hub_commits.commit, *arguments)
        finally:
            remove(staged.path)
        if no_room:
            raise NoRoom(no_room)


def downloaded_files(view: RunFolder) -> list[Path]:
    """Return the files that downloads from a backup have left in `view`, with the Hub library's own bookkeeping."""
    files = []
    for file in files_under(view.path):
        name = own_files.name_of(file, view)
        if own_files.part_of(name, ()) or name.startswith(".cache/huggingface/"):
            files.append(file)
    return files


def _repository_in(address: str) -> str:
    return address.strip()[len(places.HUB_SCHEME) :].rstrip("/")


def _by_name(run: RunFolder, files: Iterable[Path]) -> dict[str, Path]:
    return {own_files.name_of(file, run): file for file in files}


def _stage(files: dict[str, Path], staged: RunFolder) -> None:
    """Gather the files of one commit where training cannot change or prune them during the upload."""
    remove(staged.path)
    for name, file in files.items():
        target = staged.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if name in checkpoints.RECORDS:
            shutil.copyfile(file, target)  # The events are still growing, and a link would grow with them.
        else:
            link_or_copy(file, target)
    best = staged.saves / checkpoints.BEST
    if best.exists() and not checkpoints.verified(best):
        raise OSError("The best checkpoint was replaced before it could be sent")
