"""From a network's description to the network on the device: the trained one, and the frozen ones around it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.device import Device
from nbmem.models.family import Family
from nbmem.models.model import NetworkSpec
from nbmem.models.task import Encoder
from nbmem.recipe import Recipe, uses_deepspeed
from nbmem.run_plan import Plan
from nbmem.settings import words
from nbmem.techniques.apply import Layout
from nbmem.techniques.freezing import freeze
from nbmem.techniques.lora import add_adapters
from nbmem.training.engines.whole import Engine
from nbmem.training.weights import Weights, build_empty, stored_tensors


def build_model(layout: Layout, plan: Plan, device: Device, read: Callable[[str], Tensor], *, trains: bool) -> Engine:
    """Applies the plan's techniques, and fills the network from `read`. Sharded engines take seconds to import."""
    if plan.recipe.engine == "fsdp":
        from nbmem.training.engines.fsdp import FsdpEngine

        return FsdpEngine(layout, plan, device, read, trains=trains)
    if uses_deepspeed(plan.recipe):
        from nbmem.training.engines.zero import ZeroEngine

        return ZeroEngine(layout, plan, device, read, trains=trains)
    return Engine(layout, plan, device, read, trains=trains)


def build_frozen_as_asked(family: Family, recipe: Recipe) -> nn.Module:
    model = build_empty(family.model.network())
    freeze(model, recipe.train, family.model.blocks(model), family.spec.splits, family.model.never_trained)
    if recipe.lora:
        add_adapters(model, recipe, family.model.blocks(model), family.spec.splits)
    return model


def is_frozen(encoder: Encoder, model: nn.Module) -> bool:
    inside = model.get_submodule(encoder.part).parameters() if isinstance(encoder.part, str) else ()
    return not any(weight.requires_grad for weight in inside)


def can_be_cached(encoder: Encoder, model: nn.Module) -> bool:
    return is_frozen(encoder, model) and not encoder.never_cached


def cached_encoders(family: Family, model: nn.Module, recipe: Recipe) -> list[bool]:
    """For each of the family's encoders, whether its outputs come from the cache."""
    cached = [recipe.encoders == "cache" and can_be_cached(encoder, model) for encoder in family.task.encoders()]
    if recipe.encoders == "cache" and not any(cached):
        for reason in filter(None, (encoder.never_cached for encoder in family.task.encoders())):
            raise InputError(f"encoders=cache has nothing to cache: {reason}. Leave encoders at auto.")
        raise InputError(
            f"encoders=cache has nothing to cache: with train={recipe.train}, {recipe.model} has no frozen encoder. "
            "Freeze one with `train`, or leave encoders at auto."
        )
    return cached


def lay_out(family: Family, model: nn.Module, recipe: Recipe) -> Layout:
    encoders = zip(family.task.encoders(), cached_encoders(family, model, recipe), strict=True)
    absent = [model.get_submodule(one.part) for one, cached in encoders if cached and isinstance(one.part, str)]
    gone = {inner for module in absent for inner in module.modules()}
    part = family.model.network()
    return Layout(
        model,
        [block for block in family.model.blocks(model) if block not in gone],
        family.model.nested_blocks(model),
        family.model.wide_layers(model),
        *_fp32_needs(part, recipe, recipe.fp32_layers),
        absent,
    )


def _fp32_needs(part: NetworkSpec, recipe: Recipe, asked: str | None = None) -> tuple[list[str], bool]:
    """What overflows fp16 is safe in bf16, whose range is fp32's."""
    in_fp16 = recipe.compute_precision.startswith("fp16")
    layers = [pattern for pattern in part.fp32_layers if in_fp16 or pattern == "*"]
    return layers + words(asked), part.fp32_streams and in_fp16


def reader(
    part: NetworkSpec, model: nn.Module, recipe: Recipe, device: Device, saved: Sequence[Path] = ()
) -> Callable[[str], Tensor]:
    if device.dry:
        return {name: tensor.detach() for name, tensor in stored_tensors(model).items()}.__getitem__
    return Weights(part, model, recipe, saved).read


@contextlib.contextmanager
def frozen_network(
    family: Family,
    part: NetworkSpec | str,
    recipe: Recipe,
    device: Device,
    left_empty: Callable[[nn.Module], list[nn.Module]] = lambda _: [],
) -> Iterator[tuple[nn.Module, Engine]]:
    """A network of its own, or one submodule of the trained network, on the device for as long as this lasts."""
    whole, path = (family.model.network(), part) if isinstance(part, str) else (part, "")
    model = build_empty(whole).requires_grad_(False).eval()
    module = model.get_submodule(path)
    inside = set(module.modules())
    absent = [other for other in model.modules() if other not in inside and module not in other.modules()]
    absent += left_empty(module)
    fp32_layers, fp32_streams = _fp32_needs(whole, recipe, recipe.fp32_layers if path else None)
    layout = Layout(model, fp32_layers=fp32_layers, fp32_streams=fp32_streams, absent=absent)
    plan = Plan(
        recipe.replace(
            precision=recipe.compute_precision,
            checkpointing="off",
            frozen_precision="auto",
            engine="ddp",
            deepspeed_config=None,
        ).decided()
    )
    engine = build_model(layout, plan, device, reader(whole, model, recipe, device), trains=False)
    try:
        yield module, engine
    finally:
        engine.close()
        engine.unload()
