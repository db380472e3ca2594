"""From a wave to the log-mel frames that the models read and write, and back through Vocos, the vocoder."""

import functools

import torch
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

from nbmem.data.audio import load_audio
from nbmem.data.examples import Example
from nbmem.models.f5.layers import EPS, ConvNeXt
from nbmem.models.f5.spec import FFT_SIZE, HOP, MEL_BINS, SAMPLE_RATE, frame_count
from nbmem.models.model import NetworkSpec
from nbmem.models.source import Source

VOCOS_HUB_ID = "charactr/vocos-mel-24khz"
VOCOS_WEIGHTS = "pytorch_model.bin"
VOCOS_SIZES = {"dim": 512, "intermediate_dim": 1536, "num_layers": 8}


@functools.cache
def filterbank() -> Tensor:
    """[frequencies, bins]: triangles of peak 1, with corners evenly spaced on the mel scale."""
    filters = mel_filter_bank(FFT_SIZE // 2 + 1, MEL_BINS, 0, SAMPLE_RATE / 2, SAMPLE_RATE, mel_scale="htk")
    return torch.from_numpy(filters).float()


def log_mel(wave: Tensor) -> Tensor:
    """[samples] -> [frames, bins]."""
    spectrum = torch.stft(wave, FFT_SIZE, HOP, window=torch.hann_window(FFT_SIZE), return_complex=True)
    return (spectrum.abs().T @ filterbank()).clamp(min=1e-5).log()


def load_wave(clip: Example) -> Tensor:
    """Never more frames than were budgeted for, whatever decoding and resampling round to."""
    return torch.from_numpy(load_audio(clip, SAMPLE_RATE))[: frame_count(clip.duration_s) * HOP - 1]


class VocosBlock(ConvNeXt):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__(width, inner_width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, frames: Tensor) -> Tensor:
        return frames + self.gamma * self.pwconv2(self.widen(frames))


class VocosBackbone(nn.Module):
    def __init__(self, width: int, inner_width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Conv1d(MEL_BINS, width, 7, padding=3), nn.LayerNorm(width, EPS)
        self.convnext = nn.Sequential(*(VocosBlock(width, inner_width) for _ in range(depth)))
        self.final_layer_norm = nn.LayerNorm(width, EPS)

    def forward(self, mel: Tensor) -> Tensor:
        return self.final_layer_norm(self.convnext(self.norm(self.embed(mel.mT).mT)))


class Vocos(nn.Module):
    def __init__(self, dim: int, intermediate_dim: int, num_layers: int) -> None:
        super().__init__()
        self.backbone = VocosBackbone(dim, intermediate_dim, num_layers)
        self.head = nn.ModuleDict({"out": nn.Linear(dim, FFT_SIZE + 2)})

    def forward(self, mel: Tensor) -> Tensor:
        """[batch, frames, bins] -> for each frame, the log magnitudes and then the phases."""
        return self.head["out"](self.backbone(mel))


def to_wave(spectrum: Tensor) -> Tensor:
    """On the host."""
    log_magnitude, phase = spectrum.mT.chunk(2, -2)
    complex_spectrum = torch.polar(log_magnitude.exp().clamp(max=100), phase)
    return torch.istft(complex_spectrum, FFT_SIZE, HOP, window=torch.hann_window(FFT_SIZE))


def find_vocos(model: Source) -> Source:
    """The `vocos` folder inside the model's, or else the released one."""
    if model.folder and (model.folder / "vocos").is_dir():
        return Source(str(model.folder / "vocos"), folder=model.folder / "vocos")
    return Source(VOCOS_HUB_ID, VOCOS_HUB_ID)


def vocos_part(source: Source) -> NetworkSpec:
    stated = source.config("config.yaml").get("backbone", {}).get("init_args", {}) if source.folder else {}

    @functools.cache
    def weights_at_hand() -> dict[str, Tensor]:
        file = source.local(VOCOS_WEIGHTS)
        return torch.load(file, "cpu", weights_only=True, mmap=True) if file else {}

    return NetworkSpec(
        name="vocos",
        build=lambda: Vocos(**{name: stated.get(name, size) for name, size in VOCOS_SIZES.items()}),
        weight_files=lambda: source.weight_files(VOCOS_WEIGHTS),
        # A model trained from scratch, with random_weights, still needs a real vocoder to be heard.
        initial_value=lambda key, *_: weights_at_hand().get(key),
        fp32_layers=("*",),
    )
