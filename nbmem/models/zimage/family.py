"""Z-Image: flow matching on one sequence of patches and of Qwen3's states, each padded with a learned token."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.diffusion.overflow import guard, guard_attention, widen_outputs
from nbmem.models.diffusion.text_encoders import Qwen, TextEncoder
from nbmem.models.diffusion.text_to_image import FlowTransformer
from nbmem.models.model import Tensors
from nbmem.models.zimage.spec import LAYOUT

MULTIPLE, LONGEST_CAPTION = 32, 512  # In tokens.
_TEMPLATE_TOKENS = 8


def _rounded_up(count: Any) -> Any:
    return count + -count % MULTIPLE


class UnpaddedQwen(Qwen):
    def tokens(self, text: str) -> Tensors:
        tokens = super().tokens(text)
        length = _rounded_up(int(tokens["attention_mask"].sum()))
        return {name: tensor[:length] for name, tensor in tokens.items()}

    def longest(self, captions: Sequence[str]) -> int:
        """No token is shorter than a byte."""
        most_bytes = max((len(text.encode()) for text in captions), default=self.length)
        return min(self.length, _rounded_up(most_bytes + _TEMPLATE_TOKENS))


def _forward(model: Any, picture: Tensor, time: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
    """The stock one takes lists, whose lengths a forecast cannot know. This takes a padded batch, and masks it."""
    count, channels, height, width = picture.shape
    patches = functional.pixel_unshuffle(picture, 2).unflatten(1, (channels, 4)).permute(0, 3, 4, 2, 1)
    patches = patches.reshape(count, -1, 4 * channels)
    size, text_size = patches.shape[1], states.shape[1]
    places, words = (torch.arange(n, device=picture.device) for n in (_rounded_up(size), text_size))
    attended = _rounded_up(lengths)[:, None]

    # A position is (index in the text, row, column). The picture follows the text, and its padding is at 0.
    axes = attended + 1, places // (width // 2), places % (width // 2)
    rotations = _rotations(model.config, [axis * (places < size) for axis in axes], count)
    text_rotations = _rotations(model.config, [words + 1, words * 0, words * 0], count)
    modulation, text_mask = model.t_embedder(time * model.t_scale), words < attended

    padding = model.x_pad_token.expand(count, len(places) - size, -1)
    stream = torch.cat([model.all_x_embedder["2-1"](patches), padding], 1)
    for block in model.noise_refiner:
        stream = block(stream, None, rotations, modulation)
    text = torch.where((words < lengths[:, None])[..., None], model.cap_embedder(states), model.cap_pad_token)
    for block in model.context_refiner:
        text = block(text, text_mask, text_rotations)
    stream, rotations = torch.cat([stream, text], 1), torch.cat([rotations, text_rotations], 1)
    mask = functional.pad(text_mask, (len(places), 0), value=True)
    for block in model.layers:
        stream = block(stream, mask, rotations, modulation)

    output = model.all_final_layer["2-1"](stream[:, :size], modulation)
    output = output.view(count, height // 2, width // 2, 4, channels).permute(0, 4, 3, 1, 2)
    return functional.pixel_shuffle(output.flatten(1, 2), 2)


def _rotations(config: Any, positions: Sequence[Tensor], count: int) -> Tensor:
    angles = []
    for position, width in zip(positions, config.axes_dims, strict=True):
        exponents = torch.arange(0, width, 2, dtype=torch.float64, device=position.device) / -width
        angles.append((position.expand(count, -1)[..., None] * config.rope_theta**exponents).float())
    joined = torch.cat(angles, -1)
    return torch.view_as_complex(torch.stack([joined.cos(), joined.sin()], -1))


class ZImage(FlowTransformer):
    layout = LAYOUT
    sample_steps, sample_guidance = 28, 4.0
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024}

    def within_fp16s_range(self, model: Any) -> nn.Module:
        for block in self.blocks(model):
            attention, feed_forward = block.get_submodule("attention"), block.get_submodule("feed_forward")
            guard_attention(attention.get_submodule("to_v"), attention.get_submodule("to_out.0"))
            guard(feed_forward.get_submodule("w3"))
            guard(feed_forward.get_submodule("w2"))
        widen_outputs(model.all_x_embedder["2-1"], model.cap_embedder)
        model.__class__ = type(type(model).__name__, (type(model),), {"forward": _forward})
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.noise_refiner, *model.context_refiner, *model.layers]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block.get_submodule("attention") for block in self.blocks(model)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[block.get_submodule("feed_forward")] for block in self.blocks(model)]

    def text_encoders(self) -> list[TextEncoder]:
        last_but_one = self.pipeline.config("text_encoder")["num_hidden_layers"] - 1
        return [UnpaddedQwen(self.pipeline, LONGEST_CAPTION, [last_but_one], thinks=True)]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        """Its time runs from the noise to the picture. The states may pass fp16's range, and meet a norm first."""
        states = given["states"].to(torch.float32 if dtype == torch.float16 else dtype)
        return -model(noisy.to(dtype), 1 - timestep, states, given["lengths"])

    @property
    def is_guided(self) -> bool:
        return self.guidance_scale() > 1

    def guidance_scale(self) -> float:
        """The stock pipeline's scale counts from 0."""
        return 1 + self.option("sample_guidance", self.sample_guidance)

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps).tolist())


FAMILY = ZImage
