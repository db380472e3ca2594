"""Z-Image's transformer, with a forward pass that takes a padded batch.

The stock forward pass takes a list of captions of different lengths, which a forecast cannot know, because its tensors
hold no data. This one has the same layers and gives the same result, but every shape follows from the inputs' shapes.

As in the stock one, the patches and the caption are each filled up to a multiple of 32 with a learned token, which is
attended to. What lies beyond that, to match the batch's longest caption, is masked.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import ZImageTransformer2DModel
from torch import Tensor
from torch.nn import functional

from nbmem.models.zimage.blocks import Rotations, rewrite

MULTIPLE = 32  # In tokens.
PATCH_KEY = "2-1"  # The stock model's name for its layers for patches of 2x2 latents and one frame.


def rounded_up(count: Any) -> Any:
    """Round a number, or a tensor of them, up to a multiple of 32."""
    return count + -count % MULTIPLE


class BatchedZImage(ZImageTransformer2DModel):
    @classmethod
    def from_config(cls, *args: Any, **kwargs: Any) -> Any:
        network = super().from_config(*args, **kwargs)
        for block in (*network.noise_refiner, *network.context_refiner, *network.layers):
            rewrite(block)
        return network

    def forward(self, latents: Tensor, time: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
        """Return the velocity. `states` holds the padded captions, and `lengths` says how long each really is."""
        count, channels, height, width = latents.shape
        modulation = self.t_embedder(time * self.t_scale)
        attended_words = rounded_up(lengths)[:, None]

        # The picture alone. A position is (index in the text, row, column): the picture comes after the text, and its
        # filler tokens are at (0, 0, 0).
        patches = functional.pixel_unshuffle(latents, 2).unflatten(1, (channels, 4)).permute(0, 3, 4, 2, 1)
        patches = patches.reshape(count, -1, 4 * channels)
        patch_count = patches.shape[1]
        places = torch.arange(rounded_up(patch_count), device=latents.device)
        axes = attended_words + 1, places // (width // 2), places % (width // 2)
        rotations = self._rotations([torch.where(places < patch_count, axis, 0) for axis in axes], count)
        filler = self.x_pad_token.expand(count, len(places) - patch_count, -1)
        stream = torch.cat([self.all_x_embedder[PATCH_KEY](patches), filler], 1)
        for block in self.noise_refiner:
            stream = block(stream, None, rotations, modulation)

        # The text alone.
        words = torch.arange(states.shape[1], device=latents.device)
        zeros = torch.zeros_like(words)
        text_rotations = self._rotations([words + 1, zeros, zeros], count)
        text_mask = words < attended_words
        is_real = words < lengths[:, None]
        text = torch.where(is_real[..., None], self.cap_embedder(states), self.cap_pad_token)
        for block in self.context_refiner:
            text = block(text, text_mask, text_rotations)

        # Both, as one sequence.
        stream = torch.cat([stream, text], 1)
        cos, sin = (torch.cat(tables, 1) for tables in zip(rotations, text_rotations, strict=True))
        mask = functional.pad(text_mask, (len(places), 0), value=True)
        for block in self.layers:
            stream = block(stream, mask, (cos, sin), modulation)

        output = self.all_final_layer[PATCH_KEY](stream[:, :patch_count], modulation)
        output = output.view(count, height // 2, width // 2, 4, channels).permute(0, 4, 3, 1, 2)
        return functional.pixel_shuffle(output.flatten(1, 2), 2)

    def _rotations(self, positions: Sequence[Tensor], count: int) -> Rotations:
        """Return the rotary embedding of positions on three axes. Two neighbouring columns share each angle."""
        angles = []
        for position, width in zip(positions, self.config.axes_dims, strict=True):
            exponents = torch.arange(0, width, 2, dtype=torch.float64, device=position.device) / -width
            frequencies = self.config.rope_theta**exponents
            angles.append((position.expand(count, -1)[..., None] * frequencies).float())
        joined = torch.cat(angles, -1).repeat_interleave(2, -1)
        return joined.cos(), joined.sin()
