"""The attention decoder. U2++ has two, and gives the second each transcript backwards."""

import torch
from torch import Tensor, nn

from nbmem.models.wenet.config import DecoderConfig
from nbmem.models.wenet.layers import Attention, FeedForward, Positions


class DecoderBlock(nn.Module):
    def __init__(self, config: DecoderConfig, width: int) -> None:
        super().__init__()
        self.self_attn = Attention(width, config.attention_heads, config.self_attention_dropout_rate)
        self.src_attn = Attention(width, config.attention_heads, config.src_attention_dropout_rate)
        self.feed_forward = FeedForward(width, config.linear_units, config.dropout_rate, nn.ReLU())
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.dropout = nn.Dropout(config.dropout_rate)

    def forward(self, h: Tensor, visible: Tensor, encoded: Tensor, real: Tensor) -> Tensor:
        normed = self.norm1(h)
        h = h + self.dropout(self.self_attn(normed, normed, visible))
        h = h + self.dropout(self.src_attn(self.norm2(h), encoded, real))
        return h + self.dropout(self.feed_forward(self.norm3(h)))


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, width: int, unit_count: int, blocks: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(unit_count, width), Positions(width, config.positional_dropout_rate))
        self.decoders = nn.ModuleList(DecoderBlock(config, width) for _ in range(blocks))
        self.after_norm = nn.LayerNorm(width)
        self.output_layer = nn.Linear(width, unit_count)

    def forward(self, ids: Tensor, encoded: Tensor, real: Tensor) -> Tensor:
        """Logits for the unit after each of `ids`. Padding needs no mask, because it comes last."""
        position = torch.arange(ids.size(1), device=ids.device)
        visible = (position <= position[:, None])[None]
        h = self.embed(ids)
        for block in self.decoders:
            h = block(h, visible, encoded, real)
        return self.output_layer(self.after_norm(h))
