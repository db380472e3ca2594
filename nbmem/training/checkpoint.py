"""A run's checkpoints as it writes them, takes them up again and exports them. `runs.checkpoints` finds them."""

import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.files import atomic_write, remove
from nbmem.memory.tensor_files import Spec, TensorFile, in_file_order, write_tensors
from nbmem.memory.torch_compat import on_host
from nbmem.models.family import Family, load_family
from nbmem.recipe import Recipe
from nbmem.run_plan import Plan
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import AVERAGE, BEST, OPTIMIZER, WEIGHTS, Checkpoint
from nbmem.runs.record import require_own_export
from nbmem.techniques.ema import Ema
from nbmem.training import delta
from nbmem.training.engines.whole import Engine
from nbmem.training.export import export
from nbmem.training.reporter import Reporter
from nbmem.training.weights import Weights, build_empty

SAVE_EVERY_S = 30 * 60  # Whatever `save_every` says.


def changed_by_training(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Trained weights, and buffers such as BatchNorm's statistics."""
    return {name: one for name, one in tensors.items() if one.requires_grad or not isinstance(one, nn.Parameter)}


class Saver:
    """Every rank calls it alike. The leader writes, and the others only hand over their shards."""

    def __init__(self, family: Family, plan: Plan, reporter: Reporter) -> None:
        self._family, self._plan, self._reporter = family, plan, reporter
        self._files, self._ranks, self._saved_at_s = reporter.folder, reporter.device.ranks, time.monotonic()
        saves = self._files.saves
        found = checkpoints.last_good(saves, reporter.notify) if self._ranks.is_main else None
        self.step: int = self._ranks.broadcast(found.step if found else 0)
        if self.step and not (found := found or checkpoints.verified(checkpoints.step_folder(saves, self.step))):
            raise InputError(
                f"This machine lacks the checkpoint of step {self.step}. Share {self._files.path} with it."
            )
        self.last = found  # Once another is written, only the leader has it.
        if self._ranks.is_main and not checkpoints.verified(saves / BEST):
            remove(saves / BEST)  # Torn by a kill. The validation that found it is about to be repeated.

    def files_to_load(self) -> list[Path]:
        """A download that gives way goes into the run's own folder: nothing is deleted from the user's hub cache."""
        if self.last or self._plan.gives_way != "download":
            return [self.last.weights_file] if self.last else []
        self._reporter.progress("Getting the model")
        return load_family(self._plan.recipe, self._files.downloads).model.network().weight_files()

    def take_up(self, engine: Engine, average: Ema | None) -> None:
        """Once the weights are loaded."""
        self._engine, self._average = engine, average
        if not self.last:
            return
        engine.load_state(TensorFile(self.last.folder / OPTIMIZER).read, self.last.manifest["optimizer"])
        if average:
            file = TensorFile(self.last.folder / AVERAGE)
            merged = self._base.merged(file) if self.last.is_delta else {}
            with on_host():
                for name, weight in average.weights.items():
                    weight.copy_(merged[name][1]() if name in merged else file.read(name))
        if self.last.is_delta:
            self._reporter.notify(
                f"The checkpoint of step {self.step:,} is a delta, in 4 bits. So this resume is close, and not exact."
            )

    def is_overdue(self) -> bool:
        return self._ranks.broadcast(time.monotonic() - self._saved_at_s > SAVE_EVERY_S)

    def write(self, step: int) -> None:
        """A delta for the backup comes first, so that no whole checkpoint is ever without one."""
        self._reporter.begin("Saving")
        files, as_deltas = self._files, self._plan.backs_up_deltas
        only_deltas = as_deltas and self._plan.gives_way == "model"
        if self._ranks.is_main:
            for saves in (files.saves, files.deltas):
                checkpoints.make_room(saves, keep_step=self.step)
        if as_deltas and not only_deltas:
            self._write(checkpoints.step_folder(files.deltas, step), as_delta=True)
        self.last = self._write(checkpoints.step_folder(files.saves, step), as_delta=only_deltas)
        if self._ranks.is_main:
            remove(files.downloads)  # The checkpoint has replaced them.
        self.step, self._saved_at_s = step, time.monotonic()
        self._reporter.log("save", step=step)

    def keep_if_best(self, loss: float, *, is_last: bool) -> None:
        best = self._files.saves / BEST
        if self._plan.keeps_best and self._ranks.broadcast(loss < checkpoints.best_loss(self._files.saves)):
            if not is_last:
                self._write(best, best_loss=loss)
            elif self._ranks.is_main:
                remove(best)  # The last checkpoint is the best.

    def load_best(self) -> Checkpoint | None:
        """None if that is the last one."""
        folder = self._files.saves / BEST
        if not all(self._ranks.gather(self._ranks.broadcast(folder.exists()) and folder.exists())):
            return None
        file = TensorFile((best := Checkpoint.open(folder)).weights_file)
        for name in file.specs:
            with on_host():
                value = file.read(name)
            self._engine.overwrite(self._engine.tensors[name], value)
        return best

    def export(self, result: Checkpoint | None, recipe: Recipe) -> None:
        files, gives_way = self._files, self._plan.gives_way
        self._reporter.begin("Exporting")
        if result and self._ranks.is_main:
            if gives_way:
                checkpoints.make_room(files.saves, keep_step=self.step)
            small = ["lora"] if recipe.lora else ["delta"] * (gives_way == "model")
            for format in small + ["model"] * (gives_way != "model"):
                require_own_export(files, target := files.export_path(format))
                if format == "delta":
                    files.log("export", file=target.name, step=result.step)
                export(self._family, recipe, result.result_files, target, format, result.step)
        self._reporter.log("memory", phase="exporting", **self._reporter.measure())

    @functools.cached_property
    def _base(self) -> delta.Base:
        part = self._family.model.network()
        return Weights(part, build_empty(part), self._plan.recipe).as_base()

    def _write(self, folder: Path, *, as_delta: bool = False, best_loss: float | None = None) -> Checkpoint | None:
        """`folder` appears whole or not at all. A checkpoint kept for its `best_loss` holds the weights alone."""
        engine = self._engine
        state, numbers = engine.state()
        files: dict[str, tuple[Mapping[str, Tensor], Callable[[Tensor], Tensor]]]
        files = {WEIGHTS: (changed_by_training(engine.tensors), engine.get)}
        if best_loss is None:
            files[OPTIMIZER] = state, engine.get
            if self._average:
                files[AVERAGE] = self._average.weights, Tensor.detach
        shrunk = [name for name in files if as_delta and name != OPTIMIZER]
        if not self._ranks.is_main:
            for file, (tensors, get) in files.items() if engine.in_lockstep else ():
                for name in in_file_order(delta.stored_specs(_specs(tensors)) if file in shrunk else _specs(tensors)):
                    get(tensors[name])
            return None

        def write(path: Path, tensors: Mapping[str, Tensor], get: Callable[[Tensor], Tensor]) -> str:
            writer = self._base.write_delta if path.name in shrunk else write_tensors
            return writer(
                path, _specs(tensors), lambda name: get(tensors[name]), metadata={"step": str(numbers["steps"])}
            )

        folder.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder) as partial, on_host():
            partial.mkdir()
            hashes = {name: write(partial / name, *content) for name, content in files.items()}
            manifest = {"version": checkpoints.FORMAT_VERSION, "step": numbers["steps"], "optimizer": numbers}
            checkpoints.write_manifest(partial, manifest | {"sha256": hashes, "loss": best_loss, "is_delta": as_delta})
        return Checkpoint.open(folder)


def _specs(tensors: Mapping[str, Tensor]) -> dict[str, Spec]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
