"""The Model of a diffusion family: a network that is given noisy data and a timestep, and predicts a target."""

import functools
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from nbmem.models.diffusion.objectives import Discrete, Objective
from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.diffusion.vae import Vae
from nbmem.models.model import Model, NetworkSpec, Tensors
from nbmem.models.source import Source


class Denoiser(Model):
    """Says how the network is called and what it predicts. The loss and the sampler need nothing else of it."""

    @abstractmethod
    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        """Run the network once, and return a tensor of `noisy`'s shape. `given` holds the encoders' outputs."""

    @abstractmethod
    def scheduler(self) -> Any:
        """Return a new diffusers scheduler, for one sample. Its config also holds the noise schedule of training."""

    def objective(self) -> Objective:
        """Return what the network is trained to predict. By default the scheduler's config decides."""
        return Discrete(self.scheduler().config)

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        """Prepare the scheduler to denoise `noise` in so many steps, as the stock pipeline would."""
        scheduler.set_timesteps(steps)


class LatentDenoiser(Denoiser):
    """A denoiser that is one component of a diffusers pipeline, and works on the latents of that pipeline's VAE."""

    component: ClassVar[str] = "transformer"
    vae_class: ClassVar[type[Vae]] = Vae
    # What the stock pipeline assumes for each argument that training decides.
    pipeline_defaults: ClassVar[Mapping[str, Any]] = {"height": 1024, "width": 1024}

    def __init__(self, source: Source) -> None:
        self.source = source
        self.pipeline = Pipeline(source)
        self.vae = self.vae_class(self.pipeline)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.pipeline.config(self.component)

    def network(self) -> NetworkSpec:
        return self.pipeline.network(self.component)

    def scheduler(self) -> Any:
        with torch.device("cpu"):
            return self.pipeline.build("scheduler")

    def latents_per_patch(self) -> int:
        """Return how many latent pixels, along a side, make one position at the network's coarsest level."""
        stages = self.config.get("block_out_channels")
        if stages:  # A UNet halves the sides between its stages.
            return 2 ** (len(stages) - 1)
        return 2

    def read_file(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Apply what a single file holds beside the network's weights: its encoders, or its noise schedule.

        `recorded` is the run's `from_data`, and the result is added to it. If its `reads_whole_file` is false, the run
        was started by a release that ignored parts of the file, and must go on ignoring them. A new run may be refused
        here, if the file is ambiguous.
        """
        return {}

    def notices(self) -> list[str]:
        """Return what the user should know about the model before its weights are downloaded."""
        return []

    def pipeline_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Return the stock pipeline's arguments, given those that the task has decided, such as the size."""
        return call
