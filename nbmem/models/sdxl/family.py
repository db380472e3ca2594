"""SDXL: Stable Diffusion with two text encoders, and told each picture's original size and its crop."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from nbmem.data.examples import Example
from nbmem.models.diffusion.text_encoders import TextEncoder
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.sd.family import WINDOW, Clip, StableDiffusion
from nbmem.models.sdxl.spec import ENCODERS

_OF_TEXT = "states", "more_states", "pooled"


def _run_clip(clip: Any, tokens: Tensors) -> Tensors:
    """Both encoders give the states before their last layer."""
    ids = tokens["input_ids"]
    return {"states": clip(ids.view(-1, WINDOW), output_hidden_states=True).hidden_states[-2].view(*ids.shape, -1)}


def _run_open_clip(clip: Any, tokens: Tensors) -> Tensors:
    ids = tokens["input_ids"]
    output = clip(ids.view(-1, WINDOW), output_hidden_states=True)
    first_windows = output.text_embeds[:: ids.shape[1] // WINDOW].contiguous()
    return {"more_states": output.hidden_states[-2].view(*ids.shape, -1), "pooled": first_windows}


class Sdxl(StableDiffusion):
    sample_guidance = 5.0
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024}
    encoders_in_file = ENCODERS

    def text_encoders(self) -> list[TextEncoder]:
        return [
            Clip("CLIP-L", self.pipeline, "text_encoder", self.text_tokens, _run_clip),
            Clip("CLIP-G", self.pipeline, "text_encoder_2", self.text_tokens, _run_open_clip),
        ]

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        """A picture is scaled to cover its bucket, and cropped at the centre."""
        target = self.bucket(example)
        original = (example.height, example.width) if example.height else target
        zoom = max(side / own for side, own in zip(target, original, strict=True))
        crop = [round((own * zoom - side) / 2) for side, own in zip(target, original, strict=True)]
        return super().inputs(example, generator, training) | {
            "sizes": torch.tensor([*original, *crop, *target]).float()
        }

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        states = torch.cat([given["states"], given["more_states"]], -1).to(dtype)
        added = {"text_embeds": given["pooled"].to(dtype), "time_ids": given["sizes"]}
        return model(noisy.to(dtype), timestep, states, added_cond_kwargs=added).sample

    def conditions(self, trainer: LoadedModel, request: Example) -> list[Tensors]:
        """The stock pipeline steers away from zeros, and not from the empty caption."""
        given, *empty = super().conditions(trainer, request)
        if empty and self.pipeline.index.get("force_zeros_for_empty_prompt", True):
            return [given, given | {name: torch.zeros_like(given[name]) for name in _OF_TEXT}]
        return [given, *empty]


FAMILY = Sdxl
