"""Updates, on the host, the rows of a `HostTable` that a step has used. All other rows stay exactly as they are.

The problem: AdamW's moments of Gemma 4's table would take 21 GiB, and its momentum would move every row at every step.

The method: Adafactor's rule, whatever the run's optimizer, with each row as a parameter of its own. A row keeps a
running mean R of its squared gradient, over the steps in which it was used. Each column keeps a running mean C of what
is left of the squares once they are divided by R. A row then moves by

    lr * gradient / sqrt(R C),  scaled down if the root mean square of that direction is over 1.

So a rare token's row takes a step of about `lr` when it comes up, as a common one's does. The gradient counts in the
joint norm, and is clipped, skipped on overflow and summed over the ranks as any other.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.tensor_files import Spec, spec_bytes
from nbmem.memory.torch_compat import on_host
from nbmem.seeds import seed_for
from nbmem.techniques.clipping import Clipper
from nbmem.techniques.host_tables import SLICE_SIZE, HostTable, RowGradient, row_slices
from nbmem.techniques.optimizers import Adafactor
from nbmem.techniques.rounding import Rounder
from nbmem.techniques.steppers import StepNumbers
from nbmem.techniques.trained import UpdateSettings

# The forecast allows host RAM for the gradient of this many different rows in one step.
USED_ROWS = 2**14


def state_specs(shape: torch.Size) -> dict[str, Spec]:
    """Return the dtype and shape of each tensor that is kept for a table of this shape. All start at zero."""
    rows, columns = shape
    return {
        "steps": (torch.float32, ()),
        "uses": (torch.float32, (rows,)),
        "rows": (torch.float32, (rows,)),
        "columns": (torch.float32, (columns,)),
    }


def state_bytes(weight: Tensor) -> int:
    """Return the size of a table's state, which is 0 if it is frozen."""
    return sum(map(spec_bytes, state_specs(weight.shape).values())) if weight.requires_grad else 0


def gradient_bytes(weight: Tensor) -> int:
    """Return an allowance for a table's gradient, of which there are two while a micro-batch adds rows to it."""
    if not weight.requires_grad:
        return 0
    return 2 * torch.float32.itemsize * min(len(weight), USED_ROWS) * weight.shape[1]


@dataclass(frozen=True, eq=False)
class TrainedTable:
    """One table that trains, with its state on the host."""

    name: str
    table: HostTable
    state: dict[str, Tensor]

    @classmethod
    def start(cls, name: str, table: HostTable) -> "TrainedTable":
        specs = state_specs(table.weight.shape)
        with on_host():
            state = {key: torch.zeros(tuple(shape), dtype=dtype) for key, (dtype, shape) in specs.items()}
        return cls(name, table, state)


class RowUpdater:
    """The part of an `Updater` that serves its tables. A dry run gives them no gradients, so it does nothing there."""

    def __init__(
        self, tables: Sequence[TrainedTable], settings: UpdateSettings, clipper: Clipper, device: Device
    ) -> None:
        self._tables = tables
        self._settings = settings
        self._clipper = clipper
        self._device = device
        self._scaled_norms: dict[TrainedTable, float] = {}  # Of this step's gradients, with the loss scale.
        self._rounders: dict[TrainedTable, Rounder] = {}

    @property
    def has_gradients(self) -> bool:
        return any(trained.table.gradient for trained in self._tables)

    def measure(self, unscale: Tensor | float) -> dict[str, Tensor]:
        """Sum the gradients over the ranks, and return their norms on the device. Call it once, before `update`."""
        norms = {}
        for trained in self._tables:
            gradient = trained.table.gradient
            if gradient:
                with on_host():
                    self._sum_over_ranks(gradient)
                    # By rows first, because a CPU's fp32 sum of very many numbers is inexact.
                    norm = self._scaled_norms[trained] = gradient.values.norm(dim=1).norm().item()
                norms[trained.name] = torch.full((), norm, device=self._device.place) * unscale
        return norms

    def update(self, joint_norm: Tensor | None, numbers: StepNumbers) -> None:
        """Update the used rows, and drop the gradients. With step in backward there is no `joint_norm`."""
        for trained, scaled_norm in self._scaled_norms.items():
            gradient, trained.table.gradient = trained.table.gradient, None
            assert gradient
            with on_host():
                unscale = float(numbers.unscale)
                own_norm = torch.tensor(scaled_norm * unscale)
                known_norm = own_norm if joint_norm is None else joint_norm.cpu()
                clipped_by = own_norm if self._clipper.uses_own_norm else known_norm
                scale = self._clipper.scale(clipped_by, known_norm, unscale)
                if scale.counts:
                    gradient.values.mul_(scale.factor)
                    self._update_rows(trained, gradient, numbers)
        self._scaled_norms.clear()

    def _sum_over_ranks(self, gradient: RowGradient) -> None:
        ranks = self._device.ranks
        if ranks.count > 1:
            used_anywhere = list(itertools.chain.from_iterable(ranks.gather(gradient.ids.tolist())))
            gradient.include(torch.tensor(used_anywhere))
            ranks.sum(gradient.values)

    def _update_rows(self, trained: TrainedTable, gradient: RowGradient, numbers: StepNumbers) -> None:
        ids, directions, state = gradient.ids, gradient.values, trained.state
        mean_squares = directions.norm(dim=1).square_().div_(directions.shape[1])
        is_used = mean_squares > 0  # Padding is looked up too, and has no gradient.
        if not is_used.any():
            return

        state["uses"][ids] += is_used
        row_shares = state["uses"][ids].clamp(min=1).pow_(Adafactor.DECAY_EXPONENT).mul_(is_used)
        by_row = state["rows"][ids] = state["rows"][ids].lerp_(mean_squares, row_shares)
        directions.mul_(by_row.clamp(min=Adafactor.FLOOR).rsqrt_()[:, None])

        state["steps"] += 1
        column_sums = sum(directions[rows].square().sum(0) for rows in row_slices(directions))
        state["columns"].lerp_(column_sums / is_used.sum(), state["steps"].pow(Adafactor.DECAY_EXPONENT))
        column_factors = state["columns"].clamp(min=Adafactor.FLOOR).rsqrt_()

        weight = trained.table.weight.data
        decay = 1 - numbers.lr * self._settings.weight_decay * is_used[:, None]
        seed = seed_for(self._settings.seed, numbers.steps_done, trained.name)
        for rows in row_slices(directions):
            direction = directions[rows].mul_(column_factors)
            rms = direction.norm(dim=1, keepdim=True).div_(math.sqrt(direction.shape[1]))
            stored = weight[ids[rows]]
            exact = stored.float().mul_(decay[rows]).addcdiv_(direction, rms.clamp_(min=1), value=-numbers.lr)
            if stored.dtype != torch.float32:  # An fp32 `stored` is `exact` itself.
                self._rounder(trained).round_into(stored, exact, seed + rows.start * weight.shape[1])
            weight[ids[rows]] = stored

    def _rounder(self, trained: TrainedTable) -> Rounder:
        if trained not in self._rounders:
            weight = trained.table.weight
            host = Device(replace(self._device.hardware, gpu_bytes=None))
            self._rounders[trained] = Rounder(weight.dtype, max(SLICE_SIZE, weight.shape[1]), host)
        return self._rounders[trained]
