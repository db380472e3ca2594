"""Two changes to how an embedding looks up its rows, made with hooks so that it keeps its own class.

1. A tied weight gets one gradient. Autograd would allocate three tensors of the weight's size: the head's gradient, the
embedding's, and their sum. Here the look-up also returns the weight, and the head computes with that output. So the
head's gradient flows back through the look-up, which adds the gradient of its few rows to it in place.

2. A LoRA run may train the rows of a few tokens, `adapted_rows`. The parameter `lora_rows` holds the changes to those
rows, which are added to the result of the look-up.

Both must happen at `F.embedding` itself, because a model's class may go on to scale the rows, as Gemma's does. So a
`TorchFunctionMode` is on for as long as the embedding's `forward` runs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def hook_look_up(embedding: nn.Embedding, *, is_tied: bool) -> None:
    """Make an embedding add its `lora_rows`, if it gets any, and share its gradient with the head, if it is tied."""
    modes: list[_LookUpMode] = []

    def enter(module: nn.Module, inputs: Any) -> None:
        modes.append(_LookUpMode(module, is_tied))
        modes[-1].__enter__()

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        if modes:
            modes.pop().__exit__(None, None, None)

    embedding.register_forward_pre_hook(enter)
    embedding.register_forward_hook(leave, always_call=True)


def take_tied_weight(embedding: nn.Module) -> Tensor | None:
    """Remove and return the weight that the last look-up left for the head. It is None unless a tied weight trains."""
    return vars(embedding).pop("weight_for_head", None)


class _LookUpMode(TorchFunctionMode):
    """Intercepts `F.embedding`, to make the two changes that the top of this file describes."""

    def __init__(self, embedding: Any, is_tied: bool) -> None:
        super().__init__()
        self._embedding = embedding
        self._is_tied = is_tied

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.embedding:
            return func(*args, **kwargs)
        ids, weight = args[:2]
        embedding = self._embedding
        if self._is_tied and weight.requires_grad and torch.is_grad_enabled():
            rows, embedding.weight_for_head = _TiedLookUp.apply(weight, ids, embedding.padding_idx)
        else:
            rows = func(*args, **kwargs)
        row_changes = getattr(embedding, "lora_rows", None)
        if row_changes is None:
            return rows
        is_adapted_token = torch.stack([ids == token for token in embedding.adapted_rows], dim=-1)
        return rows + (is_adapted_token.to(row_changes.dtype) @ row_changes).to(rows.dtype)


class _TiedLookUp(torch.autograd.Function):
    """Returns the rows, and the weight for the head. Its backward pass adds the rows' gradient into the head's."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.ids = ids.flatten()
        ctx.padding_id = padding_id
        return F.embedding(ids, weight), weight.detach()

    @staticmethod
    def backward(ctx: Any, rows_grad: Tensor, head_grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        rows_grad = rows_grad.flatten(0, -2)
        if ctx.padding_id is not None:  # As in nn.Embedding, which never trains that row.
            rows_grad = rows_grad.masked_fill((ctx.ids == ctx.padding_id)[:, None], 0)
        # For reproducible sums: `index_put_` is deterministic on CUDA, and `index_add_` on the CPU.
        if head_grad.is_cuda:
            return head_grad.index_put_((ctx.ids,), rows_grad, accumulate=True), None, None
        return head_grad.index_add_(0, ctx.ids, rows_grad), None, None
