"""The three optimizers. Each updates one tensor, a slice at a time, and never waits for the device."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nbmem.memory import torch_compat
from nbmem.memory.device import Device
from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import fused_adamw_, on_host
from nbmem.techniques import int12
from nbmem.techniques.precision import Rounder

BETAS, EPSILON = (0.9, 0.999), 1e-8


@dataclass
class GradientScale:
    """Whether an update happens, and how large its gradient is. Both are tensors, so nobody waits to know."""

    counts: Tensor  # One, or zero when the update is skipped.
    factor: Tensor  # Undoes the loss scale, and clips. Zero when the update is skipped.

    @functools.cached_property
    def as_fused(self) -> dict[str, Tensor]:
        return {"grad_scale": self.factor.reciprocal(), "found_inf": 1 - self.counts}


class Scratch:
    """Room for one slice in fp32. On a CPU, asking for fresh memory each time takes longer than the arithmetic."""

    def __init__(self, size: int, device: Device) -> None:
        self._room = torch.empty(size, dtype=torch.float32, device=device.place)
        device.meter.tag(self._room, "optimizer")

    def copy(self, tensor: Tensor) -> Tensor:
        """Good until the next copy."""
        if tensor.numel() > len(self._room):
            return tensor.to(torch.float32, copy=True)
        return self._room[: tensor.numel()].view(tensor.shape).copy_(tensor)

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == torch.float32 else self.copy(tensor)


@dataclass
class Update:
    """One tensor's update. Optimizers see the weight and its gradient in fp32, and in slices along the first axis."""

    weight: Tensor
    raw_gradient: Tensor
    scale: GradientScale
    state: dict[str, Tensor]
    step: int
    lr: float
    weight_decay: float
    slice_size: int
    weight_scratch: Scratch
    gradient_scratch: Scratch
    rounder: Rounder | None
    seed: int
    whole_size: int  # Of the tensor that `weight` may be one rank's rows of.
    codes: Tensor | None  # Where the weight is packed, and holds no bytes itself.
    across: Callable[[Tensor], Tensor]  # Adds up over the ranks that share that tensor.

    def view_as(self, *shape: int) -> list[slice]:
        self.weight, self.raw_gradient = self.weight.view(shape), self.raw_gradient.reshape(shape)
        rows = max(1, self.slice_size // math.prod(self.weight.shape[1:]))
        return [slice(start, start + rows) for start in range(0, len(self.weight), rows)]

    def gradient(self, rows: slice) -> Tensor:
        """A copy, in which nothing is infinite."""
        return self.gradient_scratch.copy(self.raw_gradient[rows]).mul_(self.scale.factor).nan_to_num_(0.0, 0.0, 0.0)

    @contextmanager
    def editing(self, rows: slice) -> Iterator[Tensor]:
        stored = self.weight[rows]
        start = rows.start * math.prod(stored.shape[1:])
        if self.codes is not None and self.rounder:
            yield (exact := int12.unpack(self.codes, part := slice(start, start + stored.numel())).view(stored.shape))
            int12.pack(self.codes, part, exact, self.rounder.fractions(stored.numel(), self.seed + start))
            return
        exact = self.weight_scratch.widen(stored)
        yield exact
        if self.rounder:
            self.rounder.round_into(stored, exact, self.seed + start)


class Optimizer(ABC):
    def __init__(self, device: Device) -> None:
        self.device = device

    @staticmethod
    @abstractmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        """What is kept for a weight of this shape. It all starts at zero."""

    @abstractmethod
    def apply(self, update: Update) -> None: ...


class AdamW(Optimizer):
    @staticmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        moment = (torch.float32, (shape.numel(),))
        return {"steps": (torch.float32, ()), "mean": moment, "mean_square": moment}

    def apply(self, update: Update) -> None:
        state = update.state
        state["steps"] += update.scale.counts
        if update.rounder is None:
            update.slice_size = update.weight.numel()  # The fused kernel needs no copies, and so no slices.
        for rows in update.view_as(-1):
            with update.editing(rows) as weight:
                fused_adamw_(
                    [weight],
                    [update.gradient_scratch.widen(update.raw_gradient[rows])],
                    [state["mean"][rows]],
                    [state["mean_square"][rows]],
                    [],
                    [state["steps"]],
                    lr=update.lr,
                    beta1=BETAS[0],
                    beta2=BETAS[1],
                    weight_decay=update.weight_decay,
                    eps=EPSILON,
                    amsgrad=False,
                    maximize=False,
                    **update.scale.as_fused,
                )


class AdamW8Bit(AdamW):
    """bitsandbytes' kernel, handed fp32 slices because on 16-bit weights it would round to nearest."""

    BLOCK, SMALLEST = 256, 4096  # As in bitsandbytes, small tensors keep fp32 moments.

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        with on_host():
            maps = [
                torch.empty(256) if device.dry else torch_compat.bitsandbytes().create_dynamic_map(signed=signed)
                for signed in (True, False)
            ]
        self._maps = [device.upload(values) for values in maps]

    @staticmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        if shape.numel() < AdamW8Bit.SMALLEST:
            return AdamW.state(shape)
        codes, scales = (torch.uint8, (shape.numel(),)), (torch.float32, (-(-shape.numel() // AdamW8Bit.BLOCK),))
        return {"mean_codes": codes, "square_codes": codes, "mean_scales": scales, "square_scales": scales}

    def apply(self, update: Update) -> None:
        state = update.state
        if "mean" in state:
            super().apply(update)
            return
        for rows in update.view_as(-1):
            blocks = slice(rows.start // self.BLOCK, rows.stop // self.BLOCK)
            with update.editing(rows) as weight:
                gradient, moved = update.gradient(rows), weight.clone()
                if not self.device.dry:
                    torch_compat.bitsandbytes().optimizer_update_8bit_blockwise(
                        *("adam", gradient, moved, state["mean_codes"][rows], state["square_codes"][rows]),
                        *(*BETAS, 0.0, 0.0, EPSILON, update.step, update.lr, *self._maps),
                        *(state["mean_scales"][blocks], state["square_scales"][blocks], update.weight_decay),
                    )
                weight.lerp_(moved, update.scale.counts)
                del gradient, moved


class Adafactor(Optimizer):
    """The rule of transformers' Adafactor with a set learning rate, without momentum or scaling by the weight.

    A convolution is factored as one matrix. Factoring each little kernel would keep two thirds of a full moment.
    """

    FLOOR = 1e-30

    @staticmethod
    def state(shape: torch.Size) -> dict[str, Spec]:
        if len(shape) < 2:
            return {"steps": (torch.float32, ()), "mean_square": (torch.float32, (shape.numel(),))}
        rows, columns = shape[0], shape.numel() // shape[0]
        return {"steps": (torch.float32, ()), "rows": (torch.float32, (rows,)), "columns": (torch.float32, (columns,))}

    def apply(self, update: Update) -> None:
        state = update.state
        state["steps"] += update.scale.counts
        pace = state["steps"].clamp(min=1).pow_(-0.8).mul_(update.scale.counts)
        if "mean_square" in state:
            self._apply_to_vector(update, pace)
        else:
            self._apply_to_matrix(update, pace)

    def _apply_to_vector(self, update: Update, pace: Tensor) -> None:
        slices = update.view_as(-1)
        gradient, mean_square = update.gradient(slice(None)), update.state["mean_square"]
        mean_square.lerp_(gradient.square().add_(self.FLOOR), pace)
        gradient.mul_(mean_square.clamp(min=self.FLOOR).rsqrt_())
        gradient.div_(gradient.square().mean().sqrt_().clamp_(min=1))
        for rows in slices:
            with update.editing(rows) as weight:
                self._decay(weight, update).add_(gradient[rows], alpha=-update.lr)

    def _apply_to_matrix(self, update: Update, pace: Tensor) -> None:
        by_row, by_column = update.state["rows"], update.state["columns"]
        slices = update.view_as(len(by_row), -1)
        column_sums = torch.zeros_like(by_column)
        for rows in slices:
            squares = update.gradient(rows).square_()
            by_row[rows].lerp_(squares.mean(1).add_(self.FLOOR), pace)
            column_sums += squares.sum(0)
        all_rows = update.whole_size // len(by_column)
        by_column.lerp_(update.across(column_sums).div_(all_rows).add_(self.FLOOR), pace)
        row_factors = by_row.clamp(min=self.FLOOR).rsqrt_().mul_(update.across(by_row.sum()).div_(all_rows).sqrt_())
        column_factors = by_column.clamp(min=self.FLOOR).rsqrt_()
        # The step's size is known only once every slice has been seen, so a tensor of several is read again.
        weights = column_factors.square()
        sizes = [
            (squares if len(slices) == 1 else update.gradient(rows).square_()).mv(weights).sqrt_() for rows in slices
        ]
        rms = update.across(torch.cat(sizes).mul_(row_factors).square_().sum()).div_(update.whole_size).sqrt_()
        row_factors.div_(rms.clamp_(min=1))
        for rows in slices:
            with update.editing(rows) as weight:
                self._decay(weight, update).addcmul_(
                    update.gradient(rows).mul_(column_factors), row_factors[rows, None], value=-update.lr
                )

    @staticmethod
    def _decay(weight: Tensor, update: Update) -> Tensor:
        return weight.mul_(1 - update.lr * update.weight_decay * update.scale.counts) if update.weight_decay else weight


OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "adamw-8bit": AdamW8Bit, "adafactor": Adafactor}
