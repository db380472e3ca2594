"""Vocos, the vocoder that turns log-mel frames into a wave, with upstream's names and shapes."""

import functools

import torch
from torch import Tensor, nn

from nbmem.models.f5.frames import FFT_SAMPLES, HOP_SAMPLES, MEL_BINS
from nbmem.models.f5.layers import EPS, ConvNeXt
from nbmem.models.model import NetworkSpec
from nbmem.models.source import Source

HUB_ID = "charactr/vocos-mel-24khz"
FOLDER = "vocos"  # Where a model may keep a vocoder of its own.
CONFIG = "config.yaml"
WEIGHTS = "pytorch_model.bin"
RELEASED_SIZES = {"dim": 512, "intermediate_dim": 1536, "num_layers": 8}


class VocosBlock(ConvNeXt):
    """A ConvNeXt block with a learnt gain on its branch."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__(width, inner_width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, frames: Tensor) -> Tensor:
        return frames + self.gamma * self.pwconv2(self.widen(frames))


class VocosBackbone(nn.Module):
    """Convolutions that keep one position for each mel frame."""

    def __init__(self, width: int, inner_width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Conv1d(MEL_BINS, width, 7, padding=3)
        self.norm = nn.LayerNorm(width, EPS)
        self.convnext = nn.Sequential(*(VocosBlock(width, inner_width) for _ in range(depth)))
        self.final_layer_norm = nn.LayerNorm(width, EPS)

    def forward(self, mel: Tensor) -> Tensor:
        return self.final_layer_norm(self.convnext(self.norm(self.embed(mel.mT).mT)))


class Vocos(nn.Module):
    """Predicts a spectrum for each mel frame. `to_wave` does the rest."""

    def __init__(self, dim: int, intermediate_dim: int, num_layers: int) -> None:
        super().__init__()
        self.backbone = VocosBackbone(dim, intermediate_dim, num_layers)
        self.head = nn.ModuleDict({"out": nn.Linear(dim, FFT_SAMPLES + 2)})

    def forward(self, mel: Tensor) -> Tensor:
        """Return, for each frame of [batch, frames, bins], the log magnitudes and then the phases."""
        return self.head["out"](self.backbone(mel))


def to_wave(spectrum: Tensor) -> Tensor:
    """Return the wave of what `Vocos` predicts. Call it on the host: CUDA compiles complex operators at run time."""
    log_magnitude, phase = spectrum.mT.chunk(2, -2)
    complex_spectrum = torch.polar(log_magnitude.exp().clamp(max=100), phase)
    return torch.istft(complex_spectrum, FFT_SAMPLES, HOP_SAMPLES, window=torch.hann_window(FFT_SAMPLES))


def find_vocoder(model: Source) -> Source:
    """Return the vocoder in the model's own folder if it has one, and otherwise the released one."""
    if model.folder and (model.folder / FOLDER).is_dir():
        return Source(str(model.folder / FOLDER), folder=model.folder / FOLDER)
    return model.secondary(HUB_ID)


def vocoder_network(source: Source) -> NetworkSpec:
    """Return how to build and load a vocoder."""
    stated = source.config(CONFIG).get("backbone", {}).get("init_args", {}) if source.folder else {}
    sizes = {name: stated.get(name, size) for name, size in RELEASED_SIZES.items()}

    @functools.cache
    def weights_at_hand() -> dict[str, Tensor]:
        file = source.local(WEIGHTS)
        return torch.load(file, "cpu", weights_only=True, mmap=True) if file else {}

    return NetworkSpec(
        name="vocos",
        build=lambda: Vocos(**sizes),
        weight_files=lambda: source.weight_files(WEIGHTS),
        # A model that trains from scratch, with `random_weights`, still needs a real vocoder to be heard.
        initial_value=lambda key, *_: weights_at_hand().get(key),
        fp32_layers=("*",),
    )
