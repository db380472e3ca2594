"""Whisper's network: transformers' own, with three subclasses that give the same results in less memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import WhisperForConditionalGeneration
from transformers.models.whisper.modeling_whisper import WhisperAttention, WhisperEncoderLayer, sinusoids

from nbmem.memory.torch_compat import UnrecordedClamp
from nbmem.models.model import Model, NetworkSpec
from nbmem.models.whisper.files import WhisperFiles

SINUSOIDS = "model.encoder.embed_positions.weight"
# transformers has renamed `past_key_values` to `cache`.
_CACHE_AND_MASK_ARGUMENTS = "cache", "past_key_values", "attention_mask"


class FrameAttention(WhisperAttention):
    """Attends to the encoder's 1,500 frames without the copies of queries, keys and values that transformers makes.

    Those copies are made before transformers calls an `AttentionInterface`, so only a subclass can avoid them.
    """

    def forward(self, hidden_states: Tensor, key_value_states: Tensor | None = None, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in _CACHE_AND_MASK_ARGUMENTS):
            return super().forward(hidden_states, key_value_states, **kwargs)
        frames = hidden_states if key_value_states is None else key_value_states
        query = self._split_heads(self.q_proj(hidden_states))
        key = self._split_heads(self.k_proj(frames))
        value = self._split_heads(self.v_proj(frames))
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        return self.out_proj(mixed.transpose(1, 2).flatten(2)), None

    def _split_heads(self, projected: Tensor) -> Tensor:
        return projected.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


class EncoderLayer(WhisperEncoderLayer):
    """An encoder layer that uses `FrameAttention`, and whose clamp against fp16 overflow saves nothing for backward.

    In fp16, transformers clamps the layer's output. The backward pass of a clamp needs its input, so gradient
    checkpointing would have to recompute the last linear layer just for that.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.self_attn = FrameAttention(
            config.d_model, config.encoder_attention_heads, dropout=config.attention_dropout, config=config
        )

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hidden_states.dtype != torch.float16:
            return super().forward(hidden_states, *args, **kwargs)
        with UnrecordedClamp():
            return super().forward(hidden_states, *args, **kwargs)


class VocabularyHead(nn.Linear):
    """The output layer. Given labels it returns each token's loss, so that logits can be made a few rows at a time.

    With one more dimension, `labels` has several for each token, and each gets its loss.
    """

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = super().forward(hidden)
        if labels is None:
            return logits
        if labels.dim() == logits.dim():
            return -logits.log_softmax(-1, dtype=torch.float32).gather(-1, labels)
        losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
        return losses.view(labels.shape)


def build_network(config: Any) -> nn.Module:
    """Build transformers' model, and put the subclasses in. Every parameter keeps its name."""
    network = WhisperForConditionalGeneration(config)
    network.model.encoder.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
    for index, layer in enumerate(network.model.decoder.layers):
        layer.encoder_attn = FrameAttention(
            config.d_model,
            config.decoder_attention_heads,
            dropout=config.attention_dropout,
            is_decoder=True,
            layer_idx=index,
            config=config,
        )
    head = VocabularyHead(config.d_model, config.vocab_size, bias=False)
    head.weight = network.proj_out.weight  # Which is also the token embedding, unless the config unties them.
    network.proj_out = head
    return network


class WhisperModel(Model):
    """Describes the network. Its blocks are the encoder's layers and then the decoder's."""

    never_trained = (SINUSOIDS,)

    def __init__(self, files: WhisperFiles) -> None:
        self._files = files

    @property
    def config(self) -> Any:
        """The network's `WhisperConfig`."""
        return self._files.config

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="whisper",
            build=lambda: build_network(self.config),
            weight_files=lambda: self._files.source.weight_files("model.safetensors", "pytorch_model.bin"),
            initial_value=_initial_value,
        )

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.model.encoder.layers, *model.model.decoder.layers]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [module for name, module in model.named_modules() if name.endswith("_attn")]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        chains: list[Sequence[nn.Module]] = [[model.proj_out]]
        # With this dropout, which is a function and not a module, the activation does not feed fc2 directly.
        if not self.config.activation_dropout:
            layers: list[Any] = self.blocks(model)
            chains += [[layer.fc1, layer.activation_fn, layer.fc2] for layer in layers]
        return chains


def _initial_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
    if name == SINUSOIDS:
        return sinusoids(*shape)
    return None
