"""A run, running or ended, as read from its folder."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbmem import hardware, places
from nbmem.api import client
from nbmem.errors import InputError, RunError
from nbmem.places import in_notebook
from nbmem.recipe import SETTINGS
from nbmem.runs import checkpoints, estimate
from nbmem.runs.folder import Extraction, RunFolder, Sample, read_record
from nbmem.runs.record import RunRecord

if TYPE_CHECKING:
    from nbmem.ui.comparison import Comparison

# The workers that this process started, by folder. Dropping one would close its pipe, and so stop it.
workers: dict[Path, subprocess.Popen] = {}


class Samples(list[Sample]):
    """A list that shows its pictures, sounds and texts in a notebook."""

    def _repr_html_(self) -> str:
        from nbmem.ui.markup import samples_html

        return samples_html(self)


class Estimate(estimate.Estimate):
    """A forecast for a whole run, which draws itself in a notebook. Its times are rough."""

    def _repr_html_(self) -> str:
        from nbmem.ui.markup import estimate_html

        return estimate_html(self)


class Run(RunRecord):
    """Every property is read afresh, so the same object follows a run to its end."""

    @property
    def forecast(self) -> Estimate | None:
        """None until the run is planned."""
        return Estimate(**vars(stored)) if (stored := super().forecast) else None

    @property
    def error(self) -> str | None:
        """Why the run failed."""
        return self._cause() if self.status == "failed" else None

    def confirm_backup(self) -> "Run":
        """Waits until Google Drive has uploaded everything. That unmounts it, so do it last."""
        if self.status == "running" or not self.backup:
            raise InputError("There is nothing to confirm yet. Set `backup`, and let the run stop or finish.")
        copy, step = RunFolder(self.backup["folder"]), self.backup["step"]
        if not places.is_on_drive(copy.path) or places.is_on_drive(self.folder):
            return self
        if step == self.backup["confirmed_step"] and not places.mounted_drives():  # By an earlier call.
            return self
        places.mount_for(copy.path)
        if step and not checkpoints.step_folder(copy.saves, step).exists():
            raise InputError(f"The checkpoint of step {step} is no longer in {copy.path}. Resume the run, to copy it.")
        places.flush_drive()
        self._files.log("backup", **self.backup | {"confirmed_step": step})
        return self

    def to_dict(self) -> dict[str, Any]:
        names = "status", "steps", "losses", "peak_bytes", "forecast_bytes", "seconds_per_step", "before", "after"
        values = {"recipe": self.recipe.to_dict()} | {name: getattr(self, name) for name in names}
        host_peak_bytes = self.history.host_peak_bytes
        return values | {
            "host_peak_bytes": host_peak_bytes,
            "model": self.model and str(self.model),
            "model_step": self.model_step,
            "result": self.result and str(self.result),
            "worst": self.worst,
            "error": self.error,
            "backup": self.backup,
        }

    def watch(self) -> "Run":
        """Shows the run until it ends. An interrupt saves and stops it, and a second one kills it."""
        with contextlib.ExitStack() as shown:
            refresh: Callable[[], None] = _show_nothing
            try:
                refresh = shown.enter_context(self._view())
                self._wait(refresh)
            except KeyboardInterrupt:
                try:
                    places.skip_waiting_cells()
                    self.stop(wait=False)
                    self._wait(refresh)
                except KeyboardInterrupt:
                    self._kill()
                    raise
        last = self.history.status
        # A start that is refused leaves a finished run finished, and is still an error to whoever asked for it.
        if self.status == "failed" or (self.folder in workers and last["status"] in ("failed", "running")):
            raise (InputError if last.get("is_input_error") else RunError)(self._cause())
        return self

    def stop(self, wait: bool = True) -> "Run":
        """The step in progress ends, and is saved."""
        if self._files.is_claimed():
            self._files.stop_request.touch()
        if wait:
            self._wait(_show_nothing)
        return self

    def sample(self, *inputs: str | os.PathLike) -> Samples:
        """Tries the result so far on files or prompts, whichever the model takes, or with none on the usual ones."""
        return self._sample(inputs, lambda _: None)

    def _sample(self, inputs: Sequence[str | os.PathLike], on_progress: Callable[[str], None]) -> Samples:
        client.chatter.close()
        asked = {"folder": self.folder, "asked": list(map(str, inputs)), "hardware": self._device()}
        answers = client.ask_once("sample", on_progress=on_progress, **asked)
        return Samples(Sample(**answer) for answer in answers)

    def _chat(self, messages: list[dict[str, str]]) -> str:
        """The next answer. With no messages the chat is over, and the model gives its memory back."""
        if not messages:
            client.chatter.close()
            return ""
        return client.chatter.ask(
            "chat", folder=self.folder, conversation=json.dumps(messages), hardware=self._device()
        )

    def _device(self) -> hardware.Hardware:
        if self.status == "running":
            raise InputError("The run is using the device. Stop it first, or look in its samples folder.")
        return hardware.find("here", self.folder)

    def export(
        self,
        to: str | os.PathLike | None = None,
        *,
        save: int | str = "result",
        format: str = "model",
        rank: int | None = None,
    ) -> Path:
        """Writes a kept checkpoint, by its step or as `last`, `best` or `result`, here or to a new path.

        The format `lora` gives a full fine-tune's nearest adapter of this `rank`, and prints what that keeps.
        """
        if to is not None and os.path.lexists(Path(to).expanduser()):
            raise InputError(f"{to} exists already. Name a new path, so that nothing is overwritten.")
        asked = {"save": str(save), "format": format, "rank": SETTINGS["lora"].read("rank", rank)}
        if extracts := format == "lora" and not self.recipe.lora:
            client.chatter.close()
            asked |= {} if self.status == "running" else {"hardware": self._device()}
        target = Path(to).expanduser().absolute() if to else None
        path = Path(client.ask_once("export", folder=self.folder, to=target, **asked))
        if extracts:
            unmeasured = "What the adapter keeps is not measured: that needs the run's data, and the run to have ended."
            print(read_record(Extraction, path / Extraction.NAME) or unmeasured, file=sys.stderr)
        return path

    def upload(self, to: str, *, public: bool = False) -> str:
        """Sends the model, with a model card, to a repository on the Hugging Face Hub. Returns its address."""
        from nbmem.api.upload import upload

        return upload(self, to, public)

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.status} at step {self.steps}>"

    def _cause(self) -> str:
        worker, saved_step = workers.get(self.folder), self.history.saved_step
        if "error" in self.history.status:
            cause = self.history.status["error"]
        elif worker and places.is_read_only(self.folder):
            cause = "The run's disk has become read-only. Mend it, or resume, which goes on in another folder."
        elif self.history.pid and self.recipe.gpus > 1:
            cause = f"Rank 0: {client.cause_of_death(-signal.SIGKILL)}"  # Any other rank's end it would have reported.
        else:
            cause = client.cause_of_death(worker.wait() if worker else None)
        if saved_step and not self.history.status.get("has_diverged"):  # Or resuming would lead to the same end.
            cause += f" The checkpoint of step {saved_step} is kept, and resuming goes on from it."
        return cause

    def _view(self) -> AbstractContextManager[Callable[[], None]]:
        if not in_notebook():
            from nbmem.ui.terminal import progress_bar

            return progress_bar(self)
        from nbmem.ui.live import live_view

        return live_view(self, self._sample, self._chat)

    def _wait(self, meanwhile: Callable[[], None]) -> None:
        while self._files.is_claimed():
            meanwhile()
            time.sleep(0.2)
        if worker := workers.get(self.folder):
            worker.wait()
        meanwhile()

    def _kill(self) -> None:
        worker = workers.get(self.folder)
        if self._files.is_claimed() and (pid := worker.pid if worker else self.history.pid):
            os.kill(pid, signal.SIGKILL)
            self._wait(_show_nothing)
            self._files.log("status", status="stopped")


def compare(*runs: Run | str | os.PathLike) -> "Comparison":
    """Runs, or their folders, side by side: the settings that differ, curves, metrics, samples, memory and time."""
    from nbmem.ui.comparison import Comparison

    opened = (run if isinstance(run, Run) else Run(run) for run in runs)
    if len(distinct := list({run.folder.resolve(): run for run in opened}.values())) < 2:
        raise InputError("There is nothing to compare. Name two or more different runs.")
    return Comparison(distinct)


def _show_nothing() -> None:
    pass
