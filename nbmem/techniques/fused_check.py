"""Checks that the fused kernels work on this GPU with this Triton, by comparing them with the plain update.

One kernel is many programs. Triton compiles it anew for each dtype, and for each way in which its integers are 1,
divide by 16, or do neither. So each of the model's weights gets a small stand-in that is compiled as it will be, and
the check trains one stand-in of each kind.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.out_of_memory import is_out_of_memory
from nbmem.memory.process_group import ALONE
from nbmem.memory.tiers import Tiers
from nbmem.memory.torch_compat import on_host
from nbmem.recipe import Decided
from nbmem.techniques import fused, int12
from nbmem.techniques.fused import TRITON_ALIGNMENT
from nbmem.techniques.offload import Offloader
from nbmem.techniques.optimizers import OPTIMIZERS, AdamW8Bit
from nbmem.techniques.trained import TrainedWeight, UpdateSettings
from nbmem.techniques.updater import Updater

LR = 1e-2  # One step moves each weight by a sixth of its size.
TOLERANCE = 1e-3  # Relative to a tensor's norm. It is not zero, because a few weights are rounded the other way.
TOLERANCE_IN_8_BITS = 1e-2  # Some moments also get the neighbouring code, and bitsandbytes' search is not exact.
LOSS_FACTORS = 1.0, math.inf, 0.1  # One for each step. The second overflows, and must be skipped.
SIDE = 288  # Of a stand-in matrix: several tiles, of which the last is not full, and rows of whole int12 groups.
VECTOR_SIZE = 4200  # More than the 4,096 weights that a kernel handles at a time.
UNCODED_SIZE = AdamW8Bit.SMALLEST - int12.BLOCK  # 8-bit AdamW keeps the moments of such a tensor in fp32.


class WeightKind(NamedTuple):
    """All that decides which kernels update a weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_packed: bool = False


def fused_problem(recipe: Decided, device: Device, weights: Iterable[WeightKind] | None = None) -> str | None:
    """Return what is wrong with the kernels that these weights need, or None if they give the plain update's result.

    Without `weights`, it checks those of a typical model in the recipe's precision.
    """
    settings = dataclasses.replace(UpdateSettings.of(recipe), lr=LR)
    kinds = stand_ins(typical_weights(recipe.precision) if weights is None else weights, recipe.optimizer)
    tolerance = TOLERANCE_IN_8_BITS if recipe.optimizer == "adamw-8bit" else TOLERANCE
    alone = copy.copy(device)
    alone.ranks = ALONE  # A rank whose kernels fail must not leave the others waiting for its gradients.
    try:
        with on_host():
            found = train_stand_ins(kinds, settings, alone, is_fused=True)
            expected = train_stand_ins(kinds, settings, alone, is_fused=False)
            for tensor, plain in zip(found, expected, strict=True):
                if not (tensor - plain).norm() <= tolerance * plain.norm():  # NaN fails too.
                    return "they gave other weights than the plain update"
    except Exception as error:  # Whatever an import, a compiler or a driver raises.
        if is_out_of_memory(error):
            raise
        message = " ".join(str(error).split())
        return f"{type(error).__name__}: {message[:200]}"
    return None


def typical_weights(precision: str) -> list[WeightKind]:
    """Return a layer of a block, an embedding with an odd vocabulary, a matrix with odd sides, and a bias."""
    narrow_dtypes = {"fp16-true": torch.float16, "int12": torch.float16, "bf16-true": torch.bfloat16}
    dtype = narrow_dtypes.get(precision, torch.float32)
    return [
        WeightKind((1024, 1024), dtype, is_packed=precision == "int12"),
        WeightKind((51865, 1024), dtype),
        WeightKind((261, 270), dtype),
        WeightKind((1024,), dtype),
    ]


def stand_ins(weights: Iterable[WeightKind], optimizer: str) -> list[WeightKind]:
    """Return small weights that between them need exactly the compiled kernels that these do."""
    by_variant: dict[tuple, WeightKind] = {}
    for weight in weights:
        if fused.is_small(optimizer, weight.shape) and not weight.is_packed:
            # That kernel reads sizes from a table, so they do not affect its compilation. Only matrices decay.
            vector_size = UNCODED_SIZE if optimizer == "adamw-8bit" else VECTOR_SIZE
            shape: tuple[int, ...] = (vector_size,) if len(weight.shape) < 2 else (35, 7)
            variant: tuple = ("small", len(shape))
        elif optimizer == "adamw-8bit" and fused.is_small(optimizer, weight.shape):
            shape, variant = (1, UNCODED_SIZE), ("packed, with fp32 moments",)
        elif optimizer == "adafactor":
            shape = _like(weight.shape[0], SIDE), _like(math.prod(weight.shape[1:]), SIDE)
            variant = tuple(map(_specialization, (*shape, math.prod(shape))))
        else:
            shape = 1, _like(math.prod(weight.shape), fused.SMALL_SIZE + int12.BLOCK)
            variant = (_specialization(shape[1]),)
        by_variant.setdefault((*variant, weight.dtype, weight.is_packed), weight._replace(shape=shape))
    return list(by_variant.values())


def _like(number: int, near: int) -> int:
    """Return the largest value up to `near` that equals `number` modulo 16. `near` is a multiple of 16. 1 stays 1."""
    if number == 1:
        return 1
    return near - (-number) % TRITON_ALIGNMENT


def _specialization(number: int) -> str:
    """Return what Triton assumes of an integer argument when it compiles a kernel for it."""
    if number == 1:
        return "one"
    return "aligned" if number % TRITON_ALIGNMENT == 0 else "any"


def train_stand_ins(
    kinds: Sequence[WeightKind], settings: UpdateSettings, device: Device, *, is_fused: bool
) -> list[Tensor]:
    """Take three steps from fixed random values, and return the weights and the optimizer's state on the host."""
    generator = torch.Generator().manual_seed(0)

    def draw(kind: WeightKind) -> Tensor:
        return device.upload(torch.randn(kind.shape, generator=generator) / 16, kind.dtype)

    model = nn.ParameterList(draw(kind) for kind in kinds)
    weights = [
        _as_trained(name, weight, kind.is_packed, settings.optimizer)
        for (name, weight), kind in zip(model.named_parameters(), kinds, strict=True)
    ]
    with contextlib.ExitStack() as undo, torch.enable_grad():
        tiers = undo.enter_context(contextlib.closing(Tiers(device, host_room_bytes=0)))
        store = Offloader(device, tiers, updates_in_backward=False, undo=undo)
        updater = Updater(model, weights, settings, device, store, undo, is_fused=is_fused)
        for factor in LOSS_FACTORS:
            losses = [(weight * draw(kind)).float().sum() for weight, kind in zip(model, kinds, strict=True)]
            updater.backward(factor * torch.stack(losses).sum(), last=True)
            updater.step()

    results = [_values(trained, is_fused) for trained in weights]
    for trained in weights:
        # The smallest codes stand for next to nothing, and may be far apart. The last step's weights show the rest.
        results += [tensor for name, tensor in trained.state.items() if not name.endswith("_codes")]
    return [device.download(tensor, torch.float32) for tensor in results]


def _as_trained(name: str, weight: Tensor, is_packed: bool, optimizer: str) -> TrainedWeight:
    stored = weight
    if is_packed:
        stored = weight.new_empty(int12.packed_bytes(weight.numel()), dtype=torch.uint8)
        int12.pack(stored, slice(0, weight.numel()), weight.data.float())
    specs = OPTIMIZERS[optimizer].state(weight.shape)
    state = {key: weight.new_zeros(tuple(shape), dtype=dtype) for key, (dtype, shape) in specs.items()}
    return TrainedWeight(name, weight, stored, state)


def _values(trained: TrainedWeight, is_fused: bool) -> Tensor:
    """Return a weight's values, unpacked by the kernel or plainly."""
    values = trained.weight.data
    if trained.is_packed and is_fused:
        fused.unpack_into(trained.stored, values)
    elif trained.is_packed:
        values.copy_(int12.unpack(trained.stored, slice(0, values.numel())).view(values.shape))
    return values
