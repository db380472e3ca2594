"""What the encoder and the decoders are both made of. In a mask, true means that a position may be seen."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_POSITIONS = 5000


class Positions(nn.Module):
    """Scales its input and, unless attention does that itself, adds the table of sines and cosines."""

    pe: Tensor

    def __init__(self, width: int, dropout: float, added: bool = True) -> None:
        super().__init__()
        self.scale, self.added, self.dropout = math.sqrt(width), added, nn.Dropout(dropout)
        angles = torch.arange(MAX_POSITIONS)[:, None] * torch.exp(torch.arange(0, width, 2) * -(math.log(1e4) / width))
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[None])

    def table(self, h: Tensor) -> Tensor:
        return self.pe[:, : h.size(1)].to(h.dtype)

    def forward(self, h: Tensor) -> Tensor:
        return self.dropout(h * self.scale + self.table(h) if self.added else h * self.scale)


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int, dropout: float, activation: nn.Module) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, inner_width), nn.Linear(inner_width, width)
        self.activation, self.dropout = activation, nn.Dropout(dropout)

    def forward(self, h: Tensor) -> Tensor:
        return self.w_2(self.dropout(self.activation(self.w_1(h))))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout_rate = heads, dropout
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (nn.Linear(width, width) for _ in range(4))

    def split(self, h: Tensor) -> Tensor:
        return h.unflatten(2, [self.heads, -1]).transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        value = self.split(self.linear_v(source))
        dropout = self.dropout_rate if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            query, key, value, visible[:, None], dropout, scale=value.size(3) ** -0.5
        )
        return self.linear_out(mixed.transpose(1, 2).flatten(2))

    def forward(self, h: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        return self.attend(self.split(self.linear_q(h)), self.split(self.linear_k(source)), source, visible)


class PositionAttention(Attention):
    """The Conformer's: a key scores by its content and by its position. WeNet leaves out the relative shift."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.linear_pos = nn.Linear(width, width, bias=False)
        self.pos_bias_u = nn.Parameter(torch.zeros(heads, width // heads))
        self.pos_bias_v = nn.Parameter(torch.zeros(heads, width // heads))

    def forward(self, h: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        query, key = self.split(self.linear_q(h)), self.split(self.linear_k(h))
        # Two dot products add up to one of twice the width, which a fused kernel takes without storing the scores.
        query = torch.cat([query + self.pos_bias_u[:, None], query + self.pos_bias_v[:, None]], 3)
        key = torch.cat([key, self.split(self.linear_pos(positions)).expand_as(key)], 3)
        return self.attend(query, key, h, visible)
