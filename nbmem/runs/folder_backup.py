"""A run's backup in a folder, on another disk or on Google Drive.

Each checkpoint is written once, under a new name. The run's records (its recipe, plan and events) are copied into it,
and hashed in its manifest. So any one checkpoint whose hashes match is enough to resume from, whatever else has
arrived.

In a plain folder, reading a copy back confirms it. Drive is harder: it uploads later, in any order, and never says
when. There a checkpoint is confirmed only by `run.confirm_backup()`, or by being found intact on another machine. Three
rules keep a usable checkpoint in the cloud all the same:

- The newest confirmed checkpoint is never deleted.
- An unconfirmed checkpoint has *settled* once a slow upload of it would have ended. Only then are older ones deleted,
  unless there is no other room and a confirmed one remains.
- While two checkpoints are unsettled, no third is started before the run ends.
"""

import contextlib
import errno
import filecmp
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from nbmem import migrations, places
from nbmem.cache_ledger import files_under
from nbmem.files import NoRoom, atomic_write, remove, remove_files, sha256, writing_to
from nbmem.runs import checkpoints, own_files
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.remote import CLAIM_LASTS_S, BackupState, Claim, Owner, Remote
from nbmem.units import format_bytes

SLOW_UPLOAD_BYTES_PER_S = 5e6  # A pessimistic speed for Drive, which decides when a checkpoint has settled.
KEPT_CHECKPOINTS = 2


class FolderRemote(Remote):
    """A backup in a folder of this machine, which may be a mount."""

    def __init__(self, folder: RunFolder) -> None:
        self.view = folder
        self.address = str(folder.path)
        self._can_read_back = not places.is_on_drive(folder.path)  # Drive would answer from its local cache.
        self._claim_lock = threading.Lock()  # Two threads of the copier change the claim.

    def is_at(self, address: str) -> bool:
        return not places.is_on_hub(address) and RunFolder(address).path.resolve() == self.view.path.resolve()

    def has_result(self) -> bool:
        claim = Claim.read(self.view)
        if not claim:
            return self.view.model.exists()
        folder = own_files.result_folder(self.view)
        for name, size_bytes in claim.model.items():
            if not (folder / name).exists() or (folder / name).stat().st_size != size_bytes:
                return False
        return bool(claim.model)

    # The claim.

    def claim(self, run: RunFolder) -> None:
        # Only here is the folder made. If it is missing later, its disk has been unmounted.
        with writing_to(self.view.path):
            self.view.path.mkdir(parents=True, exist_ok=True)
            Claim.for_start(run, self.view, CLAIM_LASTS_S).write(self.view)

    def extend_claim(self, run: RunFolder, seconds: float) -> None:
        self._change_claim(run, claimed_until=time.time() + seconds)

    def _change_claim(self, run: RunFolder, **changes: Any) -> None:
        with self._claim_lock:
            replace(self._require_claim(run), **changes).write(self.view)

    def _require_claim(self, run: RunFolder) -> Claim:
        """Return the claim, and raise unless it is still this run's. An unmounted disk has none, so it raises too."""
        claim = Claim.read(self.view)
        if not claim:
            raise OSError("The copy is gone. Mount its disk again")
        if claim.owner != Owner.of(run):
            raise OSError(f"The run in {claim.folder} on {claim.machine} has taken the folder. Set another `backup`")
        return claim

    # Sending.

    def state_at_start(self, earlier: BackupState | None, saved_step: int) -> BackupState:
        if earlier:
            step = earlier.step if self._holds(earlier.step) else 0
            confirmed_step = earlier.confirmed_step if self._holds(earlier.confirmed_step) else 0
        else:  # The folder is new, or it has moved and its checkpoints must be checked.
            folders = [one for one in checkpoints.kept(self.view.saves) if checkpoints.step_of(one) <= saved_step]
            found = checkpoints.newest_whole(folders)
            step = found.step if found else 0
            confirmed_step = step if self._can_read_back else 0
        return BackupState(self.address, step, confirmed_step, model=bool(step) and self.has_result())

    def _holds(self, step: int) -> bool:
        return checkpoints.exists(checkpoints.step_folder(self.view.saves, step))

    def needs_checkpoint(self, step: int, state: BackupState, is_last: bool) -> bool:
        if step == state.step and self._holds(step):
            return False
        unsettled = [folder for folder in self._complete_checkpoints(state) if not self._has_settled(folder, state)]
        return is_last or len(unsettled) < KEPT_CHECKPOINTS

    def send_checkpoint(self, run: RunFolder, checkpoint: Path, state: BackupState) -> bool:
        original = checkpoints.Checkpoint.open(checkpoint)
        target = self.view.saves / checkpoint.name
        self._require_claim(run)
        with contextlib.ExitStack() as stack:
            # All files are opened first. An open file stays readable even if training prunes it meanwhile.
            paths = [checkpoint / name for name in original.hashes] + own_files.records(run)
            sources = {path.name: stack.enter_context(path.open("rb")) for path in paths}
            size_bytes = sum(os.fstat(source.fileno()).st_size for source in sources.values())
            self._make_room_for_checkpoint(target, size_bytes, state)

            self.view.saves.mkdir(exist_ok=True)
            with _writing_folder(target) as partial:
                hashes = original.hashes
                for name, source in sources.items():
                    _write(source, partial / name)
                    if name not in hashes:
                        hashes[name] = sha256(partial / name)
                checkpoints.write_manifest(partial, original.manifest | {"sha256": hashes})
                _flush(partial / checkpoints.MANIFEST)
                if self._can_read_back and not checkpoints.verified(partial):
                    raise OSError("The copy differs from the checkpoint")
        self._change_claim(run, model={})  # Any export there is of an older checkpoint.
        return self._can_read_back

    def after_checkpoint(self, run: RunFolder, state: BackupState) -> None:
        excess = len(checkpoints.kept(self.view.saves)) - KEPT_CHECKPOINTS
        for folder in self._superseded_checkpoints(state)[: max(0, excess)]:
            _discard_checkpoint(folder)
        self._send_files(run, own_files.records(run))

    def send_best(self, run: RunFolder, state: BackupState, is_last: bool) -> None:
        if checkpoints.best_loss(run.saves) == checkpoints.best_loss(self.view.saves):
            return
        best = run.saves / checkpoints.BEST
        target = self.view.saves / checkpoints.BEST
        self._require_claim(run)
        _discard_checkpoint(target)
        needed_bytes = _checkpoint_bytes(best)
        if not is_last:  # The checkpoints that are still to come need their room.
            missing_count = max(0, KEPT_CHECKPOINTS - len(self._complete_checkpoints(state)))
            needed_bytes += missing_count * _checkpoint_bytes(checkpoints.step_folder(self.view.saves, state.step))
        if not checkpoints.exists(best) or needed_bytes > places.free_bytes(self.view.path):
            return
        with _writing_folder(target) as partial:
            for name in (checkpoints.MANIFEST, checkpoints.WEIGHTS):
                with (best / name).open("rb") as source:
                    _write(source, partial / name)
            # This is checked even on Drive, because training may have replaced the best between the two files.
            if not checkpoints.verified(partial):
                raise OSError("The copy differs from the best checkpoint")

    def send_records(self, run: RunFolder) -> None:
        self._send_files(run, own_files.records(run) + own_files.views(run))

    def _send_files(self, run: RunFolder, files: Iterable[Path]) -> None:
        self._require_claim(run)
        for file in files:
            target = self.view.path / own_files.name_of(file, run)
            target.parent.mkdir(exist_ok=True)
            with file.open("rb") as source, atomic_write(target) as partial:
                _write(source, partial)

    def send_result(self, run: RunFolder, sizes: dict[str, int], state: BackupState) -> None:
        source_folder = own_files.result_folder(run)
        target = self.view.path / source_folder.name
        older_files = self._older_result(run, target, sizes)
        older_bytes = sum(file.stat().st_size for file in older_files)
        self._make_room_for_result(sum(sizes.values()) - older_bytes, state)

        # The names are recorded first, so that a later try knows them as nbmem's whatever becomes of this one.
        names = {f"{target.name}/{name}" for name in sizes}
        self._change_claim(run, model={}, results=sorted(names.union(self._require_claim(run).results)))
        _discard(older_files, within=target)
        with _writing_folder(target) as partial:
            for name in sizes:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with (source_folder / name).open("rb") as source:
                    _write(source, partial / name)
                if self._can_read_back and not filecmp.cmp(source_folder / name, partial / name, shallow=False):
                    raise OSError("The copy differs from the model")
        self._change_claim(run, model=sizes)

    def _older_result(self, run: RunFolder, target: Path, sizes: dict[str, int]) -> list[Path]:
        """Return the files of earlier exports in `target`. Raise if a file of the user's is in the new one's way."""
        own_names = own_files.result_names(self.view).union(self._require_claim(run).results)
        has_manifests = migrations.marks_its_exports(run.first_event())  # Exports of nbmem 0.1.0 have no nbmem.json.
        export = Export.read(own_files.result_folder(run))
        frozen_names = export.frozen if export else []  # `nbmem export` may have put them there, and they stay valid.
        older_files = []
        for file in files_under(target.resolve()):
            name = file.relative_to(target.resolve()).as_posix()
            is_own = f"{target.name}/{name}" in own_names or (name in sizes and not has_manifests)
            if name in sizes and not is_own:
                raise OSError(f"{target / name} was not written by nbmem, and the model would replace it. Move it")
            if is_own and name not in frozen_names and file.exists():
                older_files.append(target / name)
        return older_files

    # Making room.

    def _complete_checkpoints(self, state: BackupState) -> list[Path]:
        """Return the checkpoints up to the recorded step. A later one is what a lost machine left half uploaded."""
        return [folder for folder in checkpoints.kept(self.view.saves) if checkpoints.step_of(folder) <= state.step]

    def _has_settled(self, folder: Path, state: BackupState) -> bool:
        if self._can_read_back or checkpoints.step_of(folder) == state.confirmed_step:
            return True
        waited_s = time.time() - folder.stat().st_mtime
        return waited_s * SLOW_UPLOAD_BYTES_PER_S > _checkpoint_bytes(folder)

    def _superseded_checkpoints(self, state: BackupState) -> list[Path]:
        """Return the checkpoints that are older than a settled one, oldest first, but never the confirmed one."""
        folders = self._complete_checkpoints(state)
        settled_steps = [checkpoints.step_of(folder) for folder in folders if self._has_settled(folder, state)]
        older = [folder for folder in folders if checkpoints.step_of(folder) < max(settled_steps, default=0)]
        return [folder for folder in older if checkpoints.step_of(folder) != state.confirmed_step]

    def _expendable_checkpoints(self, state: BackupState) -> list[Path]:
        """Return the checkpoints that may go when there is no other room, oldest first."""
        if not self._holds(state.confirmed_step):
            return self._superseded_checkpoints(state)
        folders = self._complete_checkpoints(state)
        return [folder for folder in folders if checkpoints.step_of(folder) != state.confirmed_step]

    def _make_room_for_checkpoint(self, target: Path, size_bytes: int, state: BackupState) -> None:
        self._discard_incomplete(state)
        _discard_checkpoint(target)
        advice = "Make some, or confirm the backup, and then resume"
        self._free(size_bytes, self._expendable_checkpoints(state), "checkpoint", advice)

    def _make_room_for_result(self, size_bytes: int, state: BackupState) -> None:
        self._discard_incomplete(state)
        older = [folder for folder in self._expendable_checkpoints(state) if checkpoints.step_of(folder) < state.step]
        advice = f"The checkpoint holds all that was trained, and `nbmem export {self.address}` makes the model"
        self._free(size_bytes, older, "model", advice)

    def _discard_incomplete(self, state: BackupState) -> None:
        for folder in checkpoints.unfinished(self.view.saves):
            _discard_partial(folder)
        for folder in checkpoints.kept(self.view.saves):
            if checkpoints.step_of(folder) > state.step:
                _discard_checkpoint(folder)

    def _free(self, size_bytes: int, expendable: list[Path], what: str, advice: str) -> None:
        """Delete `expendable`, then the best checkpoint, until `size_bytes` fit. If that cannot be enough, raise."""
        expendable = [*expendable, self.view.saves / checkpoints.BEST]
        free_bytes = places.free_bytes(self.view.path)
        if free_bytes + sum(_checkpoint_bytes(folder) for folder in expendable) < size_bytes:
            raise NoRoom(
                f"There is no room for the {what}: it takes {format_bytes(size_bytes)}, "
                f"and {format_bytes(free_bytes)} are free. {advice}"
            )
        for folder in expendable:
            if free_bytes >= size_bytes:
                break
            free_bytes += _checkpoint_bytes(folder)
            _discard_checkpoint(folder)


def _checkpoint_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in checkpoints.own_files(folder))


@contextlib.contextmanager
def _writing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files then move into `folder` and are flushed to disk."""
    with atomic_write(folder) as partial:
        partial.mkdir()
        try:
            yield partial
        except Exception:
            _discard_partial(partial)
            raise
    _flush(folder.parent)


def _write(source: IO[bytes], target: Path) -> None:
    with target.open("wb") as file:
        shutil.copyfileobj(source, file, 2**22)
    _flush(target)


def _flush(path: Path) -> None:
    """Fsync a file or folder and drop it from the page cache, so that the next read comes from the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # Some mounts cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def _discard(files: list[Path], within: Path) -> None:
    """Empty these files and then delete them. Drive moves a deleted file to its bin, which counts against the quota."""
    for file in files:
        has_other_names = file.is_symlink() or file.stat().st_nlink > 1  # Emptying it would empty those too.
        if not has_other_names:
            os.truncate(file, 0)
    remove_files(files, within)


def _discard_checkpoint(folder: Path) -> None:
    _discard(checkpoints.own_files(folder), within=folder)
    checkpoints.delete(folder)  # If the folder is a symlink, this removes the link.


def _discard_partial(folder: Path) -> None:
    _discard(list(files_under(folder)), within=folder)
    remove(folder)
