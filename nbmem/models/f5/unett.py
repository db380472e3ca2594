"""UNetT, the backbone of E2-TTS: a flat transformer whose second half also sees the inputs of its first."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.f5.architecture import Architecture
from nbmem.models.f5.embeddings import InputEmbedding, TextEmbedding
from nbmem.models.f5.layers import Attention, FeedForward, Rotary, TimeEmbedding


class RootMeanSquareNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.g = nn.Parameter(torch.ones(width))

    def forward(self, sequence: Tensor) -> Tensor:
        return functional.normalize(sequence, dim=-1) * (len(self.g) ** 0.5 * self.g)


class Layer(nn.Module):
    def __init__(self, arch: Architecture, takes_skip: bool) -> None:
        super().__init__()
        join = nn.Linear(2 * arch.dim, arch.dim, bias=False) if takes_skip else nn.Identity()
        parts = join, RootMeanSquareNorm(arch.dim), Attention(arch), RootMeanSquareNorm(arch.dim), FeedForward(arch)
        for index, part in enumerate(parts):
            self.add_module(str(index), part)

    def forward(self, audio: Tensor, valid: Tensor, turns: Tensor, skip: Tensor | None = None) -> Tensor:
        join, attention_norm, attention, feed_forward_norm, feed_forward = self.children()
        if skip is not None:
            audio = join(torch.cat([audio, skip], -1))
        audio = audio + attention(attention_norm(audio), valid, turns)
        return audio + feed_forward(feed_forward_norm(audio))


class UNetT(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.time_embed, self.rotary_embed = TimeEmbedding(arch.dim), Rotary(arch.dim_head)
        self.text_embed, self.input_embed = TextEmbedding(arch), InputEmbedding(arch)
        self.layers = nn.ModuleList(Layer(arch, takes_skip=index >= arch.depth // 2) for index in range(arch.depth))
        self.norm_out, self.proj_out = RootMeanSquareNorm(arch.dim), nn.Linear(arch.dim, arch.mel_dim)

    def forward(
        self, noisy: Tensor, known: Tensor, ids: Tensor, time: Tensor, valid: Tensor, drop_text: bool = False
    ) -> Tensor:
        audio = self.input_embed(noisy, known, self.text_embed(ids, torch.ones_like(valid), drop_text))
        audio = torch.cat([self.time_embed(time, noisy.dtype), audio], 1)
        valid, turns = functional.pad(valid, (1, 0), value=True), self.rotary_embed(audio)
        half, skips = len(self.layers) // 2, []
        for layer in self.layers[:half]:
            skips.append(audio)
            audio = layer(audio, valid, turns)
        for layer in self.layers[half:]:
            audio = layer(audio, valid, turns, skips.pop())
        return self.proj_out(self.norm_out(audio[:, 1:]))
