"""DeepSpeed cannot run on tensors without data. So its activations are traced, and all else is a formula."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import nn

from nbmem.deepspeed_config import zero_settings
from nbmem.recipe import Recipe

if TYPE_CHECKING:
    from nbmem.forecast.tracing import Trace


def stand_in_for(recipe: Recipe) -> Recipe:
    """The same forward and backward passes, with next to nothing beside the weights and the activations."""
    return recipe.replace(
        engine="ddp", deepspeed_config=None, optimizer="adafactor", step_in_backward=True, clipping="previous"
    )


def by_formula(traced: "Trace", recipe: Recipe, model: nn.Module, blocks: Sequence[nn.Module]) -> "Trace":
    settings, ranks = zero_settings(recipe), recipe.gpus
    stage, weights_bytes = settings["stage"], traced.peaks["loading"]["weights"]
    trained = [4 * weight.numel() for weight in model.parameters() if weight.requires_grad]
    shard_bytes, bucket_bytes = sum(trained) // ranks, 4 * int(settings["reduce_bucket_size"])
    # An fp32 copy of the shard and AdamW's two moments; and the gradients as they arrive, and as they are kept.
    held = {"weights": weights_bytes, "optimizer": 3 * shard_bytes}
    held["gradients"] = (sum(trained) if stage == 1 else shard_bytes) + bucket_bytes + max(trained)
    host_bytes = 0
    if stage == 3:
        sizes = [sum(4 * weight.numel() for weight in module.parameters()) for module in (model, *blocks)]
        visiting_bytes = sizes[0] - sum(sizes[1:]) + max(sizes[1:], default=0)
        host_bytes = weights_bytes // ranks * _leaves(settings, "offload_param")
        gathered_bytes = visiting_bytes + 4 * int(settings["stage3_prefetch_bucket_size"])
        held["weights"] = weights_bytes // ranks - host_bytes + min(weights_bytes, gathered_bytes)
    if _leaves(settings, "offload_optimizer"):
        host_bytes += held["optimizer"] + shard_bytes
        held |= {"optimizer": 0, "gradients": held["gradients"] - shard_bytes * (stage > 1)}
    stepping_bytes = 0 if _leaves(settings, "offload_optimizer") else shard_bytes  # The gradients, laid end to end.

    timeline = [held | {"activations": moment["activations"]} for moment in traced.timeline]
    timeline.append(held | {"activations": stepping_bytes})
    peaks = {phase: held | {"gradients": 0, "activations": one["activations"]} for phase, one in traced.peaks.items()}
    peaks["training"] = max(timeline, key=lambda moment: moment["activations"])
    peaks["loading"] |= {"weights": weights_bytes, "optimizer": held["optimizer"] * (stage < 3)}
    peaks |= {phase: peak for phase, peak in traced.peaks.items() if phase == "encoding"}
    return replace(traced, peaks=peaks, timeline=timeline, engine_host_bytes=host_bytes)


def _leaves(settings: dict, what: str) -> bool:
    return settings.get(what, {}).get("device", "none") != "none"
