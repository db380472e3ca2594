"""The Sampler of a diffusion family. It draws what the stock pipeline would, with the network that is in training."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nbmem.data.pictures import Picture
from nbmem.models.diffusion.options import SampleOptions
from nbmem.models.diffusion.task import BLANK, DenoisingTask, LatentTask
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.sampler import Sampler
from nbmem.runs.folder import Sample


class DenoisingSampler(Sampler):
    """Runs the model's scheduler from noise to data."""

    def __init__(self, task: DenoisingTask, options: SampleOptions) -> None:
        self.task = task
        self.options = options
        self.passes_per_sample = 2 * options.steps if options.is_guided else options.steps

    def denoise(
        self, trainer: LoadedModel, noise: Tensor, conditions: Sequence[Tensors], generator: torch.Generator
    ) -> Tensor:
        """Turn noise into data, both on the host. `conditions` is [conditional], or [conditional, unconditional]."""
        model = self.task.model
        scheduler = model.scheduler()
        model.set_timesteps(scheduler, self.options.steps, noise)
        # All schedulers have `step`. Only some scale the first noise, scale each input, or draw noise of their own.
        sample = noise * getattr(scheduler, "init_noise_sigma", 1)
        scale_input = getattr(scheduler, "scale_model_input", lambda sample, _time: sample)
        step_arguments = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        for time in scheduler.timesteps:
            noisy = scale_input(sample, time).to(trainer.device)
            timestep = torch.full((len(noisy),), self.task.objective.timestep(float(time)), device=trainer.device)
            predictions = [
                model.predict(trainer.model, noisy, timestep, given, trainer.dtype).float().cpu()
                for given in conditions
            ]
            sample = scheduler.step(self._guided(*predictions), time, sample, **step_arguments).prev_sample
        return sample

    def guidance_scale(self) -> float | Tensor:
        return self.options.guidance

    def _guided(self, conditional: Tensor, unconditional: Tensor | None = None) -> Tensor:
        if unconditional is None:
            return conditional
        return unconditional + self.guidance_scale() * (conditional - unconditional)


class LatentSampler(DenoisingSampler, ABC):
    """Denoises latents, decodes them, and writes a file for each request."""

    task: LatentTask

    @abstractmethod
    def conditions(self, trainer: LoadedModel, request: Picture) -> list[Tensors]:
        """Return what the network is given for a request and then, under guidance, for the unconditional pass."""

    def sample(self, trainer: LoadedModel, requests: Sequence[Picture], stem: Path) -> list[Sample]:
        samples = []
        for index, request in enumerate(requests):
            # The noise is the same each time, so that samples show what training changed.
            if self.options.seeds == 1:
                seed, label = index, self.label(request)
            else:
                seed, label = request.variant, f"{self.label(request)} (seed {request.variant})"
            file = self.write(f"{stem}-{index + 1}", self.draw(trainer, request, seed), request)
            samples.append(Sample(label, file=file))
        return samples

    def label(self, request: Picture) -> str:
        """Return what a sample is shown to answer."""
        return request.file or request.text

    def draw(self, trainer: LoadedModel, request: Picture, seed: int) -> np.ndarray:
        """Return the model's answer to a request, as uint8 frames x height x width x 3."""
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(1, *self.task.latent_shape(request), generator=generator)
        latents = self.denoise(trainer, noise, self.conditions(trainer, request), generator)
        return self.task.vae.decode(trainer, latents)

    def write(self, stem: str, frames: np.ndarray, request: Picture) -> str:
        """Write a sample, and return the file's name. A video model overrides this for more than one frame."""
        file = f"{stem}.png"
        Image.fromarray(frames[0]).save(file)
        return file

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        latents = torch.zeros(1, *self.task.latent_shape(BLANK), device=trainer.device)
        first = {name: tensor[:1] for name, tensor in batch.items()}
        self.task.model.predict(trainer.model, latents, first["timestep"], first, trainer.dtype)
        self.task.vae.dry_decode(trainer, latents)


class PromptSampler(LatentSampler):
    """Draws from prompts. A request is a `Picture` with no file, whose `variant` is its seed."""

    def requests(self, asked: Sequence[str], validation: Sequence[Picture]) -> list[Picture]:
        held_out_caption = validation[0].text if validation else self.options.prompt or "a photo"
        prompts = asked or self.options.prompts or [held_out_caption]
        if self.options.trigger:
            prompts = [prompt.replace("[trigger]", self.options.trigger) for prompt in prompts]
        return [Picture("", prompt, variant=seed) for prompt in prompts for seed in range(self.options.seeds)]

    def conditions(self, trainer: LoadedModel, request: Picture) -> list[Tensors]:
        """Encode the request and, under guidance, the same with the empty prompt."""
        texts = [request.text, ""] if self.options.is_guided else [request.text]
        return [trainer.batch([replace(request, text=text)]) for text in texts]
