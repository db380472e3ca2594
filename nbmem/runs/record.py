"""What a run's folder says of it. `nbmem.Run` adds what can be done to it."""

import os
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.errors import InputError
from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.history import History


class RunRecord:
    """Every property is read afresh, so the same object follows a run to its end."""

    def __init__(self, folder: str | os.PathLike) -> None:
        if places.is_on_hub(folder):
            raise InputError(f"{folder} is a backup. `nbmem resume {folder}` brings the run here, even a finished one.")
        self._files = RunFolder(folder)
        self.folder = self._files.path
        places.mount_for(self.folder)
        if not self._files.events.is_file():
            raise InputError(f"{folder} holds no run: it has no events.jsonl. Give the folder that was `out`.")
        self._history = History(self._files.events)

    @property
    def history(self) -> History:
        return self._history.refresh()

    @property
    def forecast(self) -> Estimate | None:
        """None until the run is planned."""
        plan = self._files.read_plan()
        return Estimate.from_dict(plan["estimate"]) if plan else None

    @property
    def recipe(self) -> Recipe:
        """With every `auto` decided, once the run is planned."""
        forecast = self.forecast
        return forecast.recipe if forecast else Recipe.load(self._files.recipe)

    @property
    def status(self) -> str:
        """`running`, `finished`, `stopped` or `failed`."""
        if self._files.is_claimed():
            return "running"
        history = self.history
        status = "finished" if history.is_finished else history.status["status"]
        return "failed" if status == "running" else status

    @property
    def steps(self) -> int:
        return len(self.history.steps)

    @property
    def losses(self) -> list[float | None]:
        return [step["loss"] for step in self.history.steps]

    @property
    def peak_bytes(self) -> int:
        """Measured on the device."""
        return self.history.peak_bytes

    @property
    def forecast_bytes(self) -> int | None:
        return forecast.peak_bytes if (forecast := self.forecast) else None

    @property
    def seconds_per_step(self) -> float | None:
        return self.history.seconds_per_step

    @property
    def before(self) -> dict[str, float] | None:
        return self.history.scores.get(0)

    @property
    def after(self) -> dict[str, float] | None:
        return self.history.scores.get(self.history.result_step) if self.status == "finished" else None

    @property
    def worst(self) -> list[dict[str, Any]]:
        """The validation examples that the result does worst on, each with its `label` and the model's `output`."""
        return self.history.worst

    @property
    def model(self) -> Path | None:
        """The exported folder, once there is one. That in a backup may lack the frozen encoders, and is none then."""
        is_there = has_whole_model(self._files) if self._files.backup_note.exists() else self._files.model.is_dir()
        return self._files.model if is_there else None

    @property
    def result(self) -> Path | None:
        """What to take home: a LoRA run's adapter, the model, or a delta where the disk had no room for that."""
        adapter, delta = map(self._files.export_path, ("lora", "delta"))
        return adapter if self.recipe.lora and adapter.exists() else self.model or (delta if delta.exists() else None)

    @property
    def model_step(self) -> int | None:
        """The step that the weights in `model` are from. The run may have gone on since."""
        export = Export.read(self._files.model)
        return export.step if export else self.history.finished_step if self.model else None

    @property
    def backup(self) -> dict[str, Any] | None:
        """The copy's `folder`, its last `step` and `confirmed_step`, whether it has the `model`, and any `problem`."""
        return self.history.backup or None

    @property
    def error(self) -> str | None:
        """Why the run failed, if it could say."""
        return self.history.status.get("error")


def has_whole_model(files: RunFolder) -> bool:
    export = Export.read(files.model)
    return all((files.model / name).exists() for name in export.files) if export else files.model.is_dir()


def require_own_export(files: RunFolder, target: Path, is_new: bool = False) -> None:
    """An export replaces an earlier one, but not what the user has put into the run's folder under that name."""
    if not target.exists() or Export.read(target) or not (is_new or files.first_event().get("marks_exports")):
        return
    if any(target.iterdir()) if target.is_dir() else target.name not in History(files.events).refresh().exported_files:
        raise InputError(f"{target} was not written by nbmem, and the export would overwrite it. Move it elsewhere.")
