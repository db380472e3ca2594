"""Unpacks a Hugging Face dataset, once, into the cache as an ordinary folder.

A dataset of texts becomes one Parquet file. One of media becomes its files and a `metadata.jsonl` with the other
columns, which is then read as any list is.
"""

import importlib.util
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbmem.data import media_layouts
from nbmem.data.archives import unpacked
from nbmem.data.examples import MOST_FILES
from nbmem.data.kinds import Kind, WrongKindError
from nbmem.data.layouts import find_column, find_layout, plain, refusal_error
from nbmem.data.source import DataSource, Reading
from nbmem.data.split_columns import Split, split_named
from nbmem.data.tables import Record, Table
from nbmem.errors import InputError
from nbmem.places import HOW_TO_LOG_IN, secret_token
from nbmem.units import format_bytes

HUB_TIMEOUT_S = 3
HUB_COPIES = 3  # A dataset is on the disk three times at the peak: the download, the Arrow table and the plain files.
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))??(?::(?P<split>[\w.-]+))?")
_KINDS = {"Audio": Kind.SPEECH, "Image": Kind.PICTURES, "Video": Kind.VIDEOS}  # By the class of a column's feature.
# A video has speech in its sound, and a picture is a video of one frame.
_USABLE_FOR = {
    Kind.SPEECH: {Kind.SPEECH, Kind.VIDEOS},
    Kind.PICTURES: {Kind.PICTURES},
    Kind.VIDEOS: {Kind.VIDEOS, Kind.PICTURES},
}
# Suffixes by magic number. Decoders go by the content, but a run's fingerprint holds the names: so do not change these.
_SUFFIXES = {b"RIFF....WAVE": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"\x89PNG": ".png", b"\xff\xd8": ".jpg"}
_DEFAULT_SUFFIXES = {Kind.SPEECH: ".mp3", Kind.PICTURES: ".webp", Kind.VIDEOS: ".mp4"}
_FILE_NAMES = [plain(name) for name in media_layouts.FILE.split()]


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote the folder."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and any(folder.glob("*.arrow"))


def from_saved(folder: Path, source: DataSource, needs: Kind) -> Path:
    """Return the unpacked form of what `save_to_disk` wrote."""
    if not importlib.util.find_spec("datasets"):
        raise InputError(f"{folder} is a saved Hugging Face dataset. To read it: `pip install datasets`")

    def fill(to: Path) -> None:
        with _loading(source) as datasets:
            dataset = datasets.load_from_disk(str(folder))
            if isinstance(dataset, dict):
                dataset = dataset[_choose_split(source, None, dataset)]
            _write(dataset, to, source, needs)

    state = [(str(file), file.stat().st_mtime_ns) for file in sorted(folder.rglob("*.arrow"))]
    return unpacked((state, _form(source, needs)), fill)


def from_hub(source: DataSource, needs: Kind, missing: str) -> Path:
    """Return the unpacked dataset `owner/name[:config][:split]`. If there is none, `missing` begins the error."""
    named = _HUB_ID.fullmatch(source.path)
    if not named or Path(source.path).parent.exists():
        raise InputError(missing)
    if not importlib.util.find_spec("datasets"):
        raise InputError(f"{missing} If it is a Hugging Face dataset: `pip install datasets`")
    from huggingface_hub import HfApi

    try:
        commit = str(HfApi(token=secret_token()).dataset_info(named["repo"], timeout=HUB_TIMEOUT_S).sha)
    except Exception as error:  # Offline, unknown or private: most likely it was a mistyped folder.
        unreached = "No Hugging Face dataset of that name could be reached either."
        raise InputError(f"{missing} {unreached} If it is private, get a token and {HOW_TO_LOG_IN}.") from error
    identity = source.path, commit, _form(source, needs)
    return unpacked(identity, lambda folder: _download(named, commit, folder, source, needs))


def _form(source: DataSource, needs: Kind) -> str:
    """Name what `_write` makes of a dataset, so that each form has its own folder in the cache."""
    use = ", for validation" if _takes_held_out_split(source) else ""
    if needs is Kind.TEXT:
        return f"table{use}"
    return "files and plain columns" if source.is_legacy else f"files and all columns{use}"


def _download(named: re.Match[str], commit: str, folder: Path, source: DataSource, needs: Kind) -> None:
    """Download only the one split. `load_dataset` would fetch them all, whichever it is asked for."""
    repo, config, split = named.groups()
    at: dict[str, Any] = {"revision": commit, "token": secret_token()}
    with _loading(source) as datasets, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        may_be_config = not config and split not in (None, "train", "validation", "test")
        if may_be_config and split in datasets.get_dataset_config_names(repo, **at):
            config = split
            split = None
        # In a cache of its own, so that the library never takes this part of the dataset for the whole.
        builder = datasets.load_dataset_builder(repo, config, revision=commit, cache_dir=scratch)
        files = builder.config.data_files
        split = _choose_split(source, split, files)
        if builder.info.features:
            _check_features(builder.info.features, source, needs)
        size_bytes = HUB_COPIES * _size_bytes(repo, {url.partition(f"@{commit}/")[2] for url in files[split]}, at)
        free_bytes = shutil.disk_usage(folder).free
        if size_bytes > free_bytes:
            raise InputError(
                f"The dataset {source} takes {format_bytes(size_bytes)} of disk to download and unpack, and "
                f"{format_bytes(free_bytes)} is free. Name a smaller split ({', '.join(files)}), or free some space."
            )
        builder.config.data_files = type(files)({split: files[split]})
        builder.info.size_in_bytes = None  # The library's own check of the disk counts every split.
        builder.download_and_prepare(verification_mode="no_checks")
        _write(builder.as_dataset(split), folder, source, needs)


def _size_bytes(repo: str, paths: set[str], at: dict[str, Any]) -> int:
    from huggingface_hub import HfApi

    listed = HfApi().dataset_info(repo, **at, files_metadata=True).siblings or []
    return sum(file.size or 0 for file in listed if file.rfilename in paths)


@contextmanager
def _loading(source: DataSource) -> Iterator[Any]:
    """Give the `datasets` library, and turn its errors, which share no base class, into an InputError."""
    import datasets

    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The dataset {source} cannot be loaded: {error}") from error


def _takes_held_out_split(source: DataSource) -> bool:
    return source.is_for_validation and not source.is_legacy


def _choose_split(source: DataSource, asked: str | None, splits: Mapping[str, Any]) -> str:
    """Return the split that was asked for, or else the one for this use: training or validation."""
    default = str(next(iter(splits))) if len(splits) == 1 else "train"
    if _takes_held_out_split(source):
        held_out = [name for kind in (Split.VALIDATION, Split.TEST) for name in splits if split_named(name) is kind]
        default = str(held_out[0]) if held_out else default
    split = asked or default
    if split not in splits:
        raise InputError(f"The dataset {source} has no split {split}. Name one of: {', '.join(splits)}.")
    return split


def _media_columns(features: Mapping[str, Any]) -> dict[str, Kind]:
    """Return the kind of each column of media, the one with the likeliest name for the training files first."""
    kinds = {name: _KINDS[type(one).__name__] for name, one in features.items() if type(one).__name__ in _KINDS}
    likeliest = [name for known in _FILE_NAMES for name in kinds if plain(name) == known]
    return {name: kinds[name] for name in (*likeliest, *kinds)}


def _check_features(features: Mapping[str, Any], source: DataSource, needs: Kind) -> None:
    """Raise if the columns alone show that this model cannot train on the dataset, which spares the download."""
    media = _media_columns(features)
    if needs is Kind.TEXT:
        if Kind.SPEECH in media.values() and not (source.columns or source.is_legacy):
            raise WrongKindError(source, needs=needs, holds=Kind.SPEECH)
        return
    if not media:
        raise WrongKindError(source, needs=needs, holds=Kind.TEXT)
    if not _USABLE_FOR[needs] & set(media.values()):
        raise WrongKindError(source, needs=needs, holds=next(iter(media.values())))
    sample = Record(1, {name: f"0{_DEFAULT_SUFFIXES[kind]}" for name, kind in media.items()})
    table = Table(Path(source.path), lambda: [sample])
    stated = {find_column(table, name) or name: role for name, role in source.columns.items()}
    refused = find_layout(table, media_layouts.UNTRAINABLE, stated)
    if refused and needs is not Kind.SPEECH and not (source.is_legacy or source.may_hold_edits):
        raise refusal_error(table, refused, Reading.of(source))


def _write(dataset: Any, folder: Path, source: DataSource, needs: Kind) -> None:
    if len(dataset) > MOST_FILES:
        raise InputError(f"The dataset {source} has more than the limit of {MOST_FILES:,} rows.")
    _check_features(dataset.features, source, needs)
    if needs is Kind.TEXT:
        _write_table(dataset, folder / "rows.parquet")
        return
    media = _media_columns(dataset.features)
    with (folder / "metadata.jsonl").open("w") as lines:
        batches = dataset.with_format("arrow").iter(16)  # Arrow's rows hold the files' own bytes, undecoded.
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cells = {}
            for number, (name, kind) in enumerate(media.items()):
                stem = f"{index}-{number}" if number else str(index)
                cells[name] = _write_file(row.pop(name) or {}, folder / stem, kind)
            for name, value in row.items():
                is_dropped = source.is_legacy and isinstance(value, list | dict)
                if plain(name) not in _FILE_NAMES and not is_dropped:  # A path there is of the uploader's disk.
                    cells[name] = value
            print(json.dumps(cells, default=lambda value: None), file=lines)


def _write_table(dataset: Any, file: Path) -> None:
    """Write the rows as Parquet, with any pictures inside. A dataset may only name files, which go with its cache."""
    if "Image" not in str(dataset.features):  # At any depth: in a list, or in the parts of a message.
        dataset.to_parquet(file)
        return
    import pyarrow.parquet
    from datasets.table import embed_table_storage

    with pyarrow.parquet.ParquetWriter(file, dataset.features.arrow_schema) as writer:
        for batch in dataset.with_format("arrow").iter(16):
            writer.write_table(embed_table_storage(batch))


def _write_file(media: Mapping[str, Any], stem: Path, kind: Kind) -> str:
    """Write one cell of a column of media as a file, and return its name."""
    content = media.get("bytes") or b""
    original = Path(media.get("path") or "")
    by_content = (suffix for start, suffix in _SUFFIXES.items() if re.match(start, content, re.DOTALL))
    file = stem.with_name(stem.name + (original.suffix or next(by_content, _DEFAULT_SUFFIXES[kind])))
    if not content and original.is_file():
        shutil.copyfile(original, file)
    else:
        file.write_bytes(content)
    return file.name
