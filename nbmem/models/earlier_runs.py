"""A run as the `model` of another: the new run starts from the earlier one's result."""

from pathlib import Path

from nbmem.errors import InputError
from nbmem.runs.folder import RunFolder
from nbmem.runs.record import RunRecord


def is_run(path: Path) -> bool:
    """Return whether a path is the folder of an nbmem run."""
    return bool(RunFolder(path).first_event())


def result_of(model: str, path: Path) -> Path:
    """Return the exported model of the run at `path`, which the user called `model`. Raise if it has none yet."""
    run = RunRecord(path)
    if run.recipe.model == model:
        exported = str(RunFolder(path).model)
        raise InputError(
            f"{model} is both a run's folder here and the model that this run began from. For the run's result, set "
            f"`model` to {exported}. For its base, rename the folder.",
            setting="model",
            choices={exported: "the run's result"},
        )
    if run.status == "running":
        raise InputError(f"The run in {model} is still training. Let it finish, or stop it.", setting="model")
    if not run.history.result_step:
        raise InputError(f"The run in {model} has no checkpoint to start from. Resume it first.", setting="model")
    if not run.model or run.model_step != run.history.result_step:
        raise InputError(
            f"The run in {model} has no whole model of its latest result. Make one with `nbmem export {model}`.",
            setting="model",
        )
    return run.model


def name_of(model_folder: Path) -> str:
    """Return what to call a model's folder in files that are shared: its last part, or for an export its run's."""
    if model_folder == RunFolder(model_folder.parent).model and is_run(model_folder.parent):
        return model_folder.parent.name
    return model_folder.name
