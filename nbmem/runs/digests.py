"""What a run's data was when it began, so that a change can be named."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import printable, write_text_atomically
from nbmem.runs import checkpoints
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.record import has_whole_model

SAMPLE_BYTES, NAMED_FILES = 2**14, 3


def write_digests(folder: RunFolder, examples: Sequence[Example]) -> None:
    write_text_atomically(folder.examples, json.dumps(_digests(examples)))


def describe_change(folder: RunFolder, examples: Sequence[Example]) -> str:
    """Empty if there is none. A run of nbmem 0.1.0 has no digests, but only the fingerprint in its plan."""
    try:
        then = json.loads(folder.examples.read_bytes())
    except (FileNotFoundError, ValueError):
        return ""
    now = _digests(examples)
    both = now.keys() & then.keys()
    changes = {
        "added": now.keys() - both,
        "gone or no longer usable": then.keys() - both,
        "with other content": {name for name in both if now[name][0] != then[name][0]},
        "with other text or times": {name for name in both if now[name][1] != then[name][1]},
    }
    return "; ".join(
        f"{len(names):,} file{'s' * (len(names) > 1)} {change} "
        f"({', '.join(sorted(names)[:NAMED_FILES])}{', ...' * (len(names) > NAMED_FILES)})"
        for change, names in changes.items()
        if names
    )


def changed_data_error(folder: RunFolder, change: str) -> InputError:
    return InputError(
        f"data no longer holds the examples that the run in {folder.path} began with: {printable(change)}. "
        f"Restore them, to go on with that run. {offer_new_run(folder)}"
    )


def offer_new_run(folder: RunFolder) -> str:
    export = Export.read(folder.model)
    if has_whole_model(folder) and not (export and (export.step or 0) < checkpoints.last_step(folder.saves)):
        return f"For a new run that starts from the trained model, choose another folder, with model={folder.model}."
    return f"For a new run choose another folder; `nbmem export {folder.path}` gives a model for it to start from."


def _digests(examples: Sequence[Example]) -> dict[str, list[str]]:
    """Of content and of labels, by the file's name alone, because the data may move."""
    by_name: dict[str, list[Example]] = {}
    for example in examples:
        by_name.setdefault(Path(example.file).name, []).append(example)
    return {
        name: [
            _digest(sorted(map(_content_digest, {Path(one.file) for one in alike}))),
            _digest(sorted((one.text, round(one.start_s, 3), one.language, one.task) for one in alike)),
        ]
        for name, alike in by_name.items()
    }


def _content_digest(path: Path) -> str:
    """Of its size, its start, its middle and its end: reading hours of video at every start would take minutes."""
    if path.is_dir():
        return _digest([_content_digest(frame) for frame in sorted(path.glob("[!.]*")) if frame.is_file()])
    with path.open("rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        starts = 0, size_bytes // 2, max(0, size_bytes - SAMPLE_BYTES)
        samples = b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts)
    return _digest((size_bytes, hashlib.sha256(samples).hexdigest()))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
