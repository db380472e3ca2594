"""Hugging Face datasets, written out once as an ordinary folder of files with a list."""

import importlib.util
import json
import re
import shutil
from pathlib import Path
from typing import Any

from nbmem.data import limits
from nbmem.data.archives import unpacked
from nbmem.data.columns import find_roles
from nbmem.errors import InputError

TIMEOUT_S = 3
_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))??(?::(?P<split>\w+))?")
_SIGNATURES = {b"RIFF....WAVE": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"\x89PNG": ".png", b"\xff\xd8": ".jpg"}


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def from_saved(folder: Path) -> Path:
    if not importlib.util.find_spec("datasets"):
        raise InputError(f"{folder} is a saved Hugging Face dataset. To read it: pip install datasets")
    return _load(str(folder), None, lambda datasets: datasets.load_from_disk(str(folder)))


def from_hub(path: str, missing: str) -> Path:
    """The dataset `owner/name[:config][:split]`. If there is none, the message begins with `missing`."""
    named = _ID.fullmatch(path)
    if not named or Path(path).parent.exists():
        raise InputError(missing)
    if not importlib.util.find_spec("datasets"):
        raise InputError(f"{missing} If it is a Hugging Face dataset: pip install datasets")
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(named["repo"], timeout=TIMEOUT_S)
    except Exception as error:  # Offline, unknown or private: most likely it was a mistyped folder.
        raise InputError(f"{missing} No Hugging Face dataset of that name could be reached either.") from error
    return _load(path, named["split"], lambda datasets: datasets.load_dataset(named["repo"], named["config"]))


def _load(name: str, split: str | None, load: Any) -> Path:
    import datasets

    try:
        dataset = load(datasets)
    except Exception as error:  # The library's errors share no base class.
        raise InputError(f"The dataset {name} cannot be loaded: {error}") from error
    if isinstance(dataset, dict):
        split = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
        if split not in dataset:
            raise InputError(f"The dataset {name} has no split {split}. Name one of: {', '.join(dataset)}.")
        dataset = dataset[split]
    defaults = {datasets.Audio: ".mp3", datasets.Image: ".webp", datasets.Video: ".mp4"}
    media = {column: defaults[type(kind)] for column, kind in dataset.features.items() if type(kind) in defaults}
    if len(media) != 1:
        raise InputError(f"The dataset {name} needs exactly one audio, image or video column, and has {len(media)}.")
    if len(dataset) > limits.FILES:
        raise InputError(f"The dataset {name} has more than the limit of {limits.FILES:,} rows.")
    stamps = [(file["filename"], Path(file["filename"]).stat().st_mtime_ns) for file in dataset.cache_files]
    return unpacked((name, stamps), lambda folder: _write(dataset, *media.popitem(), folder))


def _write(dataset: Any, column: str, default_suffix: str, folder: Path) -> None:
    batches = dataset.with_format("arrow").iter(16)  # Arrow's rows hold the files' own bytes, undecoded.
    with (folder / "metadata.jsonl").open("w") as lines:
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            media = row.pop(column) or {}
            content, source = media.get("bytes") or b"", Path(media.get("path") or "")
            guesses = (suffix for start, suffix in _SIGNATURES.items() if re.match(start, content, re.DOTALL))
            file = folder / f"{index}{source.suffix or next(guesses, default_suffix)}"
            if not content and source.is_file():
                shutil.copyfile(source, file)
            else:
                file.write_bytes(content)
            cells = {key: value for key, value in row.items() if isinstance(value, str | int | float)}
            cells = {key: value for key, value in cells.items() if "file" not in find_roles((key,))}
            print(json.dumps({"file_name": file.name, **cells}), file=lines)
