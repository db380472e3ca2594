"""DiT, the backbone of F5-TTS: a transformer over frames, modulated by the time of the flow."""

import torch
from torch import Tensor, nn

from nbmem.models.f5.architecture import Architecture
from nbmem.models.f5.embeddings import InputEmbedding, TextEmbedding
from nbmem.models.f5.layers import Attention, FeedForward, Modulation, Rotary, TimeEmbedding, modulate


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.attn_norm, self.attn, self.ff = Modulation(arch.dim, 6), Attention(arch), FeedForward(arch)

    def forward(self, audio: Tensor, time: Tensor, valid: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = self.attn_norm(time)
        audio = audio + gate * self.attn(modulate(audio, scale, shift), valid, turns)
        return audio + ff_gate * self.ff(modulate(audio, ff_scale, ff_shift))


class DiT(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.time_embed, self.rotary_embed = TimeEmbedding(arch.dim), Rotary(arch.dim_head)
        self.text_embed, self.input_embed = TextEmbedding(arch), InputEmbedding(arch)
        self.transformer_blocks = nn.ModuleList(Block(arch) for _ in range(arch.depth))
        self.long_skip_connection = nn.Linear(2 * arch.dim, arch.dim, bias=False) if arch.long_skip_connection else None
        self.norm_out, self.proj_out = Modulation(arch.dim, 2), nn.Linear(arch.dim, arch.mel_dim)

    def forward(
        self, noisy: Tensor, known: Tensor, ids: Tensor, time: Tensor, valid: Tensor, drop_text: bool = False
    ) -> Tensor:
        audio = first = self.input_embed(noisy, known, self.text_embed(ids, valid, drop_text), valid)
        time, turns = self.time_embed(time, noisy.dtype), self.rotary_embed(audio)
        for block in self.transformer_blocks:
            audio = block(audio, time, valid, turns)
        if self.long_skip_connection:
            audio = self.long_skip_connection(torch.cat([audio, first], -1))
        return self.proj_out(modulate(audio, *self.norm_out(time)))
