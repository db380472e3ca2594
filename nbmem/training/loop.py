"""The one training loop: encode, load, validate, take the steps and their checkpoints, validate again, export."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from nbmem.data.examples import Example
from nbmem.errors import Diverged
from nbmem.memory.budget import Budget
from nbmem.memory.device import Device
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.run_plan import Plan
from nbmem.runs.cache import note_use
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.folder import RunFolder
from nbmem.seeds import seed_for
from nbmem.techniques.ema import Ema
from nbmem.training.build import build_frozen_as_asked, cached_encoders
from nbmem.training.checkpoint import Saver
from nbmem.training.encoding import Progress, fill_cache
from nbmem.training.evaluation import Evaluator
from nbmem.training.loader import Collator, Schedule
from nbmem.training.pacing import FOLLOW_THE_LENGTH, Clock
from nbmem.training.reporter import Reporter, Stopped
from nbmem.training.trainer import Trainer

WILD_RATIO, WILD_STEPS = 10, 5  # So many times the base model's loss, so many steps in a row, may be divergence.


@contextlib.contextmanager
def open_trainer(
    family: Family,
    plan: Plan,
    device: Device,
    examples: Sequence[Example],
    progress: Progress,
    saved: Sequence[Path] = (),
    trains: bool = True,
) -> Iterator[Trainer]:
    """Caches the encoders' outputs for these examples, and only then loads the model."""
    recipe = plan.recipe
    model = build_frozen_as_asked(family, recipe)
    with device.counting(), device.computing(recipe.precision != "fp32"):
        progress("Getting the model", 0, 0)
        caches = [
            fill_cache(family, encoder, examples, recipe, device, progress) if cached else None
            for encoder, cached in zip(family.task.encoders(), cached_encoders(family, model, recipe), strict=True)
        ]
        progress("Loading the model", 0, 0)
        with Trainer(family, model, plan, device, Collator(family, caches), saved=saved, trains=trains) as trainer:
            yield trainer


def with_variants(family: Family, examples: Sequence[Example]) -> list[Example]:
    return [variant for example in examples for variant in (example, *family.task.variants(example))]


@dataclasses.dataclass
class Loop:
    """Goes on from the last good checkpoint in `folder`, if there is one. Only the leading rank writes there."""

    family: Family
    data: Dataset
    plan: Plan
    budget: Budget
    folder: RunFolder
    should_stop: Callable[[], bool]
    ranks: ProcessGroup = ALONE

    def __post_init__(self) -> None:
        self._recipe = self.plan.recipe
        self._device = Device(self.budget.hardware, limit_bytes=self.budget.enforced_bytes, ranks=self.ranks)
        self._reporter = Reporter(self.folder, self._device, self.budget, self.should_stop)
        self._schedule = Schedule(self.family, self.data.training, self._recipe)
        self._saver = Saver(self.family, self.plan, self._reporter)
        self._step, self._is_out_of_patience = self._saver.step, False

    def run(self) -> str:
        """Returns the status: finished or stopped. After an error nothing is saved: a step may be half done."""
        requests, reporter = self.family.sampler.requests([], self.data.validation), self._reporter
        examples = [
            *self._schedule.examples_used(self.plan.most_steps),
            *self.data.validation,
            *with_variants(self.family, requests),
        ]
        reporter.log("from", step=self._step)
        try:
            saved = self._saver.files_to_load()
            with open_trainer(
                self.family, self.plan, self._device, examples, reporter.progress, saved
            ) as self._trainer:
                self._set_out()
                self._train()
                result = self._conclude()
        except Stopped:
            return "stopped"
        self._saver.export(result, self._recipe)
        if remark := reporter.recall(lambda history: history.regression):
            reporter.notify(remark)
        return "finished"

    # The stages, in their order.

    def _set_out(self) -> None:
        """Takes up the checkpoint's state, or else measures the base model."""
        trainer, reporter = self._trainer, self._reporter
        self._average = Ema(trainer.engine.trained(), trainer.engine) if self._recipe.ema else None
        self._saver.take_up(trainer.engine, self._average)
        for notice in trainer.engine.notices:
            reporter.notify(notice)
        reporter.log("memory", phase="loading", **reporter.measure())
        if self.ranks.is_main:
            note_use(self.folder, [*self.data.files(), *trainer.collator.cache_folders()])
        self._start_clock()
        # A pass without gradients takes about a third of a training pass. What is offloaded travels for each.
        examples = 1 if self.plan.offload_bytes else len(self._schedule.examples(1)) / self.ranks.count
        self._evaluator = Evaluator(trainer, self.data.validation, reporter, self._clock, 3 * examples)
        if not self._step:
            with trainer.evaluating():
                for remark in self.family.task.notices(trainer, self.data.validation):
                    reporter.notify(remark)
            self._evaluator.report(self._evaluator.validate(scored=True), 0)
            self._evaluator.sample(0, self._recipe, is_last=False)
        losses = dict(reporter.recall(lambda history: list(history.validation_losses.items())))
        self._base_loss = losses.get(0)  # None if it is not finite.
        if self._step not in losses and self._is_validation_due():  # It was stopped or killed just before.
            self._validate()
        self._check_patience()
        self._keep_time()

    def _start_clock(self) -> None:
        times = self._reporter.recall(lambda history: (history.started_at, [one["seconds"] for one in history.steps]))
        self._clock = Clock(self.plan, *times)
        if self._recipe.max_hours:
            for _ in range(2):  # The first also warms things up.
                started_s = time.monotonic()
                self._trainer.validate(self._schedule.examples(1), scored=False, progress=lambda *_: None)
            check_s = time.monotonic() - started_s
            if not self._step:
                self._clock.durations.step_s = 3 * check_s
            self._clock.durations.save_s += check_s  # Each checkpoint begins with this check, for divergence.

    def _train(self) -> None:
        wild_steps, reporter = 0, self._reporter
        # With a pool of threads of its own, the step's would outnumber the cores and sleep between operations.
        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as loader:
            coming = None
            try:
                while not self._is_over():
                    started_s, step = time.monotonic(), self._step + 1
                    reporter.progress("Training")
                    batch, is_filler = (coming or loader.submit(self._load, step)).result()
                    coming = loader.submit(self._load, step + 1) if step < self._recipe.steps else None
                    lr = self._schedule.lr(step)
                    loss = self._trainer.train_step(step, batch, lr, is_filler=is_filler).item()
                    self._step, step_s = step, time.monotonic() - started_s
                    reporter.log("step", step=step, loss=loss, lr=lr, seconds=step_s, **reporter.measure())
                    self._clock.bound_guess(step_s)
                    self._keep_time()
                    if self._average:
                        self._average.follow(step, self._recipe.steps)
                    self._clock.count_step(time.monotonic() - started_s)
                    wild_steps = wild_steps + 1 if self._is_wild(loss) else 0
                    if wild_steps and wild_steps % WILD_STEPS == 0:
                        self._stop_if_diverged()
                    if step % self._recipe.save_every == 0 or self._saver.is_overdue():
                        self._write_checkpoint()
                    if self._is_validation_due():
                        self._validate()
            except Stopped:
                self._write_checkpoint()
                raise
        self._write_checkpoint()

    def _conclude(self) -> Checkpoint | None:
        """Validates the result, and gives it: the last checkpoint or, with `patience`, the best."""
        evaluator, result, step = self._evaluator, self._saver.last, self._step
        if self._average:
            self._average.replace_weights()
        if self._recipe.patience:
            evaluator.report(validation := evaluator.validate(scored=False), step)
            self._saver.keep_if_best(validation.scores["loss"], is_last=True)
            if best := self._saver.load_best():
                result, step = best, best.step
            ending = (
                f"patience={self._recipe.patience} ended the run at step {self._step:,}. " * self._is_out_of_patience
            )
            self._reporter.log("result", step=step)
            self._reporter.notify(f"{ending}The result is of step {step:,}, the best checkpoint that is kept.")
        validation = evaluator.validate(scored=True)
        if not self._recipe.patience:
            self._saver.keep_if_best(validation.scores["loss"], is_last=True)
        evaluator.report(validation, step)
        evaluator.sample(step, self._recipe, is_last=True)
        evaluator.find_worst(validation, step, self._recipe)
        return result

    # Between steps.

    def _load(self, step: int) -> tuple[Tensors, bool]:
        """This rank's share of the batch, and whether that is only a filler."""
        examples = self._schedule.examples(step)
        batch = self._trainer.collator.for_training(examples, seed_for(self._recipe.seed, step), self.ranks)
        return {name: self._device.pinned(tensor) for name, tensor in batch.items()}, self.ranks.index >= len(examples)

    def _is_over(self) -> bool:
        return self._step >= self._recipe.steps or self._is_out_of_patience

    def _keep_time(self) -> None:
        if not self._recipe.max_hours or self._is_out_of_patience:
            return
        self._evaluator.reserve_time(self._recipe)
        sized = self._clock.sized(self._recipe, self._step)
        changes = self.ranks.broadcast({name: getattr(sized, name) for name in ("steps", *FOLLOW_THE_LENGTH)})
        if (recipe := self._recipe.replace(**changes).decided()) != self._recipe:
            self._recipe = self._schedule.recipe = recipe
            if self.ranks.is_main:
                self.folder.amend_plan(changes)
        if self._step == min(recipe.warmup_steps + 1, recipe.steps):
            passes = recipe.steps / self._schedule.steps_per_epoch
            self._reporter.notify(
                f"At the measured speed, the run takes {recipe.steps:,} steps within max_hours={recipe.max_hours:g}, "
                f"which are {passes:.3g} passes over the data."
            )

    def _is_wild(self, loss: float) -> bool:
        """The floor of 1 is above all the noise of a diffusion loss, and any rise of a loss that began near 0."""
        return self._base_loss is not None and not loss < WILD_RATIO * max(self._base_loss, 1)

    def _stop_if_diverged(self) -> None:
        """Only if the loss is wild on both kinds of data: a bad batch raises one, and overfitting the other."""
        for examples in (self._schedule.examples(self._step)[: self._trainer.batch_size], self.data.validation):
            loss = self._trainer.validate(examples, scored=False, progress=lambda *_: None).scores["loss"]
            if not self._is_wild(loss):
                return
        lr, default_lr = self._recipe.lr, self.family.default_lr(self._recipe)
        cause = (
            f"Most likely lr={lr:g} is too high, for {default_lr:g} is usual. Lower it, in a new run."
            if lr > 2 * default_lr
            else "The likely causes are too high an lr, clipping=off and damaged data. Mend that, in a new run."
        )
        if self._saver.step:
            cause += f" The last good checkpoint, of step {self._saver.step}, is kept for `nbmem export`."
        rise = f"from {self._base_loss:.4g} to {loss:.4g}"
        raise Diverged(f"The run diverged: by step {self._step} its validation loss went {rise}. {cause}")

    def _write_checkpoint(self) -> None:
        if self._step != self._saver.step:
            started_s = time.monotonic()
            self._stop_if_diverged()  # A step's loss is from before its update, which may be the one that did the harm.
            self._saver.write(self._step)
            self._clock.durations.save_s = time.monotonic() - started_s

    def _is_validation_due(self) -> bool:
        return self._step % self._recipe.eval_every == 0 and self._step < self._recipe.steps

    def _validate(self) -> None:
        """The best weights are kept before the loss is logged, so that a kill between the two repeats both."""
        evaluator = self._evaluator
        validation = evaluator.with_some_scored(evaluator.validate(scored=False), self._recipe)
        self._saver.keep_if_best(validation.scores["loss"], is_last=False)
        evaluator.report(validation, self._step)
        self._check_patience()
        if not self._is_out_of_patience:
            evaluator.sample(self._step, self._recipe, is_last=False)

    def _check_patience(self) -> None:
        if self._recipe.patience:
            fruitless = self._reporter.recall(lambda history: history.validations_without_gain)
            self._is_out_of_patience = fruitless >= self._recipe.patience
