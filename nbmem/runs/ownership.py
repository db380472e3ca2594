"""Which run a backup belongs to, and whether a run that is starting may use it.

A run is known by the time of its first event, which a copy of its folder shares. Its backup's claim names the folder
and the machine that last trained it. From those two facts:

- A run that has **moved** keeps its backup, because nothing is left in the folder that the claim names.
- A **copy** of a run is refused the backup while the original is still in that folder and still uses it.
- Across machines the original cannot be seen. There a run is refused if both it and the backup have checkpoints that
  the other never had, because one of the two histories would be lost.
"""

import json
import os
from pathlib import Path

from nbmem import places
from nbmem.errors import InputError
from nbmem.runs import checkpoints
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.folder_backup import FolderRemote
from nbmem.runs.history import History
from nbmem.runs.remote import CLAIM_LASTS_S, Claim, Owner, Remote, is_backup


def records_of(folder: RunFolder) -> RunFolder:
    """Return where to read a run's recipe, plan and events. A backup may have them only inside a checkpoint."""
    in_checkpoints = [RunFolder(checkpoint) for checkpoint in reversed(checkpoints.kept(folder.saves))]
    for candidate in (folder, *in_checkpoints):
        if candidate.recipe.exists() and candidate.plan.exists() and candidate.events.exists():
            return candidate
    return folder


def began_at(folder: RunFolder) -> float | None:
    """Return the time of a run's first event, which tells it from other runs, or None if the folder holds no run."""
    return records_of(folder).first_event().get("time")


def has_progress(folder: RunFolder) -> bool:
    """Return whether the folder holds a run with at least one checkpoint, or an exported model."""
    return records_of(folder).events.exists() and bool(checkpoints.kept(folder.saves) or folder.model.exists())


def recorded_backup(run: RunFolder) -> str | None:
    """Return the address of the backup that a run's events last name."""
    events = records_of(run).events
    return History(events).refresh().backup.get("folder") if events.exists() else None


def original_of(remote: Remote) -> RunFolder | None:
    """Return the run on this machine that the backup belongs to, or None if it has moved or is on another machine."""
    claim = Claim.read(remote.view)
    if not claim:
        return None
    original = RunFolder(claim.folder)
    if began_at(original) != claim.began_at or is_backup(original):
        return None
    address = recorded_backup(original)
    if address is None or remote.is_at(address):
        return original
    # The run's events name another address. If a backup is still at that address, `remote` is only a copy of it.
    # Otherwise the run's backup has been moved to `remote`.
    is_still_there = places.is_on_hub(address) or is_backup(RunFolder(address))
    return None if is_still_there else original


def backup_after_move(run: RunFolder, backup: RunFolder) -> RunFolder:
    """Return where a run's backup is now, if both were in a project folder that has been moved or copied.

    That is the folder whose claim is for this run, and which lies beside the run just as the old one did.
    """
    if recorded_backup(run) != str(backup.path):  # The user has named a new backup.
        return backup
    names = backup.path.parts[1:]
    for project in run.path.parents:
        for start in range(len(names)):
            candidate = RunFolder(project.joinpath(*names[start:]))
            claim = Claim.read(candidate)
            if not claim or claim.began_at != began_at(run) or candidate.path == backup.path:
                continue
            if os.path.relpath(candidate.path, run.path) == os.path.relpath(backup.path, claim.folder):
                return candidate
    return backup


def check_may_use(run: RunFolder, remote: Remote, force: bool) -> None:
    """Raise if backing this run up there would overwrite the user's files, or take the backup from another run."""
    if isinstance(remote, FolderRemote):
        _check_folder(run, remote.view, force)
    claim = Claim.read(remote.view)
    if not claim:
        return
    if claim.is_held_elsewhere and not force:
        raise InputError(
            f"Another machine is training the run in {remote}. If it has died, wait up to "
            f"{CLAIM_LASTS_S // 60} minutes for its claim to end, or use `force`."
        )
    original = original_of(remote)
    if original and original.path.resolve() == run.path.resolve():
        return
    if original and original.is_claimed():
        raise _refusal(f"{remote} belongs to the run that is training in {original.path}.")
    if not has_progress(run) or claim.began_at != began_at(run):
        return
    if original:
        raise _refusal(f"{run.path} is a copy of the run in {original.path}, which keeps its backup in {remote}.")
    if claim.owner != Owner.of(records_of(run)) and _have_forked(run, remote.view):
        raise _refusal(
            f"The run in {remote} went on in {claim.folder} on {claim.machine}, and {run.path} went on separately. "
            "To go on with the backup's checkpoints, train into a new folder."
        )


def _refusal(cause: str) -> InputError:
    return InputError(
        f"{cause} To train here, set `backup` to a new place, or use `backup=off`.",
        setting="backup",
        choices={"off": "Train here without a backup"},
    )


def _check_folder(run: RunFolder, backup: RunFolder, force: bool) -> None:
    """Raise if the backup folder overlaps the run, is in use, holds other files, has vanished or is read-only."""
    there = backup.path.resolve()
    here = run.path.resolve()
    if there.is_relative_to(here) or here.is_relative_to(there):
        raise InputError(
            f"`backup` cannot be {backup.path}, because the run itself is there. Name a folder elsewhere.",
            setting="backup",
        )
    if backup.is_claimed():
        raise _refusal(f"Another run is training in {backup.path}.")

    claim = Claim.read(backup)
    holds_run = bool(began_at(backup) and checkpoints.kept(backup.saves))
    if not holds_run:
        has_other_runs_model = claim and claim.began_at != began_at(run) and backup.model.exists()
        if not claim or has_other_runs_model:
            # The manifest of another run's adapter would later pass for this backup's own.
            backup.require_free(backup.backup_note, backup.export_path("lora") / Export.NAME)
    if not (claim or holds_run or force) and _had_checkpoint_in(run, backup):
        raise InputError(
            f"The run's copy is no longer in {backup.path}. Mount its disk, or set `backup` to where it is now. "
            "For a new copy there, use `force`.",
            setting="backup",
        )

    nearest = places.nearest_existing(backup.path)
    if not nearest.is_dir() or places.is_read_only(nearest):
        raise InputError(f"Nothing can be written to {backup.path}. Choose another `backup`.", setting="backup")


def _had_checkpoint_in(run: RunFolder, backup: RunFolder) -> bool:
    """Return whether the run's events say that a checkpoint was copied to this backup."""
    if not has_progress(run):
        return False
    recorded = History(records_of(run).events).refresh().backup
    return recorded.get("folder") == str(backup.path) and recorded["step"] > 0


def _have_forked(run: RunFolder, backup: RunFolder) -> bool:
    """Return whether each of the two has a checkpoint in its history that the other lacks."""
    ours = _checkpoint_times(records_of(run).events)
    theirs = _checkpoint_times(records_of(backup).events)
    return bool(ours - theirs and theirs - ours)


def _checkpoint_times(events: Path) -> set[float]:
    if not events.exists():
        return set()
    times = set()
    with events.open("rb") as lines:
        for line in lines:
            if line.startswith(b'{"kind": "save"') and line.endswith(b"}\n"):  # A kill may have cut a line short.
                times.add(json.loads(line)["time"])
    return times
