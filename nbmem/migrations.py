"""How what earlier releases stored is read today.

What users stored with any release opens whole in every later one. All that this takes stands here, as functions of
plain values, so that the rest of nbmem knows only today's formats. `tests/runs/released/` holds the files themselves.
"""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.seeds import seed_for

# Recipes.


def upgrade_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored recipe's values as today's settings. `ema` was at first an option of F5-TTS."""
    upgraded = dict(values)
    options = upgraded.get("options")
    if isinstance(options, Mapping) and "ema" in options:
        upgraded["ema"] = options["ema"]
        upgraded["options"] = {name: value for name, value in options.items() if name != "ema"}
    return upgraded


# A run's folder.


def marks_its_exports(first_event: Mapping[str, Any]) -> bool:
    """Return whether a run notes which exports are its own. The first release's cannot be told from other files."""
    return bool(first_event.get("marks_exports"))


def stored_task_state(plan: Mapping[str, Any]) -> Any:
    """Return `Task.from_data` as a plan stored it. It is never None, which would stand for a new run."""
    return plan.get("from_data") or {}


def path_after_a_move(path: str, run_folder: Path) -> str:
    """Return where a path in a run's recipe is now, for a recipe that does not say where it was saved.

    If the path's whole folder is gone, the project has most likely moved. The path is then looked for in the folders
    above the run, by the longest ending that matches. That is a guess, which the run checks against its data's digests.
    """
    stored = Path(path)
    if not stored.is_absolute() or os.path.exists(stored.parent):  # noqa: PTH110  It never raises, unlike Path.exists.
        return path
    for length in range(len(stored.parts) - 1, 0, -1):
        for folder in run_folder.parents:
            candidate = folder.joinpath(*stored.parts[-length:])
            if os.path.exists(candidate):  # noqa: PTH110
                return str(candidate)
    return path


# A run's data.


def has_first_data_rules(plan: Mapping[str, Any]) -> bool:
    """Return whether a run began under the first rules for reading and splitting data. It keeps those to its end."""
    return plan.get("data_rules", 1) == 1


def may_be_tokenized_anew(plan: Mapping[str, Any], has_tokens: bool, digests_file: Path) -> bool:
    """Return whether a run may go on although its examples differ from those in its plan.

    A language run under the first rules recorded its texts as they were templated then. Its files are known to be the
    same by their digests, so what differs is that they are now templated rightly.
    """
    return has_tokens and "validation_examples" not in plan and digests_file.exists()


def has_other_validation_data(plan: Mapping[str, Any], path_then: str | None, path_now: str | None) -> bool:
    """Return whether a run that recorded no digest of its validation data is given another, as far as names tell."""
    if "validation_examples" in plan or path_then == path_now:
        return False
    if not (path_then and path_now):
        return True
    return Path(path_then).exists() or Path(path_then).name != Path(path_now).name


def names_skipped_at_the_start(skipped_file: Path) -> set[str]:
    """Return the names of the files that a run skipped. A later release may be able to read them, and must not."""
    if not skipped_file.exists():
        return set()
    lines = skipped_file.read_text(encoding="utf-8").splitlines()
    return {Path(line.partition(": ")[0]).name for line in lines}


def first_split(examples: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the training and the validation examples by the first rules.

    Those held out whole speakers, else whole files, else the last examples, and scored at most 64 of them.
    """
    count = len(examples)
    if count < 2:
        return list(examples), list(examples)
    wanted = min(64, max(math.ceil(0.05 * count), min(2, count // 4)))
    shared = len(os.path.commonpath({example.file for example in examples}))
    files = [example.file[shared:] for example in examples]
    speakers = [speaker or file for speaker, file in zip(_first_speakers(examples), files, strict=True)]
    held = _first_split_groups(speakers, wanted) or _first_split_groups(files, wanted)
    absent = set(held)
    if not held:
        held = list(range(count - wanted, count))
        absent = set(held)
        first = examples[held[0]]
        for index in range(1, held[0]):
            start_s, duration_s = examples[index].span_s
            if examples[index].file == first.file and 0 < first.span_s[0] - start_s < duration_s - 1e-3:
                absent.add(index)
    places = [(example.place, example.span_s[0], example.variant) for example in examples]
    held_places = {places[index] for index in held}
    repeated = {index for index, place in enumerate(places) if place in held_places}
    if len(absent | repeated) < count:
        absent |= repeated
    validated = {held[index * len(held) // 64] for index in range(64)}
    training = [example for index, example in enumerate(examples) if index not in absent]
    return training, [examples[index] for index in sorted(validated)]


def _first_speakers(examples: Sequence[Any]) -> list[str]:
    """Return each example's speaker. Text had a hash in its place: of a row's prompts, or of a run of 8 passages."""
    speakers = []
    openings: dict[tuple[str, int], str] = {}  # The first passage of each text.
    for example in examples:
        if example.kind == "conversation":
            prompts = [turn.text for turn in example.turns if turn.role == "user"]
            speakers.append(f"{seed_for(prompts):x}")
        elif example.kind == "passage":
            opening = openings.setdefault((example.file, example.row), example.text)
            speakers.append(f"{seed_for(opening, example.variant // 8):x}")
        else:
            speakers.append(getattr(example, "speaker", ""))
    return speakers


def _first_split_groups(names: list[str], wanted: int) -> list[int]:
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    for most in (wanted, max(wanted, len(names) // 3)):
        held: list[int] = []
        for name in sorted(groups, key=seed_for):
            if len(held) < wanted and len(held) + len(groups[name]) <= most:
                held += groups[name]
        if 2 * len(held) >= wanted:
            return held
    return []
