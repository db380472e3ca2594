"""A read-only view of a run. Its subclass `nbmem.Run` adds the actions, such as stopping and exporting."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem import migrations, places
from nbmem.errors import InputError
from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.history import History
from nbmem.verdict import Judgement


class RunRecord:
    """A run as its folder shows it. Every property is read afresh, so one object follows a run to its end."""

    def __init__(self, folder: str | os.PathLike) -> None:
        if places.is_on_hub(folder):
            raise InputError(f"{folder} is a backup. `nbmem resume {folder}` brings the run here, even a finished one.")
        self._files = RunFolder(folder)
        self.folder = self._files.path
        places.mount_for(self.folder)
        if not self._files.events.is_file():
            raise InputError(f"{folder} holds no run: it has no events.jsonl. Give the folder that was `out`.")
        self._history = History(self._files.events)

    def __fspath__(self) -> str:
        """Return the run's folder, so that a run is taken wherever its path is, such as for `model`."""
        return str(self.folder)

    @property
    def history(self) -> History:
        """All that the run's events say."""
        return self._history.refresh()

    @property
    def forecast(self) -> Estimate | None:
        """The forecast that the run was planned with. None until it is planned."""
        plan = self._files.read_plan()
        return Estimate.from_dict(plan["estimate"]) if plan else None

    @property
    def recipe(self) -> Recipe:
        """The run's settings. Once it is planned, every `auto` is decided."""
        forecast = self.forecast
        return forecast.recipe if forecast else Recipe.load(self._files.recipe)

    @property
    def status(self) -> str:
        """`running`, `finished`, `stopped` or `failed`."""
        if self._files.is_claimed():
            return "running"
        history = self.history
        if history.is_finished:
            return "finished"
        if history.status["status"] == "running":  # The worker died before it could log anything else.
            return "failed"
        return history.status["status"]

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return len(self.history.steps)

    @property
    def losses(self) -> list[float | None]:
        """The training loss of each step. None stands for one that was not finite."""
        return [step["loss"] for step in self.history.steps]

    @property
    def peak_bytes(self) -> int:
        """The measured peak of the run's tensors on the device."""
        return self.history.peak_bytes

    @property
    def forecast_bytes(self) -> int | None:
        """What was forecast for `peak_bytes`."""
        forecast = self.forecast
        return forecast.peak_bytes if forecast else None

    @property
    def seconds_per_step(self) -> float | None:
        """The median time of the latest steps."""
        return self.history.seconds_per_step

    @property
    def before(self) -> dict[str, float] | None:
        """The base model's metrics on the validation data."""
        history = self.history
        scores = history.scores.get(0)
        return scores | {"drift": 0.0} if scores and history.forgetting else scores

    @property
    def after(self) -> dict[str, float] | None:
        """The result's metrics on the same examples, once the run has finished."""
        history = self.history
        scores = history.scores.get(history.result_step) if self.status == "finished" else None
        return scores | {"drift": history.forgetting["drift"]} if scores and history.forgetting else scores

    @property
    def verdict(self) -> str | None:
        """Whether the result is better than the base model, by what and on how many examples. None until it ends."""
        judgement = self.judgement
        return str(judgement) if judgement else None

    @property
    def judgement(self) -> Judgement | None:
        """The facts behind the `verdict`, such as its `outcome` and its `interval`."""
        history = self.history
        return history.judgement_at(history.result_step) if self.status == "finished" else None

    @property
    def answers(self) -> list[dict[str, Any]]:
        """Some validation examples, each with its `label`, and the outputs of the base and the result."""
        history = self.history
        if self.status != "finished":
            return []
        return side_by_side(history.answers.get(0, []), history.answers.get(history.result_step, []))

    @property
    def forgetting(self) -> dict[str, Any] | None:
        """The result's `drift` from the base on general text, and both models' `answers` to a few general prompts."""
        return self.history.forgetting or None

    @property
    def strengths(self) -> list[dict[str, Any]]:
        """The `scores` of the base plus a share of the change, for each `strength` that the run tried."""
        return self.history.strengths

    @property
    def worst(self) -> list[dict[str, Any]]:
        """The validation examples that the result does worst on, each with its `label` and the model's `output`."""
        return self.history.worst

    @property
    def model(self) -> Path | None:
        """The exported folder, once there is one. A backup's counts only if it has the frozen encoders too."""
        is_backup = self._files.backup_note.exists()
        is_there = has_whole_model(self._files) if is_backup else self._files.model.is_dir()
        return self._files.model if is_there else None

    @property
    def result(self) -> Path | None:
        """The run's output: a LoRA run's adapter, the model, or a delta if the disk had no room for the model."""
        adapter = self._files.export_path("lora")
        if self.recipe.lora and adapter.exists():
            return adapter
        if self.model:
            return self.model
        delta = self._files.export_path("delta")
        return delta if delta.exists() else None

    @property
    def model_step(self) -> int | None:
        """The step that the weights in `model` are from. The run may have gone on since."""
        export = Export.read(self._files.model)
        if export:
            return export.step
        return self.history.finished_step if self.model else None

    @property
    def backup(self) -> dict[str, Any] | None:
        """The backup's `folder`, last `step` and `confirmed_step`, whether it has the `model`, and any `problem`."""
        return self.history.backup or None

    @property
    def error(self) -> str | None:
        """Why the run failed, if it could say."""
        return self.history.status.get("error")


def side_by_side(before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Join two models' answers to the same examples. Each `output` becomes `before` or `after`."""
    joined = []
    for base, result in zip(before, after, strict=False):
        example = {name: value for name, value in result.items() if name != "output"}
        joined.append(example | {"before": base["output"], "after": result["output"]})
    return joined


def has_whole_model(files: RunFolder) -> bool:
    """Return whether the run's `model` folder has every file that its export wrote."""
    export = Export.read(files.model)
    if export is None:
        return files.model.is_dir()
    return all((files.model / name).exists() for name in export.files)


def require_own_export(files: RunFolder, target: Path, is_new: bool = False) -> None:
    """Raise if `target` is something that the user has put into the run's folder, which an export would replace.

    `is_new` says that the run has not begun, so that nothing there can be its own.
    """
    if not target.exists() or Export.read(target):
        return
    if not is_new and not migrations.marks_its_exports(files.first_event()):
        return
    if target.is_dir():
        is_the_users = any(target.iterdir())
    else:
        is_the_users = target.name not in History(files.events).refresh().exported_files
    if is_the_users:
        raise InputError(f"{target} was not written by nbmem, and the export would overwrite it. Move it elsewhere.")
