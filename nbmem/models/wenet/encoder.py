"""The Conformer and Transformer encoders. `real` marks the frames that are not padding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.wenet.config import SUBSAMPLINGS, Config, EncoderConfig
from nbmem.models.wenet.features import Statistics
from nbmem.models.wenet.layers import Attention, FeedForward, PositionAttention, Positions


def subsampled(size: int, input_layer: str) -> int:
    for kernel, stride in SUBSAMPLINGS[input_layer]:
        size = (size - kernel) // stride + 1
    return size


class Normalisation(nn.Module):
    mean: Tensor
    istd: Tensor

    def __init__(self, bins: int, statistics: Statistics | None) -> None:
        super().__init__()
        mean, istd = statistics.mean_and_inverse_std() if statistics else (torch.zeros(bins), torch.ones(bins))
        self.register_buffer("mean", mean)
        self.register_buffer("istd", istd)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.istd


class Subsampling(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, kind = config.encoder.output_size, config.encoder.input_layer
        self.windows = SUBSAMPLINGS[kind]
        self.conv: Any = nn.Sequential()
        for kernel, stride in self.windows:
            self.conv.extend([nn.Conv2d(width if self.conv else 1, width, kernel, stride), nn.ReLU(inplace=True)])
        # Checkpoints call this layer `out.0` at a rate of 4, and `linear` at the others.
        linear = nn.Linear(width * subsampled(config.features.num_mel_bins, kind), width)
        self.out = nn.Sequential(linear) if kind == "conv2d" else nn.Identity()
        self.linear = nn.Identity() if kind == "conv2d" else linear
        self.pos_enc = Positions(width, config.encoder.positional_dropout_rate, added=not config.conformer)

    def lengths(self, lengths: Tensor) -> Tensor:
        for kernel, stride in self.windows:
            lengths = (lengths - kernel) // stride + 1
        return lengths

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(features[:, None].to(self.conv[0].weight.dtype))
        return self.pos_enc(self.linear(self.out(maps.transpose(1, 2).flatten(2))))


class Convolution(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, kernel = config.output_size, config.cnn_module_kernel
        self.history = kernel - 1 if config.causal else 0
        self.batch_norm = config.cnn_module_norm == "batch_norm"
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=0 if config.causal else kernel // 2, groups=width)
        self.norm = nn.BatchNorm1d(width) if self.batch_norm else nn.LayerNorm(width)
        self.pointwise_conv2 = nn.Conv1d(width, width, 1)

    def forward(self, h: Tensor, real: Tensor) -> Tensor:
        h = functional.pad(h.transpose(1, 2) * real, [self.history, 0])
        h = self.depthwise_conv(functional.glu(self.pointwise_conv1(h), 1))
        h = self.norm(h) if self.batch_norm else self.norm(h.transpose(1, 2)).transpose(1, 2)
        return (self.pointwise_conv2(functional.silu(h)) * real).transpose(1, 2)


class ConformerBlock(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.output_size
        self.feed_forward_macaron = FeedForward(width, config.linear_units, config.dropout_rate, nn.SiLU())
        self.self_attn = PositionAttention(width, config.attention_heads, config.attention_dropout_rate)
        self.conv_module = Convolution(config)
        self.feed_forward = FeedForward(width, config.linear_units, config.dropout_rate, nn.SiLU())
        self.norm_ff_macaron, self.norm_mha, self.norm_conv = (nn.LayerNorm(width) for _ in range(3))
        self.norm_ff, self.norm_final = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, h: Tensor, positions: Tensor, visible: Tensor, real: Tensor) -> Tensor:
        h = h + 0.5 * self.dropout(self.feed_forward_macaron(self.norm_ff_macaron(h)))
        h = h + self.dropout(self.self_attn(self.norm_mha(h), positions, visible))
        h = h + self.dropout(self.conv_module(self.norm_conv(h), real))
        h = h + 0.5 * self.dropout(self.feed_forward(self.norm_ff(h)))
        return self.norm_final(h)


class TransformerBlock(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.output_size
        self.self_attn = Attention(width, config.attention_heads, config.attention_dropout_rate)
        self.feed_forward = FeedForward(width, config.linear_units, config.dropout_rate, nn.ReLU())
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, h: Tensor, positions: Tensor, visible: Tensor, real: Tensor) -> Tensor:
        normed = self.norm1(h)
        h = h + self.dropout(self.self_attn(normed, normed, visible))
        return h + self.dropout(self.feed_forward(self.norm2(h)))


class Encoder(nn.Module):
    def __init__(self, config: Config, statistics: Statistics | None) -> None:
        super().__init__()
        block = ConformerBlock if config.conformer else TransformerBlock
        self.global_cmvn = Normalisation(config.features.num_mel_bins, statistics) if config.cmvn else nn.Identity()
        self.embed = Subsampling(config)
        self.encoders = nn.ModuleList(block(config.encoder) for _ in range(config.encoder.num_blocks))
        self.after_norm = nn.LayerNorm(config.encoder.output_size)

    def forward(self, features: Tensor, lengths: Tensor, chunk: int = 0) -> tuple[Tensor, Tensor]:
        """The encoded frames, and `real` [batch, 1, frames]. With a `chunk`, no frame sees past the end of its own."""
        h = self.embed(self.global_cmvn(features))
        positions = self.embed.pos_enc.dropout(self.embed.pos_enc.table(h))
        frame = torch.arange(h.size(1), device=h.device)
        real = frame < self.embed.lengths(lengths)[:, None, None]
        visible = real & (frame // chunk <= frame[:, None] // chunk) if chunk else real
        for block in self.encoders:
            h = block(h, positions, visible, real)
        return self.after_norm(h), real
