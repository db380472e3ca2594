"""Stable Video Diffusion: EDM's denoising of a clip's latents, conditioned on its first frame."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nbmem.data.images import image_example
from nbmem.data.pictures import Picture
from nbmem.data.video import write_video
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.exporter import PipelineExporter
from nbmem.models.diffusion.model import LatentDenoiser
from nbmem.models.diffusion.objectives import Edm, Objective
from nbmem.models.diffusion.options import SampleOptions, TrainOptions, unless_auto
from nbmem.models.diffusion.sampler import LatentSampler
from nbmem.models.diffusion.unet import original_place, unet_blocks, unet_stages
from nbmem.models.family import Family
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.source import Source
from nbmem.models.svd.task import DEFAULT_FPS, NOISE_LEVELS, SvdTask

# The classes of the spatial and the temporal half of each residual and attention block.
_HALVES = ("ResnetBlock2D", "TemporalResnetBlock", "BasicTransformerBlock", "TemporalBasicTransformerBlock")
_ORIGINAL_NAMES = {  # Inside a residual or an attention block, by diffusers' name.
    "spatial_res_block.time_emb_proj": "emb_layers.1",
    "temporal_res_block.time_emb_proj": "time_stack.emb_layers.1",
    "temporal_transformer_blocks": "time_stack",
    "time_pos_embed.linear_1": "time_pos_embed.0",
    "time_pos_embed.linear_2": "time_pos_embed.2",
}


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = SvdModel(source, options["frames"])
    task = SvdTask(
        model,
        TrainOptions.read(options),
        frames=options["frames"],
        stride=options["frame_stride"],
        fps=unless_auto(options["fps"], None),
        motion=options["motion"],
        conditioning_dropout=options["conditioning_dropout"],
    )
    sampler = SvdSampler(task, SampleOptions.read(options, steps=25, guidance=3.0))
    return Family(spec, source, options, model, task, sampler, SvdExporter(task))


class SvdModel(LatentDenoiser):
    """A UNet whose blocks each work on every frame alone, and then along time."""

    component = "unet"
    pipeline_defaults: ClassVar = {"height": 576, "width": 1024, "fps": DEFAULT_FPS, "motion_bucket_id": 127}

    def __init__(self, source: Source, frames: int) -> None:
        super().__init__(source)
        self.pipeline.changes[self.component] = {"num_frames": frames}  # Only the exported pipeline's default.

    def objective(self) -> Objective:
        return Edm()

    def blocks(self, model: Any) -> list[nn.Module]:
        return unet_blocks(model)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return unet_stages(model) + [module for module in model.modules() if type(module).__name__ in _HALVES]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[module] for name, module in model.named_modules() if name.endswith((".ff", ".ff_in"))]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        """Run the UNet on every frame's latents, joined to the first frame's at the noise level that was drawn."""
        first_frame = given["first_frames"].take_along_dim(given["level"].view(-1, 1, 1, 1, 1), dim=1)
        # Conditioning dropout is a product with a mask, because a forecast's tensors have no values to branch on.
        first_frame = first_frame * given["keep_frame"].view(-1, 1, 1, 1, 1)
        context = given["context"] * given["keep_context"][:, None]
        both = torch.cat([noisy.to(dtype), first_frame.to(dtype).expand_as(noisy)], dim=2)
        return network(both, timestep, context[:, None].to(dtype), given["time_ids"]).sample


class SvdSampler(LatentSampler):
    """Animates the user's pictures, or else the first frame of a held-out clip."""

    task: SvdTask

    def requests(self, asked: Sequence[str], validation: Sequence[Picture]) -> list[Picture]:
        return [image_example(file) for file in asked] or list(validation[:1])

    def conditions(self, trainer: LoadedModel, request: Picture) -> list[Tensors]:
        given = trainer.batch([request])
        if not self.options.is_guided:
            return [given]
        hidden = {name: torch.zeros_like(given[name]) for name in ("keep_context", "keep_frame")}
        return [given, given | hidden]

    def guidance_scale(self) -> Tensor:
        """Return a scale for each frame, which rises from 1 at the first to the option's at the last."""
        return torch.linspace(1, self.options.guidance, self.task.frames).view(-1, 1, 1, 1)

    def write(self, stem: str, frames: np.ndarray, request: Picture) -> str:
        if len(frames) == 1:
            return super().write(stem, frames, request)
        file = f"{stem}.mp4"
        write_video(file, frames, self.task.fps_of(request))
        return file

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Give the batch first frames at the full resolution, because a sample may be larger than any of the data."""
        shape = self.task.vae.latent_shape(self.task.buckets.size)
        first_frames = torch.zeros(1, len(NOISE_LEVELS), *shape, device=trainer.device)
        super().dry_sample(trainer, batch | {"first_frames": first_frames})


class SvdExporter(PipelineExporter):
    def comfyui_layer(self, name: str) -> str | None:
        place = original_place(name, self.model.config)
        if not place:
            return None
        block, layer = place
        for own, original in _ORIGINAL_NAMES.items():
            layer = layer.replace(own, original)
        return f"{block}.{layer}"
