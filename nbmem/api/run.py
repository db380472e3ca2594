"""A run, running or ended, as read from its folder."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbmem import hardware, places, questions
from nbmem.api import client, predictions
from nbmem.api.evaluation import Evaluation, MetricLike, evaluation_from, read_metrics
from nbmem.errors import InputError, error_from
from nbmem.metrics import METRICS
from nbmem.places import in_notebook
from nbmem.recipe import SETTINGS, Recipe
from nbmem.runs import checkpoints, estimate
from nbmem.runs.folder import Extraction, RunFolder, Sample, read_record
from nbmem.runs.record import RunRecord
from nbmem.training.formats import STRENGTH, formats_for
from nbmem.ui.terminal import status_line

if TYPE_CHECKING:
    from nbmem.ui.comparison import Comparison

POLL_EVERY_S = 0.2

# The workers that this process started, by folder. Dropping one would close its pipe, and so stop its run.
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
    """A run, training or ended, and what can be done with it.

    Every property is read afresh from the run's folder, so one object follows a run to its end.
    """

    @property
    def forecast(self) -> Estimate | None:
        """The forecast that the run was planned with. None until it is planned."""
        stored = super().forecast
        return Estimate(**vars(stored)) if stored else None

    @property
    def error(self) -> str | None:
        """Why the run failed."""
        return self._cause() if self.status == "failed" else None

    def to_dict(self) -> dict[str, Any]:
        """Return the run's summary, as `--json` prints it."""
        judgement = self.judgement
        return {
            "verdict": self.verdict,
            "judgement": judgement.to_dict() if judgement else None,
            "recipe": self.recipe.to_dict(),
            "status": self.status,
            "steps": self.steps,
            "losses": self.losses,
            "peak_bytes": self.peak_bytes,
            "forecast_bytes": self.forecast_bytes,
            "seconds_per_step": self.seconds_per_step,
            "before": self.before,
            "after": self.after,
            "host_peak_bytes": self.history.host_peak_bytes,
            "model": str(self.model) if self.model else None,
            "model_step": self.model_step,
            "result": str(self.result) if self.result else None,
            "answers": self.answers,
            "forgetting": self.forgetting,
            "strengths": self.strengths,
            "worst": self.worst,
            "error": self.error,
            "backup": self.backup,
        }

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.status} at step {self.steps}>"

    # While it trains.

    def watch(self) -> "Run":
        """Show the run until it ends, and raise if it fails. An interrupt saves and stops it, and a second kills it."""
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
        our_start_failed = self.folder in workers and last["status"] in ("failed", "running")
        if self.status == "failed" or our_start_failed:
            raise error_from(last | {"error": self._cause()})
        return self

    def stop(self, wait: bool = True) -> "Run":
        """Let the step in progress end, write a checkpoint, and stop."""
        if self._files.is_claimed():
            self._files.stop_request.touch()
        if wait:
            self._wait(_show_nothing)
        return self

    def _view(self) -> AbstractContextManager[Callable[[], None]]:
        """Return a context that shows the run, and gives a function that redraws it."""
        if not in_notebook():
            from nbmem.ui.terminal import progress_bar

            return progress_bar(self)
        from nbmem.ui.live import live_view

        return live_view(self, self._sample, self._chat)

    def _wait(self, refresh: Callable[[], None]) -> None:
        while self._files.is_claimed():
            refresh()
            time.sleep(POLL_EVERY_S)
        worker = workers.get(self.folder)
        if worker:
            worker.wait()
        refresh()

    def _kill(self) -> None:
        worker = workers.get(self.folder)
        pid = worker.pid if worker else self.history.pid
        if pid and self._files.is_claimed():
            os.kill(pid, signal.SIGKILL)
            self._wait(_show_nothing)
            self._files.log("status", status="stopped")

    def _cause(self) -> str:
        """Return why the run failed: as the worker logged it, or else as far as can be told from how it ended."""
        history = self.history
        worker = workers.get(self.folder)
        if "error" in history.status:
            cause = history.status["error"]
        elif worker and places.is_read_only(self.folder):
            cause = "The run's disk has become read-only. Fix that, or resume, which goes on in another folder."
        elif history.pid and self.recipe.gpus > 1:  # Rank 0 logs any other rank's death, so it died itself.
            cause = f"Rank 0: {questions.cause_of_death(-signal.SIGKILL)}"
        else:
            cause = questions.cause_of_death(worker.wait() if worker else None)
        if history.saved_step and not history.status.get("has_diverged"):  # A diverged run would only diverge again.
            cause += f" The checkpoint of step {history.saved_step} is kept, and resuming goes on from it."
        return cause

    # Trying the result.

    def evaluate(
        self,
        data: str | os.PathLike | None = None,
        metrics: MetricLike | Iterable[MetricLike] | None = None,
        *,
        on_progress: Callable[[str], None] | None = None,
    ) -> Evaluation:
        """Score the base model and the result so far on `data`, or else on the run's validation examples.

        A metric is a name, or a function of the label and the output. The first decides the verdict. By default they
        are chosen from the data. Nothing that the run has recorded changes.
        """
        asked = read_metrics(metrics)
        built_in = [metric.name for metric in asked if metric.name in METRICS]
        arguments = {
            "data": None if data is None else Recipe(validation_data=data).validation_data,
            "metrics": built_in,
            "needs_outputs": len(built_in) < len(asked),
            "hardware": self._free_hardware(),
        }
        client.chatter.close()
        with status_line(on_progress) as show:
            return evaluation_from(
                client.ask_once("evaluate", on_progress=show, folder=self.folder, **arguments), asked
            )

    def sample(self, *inputs: str | os.PathLike, strength: float | None = None) -> Samples:
        """Try the result so far on files or prompts, whichever the model takes, or on a file of prompts.

        With none, it picks a few itself. `strength`, such as 0.7, tries the base plus that share of the change.
        """
        return self._sample(inputs, lambda _: None, strength)

    def predict(
        self,
        inputs: predictions.Inputs,
        to: str | os.PathLike | None = None,
        *,
        columns: str | Mapping[str, str] | None = None,
        encoding: str | None = None,
        strength: float | None = None,
        on_progress: Callable[[str], None] | None = None,
    ) -> predictions.Predictions:
        """Run the result so far on each file of a folder, each row of a table, or each prompt or file of a list.

        The outputs are returned, and written to the new file `to`: .csv, .tsv, .jsonl, or for speech .srt. By default
        that is a CSV in the run's folder. `columns` and `encoding` say how to read the inputs, as they do for data.
        """
        settings = {"columns": columns, "encoding": encoding, "strength": strength}
        return predictions.predict(self.folder, self._free_hardware(), inputs, to, settings, on_progress)

    def _sample(
        self, inputs: Sequence[str | os.PathLike], on_progress: Callable[[str], None], strength: float | None = None
    ) -> Samples:
        client.chatter.close()
        arguments = {"asked": [str(one) for one in inputs], "strength": STRENGTH.read("strength", strength)}
        answers = client.ask_once(
            "sample", on_progress=on_progress, folder=self.folder, hardware=self._free_hardware(), **arguments
        )
        return Samples(Sample(**answer) for answer in answers)

    def _chat(self, messages: list[dict[str, str]], strength: float | None = None) -> str:
        """Return the model's next answer. With no messages the chat is over, and the model's memory is freed."""
        if not messages:
            client.chatter.close()
            return ""
        arguments = {"conversation": json.dumps(messages), "strength": STRENGTH.read("strength", strength)}
        return client.chatter.ask("chat", folder=self.folder, hardware=self._free_hardware(), **arguments)

    def _free_hardware(self) -> hardware.Hardware:
        """Return this machine, or raise while the run is using it."""
        if self.status == "running":
            raise InputError("The run is using the device. Stop it first, or look in its samples folder.")
        return hardware.find("here", self.folder)

    # Keeping the result.

    @property
    def formats(self) -> dict[str, str]:
        """The formats that `export` can write for this run, each with a line on what it is and where it loads."""
        return {name: one.help for name, one in formats_for(self.recipe).items()}

    def export(
        self,
        to: str | os.PathLike | None = None,
        *,
        save: int | str = "result",
        format: str = "model",
        rank: int | None = None,
        strength: float | None = None,
    ) -> Path:
        """Write a kept checkpoint for other libraries to load, into the run's folder or to the new path `to`.

        `save` is the checkpoint's step, or `last`, `best` or `result`. From a full fine-tune, the format `lora`
        extracts the nearest adapter of this `rank`, and prints how much of the fall in validation loss it keeps.
        `strength`, such as 0.7, writes the base plus that share of the change, and never over the run's own result.
        """
        target = None if to is None else Path(to).expanduser().absolute()
        if target and os.path.lexists(target):
            raise InputError(f"{to} exists already. Name a new path, so that nothing is overwritten.")
        arguments = {"save": str(save), "format": format, "rank": SETTINGS["lora"].read("rank", rank)}
        arguments["strength"] = STRENGTH.read("strength", strength)
        extracts_adapter = format == "lora" and not self.recipe.lora
        if extracts_adapter and self.status != "running":  # Validating the adapter needs the device.
            client.chatter.close()
            arguments["hardware"] = self._free_hardware()
        notify = functools.partial(print, file=sys.stderr)
        path = Path(client.ask_once("export", on_progress=notify, folder=self.folder, to=target, **arguments))
        if extracts_adapter:
            unmeasured = "What the adapter keeps is not measured: that needs the run's data, and the run to have ended."
            print(read_record(Extraction, path / Extraction.NAME) or unmeasured, file=sys.stderr)
        return path

    def upload(self, to: str, *, public: bool = False, force: bool = False) -> str:
        """Send the result, with a model card, to a repository on the Hugging Face Hub. Return its address.

        `public` makes a new repository public, or allows one that is. `force` replaces files that nbmem did not upload.
        """
        from nbmem.api.upload import upload

        return upload(self, to, public, force)

    def confirm_backup(self) -> "Run":
        """Wait until Google Drive has uploaded the backup. That unmounts Drive, so call it last."""
        backup = self.backup
        if self.status == "running" or not backup:
            raise InputError("There is nothing to confirm yet. Set `backup`, and let the run stop or finish.")
        copy = RunFolder(backup["folder"])
        step = backup["step"]
        if not places.is_on_drive(copy.path) or places.is_on_drive(self.folder):
            return self
        if step == backup["confirmed_step"] and not places.mounted_drives():  # An earlier call has done it.
            return self
        places.mount_for(copy.path)
        if step and not checkpoints.step_folder(copy.saves, step).exists():
            raise InputError(f"The checkpoint of step {step} is no longer in {copy.path}. Resume the run, to copy it.")
        places.flush_drive()
        self._files.log("backup", **backup | {"confirmed_step": step})
        return self


def compare(*runs: Run | str | os.PathLike) -> "Comparison":
    """Show runs, or their folders, side by side: the settings that differ, curves, metrics, samples and costs."""
    from nbmem.ui.comparison import Comparison

    opened = [run if isinstance(run, Run) else Run(run) for run in runs]
    distinct = list({run.folder.resolve(): run for run in opened}.values())
    if len(distinct) < 2:
        raise InputError("There is nothing to compare. Name two or more different runs.")
    return Comparison(distinct)


def _show_nothing() -> None:
    pass
