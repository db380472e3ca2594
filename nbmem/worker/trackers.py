"""Passes a run's events on to TensorBoard or Weights & Biases."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from nbmem.recipe import Recipe
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.seeds import seed_for

SEND_EVERY_S = 2
LAST_SEND_TIMEOUT_S = 120


@contextlib.contextmanager
def tracking(recipe: Recipe, files: RunFolder) -> Iterator[None]:
    """Feed the recipe's tracker for as long as the context lasts.

    A thread reads the events from the run's folder, so a slow or broken tracker never holds training up.
    """
    if recipe.tracker == "off":
        yield
        return
    ended = threading.Event()
    history = History(files.events).refresh()
    thread = threading.Thread(target=_feed, args=(recipe, files, history, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(timeout=LAST_SEND_TIMEOUT_S)


def _feed(recipe: Recipe, files: RunFolder, history: History, ended: threading.Event) -> None:
    try:
        tracker = _TensorBoard(recipe, files) if recipe.tracker == "tensorboard" else _WandB(recipe, files, history)
        # An earlier start has sent all that came before its checkpoint.
        sent_steps = history.saved_step
        sent_validations = {step for step in history.scores if step < sent_steps}
        is_last = False
        while not is_last:
            is_last = ended.wait(SEND_EVERY_S)
            for step, values in sorted(_unsent(history.refresh(), sent_steps, sent_validations).items()):
                tracker.log({name: value for name, value in values.items() if value is not None}, step)
            sent_steps = len(history.steps)
            sent_validations = set(history.scores)
        tracker.finish()
    except Exception as error:  # Whatever goes wrong with a chart, it must not end the run.
        files.log("notice", text=f"`tracker={recipe.tracker}` failed, and training goes on without it. {error}")


def _unsent(history: History, sent_steps: int, sent_validations: set[int]) -> dict[int, dict[str, Any]]:
    """Return the values that the tracker has not had yet, by their step."""
    values = {
        event["step"]: {"loss": event["loss"], "lr": event["lr"], "peak_bytes": event["peak_bytes"]}
        for event in history.steps[sent_steps:]
    }
    for step in history.scores.keys() - sent_validations:
        scores = {f"validation/{name}": score for name, score in history.scores[step].items()}
        values.setdefault(step, {}).update(scores)
    return values


class _TensorBoard:
    def __init__(self, recipe: Recipe, files: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(files.path / "tensorboard")
        self._writer.add_hparams(_settings(recipe), metric_dict={})

    def log(self, values: dict[str, Any], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()


class _WandB:
    def __init__(self, recipe: Recipe, files: RunFolder, history: History) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "nbmem"),
            dir=files.path,
            name=files.path.name,
            id=f"{seed_for(history.began_at):x}",  # The same at every start, so a resumed run goes on in its chart.
            resume="allow",
        )
        self._run.config.update(_settings(recipe), allow_val_change=True)

    def log(self, values: dict[str, Any], step: int) -> None:
        self._run.log(values, step=step)

    def finish(self) -> None:
        self._run.finish()


def _settings(recipe: Recipe) -> dict[str, str]:
    settings = recipe.to_dict()
    options = settings.pop("options")
    return {name: str(value) for name, value in (options | settings).items()}
