"""The layers that F5-TTS's backbones share. Their attribute names are the keys of upstream's checkpoints.

A sequence is [batch, positions, width], and the mask `valid` [batch, positions] is false at its padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.f5.architecture import Architecture

EPS = 1e-6


def zero_padding(sequence: Tensor, valid: Tensor) -> Tensor:
    """Return the sequence with zeros wherever it is not valid."""
    return sequence.masked_fill(~valid[..., None], 0)


def modulate(sequence: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Normalise the sequence, then scale and shift it by values that come from the flow's time."""
    # Autocast returns the norm's result in fp32, and backward would keep it at that size.
    normed = functional.layer_norm(sequence, sequence.shape[-1:], eps=EPS).to(sequence.dtype)
    return normed * (1 + scale) + shift


def frequencies(width: int, device: torch.device | None = None) -> Tensor:
    """Return the Transformer's geometric series of angular rates, one for each pair of channels."""
    return 10_000 ** -(torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)


def add_positions(sequence: Tensor, last_position: int | None = None) -> Tensor:
    """Add cosines and sines of the position. Positions are capped at `last_position`."""
    positions = torch.arange(sequence.shape[1], device=sequence.device).clamp(0, last_position)
    angles = positions[:, None] * frequencies(sequence.shape[2], sequence.device)
    return sequence + torch.cat([angles.cos(), angles.sin()], -1).to(sequence.dtype)


class TimeEmbedding(nn.Module):
    """Turns the flow's time, between 0 and 1, into a vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.time_mlp = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, time: Tensor, dtype: torch.dtype) -> Tensor:
        """Map [batch] to [batch, 1, width]. The angles reach 1000, so they are computed in fp32."""
        rates = 1000 * 10_000 ** -torch.linspace(0, 1, 128, device=time.device, dtype=torch.float32)
        angles = time[:, None, None] * rates
        return self.time_mlp(torch.cat([angles.sin(), angles.cos()], -1).to(dtype))


class Rotary(nn.Module):
    """Computes the rotary position embedding once, for all the blocks."""

    inv_freq: Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        self.register_buffer("inv_freq", frequencies(head_width))

    def forward(self, sequence: Tensor) -> Tensor:
        """Return the `rope` that `rotate` takes: cosines and sines, [2, positions, 1, head_width / 2]."""
        angles = torch.arange(sequence.shape[1], device=sequence.device)[:, None, None] * self.inv_freq
        return torch.stack([angles.cos(), angles.sin()])


def rotate(heads: Tensor, rope: Tensor, count: int | None = None) -> Tensor:
    """Apply rotary positions to [batch, positions, heads, width]: in the first `count` heads, or in all."""
    if count is not None:
        return torch.cat([rotate(heads[:, :, :count], rope), heads[:, :, count:]], 2)
    cos, sin = rope.to(heads.dtype)
    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


class Modulation(nn.Module):
    """Turns the time's embedding into several vectors: the scales, shifts and gates of a block."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs * width)
        self.outputs = outputs

    def forward(self, time: Tensor) -> tuple[Tensor, ...]:
        return self.linear(functional.silu(time)).chunk(self.outputs, -1)


class FeedForward(nn.Module):
    """Two linear layers with a GELU between them."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        widen = nn.Sequential(nn.Linear(arch.dim, arch.dim * arch.ff_mult), nn.GELU("tanh"))
        self.ff = nn.Sequential(widen, nn.Dropout(arch.dropout), nn.Linear(arch.dim * arch.ff_mult, arch.dim))

    def forward(self, sequence: Tensor) -> Tensor:
        return self.ff(sequence)


class Projections(NamedTuple):
    """The layers that make one stream's queries, keys and values."""

    to_q: nn.Module
    to_k: nn.Module
    to_v: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module

    @classmethod
    def build(cls, arch: Architecture) -> "Projections":
        """Make the five layers. The norms do nothing unless the architecture asks for them."""

        def linear() -> nn.Module:
            return nn.Linear(arch.dim, arch.heads * arch.dim_head)

        def norm() -> nn.Module:
            return nn.RMSNorm(arch.dim_head, EPS) if arch.qk_norm else nn.Identity()

        return cls(linear(), linear(), linear(), norm(), norm())


class AttentionBase(nn.Module):
    """The audio stream's layers, and the steps that self-attention and MMDiT's joint attention share."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        self.to_q, self.to_k, self.to_v, self.q_norm, self.k_norm = Projections.build(arch)
        self.to_out = nn.Sequential(nn.Linear(arch.heads * arch.dim_head, arch.dim), nn.Dropout(arch.dropout))

    def audio_projections(self) -> Projections:
        """Return the audio stream's layers."""
        return Projections(self.to_q, self.to_k, self.to_v, self.q_norm, self.k_norm)

    def project(self, sequence: Tensor, rope: Tensor, layers: Projections) -> list[Tensor]:
        """Return the queries, keys and values, each [batch, positions, heads, width], with the first two rotated."""
        query, key, value = (
            linear(sequence).unflatten(-1, (self.arch.heads, -1)) for linear in (layers.to_q, layers.to_k, layers.to_v)
        )
        query = layers.q_norm(query)
        key = layers.k_norm(key)
        query = rotate(query.to(value.dtype), rope, self.arch.pe_attn_head)
        key = rotate(key.to(value.dtype), rope, self.arch.pe_attn_head)
        return [query, key, value]

    def attend(self, projected: list[Tensor], valid: Tensor) -> Tensor:
        """Run attention. As upstream does, it attends to padding too, unless `attn_mask_enabled` is set."""
        query, key, value = (part.transpose(1, 2) for part in projected)
        mask = valid[:, None, None] if self.arch.attn_mask_enabled else None
        return functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class Attention(AttentionBase):
    """Self-attention with rotary positions."""

    def forward(self, sequence: Tensor, valid: Tensor, rope: Tensor) -> Tensor:
        projected = self.project(sequence, rope, self.audio_projections())
        return zero_padding(self.to_out(self.attend(projected, valid)), valid)


class ConvPositions(nn.Module):
    """A convolutional position embedding: two wide convolutions on a residual branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Upstream has a Sequential here, with the activations at 1 and 3.
        self.conv1d = nn.ModuleDict({key: nn.Conv1d(width, width, 31, padding=15, groups=16) for key in ("0", "2")})

    def forward(self, sequence: Tensor, valid: Tensor | None = None) -> Tensor:
        def masked(branch: Tensor) -> Tensor:
            return branch if valid is None else zero_padding(branch, valid)

        branch = masked(sequence)
        for convolution in self.conv1d.values():
            branch = functional.mish(masked(convolution(branch.mT).mT))
        return sequence + branch


class ConvNeXt(nn.Module):
    """The layers that the text encoder's blocks and the vocoder's have in common."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, EPS)
        self.pwconv1 = nn.Linear(width, inner_width)
        self.pwconv2 = nn.Linear(inner_width, width)

    def widen(self, sequence: Tensor) -> Tensor:
        """Run the first half of the block, up to its activation."""
        return functional.gelu(self.pwconv1(self.norm(self.dwconv(sequence.mT).mT)))


class ResponseNorm(nn.Module):
    """ConvNeXt V2's global response norm, which scales each channel by its norm relative to the others'."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, width))
        self.beta = nn.Parameter(torch.zeros(1, 1, width))

    def forward(self, sequence: Tensor) -> Tensor:
        response = torch.linalg.vector_norm(sequence, dim=1, keepdim=True).float()
        gain = 1 + self.gamma * response / (response.mean(-1, keepdim=True) + EPS)
        return sequence * gain.to(sequence.dtype) + self.beta.to(sequence.dtype)


class TextBlock(ConvNeXt):
    """A ConvNeXt V2 block of the text encoder."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 2 * width)
        self.grn = ResponseNorm(2 * width)

    def forward(self, text: Tensor) -> Tensor:
        return text + self.pwconv2(self.grn(self.widen(text)))


class TextEmbedding(nn.Module):
    """Embeds text at the length of the sound: a token on each frame from the start, and then the filler, id 0."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width = arch.text_dim or arch.mel_dim
        self.arch = arch
        self.text_embed = nn.Embedding(arch.text_num_embeds + 1, width)
        self.text_blocks = nn.ModuleList(TextBlock(width) for _ in range(arch.conv_layers))

    def forward(self, ids: Tensor, valid: Tensor, drop_text: bool) -> Tensor:
        ids = functional.pad(ids, (0, valid.shape[1] - ids.shape[1])) * valid
        text = self.text_embed(torch.zeros_like(ids) if drop_text else ids)
        if not self.text_blocks:
            return zero_padding(text, valid)
        is_token = ids > 0
        masks_filler = self.arch.text_mask_padding  # True in v1, and false in v0.
        text = zero_padding(add_positions(text), is_token if masks_filler else valid)
        for block in self.text_blocks:
            text = block(text)
            if masks_filler:
                text = zero_padding(text, is_token)
        return text


class InputEmbedding(nn.Module):
    """Joins the noisy mel, its known part and the embedded text into one sequence."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.proj = nn.Linear(2 * arch.mel_dim + (arch.text_dim or arch.mel_dim), arch.dim)
        self.conv_pos_embed = ConvPositions(arch.dim)

    def forward(self, noisy: Tensor, known: Tensor, text: Tensor, valid: Tensor | None = None) -> Tensor:
        return self.conv_pos_embed(self.proj(torch.cat([noisy, known, text.to(noisy.dtype)], -1)), valid)
