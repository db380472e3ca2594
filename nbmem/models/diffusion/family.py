"""What diffusion families share: the loss and the sampler and, for those on latents, buckets, samples and the export.

A family names its objective, lists its encoders and blocks, and says how its network is called.
"""

import functools
import inspect
import math
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nbmem.data.examples import Example, Listing
from nbmem.data.video import write_video
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.objectives import Objective, objective_named
from nbmem.models.diffusion.pipeline import Pipeline, write_json
from nbmem.models.diffusion.vae import Size, Vae
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.source import Source
from nbmem.models.unsplit import UnsplitFamily
from nbmem.runs.folder import Sample
from nbmem.settings import height_and_width

CALL_FILE = "pipeline_call.json"
_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)


class Diffusion(UnsplitFamily):
    links_checkpoint = True
    objective_name: ClassVar[str | None] = None  # `edm`, `flow`, or None for the scheduler's `prediction_type`.
    sample_steps = 25  # These two stand where the options of their names are `auto`.
    sample_guidance = 1.0

    @abstractmethod
    def scheduler(self) -> Any:
        """A new diffusers scheduler, for one sample. Its config holds the schedule of training too."""

    @abstractmethod
    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        """One pass of the network, to something of `noisy`'s shape. `given` holds the encoders' outputs."""

    @abstractmethod
    def clean(self, batch: Tensors) -> Tensor:
        """What noise is added to, in fp32."""

    @functools.cached_property
    def objective(self) -> Objective:
        return objective_named(self.objective_name, self.scheduler().config)

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        """The mean squared error. An example counts as one, whatever its size."""
        noisy, target = self.objective.noisy_and_target(self.clean(batch), batch["noise"], batch)
        prediction = self.run_network(model, noisy, batch["timestep"], batch, dtype)
        errors = (prediction.float() - target).square().flatten(1).mean(1) * batch.get("loss_weight", 1)
        return errors.sum(), errors.new_full((), len(errors))

    def denoise(
        self, trainer: LoadedModel, noise: Tensor, conditions: Sequence[Tensors], rng: torch.Generator
    ) -> Tensor:
        """From noise to data, both on the host. A second condition is the one that guidance steers away from."""
        scheduler = self.scheduler()
        self.set_timesteps(scheduler, self.option("sample_steps", self.sample_steps), noise)
        # Schedulers share `step`. Only some of them scale the noise and the input, or draw noise of their own.
        sample = noise * getattr(scheduler, "init_noise_sigma", 1)
        scale_input = getattr(scheduler, "scale_model_input", lambda sample, _: sample)
        drawing = {"generator": rng} if "generator" in inspect.signature(scheduler.step).parameters else {}
        for time in scheduler.timesteps:
            noisy = scale_input(sample, time).to(trainer.device)
            timestep = torch.full((len(noisy),), self.objective.timestep(float(time)), device=trainer.device)
            prediction, *unconditional = (
                self.run_network(trainer.model, noisy, timestep, given, trainer.dtype).float().cpu()
                for given in conditions
            )
            if unconditional:
                prediction = unconditional[0] + self.guidance_scale() * (prediction - unconditional[0])
            sample = scheduler.step(prediction, time, sample, **drawing).prev_sample
        return sample

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        scheduler.set_timesteps(steps)

    def guidance_scale(self) -> float | Tensor:
        return self.option("sample_guidance", self.sample_guidance)

    def option(self, name: str, automatic: Any) -> Any:
        return automatic if self.options.get(name, "auto") == "auto" else self.options[name]


class LatentDiffusion(Diffusion):
    trained: ClassVar[str] = "transformer"  # The pipeline's component that is trained.
    vae_class: ClassVar[type[Vae]] = Vae
    classifier_free: ClassVar[bool] = True  # Whether guidance takes a second pass, or is an input of the network.
    pipeline_defaults: ClassVar[Mapping[str, Any]] = {}  # What the stock pipeline takes for each of `pipeline_call`.

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        self.pipeline = self.open_pipeline()
        self.vae = self.vae_class(self.pipeline)
        self.size = height_and_width(options["resolution"])
        multiple = self.vae.pixels_per_latent * self.latents_per_patch()
        if any(side % multiple for side in self.size):
            height, width = (max(1, round(side / multiple)) * multiple for side in self.size)
            raise InputError(
                f"resolution cannot be {options['resolution']}: {entry.title} needs sides that are multiples of "
                f"{multiple}. Use {height if height == width else f'{height}x{width}'}."
            )
        self.sizes = bucket_sizes(self.size, multiple) if options["buckets"] else [self.size]

    # The model.

    def open_pipeline(self) -> Pipeline:
        return Pipeline(self.source)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.pipeline.config(self.trained)

    def network(self) -> NetworkSpec:
        return self.pipeline.part(self.trained)

    def scheduler(self) -> Any:
        with torch.device("cpu"):
            return self.pipeline.build("scheduler")

    def latents_per_patch(self) -> int:
        """How many latent pixels, along a side, make one position at the network's coarsest level."""
        stages = self.pipeline.config(self.trained).get("block_out_channels")
        return 2 ** (len(stages) - 1) if stages else 2

    def latent_shape(self, size: Size) -> tuple[int, ...]:
        return self.vae.latent_shape(size)

    def latent_shape_of(self, example: Example) -> tuple[int, ...]:
        return self.latent_shape(self.bucket(example))

    def clean(self, batch: Tensors) -> Tensor:
        return self.vae.latents(batch["moments"], batch["posterior_noise"])

    # The data.

    def setup(self, examples: Sequence[Example]) -> None:
        self.pipeline.fetch()
        self.from_data = self.from_data or self.usual([one for one in examples if not one.is_prior] or [Example("")])

    def usual(self, examples: Sequence[Example]) -> dict[str, Any]:
        """What most examples are trained with, under the names of the pipeline's arguments."""
        height, width = mode(map(self.bucket, examples))
        return {"height": height, "width": width}

    def preprocess(self, listing: Listing) -> Listing:
        return replace(listing, notices=listing.notices + self.data_notices(list(dict.fromkeys(listing.examples))))

    def data_notices(self, examples: Sequence[Example]) -> list[str]:
        """What the user should know before the weights are downloaded."""
        counts = Counter(map(self.bucket, examples))
        sizes = ", ".join(f"{count} at {height}x{width}" for (height, width), count in counts.most_common())
        notices = [f"The examples fall into these buckets (height x width): {sizes}."] if len(counts) > 1 else []
        if small := sum(0 < example.height * example.width < math.prod(self.size) / 2 for example in examples):
            notices.append(
                f"{small} of {len(examples)} examples have under half the pixels of resolution "
                f"{self.options['resolution']}. They are enlarged, and the model will learn their blur."
            )
        call, defaults = self.pipeline_call(), self.pipeline_defaults
        if arguments := ", ".join(f"{name}={value}" for name, value in call.items() if value != defaults.get(name)):
            notices.append(
                "The diffusers pipeline's defaults are not what this run trains. Call the exported one with "
                f"{arguments}, as its {CALL_FILE} says."
            )
        return notices

    def bucket(self, example: Example) -> Size:
        return nearest(self.sizes, example.height, example.width) if example.height else self.size

    def largest_bucket(self, examples: Sequence[Example]) -> Size:
        return max(sorted({self.bucket(example) for example in examples}), key=math.prod, default=self.size)

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        buckets: dict[tuple[int, ...], list[Example]] = {}
        for example in examples:
            buckets.setdefault(self.latent_shape_of(example), []).append(example)
        batches = [batch for alike in buckets.values() for batch in UnsplitFamily.batches(self, alike, batch_size, rng)]
        return rng.sample(batches, len(batches))

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        """One draw for the VAE's posterior, one for the diffusion, and the noise level."""
        shape = self.latent_shape_of(example)
        noise = {name: torch.randn(shape, generator=generator) for name in ("posterior_noise", "noise")}
        drawn = self.objective.draw(generator)
        if training and (offset := self.options.get("noise_offset")):
            noise["noise"] += offset * torch.randn(shape[0], *[1] * len(shape[1:]), generator=generator)
        return noise | (self.objective.for_training(drawn, self.options) if training else drawn)

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        height, width = self.largest_bucket(examples)
        return self.inputs(Example("", height=height, width=width), torch.Generator(), training=True)

    # Samples and the export.

    @property
    def is_guided(self) -> bool:
        """As in diffusers' pipelines, a scale of 1 or less turns classifier-free guidance off."""
        return self.classifier_free and self.option("sample_guidance", self.sample_guidance) > 1

    @functools.cached_property
    def passes_per_sample(self) -> int:  # type: ignore[override]
        return self.option("sample_steps", self.sample_steps) * (1 + self.is_guided)

    @abstractmethod
    def conditions(self, trainer: LoadedModel, request: Example) -> list[Tensors]:
        """What the network is given for a sample and then, if `is_guided`, for the unconditional pass."""

    def sample(self, trainer: LoadedModel, requests: Sequence[Example], stem: Path) -> list[Sample]:
        samples = []
        for index, request in enumerate(requests):
            # The same noise each time shows what training changed.
            seeds = self.options.get("sample_seeds", 1)
            generator = torch.Generator().manual_seed(index if seeds == 1 else request.variant)
            noise = torch.randn(1, *self.latent_shape_of(request), generator=generator)
            latents = self.denoise(trainer, noise, self.conditions(trainer, request), generator)
            file = self.write_sample(f"{stem}-{index + 1}", self.vae.decode(trainer, latents), request)
            samples.append(Sample(request.file or request.text + f" (seed {request.variant})" * (seeds > 1), file=file))
        return samples

    def write_sample(self, stem: str, pictures: np.ndarray, request: Example) -> str:
        if len(pictures) > 1:
            write_video(file := f"{stem}.mp4", pictures, self.sample_fps(request))
        else:
            Image.fromarray(pictures[0]).save(file := f"{stem}.png")
        return file

    def sample_fps(self, request: Example) -> int:
        """Of a video model's samples."""
        raise NotImplementedError

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        latents = torch.zeros(1, *self.latent_shape(self.size), device=trainer.device)
        first = {name: tensor[:1] for name, tensor in batch.items()}
        self.run_network(trainer.model, latents, first["timestep"], first, trainer.dtype)
        self.vae.dry_sample(trainer, latents)

    def pipeline_call(self) -> dict[str, Any]:
        """The arguments with which the stock pipeline does what was trained. No config can set their defaults."""
        return dict(self.from_data or self.usual([Example("")]))

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        self.pipeline.export(folder, self.trained, weights)
        write_json(folder / CALL_FILE, self.pipeline_call())


def bucket_sizes(size: Size, multiple: int) -> list[Size]:
    """Aspect-ratio buckets: `size` and the usual shapes, upright and lying. None is larger in area than `size`."""
    cells = math.prod(size) // multiple**2
    sizes = [size]
    for ratio in _ASPECT_RATIOS:
        short = min(max(1, round(math.sqrt(cells / ratio))), math.isqrt(cells))
        long = min(cells // short, round(short * ratio))
        sizes.append((short * multiple, long * multiple))
    return list(dict.fromkeys(sizes + [(width, height) for height, width in sizes]))


def nearest(sizes: list[Size], height: int, width: int) -> Size:
    """The size whose shape crops least from such a picture."""
    return min(sizes, key=lambda size: abs(math.log(size[0] * width / (size[1] * height))))
