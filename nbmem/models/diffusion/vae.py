"""The frozen VAE: pictures to latents for training, and latents to pictures for samples.

Decoding a whole 1024 px picture in fp32 takes more memory than a training step does. So a sample is decoded in
overlapping tiles. Each tile is weighted by a tent that peaks at its centre, so that the tiles fade into each other.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from nbmem.models.diffusion.buckets import Size
from nbmem.models.diffusion.pipeline import Pipeline, current_name
from nbmem.models.model import LoadedModel, NetworkSpec


class Vae:
    """Stable Diffusion's kind of VAE. Its latents are a draw from the posterior, shifted and scaled."""

    # In latent pixels.
    tile_side: ClassVar[int] = 64
    tile_overlap: ClassVar[int] = 16

    frames_at_once: ClassVar[int] = 5  # How many of a clip's latent frames are decoded together.

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.config = pipeline.config("vae")
        self.channels: int = self.config.get("latent_channels") or self.config["z_dim"]
        stages = self.config.get("block_out_channels") or self.config["dim_mult"]
        self.pixels_per_latent: int = 2 ** (len(stages) - 1)
        self.scale = self.config.get("scaling_factor", 0.18215)
        self.shift = self.config.get("shift_factor") or 0.0
        self.has_temporal_decoder = self.config["_class_name"] == "AutoencoderKLTemporalDecoder"

    def network(self, half: Literal["encoder", "decoder"]) -> NetworkSpec:
        """Return how to load the encoder or the decoder alone."""

        def without_other_half(vae: nn.Module) -> nn.Module:
            delattr(vae, "decoder" if half == "encoder" else "encoder")
            return vae

        needs_fp32 = not self.fits_fp16()
        if self.has_temporal_decoder and half == "decoder":  # The stock video pipeline upcasts only the encoder.
            needs_fp32 = False
        fp32_layers = ("*",) if needs_fp32 else ()
        return self.pipeline.network(
            "vae", without_other_half, name=f"vae.{half}", rename=current_name, fp32_layers=fp32_layers
        )

    def fits_fp16(self) -> bool:
        """Return whether its activations are known to stay within fp16's range. SDXL's, for one, do not."""
        return not self.config.get("force_upcast", True)

    def latent_shape(self, size: Size) -> tuple[int, ...]:
        height, width = size
        return self.channels, height // self.pixels_per_latent, width // self.pixels_per_latent

    # From pictures to latents.

    def encode(self, vae: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Encode a batch of uint8 pictures to the posterior's moments. These are cached, and `latents` reads them."""
        return posterior_moments(vae, pixels, dtype)

    def latents(self, moments: Tensor, noise: Tensor) -> Tensor:
        """Draw from the posterior, and return that in fp32 at the scale that the network is trained on."""
        mean, log_variance = moments.float().chunk(2, dim=-3)
        deviation = (log_variance.clamp(-30, 20) / 2).exp()  # The bounds are diffusers'.
        return (mean + deviation * noise - self.shift) * self.scale

    # From latents to pictures.

    def frames(self, latents: Tensor) -> Tensor:
        """Return the latents of a batch of one as frames x channels x height x width."""
        return latents.flatten(0, -4)

    def decode(self, trainer: LoadedModel, latents: Tensor) -> np.ndarray:
        """Decode a batch of one, given on the host, to uint8 frames x height x width x 3."""
        pictures = []
        with trainer.load_network(self.network("decoder")) as vae:
            for frames in self.frames(latents).split(self.frames_at_once):
                signal = self._decode_in_tiles(vae, frames, trainer.device)
                pictures.append((signal.nan_to_num_().clamp_(-1, 1) * 127.5 + 128).byte())
        return torch.cat(pictures).permute(0, 2, 3, 1).contiguous().numpy()

    def dry_decode(self, trainer: LoadedModel, latents: Tensor) -> None:
        """Decode one tile of the size that `decode` would use, for the forecast."""
        count, channels, height, width = self.frames(latents).shape
        shape = min(count, self.frames_at_once), channels, self._tiles(height)[0].stop, self._tiles(width)[0].stop
        with trainer.load_network(self.network("decoder")) as vae:
            self.decode_tile(vae, torch.zeros(shape, device=trainer.device))

    def decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode some frames of one tile, to values from -1 to 1."""
        latents = (latents / self.scale + self.shift).to(vae.decoder.conv_in.weight.dtype)
        if self.has_temporal_decoder:
            return vae.decode(latents, num_frames=len(latents)).sample
        return vae.decode(latents).sample

    def _decode_in_tiles(self, vae: Any, frames: Tensor, device: torch.device) -> Tensor:
        zoom = self.pixels_per_latent
        height, width = frames.shape[-2:]
        weights = torch.zeros(height * zoom, width * zoom)
        total = None
        for rows, columns in itertools.product(self._tiles(height), self._tiles(width)):
            tile = self.decode_tile(vae, frames[..., rows, columns].to(device)).cpu()
            if total is None:  # A video's decoder makes more frames than it is given, so only a tile tells how many.
                total = torch.zeros(len(tile), 3, *weights.shape)
            weight = _tent(tile.shape[-2])[:, None] * _tent(tile.shape[-1])
            down = slice(rows.start * zoom, rows.stop * zoom)
            across = slice(columns.start * zoom, columns.stop * zoom)
            total[..., down, across] += tile * weight
            weights[down, across] += weight
        assert total is not None
        return total.div_(weights)

    def _tiles(self, length: int) -> list[slice]:
        """Return the fewest overlapping tiles of one size that cover a side."""
        # n tiles of side s that overlap by o cover n s - (n - 1) o. Solve that for n, and then for s.
        count = max(1, math.ceil((length - self.tile_overlap) / (self.tile_side - self.tile_overlap)))
        side = math.ceil((length + (count - 1) * self.tile_overlap) / count)
        starts = np.linspace(0, length - side, count).astype(int).tolist()
        return [slice(start, start + side) for start in starts]


def to_signal(pixels: Tensor) -> Tensor:
    """Convert uint8 with channels last to fp32 from -1 to 1 with channels first."""
    return (pixels.movedim(-1, -3) / 127.5 - 1).contiguous()


def posterior_moments(
    vae: Any, pictures: Tensor, dtype: torch.dtype, convert: Callable[[Tensor], Tensor] = to_signal
) -> Tensor:
    """Return the posterior's mean and log variance, joined along the channels.

    One picture is converted and encoded at a time, so that no batch size needs more memory than another.
    """
    singles = pictures.flatten(0, -4).split(1)
    moments = [vae.encode(convert(picture).to(dtype)).latent_dist.parameters for picture in singles]
    return torch.cat(moments).unflatten(0, pictures.shape[:-3])


def _tent(length: int) -> Tensor:
    """Return weights that rise to the middle and fall again: 1, 2, 3, 2, 1 for a length of 5."""
    rising = torch.arange(1.0, length + 1)
    return torch.minimum(rising, rising.flip(0))
