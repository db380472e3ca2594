"""The Task of a diffusion family: add noise to an example, and learn to predict the objective's target from it."""

import functools
import math
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import mode
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from nbmem import migrations
from nbmem.data.examples import Listing
from nbmem.data.masks import load_weights
from nbmem.data.pictures import Picture
from nbmem.metrics import Tallies
from nbmem.models.diffusion.buckets import Buckets, Size
from nbmem.models.diffusion.model import Denoiser, LatentDenoiser
from nbmem.models.diffusion.objectives import Objective
from nbmem.models.diffusion.options import TrainOptions
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.task import Task

CALL_FILE = "pipeline_call.json"
# An example with no file and no size. It stands for one at the full resolution.
BLANK = Picture("")


class DenoisingTask(Task[Picture]):
    """Computes the loss. A subclass's `inputs` must hold `noise`, `loss_mask` and a draw of the objective."""

    # A picture without a mask has a single weight of 1, which padding spreads over the whole of it.
    padding: ClassVar = {"loss_mask": 1.0}

    def __init__(self, model: Denoiser) -> None:
        self.model = model

    @functools.cached_property
    def objective(self) -> Objective:
        return self.model.objective()

    @abstractmethod
    def clean(self, batch: Tensors) -> Tensor:
        """Return the data that noise is added to, in fp32."""

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        """Return the sum of the examples' mean squared errors, and their number. Each counts once, at any size."""
        errors = self._errors(model, batch, dtype)
        return errors.sum(), errors.new_full((), len(errors))

    def tallies(self, trainer: LoadedModel, batch: Tensors) -> Tallies:
        return {"loss": [(error, 1) for error in self._errors(trainer.model, batch, trainer.dtype).tolist()]}

    def _errors(self, model: Any, batch: Tensors, dtype: torch.dtype) -> Tensor:
        noisy, target = self.objective.noisy_and_target(self.clean(batch), batch["noise"], batch)
        prediction = self.model.predict(model, noisy, batch["timestep"], batch, dtype)
        errors = (prediction.float() - target).square()
        mask = batch.get("loss_mask")
        if mask is not None and mask[0].numel() > 1:
            errors = errors.flatten(1, -3) * mask[:, None]  # The same for every channel and frame.
        errors = errors.flatten(1).mean(1)
        if "loss_weight" in batch:
            errors = errors * batch["loss_weight"]
        return errors


def loss_mask(example: Picture, height: int, width: int) -> Tensor:
    """Return the weight of each position of an example, at the height and the width that the network sees."""
    if not example.mask:
        return torch.ones(1, 1)
    return torch.from_numpy(load_weights(example.mask, height, width))


class LatentTask(DenoisingTask):
    """Denoises a VAE's latents, at the size of each example's bucket. A subclass lists the encoders.

    `from_data` holds the most common bucket's `height` and `width`, and the choices from `decide`.
    """

    model: LatentDenoiser

    def __init__(self, model: LatentDenoiser, options: TrainOptions) -> None:
        super().__init__(model)
        self.options = options
        self.vae = model.vae
        multiple = self.vae.pixels_per_latent * model.latents_per_patch()
        self.buckets = Buckets(options.resolution, multiple, keeps_shapes=options.buckets)

    # Getting ready.

    def setup(self, examples: Sequence[Picture]) -> None:
        self.model.pipeline.fetch()
        if self.from_data is None:
            self.from_data = self.decide(examples)
        else:
            self.from_data = migrations.upgrade_diffusion_choices(self.from_data)
        if not self.from_data["shrinks_buckets"]:
            self.buckets.keep_only_full_sizes()
        self.from_data |= self.model.read_file(self.from_data)
        self.objective = self.model.objective()  # The file may have changed it.
        own = [example for example in examples if not example.is_prior]
        self.from_data = self.commonest(own or [BLANK]) | self.from_data

    def decide(self, examples: Sequence[Picture]) -> dict[str, Any]:
        """Return the choices that a new run records. A run from an earlier release gets its own from `migrations`."""
        return {"shrinks_buckets": True, "reads_whole_file": True}

    def commonest(self, examples: Sequence[Picture]) -> dict[str, Any]:
        """Return what most examples are trained with, under the names of the stock pipeline's arguments."""
        height, width = mode(map(self.size_of, examples))
        return {"height": height, "width": width}

    def pipeline_call(self) -> dict[str, Any]:
        """Return the stock pipeline's call arguments that match the training. No config file can hold them."""
        known = self.from_data or {}
        call = {name: known.get(name, value) for name, value in self.commonest([BLANK]).items()}
        return self.model.pipeline_call(call)

    def preprocess(self, listing: Listing) -> Listing:
        distinct = cast(list[Picture], list(dict.fromkeys(listing.examples)))
        return replace(listing, notices=listing.notices + self.data_notices(distinct) + self.model.notices())

    def data_notices(self, examples: Sequence[Picture]) -> list[str]:
        """Return what the user should know about these examples before the weights are downloaded."""
        notices = []
        counts = Counter(map(self.size_of, examples))
        if any(size != self.buckets.size for size in counts):
            sizes = ", ".join(f"{count} at {height}x{width}" for (height, width), count in counts.most_common())
            notices.append(f"The examples fall into these buckets (height x width): {sizes}.")

        # Pictures are enlarged this much only with `buckets=false`, or if they are below the network's smallest size.
        enlarged = [
            example for example in examples if 0 < example.height * example.width < math.prod(self.size_of(example)) / 2
        ]
        if enlarged:
            notices.append(
                f"{len(enlarged)} of {len(examples)} examples have under half the pixels of the size that they train "
                f"at, such as {enlarged[0].file}. They are enlarged, and the model will learn their blur."
            )

        defaults = self.model.pipeline_defaults
        arguments = [f"{name}={value}" for name, value in self.pipeline_call().items() if value != defaults.get(name)]
        if arguments:
            notices.append(
                "The diffusers pipeline's defaults are not what this run trains. Call the exported one with "
                f"{', '.join(arguments)}, as its {CALL_FILE} says."
            )
        return notices

    # Sizes.

    def size_of(self, example: Picture) -> Size:
        """Return the size that an example is trained or sampled at. A prompt takes the full resolution."""
        if not example.height:
            return self.buckets.size
        return self.buckets.size_for(example.height, example.width)

    def latent_shape(self, example: Picture) -> tuple[int, ...]:
        return self.vae.latent_shape(self.size_of(example))

    def input_shapes(self, example: Picture) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of all the latents that the network is given for an example."""
        return (self.latent_shape(example),)

    def largest(self, examples: Sequence[Picture]) -> Picture:
        """Return the example whose latents are largest."""
        return max(examples, key=lambda example: sum(map(math.prod, self.input_shapes(example))), default=BLANK)

    # From examples to batches.

    def bucket(self, example: Picture) -> Hashable:
        return self.input_shapes(example)

    def batches(self, examples: Sequence[Picture], batch_size: int, rng: random.Random) -> list[list[Picture]]:
        """Make each batch from latents of one shape, and shuffle the batches."""
        by_shape: dict[Hashable, list[Picture]] = {}
        for example in examples:
            by_shape.setdefault(self.input_shapes(example), []).append(example)
        batches = []
        for alike in by_shape.values():
            batches += super().batches(alike, batch_size, rng)
        return rng.sample(batches, len(batches))

    def inputs(self, example: Picture, generator: torch.Generator, training: bool) -> Tensors:
        """Draw the noise for the VAE's posterior, the noise for the diffusion, and the noise level."""
        shape = self.latent_shape(example)
        posterior_noise = torch.randn(shape, generator=generator)
        noise = torch.randn(shape, generator=generator)
        drawn = self.objective.draw(generator)
        if training:
            drawn = self.objective.for_training(drawn, self.options)
        if training and self.options.noise_offset:
            for_each_channel = torch.randn(shape[0], *[1] * len(shape[1:]), generator=generator)
            noise += self.options.noise_offset * for_each_channel
        mask = loss_mask(example, *shape[-2:])
        return {"posterior_noise": posterior_noise, "noise": noise, "loss_mask": mask} | drawn

    def largest_inputs(self, examples: Sequence[Picture]) -> Tensors:
        return self.inputs(self.largest(examples), torch.Generator(), training=True)

    def clean(self, batch: Tensors) -> Tensor:
        return self.vae.latents(batch["moments"], batch["posterior_noise"])
