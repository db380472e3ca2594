"""Denoising diffusion on pixels, with no condition."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler, UNet2DModel
from PIL import Image
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.data.images import load_image
from nbmem.errors import InputError
from nbmem.models.ddpm.spec import subfolder
from nbmem.models.diffusion.family import Diffusion
from nbmem.models.diffusion.objectives import Discrete
from nbmem.models.diffusion.pipeline import current_name, write_json
from nbmem.models.diffusion.spec import pipeline_configs
from nbmem.models.diffusion.unet import unet_blocks
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.runs.folder import Sample
from nbmem.seeds import seed_for
from nbmem.settings import height_and_width

GRID_SIDE, SHOWN_PIXELS = 3, 384
VALIDATION_TIMESTEPS = 8  # The loss at one timestep says little about the others.


class Ddpm(Diffusion):
    objective: Discrete
    sample_steps = 15
    passes_per_sample = GRID_SIDE**2 * sample_steps

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        return self.source.config(f"{subfolder(self.source, 'unet')}config.json")

    def scheduler(self, kind: Any = DDIMScheduler) -> Any:
        """Samples take DDIM's few steps. The export gets DDPM's many, as its pipeline expects."""
        config = self.source.config(f"{subfolder(self.source, 'scheduler')}scheduler_config.json")
        if config.get("_class_name") not in ("DDPMScheduler", "DDIMScheduler", "PNDMScheduler"):
            raise InputError(f"{self.source.name} has no DDPM noise schedule. Add its scheduler_config.json.")
        with torch.device("cpu"):
            return kind.from_config(config)

    @functools.cached_property
    def _shape(self) -> tuple[int, int, int]:
        own = self._config["sample_size"]
        size = self.options["resolution"] or "x".join(map(str, own if isinstance(own, list) else [own]))
        multiple = 2 ** (len(self._config["block_out_channels"]) - 1)
        if any(side % multiple for side in height_and_width(size)):
            raise InputError(f"resolution cannot be {size}. This UNet needs sides that are multiples of {multiple}.")
        return 3, *height_and_width(size)

    def network(self) -> NetworkSpec:
        stem = f"{subfolder(self.source, 'unet')}diffusion_pytorch_model"
        return NetworkSpec(
            name="unet",
            build=lambda: UNet2DModel.from_config(self._config),
            weight_files=lambda: self.source.weight_files(f"{stem}.safetensors", f"{stem}.bin"),
            rename=current_name,
        )

    def blocks(self, model: Any) -> list[nn.Module]:
        return unet_blocks(model)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [*model.down_blocks, model.mid_block]

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Example]]:
        views = [dataclasses.replace(one, variant=index) for one in examples for index in range(VALIDATION_TIMESTEPS)]
        return super().validation_batches(views, batch_size)

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        image = torch.tensor(load_image(example, *self._shape[1:])).permute(2, 0, 1) / 127.5 - 1
        quantile, flip = torch.rand(2, generator=generator)
        if not training:
            quantile = (example.variant + quantile) / VALIDATION_TIMESTEPS
        elif flip < 0.5:
            image = image.flip(-1)
        noise = torch.randn(self._shape, generator=generator)
        return {"image": image, "noise": noise} | self.objective.at_quantile(quantile)

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        return {name: torch.empty(self._shape) for name in ("image", "noise")} | self.objective.draw(torch.Generator())

    def clean(self, batch: Tensors) -> Tensor:
        return batch["image"]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        return model(noisy.to(dtype), timestep.long()).sample

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        """There is no prompt, so each text only seeds a grid."""
        return [Example("", text) for text in asked or ["0"]]

    def sample(self, trainer: LoadedModel, requests: Sequence[Example], stem: Path) -> list[Sample]:
        samples = []
        for index, request in enumerate(requests):
            generator = torch.Generator().manual_seed(seed_for(request.text))
            noise = torch.randn(GRID_SIDE**2, *self._shape, generator=generator)
            parts = noise.split(trainer.batch_size)
            images = torch.cat([self.denoise(trainer, part, [{}], generator) for part in parts])
            grid = images.unflatten(0, (GRID_SIDE, GRID_SIDE)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
            picture = Image.fromarray(((grid + 1) * 127.5).round().clamp(0, 255).byte().numpy())
            zoom, file = math.ceil(SHOWN_PIXELS / picture.width), f"{stem}-{index}.png"
            picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST).save(file)
            samples.append(Sample(f"seed {request.text}", file=file))
        return samples

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        _, height, width = self._shape
        unet = self._config | {"sample_size": height if height == width else [height, width]}
        scheduler = json.loads(self.scheduler(DDPMScheduler).to_json_string())
        for file, config in pipeline_configs("DDPMPipeline", unet=unet, scheduler=scheduler).items():
            write_json(folder / file, config)
        weights.write(folder / "unet/diffusion_pytorch_model.safetensors")


FAMILY = Ddpm
