"""Where a run works when it is named by a folder that it cannot work in: a copy, Drive, or a read-only input."""

import shutil
import socket
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from nbmem import places
from nbmem.errors import InputError
from nbmem.files import atomic_write, remove, writing_to
from nbmem.recipe import Recipe
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints
from nbmem.runs.backup import CLAIM_LASTS_S, Claim, has_model, result_folder
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.runs.hub_backup import HubCopy
from nbmem.runs.record import has_whole_model
from nbmem.seeds import seed_for
from nbmem.units import format_bytes


@dataclass(frozen=True)
class RunFolders:
    work: RunFolder
    backup: RunFolder | None = None
    read_only: RunFolder | None = None  # The run as it was named, where it cannot go on.
    hub: HubCopy | None = None  # The backup, where it is no folder.

    @classmethod
    def of(cls, recipe: Recipe, out: RunFolder) -> "RunFolders":
        if recipe.backup and places.is_on_hub(recipe.backup):
            folders = cls.of(recipe.replace(backup=None), out)
            if folders.backup is out:
                raise InputError(f"{out.path} is a copy or on Drive, so it is the backup. Leave backup unset.")
            return replace(folders, backup=None, hub=HubCopy.at(recipe.backup))
        backup = RunFolder(recipe.backup) if recipe.backup else None
        if places.is_read_only(out.path) and out.events.exists():
            work = RunFolder(usual_place() / out.path.name)
            return cls(work, None if backup and backup.path == work.path else backup, out)  # As on Kaggle a day ago.
        if places.is_on_drive(out.path) or Claim.read(out):
            if backup and backup.path != out.path:
                raise InputError(f"{out.path} is a copy or on Drive, so it is the backup. Leave backup unset.")
            return cls(_work_for(out), out)
        if not backup and places.on_kaggle() and not out.path.is_relative_to(places.KAGGLE_WORKING):
            backup = RunFolder(usual_place() / out.path.name)
        return cls(out, backup)

    @property
    def backup_place(self) -> str | None:
        return str(self.hub) if self.hub else str(self.backup.path) if self.backup else None

    @property
    def sources(self) -> list[RunFolder]:
        """The other folders that hold checkpoints of the run."""
        return [
            one
            for one in (self.read_only, self.backup, self.hub and self.hub.mirror)
            if one and checkpoints.kept(one.saves)
        ]

    @property
    def latest(self) -> RunFolder:
        return max([self.work, *self.sources], key=lambda one: checkpoints.last_step(one.saves))

    @property
    def has_whole_export(self) -> bool:
        """Whether the result can be loaded from the latest folder, and has arrived in the copy."""
        latest = self.latest
        copy = self.hub.mirror if self.hub else latest if Claim.read(latest) else self.backup
        has_arrived = not copy or checkpoints.last_step(copy.saves) == checkpoints.last_step(latest.saves)
        if copy and result_folder(latest).exists():  # A delta is its checkpoint.
            claim = Claim.read(copy)
            has_arrived &= bool(claim and claim.model) if self.hub else has_model(copy)
        if not StoragePlan.from_stored_plan(latest.read_plan() or {}).exports_model:
            return has_arrived and any(latest.export_path(format).exists() for format in ("lora", "delta"))
        return has_arrived and has_whole_model(latest)

    def check(self, force: bool) -> None:
        """That training here overwrites nothing of the user's, and nothing of another run."""
        work = self.work
        if not _began_at(work):
            work.require_free(work.skipped, work.output)
        if self.backup:
            _check_backup(self.backup, work, force)
        for source in self.sources:
            if has_progress(work) and _began_at(source) not in (None, _began_at(work)):
                raise InputError(f"{work.path} and {source.path} hold different runs. Move one, or name a new folder.")

    def restore(self) -> None:
        """Brings the newest whole checkpoint into the work folder, if it lacks it or its own is damaged."""
        try:
            if self.sources:
                self._restore()
            if self.hub:
                step = checkpoints.last_step(self.hub.mirror.saves)
                if has_progress(self.work):
                    self.work.log(
                        "backup", folder=str(self.hub), step=step, confirmed_step=step, model=False, problem=""
                    )
        finally:
            if self.hub:
                remove(self.hub.mirror.path)

    def _restore(self) -> None:
        work, latest = self.work, self.latest
        if self.hub and (step := checkpoints.last_step(self.hub.mirror.saves)):
            own = checkpoints.newest_whole(checkpoints.kept(work.saves))
            if own and own.step >= step:
                return
            _say(f"Downloading the checkpoint of step {step} from {self.hub}")
            self.hub.fetch_checkpoints()
        folders = [folder for one in (work, *self.sources) for folder in checkpoints.kept(one.saves)]
        if not (checkpoint := checkpoints.newest_whole(folders, _say)):
            raise InputError(f"Every checkpoint in {latest.saves} is damaged. Restore one, or train into a new folder.")
        if not (source := next((one for one in self.sources if one.saves == checkpoint.folder.parent), None)):
            return
        is_downloaded = bool(self.hub and source.path == self.hub.mirror.path)
        bring = shutil.move if is_downloaded else shutil.copyfile
        if not is_downloaded:
            _say(f"Copying the checkpoint of step {checkpoint.step} from {source.path}")
            if (size_bytes := places.held_bytes(checkpoint.folder)) > places.free_bytes(work.path):
                raise InputError(
                    f"{work.path} lacks the {format_bytes(size_bytes)} that the checkpoint takes. Free them."
                )
        hashes = dict(checkpoint.manifest["sha256"])
        records = {
            record: (checkpoint.folder if hashes.pop(record.name, None) else source.path) / record.name
            for record in (work.events, work.recipe, work.plan, work.examples)  # The first marks the folder as a run's.
        }
        with writing_to(work.path):
            work.saves.mkdir(parents=True, exist_ok=True)
            if checkpoint.step > checkpoints.last_step(work.saves):  # Or the work folder's own records reach as far.
                _copy(records | {work.samples / sample.name: sample for sample in source.samples.glob("step-*")})
                work.log("from", step=checkpoint.step)
            best = checkpoints.verified(source.saves / checkpoints.BEST)
            for one, digests in [*([(best, best.manifest["sha256"])] if best else []), (checkpoint, hashes)]:
                with atomic_write(work.saves / one.folder.name) as partial:
                    partial.mkdir()
                    for name in digests:
                        bring(one.folder / Path(name).name, partial / Path(name).name)
                    checkpoints.write_manifest(partial, one.manifest | {"sha256": digests})
            if source is self.backup:
                claim = Claim.read(source)
                has_arrived = not (places.is_on_drive(source.path) and claim and claim.machine == socket.gethostname())
                steps = {"step": checkpoint.step, "confirmed_step": checkpoint.step * has_arrived}
                work.log("backup", folder=str(source.path), **steps, model=False, problem="")


def work_for_hub(address: str) -> RunFolder:
    """Where a run that is named by its copy on the Hub goes on: its own folder, while that is still here."""
    (copy := HubCopy.at(address)).fetch_records()
    if (claim := Claim.read(copy.mirror)) and _began_at(original := RunFolder(claim.folder)) == claim.began_at:
        return original
    return RunFolder(usual_place() / copy.repository.partition("/")[2])


def usual_place() -> Path:
    return places.KAGGLE_WORKING / "runs" if places.on_kaggle() else Path("runs")


def has_progress(folder: RunFolder) -> bool:
    """More than an attempt that never reached a checkpoint."""
    return records_of(folder).events.exists() and bool(checkpoints.kept(folder.saves) or folder.model.exists())


def records_of(folder: RunFolder) -> RunFolder:
    """Where a run's recipe and plan can be read. In a copy, those inside a checkpoint may be all that has arrived."""
    candidates = [folder, *map(RunFolder, reversed(checkpoints.kept(folder.saves)))]
    return next((one for one in candidates if all(map(Path.exists, (one.recipe, one.events, one.plan)))), folder)


def checkpoints_in_backup(folder: RunFolder) -> list[Path]:
    """Those that can stand in for the folder's own."""
    where = History(records_of(folder).events).refresh().backup.get("folder")
    if not where or _began_at(copy := RunFolder(where)) != _began_at(folder):
        return []
    last_step = checkpoints.last_step(folder.saves)
    return [one for one in checkpoints.kept(copy.saves) if checkpoints.step_of(one) <= last_step]


def _work_for(copy: RunFolder) -> RunFolder:
    """The folder that the copy was made of, while that is still here."""
    if (claim := Claim.read(copy)) and _began_at(original := RunFolder(claim.folder)) == claim.began_at:
        return original
    return RunFolder(places.cache_folder("runs") / f"{copy.path.name}-{seed_for(str(copy.path)):x}")


def _check_backup(backup: RunFolder, work: RunFolder, force: bool) -> None:
    there, here = backup.path.resolve(), work.path.resolve()
    if there.is_relative_to(here) or here.is_relative_to(there):
        raise InputError(f"backup cannot be {backup.path}, for the run itself is there. Name a folder elsewhere.")
    claim, holds_run = Claim.read(backup), bool(_began_at(backup) and checkpoints.kept(backup.saves))
    if claim and claim.is_held_elsewhere and not force:
        raise InputError(
            f"Another machine is training the run in {backup.path}. If it has died, wait up to "
            f"{CLAIM_LASTS_S // 60} minutes for its claim to end, or use force."
        )
    if (owner := RunFolder(claim.folder) if claim else backup).is_claimed():
        raise InputError(f"{backup.path} belongs to the run that is training in {owner.path}. Choose another backup.")
    if not holds_run and (not claim or (claim.began_at != _began_at(work) and backup.model.exists())):
        backup.require_free(backup.backup_note)
    earlier = History(work.events).refresh().backup if has_progress(work) else {}
    if earlier.get("folder") == str(backup.path) and earlier["step"] and not (claim or holds_run or force):
        raise InputError(f"The run's copy is no longer in {backup.path}. Mount its disk, or use force for a new copy.")
    nearest = next(one for one in (backup.path, *backup.path.parents) if one.exists())
    if not nearest.is_dir() or places.is_read_only(nearest):
        raise InputError(f"Nothing can be written to {backup.path}. Choose another folder for backup.")


def _began_at(folder: RunFolder) -> float | None:
    return records_of(folder).first_event().get("time")


def _copy(sources: dict[Path, Path]) -> None:
    """Each to the name that it is listed under, if it exists."""
    for target, source in sources.items():
        if source.is_file():
            target.parent.mkdir(exist_ok=True)
            with atomic_write(target) as partial:
                shutil.copyfile(source, partial)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
