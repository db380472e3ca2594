"""Reads and writes the `model` section of an F5-TTS config, under upstream's names. Nothing here imports torch.

"Upstream" in this package is the authors' code, SWivid/F5-TTS. The "filler" is the token that pads a text to the
length of its mel spectrogram.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbmem.errors import InputError
from nbmem.models.f5.frames import FFT_SAMPLES, HOP_SAMPLES, MEL_BINS, SAMPLE_RATE

MEL_SPEC = {
    "target_sample_rate": SAMPLE_RATE,
    "n_mel_channels": MEL_BINS,
    "hop_length": HOP_SAMPLES,
    "win_length": FFT_SAMPLES,
    "n_fft": FFT_SAMPLES,
    "mel_spec_type": "vocos",
}
# v0 is the original F5-TTS and also E2-TTS. The versions have the same tensors, and compute different things with them.
VERSIONS: dict[str, dict[str, Any]] = {
    "v0": {"text_mask_padding": False, "pe_attn_head": 1},
    "v1": {"text_mask_padding": True, "pe_attn_head": None},
}
_SHARED_KEYS = ("dim", "depth", "heads", "dim_head", "dropout", "ff_mult", "qk_norm", "text_mask_padding")
_ALIGNED_TEXT_KEYS = ("text_dim", "conv_layers", "pe_attn_head")
_KEYS_BY_BACKBONE = {
    "DiT": (*_SHARED_KEYS, "attn_mask_enabled", *_ALIGNED_TEXT_KEYS, "long_skip_connection"),
    "UNetT": (*_SHARED_KEYS, "attn_mask_enabled", *_ALIGNED_TEXT_KEYS),
    "MMDiT": (*_SHARED_KEYS, "attn_mask_enabled"),
}
BACKBONE_NAMES = tuple(_KEYS_BY_BACKBONE)
_FIXED = {"text_embedding_average_upsampling": False, "skip_connect_type": "concat"}  # The only values supported.
_LEFT_TO_THE_RECIPE = ("attn_backend", "checkpoint_activations")  # They change how the model computes, not what.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The arguments of upstream's backbones, with its defaults."""

    backbone: str
    text_num_embeds: int  # The size of the vocabulary. The embedding has one more row, for the filler.
    dim: int
    mel_dim: int = MEL_BINS
    depth: int = 8
    heads: int = 8
    dim_head: int = 64
    dropout: float = 0.1
    ff_mult: int = 4
    qk_norm: str | None = None
    text_mask_padding: bool = True  # Whether the text encoder keeps the filler's positions at zero.
    attn_mask_enabled: bool = False
    text_dim: int | None = None  # None is `mel_dim`.
    conv_layers: int = 0  # The blocks of the text encoder.
    pe_attn_head: int | None = None  # How many heads get rotary positions. None is all.
    long_skip_connection: bool = False

    @property
    def version(self) -> str:
        """Which of the two released versions this computes like."""
        return "v1" if self.text_mask_padding else "v0"


def model_config(name: str, backbone: str, **arch: Any) -> dict[str, Any]:
    """Return the `model` section of the file that upstream's `--model_cfg` takes."""
    return {"name": name, "tokenizer": "pinyin", "backbone": backbone, "arch": arch, "mel_spec": MEL_SPEC}


def read_architecture(model: Mapping[str, Any], vocabulary_size: int, file: str) -> Architecture:
    """Read a `model` section. Raise, naming `file`, if it asks for anything that nbmem lacks."""
    backbone = model["backbone"]
    lacking = _unsupported_settings(model)
    if lacking:
        asked = ", ".join(f"{key}: {value}" for key, value in lacking.items())
        raise InputError(f"{file} asks for {asked}, which nbmem's {backbone} lacks. Use a model trained without it.")
    _check_sizes(model, file)
    arguments = {key: value for key, value in model["arch"].items() if key in _KEYS_BY_BACKBONE[backbone]}
    return Architecture(backbone=backbone, text_num_embeds=vocabulary_size, **arguments)


def _unsupported_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    arch = model["arch"]
    known_keys = (*_KEYS_BY_BACKBONE[model["backbone"]], *_LEFT_TO_THE_RECIPE)
    lacking = {}
    for key, value in arch.items():
        has_fixed_value = key in _FIXED and value == _FIXED[key]
        if key not in known_keys and not has_fixed_value:
            lacking[key] = value
    for key, value in (model.get("mel_spec") or {}).items():
        if value != MEL_SPEC.get(key):
            lacking[key] = value
    if arch.get("qk_norm") not in (None, "rms_norm"):
        lacking["qk_norm"] = arch["qk_norm"]
    if model.get("tokenizer") == "byte":
        lacking["tokenizer"] = "byte"
    return lacking


def _check_sizes(model: Mapping[str, Any], file: str) -> None:
    multiples = {
        "dim": 16,  # The groups of the convolutions.
        "depth": 2 if model["backbone"] == "UNetT" else 1,  # Its second half mirrors its first.
        "heads": 1,
        "dim_head": 2,  # Channels are rotated in pairs.
        "ff_mult": 1,
    }
    for key, multiple in multiples.items():
        value = model["arch"].get(key, getattr(Architecture, key, None))
        if not isinstance(value, int) or value < 1 or value % multiple:
            raise InputError(f"In {file}, {key} cannot be {value!r}. Use {multiple}, {2 * multiple} and so on.")
