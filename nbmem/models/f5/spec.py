"""The catalog's F5-TTS and E2-TTS models, and the family's options and defaults."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from nbmem import settings as parse
from nbmem.data.audio import read_audio
from nbmem.data.clips import Clip
from nbmem.data.examples import Example, Listing, Skipped, usable
from nbmem.data.kinds import Kind
from nbmem.data.source import DataSource
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.f5 import files
from nbmem.models.f5.architecture import VERSIONS, model_config
from nbmem.models.f5.frames import LONGEST_S, SHORTEST_S, length_fault
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting, Trait

_VOCOS_PARAMETERS = 13_531_650


def _check_options(options: Mapping[str, Any]) -> None:
    if bool(options["reference_audio"]) != bool(options["reference_text"]):
        raise InputError(
            "`reference_audio` and `reference_text` go together: a clip and its transcript. Set both.",
            setting="reference_text" if options["reference_audio"] else "reference_audio",
        )


def _read_data(data: DataSource, options: Mapping[str, Any]) -> Listing:
    listing = read_audio(data, min_s=SHORTEST_S, max_s=LONGEST_S)
    kept: list[Example] = []
    too_long = []
    for clip in cast(list[Clip], listing.examples):
        fault = length_fault(clip, options["batch_frames"])
        if fault:
            too_long.append(Skipped(clip.file, fault))
        else:
            kept.append(clip)
    return usable(replace(listing, examples=kept, skipped=too_long + listing.skipped), data)


def _parse_path(value: Any) -> str:
    """Return an absolute path, so that a run can be resumed from any directory."""
    return str(Path(parse.text(value)).expanduser().absolute())


def _model(name: str, hub_id: str | None, parameters: int, config: dict[str, Any]) -> ModelSpec:
    configs = {files.CONFIG: {"model": config}}
    if hub_id is None:  # It can only train from scratch, which needs a higher learning rate.
        return ModelSpec(name, None, parameters, 0, "no released weights", configs, lr=7.5e-5)
    return ModelSpec(name, hub_id, parameters, 4 * (parameters + _VOCOS_PARAMETERS), "CC-BY-NC-4.0", configs)


_F5 = model_config("F5TTS_v1_Base", "DiT", dim=1024, depth=22, heads=16, ff_mult=2, text_dim=512, conv_layers=4)
_E2 = model_config("E2TTS_Base", "UNetT", dim=1024, depth=24, heads=16, ff_mult=4, **VERSIONS["v0"])
_MMDIT = model_config("MMDiT", "MMDiT", dim=1024, depth=22, heads=16, ff_mult=2)

SPEC = FamilySpec(
    name="f5",
    title="F5-TTS",
    learns_from=Kind.SPEECH,
    purpose="speaks a text in a voice",
    data_help="Clips of 0.3 to 30 s with transcripts: LJSpeech's layout, an audio_file|text list, or an audio folder.",
    tried_on="A sentence to speak",
    read_data=_read_data,
    check_options=_check_options,
    recognises=files.recognises,
    open_file=files.open_file,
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
            "The most mel frames in a batch, 94 to a second. `batch_size` caps its clips.",
            parse.count,
            traits=Trait.FROZEN | Trait.DATA | Trait.COMMON,
        ),
        "f5_version": Setting(
            "auto",
            "For weights with no config: v0 if they descend from the first F5TTS_Base. auto tries both.",
            choices=("auto", "v0", "v1"),
            label="F5 version",
        ),
        "reference_audio": Setting(
            None, "The clip whose voice samples take. By default a held-out one.", _parse_path, traits=Trait.PATH
        ),
        "reference_text": Setting(None, "What is said in `reference_audio`.", parse.text, traits=Trait.NONE),
        "sample_prompts": Setting(
            (), "The prompts of the samples, one on each line.", parse.texts, traits=Trait.COMMON
        ),
        "sample_steps": Setting(32, "Steps from noise to a sample.", parse.count, traits=Trait.NONE),
    },
    splits={"attention": ("*.to_*",)},
)
