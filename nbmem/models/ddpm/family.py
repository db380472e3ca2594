"""Denoising diffusion on pixels, with no condition: a small UNet that learns to draw pictures like the user's."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler, UNet2DModel
from PIL import Image
from torch import Tensor, nn

from nbmem.data.images import load_image
from nbmem.data.pictures import Picture
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.ddpm.spec import folder_of, unet_config
from nbmem.models.diffusion.configs import pipeline_configs
from nbmem.models.diffusion.model import Denoiser
from nbmem.models.diffusion.objectives import Discrete
from nbmem.models.diffusion.options import SampleOptions
from nbmem.models.diffusion.pipeline import current_name, write_json
from nbmem.models.diffusion.sampler import DenoisingSampler
from nbmem.models.diffusion.task import DenoisingTask, loss_mask
from nbmem.models.diffusion.unet import unet_blocks
from nbmem.models.exporter import ExportedWeights, Exporter
from nbmem.models.family import Family
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.source import Source
from nbmem.runs.folder import Sample
from nbmem.seeds import seed_for
from nbmem.settings import height_and_width

SAMPLE_STEPS = 15
GRID_SIDE = 3  # A sample is a grid of 3 x 3 pictures.
SHOWN_PIXELS = 384  # A grid is enlarged to at least this width.
VALIDATION_TIMESTEPS = 8  # For each held-out picture, because the loss at one timestep says little about the others.


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = DdpmModel(source, options["resolution"])
    task = DdpmTask(model)
    return Family(spec, source, options, model, task, GridSampler(task), DdpmExporter(model))


class DdpmModel(Denoiser):
    """A diffusers `UNet2DModel`, at `resolution` or else at the size that its config states."""

    def __init__(self, source: Source, resolution: str | None) -> None:
        self.source = source
        self.resolution = resolution

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return unet_config(self.source)

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """The height and the width of the pictures."""
        own = self.config["sample_size"]
        if self.resolution:
            height, width = height_and_width(self.resolution)
        elif isinstance(own, list):
            height, width = own
        else:
            height = width = own
        multiple = 2 ** (len(self.config["block_out_channels"]) - 1)  # The UNet halves the sides between its stages.
        if height % multiple or width % multiple:
            raise InputError(
                f"`resolution` cannot be {height}x{width}. This UNet needs sides that are multiples of {multiple}.",
                setting="resolution",
            )
        return height, width

    def scheduler(self, kind: Any = DDIMScheduler) -> Any:
        """Return the model's noise schedule as a scheduler of this class. Samples take DDIM, which needs few steps."""
        config = self.source.config(f"{folder_of(self.source, 'scheduler')}scheduler_config.json")
        if config.get("_class_name") not in ("DDPMScheduler", "DDIMScheduler", "PNDMScheduler"):
            raise InputError(f"{self.source.name} has no DDPM noise schedule. Add its scheduler_config.json.")
        with torch.device("cpu"):
            return kind.from_config(config)

    def network(self) -> NetworkSpec:
        stem = f"{folder_of(self.source, 'unet')}diffusion_pytorch_model"
        return NetworkSpec(
            name="unet",
            build=lambda: UNet2DModel.from_config(self.config),
            weight_files=lambda: self.source.weight_files(f"{stem}.safetensors", f"{stem}.bin"),
            rename=current_name,
        )

    def blocks(self, model: Any) -> list[nn.Module]:
        return unet_blocks(model)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [*model.down_blocks, model.mid_block]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        return network(noisy.to(dtype), timestep.long()).sample


class DdpmTask(DenoisingTask):
    """Denoises pictures, which training mirrors half of the time, as DDPM's authors did."""

    model: DdpmModel
    objective: Discrete

    def validation_batches(self, examples: Sequence[Picture], batch_size: int) -> list[list[Picture]]:
        """Validate each picture once in each equal part of the noise schedule. `variant` is the part's index."""
        views = [replace(example, variant=index) for example in examples for index in range(VALIDATION_TIMESTEPS)]
        return super().validation_batches(views, batch_size)

    def inputs(self, example: Picture, generator: torch.Generator, training: bool) -> Tensors:
        image = torch.tensor(load_image(example, *self.model.size)).permute(2, 0, 1) / 127.5 - 1
        mask = loss_mask(example, *self.model.size)
        quantile, flip_chance = torch.rand(2, generator=generator)
        if not training:
            quantile = (example.variant + quantile) / VALIDATION_TIMESTEPS
        elif flip_chance < 0.5:
            image = image.flip(-1)
            mask = mask.flip(-1)
        noise = torch.randn(3, *self.model.size, generator=generator)
        return {"image": image, "noise": noise, "loss_mask": mask} | self.objective.at_quantile(quantile)

    def largest_inputs(self, examples: Sequence[Picture]) -> Tensors:
        pictures = {name: torch.empty(3, *self.model.size) for name in ("image", "noise")}
        return pictures | self.objective.draw(torch.Generator())

    def clean(self, batch: Tensors) -> Tensor:
        return batch["image"]


class GridSampler(DenoisingSampler):
    """Draws a grid of pictures. There is no prompt, so a request's text only seeds the noise."""

    task: DdpmTask

    def __init__(self, task: DdpmTask) -> None:
        super().__init__(task, SampleOptions(steps=SAMPLE_STEPS, guidance=1.0))
        self.passes_per_sample = GRID_SIDE**2 * SAMPLE_STEPS

    def requests(self, asked: Sequence[str], validation: Sequence[Picture]) -> list[Picture]:
        return [Picture("", text) for text in asked or ["0"]]

    def sample(self, trainer: LoadedModel, requests: Sequence[Picture], stem: Path) -> list[Sample]:
        samples = []
        for index, request in enumerate(requests):
            generator = torch.Generator().manual_seed(seed_for(request.text))
            noise = torch.randn(GRID_SIDE**2, 3, *self.task.model.size, generator=generator)
            images = [self.denoise(trainer, part, [{}], generator) for part in noise.split(trainer.batch_size)]
            file = f"{stem}-{index}.png"
            _as_grid(torch.cat(images)).save(file)
            samples.append(Sample(f"seed {request.text}", file=file))
        return samples


def _as_grid(images: Tensor) -> Image.Image:
    """Lay out images, of values from -1 to 1, in a square, and enlarge it without smoothing."""
    _, channels, height, width = images.shape
    cells = images.view(GRID_SIDE, GRID_SIDE, channels, height, width)
    grid = cells.permute(0, 3, 1, 4, 2).reshape(GRID_SIDE * height, GRID_SIDE * width, channels)
    picture = Image.fromarray(((grid + 1) * 127.5).round().clamp(0, 255).byte().numpy())
    zoom = math.ceil(SHOWN_PIXELS / picture.width)
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)


class DdpmExporter(Exporter):
    """Writes a `DDPMPipeline` that draws at the size that was trained."""

    links_checkpoint = True

    def __init__(self, model: DdpmModel) -> None:
        super().__init__(model.source)
        self.model = model

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        height, width = self.model.size
        unet = self.model.config | {"sample_size": height if height == width else [height, width]}
        scheduler = json.loads(self.model.scheduler(DDPMScheduler).to_json_string())
        for file, config in pipeline_configs("DDPMPipeline", unet=unet, scheduler=scheduler).items():
            write_json(folder / file, config)
        weights.write(folder / "unet/diffusion_pytorch_model.safetensors")
