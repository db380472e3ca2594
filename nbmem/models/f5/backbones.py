"""The three networks that predict the flow's velocity, with upstream's names and shapes.

Each takes the same arguments, and returns a velocity for each frame:

    noisy      [batch, frames, bins]: the mel spectrogram, mixed with noise.
    known      The part of the real one that the model may see, with zeros elsewhere.
    ids        [batch, tokens]: the text, padded with 0.
    time       [batch]: 0 for pure noise, and 1 for the real spectrogram.
    valid      [batch, frames]: false at padding.
    drop_text  Whether to hide the text, for classifier-free guidance.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.f5.architecture import Architecture
from nbmem.models.f5.layers import (
    Attention,
    AttentionBase,
    ConvPositions,
    FeedForward,
    InputEmbedding,
    Modulation,
    Projections,
    Rotary,
    TextEmbedding,
    TimeEmbedding,
    add_positions,
    modulate,
    zero_padding,
)

Pair = tuple[Tensor, Tensor]  # For MMDiT's audio stream, and for its text stream.


def _finish_block(stream: Tensor, attended: Tensor, feed_forward: nn.Module, *modulation: Tensor) -> Tensor:
    """Add a modulated block's attention to its stream, and then its feed-forward layer, each through a gate."""
    gate, ff_shift, ff_scale, ff_gate = modulation
    stream = stream + gate * attended
    return stream + ff_gate * feed_forward(modulate(stream, ff_scale, ff_shift))


class DiTBlock(nn.Module):
    """Attention and a feed-forward layer, whose norms and gates follow the flow's time."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.attn_norm = Modulation(arch.dim, 6)
        self.attn = Attention(arch)
        self.ff = FeedForward(arch)

    def forward(self, audio: Tensor, time: Tensor, valid: Tensor, rope: Tensor) -> Tensor:
        shift, scale, *gates = self.attn_norm(time)
        attended = self.attn(modulate(audio, scale, shift), valid, rope)
        return _finish_block(audio, attended, self.ff, *gates)


class DiT(nn.Module):
    """F5-TTS: a transformer over frames, modulated by the time of the flow."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.time_embed = TimeEmbedding(arch.dim)
        self.rotary_embed = Rotary(arch.dim_head)
        self.text_embed = TextEmbedding(arch)
        self.input_embed = InputEmbedding(arch)
        self.transformer_blocks = nn.ModuleList(DiTBlock(arch) for _ in range(arch.depth))
        self.long_skip_connection = nn.Linear(2 * arch.dim, arch.dim, bias=False) if arch.long_skip_connection else None
        self.norm_out = Modulation(arch.dim, 2)
        self.proj_out = nn.Linear(arch.dim, arch.mel_dim)

    def forward(
        self, noisy: Tensor, known: Tensor, ids: Tensor, time: Tensor, valid: Tensor, drop_text: bool = False
    ) -> Tensor:
        embedded = self.input_embed(noisy, known, self.text_embed(ids, valid, drop_text), valid)
        time = self.time_embed(time, noisy.dtype)
        rope = self.rotary_embed(embedded)
        audio = embedded
        for block in self.transformer_blocks:
            audio = block(audio, time, valid, rope)
        if self.long_skip_connection:
            audio = self.long_skip_connection(torch.cat([audio, embedded], -1))
        return self.proj_out(modulate(audio, *self.norm_out(time)))


class RootMeanSquareNorm(nn.Module):
    """RMSNorm as x-transformers computes it, with its gain under the name `g`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.g = nn.Parameter(torch.ones(width))

    def forward(self, sequence: Tensor) -> Tensor:
        return functional.normalize(sequence, dim=-1) * (len(self.g) ** 0.5 * self.g)


class UNetTBlock(nn.Module):
    """A pre-norm Transformer block. Its parts are named 0 to 4, because upstream keeps them in a list."""

    def __init__(self, arch: Architecture, takes_skip: bool) -> None:
        super().__init__()
        join = nn.Linear(2 * arch.dim, arch.dim, bias=False) if takes_skip else nn.Identity()
        parts = join, RootMeanSquareNorm(arch.dim), Attention(arch), RootMeanSquareNorm(arch.dim), FeedForward(arch)
        for index, part in enumerate(parts):
            self.add_module(str(index), part)

    def forward(self, audio: Tensor, valid: Tensor, rope: Tensor, skip: Tensor | None = None) -> Tensor:
        join, attention_norm, attention, feed_forward_norm, feed_forward = self.children()
        if skip is not None:
            audio = join(torch.cat([audio, skip], -1))
        audio = audio + attention(attention_norm(audio), valid, rope)
        return audio + feed_forward(feed_forward_norm(audio))


class UNetT(nn.Module):
    """E2-TTS: a flat transformer whose second half also sees the inputs of its first."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.time_embed = TimeEmbedding(arch.dim)
        self.rotary_embed = Rotary(arch.dim_head)
        self.text_embed = TextEmbedding(arch)
        self.input_embed = InputEmbedding(arch)
        self.layers = nn.ModuleList(
            UNetTBlock(arch, takes_skip=index >= arch.depth // 2) for index in range(arch.depth)
        )
        self.norm_out = RootMeanSquareNorm(arch.dim)
        self.proj_out = nn.Linear(arch.dim, arch.mel_dim)

    def forward(
        self, noisy: Tensor, known: Tensor, ids: Tensor, time: Tensor, valid: Tensor, drop_text: bool = False
    ) -> Tensor:
        audio = self.input_embed(noisy, known, self.text_embed(ids, torch.ones_like(valid), drop_text))
        # The time joins the sequence as its first position.
        audio = torch.cat([self.time_embed(time, noisy.dtype), audio], 1)
        valid = functional.pad(valid, (1, 0), value=True)
        rope = self.rotary_embed(audio)
        half = len(self.layers) // 2
        skips = []
        for layer in self.layers[:half]:
            skips.append(audio)
            audio = layer(audio, valid, rope)
        for layer in self.layers[half:]:
            audio = layer(audio, valid, rope, skips.pop())
        return self.proj_out(self.norm_out(audio[:, 1:]))


class JointAttention(AttentionBase):
    """Attention over sound and text laid end to end. The text's layers have a c, for context, in their names."""

    def __init__(self, arch: Architecture, last: bool) -> None:
        super().__init__(arch)
        self.to_q_c, self.to_k_c, self.to_v_c, self.c_q_norm, self.c_k_norm = Projections.build(arch)
        self.to_out_c = nn.Identity() if last else nn.Linear(arch.heads * arch.dim_head, arch.dim)

    def forward(self, audio: Tensor, text: Tensor, valid: Pair, rope: Pair) -> Pair:
        text_projections = Projections(self.to_q_c, self.to_k_c, self.to_v_c, self.c_q_norm, self.c_k_norm)
        from_audio = self.project(audio, rope[0], self.audio_projections())
        from_text = self.project(text, rope[1], text_projections)
        joined = [torch.cat(pair, 1) for pair in zip(from_audio, from_text, strict=True)]
        audio, text = self.attend(joined, torch.cat(valid, 1)).split([audio.shape[1], text.shape[1]], 1)
        return zero_padding(self.to_out(audio), valid[0]), zero_padding(self.to_out_c(text), valid[1])


class JointBlock(nn.Module):
    """A DiT block for each of MMDiT's streams. In the last block, the text stream only feeds attention."""

    def __init__(self, arch: Architecture, last: bool) -> None:
        super().__init__()
        self.attn_norm_x = Modulation(arch.dim, 6)
        self.attn_norm_c = Modulation(arch.dim, 2 if last else 6)
        self.attn = JointAttention(arch, last)
        self.ff_x = FeedForward(arch)
        self.ff_c = None if last else FeedForward(arch)

    def forward(self, audio: Tensor, text: Tensor, time: Tensor, valid: Pair, rope: Pair) -> Pair:
        shift, scale, *audio_gates = self.attn_norm_x(time)
        if self.ff_c:
            text_shift, text_scale, *text_gates = self.attn_norm_c(time)
        else:
            text_scale, text_shift = self.attn_norm_c(time)  # Upstream's final norms have the other order.
        attended = self.attn(modulate(audio, scale, shift), modulate(text, text_scale, text_shift), valid, rope)
        audio = _finish_block(audio, attended[0], self.ff_x, *audio_gates)
        if self.ff_c:
            text = _finish_block(text, attended[1], self.ff_c, *text_gates)
        return audio, text


class TextStreamEmbedding(nn.Module):
    """Embeds MMDiT's text, which keeps its own length."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.text_embed = nn.Embedding(arch.text_num_embeds + 1, arch.dim)
        self.masks_filler = arch.text_mask_padding

    def forward(self, ids: Tensor, drop_text: bool) -> Tensor:
        text = add_positions(self.text_embed(torch.zeros_like(ids) if drop_text else ids), last_position=1023)
        return zero_padding(text, ids > 0) if self.masks_filler else text


class AudioEmbedding(nn.Module):
    """Joins the noisy mel and its known part into MMDiT's audio stream."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * arch.mel_dim, arch.dim)
        self.conv_pos_embed = ConvPositions(arch.dim)

    def forward(self, noisy: Tensor, known: Tensor) -> Tensor:
        return self.conv_pos_embed(self.linear(torch.cat([noisy, known], -1)))


class MMDiT(nn.Module):
    """Sound and text run as two streams with weights of their own, and meet in attention."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.time_embed = TimeEmbedding(arch.dim)
        self.rotary_embed = Rotary(arch.dim_head)
        self.text_embed = TextStreamEmbedding(arch)
        self.audio_embed = AudioEmbedding(arch)
        self.transformer_blocks = nn.ModuleList(
            JointBlock(arch, last=index == arch.depth - 1) for index in range(arch.depth)
        )
        self.norm_out = Modulation(arch.dim, 2)
        self.proj_out = nn.Linear(arch.dim, arch.mel_dim)

    def forward(
        self, noisy: Tensor, known: Tensor, ids: Tensor, time: Tensor, valid: Tensor, drop_text: bool = False
    ) -> Tensor:
        audio = self.audio_embed(noisy, known)
        text = self.text_embed(ids, drop_text)
        time = self.time_embed(time, noisy.dtype)
        rope = self.rotary_embed(audio), self.rotary_embed(text)
        for block in self.transformer_blocks:
            audio, text = block(audio, text, time, (valid, ids > 0), rope)
        return self.proj_out(modulate(audio, *self.norm_out(time)))


BACKBONES = {"DiT": DiT, "UNetT": UNetT, "MMDiT": MMDiT}
