"""The operations between a transformer's matrix products, in plain PyTorch.

A module of nbmem's own that needs them has an attribute `layer_ops`, which is `PLAIN` at first. On a GPU,
techniques/fused_layers.py puts a subclass there whose kernels pass over each tensor once. This class is the reference
that those are checked against.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmem.memory.packed_attention import Scoring, Sequences, attend_in_turn

Activation = Literal["silu", "gelu_tanh"]


class LayerOps:
    """Norms, rotary embeddings, gated activations, the loss on a chunk of logits, and attention over packed rows."""

    def rms_norm(self, rows: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        """Divide each row by its root mean square, and multiply by `weight`. The result has the rows' dtype."""
        wide = rows.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
        if weight is not None:
            normed = normed * weight
        return normed.to(rows.dtype)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
        """Apply a rotary embedding to (batch, tokens, heads, width). The result keeps that dtype.

        `cos` and `sin` are (batch or 1, tokens, rotated width), and whatever of a head lies past that width stays.
        With `interleaved`, neighbours form the pairs that rotate. Otherwise the two halves of the rotated width do.
        """
        rotated, rest = heads.split([cos.shape[-1], heads.shape[-1] - cos.shape[-1]], -1)
        pair_axis = -1 if interleaved else -2
        first, second = rotated.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
        turned = torch.stack([-second, first], pair_axis).flatten(-2)
        result = (rotated * cos.unsqueeze(2) + turned * sin.unsqueeze(2)).to(heads.dtype)
        return torch.cat([result, rest], -1) if rest.numel() else result

    def gate(self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype | None = None) -> Tensor:
        """Return activation(gates) * values. A `dtype` that is wider than theirs keeps the product from overflowing."""
        activated = F.silu(gates) if activation == "silu" else F.gelu(gates, approximate="tanh")
        return activated.to(dtype or activated.dtype) * values

    def score_logits(self, logits: Tensor, places: Tensor, label_logits: Tensor) -> Tensor:
        """Return the logsumexp of each row of a chunk of logits, as a column in fp32. The logits may be overwritten.

        `places` has, for each row, its labels' indices in this chunk. The logits of those that are not outside the
        chunk are put into `label_logits`, which starts as zeros.
        """
        logits = logits.float()
        inside = places.clamp(0, logits.shape[1] - 1)
        label_logits += logits.gather(1, inside) * (inside == places)
        largest = logits.amax(1, keepdim=True)  # logsumexp, written out so that it works in place.
        return logits.sub_(largest).exp_().sum(1, keepdim=True).log_().add_(largest)

    def logit_gradients(self, logits: Tensor, places: Tensor, log_sums: Tensor, label_grads: Tensor) -> Tensor:
        """Return the gradient of a chunk of logits, from that of each label's loss. The logits may be overwritten.

        `log_sums` is the logsumexp of the whole rows, as a column.
        """
        inside = places.clamp(0, logits.shape[1] - 1)
        softmax = logits.float().sub_(log_sums).exp_()
        return softmax.mul_(label_grads.sum(1, keepdim=True)).scatter_add_(1, inside, -label_grads * (inside == places))

    def attend_packed(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scoring: Scoring
    ) -> Tensor:
        """Attend within each sequence of a packed row. Every tensor is (1, tokens, heads, width), in one dtype."""
        return attend_in_turn(query, key, value, sequences, scoring)


PLAIN = LayerOps()


def product_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product would take this tensor: autocast's if that is on, else its own."""
    device_type = "cuda" if tensor.is_cuda else "cpu"  # A dry run follows the CPU's switch.
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def narrowed_for(tensor: Tensor, *layers: torch.nn.Module) -> Tensor:
    """Cast an input of several linear layers once, where autocast would cast it for each of them."""
    if any(getattr(layer, "computes_in_fp32", False) for layer in layers):
        return tensor
    return tensor.to(product_dtype(tensor))
