"""Zips and Hugging Face datasets, each unpacked once into the cache as an ordinary folder."""

import importlib.util
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from nbmem.data.columns import find_roles
from nbmem.data.examples import MOST_FILES, UnusableError
from nbmem.errors import InputError
from nbmem.files import atomic_write, writing_to
from nbmem.places import HOW_TO_LOG_IN, cache_folder, secret_token
from nbmem.seeds import seed_for
from nbmem.units import GIB, format_bytes

ZIP_RATIO = 100  # How many times its own size a zip may unpack to, once that passes ZIP_GRACE_BYTES.
ZIP_GRACE_BYTES = GIB
HUB_TIMEOUT_S = 3
HUB_COPIES = 3  # As it is downloaded, as the library's Arrow table, and as plain files.
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))??(?::(?P<split>[\w.-]+))?")
# These only name the files, and a run's fingerprint holds the names. The decoders go by the content.
_SUFFIXES = {b"RIFF....WAVE": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"\x89PNG": ".png", b"\xff\xd8": ".jpg"}


def unpacked(identity: object, fill: Callable[[Path], None]) -> Path:
    """A cache folder that appears whole or not at all, even if the panel and a run both ask for it."""
    folder = cache_folder("data") / f"{seed_for(identity):014x}"
    if not folder.exists():
        with writing_to(folder.parent), atomic_write(folder, shared=True) as partial:
            partial.mkdir()
            fill(partial)
    return folder


def unzip(file: Path) -> Path:
    try:
        with zipfile.ZipFile(file) as archive:
            contents = [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
            return unpacked(contents, lambda folder: _extract(archive, file, folder))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UnusableError(file, "is damaged or incomplete: upload it again") from error
    except (RuntimeError, OSError) as error:  # A password, a rare compression method, or a full disk.
        raise UnusableError(file, f"cannot be unpacked ({error}): unpack it yourself, and give the folder") from error


def _extract(archive: zipfile.ZipFile, file: Path, folder: Path) -> None:
    members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    size_bytes = sum(member.file_size for member in members)
    if len(members) > MOST_FILES:
        raise UnusableError(file, f"holds more than the limit of {MOST_FILES:,} files")
    if size_bytes > max(ZIP_GRACE_BYTES, ZIP_RATIO * file.stat().st_size):
        raise UnusableError(file, f"unpacks to more than the limit of {ZIP_RATIO} times its size")
    if size_bytes > shutil.disk_usage(folder).free:
        raise UnusableError(file, f"unpacks to {format_bytes(size_bytes)}, which is more than the free disk space")
    for member in members:
        name = member.filename
        if not member.flag_bits & 0x800:  # macOS writes UTF-8 names without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise UnusableError(file, f"holds {name}, which points outside the zip: zip the folder itself")
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def from_saved(folder: Path, has_media: bool) -> Path:
    if not importlib.util.find_spec("datasets"):
        raise InputError(f"{folder} is a saved Hugging Face dataset. To read it: pip install datasets")

    def fill(to: Path) -> None:
        with _loading(str(folder)) as datasets:
            saved = datasets.load_from_disk(str(folder))
            dataset = saved[_split(str(folder), None, saved)] if isinstance(saved, dict) else saved
            _write(str(folder), dataset, to, has_media)

    state = [(str(file), file.stat().st_mtime_ns) for file in sorted(folder.rglob("*.arrow"))]
    return unpacked(state if has_media else (state, "table"), fill)


def from_hub(path: str, missing: str, has_media: bool) -> Path:
    """The dataset `owner/name[:config][:split]`. If there is none, the message begins with `missing`."""
    named = _HUB_ID.fullmatch(path)
    if not named or Path(path).parent.exists():
        raise InputError(missing)
    if not importlib.util.find_spec("datasets"):
        raise InputError(f"{missing} If it is a Hugging Face dataset: pip install datasets")
    from huggingface_hub import HfApi

    try:
        commit = HfApi(token=secret_token()).dataset_info(named["repo"], timeout=HUB_TIMEOUT_S).sha
    except Exception as error:  # Offline, unknown or private: most likely it was a mistyped folder.
        unreached = "No Hugging Face dataset of that name could be reached either."
        raise InputError(f"{missing} {unreached} If it is private, get a token and {HOW_TO_LOG_IN}.") from error
    identity = (path, commit) if has_media else (path, commit, "table")
    return unpacked(identity, lambda folder: _download(named, str(commit), folder, has_media))


def _download(named: re.Match[str], commit: str, folder: Path, has_media: bool) -> None:
    """Only the one split: load_dataset would fetch them all, whichever it is asked for."""
    from huggingface_hub import HfApi

    name, (repo, config, split) = named[0], named.groups()
    at: dict[str, Any] = {"revision": commit, "token": secret_token()}
    with _loading(name) as datasets, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        is_unclear = not config and split not in (None, "train", "validation", "test")
        if is_unclear and split in datasets.get_dataset_config_names(repo, **at):
            config, split = split, None
        # In a cache of its own, so that the library never takes this part of the dataset for the whole.
        builder = datasets.load_dataset_builder(repo, config, revision=commit, cache_dir=scratch)
        files = builder.config.data_files
        split = _split(name, split, files)
        if builder.info.features and has_media:
            _media_column(name, builder.info.features)
        paths = {url.partition(f"@{commit}/")[2] for url in files[split]}
        listed = HfApi().dataset_info(repo, **at, files_metadata=True).siblings or []
        size_bytes = HUB_COPIES * sum(file.size or 0 for file in listed if file.rfilename in paths)
        if size_bytes > (free_bytes := shutil.disk_usage(folder).free):
            raise InputError(
                f"The dataset {name} takes {format_bytes(size_bytes)} of disk to download and unpack, and "
                f"{format_bytes(free_bytes)} is free. Name a smaller split ({', '.join(files)}), or free some space."
            )
        builder.config.data_files = type(files)({split: files[split]})
        builder.info.size_in_bytes = None  # The library's own check of the disk counts every split.
        builder.download_and_prepare(verification_mode="no_checks")
        _write(name, builder.as_dataset(split), folder, has_media)


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    import datasets

    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # The library's errors share no base class.
        raise InputError(f"The dataset {name} cannot be loaded: {error}") from error


def _split(name: str, asked: str | None, splits: Mapping[str, Any]) -> str:
    split = asked or (str(next(iter(splits))) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(f"The dataset {name} has no split {split}. Name one of: {', '.join(splits)}.")
    return split


def _media_column(name: str, features: Mapping[str, Any]) -> tuple[str, str]:
    """With the suffix for its files where nothing tells theirs. Beside a mask's column, it goes by the name."""
    suffixes = {"Audio": ".mp3", "Image": ".webp", "Video": ".mp4"}
    media = [column for column, kind in features.items() if type(kind).__name__ in suffixes]
    if (index := 0 if len(media) == 1 else find_roles(media).get("file")) is None:
        raise InputError(f"The dataset {name} needs one audio, image or video column, and has {len(media)}.")
    return media[index], suffixes[type(features[media[index]]).__name__]


def _write(name: str, dataset: Any, folder: Path, has_media: bool) -> None:
    if len(dataset) > MOST_FILES:
        raise InputError(f"The dataset {name} has more than the limit of {MOST_FILES:,} rows.")
    if not has_media:
        dataset.to_parquet(folder / "rows.parquet")
        return
    column, default_suffix = _media_column(name, dataset.features)
    roles = {key: find_roles([key]) for key in dataset.features}
    batches = dataset.with_format("arrow").iter(16)  # Arrow's rows hold the files' own bytes, undecoded.
    with (folder / "metadata.jsonl").open("w") as lines:
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            media = row.pop(column) or {}
            content, source = media.get("bytes") or b"", Path(media.get("path") or "")
            guesses = (suffix for start, suffix in _SUFFIXES.items() if re.match(start, content, re.DOTALL))
            file = folder / f"{index}{source.suffix or next(guesses, default_suffix)}"
            if not content and source.is_file():
                shutil.copyfile(source, file)
            else:
                file.write_bytes(content)
            simple = {key: value for key, value in row.items() if isinstance(value, str | int | float)}
            # What cannot be written keeps its name, to be reported as not used.
            cells = {
                key: simple.get(key) for key in row if "file" not in roles[key] and (key in simple or not roles[key])
            }
            print(json.dumps({"file_name": file.name, **cells}), file=lines)
