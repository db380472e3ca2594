"""Finds an F5-TTS model's files, and tells whether a folder or a file holds one. Nothing here imports torch."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nbmem.models.f5.architecture import BACKBONE_NAMES
from nbmem.models.source import Source

CONFIG = "config.yaml"
VOCABULARY = "vocab.txt"
COMMON_TENSOR = "transformer.time_embed.time_mlp.0.weight"  # Every backbone has it.


def with_neighbours(source: Source) -> Source:
    """Let a single weight file find its vocabulary, its config and its vocoder in the folder that it is in."""
    if source.file:
        return replace(source, folder=source.file.parent)
    return source


def stated_model(source: Source) -> dict[str, Any] | None:
    """Return the `model` section of the config, if there is one. It may have upstream's name, as F5TTS_Base.yaml."""
    names = [CONFIG]
    with_upstreams_name = list(source.folder.glob("*TTS*.yaml")) if source.folder else []
    if len(with_upstreams_name) == 1:
        names.append(with_upstreams_name[0].name)
    for name in names:
        model = source.config(name).get("model")
        if isinstance(model, dict) and model.get("backbone") in BACKBONE_NAMES and isinstance(model.get("arch"), dict):
            return model
    return None


def weights_in(folder: Path | None) -> list[Path]:
    """List the checkpoints in a folder. Of one that is there in both formats, only the safetensors file counts."""
    if folder is None:
        return []
    by_stem = {file.stem: file for file in folder.glob("[!.]*.pt")}
    by_stem |= {file.stem: file for file in folder.glob("[!.]*.safetensors")}
    return sorted(by_stem.values())


def recognises(source: Source) -> bool:
    """Return whether a folder or repository has an F5-TTS config, or else weights with a vocab.txt."""
    # Many models of transformers have a vocab.txt too, but none of them lacks a config.json.
    if weights_in(source.folder) and source.local(VOCABULARY) and not source.local("config.json"):
        return True
    return stated_model(source) is not None


def open_file(source: Source) -> Source | None:
    """Return the source if its one file holds F5-TTS weights, going by the names of its tensors."""
    try:
        names = _tensor_names(str(source.file))
    except (SafetensorError, zipfile.BadZipFile):
        return None
    return source if COMMON_TENSOR.encode() in names else None


def _tensor_names(file: str) -> bytes:
    """Return bytes that hold the names. A .pt file is a zip whose pickle spells them out, and is not unpickled."""
    if zipfile.is_zipfile(file) and not file.endswith(".safetensors"):
        with zipfile.ZipFile(file) as archive:
            return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    with safe_open(file, "numpy") as tensors:
        return " ".join(tensors.keys()).encode()
