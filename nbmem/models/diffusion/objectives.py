"""What a denoising network is trained to predict, and at which noise levels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.models.model import Tensors


class Objective(ABC):
    @abstractmethod
    def draw(self, generator: torch.Generator) -> Tensors:
        """On the host: one example's noise level. It holds `timestep`, which is what the network is told."""

    @abstractmethod
    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        """The network's input, and the output that it should give, for a batch of draws."""

    def for_training(self, drawn: Tensors, options: Mapping[str, Any]) -> Tensors:
        """A draw as the options change it. Validation keeps the plain one, so that runs compare."""
        return drawn

    def timestep(self, scheduler_time: float) -> float:
        """What the network is told at one of a sampling scheduler's timesteps."""
        return scheduler_time


class Discrete(Objective):
    """DDPM's variance-preserving schedule, at a uniform timestep. The target is `epsilon`, `v_prediction` or `sample`.

    Nothing divides by the signal, which a schedule with zero terminal SNR ends without.
    """

    def __init__(self, prediction_type: str, scheduler_config: Mapping[str, Any]) -> None:
        from diffusers import DDPMScheduler

        self._prediction_type = prediction_type
        with torch.device("cpu"):
            self._alphas_cumprod = DDPMScheduler.from_config(dict(scheduler_config)).alphas_cumprod

    def draw(self, generator: torch.Generator) -> Tensors:
        return self._at(torch.randint(len(self._alphas_cumprod), (), generator=generator))

    def for_training(self, drawn: Tensors, options: Mapping[str, Any]) -> Tensors:
        """Min-SNR (Hang et al., 2023): the error on the clean data weighs min(SNR, gamma)."""
        if not (gamma := options.get("min_snr")):
            return drawn
        snr = drawn["alpha_cumprod"] / (1 - drawn["alpha_cumprod"])
        weights = {"epsilon": (gamma / snr).clamp(max=1), "v_prediction": snr.clamp(max=gamma) / (snr + 1)}
        return drawn | {"loss_weight": weights.get(self._prediction_type, snr.clamp(max=gamma))}

    def at_quantile(self, quantile: Tensor) -> Tensors:
        count = len(self._alphas_cumprod)
        return self._at((quantile * count).long().clamp(max=count - 1))

    def _at(self, timestep: Tensor) -> Tensors:
        return {"timestep": timestep.float(), "alpha_cumprod": self._alphas_cumprod.take(timestep)}

    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        alpha_cumprod = _for_each(drawn["alpha_cumprod"], clean)
        alpha, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        noisy = alpha * clean + sigma * noise
        if self._prediction_type == "v_prediction":
            return noisy, alpha * noise - sigma * clean
        return noisy, noise if self._prediction_type == "epsilon" else clean


class Edm(Objective):
    """Karras et al.'s preconditioning for data of unit variance, with ln(sigma) ~ N(0.7, 1.6²).

    Their weighted error on the denoised data equals the plain error on this target, which is better conditioned.
    """

    def draw(self, generator: torch.Generator) -> Tensors:
        sigma = (0.7 + 1.6 * torch.randn((), generator=generator)).exp()
        return {"timestep": sigma.log() / 4, "sigma": sigma}

    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        sigma = _for_each(drawn["sigma"], clean)
        scale = (sigma**2 + 1).rsqrt()
        return (clean + sigma * noise) * scale, (noise - sigma * clean) * scale


class Flow(Objective):
    """Flow matching on the straight line from the data to the noise. The timestep is the noise's share, and uniform."""

    def draw(self, generator: torch.Generator) -> Tensors:
        return {"timestep": torch.randint(1, 1001, (), generator=generator) / 1000}

    def for_training(self, drawn: Tensors, options: Mapping[str, Any]) -> Tensors:
        shift, share = options.get("timestep_shift", 1.0), drawn["timestep"]
        return {"timestep": shift * share / (1 + (shift - 1) * share)}

    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        return clean.lerp(noise, _for_each(drawn["timestep"], clean)), noise - clean

    def timestep(self, scheduler_time: float) -> float:
        return scheduler_time / 1000


def objective_named(name: str | None, scheduler_config: Mapping[str, Any]) -> Objective:
    """With no name, that of the scheduler's `prediction_type`: it is how the exported pipeline reads the network."""
    name = name or scheduler_config.get("prediction_type", "epsilon")
    if name in ("edm", "flow"):
        return Edm() if name == "edm" else Flow()
    if name not in (known := ("epsilon", "v_prediction", "sample")):
        raise InputError(f"The model's scheduler has the prediction_type {name}. Use one of {', '.join(known)}.")
    return Discrete(name, scheduler_config)


def _for_each(values: Tensor, batch: Tensor) -> Tensor:
    """One value for each example, shaped to broadcast over it."""
    return values.view(-1, *[1] * (batch.ndim - 1))
