"""The three optimizers in plain PyTorch.

Each updates one tensor at a time, in slices that are widened to fp32, so a 16-bit weight never has a whole fp32 copy.
None waits for the device: an update that must be skipped runs all the same, with factors that make it change nothing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nbmem.memory import patches
from nbmem.memory.device import Device
from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import fused_adamw_, on_host
from nbmem.techniques import int12
from nbmem.techniques.clipping import GradientScale
from nbmem.techniques.rounding import Rounder

BETAS = 0.9, 0.999
EPSILON = 1e-8


class Scratch:
    """Room for one slice in fp32. On a CPU, asking for fresh memory each time takes longer than the arithmetic."""

    def __init__(self, size: int, device: Device) -> None:
        self._room = torch.empty(size, dtype=torch.float32, device=device.place)
        device.meter.tag(self._room, "optimizer")

    def copy(self, tensor: Tensor) -> Tensor:
        """Return an fp32 copy, which is good until the next one."""
        if tensor.numel() > len(self._room):
            return tensor.to(torch.float32, copy=True)
        return self._room[: tensor.numel()].view(tensor.shape).copy_(tensor)

    def widen(self, tensor: Tensor) -> Tensor:
        """Return the tensor itself if it is fp32, and otherwise a copy."""
        return tensor if tensor.dtype == torch.float32 else self.copy(tensor)


@dataclass(kw_only=True)
class Update:
    """One tensor's update. Optimizers see the weight and its gradient in fp32, and in slices along the first axis."""

    weight: Tensor
    codes: Tensor | None  # Where the weight is packed to int12, and holds no bytes itself.
    raw_gradient: Tensor  # Not yet multiplied by `scale`.
    scale: GradientScale
    state: dict[str, Tensor]
    step: int  # Counted from 1.
    lr: float
    weight_decay: float
    slice_size: int
    weight_scratch: Scratch
    gradient_scratch: Scratch
    rounder: Rounder | None  # None for an fp32 weight.
    seed: int  # Of the rounding noise.
    whole_size: int  # The elements of the full tensor. If that is sharded, `weight` is only this rank's rows.
    sum_over_shards: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def slices_as(self, *shape: int) -> list[slice]:
        """View the weight and its gradient in this shape, and return the slices of rows that cover them."""
        self.weight = self.weight.view(shape)
        self.raw_gradient = self.raw_gradient.reshape(shape)
        rows = max(1, self.slice_size // math.prod(self.weight.shape[1:]))
        return [slice(start, start + rows) for start in range(0, len(self.weight), rows)]

    def gradient(self, rows: slice) -> Tensor:
        """Return a scaled copy of these rows of the gradient. If the update is skipped, it is all zeros."""
        return self.gradient_scratch.copy(self.raw_gradient[rows]).mul_(self.scale.factor).nan_to_num_(0.0, 0.0, 0.0)

    @contextmanager
    def editing(self, rows: slice) -> Iterator[Tensor]:
        """Give these rows of the weight in fp32 to be changed in place, and then round them back stochastically."""
        stored = self.weight[rows]
        start = rows.start * math.prod(stored.shape[1:])
        if self.rounder is None:
            yield self.weight_scratch.widen(stored)
        elif self.codes is None:
            exact = self.weight_scratch.copy(stored)
            yield exact
            self.rounder.round_into(stored, exact, self.seed + start)
        else:
            part = slice(start, start + stored.numel())
            exact = int12.unpack(self.codes, part).view(stored.shape)
            yield exact
            int12.pack(self.codes, part, exact, self.rounder.uniform_noise(stored.numel(), self.seed + start))


class Optimizer(ABC):
    """An update rule. The engine allocates its state, so that the state can be offloaded, sharded and forecast."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @staticmethod
    @abstractmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        """Return the dtype and shape of each tensor that is kept for a weight of this shape. All start at zero."""

    @abstractmethod
    def apply(self, update: Update) -> None:
        """Change the weight and its state."""


class AdamW(Optimizer):
    """torch's fused kernel, with fp32 moments. Each weight counts its own steps, because it may skip some alone."""

    @staticmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        moment = (torch.float32, (shape.numel(),))
        return {"steps": (torch.float32, ()), "mean": moment, "mean_square": moment}

    def apply(self, update: Update) -> None:
        state = update.state
        state["steps"] += update.scale.counts
        if update.rounder is None:
            update.slice_size = update.weight.numel()  # An fp32 weight needs no copies, and so no slices.
        for rows in update.slices_as(-1):
            with update.editing(rows) as weight:
                fused_adamw_(
                    [weight],
                    [update.gradient_scratch.widen(update.raw_gradient[rows])],
                    [state["mean"][rows]],
                    [state["mean_square"][rows]],
                    [],  # The state of AMSGrad.
                    [state["steps"]],
                    lr=update.lr,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    weight_decay=update.weight_decay,
                    eps=EPSILON,
                    amsgrad=False,
                    maximize=False,
                    **update.scale.for_torchs_adamw,
                )


class AdamW8Bit(AdamW):
    """bitsandbytes' kernel, handed fp32 slices because on 16-bit weights it would round to nearest."""

    BLOCK = 256  # This many 8-bit moments share one scale.
    CODES = 256
    SMALLEST = 4096  # As in bitsandbytes, smaller tensors keep fp32 moments.

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._mean_values, self._square_values, _, _ = self.code_tables(device)

    @classmethod
    def code_tables(cls, device: Device) -> Tensor:
        """Return four rows: what each code of a mean and of a square stands for, and then their midpoints."""
        with on_host():
            tables = torch.ones(4, cls.CODES)
            if not device.dry:
                for row, signed in enumerate((True, False)):
                    tables[row] = patches.bitsandbytes().create_dynamic_map(signed=signed)
                tables[2:, :-1] = (tables[:2, :-1] + tables[:2, 1:]) / 2
        return device.upload(tables)

    @staticmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        if shape.numel() < AdamW8Bit.SMALLEST:
            return AdamW.state(shape)
        codes = (torch.uint8, (shape.numel(),))
        scales = (torch.float32, (math.ceil(shape.numel() / AdamW8Bit.BLOCK),))
        return {"mean_codes": codes, "square_codes": codes, "mean_scales": scales, "square_scales": scales}

    def apply(self, update: Update) -> None:
        if "mean" in update.state:
            super().apply(update)
            return
        for rows in update.slices_as(-1):
            with update.editing(rows) as weight:
                self._apply_to_slice(update, rows, weight)

    def _apply_to_slice(self, update: Update, rows: slice, weight: Tensor) -> None:
        """Update a copy of the weight, and keep the result unless the update is skipped: the kernel cannot skip."""
        state = update.state
        blocks = slice(rows.start // self.BLOCK, rows.stop // self.BLOCK)
        gradient = update.gradient(rows)
        moved = weight.clone()
        if not self.device.dry:
            patches.bitsandbytes().optimizer_update_8bit_blockwise(
                "adam",
                gradient,
                moved,
                state["mean_codes"][rows],
                state["square_codes"][rows],
                *BETAS,
                0.0,  # The third beta and the alpha of AdEMAMix.
                0.0,
                EPSILON,
                update.step,
                update.lr,
                self._mean_values,
                self._square_values,
                state["mean_scales"][blocks],
                state["square_scales"][blocks],
                update.weight_decay,
            )
        weight.lerp_(moved, update.scale.counts)


class Adafactor(Optimizer):
    """The rule of transformers' Adafactor with a set learning rate, without momentum or scaling by the weight.

    For a matrix it keeps running means of the squared gradient by row (R) and by column (C), and estimates each
    weight's own as R[i] C[j] / mean(R). The gradient is divided by the root of that, and the result is scaled down if
    its root mean square is over 1.

    A convolution is factored as one matrix. Factoring each little kernel would keep two thirds of a full moment.
    """

    FLOOR = 1e-30  # Added to each square, so that nothing is divided by zero.
    DECAY_EXPONENT = -0.8

    @staticmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        steps = (torch.float32, ())
        if len(shape) < 2:
            return {"steps": steps, "mean_square": (torch.float32, (shape.numel(),))}
        rows, columns = shape[0], shape[1:].numel()
        return {"steps": steps, "rows": (torch.float32, (rows,)), "columns": (torch.float32, (columns,))}

    def apply(self, update: Update) -> None:
        state = update.state
        state["steps"] += update.scale.counts
        # This step's share in the running means. It is zero if the update is skipped.
        share = state["steps"].clamp(min=1).pow_(self.DECAY_EXPONENT).mul_(update.scale.counts)
        if "mean_square" in state:
            self._apply_to_vector(update, share)
        else:
            self._apply_to_matrix(update, share)

    def _apply_to_vector(self, update: Update, share: Tensor) -> None:
        slices = update.slices_as(-1)
        mean_square = update.state["mean_square"]
        direction = update.gradient(slice(None))
        mean_square.lerp_(direction.square().add_(self.FLOOR), share)
        direction.mul_(mean_square.clamp(min=self.FLOOR).rsqrt_())
        direction.div_(direction.square().mean().sqrt_().clamp_(min=1))
        for rows in slices:
            with update.editing(rows) as weight:
                self._decay(weight, update)
                weight.add_(direction[rows], alpha=-update.lr)

    def _apply_to_matrix(self, update: Update, share: Tensor) -> None:
        by_row, by_column = update.state["rows"], update.state["columns"]
        slices = update.slices_as(len(by_row), -1)
        sum_over_shards = update.sum_over_shards
        all_rows = update.whole_size // len(by_column)

        # First pass over the gradient: update the running means.
        column_sums = torch.zeros_like(by_column)
        for rows in slices:
            squares = update.gradient(rows).square_()
            by_row[rows].lerp_(squares.mean(1).add_(self.FLOOR), share)
            column_sums += squares.sum(0)
        by_column.lerp_(sum_over_shards(column_sums).div_(all_rows).add_(self.FLOOR), share)

        # The direction is gradient[i, j] * row_factors[i] * column_factors[j].
        row_factors = by_row.clamp(min=self.FLOOR).rsqrt_()
        row_factors.mul_(sum_over_shards(by_row.sum()).div_(all_rows).sqrt_())
        column_factors = by_column.clamp(min=self.FLOOR).rsqrt_()

        # Second pass: the direction's root mean square. A tensor of one slice still has its squares at hand.
        squared_column_factors = column_factors.square()
        row_lengths = []
        for rows in slices:
            if len(slices) > 1:
                squares = update.gradient(rows).square_()
            row_lengths.append(squares.mv(squared_column_factors).sqrt_())
        rms = sum_over_shards(torch.cat(row_lengths).mul_(row_factors).square_().sum()).div_(update.whole_size).sqrt_()
        row_factors.div_(rms.clamp_(min=1))

        # Third pass: the step.
        for rows in slices:
            with update.editing(rows) as weight:
                self._decay(weight, update)
                weight.addcmul_(update.gradient(rows).mul_(column_factors), row_factors[rows, None], value=-update.lr)

    @staticmethod
    def _decay(weight: Tensor, update: Update) -> None:
        if update.weight_decay:
            weight.mul_(1 - update.lr * update.weight_decay * update.scale.counts)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adamw-8bit": AdamW8Bit, "adafactor": Adafactor}
