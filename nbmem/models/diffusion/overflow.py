"""Layers whose inputs or outputs pass fp16's range, computed in 16 bits all the same.

A linear layer without a bias commutes with scaling. So each row of its input is divided by the power of two that brings
its length to 1 or less, which rounds nothing, and the output is multiplied again in fp32. No product can then exceed
the length of a row of the weights, however large the activations are.
"""

from typing import Any

import torch
from torch import Tensor, nn


def widened(tensor: Tensor) -> Tensor:
    """bf16 has the range of fp32 already."""
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def widen_outputs(*layers: nn.Module) -> None:
    for layer in layers:
        layer.register_forward_hook(lambda _, __, output: widened(output))


def guard(first: nn.Module, last: nn.Module | None = None, *, mixes_tokens: bool = False) -> None:
    """From the input of `first` to the output of `last`, all must be linear. As hooks, they enclose an adapter too."""
    scale: dict[None, Tensor] = {}

    def shrink(_: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        lengths = torch.linalg.vector_norm(inputs[0].detach(), dim=-1, keepdim=True, dtype=torch.float32)
        lengths = lengths.amax(-2, keepdim=True) if mixes_tokens else lengths
        scale[None] = lengths.clamp_(min=1).log2_().ceil_().exp2_()
        return (inputs[0] / scale[None]).to(inputs[0].dtype)

    def restore(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output * scale.pop(None).to(torch.float32 if output.dtype == torch.float16 else output.dtype)

    first.register_forward_pre_hook(shrink)
    (last or first).register_forward_hook(restore)


def guard_attention(values: nn.Module, output: nn.Module) -> None:
    guard(output)
    guard(values, output, mixes_tokens=True)
