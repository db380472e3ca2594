"""The memory of DeepSpeed's ZeRO stages, by formula, because DeepSpeed cannot run on tensors without data.

The activations are traced with the plain engine, since ZeRO does not change the forward and backward passes. All else
follows from what each stage shards across the ranks: stage 1 the optimizer's state, stage 2 the gradients too, and
stage 3 also the weights.
"""

from dataclasses import dataclass

from nbmem.deepspeed_config import zero_settings
from nbmem.forecast.footprint import Footprint
from nbmem.recipe import Decided, Recipe
from nbmem.units import Breakdown

FP32_BYTES = 4  # ZeRO's buckets are counted in elements, and nbmem gives it fp32 ones.


def without_zero(recipe: Recipe) -> Decided:
    """Return a recipe with the same forward and backward passes, and next to nothing beside weights and activations."""
    return recipe.replace(
        engine="ddp", deepspeed_config=None, optimizer="adafactor", step_in_backward=True, clipping="previous"
    ).decided()


@dataclass(frozen=True)
class ZeroMemory:
    """What one rank holds under ZeRO, beside its activations."""

    stage: int
    held: Breakdown  # Weights, gradients and optimizer state on the GPU, during a step.
    update_bytes: int  # What the update adds for a moment: the rank's gradients, flattened into one tensor.
    host_bytes: int  # What is offloaded to host RAM.

    @classmethod
    def of(cls, recipe: Recipe, footprint: Footprint, weight_bytes: int) -> "ZeroMemory":
        """Apply the formula. `weight_bytes` is what the traced run held after loading."""
        settings = zero_settings(recipe)
        stage = settings["stage"]
        shard_bytes = footprint.gradient_bytes // recipe.gpus  # The rank's share of the trained weights, in fp32.
        state_bytes = 3 * shard_bytes  # A copy of the shard, and AdamW's two moments.
        arriving_gradient_bytes = FP32_BYTES * int(settings["reduce_bucket_size"]) + footprint.largest_gradient_bytes
        kept_gradient_bytes = footprint.gradient_bytes if stage == 1 else shard_bytes
        update_bytes = shard_bytes
        host_bytes = 0

        if _is_offloaded(settings, "offload_optimizer"):
            host_bytes += state_bytes + shard_bytes
            state_bytes = 0
            update_bytes = 0
            if stage > 1:
                kept_gradient_bytes = 0

        if stage == 3:
            prefetched_parameters = int(settings["stage3_prefetch_bucket_size"])
            gathered_bytes = min(weight_bytes, FP32_BYTES * (footprint.gathered_parameters + prefetched_parameters))
            weight_shard_bytes = weight_bytes // recipe.gpus
            if _is_offloaded(settings, "offload_param"):
                host_bytes += weight_shard_bytes
                weight_bytes = gathered_bytes
            else:
                weight_bytes = weight_shard_bytes + gathered_bytes

        held = {
            "weights": weight_bytes,
            "optimizer": state_bytes,
            "gradients": kept_gradient_bytes + arriving_gradient_bytes,
        }
        return cls(stage, held, update_bytes, host_bytes)

    def timeline(self, traced: list[Breakdown]) -> list[Breakdown]:
        """Return the memory through one step: the traced activations, and then the update."""
        activations_bytes = [moment["activations"] for moment in traced]
        return [self.held | {"activations": size_bytes} for size_bytes in [*activations_bytes, self.update_bytes]]

    def peaks(self, traced: dict[str, Breakdown], timeline: list[Breakdown]) -> dict[str, Breakdown]:
        """Return the peak of each phase, from the traced peaks and from this formula's `timeline`."""
        peaks = {}
        for phase, peak in traced.items():
            if phase == "encoding":  # It is over before DeepSpeed starts.
                peaks[phase] = peak
            elif phase == "training":
                peaks[phase] = max(timeline, key=lambda moment: moment["activations"])
            else:
                peaks[phase] = self.held | {"gradients": 0, "activations": peak["activations"]}
        # Every rank loads the whole model. Stage 3 shards it before it makes the optimizer's state.
        peaks["loading"]["weights"] = traced["loading"]["weights"]
        if self.stage == 3:
            peaks["loading"]["optimizer"] = 0
        return peaks


def _is_offloaded(settings: dict, what: str) -> bool:
    return settings.get(what, {}).get("device", "none") != "none"
