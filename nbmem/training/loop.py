"""The one training loop, for every model: encode, load, validate, train with checkpoints, validate again, export.

Every rank runs it, and makes the same calls in the same order. Whatever a clock or a file decides, the main rank
decides for all. A run can be killed at any moment: the next start goes on from the last checkpoint and repeats what
followed it.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from nbmem.data.examples import Example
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
from nbmem.training import resuming, sessions
from nbmem.training.build import build_frozen_as_asked, cached_encoders
from nbmem.training.checkpoint import CheckpointWriter, lazy_base
from nbmem.training.divergence import DivergenceGuard
from nbmem.training.encoding import Progress, fill_cache
from nbmem.training.evaluation import EvaluationSettings, Evaluator
from nbmem.training.loader import Collator, Schedule
from nbmem.training.pacing import STEP_DEPENDENT_SETTINGS, Clock, Durations
from nbmem.training.references import ReferencePass
from nbmem.training.replay import Replayer, steps_to_record_for
from nbmem.training.reporter import Reporter, Stopped
from nbmem.training.result import export_result, fall_back_to_best
from nbmem.training.strength_trials import try_strengths
from nbmem.training.trainer import Trainer
from nbmem.units import format_seconds

FORWARD_PASSES_PER_STEP = 3  # The backward pass takes about twice as long as the forward pass.


@contextlib.contextmanager
def open_trainer(
    family: Family,
    plan: Plan,
    device: Device,
    examples: Sequence[Example],
    progress: Progress,
    saved: Sequence[Path] = (),
    trains: bool = True,
    *,
    saved_is_base: bool = False,
    validation: Sequence[Example] = (),
) -> Iterator[Trainer]:
    """Load the model, with the weights of the `saved` files over the base's, for as long as the context lasts.

    The frozen encoders first run over `examples` and leave memory, so they are never on the device beside the model.
    If the task compares with the base, that runs over them too, and first over those among them that are `validation`.
    """
    recipe = plan.recipe
    references = ReferencePass(family, recipe, device.ranks)
    if saved and not saved_is_base and references.lacks(examples):
        with open_trainer(family, plan, device, examples, progress, trains=trains, validation=validation):
            pass  # Opening the base fills them.
    model = build_frozen_as_asked(family, recipe)
    with device.counting(), device.computing(recipe.precision != "fp32"):
        progress("Getting the model", 0, 0)
        caches = [
            fill_cache(family, encoder, examples, recipe, device, progress) if is_cached else None
            for encoder, is_cached in zip(family.task.encoders(), cached_encoders(family, model, recipe), strict=True)
        ]
        progress("Loading the model", 0, 0)
        with Trainer(family, model, plan, device, Collator(family, caches), saved=saved, trains=trains) as trainer:
            references.fill(trainer, validation, progress)
            references.fill(trainer, examples, progress)
            yield trainer


def with_variants(family: Family, examples: Sequence[Example]) -> list[Example]:
    """Return the examples, each followed by its variants, such as the empty caption that guidance needs."""
    return [variant for example in examples for variant in (example, *family.task.variants(example))]


class Loop:
    """Trains a run to its end, from the last good checkpoint in `folder` if there is one."""

    def __init__(
        self,
        family: Family,
        data: Dataset,
        plan: Plan,
        budget: Budget,
        folder: RunFolder,
        should_stop: Callable[[], bool],
        ranks: ProcessGroup = ALONE,
    ) -> None:
        self.family = family
        self.data = data
        self.plan = plan
        self.folder = folder
        self.ranks = ranks
        self._recipe = plan.recipe  # With `max_hours`, its length changes as the speed is measured.
        self._device = Device(budget.hardware, limit_bytes=budget.enforced_bytes, ranks=ranks)
        self._reporter = Reporter(folder, self._device, budget, should_stop)
        self._schedule = Schedule(family, data.training, self._recipe, data.mixture)
        self._resumed_from = resuming.find_checkpoint(self._reporter)
        self._step = self._resumed_from.step if self._resumed_from else 0  # The last step that was taken.
        self._first_step = self._step + 1  # Of this start.
        self._is_out_of_patience = False
        self._requests = family.sampler.requests([], data.to_sample_from)
        self._probe_examples = family.task.probe_examples(data.training)
        self._replayer = Replayer(family, data, self._recipe, steps_to_record_for(plan), self._reporter)
        if self._resumed_from:
            self._replayer.resume()

    def run(self) -> str:
        """Train, and return the status: `finished` or `stopped`.

        After an error nothing is saved, because a step may have updated only some of the weights.
        """
        reporter = self._reporter
        examples = [
            *self._schedule.examples_used(self.plan.most_steps),
            *self.data.validation,
            *self._probe_examples,
            *self._replayer.examples_to_encode(),
            *with_variants(self.family, self._requests),
        ]
        reporter.log("from", step=self._step)
        try:
            saved = resuming.weights_to_load(self._resumed_from, self.family, self._recipe, self.plan.storage, reporter)
            references = ReferencePass(self.family, self._recipe, self.ranks)
            if self._resumed_from:
                references.read(self.folder.reference)
            with open_trainer(
                self.family,
                self.plan,
                self._device,
                examples,
                reporter.progress,
                saved,
                saved_is_base=not self._resumed_from,
                validation=self.data.validation,
            ) as trainer:
                references.write(self.folder.reference)
                self._trainer = trainer
                self._begin()
                self._train()
                self._pause_unless_time_for(lambda takes: takes.validation_s + takes.closing_s - self.plan.closing_s)
                result = self._conclude()
                self._replayer.report(trainer, result.step if result else self._step)
                if not self.plan.storage.deletes_download:
                    try_strengths(trainer, self._evaluator, self._replayer.general, result, reporter)
        except Stopped:
            return "stopped"
        export_result(self.family, self._recipe, self.plan.storage, result, self._checkpoints.step, reporter)
        return "finished"

    # Before the first step.

    def _begin(self) -> None:
        """Restore the checkpoint's optimizer state, or on a fresh start measure the base model."""
        engine = self._trainer.engine
        reporter = self._reporter
        self._average = Ema(engine.trained(), engine) if self._recipe.ema else None
        open_base = lazy_base(self.family, self._recipe)
        if self._resumed_from:
            resuming.restore_state(self._resumed_from, engine, self._average, open_base, reporter)
        self._checkpoints = CheckpointWriter(
            engine, self._average, open_base, self.family.pin(), self.plan.storage, reporter, self._resumed_from
        )
        self._tell_engine_notices()
        reporter.log("memory", phase="loading", **reporter.measure())
        if self.ranks.is_main:
            note_use(self.folder, [*self.data.files(), *self._trainer.collator.cache_folders()])
        if self._step == 0:
            self._probe_base()
            self._replayer.record_base(self._trainer)

        self._start_clock()
        self._evaluator = self._make_evaluator()
        if self._step == 0:
            if self.data.validation:
                self._evaluator.report(self._evaluator.validate(scored=True), 0)
            self._evaluator.sample(0, is_last=False)
        self._guard = DivergenceGuard(
            self._base_loss(),
            self._loss_on,
            self.data.validation,
            lr=self._recipe.lr,
            default_lr=self.family.default_lr(self._recipe),
        )

        loss = reporter.recall(lambda history: history.scores.get(self._step, {}).get("loss"))
        if self._step and loss is None and self._is_validation_due():
            self._validate()  # The run was stopped or killed between this step's checkpoint and its validation.
        elif loss is not None and 0 < self._step < self._recipe.steps:
            self._checkpoints.keep_if_best(loss, is_last=False)  # It had finished here, and is now made longer.
        self._check_patience()
        self._fit_to_max_hours()

    def _probe_base(self) -> None:
        """Let the task try the base model, and store the choices that it makes, for a resume and for the export."""
        task = self.family.task
        with self._trainer.evaluating():
            task.probe(self._trainer, self._probe_examples)
            notices = task.notices(self._trainer, self.data.validation)
        for notice in notices:
            self._reporter.notify(notice)
        if self.ranks.is_main:
            self.folder.update_plan(from_data=task.from_data)

    def _start_clock(self) -> None:
        started_at = self._reporter.recall(lambda history: history.started_at)
        steps_s = self._reporter.recall(lambda history: [step["seconds"] for step in history.steps])
        self._clock = Clock(self.plan, started_at, steps_s)
        if self._recipe.max_hours:
            self._loss_on(self._schedule.examples(1))  # A warm-up, which is not timed.
            started_s = time.monotonic()
            self._loss_on(self._schedule.examples(1))
            self._clock.note_forward_pass(time.monotonic() - started_s)

    def _make_evaluator(self) -> Evaluator:
        # Offloaded blocks are uploaded for each forward pass, so one example then takes as long as a whole batch.
        batch_size = 1 if self.plan.offload_bytes else len(self._schedule.examples(1)) / self.ranks.count
        return Evaluator(
            self._trainer,
            self._reporter,
            self._clock,
            EvaluationSettings.of(self._recipe),
            examples=self.data.validation,
            requests=self._requests,
            passes_per_step=FORWARD_PASSES_PER_STEP * batch_size,
        )

    def _base_loss(self) -> float | None:
        """Return the base model's loss: on the validation data, or where there is none on the first batch."""
        if self._step == 0 and not self.data.validation:
            return self._loss_on(self._schedule.examples(1))
        return self._reporter.recall(lambda history: history.base_loss)

    # The steps.

    def _train(self) -> None:
        # The next batch loads on a thread while this one trains. That thread is limited to one core: with a thread
        # pool of its own, there would be more threads than cores, which slows the training step down.
        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as loader:
            next_batch = None
            try:
                while self._step < self._recipe.steps and not self._is_out_of_patience:
                    self._pause_unless_time_for(lambda takes: takes.step_s)
                    started_s = time.monotonic()
                    step = self._step + 1
                    self._reporter.progress("Training")
                    batch, is_filler = (next_batch or loader.submit(self._load, step)).result()
                    next_batch = loader.submit(self._load, step + 1) if step < self._recipe.steps else None
                    self._trainer.next_batch = functools.partial(_batch_if_loaded, next_batch)
                    loss = self._take_step(step, batch, is_filler, started_s)
                    self._after_step(loss)
            except Stopped:
                self._write_checkpoint()
                raise
        self._write_checkpoint()

    def _load(self, step: int) -> tuple[Tensors, bool]:
        """Return this rank's share of a step's batch, and whether it is only a filler, whose loss is not counted."""
        examples = self._schedule.examples(step)
        batch = self._trainer.collator.for_training(examples, seed_for(self._recipe.seed, step), self.ranks)
        is_filler = self.ranks.index >= len(examples)
        return {name: self._device.pinned(tensor) for name, tensor in batch.items()}, is_filler

    def _take_step(self, step: int, batch: Tensors, is_filler: bool, started_s: float) -> float:
        """Update the weights on one batch, log the step, and return its loss."""
        lr = self._schedule.lr(step)
        loss = self._trainer.train_step(step, batch, lr, is_filler=is_filler).item()
        self._replayer.follow_step(self._trainer, step, lr)
        self._step = step
        seconds = time.monotonic() - started_s
        skipped_steps = self._trainer.engine.updater.overflows.skipped_steps
        memory = self._reporter.measure()
        self._reporter.log("step", step=step, loss=loss, lr=lr, seconds=seconds, skipped_steps=skipped_steps, **memory)
        if self._average:
            self._average.follow(step, self._recipe.steps)
        self._clock.note_step(time.monotonic() - started_s)
        self._tell_engine_notices()  # Fused layers are checked as they are first used.
        return loss

    def _tell_engine_notices(self) -> None:
        notices = self._trainer.engine.notices
        while notices:
            self._reporter.notify(notices.pop(0))

    def _after_step(self, loss: float) -> None:
        self._fit_to_max_hours()
        if self._guard.note_step(loss):
            self._check_divergence()
        if self._step % self._recipe.save_every == 0 or self._checkpoints.is_overdue():
            self._write_checkpoint()
        if self._is_validation_due():
            self._pause_unless_time_for(lambda takes: takes.validation_s + takes.extras_s)
            self._validate()

    def _pause_unless_time_for(self, work_s: Callable[[Durations], float]) -> None:
        """Raise `Stopped` if the next piece of work, a checkpoint and its backup would outlast `session_hours`."""
        session_hours = self._recipe.session_hours
        if not session_hours or self._step < self._first_step:
            return
        self._clock.note_evaluation(self._evaluator.expected_times())
        takes = self._clock.durations
        ready_to_leave_s = self._clock.elapsed_s + work_s(takes) + takes.save_s + self.plan.closing_s
        if not self.ranks.broadcast(sessions.is_over(session_hours, ready_to_leave_s)):
            return
        left = format_seconds(takes.remaining_s(self._recipe, self._step))
        self._reporter.notify(
            f"`session_hours` paused the run after step {self._step:,} of {self._recipe.steps:,}, with about {left} "
            "to go. Start it again to go on."
        )
        raise Stopped

    def _fit_to_max_hours(self) -> None:
        """With `max_hours`, set the run's length from its measured speed."""
        if not self._recipe.max_hours or self._is_out_of_patience:
            return
        self._clock.note_evaluation(self._evaluator.expected_times())
        refitted = self._clock.refitted(self._recipe, self._step)
        changes = self.ranks.broadcast({name: getattr(refitted, name) for name in ("steps", *STEP_DEPENDENT_SETTINGS)})
        recipe = self._recipe.replace(**changes).decided()
        if recipe != self._recipe:
            self._recipe = recipe
            self._schedule.recipe = recipe
            self._evaluator.settings = EvaluationSettings.of(recipe)
            if self.ranks.is_main:
                self.folder.update_planned_recipe(changes)

    def _loss_on(self, examples: Sequence[Example]) -> float:
        return self._trainer.validate(examples, scored=False, progress=lambda *_: None).scores["loss"]

    def _check_divergence(self) -> None:
        micro_batch = self._schedule.examples(self._step)[: self._trainer.batch_size]
        self._guard.check(self._step, micro_batch, self._checkpoints.step)

    def _write_checkpoint(self) -> None:
        if self._step == self._checkpoints.step:
            return
        started_s = time.monotonic()
        self._check_divergence()  # A step's loss is from before its update, which may be the one that did the harm.
        self._checkpoints.write(self._step)
        self._clock.note_save(time.monotonic() - started_s)

    def _is_validation_due(self) -> bool:
        return self._step % self._recipe.eval_every == 0 and self._step < self._recipe.steps

    def _validate(self) -> None:
        """Validate and sample in mid-run."""
        if self.data.validation:
            validation = self._evaluator.validate_in_mid_run()
            # The best weights are kept before the loss is logged, so that a kill between the two repeats both.
            self._checkpoints.keep_if_best(validation.scores["loss"], is_last=False)
            self._evaluator.report(validation, self._step)
            self._check_patience()
        if not self._is_out_of_patience:
            self._evaluator.sample(self._step, is_last=False)

    def _check_patience(self) -> None:
        if self._recipe.patience:
            without_gain = self._reporter.recall(lambda history: history.validations_without_gain)
            self._is_out_of_patience = without_gain >= self._recipe.patience

    # After the last step.

    def _conclude(self) -> Checkpoint | None:
        """Validate and sample the result, and return it: the last checkpoint, or the best where that is better."""
        evaluator = self._evaluator
        self._report_overflows()
        self._report_shortening()
        if self._average:
            self._average.replace_weights()
        if not self.data.validation:
            evaluator.sample(self._step, is_last=True)
            return self._checkpoints.last

        best = self._load_best() if self._recipe.patience else None
        step = best.step if best else self._step
        validation = evaluator.validate(scored=True)
        evaluator.report(validation, step, with_answers=True)
        if not self._recipe.patience:
            self._checkpoints.keep_if_best(validation.scores["loss"], is_last=True)
            earlier = fall_back_to_best(self._trainer.engine, evaluator, self._reporter, step)
            if earlier:
                best, validation = earlier
                step = best.step
        evaluator.sample(step, is_last=True)
        evaluator.find_worst(validation, step)
        return best or self._checkpoints.last

    def _report_overflows(self) -> None:
        """Say how many steps were skipped because their gradients overflowed. Raise if that was too many."""
        overflows = self._trainer.engine.updater.overflows
        overflows.check_finished_run()
        summary = overflows.summary()
        if summary:
            self._reporter.notify(summary)

    def _report_shortening(self) -> None:
        """Say so if `max_hours` has left the run fewer steps than it would have taken."""
        steps, most_steps = self._recipe.steps, self.plan.most_steps
        if most_steps and steps < most_steps:
            epochs = steps / self._schedule.steps_per_epoch
            self._reporter.notify(
                f"`max_hours` shortened the run from {most_steps:,} steps to {steps:,}, which are {epochs:.3g} epochs."
            )

    def _load_best(self) -> Checkpoint | None:
        """Validate the last weights, then load the best checkpoint and return it, or None if the last is the best."""
        validation = self._evaluator.validate(scored=False)
        self._evaluator.report(validation, self._step)
        self._checkpoints.keep_if_best(validation.scores["loss"], is_last=True)
        best = resuming.load_best(self._trainer.engine, self._reporter)
        step = best.step if best else self._step
        self._reporter.log("result", step=step)
        notice = f"The result is of step {step:,}, the best checkpoint that is kept."
        if self._is_out_of_patience:
            notice = f"`patience={self._recipe.patience}` ended the run at step {self._step:,}. {notice}"
        self._reporter.notify(notice)
        return best


def _batch_if_loaded(loading: Future | None) -> Tensors | None:
    """Return the batch that the loader's thread has finished, without waiting for it. Its errors are left for later."""
    if loading is None or not loading.done() or loading.exception():
        return None
    return loading.result()[0]
