"""The head of a language model, which computes the loss without ever holding the whole logits.

The problem: logits are tokens x vocabulary. At 4,096 tokens of Qwen3 that is 2.3 GiB in fp32, and the usual
cross-entropy holds about three such tensors.

The method: go through the vocabulary in chunks. For a row of logits z with the label y,

    loss = logsumexp(z) - z[y]        d loss / d z = softmax(z) - onehot(y)

The forward pass keeps only each chunk's logsumexp and z[y]. The backward pass computes each chunk's logits again, and
gets its part of the softmax as exp(z - logsumexp(z)). A row may have several labels, each with a loss of its own, from
which replay makes a divergence. Their gradients add up.

The chunks run over the vocabulary and not over the rows, so that each writes its own part of the weight's gradient.
Chunks of rows would each make a whole gradient, and would add those up in 16 bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbmem.memory.layer_ops import PLAIN, LayerOps

CHUNK_ELEMENTS = 2**23  # About the most elements in one chunk of the logits, or of the weight.
CHUNK_MULTIPLE = 64  # Tensor cores are fastest on sizes that are multiples of this.


@dataclass(frozen=True)
class Squash:
    """What an architecture does to its logits: it may scale them, and then bound them as cap * tanh(z / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        """Return the squashed logits. If that changes them they are in fp32, and fp32 ones are changed in place."""
        if self.scale != 1 or self.cap:
            logits = logits.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits


class Head(nn.Linear):
    """The output layer. It returns logits or, if it is given `labels`, the cross-entropy at each position."""

    squash = Squash()
    layer_ops = PLAIN
    # The tokens whose rows train in a LoRA run. LoRA then adds the parameter `lora_rows`, which holds their changes.
    adapted_rows: Sequence[int] = ()

    @classmethod
    def in_place_of(cls, linear: nn.Linear, squash: Squash) -> "Head":
        """Make a head with the very parameters of a plain one, so that a tied weight stays tied."""
        head = cls(linear.in_features, linear.out_features, bias=linear.bias is not None, device="meta")
        head.weight = linear.weight
        head.bias = linear.bias
        head.squash = squash
        return head

    def forward(self, hidden: Tensor, labels: Tensor | None = None, tied_weight: Tensor | None = None) -> Tensor:
        """Return the logits, or a loss for each of `labels`, which are one for each row or a matrix of several.

        `tied_weight` is the weight as a tied embedding has passed it on, so that both share one gradient.
        """
        weight = self.weight if tied_weight is None else tied_weight
        device_type = "cuda" if hidden.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type):
            hidden = hidden.to(torch.get_autocast_dtype(device_type))
        else:
            hidden = hidden.to(weight.dtype)
        with torch.autocast(device_type, enabled=False):
            row_changes = getattr(self, "lora_rows", None)
            added = None if row_changes is None else F.linear(hidden, row_changes.to(hidden.dtype)).float()
            if labels is not None:
                matrix = labels if labels.dim() == 2 else labels[:, None]
                losses = _CrossEntropy.apply(
                    hidden, weight, self.bias, added, self.adapted_rows, matrix, self.squash, self.layer_ops
                )
                return losses.view(labels.shape)
            # Logits are made in chunks too, because a CPU makes an fp32 copy of the weight that it multiplies.
            # They are not squashed here, as transformers' model does that to the head's output.
            chunks = _chunks(hidden, weight, self.bias, added, self.adapted_rows)
            return torch.cat([logits.float() for _, _, logits in chunks], dim=-1)


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, added: Tensor | None, added_tokens: Sequence[int]
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield each chunk of the vocabulary: its slice of token ids, its rows of the weight, and its logits.

    `added` has a column for each of `added_tokens`, which is added to that token's logits.
    """
    longest_side = max(hidden.shape[:-1].numel(), hidden.shape[-1])
    size = max(CHUNK_ELEMENTS // longest_side // CHUNK_MULTIPLE, 1) * CHUNK_MULTIPLE
    for start in range(0, len(weight), size):
        tokens = slice(start, min(start + size, len(weight)))
        rows = weight[tokens].to(hidden.dtype)
        logits = F.linear(hidden, rows, None if bias is None else bias[tokens].to(hidden.dtype))
        if added is not None:
            logits = logits.float()
            for column, column_in_chunk in _columns_in_chunk(added_tokens, tokens):
                logits[..., column_in_chunk] += added[..., column]
        yield tokens, rows, logits


def _columns_in_chunk(some_tokens: Sequence[int], chunk: slice) -> list[tuple[int, int]]:
    """Return (index in `some_tokens`, index in the chunk) for each of `some_tokens` that lies in the chunk."""
    return [(at, token - chunk.start) for at, token in enumerate(some_tokens) if chunk.start <= token < chunk.stop]


class _CrossEntropy(torch.autograd.Function):
    """The head's product and the loss of each label, as the top of this file derives them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        added: Tensor | None,
        added_tokens: Sequence[int],
        labels: Tensor,
        squash: Squash,
        ops: LayerOps,
    ) -> Tensor:
        label_logit = hidden.new_zeros(labels.shape, dtype=torch.float32)
        chunk_log_sums = []
        for tokens, _, logits in _chunks(hidden, weight, bias, added, added_tokens):
            chunk_log_sums.append(ops.score_logits(squash.apply_(logits), labels - tokens.start, label_logit))
        log_sum = torch.cat(chunk_log_sums, 1).logsumexp(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, added, labels, log_sum)
        ctx.added_tokens = added_tokens
        ctx.squash = squash
        ctx.ops = ops
        return log_sum - label_logit

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, bias, added, labels, log_sum = ctx.saved_tensors
        squash = ctx.squash
        label_grad = loss_grad * squash.scale
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        added_grad = torch.empty_like(added) if ctx.needs_input_grad[3] else None
        for tokens, rows, logits in _chunks(hidden, weight, bias, added, ctx.added_tokens):
            logits = squash.apply_(logits)
            # The slope of s = cap * tanh(z / cap) is 1 - (s / cap)^2. It must be taken before s is overwritten.
            cap_slope = logits.div(squash.cap).square_().neg_().add_(1) if squash.cap else None
            logit_grad = ctx.ops.logit_gradients(logits, labels - tokens.start, log_sum, label_grad)
            if cap_slope is not None:
                logit_grad.mul_(cap_slope)
            if bias_grad is not None:
                bias_grad[tokens] = logit_grad.sum(0, dtype=torch.float32)
            if added_grad is not None:
                for column, column_in_chunk in _columns_in_chunk(ctx.added_tokens, tokens):
                    added_grad[:, column] = logit_grad[:, column_in_chunk]
            logit_grad = logit_grad.to(hidden.dtype)
            hidden_grad += logit_grad @ rows
            if weight_grad is not None:
                weight_grad[tokens] = logit_grad.T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, added_grad, None, None, None, None
