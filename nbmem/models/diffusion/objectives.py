"""What a denoising network is trained to predict, and at which noise levels.

In the formulas, x is the clean data and e is the noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.models.diffusion.options import TrainOptions
from nbmem.models.model import Tensors

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")


class Objective(ABC):
    """A way to add noise to data, and the target that the network learns from the result."""

    @abstractmethod
    def draw(self, generator: torch.Generator) -> Tensors:
        """Draw one example's noise level, on the host. The result has at least `timestep`, the network's input."""

    @abstractmethod
    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        """Return the network's input and the output that it should give, for a batch of draws."""

    def for_training(self, drawn: Tensors, options: TrainOptions) -> Tensors:
        """Apply the training options to a draw. Validation skips this, so that the losses of runs are comparable."""
        return drawn

    def timestep(self, scheduler_time: float) -> float:
        """Convert one of a sampling scheduler's timesteps to the `timestep` that the network is given."""
        return scheduler_time


class Discrete(Objective):
    """DDPM's variance-preserving schedule: the input is alpha x + sigma e, with alpha² + sigma² = 1.

    The timestep is uniform. The target is the scheduler's `prediction_type`, because that is how the exported pipeline
    will read the network. Nothing divides by alpha, which is 0 at the end of a schedule with zero terminal SNR.
    """

    def __init__(self, scheduler_config: Mapping[str, Any]) -> None:
        from diffusers import DDPMScheduler

        self.prediction_type = scheduler_config.get("prediction_type", "epsilon")
        if self.prediction_type not in PREDICTION_TYPES:
            raise InputError(
                f"The model's scheduler has the prediction_type {self.prediction_type}. "
                f"Use a model with one of {', '.join(PREDICTION_TYPES)}."
            )
        with torch.device("cpu"):
            self._alphas_cumprod = DDPMScheduler.from_config(dict(scheduler_config)).alphas_cumprod

    def draw(self, generator: torch.Generator) -> Tensors:
        return self._at(torch.randint(len(self._alphas_cumprod), (), generator=generator))

    def at_quantile(self, quantile: Tensor) -> Tensors:
        """Return the noise level at this quantile of the schedule, from 0 (nearly clean) to 1 (noisiest)."""
        count = len(self._alphas_cumprod)
        return self._at((quantile * count).long().clamp(max=count - 1))

    def _at(self, timestep: Tensor) -> Tensors:
        return {"timestep": timestep.float(), "alpha_cumprod": self._alphas_cumprod.take(timestep)}

    def for_training(self, drawn: Tensors, options: TrainOptions) -> Tensors:
        """Add the min-SNR loss weight (Hang et al., 2023), which weights the squared error on x by min(SNR, gamma)."""
        gamma = options.min_snr
        if not gamma:
            return drawn
        snr = drawn["alpha_cumprod"] / (1 - drawn["alpha_cumprod"])
        # The squared error on e is SNR times that on x, and the one on the velocity is SNR + 1 times.
        if self.prediction_type == "epsilon":
            weight = (gamma / snr).clamp(max=1)
        elif self.prediction_type == "v_prediction":
            weight = snr.clamp(max=gamma) / (snr + 1)
        else:
            weight = snr.clamp(max=gamma)
        return drawn | {"loss_weight": weight}

    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        alpha_cumprod = _for_each_example(drawn["alpha_cumprod"], clean)
        alpha = alpha_cumprod.sqrt()
        sigma = (1 - alpha_cumprod).sqrt()
        noisy = alpha * clean + sigma * noise
        if self.prediction_type == "epsilon":
            return noisy, noise
        if self.prediction_type == "v_prediction":
            return noisy, alpha * noise - sigma * clean
        return noisy, clean


class Edm(Objective):
    """The preconditioning of Karras et al. (2022) for data of unit variance, with ln(sigma) ~ N(0.7, 1.6²).

    The input is (x + sigma e) / sqrt(sigma² + 1), and the target is (e - sigma x) / sqrt(sigma² + 1). The plain error
    on that target equals their weighted error on the denoised data, and is better conditioned.
    """

    def draw(self, generator: torch.Generator) -> Tensors:
        sigma = (0.7 + 1.6 * torch.randn((), generator=generator)).exp()
        return {"timestep": sigma.log() / 4, "sigma": sigma}  # The timestep is the paper's c_noise.

    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        sigma = _for_each_example(drawn["sigma"], clean)
        scale = (sigma**2 + 1).rsqrt()
        return (clean + sigma * noise) * scale, (noise - sigma * clean) * scale


class Flow(Objective):
    """Flow matching: the input is (1 - t) x + t e for a uniform timestep t, and the target is the velocity e - x."""

    def draw(self, generator: torch.Generator) -> Tensors:
        return {"timestep": torch.randint(1, 1001, (), generator=generator) / 1000}

    def for_training(self, drawn: Tensors, options: TrainOptions) -> Tensors:
        """Multiply the odds t / (1 - t) by `timestep_shift`."""
        shift = options.timestep_shift
        timestep = drawn["timestep"]
        return {"timestep": shift * timestep / (1 + (shift - 1) * timestep)}

    def noisy_and_target(self, clean: Tensor, noise: Tensor, drawn: Tensors) -> tuple[Tensor, Tensor]:
        return clean.lerp(noise, _for_each_example(drawn["timestep"], clean)), noise - clean

    def timestep(self, scheduler_time: float) -> float:
        return scheduler_time / 1000  # diffusers' schedulers count from 0 to 1000, and t runs from 0 to 1.


def _for_each_example(values: Tensor, batch: Tensor) -> Tensor:
    """Shape one value for each example so that it broadcasts over that example."""
    return values.view(-1, *[1] * (batch.ndim - 1))
