"""From a network's description to the network on the device: the one that trains, and the frozen ones around it.

A network is first built without weights. The plan's techniques are applied to that empty network, and only then is it
filled, one tensor at a time. So no copy of the whole model ever exists in a form that would not fit.
"""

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
    """Apply the plan's techniques to the network, fill it from `read`, and return the engine that runs it."""
    # The sharded engines take seconds to import, so only a run that uses one does.
    if plan.recipe.engine == "fsdp":
        from nbmem.training.engines.fsdp import FsdpEngine

        return FsdpEngine(layout, plan, device, read, trains=trains)
    if uses_deepspeed(plan.recipe):
        from nbmem.training.engines.zero import ZeroEngine

        return ZeroEngine(layout, plan, device, read, trains=trains)
    return Engine(layout, plan, device, read, trains=trains)


def build_frozen_as_asked(family: Family, recipe: Recipe) -> nn.Module:
    """Build the network without weights, with only what `train` selects trainable, and with any LoRA adapters."""
    model = build_empty(family.model.network())
    if uses_deepspeed(recipe) and family.model.host_tables(model):
        raise InputError(
            f"DeepSpeed would put the embedding table of {recipe.model} on the GPU, with a dense gradient. "
            "Set `engine` to ddp or fsdp, which keep it in host RAM.",
            setting="engine",
        )
    never_trained = [*family.model.never_trained, *family.model.unused_parts()]
    freeze(model, recipe.train, family.model.blocks(model), family.spec.splits, never_trained)
    if recipe.lora:
        add_adapters(model, recipe, family.model.blocks(model), family.spec.splits)
    return model


def is_frozen(encoder: Encoder, model: nn.Module) -> bool:
    """Return whether none of an encoder's weights train. An encoder outside the trained network is always frozen."""
    if not isinstance(encoder.part, str):
        return True
    return not any(weight.requires_grad for weight in model.get_submodule(encoder.part).parameters())


def can_be_cached(encoder: Encoder, model: nn.Module) -> bool:
    """Return whether an encoder gives the same outputs for an example at every step."""
    return is_frozen(encoder, model) and not encoder.never_cached


def cached_encoders(family: Family, model: nn.Module, recipe: Recipe) -> list[bool]:
    """Return, for each of the task's encoders, whether its outputs come from the cache."""
    encoders = family.task.encoders()
    if recipe.encoders != "cache":
        return [False for _ in encoders]
    cached = [can_be_cached(encoder, model) for encoder in encoders]
    if any(cached):
        return cached
    reasons = [encoder.never_cached for encoder in encoders if encoder.never_cached]
    if reasons:
        message = f"{reasons[0]}. Leave `encoders` at auto."
    else:
        message = (
            f"with `train={recipe.train}`, {recipe.model} has no frozen encoder. "
            "Freeze one with `train`, or leave `encoders` at auto."
        )
    raise InputError(f"`encoders=cache` has nothing to cache: {message}", setting="encoders")


def lay_out(family: Family, model: nn.Module, recipe: Recipe) -> Layout:
    """Tell the techniques where the network's blocks and wide layers are, and which of its parts are never loaded."""
    absent = [
        model.get_submodule(encoder.part)
        for encoder, is_cached in zip(family.task.encoders(), cached_encoders(family, model, recipe), strict=True)
        if is_cached and isinstance(encoder.part, str)
    ]
    absent += [model.get_submodule(name) for name in family.model.unused_parts()]
    inside_absent = {inner for module in absent for inner in module.modules()}
    fp32_layers, fp32_streams = _fp32_needs(family.model.network(), recipe, recipe.fp32_layers)
    return Layout(
        model,
        [block for block in family.model.blocks(model) if block not in inside_absent],
        family.model.nested_blocks(model),
        family.model.wide_layers(model),
        fp32_layers=fp32_layers,
        fp32_streams=fp32_streams,
        absent=absent,
        host_tables=family.model.host_tables(model),
        fuses_layers=True,
    )


def _fp32_needs(network: NetworkSpec, recipe: Recipe, asked: str | None = None) -> tuple[list[str], bool]:
    """Return the patterns of the layers that compute in fp32, and whether fp32 tensors reach 16-bit layers.

    The network's own patterns name layers that overflow fp16, so they are dropped in bf16, which has fp32's range. The
    exception is `*`, for a network that always runs in fp32. The user's patterns, `asked`, always apply.
    """
    in_fp16 = recipe.compute_precision.startswith("fp16")
    layers = [pattern for pattern in network.fp32_layers if in_fp16 or pattern == "*"]
    return layers + words(asked), network.fp32_streams and in_fp16


def reader(
    part: NetworkSpec, model: nn.Module, recipe: Recipe, device: Device, saved: Sequence[Path] = ()
) -> Callable[[str], Tensor]:
    """Return a function that reads each of the network's tensors by its name. In a dry run they hold no data."""
    if device.dry:
        return {name: tensor.detach() for name, tensor in stored_tensors(model).items()}.__getitem__
    return Weights(part, model, recipe, saved)


@contextlib.contextmanager
def frozen_network(
    family: Family,
    part: NetworkSpec | str,
    recipe: Recipe,
    device: Device,
    left_empty: Callable[[nn.Module], list[nn.Module]] = lambda _: [],
) -> Iterator[tuple[nn.Module, Engine]]:
    """Hold a frozen network on the device for as long as the context lasts, and give its module and its engine.

    `part` is a network of its own, or the name of one submodule of the trained network, of which nothing else is
    loaded. `left_empty` names the modules inside it that the caller will load itself.
    """
    if isinstance(part, str):
        network, path, asked_in_fp32 = family.model.network(), part, recipe.fp32_layers
    else:
        network, path, asked_in_fp32 = part, "", None
    model = build_empty(network).requires_grad_(False).eval()
    module = model.get_submodule(path)
    inside = set(module.modules())
    absent = [other for other in model.modules() if other not in inside and module not in other.modules()]
    absent += left_empty(module)
    fp32_layers, fp32_streams = _fp32_needs(network, recipe, asked_in_fp32)
    layout = Layout(model, fp32_layers=fp32_layers, fp32_streams=fp32_streams, absent=absent)

    # It computes in the run's precision, and needs none of the techniques that are for training.
    plain = recipe.replace(
        precision=recipe.compute_precision,
        checkpointing="off",
        frozen_precision="auto",
        engine="ddp",
        deepspeed_config=None,
    )
    engine = build_model(layout, Plan(plain.decided()), device, reader(network, model, recipe, device), trains=False)
    try:
        yield module, engine
    finally:
        engine.close()
        engine.unload()
