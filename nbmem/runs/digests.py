"""A record of a run's data as it was at the start, file by file, so that a later change can be named."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import printable, write_text_atomically
from nbmem.list_digest import digest_of_list
from nbmem.runs import checkpoints
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.record import has_whole_model
from nbmem.runs.remote import is_backup
from nbmem.units import counted

SAMPLE_BYTES = 2**14  # How much is hashed at each of a file's start, middle and end.
NAMED_FILES = 3  # How many of the changed files a message names.

# For each file's name: a digest of its content, and one of its labels.
Digests = dict[str, list[str]]


def write_digests(folder: RunFolder, examples: Sequence[Example]) -> None:
    """Record the data that the run in `folder` begins with."""
    write_text_atomically(folder.examples, json.dumps(_digests(examples)))


def describe_change(folder: RunFolder, examples: Sequence[Example], *, compare_labels: bool = True) -> str:
    """Say which files differ from those that the run began with. Return "" if none does, or if there is no record."""
    try:
        then: Digests = json.loads(folder.examples.read_bytes())
    except (FileNotFoundError, ValueError):
        return ""
    now = _digests(examples)
    both = now.keys() & then.keys()
    changes = {
        "added": now.keys() - both,
        "gone or no longer usable": then.keys() - both,
        "with other content": {name for name in both if now[name][0] != then[name][0]},
    }
    if compare_labels:
        changes["with other text or times"] = {name for name in both if now[name][1] != then[name][1]}
    return "; ".join(_name_a_few(sorted(names), change) for change, names in changes.items() if names)


def changed_data_error(folder: RunFolder, change: str, setting: str = "data") -> InputError:
    """Return the error for a run whose data has changed in the way that `change` says."""
    return InputError(
        f"`{setting}` no longer holds the examples that the run in {folder.path} began with: {printable(change)}. "
        f"Restore them, to go on with that run. {offer_new_run(folder)}",
        setting=setting,
    )


def offer_new_run(folder: RunFolder) -> str:
    """Return a sentence on how to start a new run from this one's weights."""
    export = Export.read(folder.model)
    is_outdated = export is not None and (export.step or 0) < checkpoints.last_step(folder.saves)
    anew = "another folder and another `backup`" if is_backup(folder) else "another folder"
    if has_whole_model(folder) and not is_outdated:
        return f"For a new run that starts from the trained model, choose {anew}, with `model={folder.model}`."
    return f"For a new run choose {anew}; `nbmem export {folder.path}` gives a model for it to start from."


def _name_a_few(names: list[str], change: str) -> str:
    shown = names[:NAMED_FILES]
    if len(names) > NAMED_FILES:
        shown.append("...")
    return f"{counted(len(names), 'file')} {change} ({', '.join(shown)})"


def _digests(examples: Sequence[Example]) -> Digests:
    """Return the examples' digests. The keys are file names without their folders, as the data may move."""
    by_file: dict[str, list[Example]] = {}
    for example in examples:
        by_file.setdefault(example.file, []).append(example)
        for file in example.files:  # One that only goes with an example, such as a mask, has no labels of its own.
            by_file.setdefault(file, [])
    by_name: dict[str, list[str]] = {}
    for file in by_file:
        by_name.setdefault(Path(file).name, []).append(file)
    return {
        name: [
            _short_digest(sorted(_content_digest(Path(file)) for file in files)),
            _short_digest(sorted(example.label_key for file in files for example in by_file[file])),
        ]
        for name, files in by_name.items()
    }


def _content_digest(path: Path) -> str:
    """Return a digest of a file's size, start, middle and end. Reading hours of video at every start would be slow."""
    if path.is_dir():
        return _short_digest([_content_digest(frame) for frame in sorted(path.glob("[!.]*")) if frame.is_file()])
    with path.open("rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        starts = 0, size_bytes // 2, max(0, size_bytes - SAMPLE_BYTES)
        samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts)
    return _short_digest((size_bytes, hashlib.sha256(samples).hexdigest()))


def _short_digest(items: Sequence[object]) -> str:
    return digest_of_list(map(json.dumps, items))[:12]
