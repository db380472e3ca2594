"""Keeping a run's backup up to date while it trains.

A hosted notebook loses its disk when it ends, and training must not wait for a slow upload. So the run works on the
local disk, and a thread polls its event log and sends each new checkpoint to a `Remote`. That thread and the training
loop share nothing but the run's folder. A second thread renews the claim: a lease, taken when the run starts, that
keeps two machines from writing to one backup.

Invariants:

- A failed copy never ends a run. It is recorded in a `backup` event, and tried again.
- Training steps never wait for the copy; only the exit does. Training may prune a checkpoint that is being sent, and
  then a newer one is sent.
- In a `backup` event, `step` is the newest checkpoint that is fully written to the remote. `confirmed_step` is the
  newest that is known to be uploaded, which lags on Drive.
- When training returns or raises, sending its last checkpoint and its export is tried up to `LAST_TRIES` times.
- An export in the backup is always that of the newest checkpoint there.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tenacity

from nbmem import places
from nbmem.errors import InputError
from nbmem.files import NoRoom, disk_problem
from nbmem.recipe import Recipe
from nbmem.runs import checkpoints, own_files
from nbmem.runs.folder import RunFolder
from nbmem.runs.folder_backup import FolderRemote
from nbmem.runs.history import History
from nbmem.runs.hub_backup import HubRemote
from nbmem.runs.remote import CLAIM_LASTS_S, BackupState, Remote

POLL_EVERY_S = 1.0
LONGEST_PAUSE_S = 60.0  # Between two tries after a failure.
LAST_TRIES = 5  # After the run has ended.
EXTEND_CLAIM_EVERY_S = CLAIM_LASTS_S / 4
LONG_RUN_S = 30 * 60  # A shorter run costs less to repeat than a backup costs to set up.


def remote_at(address: str) -> Remote:
    """Return the `Remote` for a value of `backup`, which is a folder or hf://OWNER/NAME."""
    if places.is_on_hub(address):
        return HubRemote.at(address)
    return FolderRemote(RunFolder(address))


def require_backup_decision(recipe: Recipe, run: RunFolder, seconds: float) -> None:
    """Raise if a long run on Colab leaves `backup` unset. `seconds` is the forecast of the time that is still to go.

    Colab deletes its disk without warning. But a backup needs the user's Drive or their token, so they must choose.
    """
    has_decided = recipe.backup is not None  # "off" is a decision too.
    if has_decided or seconds < LONG_RUN_S or not places.on_colab():
        return
    on_drive = str(places.DRIVE / "MyDrive" / "nbmem" / run.path.name)
    raise InputError(
        f"This run will take about {seconds / 60:,.0f} minutes, and Colab deletes its disk when the session ends. "
        f"Set `backup` to a folder on Google Drive, such as {on_drive}, or to hf://OWNER/NAME on the Hugging Face Hub. "
        "To train without one, use `backup=off`.",
        setting="backup",
        choices={on_drive: "Keep a copy on Google Drive", "off": "Keep no copy, and lose the run if the session ends"},
    )


class Copier:
    """Sends a run's checkpoints and its export to a `Remote`, and records its progress in the run's events."""

    def __init__(self, run: RunFolder, remote: Remote) -> None:
        self._run = run
        self._remote = remote
        self._history = History(run.events).refresh()
        self._run_ended = threading.Event()
        self._copy_ended = threading.Event()
        self._step_without_room: int | None = None

        recorded = self._history.backup
        earlier = None
        if recorded.get("folder") == remote.address:  # The key is called "folder" for the Hub too.
            earlier = BackupState(remote.address, recorded["step"], recorded["confirmed_step"])
        self._state = remote.state_at_start(earlier, self._history.saved_step)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Copy in the background while the block runs. On the way out, wait for the last checkpoint and the export."""
        self._log("backup", **dataclasses.asdict(self._state))
        copying = threading.Thread(target=self._copy_until_run_ends, daemon=True)
        claiming = threading.Thread(target=self._keep_claim, daemon=True)
        copying.start()
        claiming.start()
        try:
            yield
        finally:
            self._run_ended.set()
            self._log("phase", doing="Finishing the copy", done=0, total=0)
            try:
                copying.join()
            finally:  # Even after an interrupt, the claim must not be renewed for ever.
                self._copy_ended.set()
                claiming.join()

    def _keep_claim(self) -> None:
        """Extend the claim until the copy has ended, and then release it."""
        while not self._copy_ended.wait(EXTEND_CLAIM_EVERY_S):
            with contextlib.suppress(OSError):
                self._remote.extend_claim(self._run, CLAIM_LASTS_S)
        with contextlib.suppress(OSError):
            self._remote.extend_claim(self._run, seconds=0)  # It ends at once.

    def _copy_until_run_ends(self) -> None:
        """Call `catch_up` every `POLL_EVERY_S`. A failure is retried while the run lasts, and a few times after."""
        retrying = tenacity.Retrying(
            wait=tenacity.wait_exponential(2 * POLL_EVERY_S, max=LONGEST_PAUSE_S),
            after=self._report_failure,
            retry_error_callback=lambda _: None,  # The failure is recorded already, and must not end the run.
        )
        while_training = retrying.copy(stop=tenacity.stop_when_event_set(self._run_ended), sleep=self._pause)
        at_the_end = retrying.copy(stop=tenacity.stop_after_attempt(LAST_TRIES))
        while not self._run_ended.wait(POLL_EVERY_S):
            while_training(self.catch_up, is_last=False)
        at_the_end(self.catch_up, is_last=True)

    def _pause(self, seconds: float) -> None:
        """Sleep between two tries, but wake as soon as the run ends."""
        self._run_ended.wait(seconds)

    def catch_up(self, is_last: bool) -> None:
        """Send whatever the backup lacks. With `is_last` the run has ended, so send its export too."""
        history = self._history.refresh()
        step = history.saved_step
        if not history.is_planned:  # Until then this start may still be refused, so the backup is left alone.
            return
        if step == self._step_without_room and not is_last:  # The remote is full. Wait for the next checkpoint.
            return
        try:
            self._send_checkpoint(step, is_last)
        except NoRoom as error:
            # Nothing else is sent either: it would describe a checkpoint that the backup does not have.
            self._step_without_room = step
            self._report(problem=_describe(error))
            return
        except FileNotFoundError:
            if self._history.refresh().saved_step != step:  # Training has moved on, and has pruned the checkpoint.
                return
            raise

        problem = ""
        if self._state.step:
            if is_last:
                problem = self._send_records_and_export()
            self._send_best(is_last)
        self._report(problem=problem)

    def _send_checkpoint(self, step: int, is_last: bool) -> None:
        checkpoint = self._checkpoint_to_send(step)
        if not checkpoints.exists(checkpoint) or not self._remote.needs_checkpoint(step, self._state, is_last):
            return
        has_arrived = self._remote.send_checkpoint(self._run, checkpoint, self._state)
        confirmed_step = step if has_arrived else self._state.confirmed_step
        # Any export in the backup is now out of date, so `model` becomes False.
        self._report(step=step, confirmed_step=confirmed_step, model=False, problem="")
        self._remote.after_checkpoint(self._run, self._state)

    def _checkpoint_to_send(self, step: int) -> Path:
        """Return this step's delta (its 4-bit difference from the base) if there is one, or its full checkpoint."""
        delta = checkpoints.step_folder(self._run.deltas, step)
        return delta if checkpoints.exists(delta) else checkpoints.step_folder(self._run.saves, step)

    def _send_best(self, is_last: bool) -> None:
        """Send the best checkpoint. Ignore an error that came from training replacing or deleting it meanwhile."""
        saves = self._run.saves
        before = _identities(saves / checkpoints.BEST)
        try:
            self._remote.send_best(self._run, self._state, is_last)
        except OSError:
            is_unchanged = _identities(saves / checkpoints.BEST) == before
            if is_last or (is_unchanged and checkpoints.verified(saves / checkpoints.BEST)):
                raise

    def _send_records_and_export(self) -> str:
        """Send the final recipe, plan, events and samples, and the export of a finished run.

        Return the error's message if the remote is full, and otherwise an empty string.
        """
        try:
            self._remote.send_records(self._run)
            sizes = own_files.result_sizes(self._run) if self._history.is_finished else {}
            if sizes and not self._state.model:
                self._remote.send_result(self._run, sizes, self._state)
                self._report(model=True)
                self._remote.send_records(self._run)  # So that the backup's own events say that it has the model.
        except NoRoom as error:
            return _describe(error)
        return ""

    def _report_failure(self, attempt: tenacity.RetryCallState) -> None:
        error = attempt.outcome.exception() if attempt.outcome else None
        if error:
            self._report(problem=_describe(error))

    def _report(self, **changes: Any) -> None:
        """Update the backup's state, and log a `backup` event if it has changed."""
        state = dataclasses.replace(self._state, **changes)
        if state != self._state:
            self._state = state
            self._log("backup", **dataclasses.asdict(state))

    def _log(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # The run's own disk may be the one that is full.
            self._run.log(kind, **fields)


def _identities(checkpoint: Path) -> list[int]:
    """Return numbers that change when any file of a checkpoint is replaced. Training replaces them one at a time."""
    try:
        return [(checkpoint / name).stat().st_mtime_ns for name in (checkpoints.MANIFEST, checkpoints.WEIGHTS)]
    except OSError:
        return []


def _describe(error: BaseException) -> str:
    """Return an error as a sentence without its full stop. It is never empty, as "" means success."""
    text = disk_problem(error) or getattr(error, "strerror", None) or str(error)
    return text.rstrip(".") or type(error).__name__
