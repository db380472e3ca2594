"""The frozen VAE: pictures to latents for training, and latents to pictures for samples."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbmem.models.diffusion.pipeline import Pipeline, current_name
from nbmem.models.model import LoadedModel, NetworkSpec

Size = tuple[int, int]  # Height, then width.


class Vae:
    # Decoding a whole 1024 px picture in fp32 takes more memory than a training step does. In latent pixels:
    tile, overlap = 64, 16
    frames_at_once = 5

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.config = pipeline, (config := pipeline.config("vae"))
        self.channels = config.get("latent_channels") or config["z_dim"]
        self.pixels_per_latent = 2 ** (len(config.get("block_out_channels") or config["dim_mult"]) - 1)
        self.scale, self.shift = config.get("scaling_factor", 0.18215), config.get("shift_factor") or 0.0
        self.is_temporal = config["_class_name"] == "AutoencoderKLTemporalDecoder"

    def part(self, half: str) -> NetworkSpec:
        """The encoder or the decoder alone."""

        def halve(vae: nn.Module) -> nn.Module:
            delattr(vae, "decoder" if half == "encoder" else "encoder")
            return vae

        # The video pipeline, too, upcasts only the encoder.
        fp32 = self.config.get("force_upcast", True) and not (self.is_temporal and half == "decoder")
        return self.pipeline.part(
            "vae", halve, name=f"vae.{half}", rename=current_name, fp32_layers=("*",) if fp32 else ()
        )

    def latent_shape(self, size: Size) -> tuple[int, ...]:
        return self.channels, size[0] // self.pixels_per_latent, size[1] // self.pixels_per_latent

    def encode(self, vae: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """What the cache holds, for `latents`."""
        return encode(vae, pixels, dtype)

    def latents(self, moments: Tensor, noise: Tensor) -> Tensor:
        """A draw from the posterior, in the scale that the network is trained on."""
        mean, log_variance = moments.float().chunk(2, dim=-3)
        return (mean + (log_variance.clamp(-30, 20) / 2).exp() * noise - self.shift) * self.scale

    def frames(self, latents: Tensor) -> Tensor:
        """Of a batch of one, as N x C x h x w."""
        return latents.flatten(0, -4)

    def decode(self, trainer: LoadedModel, latents: Tensor) -> np.ndarray:
        """A batch of one on the host, as uint8 pictures, N x H x W x 3. Tiles fade into each other."""
        zoom, (height, width) = self.pixels_per_latent, latents.shape[-2:]
        pictures = []
        with trainer.load_network(self.part("decoder")) as vae:
            for frames in self.frames(latents).split(self.frames_at_once):
                total, weights = None, torch.zeros(height * zoom, width * zoom)
                for rows, columns in itertools.product(self._tiles(height), self._tiles(width)):
                    tile = self.decode_tile(vae, frames[..., rows, columns].to(trainer.device)).cpu()
                    total = torch.zeros(len(tile), 3, *weights.shape) if total is None else total
                    weight = _tent(tile.shape[-2])[:, None] * _tent(tile.shape[-1])
                    down, across = (slice(side.start * zoom, side.stop * zoom) for side in (rows, columns))
                    total[..., down, across] += tile * weight
                    weights[down, across] += weight
                assert total is not None
                pictures.append((total.div_(weights).nan_to_num_().clamp_(-1, 1) * 127.5 + 128).byte())
        return torch.cat(pictures).permute(0, 2, 3, 1).contiguous().numpy()

    def dry_sample(self, trainer: LoadedModel, latents: Tensor) -> None:
        count, channels, height, width = self.frames(latents).shape
        shape = (min(count, self.frames_at_once), channels, self._tiles(height)[0].stop, self._tiles(width)[0].stop)
        with trainer.load_network(self.part("decoder")) as vae:
            self.decode_tile(vae, torch.zeros(shape, device=trainer.device))

    def decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        latents = (latents / self.scale + self.shift).to(vae.decoder.conv_in.weight.dtype)
        return (vae.decode(latents, len(latents)) if self.is_temporal else vae.decode(latents)).sample

    def _tiles(self, length: int) -> list[slice]:
        """The fewest overlapping tiles of one size that cover a side."""
        count = max(1, math.ceil((length - self.overlap) / (self.tile - self.overlap)))
        tile = math.ceil((length + (count - 1) * self.overlap) / count)
        return [slice(start, start + tile) for start in np.linspace(0, length - tile, count).astype(int).tolist()]


def to_signal(pixels: Tensor) -> Tensor:
    """From uint8 with channels last, to fp32 in [-1, 1] with channels first."""
    return (pixels.movedim(-1, -3) / 127.5 - 1).contiguous()


def encode(vae: Any, pictures: Tensor, dtype: torch.dtype, convert: Callable[[Tensor], Tensor] = to_signal) -> Tensor:
    """The posterior's mean and log variance, joined. One picture at a time, so that no batch size costs more."""
    moments = [vae.encode(convert(one).to(dtype)).latent_dist.parameters for one in pictures.flatten(0, -4).split(1)]
    return torch.cat(moments).unflatten(0, pictures.shape[:-3])


def _tent(length: int) -> Tensor:
    rising = torch.arange(1.0, length + 1)
    return torch.minimum(rising, rising.flip(0))
