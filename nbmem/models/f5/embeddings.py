"""How DiT and UNetT join text to sound: a token on each frame from the start, and the filler, id 0, on the rest."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.f5.architecture import Architecture
from nbmem.models.f5.layers import EPS, ConvNeXt, ConvPositions, add_positions, zero_padding


class ResponseNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.zeros(1, 1, width)), nn.Parameter(torch.zeros(1, 1, width))

    def forward(self, sequence: Tensor) -> Tensor:
        response = torch.linalg.vector_norm(sequence, dim=1, keepdim=True).float()
        gain = 1 + self.gamma * response / (response.mean(-1, keepdim=True) + EPS)
        return sequence * gain.to(sequence.dtype) + self.beta.to(sequence.dtype)


class TextBlock(ConvNeXt):
    def __init__(self, width: int) -> None:
        super().__init__(width, 2 * width)
        self.grn = ResponseNorm(2 * width)

    def forward(self, text: Tensor) -> Tensor:
        return text + self.pwconv2(self.grn(self.widen(text)))


class TextEmbedding(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width = arch.text_dim or arch.mel_dim
        self.masks_filler = arch.text_mask_padding
        self.text_embed = nn.Embedding(arch.text_num_embeds + 1, width)
        self.text_blocks = nn.ModuleList(TextBlock(width) for _ in range(arch.conv_layers))

    def forward(self, ids: Tensor, valid: Tensor, drop_text: bool) -> Tensor:
        ids = functional.pad(ids, (0, valid.shape[1] - ids.shape[1])) * valid
        text = self.text_embed(torch.zeros_like(ids) if drop_text else ids)
        if not self.text_blocks:
            return zero_padding(text, valid)
        spoken = ids > 0
        text = zero_padding(add_positions(text), spoken if self.masks_filler else valid)
        for block in self.text_blocks:
            text = zero_padding(block(text), spoken) if self.masks_filler else block(text)
        return text


class InputEmbedding(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.proj = nn.Linear(2 * arch.mel_dim + (arch.text_dim or arch.mel_dim), arch.dim)
        self.conv_pos_embed = ConvPositions(arch.dim)

    def forward(self, noisy: Tensor, known: Tensor, text: Tensor, valid: Tensor | None = None) -> Tensor:
        return self.conv_pos_embed(self.proj(torch.cat([noisy, known, text.to(noisy.dtype)], -1)), valid)
