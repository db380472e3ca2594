"""SDXL: Stable Diffusion with two text encoders, which is also told each picture's original size and its crop."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nbmem.data.pictures import Picture
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.buckets import zoom
from nbmem.models.diffusion.options import SampleOptions, TrainOptions
from nbmem.models.diffusion.original_names import clip_at, open_clip_at
from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.family import Family
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.sd.clip import WINDOW, Clip
from nbmem.models.sd.family import SdExporter, SdModel
from nbmem.models.sdxl.spec import CLIP_PREFIX, OPEN_CLIP_PREFIX
from nbmem.models.source import Source


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = SdxlModel(source, options["prediction_type"])
    clip_g = ClipG(model.pipeline, options["caption_tokens"])
    clip_l = ClipL(model.pipeline, options["caption_tokens"], clip_g)
    sampling = SampleOptions.read(options, steps=25, guidance=5.0)
    task = SdxlTask(model, [clip_l, clip_g], TrainOptions.read(options), sampling)
    return Family(spec, source, options, model, task, SdxlSampler(task, sampling), SdxlExporter(task))


class ClipG(Clip):
    """The larger text encoder. It gives the states before its last layer, and the first window's pooled output."""

    def __init__(self, pipeline: Pipeline, caption_tokens: str) -> None:
        super().__init__("CLIP-G", pipeline, "text_encoder_2", caption_tokens, self._states_and_summary)

    def network(self) -> NetworkSpec:
        """Return the whole model, because the pooled output needs its projection."""
        return self.pipeline.network(self.component)

    def _states_and_summary(self, clip: Any, tokens: Tensors) -> Tensors:
        ids = tokens["input_ids"]
        output = clip(ids.view(-1, WINDOW), output_hidden_states=True)
        windows_per_caption = ids.shape[1] // WINDOW
        pooled = output.text_embeds[::windows_per_caption].contiguous()
        return {"more_states": output.hidden_states[-2].view(*ids.shape, -1), "pooled": pooled}


class ClipL(Clip):
    """The smaller text encoder. It gives the states before its last layer."""

    def __init__(self, pipeline: Pipeline, caption_tokens: str, clip_g: ClipG) -> None:
        super().__init__("CLIP-L", pipeline, "text_encoder", caption_tokens, self._states)
        self._clip_g = clip_g

    def length_of(self, text: str) -> int:
        """Return CLIP-G's length, because the two encoders' states are joined token by token.

        The two tokenizers can count differently: CLIP-G's pads with "!", and so splits "!!" into two tokens.
        """
        return self._clip_g.length_of(text)

    def _states(self, clip: Any, tokens: Tensors) -> Tensors:
        ids = tokens["input_ids"]
        output = clip(ids.view(-1, WINDOW), output_hidden_states=True)
        return {"states": output.hidden_states[-2].view(*ids.shape, -1)}


class SdxlModel(SdModel):
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024}
    text_encoders_in_file: ClassVar = {
        "text_encoder": clip_at(CLIP_PREFIX),
        "text_encoder_2": open_clip_at(OPEN_CLIP_PREFIX),
    }

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        states = torch.cat([given["states"], given["more_states"]], -1).to(dtype)
        added = {"text_embeds": given["pooled"].to(dtype), "time_ids": given["sizes"]}
        return network(noisy.to(dtype), timestep, states, added_cond_kwargs=added).sample


class SdxlTask(TextToImageTask):
    def inputs(self, example: Picture, generator: torch.Generator, training: bool) -> Tensors:
        """Add `sizes`: the picture's own size, the top left corner of its crop after scaling, and its bucket's size."""
        target = self.size_of(example)
        original = example.size if example.height else target
        factor = zoom(target, *original)
        crop = [round((own * factor - side) / 2) for side, own in zip(target, original, strict=True)]
        sizes = torch.tensor([*original, *crop, *target]).float()
        return super().inputs(example, generator, training) | {"sizes": sizes}


class SdxlSampler(PromptSampler):
    def conditions(self, trainer: LoadedModel, request: Picture) -> list[Tensors]:
        """Give the unconditional pass zeros in place of the empty prompt's states, if the stock pipeline does."""
        conditions = super().conditions(trainer, request)
        if self.options.is_guided and self.task.model.pipeline.index.get("force_zeros_for_empty_prompt", True):
            given = conditions[0]
            zeros = {name: torch.zeros_like(given[name]) for name in ("states", "more_states", "pooled")}
            return [given, given | zeros]
        return conditions


class SdxlExporter(SdExporter):
    def kohya_layer(self, name: str) -> str | None:
        """Return the layer's original name, because kohya's trainer uses the original UNet for SDXL."""
        return self.comfyui_layer(name)
