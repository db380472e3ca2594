"""Carries any number of pictures, of any sizes, in one row of a batch.

A batch has one row for each example, and is padded and cut into micro-batches row by row. transformers instead wants
all the pictures of a batch joined along their first dimension, whether that counts pictures, tiles or patches. So a
row holds each input of its pictures flattened, beside their shapes, and `joined` undoes that for a micro-batch.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbmem.models.model import Tensors

VALUES, SHAPES = "picture values of ", "picture shapes of "


class _Grid(Tensor):
    """The sizes of pictures in patches. Qwen's models take their `prod`, a kernel that CUDA compiles at its first use.

    That fails where two versions of CUDA are installed. So this one method runs on the host.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # type: ignore[assignment]  # Results are plain tensors.

    def prod(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.cpu().prod(*args, **kwargs).to(self.device)


def for_model(inputs: Tensors) -> Tensors:
    """Return the inputs of a batch's pictures as the model is to get them, once they are on its device."""
    return {
        name: one.as_subclass(_Grid) if name.endswith("grid_thw") and one.is_cuda else one
        for name, one in inputs.items()
    }


def as_row(pictures: Sequence[Tensors], like: Tensors) -> Tensors:
    """Return the inputs of a row's pictures. `like` is any picture's, for the names and the dtypes of an empty row."""
    row = {}
    for name, example in like.items():
        tensors = [picture[name] for picture in pictures]
        row[VALUES + name] = torch.cat([example.new_empty(0), *(tensor.flatten() for tensor in tensors)])
        shapes = [list(tensor.shape) for tensor in tensors]
        row[SHAPES + name] = torch.tensor(shapes, dtype=torch.long).view(len(tensors), example.dim())
    return row


def has_rows(batch: Tensors) -> bool:
    """Return whether a batch's rows were made by `as_row`. They may all be empty."""
    return any(key.startswith(SHAPES) for key in batch)


def joined(batch: Tensors) -> Tensors:
    """Return the inputs of all the pictures in a batch, or {} if it has none.

    An input of which the batch has only the shapes is filled with ones.
    """
    inputs = {}
    for key in [key for key in batch if key.startswith(SHAPES)]:
        name = key.removeprefix(SHAPES)
        tensors = []
        for row, padded_shapes in enumerate(batch[key].tolist()):
            shapes = [shape for shape in padded_shapes if any(shape)]
            if VALUES + name in batch:
                tensors += _unflattened(batch[VALUES + name][row], shapes)
            else:
                tensors += [batch[key].new_ones((), dtype=torch.float16).expand(shape) for shape in shapes]
        if tensors:
            inputs[name] = _padded_and_joined(tensors)
    return for_model(inputs)


def join_pictures(pictures: Sequence[Tensors]) -> Tensors:
    """Return the inputs of several pictures as those of one batch."""
    return {name: _padded_and_joined([picture[name] for picture in pictures]) for name in pictures[0]}


def _unflattened(values: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    lengths = [math.prod(shape) for shape in shapes]
    return [part.view(*shape) for part, shape in zip(values[: sum(lengths)].split(lengths), shapes, strict=True)]


def _padded_and_joined(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension, and pad the others with zeros, as every processor does for a batch."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [most - size for most, size in zip(largest, tensor.shape[1:], strict=True)]
        amounts = [amount for count in reversed(missing) for amount in (0, count)]
        padded.append(F.pad(tensor, amounts) if any(missing) else tensor)
    return torch.cat(padded)
