"""A copy of a run that outlasts the machine, kept up by a thread while training goes on."""

import contextlib
import errno
import filecmp
import os
import shutil
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import tenacity

from nbmem import places
from nbmem.files import atomic_write, disk_problem, remove, sha256
from nbmem.runs import checkpoints
from nbmem.runs.folder import Export, RunFolder, read_record, write_record
from nbmem.runs.history import History
from nbmem.units import format_bytes

POLL_EVERY_S, LONGEST_PAUSE_S, LAST_TRIES = 1.0, 60.0, 5
RENEW_EVERY_S, CLAIM_LASTS_S = 45, 180
SLOW_UPLOAD_BYTES_PER_S = 5e6


@dataclass(frozen=True)
class Claim:
    """backup.json, which marks a folder as one run's copy. File locks do not reach across machines."""

    began_at: float  # Tells one run from another.
    folder: str  # Where the run itself is.
    machine: str
    claimed_until: float
    model: dict[str, int]  # The size of each copied file of the export, while that is of the last checkpoint.

    @classmethod
    def read(cls, copy: RunFolder) -> "Claim | None":
        return read_record(cls, copy.backup_note)

    @classmethod
    def make(cls, files: RunFolder, copy: RunFolder) -> None:
        """At the start, and only then is the folder made: later it may be a disk that has been unmounted."""
        earlier, until = cls.read(copy), time.time() + CLAIM_LASTS_S
        copy.path.mkdir(parents=True, exist_ok=True)
        write_record(cls(*owner_of(files), until, earlier.model if earlier else {}), copy.backup_note)

    @property
    def owner(self) -> tuple[float, str, str]:
        return self.began_at, self.folder, self.machine

    @property
    def is_held_elsewhere(self) -> bool:
        return self.machine != socket.gethostname() and time.time() < self.claimed_until


def owner_of(files: RunFolder) -> tuple[float, str, str]:
    return files.first_event()["time"], str(files.path), socket.gethostname()


def result_folder(files: RunFolder) -> Path:
    """What is copied at the end: a LoRA run's adapter, or else the model."""
    plan = files.read_plan() or {}
    return files.export_path("lora" if plan.get("recipe", {}).get("lora") else "model")


def has_model(copy: RunFolder) -> bool:
    """Whether all that is copied of the export has arrived."""
    if not (claim := Claim.read(copy)):
        return copy.model.exists()
    sizes = {result_folder(copy) / name: size for name, size in claim.model.items()}
    return bool(sizes) and all(file.exists() and file.stat().st_size == size for file, size in sizes.items())


class Copier(ABC):
    """Follows a run's events, and tells them how far the copy is."""

    def __init__(self, files: RunFolder, place: str) -> None:
        self.ended = threading.Event()
        self._files, self._history = files, History(files.events).refresh()
        self._state: dict[str, Any] = {"folder": place, "step": 0, "confirmed_step": 0, "model": False}

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """On the way out it waits for the last checkpoint and the export, however the run ended."""
        (thread := threading.Thread(target=self.keep_up, daemon=True)).start()
        try:
            yield
        finally:
            self.ended.set()
            with contextlib.suppress(OSError):
                self._files.log("phase", doing="Finishing the copy", done=0, total=0)
            thread.join()

    def keep_up(self) -> None:
        """Tries again after a failure for as long as the run lasts, and then a few times more."""
        retrying = tenacity.Retrying(
            wait=tenacity.wait_exponential(2 * POLL_EVERY_S, max=LONGEST_PAUSE_S),
            after=lambda attempt: self._report(problem=_problem(attempt.outcome and attempt.outcome.exception())),
            retry_error_callback=lambda _: None,  # It is reported already, and a failed copy never ends a run.
        )
        while_training = retrying.copy(stop=tenacity.stop_when_event_set(self.ended), sleep=self.ended.wait)  # type: ignore[arg-type]
        self._report(problem="")
        while not self.ended.wait(POLL_EVERY_S):
            while_training(self._catch_up, is_last=False)
        retrying.copy(stop=tenacity.stop_after_attempt(LAST_TRIES))(self._catch_up, is_last=True)

    @abstractmethod
    def _catch_up(self, is_last: bool) -> None: ...

    def _newest(self) -> Path:
        """The run's last checkpoint, as a delta if it writes those."""
        whole, delta = (
            checkpoints.step_folder(one, self._history.saved_step) for one in (self._files.saves, self._files.deltas)
        )
        return delta if delta.exists() else whole

    def _records(self) -> list[Path]:
        files = self._files
        return [file for file in (files.recipe, files.plan, files.examples, files.events) if file.exists()]

    def _views(self) -> list[Path]:
        return [file for file in (*self._files.plots, *self._files.samples.glob("step-*")) if file.is_file()]

    def _result_sizes(self) -> dict[str, int]:
        """By name in `result_folder`. Without the frozen encoders, which can be many times the rest."""
        folder = result_folder(self._files)
        if not (self._history.is_finished and (export := Export.read(folder))):
            return {}
        return {
            name: (folder / name).stat().st_size for name in (*export.files, Export.NAME) if name not in export.frozen
        }

    def _report(self, **changes: Any) -> None:
        if self._state | changes != self._state:
            self._state |= changes
            with contextlib.suppress(OSError):  # The run's own disk may be the full one.
                self._files.log("backup", **self._state)


class FolderCopier(Copier):
    """Each checkpoint is written once, under a new name. Reading it back confirms it anywhere but on Drive.

    Drive uploads later and in any order, and never says when. There a checkpoint is confirmed by a flush, or by
    arriving on another machine. Until then, it replaces older ones only after as long as a slow upload would take.
    """

    def __init__(self, files: RunFolder, copy: RunFolder) -> None:
        super().__init__(files, str(copy.path))
        self._copy, self._owner, self._claiming = copy, owner_of(files), threading.Lock()
        self._reads_back = not places.is_on_drive(copy.path)
        if (earlier := self._history.backup).get("folder") == str(copy.path):
            for key in ("step", "confirmed_step"):
                self._state[key] = earlier[key] if checkpoints.step_folder(copy.saves, earlier[key]).exists() else 0
            self._state["model"] = has_model(copy)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        (thread := threading.Thread(target=self.keep_claim, daemon=True)).start()
        try:
            with super().copying():
                yield
        finally:
            thread.join()
            with contextlib.suppress(OSError):
                self.change_claim(claimed_until=time.time())

    def keep_claim(self) -> None:
        while not self.ended.wait(RENEW_EVERY_S):
            with contextlib.suppress(OSError):
                self.change_claim(claimed_until=time.time() + CLAIM_LASTS_S)

    def change_claim(self, **changes: Any) -> None:
        with self._claiming:
            write_record(replace(self._own_claim(), **changes), self._copy.backup_note)

    def _own_claim(self) -> Claim:
        """Asked before anything is written, and before it is confirmed. The claim lies on the medium itself."""
        if not (claim := Claim.read(self._copy)):
            raise OSError("The copy is gone. Mount its disk again")
        if claim.owner != self._owner:
            raise OSError(f"The run in {claim.folder} on {claim.machine} has taken the folder. Set another backup")
        return claim

    def _catch_up(self, is_last: bool) -> None:
        history = self._history.refresh()
        if not history.is_planned:  # A start that is refused leaves the copy as it was.
            return
        newest = self._newest()
        is_there = history.saved_step == self._state["step"] and (self._copy.saves / newest.name).exists()
        try:
            if newest.exists() and not is_there and (is_last or len(self._unsettled()) < 2):
                self._copy_checkpoint(newest)
            if is_last and checkpoints.kept(self._copy.saves):
                self._copy_files([*self._records(), *self._views()])
                if (sizes := self._result_sizes()) and not has_model(self._copy):
                    self._copy_model(sizes)
            self._copy_best(spare_bytes=0 if is_last else self._wanted_bytes(newest))
        except NoRoom as error:
            if not is_last:
                raise
            self._report(problem=str(error))  # Waiting makes no room.
        else:
            self._report(problem="")

    def _wanted_bytes(self, newest: Path) -> int:
        """For the checkpoints that are still to come."""
        return max(0, 2 - len(self._copies())) * places.held_bytes(newest)

    def _copy_best(self, spare_bytes: int) -> None:
        """Where there is room for it too. It is replaced file by file here, and so the copy is always read back."""
        best, target = (saves / checkpoints.BEST for saves in (self._files.saves, self._copy.saves))
        if not self._state["step"] or checkpoints.best_loss(self._files.saves) == checkpoints.best_loss(
            self._copy.saves
        ):
            return
        self._own_claim()
        _discard(target)
        if best.exists() and places.held_bytes(best) + spare_bytes <= places.free_bytes(self._copy.path):
            with _written_to_copy(target) as partial:
                for name in (checkpoints.MANIFEST, checkpoints.WEIGHTS):
                    with (best / name).open("rb") as source:
                        _write(source, partial / name)
                if not checkpoints.verified(partial):
                    raise OSError("The copy differs from the best checkpoint")

    def _copy_checkpoint(self, folder: Path) -> None:
        """With the run's records inside it and under its hashes, so that it is enough whatever else has arrived."""
        checkpoint, target = checkpoints.Checkpoint.open(folder), self._copy.saves / folder.name
        hashes = dict(checkpoint.manifest["sha256"])
        self._own_claim()
        with contextlib.ExitStack() as stack:  # Once open, they outlast the pruning of the run's own checkpoints.
            sources = {name: stack.enter_context((folder / name).open("rb")) for name in hashes}
            sources |= {record.name: stack.enter_context(record.open("rb")) for record in self._records()}
            size_bytes = sum(os.fstat(file.fileno()).st_size for file in sources.values())
            self._make_room(size_bytes, "Make some, or confirm the backup, and then resume", replaces=target)
            self._copy.saves.mkdir(exist_ok=True)
            partial = stack.enter_context(_written_to_copy(target))
            for name, source in sources.items():
                _write(source, partial / name)
            hashes |= {name: sha256(partial / name) for name in sources.keys() - hashes.keys()}
            checkpoints.write_manifest(partial, checkpoint.manifest | {"sha256": hashes})
            _flush(partial / checkpoints.MANIFEST)
            if self._reads_back and not checkpoints.verified(partial):
                raise OSError("The copy differs from the checkpoint")
        self.change_claim(model={})
        confirmed_step = checkpoint.step if self._reads_back else self._state["confirmed_step"]
        self._report(step=checkpoint.step, confirmed_step=confirmed_step, model=False)
        for older in self._spare()[: max(0, len(checkpoints.kept(self._copy.saves)) - 2)]:
            _discard(older)
        self._copy_files(self._records())  # Last, because the checkpoint is not copied again if these fail.

    def _copy_model(self, sizes: dict[str, int]) -> None:
        model = result_folder(self._files)
        target = self._copy.path / model.name
        older = [file for name in sizes if (file := target / name).is_file()]
        advice = f"The checkpoint holds all that was trained, and `nbmem export {self._copy.path}` makes the model"
        self._make_room(sum(sizes.values()) - sum(file.stat().st_size for file in older), advice)
        for file in older:
            _discard(file)
        with _written_to_copy(target) as partial:
            for name in sizes:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with (model / name).open("rb") as source:
                    _write(source, partial / name)
                if self._reads_back and not filecmp.cmp(model / name, partial / name, shallow=False):
                    raise OSError("The copy differs from the model")
        self.change_claim(model=sizes)
        self._report(model=True)
        self._copy_files([self._files.events])

    def _copy_files(self, files: list[Path]) -> None:
        self._own_claim()
        for file in filter(Path.is_file, files):
            target = self._copy.path / file.relative_to(self._files.path)
            target.parent.mkdir(exist_ok=True)
            with file.open("rb") as source, atomic_write(target) as partial:
                _write(source, partial)

    def _copies(self) -> list[Path]:
        """Any of a later step is what an earlier machine left half uploaded."""
        return [one for one in checkpoints.kept(self._copy.saves) if checkpoints.step_of(one) <= self._state["step"]]

    def _unsettled(self) -> list[Path]:
        """The copies that may still be on their way up."""

        def is_settled(folder: Path) -> bool:
            waited_s = time.time() - folder.stat().st_mtime
            is_confirmed = checkpoints.step_of(folder) == self._state["confirmed_step"]
            return self._reads_back or is_confirmed or waited_s * SLOW_UPLOAD_BYTES_PER_S > places.held_bytes(folder)

        return [folder for folder in self._copies() if not is_settled(folder)]

    def _spare(self, at_a_pinch: bool = False) -> list[Path]:
        """What may be pruned, oldest first. The last confirmed checkpoint never is."""
        copies, unsettled = self._copies(), self._unsettled()
        confirmed = [one for one in copies if checkpoints.step_of(one) == self._state["confirmed_step"]]
        settled = [one for one in copies if one not in unsettled]
        spare = copies if at_a_pinch and confirmed else copies[: copies.index(settled[-1])] if settled else []
        return [one for one in spare if one not in confirmed]

    def _make_room(self, size_bytes: int, advice: str, replaces: Path | None = None) -> None:
        """Only for a checkpoint, which `replaces` any of its name, may the newest one give way."""
        stale = [one for one in checkpoints.kept(self._copy.saves) if one not in self._copies() or one == replaces]
        for folder in [*checkpoints.unfinished(self._copy.saves), *stale]:
            _discard(folder)
        spare = [one for one in self._spare(at_a_pinch=True) if replaces or one != self._copies()[-1]]
        spare += self._copy.saves.glob(checkpoints.BEST)
        room_bytes = places.free_bytes(self._copy.path)
        if room_bytes + sum(map(places.held_bytes, spare)) < size_bytes:
            raise NoRoom(
                f"There is no room for the {'checkpoint' if replaces else 'model'}: it takes "
                f"{format_bytes(size_bytes)}, and {format_bytes(room_bytes)} are free. {advice}"
            )
        while room_bytes < size_bytes:
            room_bytes += places.held_bytes(spare[0])
            _discard(spare.pop(0))


class NoRoom(Exception):
    """In the copy."""


def _problem(error: Any) -> str:
    return (disk_problem(error) or getattr(error, "strerror", None) or str(error)).rstrip(".")


@contextlib.contextmanager
def _written_to_copy(folder: Path) -> Iterator[Path]:
    with atomic_write(folder) as partial:
        partial.mkdir()
        try:
            yield partial
        except Exception:
            _discard(partial)
            raise
    _flush(folder.parent)


def _write(source: IO[bytes], target: Path) -> None:
    with target.open("wb") as file:
        shutil.copyfileobj(source, file, 2**22)
    _flush(target)


def _flush(path: Path) -> None:
    """To the medium, and out of the cache, so that reading it back reads the medium."""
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


def _discard(path: Path) -> None:
    """Emptied first, because what is deleted on Drive goes to its bin and still counts against the quota."""
    for file in (path, *path.rglob("*")):
        if file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:  # Or it is also another's.
            os.truncate(file, 0)
    remove(path)
