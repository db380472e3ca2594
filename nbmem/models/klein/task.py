"""klein's Task: draw a picture from its caption or, given the pictures from before an edit, make that edit.

A control picture is encoded like the result, gets no noise, and joins the network's input as further tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nbmem.data.images import load_image
from nbmem.data.pictures import Edit, Picture
from nbmem.models.diffusion.buckets import Size
from nbmem.models.diffusion.task import BLANK
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.model import Tensors
from nbmem.models.task import Encoder

# It stands for an edit at the full resolution, in a forecast that has no data.
BLANK_EDIT = Edit.of(BLANK, [BLANK])
_CONTROL = "control_"


def controls_in(batch: Tensors) -> list[Tensor]:
    """Return a batch's control pictures, or their latents, in their order."""
    count = sum(name.startswith(_CONTROL) for name in batch)
    return [batch[f"{_CONTROL}{index}"] for index in range(count)]


def _as_controls(tensors: Sequence[Tensor]) -> Tensors:
    return {f"{_CONTROL}{index}": tensor for index, tensor in enumerate(tensors)}


class EditTask(TextToImageTask):
    """Trains on `Picture`s and `Edit`s. `from_data` also says whether the run `edits`."""

    expects_edits = False  # Whether the recipe has `control`, which is all that a forecast without data knows.

    def decide(self, examples: Sequence[Picture]) -> dict[str, Any]:
        return super().decide(examples) | {"edits": any(isinstance(example, Edit) for example in examples)}

    def pipeline_call(self) -> dict[str, Any]:
        call = super().pipeline_call()
        if (self.from_data or {}).get("edits"):  # The stock pipeline gives its result the size of the picture.
            del call["height"], call["width"]
        return call

    def control_sizes(self, example: Picture) -> list[Size]:
        """Return the size that each control picture is encoded at.

        One of the result's shape takes the result's bucket, so that both are cropped alike. Any other keeps its shape.
        """
        if not isinstance(example, Edit):
            return []
        return [self.size_of(example if one.has_shape_of(example) else one) for one in example.control_pictures]

    def control_pixels(self, example: Picture) -> list[Tensor]:
        """Load an example's control pictures, each as uint8 of height x width x 3."""
        if not isinstance(example, Edit):
            return []
        sizes = zip(example.control_pictures, self.control_sizes(example), strict=True)
        return [torch.from_numpy(load_image(control, *size)) for control, size in sizes]

    def input_shapes(self, example: Picture) -> tuple[tuple[int, ...], ...]:
        return self.latent_shape(example), *map(self.vae.latent_shape, self.control_sizes(example))

    def largest(self, examples: Sequence[Picture]) -> Picture:
        if not examples and self.expects_edits:
            return BLANK_EDIT
        return super().largest(examples)

    def vae_encoder(self) -> Encoder:
        encoder = super().vae_encoder()

        def inputs(example: Picture) -> Tensors:
            return encoder.inputs(example) | _as_controls(self.control_pixels(example))

        def largest_inputs(examples: Sequence[Picture]) -> Tensors:
            controls = [torch.empty(*size, 3, dtype=torch.uint8) for size in self.control_sizes(self.largest(examples))]
            return encoder.largest_inputs(examples) | _as_controls(controls)

        def run(vae: Any, batch: Tensors, dtype: torch.dtype) -> Tensors:
            controls = [self.vae.encode(vae, pixels, dtype) for pixels in controls_in(batch)]
            return encoder.run(vae, batch, dtype) | _as_controls(controls)

        return replace(encoder, inputs=inputs, largest_inputs=largest_inputs, run=run)
