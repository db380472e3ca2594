"""What Gemma 4 needs beyond other Gemmas: an MLP that cannot overflow fp16, and care for its shared keys and values."""

from collections import UserDict
from typing import Any

import torch
from torch import Tensor, nn

MODEL_TYPES = ("gemma4_text", "gemma4_unified_text")
# The branch that mixes in a layer's own embedding. It reads the residual stream with no norm before it, and writes it.
FP32_LAYERS = ("*.per_layer_input_gate", "*.per_layer_projection", "*.post_per_layer_input_norm")
LARGEST_PRODUCT = 4.0  # It leaves the down projection a gain of 16,000 before fp16 overflows.


def prepare(decoder: Any) -> None:
    """Give each block of the decoder a `ScaledMlp`, and its own dictionary of shared keys and values."""
    for block in decoder.layers:
        block.mlp = ScaledMlp(block.mlp)
        _OwnKeysAndValues(block)


def per_layer_tables(decoder: Any) -> list[nn.Embedding]:
    """Return the table that gives each layer an embedding of its own. The larger models have none."""
    return [decoder.embed_tokens_per_layer] if hasattr(decoder, "embed_tokens_per_layer") else []


class ScaledMlp(nn.Module):
    """A gated MLP, down(act(gate(x)) * up(x)), whose product and output may be past fp16's range.

    The down projection is linear. So in fp16 each token's product is divided by a scale before it, and the output is
    multiplied by that scale in fp32. Nothing is clamped, and all three projections stay in 16 bits.
    """

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_proj = mlp.gate_proj
        self.up_proj = mlp.up_proj
        self.down_proj = mlp.down_proj
        self.act_fn = mlp.act_fn

    def forward(self, hidden: Tensor) -> Tensor:
        gate = self.act_fn(self.gate_proj(hidden))
        up = self.up_proj(hidden)
        if up.dtype != torch.float16:
            return self.down_proj(gate * up)
        product, scale = _ScaledProduct.apply(gate, up)
        return self.down_proj(product) * scale


class _ScaledProduct(torch.autograd.Function):
    """Returns first * second / scale in fp16, and the fp32 scale of each row. It saves no fp32 tensor but that.

    The scale counts as a constant. That is exact, because the caller multiplies by it again.
    """

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        product = first.to(torch.float32, copy=True).mul_(second)
        largest = torch.linalg.vector_norm(product, torch.inf, dim=-1, keepdim=True)
        scale = largest.div_(LARGEST_PRODUCT).clamp_(min=1)
        ctx.save_for_backward(first, second, scale)
        ctx.mark_non_differentiable(scale)
        return product.div_(scale).half(), scale

    @staticmethod
    def backward(ctx: Any, scaled_grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        first, second, scale = ctx.saved_tensors
        product_grad = scaled_grad / scale
        return (product_grad * second).to(first.dtype), product_grad.mul_(first).to(second.dtype)


class _OwnKeysAndValues:
    """Hooks that hand a block a dictionary of its own, in place of the one through which the blocks share.

    The last blocks reuse the keys and values of an earlier one, which transformers passes on in `shared_kv_states`.
    Gradient checkpointing keeps a block's arguments, to run it again. With the one dictionary, the earlier block would
    thus keep its own results: a cycle through autograd that Python cannot collect, so that a step that ran out of
    memory would never give its activations back. Its second run would also replace what the later blocks read.
    """

    def __init__(self, block: Any) -> None:
        self._reads = block.self_attn.is_kv_shared_layer
        self._shared: Any = None  # The decoder's dictionary, while the block runs.
        block.register_forward_pre_hook(self._hand_out, with_kwargs=True)
        block.register_forward_hook(self._take_back, with_kwargs=True, always_call=True)

    def _hand_out(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._shared = kwargs["shared_kv_states"]
        own = UserDict(self._shared) if self._reads else UserDict()  # FSDP would pass on a copy of a plain dict.
        return args, kwargs | {"shared_kv_states": own}

    def _take_back(self, _: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if not self._reads:
            self._shared.update(kwargs["shared_kv_states"])
            kwargs["shared_kv_states"].clear()
        self._shared = None
