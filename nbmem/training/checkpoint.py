"""Writing a run's checkpoints. `resuming.py` loads them, and `runs/checkpoints.py` finds and prunes them.

A checkpoint appears complete or not at all, and the one before it stays until then. Tensors are written one slice at a
time, so a checkpoint needs almost no host RAM. With several ranks, all of them make the same calls: the main rank
writes, and the others only hand over their shards.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor, nn

from nbmem.files import atomic_write, remove
from nbmem.memory.tensor_files import Spec, in_file_order, write_tensors
from nbmem.memory.torch_compat import on_host
from nbmem.memory.weight_files import slices_of
from nbmem.models.family import Family
from nbmem.recipe import Recipe
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints
from nbmem.runs.base_pin import BasePin
from nbmem.runs.checkpoints import AVERAGE, BEST, OPTIMIZER, WEIGHTS, Checkpoint
from nbmem.techniques.ema import Ema
from nbmem.training import delta
from nbmem.training.engines.whole import Engine
from nbmem.training.reporter import Reporter
from nbmem.training.weights import Weights, build_empty

SAVE_EVERY_S = 30 * 60  # The longest time between two checkpoints, whatever `save_every` says.


def changed_by_training(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that a checkpoint must hold: trained weights, and buffers such as BatchNorm's statistics."""
    return {
        name: tensor for name, tensor in tensors.items() if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }


def lazy_base(family: Family, recipe: Recipe) -> Callable[[], delta.Base]:
    """Return a function that opens the base model's weights on its first call. Only deltas ever need them."""

    @functools.cache
    def open_base() -> delta.Base:
        network = family.model.network()
        return Weights(network, build_empty(network), recipe).as_base()

    return open_base


@dataclass(frozen=True)
class _Contents:
    """The tensors for one file of a checkpoint."""

    tensors: Mapping[str, Tensor]
    gather: Callable[[Tensor], Tensor]  # Gives a tensor's full value, on the host or on the device.
    as_delta: bool = False

    @property
    def specs(self) -> dict[str, Spec]:
        return {name: (tensor.dtype, tensor.shape) for name, tensor in self.tensors.items()}

    def read(self, name: str) -> Tensor:
        return self.gather(self.tensors[name])

    def slices_on_host(self, name: str) -> Iterator[Tensor]:
        tensor = self.read(name)
        for rows in slices_of(((tensor.dtype, tensor.shape), tensor.detach)):
            yield rows.cpu()


class CheckpointWriter:
    """Writes the checkpoints that the storage plan asks for: full ones, deltas for the backup, and the best weights."""

    def __init__(
        self,
        engine: Engine,
        average: Ema | None,
        open_base: Callable[[], delta.Base],
        pin: BasePin,
        storage: StoragePlan,
        reporter: Reporter,
        last: Checkpoint | None,
    ) -> None:
        self.last = last  # The newest checkpoint. After the first `write`, it is None on all but the main rank.
        self.step = last.step if last else 0  # Its step, on every rank.
        self._engine = engine
        self._average = average
        self._open_base = open_base
        self._base_header = pin.to_header()  # So that a checkpoint that is given to `nbmem merge` names its base.
        self._storage = storage
        self._reporter = reporter
        self._run = reporter.folder
        self._ranks = reporter.device.ranks
        self._written_at_s = time.monotonic()

    def is_overdue(self) -> bool:
        """Return whether `SAVE_EVERY_S` have passed since the last checkpoint, by the main rank's clock."""
        return self._ranks.broadcast(time.monotonic() - self._written_at_s > SAVE_EVERY_S)

    def write(self, step: int) -> None:
        """Write the checkpoint of `step`. The one before it stays, and all older ones are deleted first."""
        self._reporter.begin("Saving")
        if self._ranks.is_main:
            checkpoints.make_room(self._run.saves, keep_step=self.step)
            checkpoints.make_room(self._run.deltas, keep_step=self.step)
        only_deltas = self._storage.keeps_only_deltas
        if self._storage.backs_up_deltas and not only_deltas:
            # The backup's delta comes first, so that no full checkpoint is ever without one.
            self._write_state(checkpoints.step_folder(self._run.deltas, step), as_delta=True)
        self.last = self._write_state(checkpoints.step_folder(self._run.saves, step), as_delta=only_deltas)
        if self._ranks.is_main:
            remove(self._run.downloads)  # The checkpoint has replaced the base weights, if they were put there.
        self.step = step
        self._written_at_s = time.monotonic()
        self._reporter.log("save", step=step)

    def keep_if_best(self, loss: float, *, is_last: bool) -> None:
        """Keep the current weights as the best checkpoint, if no earlier validation loss was as low as `loss`."""
        if not self._storage.keeps_best:
            return
        if not self._ranks.broadcast(loss < checkpoints.best_loss(self._run.saves)):
            return
        folder = self._run.saves / BEST
        if not is_last:
            _, counters = self._engine.state()
            weights = _Contents(changed_by_training(self._engine.tensors), self._engine.peek)
            self._write_folder(folder, {WEIGHTS: weights}, counters, best_loss=loss)
        elif self._ranks.is_main:
            checkpoints.delete(folder)  # The last checkpoint is the best, so a second copy would add nothing.

    def _write_state(self, folder: Path, as_delta: bool) -> Checkpoint | None:
        """Write all that a resume needs: the trained weights, the optimizer's state and the moving average."""
        optimizer_state, counters = self._engine.state()
        files = {
            WEIGHTS: _Contents(changed_by_training(self._engine.tensors), self._engine.peek, as_delta),
            OPTIMIZER: _Contents(optimizer_state, self._engine.peek),
        }
        if self._average:
            files[AVERAGE] = _Contents(self._average.weights, Tensor.detach, as_delta)
        return self._write_folder(folder, files, counters, best_loss=None)

    def _write_folder(
        self, folder: Path, files: Mapping[str, _Contents], counters: Mapping, best_loss: float | None
    ) -> Checkpoint | None:
        if not self._ranks.is_main:
            self._hand_over_shards(files)
            return None
        step = counters["steps"]
        metadata = {"step": str(step)} | self._base_header
        folder.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder) as partial, on_host():
            partial.mkdir()
            hashes = {}
            for name, contents in files.items():
                file, specs = partial / name, contents.specs
                if contents.as_delta:
                    hashes[name] = self._open_base().write_delta(file, specs, contents.read, metadata=metadata)
                else:
                    hashes[name] = write_tensors(file, specs, contents.slices_on_host, metadata=metadata)
            manifest = {
                "version": checkpoints.FORMAT_VERSION,
                "step": step,
                "optimizer": counters,
                "sha256": hashes,
                "loss": best_loss,
                "is_delta": files[WEIGHTS].as_delta,
            }
            checkpoints.write_manifest(partial, manifest)
        return Checkpoint.open(folder)

    def _hand_over_shards(self, files: Mapping[str, _Contents]) -> None:
        """Take part in gathering each tensor, in the very order in which the main rank writes them."""
        if not self._engine.in_lockstep:
            return
        for contents in files.values():
            specs = delta.stored_specs(contents.specs) if contents.as_delta else contents.specs
            for name in in_file_order(specs):
                contents.read(name)
