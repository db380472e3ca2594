"""Trains a run against forgetting, and reports how much it has forgotten all the same.

Each step adds `replay` times its batch size to a count of general rows. Every few steps those rows make a batch of
their own, with an update of its own that lowers their KL from the base (models/replay.py). They do not join the task's
batch, for three reasons:

- Memory. More rows would raise the peak. A second micro-batch would keep every gradient, and undo step in backward.
- Balance. Each update is clipped on its own, so neither gradient can drown the other, whatever the scale of its loss.
- Every task keeps its own batches, and the loss that it logs is its own.

Which rows follow which step depends only on the recipe, so there is no state to save.
"""

import math
import random
from dataclasses import dataclass
from typing import Self

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import remove
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.recipe import Decided
from nbmem.run_plan import Plan
from nbmem.seeds import seed_for
from nbmem.training.general_set import GeneralSet, has_general_inputs
from nbmem.training.reporter import Reporter
from nbmem.training.trainer import Trainer
from nbmem.units import HOUR_S

STEPS_BETWEEN_UPDATES = 4  # Fewer would cost more updates. After many more, the model would have moved too far.
# Writing a text costs about as much as replaying it once, so each is replayed twice, or in a long run more often.
USES_OF_A_WRITTEN_ROW = 2
ALWAYS_NEW_ROWS = 64
MOST_WRITTEN_ROWS = 496
MOST_GIVEN_ROWS = 1024


@dataclass(frozen=True)
class ReplaySchedule:
    """How many general rows an update has, and after which steps there is one."""

    rows: int
    every: int
    seed: int

    @classmethod
    def of(cls, recipe: Decided) -> Self:
        """Return the schedule of a recipe whose `replay` is above 0. An update has at most a batch of rows."""
        rows_per_step = recipe.replay * recipe.batch_size
        every = min(STEPS_BETWEEN_UPDATES, math.floor(1 / recipe.replay))
        if rows_per_step * every < 1:
            every = round(1 / rows_per_step)
        return cls(max(1, round(rows_per_step * every)), every, recipe.seed)

    def updates(self, steps: int) -> int:
        """Return how many updates have followed so many steps. The first comes halfway through its period."""
        return (steps + self.every // 2) // self.every

    def set_size(self, steps: int, is_given: bool) -> int:
        """Return how many rows to record for a run of so many steps: of `replay_data`, or else of written text."""
        replayed = max(1, self.updates(steps)) * self.rows
        if is_given:
            return min(replayed, MOST_GIVEN_ROWS)
        return min(replayed, max(ALWAYS_NEW_ROWS, replayed // USES_OF_A_WRITTEN_ROW), MOST_WRITTEN_ROWS)

    def indices(self, step: int, set_size: int) -> list[int]:
        """Return the rows of the update that follows this step, if one does. Each pass over the set is shuffled."""
        indices = []
        orders: dict[int, list[int]] = {}
        for drawn in range(self.updates(step - 1) * self.rows, self.updates(step) * self.rows):
            epoch, at = divmod(drawn, set_size)
            if epoch not in orders:
                orders[epoch] = random.Random(seed_for(self.seed, "replay", epoch)).sample(range(set_size), set_size)
            indices.append(orders[epoch][at])
        return indices


def steps_to_record_for(plan: Plan) -> int:
    """Return about the most steps that a run will take. With `max_hours`, its length is not settled at the start."""
    steps = plan.most_steps or plan.recipe.steps
    if plan.recipe.max_hours and plan.seconds_per_step:
        return min(steps, math.ceil(HOUR_S * plan.recipe.max_hours / plan.seconds_per_step))
    return steps


def rows_to_record(recipe: Decided, steps: int) -> int:
    """Return how many general rows a run of so many steps records for replay."""
    return ReplaySchedule.of(recipe).set_size(steps, bool(recipe.replay_data)) if recipe.replay else 0


class Replayer:
    """Does the loop's work on general inputs. For a run that has none, every method does nothing."""

    def __init__(self, family: Family, data: Dataset, recipe: Decided, steps: int, reporter: Reporter) -> None:
        """`steps` is from `steps_to_record_for`."""
        self._family = family
        self._data = data
        self._recipe = recipe
        self._reporter = reporter
        self._count = rows_to_record(recipe, steps)
        self.general: GeneralSet | None = None

    def resume(self) -> None:
        """Take up the set that the run began with. One that began without drift goes on without."""
        folder = self._reporter.folder
        self.general = GeneralSet.read(folder, self._data)
        is_on_every_rank = all(self._reporter.device.ranks.gather(self.general is not None))
        if not is_on_every_rank and self._recipe.replay:
            raise InputError(f"{folder.general} is missing, and `replay` needs it. Restore it, or use a new folder.")
        if not is_on_every_rank:
            self.general = None

    def examples_to_encode(self) -> list[Example]:
        """Return the general clips, for the cache of a frozen encoder."""
        replay = self._family.replay
        if self.general:
            return self.general.examples
        if replay is None or replay.reads != "file":
            return []
        return replay.held_out(self._data.general) + replay.to_replay(self._data.general, self._count)

    def record_base(self, trainer: Trainer) -> None:
        """Make the set of a new run, and store it."""
        reporter = self._reporter
        is_main = trainer.ranks.is_main
        if is_main:
            remove(reporter.folder.general)  # An earlier attempt in this folder may have had another model.
        if not has_general_inputs(self._family, self._recipe):
            return
        answers = bool(self._recipe.sample_share)
        self.general = GeneralSet.record(trainer, self._data, self._count, reporter.progress, answers=answers)
        if is_main:
            self.general.write(reporter.folder, self._data)
        reporter.device.release()
        reporter.log("memory", phase="sampling", **reporter.measure())

    def follow_step(self, trainer: Trainer, step: int, lr: float) -> None:
        """Take the update on general rows that is due after this step, if one is."""
        if not (self.general and self._recipe.replay):
            return
        replayed = self.general.replayed
        schedule = ReplaySchedule.of(self._recipe)
        rows = [replayed[index] for index in schedule.indices(step, len(replayed))]
        if not rows:
            return
        own_rows = rows[trainer.ranks.index :: trainer.ranks.count]
        batch = trainer.collator.for_replay(own_rows or rows[:1])
        # One update stands for several steps. That counts where the gradient is too small to be clipped.
        weight = min(schedule.every, STEPS_BETWEEN_UPDATES)
        trainer.replay_step(step, batch, lr, weight=weight, is_filler=not own_rows)

    def report(self, trainer: Trainer, step: int) -> None:
        """Log how far the trainer's weights, which are those of `step`, have drifted."""
        if not self.general:
            return
        self._reporter.begin("Measuring what was forgotten")
        if not trainer.runs_unshared_work:
            return
        try:
            drift = self.general.drift(trainer)
            answers = self.general.answers(trainer) if self._recipe.sample_share else []
        except Exception as error:  # The trained model is worth more than this measure of it.
            self._reporter.notify(f"Measuring what was forgotten failed, and the run goes on. {error}")
            return
        self._reporter.log("forgetting", step=step, drift=drift, answers=answers)
