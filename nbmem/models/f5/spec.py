"""F5-TTS and E2-TTS, which speak a text in the voice of a short clip."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nbmem import settings as parse
from nbmem.data.audio import read_audio
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.files import usable
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting, Trait

CONFIG = "config.yaml"
SAMPLE_RATE, FFT_SIZE, HOP, MEL_BINS = 24_000, 1024, 256, 100
FRAMES_PER_S = SAMPLE_RATE / HOP
SHORTEST_S, LONGEST_S = 0.3, 30
MEL_SPEC = {
    "target_sample_rate": SAMPLE_RATE,
    "n_mel_channels": MEL_BINS,
    "hop_length": HOP,
    "win_length": FFT_SIZE,
    "n_fft": FFT_SIZE,
    "mel_spec_type": "vocos",
}
RELEASED_WEIGHTS = {
    "f5tts-v1-base": "F5TTS_v1_Base/model_1250000.safetensors",
    "e2tts-base": "E2TTS_Base/model_1200000.safetensors",
}
COMMON_TENSOR = "transformer.time_embed.time_mlp.0.weight"  # Every backbone has it.
V0: dict[str, Any] = {"text_mask_padding": False, "pe_attn_head": 1}  # The first F5-TTS, and E2-TTS.
V1: dict[str, Any] = {"text_mask_padding": True, "pe_attn_head": None}
_VOCOS_PARAMETERS = 13_531_650


def frame_count(duration_s: float) -> int:
    return round(duration_s * SAMPLE_RATE) // HOP + 1


def longest_frames(options: Mapping[str, Any]) -> int:
    return min(frame_count(LONGEST_S), options["batch_frames"])


def length_fault(clip: Example, options: Mapping[str, Any]) -> str | None:
    if not SHORTEST_S <= clip.duration_s <= LONGEST_S:
        return f"is not between {SHORTEST_S} and {LONGEST_S} s long"
    if (frames := frame_count(clip.duration_s)) > options["batch_frames"]:
        return f"has {frames} frames, more than batch_frames ({options['batch_frames']})"
    return None


def _check_options(options: Mapping[str, Any]) -> None:
    if bool(options["reference_audio"]) != bool(options["reference_text"]):
        raise InputError("reference_audio and reference_text go together: a clip and its transcript. Set both.")


def _read_data(path: str, options: Mapping[str, Any]) -> Listing:
    listing = read_audio(path, min_s=SHORTEST_S, max_s=LONGEST_S)
    faults = [(clip, length_fault(clip, options)) for clip in listing.examples]
    too_long = [Skipped(clip.file, fault) for clip, fault in faults if fault]
    kept = [clip for clip, fault in faults if not fault]
    return usable(replace(listing, examples=kept, skipped=too_long + listing.skipped), path)


def _path(value: Any) -> str:
    """Absolute, so that a run can be resumed from any directory."""
    return str(Path(parse.text(value)).expanduser().absolute())


def with_neighbours(source: Source) -> Source:
    """A single weight file finds its vocabulary, its config and its vocoder in the folder that it is in."""
    return replace(source, folder=source.file.parent) if source.file else source


def stated_model(source: Source) -> dict[str, Any] | None:
    """The `model` section of its config, which may have kept upstream's name, such as F5TTS_Base.yaml."""
    named = [file.name for file in source.folder.glob("*TTS*.yaml")] if source.folder else []
    for name in (CONFIG, *named * (len(named) == 1)):
        model = source.config(name).get("model")
        is_ours = isinstance(model, dict) and model.get("backbone") in ("DiT", "UNetT", "MMDiT")
        if model and is_ours and isinstance(model.get("arch"), dict):
            return model
    return None


def weights_in(folder: Path | None) -> list[Path]:
    """Of two formats of one checkpoint, only the safetensors file."""
    files = [file for suffix in ("pt", "safetensors") for file in folder.glob(f"[!.]*.{suffix}")] if folder else []
    return sorted({file.stem: file for file in files}.values())


def _recognises(source: Source) -> bool:
    # Many models of transformers have a vocab.txt too, but none lacks a config.json.
    is_bare = weights_in(source.folder) and source.local("vocab.txt") and not source.local("config.json")
    return bool(is_bare or stated_model(source))


def _open_file(source: Source) -> Source | None:
    """By the names of its tensors. A .pt file is an archive whose pickle spells them out, and is not unpickled."""
    try:
        if zipfile.is_zipfile(file := str(source.file)) and not file.endswith(".safetensors"):
            with zipfile.ZipFile(file) as archive:
                names = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        else:
            with safe_open(file, "numpy") as tensors:
                names = " ".join(tensors.keys()).encode()
    except (SafetensorError, zipfile.BadZipFile):
        return None
    return source if COMMON_TENSOR.encode() in names else None


def model_config(name: str, backbone: str, **arch: Any) -> dict[str, Any]:
    """What upstream's `--model_cfg` takes."""
    return {"model": {"name": name, "tokenizer": "pinyin", "backbone": backbone, "arch": arch, "mel_spec": MEL_SPEC}}


def _model(name: str, hub_id: str | None, parameters: int, config: dict[str, Any]) -> ModelSpec:
    if hub_id is None:
        return ModelSpec(name, None, parameters, 0, "no released weights", {CONFIG: config}, lr=7.5e-5)
    return ModelSpec(name, hub_id, parameters, 4 * (parameters + _VOCOS_PARAMETERS), "CC-BY-NC-4.0", {CONFIG: config})


_F5 = model_config("F5TTS_v1_Base", "DiT", dim=1024, depth=22, heads=16, ff_mult=2, text_dim=512, conv_layers=4)
_E2 = model_config("E2TTS_Base", "UNetT", dim=1024, depth=24, heads=16, ff_mult=4, **V0)
_MMDIT = model_config("MMDiT", "MMDiT", dim=1024, depth=22, heads=16, ff_mult=2)

SPEC = FamilySpec(
    name="f5",
    title="F5-TTS",
    data_help="Clips of 0.3 to 30 s with transcripts: LJSpeech's layout, an audio_file|text list, or an audio folder.",
    tried_on="A sentence to speak",
    read_data=_read_data,
    check_options=_check_options,
    recognises=_recognises,
    open_file=_open_file,
    models=(
        _model("f5tts-v1-base", "SWivid/F5-TTS", 337_096_804, _F5),
        _model("e2tts-base", "SWivid/E2-TTS", 333_470_444, _E2),
        _model("f5-mmdit", None, 647_455_844, _MMDIT),
    ),
    batch_size=64,
    lr=1e-5,
    epochs=20,
    min_steps=200,
    options={
        "batch_frames": Setting(
            3200,
            "The most mel frames in a batch, 94 to a second. batch_size caps its clips.",
            parse.count,
            traits=Trait.FROZEN | Trait.DATA | Trait.COMMON,
        ),
        "f5_version": Setting(
            "auto",
            "For weights with no config: v0 if they descend from the first F5TTS_Base.",
            choices=("auto", "v0", "v1"),
            label="F5 version",
        ),
        "reference_audio": Setting(
            None, "The clip whose voice samples take. By default a held-out one.", _path, traits=Trait.PATH
        ),
        "reference_text": Setting(None, "What is said in reference_audio.", parse.text, traits=Trait.NONE),
        "sample_prompts": Setting(
            (), "The prompts of the samples, one on each line.", parse.texts, traits=Trait.COMMON
        ),
        "sample_steps": Setting(32, "Steps from noise to a sample.", parse.count, traits=Trait.NONE),
    },
    splits={"attention": ("*.to_*",)},
)
