"""Choosing the folder in which a run works, and bringing its newest checkpoint there.

A run always trains in a writable folder on the local disk. The user may name it by another place:

- A backup, or any folder on Drive. That becomes the backup. The run works in its original folder if that is still on
  this machine, and otherwise in nbmem's cache.
- A backup on the Hub. The same, but a new working folder goes under `runs/`.
- A read-only folder, such as an input on Kaggle. The run is copied to `runs/`.
"""

import dataclasses
import os
import shutil
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.errors import InputError
from nbmem.files import atomic_write, writing_to
from nbmem.recipe import Recipe
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints, own_files
from nbmem.runs.backup import remote_at
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.folder import RunFolder
from nbmem.runs.folder_backup import FolderRemote
from nbmem.runs.hub_backup import HubRemote
from nbmem.runs.ownership import (
    backup_after_move,
    began_at,
    check_may_use,
    has_progress,
    original_of,
    recorded_backup,
)
from nbmem.runs.record import has_whole_model
from nbmem.runs.remote import BackupState, Claim, Remote, is_backup
from nbmem.seeds import seed_for
from nbmem.units import format_bytes


@dataclass(frozen=True)
class RunFolders:
    """All the places that hold one run. A start calls `fetch_records`, `check`, `restore` and `claim_backup`."""

    work: RunFolder
    remote: Remote | None = None
    read_only: RunFolder | None = None  # The folder that the user named, if it is read-only.
    is_backup_off: bool = False  # Whether the user asked for no backup, rather than leaving it unset.

    @classmethod
    def of(cls, recipe: Recipe, out: RunFolder) -> "RunFolders":
        """Decide where the run that the user calls `out` works, and where its backup is."""
        remote = remote_at(recipe.backup_place) if recipe.backup_place else None
        is_off = recipe.backup == "off"

        if places.is_read_only(out.path) and out.events.exists():
            work = RunFolder(default_place() / out.path.name)
            if remote and remote.is_at(str(work.path)):  # On Kaggle, the old backup's path may be the new `work`.
                remote = None
            return cls(work, remote, out, is_off)

        if places.is_on_drive(out.path) or is_backup(out):
            if remote and not remote.is_at(str(out.path)):
                raise InputError(
                    f"{out.path} is a copy or on Drive, so it is the backup. Leave `backup` unset.", setting="backup"
                )
            remote = FolderRemote(out)
            return cls(original_of(remote) or RunFolder(places.cache_folder("runs") / name_in_cache(out)), remote)

        if isinstance(remote, FolderRemote):
            remote = FolderRemote(backup_after_move(out, remote.view))
        if not recipe.backup and places.on_kaggle() and not out.path.is_relative_to(places.KAGGLE_WORKING):
            remote = FolderRemote(RunFolder(default_place() / out.path.name))  # Kaggle keeps only its working folder.
        return cls(out, remote, None, is_off)

    @property
    def backup_setting(self) -> str | None:
        """The value of `backup` for the run's recipe."""
        if self.remote:
            return self.remote.address
        return "off" if self.is_backup_off else None

    @property
    def sources(self) -> list[RunFolder]:
        """The folders other than `work` that hold checkpoints of the run."""
        folders = [self.read_only, self.remote.view if self.remote else None]
        return [folder for folder in folders if folder and checkpoints.kept(folder.saves)]

    @property
    def latest(self) -> RunFolder:
        """The folder with the newest checkpoint. In a tie, `work` wins."""
        return max([self.work, *self.sources], key=lambda folder: checkpoints.last_step(folder.saves))

    @property
    def has_whole_export(self) -> bool:
        """Whether the result is complete in the latest folder, and has arrived in the backup."""
        latest = self.latest
        if StoragePlan.from_stored_plan(latest.read_plan() or {}).exports_model:
            is_complete = has_whole_model(latest)
        else:
            is_complete = latest.export_path("lora").exists() or latest.export_path("delta").exists()

        remote = self.remote
        if is_backup(latest) and not isinstance(remote, HubRemote):
            remote = FolderRemote(latest)  # It may be a read-only backup, and only its claim tells if it is complete.
        if not is_complete or not remote:
            return is_complete
        if checkpoints.last_step(remote.view.saves) != checkpoints.last_step(latest.saves):
            return False
        # Where the result is a delta, there is no export to send: the checkpoint is all that the backup gets.
        return not own_files.result_folder(latest).exists() or remote.has_result()

    def fetch_records(self) -> None:
        """Find out which run the backup holds, and its latest step. For the Hub, that is a small download."""
        if self.remote:
            self.remote.fetch_records()

    def check(self, force: bool) -> None:
        """Raise if training here would overwrite anything of the user's, or of another run."""
        work = self.work
        if not began_at(work):
            work.require_free(work.skipped, work.output)
        if self.remote:
            check_may_use(work, self.remote, force)
        for source in self.sources:
            if has_progress(work) and began_at(source) not in (None, began_at(work)):
                raise InputError(
                    f"{work.path} and {self._name(source)} hold different runs. Move one, or name a new folder."
                )

    def claim_backup(self) -> None:
        """Make the backup this run's own. The run's first event must have been written."""
        if self.remote:
            self.remote.claim(self.work)

    def restore(self) -> None:
        """Bring the newest intact checkpoint into the working folder, if that lacks it or its own is damaged."""
        remote = self.remote
        try:
            if remote:
                remote.create()
            if self.sources:
                self._restore_newest()
            if isinstance(remote, HubRemote) and has_progress(self.work):
                step = checkpoints.last_step(remote.view.saves)  # A commit is complete, so it needs no checking.
                self._log_backup(BackupState(remote.address, step, confirmed_step=step))
        finally:
            if remote:
                remote.discard_downloads()

    def _restore_newest(self) -> None:
        work = self.work
        is_on_hub = isinstance(self.remote, HubRemote)
        if self.remote and is_on_hub and checkpoints.kept(self.remote.view.saves):
            step = checkpoints.last_step(self.remote.view.saves)
            own = checkpoints.newest_whole(checkpoints.kept(work.saves))
            if own and own.step >= step:
                return
            _say(f"Downloading the checkpoint of step {step} from {self.remote}")
            self.remote.fetch_checkpoints()

        folders = [folder for place in (work, *self.sources) for folder in checkpoints.kept(place.saves)]
        checkpoint = checkpoints.newest_whole(folders, _say)
        if not checkpoint:
            raise InputError(
                f"Every checkpoint in {self._name(self.latest)} is damaged. Restore one, or train into a new folder."
            )
        source = next((place for place in self.sources if place.saves == checkpoint.folder.parent), None)
        if not source:  # It is the working folder's own.
            return

        is_from_backup = self.remote is not None and source is self.remote.view
        if is_from_backup and is_on_hub:
            _bring(checkpoint, source, work, shutil.move)  # A download is moved, so that it takes its room only once.
            return
        _say(f"Copying the checkpoint of step {checkpoint.step} from {source.path}")
        size_bytes = places.held_bytes(checkpoint.folder)
        if size_bytes > places.free_bytes(work.path):
            raise InputError(f"{work.path} lacks the {format_bytes(size_bytes)} that the checkpoint takes. Free them.")
        _bring(checkpoint, source, work, shutil.copyfile)
        if is_from_backup:
            confirmed_step = checkpoint.step if _proves_arrival(source) else 0
            self._log_backup(BackupState(str(source.path), checkpoint.step, confirmed_step))

    def _log_backup(self, state: BackupState) -> None:
        with writing_to(self.work.path):
            self.work.log("backup", **dataclasses.asdict(state))

    def _name(self, folder: RunFolder) -> str:
        """Return what the user calls a folder. They have never seen the one that a backup is downloaded to."""
        return self.remote.address if self.remote and folder is self.remote.view else str(folder.path)


def _bring(checkpoint: Checkpoint, source: RunFolder, work: RunFolder, transfer: Callable[[Path, Path], Any]) -> None:
    """Bring a checkpoint into the working folder, with the best checkpoint, the records and the samples."""
    with writing_to(work.path):
        work.saves.mkdir(parents=True, exist_ok=True)
        if checkpoint.step > checkpoints.last_step(work.saves):  # Otherwise its own records are up to date.
            # The events come first, because they mark the folder as a run's.
            for record in (work.events, work.recipe, work.plan, work.examples, work.general, work.reference):
                is_in_checkpoint = record.name in checkpoint.hashes
                _copy_if_present((checkpoint.folder if is_in_checkpoint else source.path) / record.name, record)
            for view in own_files.views(source):
                _copy_if_present(view, work.path / own_files.name_of(view, source))
            work.log("from", step=checkpoint.step)

        best = checkpoints.verified(source.saves / checkpoints.BEST)
        if best:
            _bring_tensors(best, work, transfer)
        _bring_tensors(checkpoint, work, transfer)


def _bring_tensors(checkpoint: Checkpoint, work: RunFolder, transfer: Callable[[Path, Path], Any]) -> None:
    """Bring a checkpoint without the records that a backup keeps inside it."""
    hashes = {name: digest for name, digest in checkpoint.hashes.items() if name not in checkpoints.RECORDS}
    with atomic_write(work.saves / checkpoint.folder.name) as partial:
        partial.mkdir()
        for name in hashes:
            transfer(checkpoint.folder / name, partial / name)
        checkpoints.write_manifest(partial, checkpoint.manifest | {"sha256": hashes})


def _copy_if_present(source: Path, target: Path) -> None:
    if source.is_file():
        target.parent.mkdir(exist_ok=True)
        with atomic_write(target) as partial:
            shutil.copyfile(source, partial)


def _proves_arrival(backup: RunFolder) -> bool:
    """Return whether a successful read of this backup confirms it.

    It does not on the machine that wrote it to Drive, because that machine reads from its own cache.
    """
    claim = Claim.read(backup)
    was_written_here = claim is not None and claim.machine == socket.gethostname()
    return not (places.is_on_drive(backup.path) and was_written_here)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def default_place() -> Path:
    """Return the folder for runs that the user has given no writable place."""
    return places.KAGGLE_WORKING / "runs" if places.on_kaggle() else Path("runs")


def name_in_cache(backup: RunFolder) -> str:
    """Return the name of the working folder in nbmem's cache, for a run that is named by this backup."""
    return f"{backup.path.name}-{seed_for(str(backup.path)):x}"


def named_by_hub_backup(recipe: Recipe, address: str | os.PathLike) -> tuple[Recipe, Path]:
    """Return the recipe and the working folder for a run whose `out` is an address on the Hub."""
    remote = HubRemote.at(str(address))
    if recipe.backup_place and not remote.is_at(recipe.backup_place):
        raise InputError(f"{address} is on the Hub, so it is the backup. Leave `backup` unset.", setting="backup")
    remote.fetch_records()
    original = original_of(remote)
    _, _, name = remote.repository.partition("/")
    work = original or RunFolder(default_place() / name)
    return recipe.replace(backup=remote.address), work.path


def records_on_hub(address: str | os.PathLike) -> RunFolder:
    """Download the records of the run that is backed up at `address`, and return the folder that has them."""
    remote = HubRemote.at(str(address))
    remote.fetch_records()
    if not remote.view.recipe.exists():
        raise InputError(f"{remote} holds no checkpoint of a run. Check the name, and that your token can read it.")
    return remote.view


def checkpoints_in_backup(run: RunFolder) -> list[Path]:
    """Return the checkpoints in a run's backup folder that can replace damaged local ones."""
    address = recorded_backup(run)
    if not address or places.is_on_hub(address):
        return []
    backup = backup_after_move(run, RunFolder(address))
    if began_at(backup) != began_at(run):
        return []
    last_step = checkpoints.last_step(run.saves)
    return [folder for folder in checkpoints.kept(backup.saves) if checkpoints.step_of(folder) <= last_step]
