"""The Conformer and Transformer encoders and the attention decoder, with WeNet's names and shapes.

Attribute names are the keys of WeNet's checkpoints, and the encoder must compile with `torch.jit.script`.

`h` is a sequence of hidden states [batch, positions, width]. There are two masks: `real` [batch, 1, frames] is true
for the frames that are not padding, and `visible` is true where a query may attend to a key.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.wenet.config import SUBSAMPLINGS, Config, DecoderConfig, EncoderConfig
from nbmem.models.wenet.features import Statistics

MAX_POSITIONS = 5000  # The length of the table of sines and cosines.


class Positions(nn.Module):
    """Scales its input, and adds sinusoidal positions if `added`. A Conformer uses them in attention instead."""

    pe: Tensor

    def __init__(self, width: int, dropout: float, added: bool = True) -> None:
        super().__init__()
        self.scale = math.sqrt(width)
        self.added = added
        self.dropout = nn.Dropout(dropout)
        rates = torch.exp(torch.arange(0, width, 2) * -(math.log(1e4) / width))
        angles = torch.arange(MAX_POSITIONS)[:, None] * rates
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None])

    def table(self, h: Tensor) -> Tensor:
        """Return the table's rows for the positions of `h`."""
        return self.pe[:, : h.size(1)].to(h.dtype)

    def forward(self, h: Tensor) -> Tensor:
        if self.added:
            return self.dropout(h * self.scale + self.table(h))
        return self.dropout(h * self.scale)


class FeedForward(nn.Module):
    """Two linear layers with an activation between them."""

    def __init__(self, width: int, inner_width: int, dropout: float, activation: nn.Module) -> None:
        super().__init__()
        self.w_1 = nn.Linear(width, inner_width)
        self.w_2 = nn.Linear(inner_width, width)
        self.activation = activation
        self.dropout = nn.Dropout(dropout)

    def forward(self, h: Tensor) -> Tensor:
        return self.w_2(self.dropout(self.activation(self.w_1(h))))


class Attention(nn.Module):
    """Multi-head attention from `h` to `source`."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout_rate = dropout
        self.linear_q = nn.Linear(width, width)
        self.linear_k = nn.Linear(width, width)
        self.linear_v = nn.Linear(width, width)
        self.linear_out = nn.Linear(width, width)

    def split(self, h: Tensor) -> Tensor:
        """Split the width into heads: [batch, heads, positions, width of a head]."""
        return h.unflatten(2, [self.heads, -1]).transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        """Attend to `source`. The scale follows the values' width, as `PositionAttention` doubles the queries'."""
        value = self.split(self.linear_v(source))
        dropout = self.dropout_rate if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, visible[:, None], dropout, scale=value.size(3) ** -0.5
        )
        return self.linear_out(mixed.transpose(1, 2).flatten(2))

    def forward(self, h: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        return self.attend(self.split(self.linear_q(h)), self.split(self.linear_k(source)), source, visible)


class PositionAttention(Attention):
    """The Conformer's self-attention, in which a key scores by its content and by its position.

    The score is (q + u) . k + (q + v) . p, where u and v are learnt. WeNet leaves out Transformer-XL's relative shift.
    """

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.linear_pos = nn.Linear(width, width, bias=False)
        self.pos_bias_u = nn.Parameter(torch.zeros(heads, width // heads))
        self.pos_bias_v = nn.Parameter(torch.zeros(heads, width // heads))

    def forward(self, h: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        query = self.split(self.linear_q(h))
        key = self.split(self.linear_k(h))
        # Two dot products add up to one of twice the width, which a fused kernel takes without storing the scores.
        query = torch.cat([query + self.pos_bias_u[:, None], query + self.pos_bias_v[:, None]], 3)
        key = torch.cat([key, self.split(self.linear_pos(positions)).expand_as(key)], 3)
        return self.attend(query, key, h, visible)


def subsampled(size: int, input_layer: str) -> int:
    """Return how many frames, or bins, are left of `size` after the input layer's convolutions."""
    for kernel, stride in SUBSAMPLINGS[input_layer]:
        size = (size - kernel) // stride + 1
    return size


class Normalisation(nn.Module):
    """Gives each bin of the features a mean of 0 and a variance of 1. Without statistics, a checkpoint fills it."""

    mean: Tensor
    istd: Tensor

    def __init__(self, bins: int, statistics: Statistics | None) -> None:
        super().__init__()
        if statistics:
            mean, istd = statistics.mean_and_inverse_std()
        else:
            mean = torch.zeros(bins)
            istd = torch.ones(bins)
        self.register_buffer("mean", mean)
        self.register_buffer("istd", istd)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.istd


class Subsampling(nn.Module):
    """The input layer: strided convolutions over time and frequency, which leave one frame of every 4, 6 or 8."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.encoder.output_size
        kind = config.encoder.input_layer
        self.windows = SUBSAMPLINGS[kind]
        self.conv: Any = nn.Sequential()
        channels = 1
        for kernel, stride in self.windows:
            self.conv.extend([nn.Conv2d(channels, width, kernel, stride), nn.ReLU(inplace=True)])
            channels = width
        # Checkpoints call this layer `out.0` at a rate of 4, and `linear` at the others.
        linear = nn.Linear(width * subsampled(config.features.num_mel_bins, kind), width)
        self.out = nn.Sequential(linear) if kind == "conv2d" else nn.Identity()
        self.linear = nn.Identity() if kind == "conv2d" else linear
        self.pos_enc = Positions(width, config.encoder.positional_dropout_rate, added=not config.conformer)

    def lengths(self, lengths: Tensor) -> Tensor:
        """Return how many frames each clip has left."""
        for kernel, stride in self.windows:
            lengths = (lengths - kernel) // stride + 1
        return lengths

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(features[:, None].to(self.conv[0].weight.dtype))
        return self.pos_enc(self.linear(self.out(maps.transpose(1, 2).flatten(2))))


class Convolution(nn.Module):
    """The Conformer's convolution module. A causal one pads only on the left, and so sees no future."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.output_size
        kernel = config.cnn_module_kernel
        self.history = kernel - 1 if config.causal else 0
        self.batch_norm = config.cnn_module_norm == "batch_norm"
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=0 if config.causal else kernel // 2, groups=width)
        self.norm = nn.BatchNorm1d(width) if self.batch_norm else nn.LayerNorm(width)
        self.pointwise_conv2 = nn.Conv1d(width, width, 1)

    def forward(self, h: Tensor, real: Tensor) -> Tensor:
        h = functional.pad(h.transpose(1, 2) * real, [self.history, 0])
        h = self.depthwise_conv(functional.glu(self.pointwise_conv1(h), 1))
        # The width is in the middle here, where BatchNorm wants it. LayerNorm wants it last.
        h = self.norm(h) if self.batch_norm else self.norm(h.transpose(1, 2)).transpose(1, 2)
        return (self.pointwise_conv2(functional.silu(h)) * real).transpose(1, 2)


class ConformerBlock(nn.Module):
    """Attention and convolution, between two feed-forward layers that each count half."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.output_size
        self.feed_forward_macaron = FeedForward(width, config.linear_units, config.dropout_rate, nn.SiLU())
        self.self_attn = PositionAttention(width, config.attention_heads, config.attention_dropout_rate)
        self.conv_module = Convolution(config)
        self.feed_forward = FeedForward(width, config.linear_units, config.dropout_rate, nn.SiLU())
        self.norm_ff_macaron = nn.LayerNorm(width)
        self.norm_mha = nn.LayerNorm(width)
        self.norm_conv = nn.LayerNorm(width)
        self.norm_ff = nn.LayerNorm(width)
        self.norm_final = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, h: Tensor, positions: Tensor, visible: Tensor, real: Tensor) -> Tensor:
        h = h + 0.5 * self.dropout(self.feed_forward_macaron(self.norm_ff_macaron(h)))
        h = h + self.dropout(self.self_attn(self.norm_mha(h), positions, visible))
        h = h + self.dropout(self.conv_module(self.norm_conv(h), real))
        h = h + 0.5 * self.dropout(self.feed_forward(self.norm_ff(h)))
        return self.norm_final(h)


class TransformerBlock(nn.Module):
    """A plain encoder block. It takes the Conformer's arguments, and needs neither `positions` nor `real`."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.output_size
        self.self_attn = Attention(width, config.attention_heads, config.attention_dropout_rate)
        self.feed_forward = FeedForward(width, config.linear_units, config.dropout_rate, nn.ReLU())
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, h: Tensor, positions: Tensor, visible: Tensor, real: Tensor) -> Tensor:
        normed = self.norm1(h)
        h = h + self.dropout(self.self_attn(normed, normed, visible))
        return h + self.dropout(self.feed_forward(self.norm2(h)))


class Encoder(nn.Module):
    """Normalises and subsamples the features, and runs them through the blocks."""

    def __init__(self, config: Config, statistics: Statistics | None) -> None:
        super().__init__()
        block = ConformerBlock if config.conformer else TransformerBlock
        self.global_cmvn = Normalisation(config.features.num_mel_bins, statistics) if config.cmvn else nn.Identity()
        self.embed = Subsampling(config)
        self.encoders = nn.ModuleList(block(config.encoder) for _ in range(config.encoder.num_blocks))
        self.after_norm = nn.LayerNorm(config.encoder.output_size)

    def forward(self, features: Tensor, lengths: Tensor, chunk: int = 0) -> tuple[Tensor, Tensor]:
        """Return the encoded frames and `real`. With chunks of `chunk` frames, no frame sees past its own chunk."""
        h = self.embed(self.global_cmvn(features))
        positions = self.embed.pos_enc.dropout(self.embed.pos_enc.table(h))
        frame = torch.arange(h.size(1), device=h.device)
        real = frame < self.embed.lengths(lengths)[:, None, None]
        visible = real & (frame // chunk <= frame[:, None] // chunk) if chunk else real
        for block in self.encoders:
            h = block(h, positions, visible, real)
        return self.after_norm(h), real


class DecoderBlock(nn.Module):
    """Self-attention over the units so far, attention to the encoded frames, and a feed-forward layer."""

    def __init__(self, config: DecoderConfig, width: int) -> None:
        super().__init__()
        self.self_attn = Attention(width, config.attention_heads, config.self_attention_dropout_rate)
        self.src_attn = Attention(width, config.attention_heads, config.src_attention_dropout_rate)
        self.feed_forward = FeedForward(width, config.linear_units, config.dropout_rate, nn.ReLU())
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, h: Tensor, visible: Tensor, encoded: Tensor, real: Tensor) -> Tensor:
        normed = self.norm1(h)
        h = h + self.dropout(self.self_attn(normed, normed, visible))
        h = h + self.dropout(self.src_attn(self.norm2(h), encoded, real))
        return h + self.dropout(self.feed_forward(self.norm3(h)))


class Decoder(nn.Module):
    """Predicts each unit from the ones before it. U2++ has two, and gives the second each transcript backwards."""

    def __init__(self, config: DecoderConfig, width: int, unit_count: int, blocks: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(unit_count, width), Positions(width, config.positional_dropout_rate))
        self.decoders = nn.ModuleList(DecoderBlock(config, width) for _ in range(blocks))
        self.after_norm = nn.LayerNorm(width)
        self.output_layer = nn.Linear(width, unit_count)

    def forward(self, ids: Tensor, encoded: Tensor, real: Tensor) -> Tensor:
        """Return the logits of the unit after each of `ids`. Padding needs no mask, because it comes last."""
        position = torch.arange(ids.size(1), device=ids.device)
        visible = (position <= position[:, None])[None]
        h = self.embed(ids)
        for block in self.decoders:
            h = block(h, visible, encoded, real)
        return self.output_layer(self.after_norm(h))
