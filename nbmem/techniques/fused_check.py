"""Whether the fused kernels work on this GPU, with this Triton: they are held against the plain update."""

import contextlib

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.tiers import Tiers
from nbmem.memory.torch_compat import on_host
from nbmem.recipe import Decided
from nbmem.techniques import fused, int12
from nbmem.techniques.offload import Offloader
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.techniques.updater import Updater

# Several tiles with ragged edges, a packed matrix, a small one, and a vector of several stretches.
SHAPES = (260, 270), (70, 288), (5, 7), (4200,)
PACKED, LR = 1, 1e-2


def fused_problem(recipe: Decided, device: Device) -> str | None:
    """None if they give the plain update's weights and state, but for the order of sums."""
    try:
        with on_host():
            results = [_three_steps(recipe, device, is_fused) for is_fused in (True, False)]
            # A few weights are rounded the other way. One step moves each by a sixth of its size.
            if not all((found - plain).norm() <= 1e-3 * plain.norm() for found, plain in zip(*results, strict=True)):
                return "they gave other weights than the plain update"
    except Exception as error:  # Whatever an import, a compiler or a driver raises.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return None


def _three_steps(recipe: Decided, device: Device, is_fused: bool) -> list[Tensor]:
    """The second overflows. Gives the weights and the state, on the host."""
    narrow = {"fp16-true": torch.float16, "bf16-true": torch.bfloat16}.get(recipe.compute_precision, torch.float32)
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return device.upload(torch.randn(shape, generator=generator) / 16, dtype)

    model, codes = nn.ParameterList(draw(shape, narrow) for shape in SHAPES), {}
    if recipe.precision == "int12":
        weight = model[PACKED]
        codes[weight] = weight.new_empty(int12.packed_bytes(weight.numel()), dtype=torch.uint8)
        int12.pack(codes[weight], slice(0, weight.numel()), weight.data.float())
    specs = {name: OPTIMIZERS[recipe.optimizer].state(one.shape) for name, one in model.named_parameters()}
    state = {
        name: {key: torch.zeros(tuple(shape), dtype=dtype, device=device.place) for key, (dtype, shape) in some.items()}
        for name, some in specs.items()
    }
    with contextlib.ExitStack() as undo, torch.enable_grad():
        store = Offloader(device, undo.enter_context(contextlib.closing(Tiers(device, 0))), False, undo)
        updater = Updater(
            model, state, recipe.replace(lr=LR).decided(), device, store, undo, codes=codes, is_fused=is_fused
        )
        for size in (1.0, torch.inf, 0.1):
            losses = [(one * draw(one.shape, narrow)).float().sum() for one in model]
            updater.backward(size * torch.stack(losses).sum(), last=True)
            updater.step()
    for weight, packed in codes.items():
        if is_fused:
            fused.unpack_into(packed, weight.data)
        else:
            weight.data.copy_(int12.unpack(packed, slice(0, weight.numel())).view(weight.shape))
    moments = [tensor for some in state.values() for tensor in some.values() if recipe.optimizer in fused.OPTIMIZERS]
    return [device.download(tensor, torch.float32) for tensor in (*model, *moments)]
