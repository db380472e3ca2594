"""The one training loop: encode, load, validate, take the steps and their checkpoints, validate again, export."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from nbmem.data.examples import Example
from nbmem.errors import Diverged, InputError
from nbmem.files import remove
from nbmem.memory.budget import Budget, peak_resident_bytes, resident_bytes
from nbmem.memory.device import Device
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family, Tensors, load_family
from nbmem.recipe import Plan
from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.runs.record import require_own_export
from nbmem.seeds import seed_for
from nbmem.techniques.ema import Ema
from nbmem.training.build import build_frozen_as_asked, cached_encoders
from nbmem.training.checkpoint import restore_optimizer, write_checkpoint
from nbmem.training.encoding import Progress, fill_cache
from nbmem.training.export import export
from nbmem.training.loader import Collator, Schedule
from nbmem.training.trainer import Trainer
from nbmem.units import total_bytes

SAVE_EVERY_S = 30 * 60  # Whatever `save_every` says.
SHORTEST_RUN_S = 200  # A run that is shorter may sample for as long as one of this length.
WILD_RATIO, WILD_STEPS = 10, 5  # So many times the base model's loss, so many steps in a row, may be divergence.


class Stopped(Exception):
    """Raised only where the weights are whole."""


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
            for encoder, cached in zip(family.encoders(), cached_encoders(family, model, recipe), strict=True)
        ]
        progress("Loading the model", 0, 0)
        with Trainer(family, model, plan, device, Collator(family, caches), saved=saved, trains=trains) as trainer:
            yield trainer


def with_variants(family: Family, examples: Sequence[Example]) -> list[Example]:
    return [variant for example in examples for variant in (example, *family.variants(example))]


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
        self._recipe, self._steps = self.plan.recipe, self.plan.recipe.steps
        self._log = self.folder.log if self.ranks.leads else lambda kind, **fields: None
        self._device = Device(self.budget.hardware, limit_bytes=self.budget.enforced_bytes, ranks=self.ranks)
        self._schedule = Schedule(self.family, self.data.training, self._recipe)
        self._requests = self.family.requests([], self.data.validation)
        self._checkpoint = self._find_checkpoint()
        self._step = self._saved_step = self._checkpoint.step if self._checkpoint else 0
        self._step_s, self._saved_at_s, self._reported = self.plan.seconds_per_step, time.monotonic(), ("", 0.0)
        self._sampling_s, self._sample_s = 0.0, self._forecast_sample_s()
        self._device_peak_bytes = 0

    def run(self) -> str:
        """Returns the status: finished or stopped. After an error nothing is saved: a step may be half done."""
        examples = [*self._schedule.ever_met(), *self.data.validation, *with_variants(self.family, self._requests)]
        self._log("from", step=self._step)
        try:
            saved = [self._checkpoint.weights_file] if self._checkpoint else self._download_for_now()
            with open_trainer(self.family, self.plan, self._device, examples, self._progress, saved) as self._trainer:
                self._set_out()
                self._train()
                if self._average:
                    self._average.replace_weights()
                self._validate(with_metrics=True)
        except Stopped:
            return "stopped"
        self._export()
        return "finished"

    # The stages, in their order.

    def _find_checkpoint(self) -> checkpoints.Checkpoint | None:
        found = checkpoints.last_good(self.folder.saves, self._notify) if self.ranks.leads else None
        step = self.ranks.follow_leader(found.step if found else 0)
        if step and not (found := found or checkpoints.verified(checkpoints.step_folder(self.folder.saves, step))):
            raise InputError(f"This machine lacks the checkpoint of step {step}. Share {self.folder.path} with it.")
        return found

    def _download_for_now(self) -> list[Path]:
        """Into the run's own folder, because nothing is ever deleted from the user's hub cache."""
        if self.plan.gives_way != "download":
            return []
        self._progress("Getting the model", 0, 0)
        return load_family(self._recipe, self.folder.downloads).network().weight_files()

    def _set_out(self) -> None:
        """Takes up the checkpoint's state, or else measures the base model."""
        trainer, engine = self._trainer, self._trainer.engine
        self._average = Ema(engine.trained(), engine, self._steps) if self._recipe.ema else None
        if self._checkpoint:
            restore_optimizer(self._checkpoint, engine, self._average)
        self._log("memory", phase="loading", **self._measure())
        if not self._checkpoint:
            with trainer.evaluating():
                for remark in self.family.remarks(trainer, self.data.validation):
                    self._notify(remark)
            self._validate(with_metrics=True)
        before = History(self.folder.events).refresh().scores.get(0, {}) if self.ranks.leads else {}
        self._base_loss: float | None = self.ranks.follow_leader(before.get("loss"))  # None if it is not finite.

    def _train(self) -> None:
        wild_steps = 0
        # With a pool of threads of its own, the step's would outnumber the cores and sleep between operations.
        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as loader:
            coming = loader.submit(self._load, self._step + 1) if self._step < self._steps else None
            try:
                while coming:
                    self._progress("Training", 0, 0)
                    started_s, step, (batch, is_filler) = time.monotonic(), self._step + 1, coming.result()
                    coming = loader.submit(self._load, step + 1) if step < self._steps else None
                    lr = self._schedule.lr(step)
                    loss = self._trainer.train_step(step, batch, lr, is_filler=is_filler).item()
                    self._step, self._step_s = step, time.monotonic() - started_s
                    if self._average:
                        self._average.follow(step)
                    self._log("step", step=step, loss=loss, lr=lr, seconds=self._step_s, **self._measure())
                    wild_steps = wild_steps + 1 if self._is_wild(loss) else 0
                    if wild_steps and wild_steps % WILD_STEPS == 0:
                        self._stop_if_diverged()
                    is_overdue = self.ranks.follow_leader(time.monotonic() - self._saved_at_s > SAVE_EVERY_S)
                    if step % self._recipe.save_every == 0 or is_overdue or not coming:
                        self._write_checkpoint()
                    if step % self._recipe.eval_every == 0 and coming:
                        self._validate(with_metrics=False)
            except Stopped:
                self._write_checkpoint()
                raise

    def _export(self) -> None:
        self._log("phase", doing="Exporting", done=0, total=0)
        if self._checkpoint and self.ranks.leads:
            require_own_export(self.folder, self.folder.model)
            if self.plan.gives_way == "older save":
                checkpoints.make_room(self.folder.saves, keep=self._checkpoint)
            for format in ("lora", "model")[not self._recipe.lora :]:
                export(
                    self.family,
                    self._recipe,
                    self._checkpoint.result_files,
                    self.folder.export_path(format),
                    format,
                    self._step,
                )
            if regression := History(self.folder.events).refresh().regression:
                self._notify(regression)
        self._log("memory", phase="exporting", **self._measure())

    # Between steps.

    def _load(self, step: int) -> tuple[Tensors, bool]:
        """This rank's share of the batch, and whether that is only a filler."""
        examples = self._schedule.examples(step)
        batch = self._trainer.collator.for_training(examples, seed_for(self._recipe.seed, step), self.ranks)
        return batch, self.ranks.index >= len(examples)

    def _is_wild(self, loss: float) -> bool:
        """The floor of 1 is above all the noise of a diffusion loss, and any rise of a loss that began near 0."""
        return self._base_loss is not None and not loss < WILD_RATIO * max(self._base_loss, 1)

    def _stop_if_diverged(self) -> None:
        """Only if the loss is wild on both kinds of data: a bad batch raises one, and overfitting the other."""
        for examples in (self._schedule.examples(self._step)[: self._trainer.batch_size], self.data.validation):
            loss = self._trainer.validate(examples, scored=False, progress=lambda *_: None)["loss"]
            if not self._is_wild(loss):
                return
        lr, entry = self._recipe.lr, self.family.source.entry
        usual_lr = (entry and entry.lr) or self.family.entry.lr
        cause = (
            f"Most likely lr={lr:g} is too high, for {usual_lr:g} is usual. Lower it, in a new run."
            if lr > 2 * usual_lr
            else "The likely causes are too high an lr, clipping=off and damaged data. Mend that, in a new run."
        )
        if self._saved_step:
            cause += f" The last good checkpoint, of step {self._saved_step}, is kept for `nbmem export`."
        rise = f"from {self._base_loss:.4g} to {loss:.4g}"
        raise Diverged(f"The run diverged: by step {self._step} its validation loss went {rise}. {cause}")

    def _write_checkpoint(self) -> None:
        if self._step == self._saved_step:
            return
        self._stop_if_diverged()  # A step's loss is from before its update, which may be the one that did the harm.
        self._log("phase", doing="Saving", done=0, total=0)
        self._reported = "", 0.0
        if self.ranks.leads:
            checkpoints.make_room(self.folder.saves, keep=self._checkpoint)
        folder = checkpoints.step_folder(self.folder.saves, self._step)
        self._checkpoint = write_checkpoint(folder, self._trainer.engine, self._average)
        if self.ranks.leads:
            remove(self.folder.downloads)  # The checkpoint has replaced them.
        self._saved_step, self._saved_at_s = self._step, time.monotonic()
        self._log("save", step=self._step)

    def _validate(self, with_metrics: bool) -> None:
        """Then keeps the weights if they are the best so far, and samples if there is time."""
        metrics = self._trainer.validate(self.data.validation, scored=with_metrics, progress=self._progress)
        self._log("score", step=self._step, scores=metrics, **self._measure())
        if self.plan.keeps_best and self._step:
            self._keep_if_best(metrics["loss"])
        allowed_s = self._recipe.sample_share * max(self._steps * self._step_s, SHORTEST_RUN_S)
        is_last = self._step == self._steps
        # The samples at the end matter most, so the earlier ones leave time for them.
        if self.ranks.follow_leader(self._sampling_s + self._sample_s * (1 if is_last else 2) < allowed_s):
            self._sample()
        elif is_last and allowed_s:
            self._notify("Samples would have taken more than sample_share of the time. Get them with `nbmem sample`.")

    def _keep_if_best(self, loss: float) -> None:
        if self.ranks.follow_leader(loss < checkpoints.best_loss(self.folder.saves)):
            best = self.folder.saves / checkpoints.BEST
            if self._step < self._steps:
                write_checkpoint(best, self._trainer.engine, None, best_loss=loss)
            elif self.ranks.leads:
                remove(best)  # The last checkpoint is the best.

    def _forecast_sample_s(self) -> float:
        """A pass without gradients takes about a third of a training pass. What is offloaded travels for each."""
        examples = 1 if self.plan.offload_bytes else len(self._schedule.examples(1)) / self.ranks.count
        pass_s = self._step_s / 3 / examples
        return pass_s * self.family.passes_per_sample * len(self._requests)

    def _sample(self) -> None:
        self._progress("Sampling", 0, 0)
        started_s = time.monotonic()
        try:
            if self.ranks.leads or self._trainer.engine.in_lockstep:
                with tempfile.TemporaryDirectory() as elsewhere, self._trainer.evaluating():
                    folder = self.folder.samples if self.ranks.leads else Path(elsewhere)
                    folder.mkdir(exist_ok=True)
                    samples = self.family.sample(self._trainer, self._requests, folder / f"step-{self._step:06d}")
                self._log("samples", step=self._step, samples=[self.folder.describe(sample) for sample in samples])
        except Exception as error:  # A sample is never worth a run.
            self._notify(f"Sampling at step {self._step} failed, and training goes on. {error}")
        self._device.release()
        self._sample_s = time.monotonic() - started_s
        self._sampling_s += self._sample_s
        self._log("memory", phase="sampling", **self._measure())

    # What the run's folder is told.

    def _measure(self) -> dict:
        """Memory since the last measurement. This is also where the budget for host RAM is enforced."""
        breakdown = self._device.meter.take_peak()
        self._device_peak_bytes = max(self._device_peak_bytes, total_bytes(breakdown))
        self.budget.check_host(peak_resident_bytes(), self._device_peak_bytes)
        ranks = self.ranks.gather([breakdown, resident_bytes(), peak_resident_bytes()])
        peaks_bytes, here = [total_bytes(rank[0]) for rank in ranks], ranks[: self.ranks.local_count]
        measured = {"peak_bytes": max(peaks_bytes), "breakdown": max((rank[0] for rank in ranks), key=total_bytes)}
        measured |= {"host_bytes": sum(rank[1] for rank in here), "host_peak_bytes": sum(rank[2] for rank in here)}
        return measured | ({"rank_peak_bytes": peaks_bytes} if len(ranks) > 1 else {})

    def _progress(self, doing: str, done: int, total: int) -> None:
        if any(self.ranks.gather(self.should_stop())):
            raise Stopped
        if doing != self._reported[0] or (total and time.monotonic() - self._reported[1] > 1):
            self._reported = doing, time.monotonic()
            self._log("phase", doing=doing, done=done, total=total)

    def _notify(self, text: str) -> None:
        self._log("notice", text=text)
