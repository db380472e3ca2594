"""How what earlier releases stored is read today.

What users stored with any release opens whole in every later one. All that this takes stands here, as functions of
plain values, so that the rest of nbmem knows only today's formats. `tests/runs/released/` holds the files themselves.
"""

import dataclasses
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from pathlib import Path
from types import GenericAlias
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


def upgrade_planned_recipe(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe of a stored plan, which names every setting of its release.

    0.1 had no replay, and its `frozen_precision=auto` never quantized.
    """
    upgraded = {"replay": 0.0, **values}
    if upgraded.get("frozen_precision", "auto") == "auto":
        upgraded["frozen_precision"] = "off"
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


# A run's plan and its backup.


def stored_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a dataclass, from what any release stored of it.

    A field that is newer gets its default, or else its type's empty value. A key that is no field is left out.
    """
    arguments = {}
    for field in dataclasses.fields(kind):
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        if field.name in stored:
            arguments[field.name] = stored[field.name]
        elif has_default:
            continue
        elif isinstance(field.type, type | GenericAlias):  # Such as int or list[str], and unlike a union.
            make_empty: Any = field.type
            arguments[field.name] = make_empty()
        else:
            arguments[field.name] = None
    return arguments


def storage_plan_fields(plan: Mapping[str, Any]) -> dict[str, bool]:
    """Return the fields of a `StoragePlan` from the contents of a plan.json of any release.

    Plans without a `storage` key have `gives_way`, which names what a short disk does without: the "download", the
    "older save" or the "model". In all three cases the older checkpoint is deleted before the export.
    """
    if "storage" in plan:
        return dict(plan["storage"])
    gives_way = plan.get("gives_way")
    return {
        "keeps_best": plan.get("keeps_best", False),
        "backs_up_deltas": plan.get("backs_up_deltas", False),
        "deletes_download": gives_way == "download",
        "prunes_before_export": gives_way is not None,
        "exports_model": gives_way != "model",
    }


def result_names_in_claim(claim: Mapping[str, Any]) -> list[str]:
    """Return the exported files that nbmem has written to a backup, from a backup.json of any release.

    Without a `results` key, all that is known are the files of the latest export, under `model`.
    """
    if "results" in claim:
        return list(claim["results"])
    return [f"model/{name}" for name in claim["model"]]


# A run's data. A run goes on with the rules that it began with, or its examples would not be the same. "The first
# rules" are how nbmem 0.1 read and split data.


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
    """Return the names of the files that a run skipped. They stay skipped, even if a later release can read them."""
    if not skipped_file.exists():
        return set()
    lines = skipped_file.read_text(encoding="utf-8").splitlines()
    return {Path(line.partition(": ")[0]).name for line in lines}


def first_split(examples: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return the training and the validation examples by the first rules.

    Those held out whole speakers, else whole files, else the last examples, and scored at most 64 of them. Stored
    runs depend on the exact result, so none of the numbers here may change.
    """
    count = len(examples)
    if count < 2:
        return list(examples), list(examples)
    wanted = min(64, max(math.ceil(0.05 * count), min(2, count // 4)))
    prefix_length = len(os.path.commonpath({example.file for example in examples}))
    files = [example.file[prefix_length:] for example in examples]
    speakers = [speaker or file for speaker, file in zip(_first_speakers(examples), files, strict=True)]
    held = _first_split_groups(speakers, wanted) or _first_split_groups(files, wanted)
    absent = set(held)  # What is left out of training: the held-out examples, and those that share content with them.
    if not held:
        held = list(range(count - wanted, count))
        absent = set(held)
        first = examples[held[0]]
        for index in range(1, held[0]):  # Spans of the same file may overlap the first held-out one.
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


def held_out_count(data_rules: int, count: int) -> int | None:
    """Return how many of so many examples the second rules held out. Return None for a run under today's rules."""
    if data_rules > 2:
        return None
    return min(64, max(math.ceil(0.05 * count), min(2, count // 4)))


def as_read_then(examples: Sequence[Any], data_rules: int) -> list[Any]:
    """Return the examples as a run's rules read them. The first two skipped rows with tools, and used no masks."""
    if data_rules > 2:
        return list(examples)
    kept = [example for example in examples if not getattr(example, "has_tools", False)]
    return [dataclasses.replace(example, mask="") if getattr(example, "mask", "") else example for example in kept]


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
    """Return the indices of whole groups of one name, at least half as many as `wanted`, or [] if no groups fit."""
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


def first_file_order(folded_name: str) -> list[str | int]:
    """Return the key by which the first rules sort files. Unlike natsort's, it puts accented letters after z."""
    parts = re.split("([0-9]+)", folded_name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def first_captions(lines: Sequence[str]) -> list[str]:
    """Return a file's captions by the first rules: each line is one, unless the line before ends in a comma."""
    return "\n".join(line for line in lines if line).replace(",\n", ", ").split("\n")


# The column names of each role. Where a table had several of them, the earliest in this list was used.
_RELEASED_TEXT_COLUMNS = {
    "messages": "messages conversations conversation chat dialog dialogue",
    "system": "system systemprompt systemmessage",
    "prompt": "instruction prompt question query problem user human input inputtext sourcetext src context",
    "context": "input context",
    "answer": "output response completion answer solution assistant reply chosen target targettext outputtext tgt "
    "translation summary label",
    "text": "text content document body",
}
_RELEASED_BOOKKEEPING = re.compile("(.*id|idx|index|no|key|unnamed0|url|title|date|timestamp|meta|metadata|split)?")


def released_text_columns(names: Sequence[str], chats: Collection[str], asked: Mapping[str, str]) -> dict[str, str]:
    """Return the role that nbmem 0.1 gave each column of a text table that it used, or {} if it refused the table.

    `chats` are the columns that hold messages, and `asked` has the column that an option names for a role.
    """
    plain = {name: re.sub(r"[\W_]", "", name.casefold()) for name in names}
    chosen = dict(asked)
    for role, known in _RELEASED_TEXT_COLUMNS.items():
        free = [name for one in known.split() for name in names if plain[name] == one and name not in chosen.values()]
        if role == "messages":
            free = [name for name in free if name in chats]
        if free and role not in chosen and not (asked and role in ("messages", "context")):
            chosen[role] = free[0]
    system = {chosen.pop("system"): "system"} if "system" in chosen else {}
    if "messages" in chosen:
        return system | {chosen["messages"]: "messages"}

    useful = [name for name in names if name not in system and not _RELEASED_BOOKKEEPING.fullmatch(plain[name])]
    text = chosen.pop("text", None)
    rest = [name for name in useful if name not in chosen.values()]
    missing = [role for role in ("prompt", "answer") if role not in chosen]
    if text and len(missing) < 2 and len(rest) > 1:
        rest = [text]
    if len(missing) == len(rest):  # It took the remaining columns by their order.
        chosen.update(zip(missing, rest, strict=True))
    if "prompt" in chosen and "answer" in chosen:
        return system | {name: role for role, name in chosen.items()}
    if not asked and (text or len(useful) == 1):
        return {text or useful[0]: "text"}
    return {}


# What a task chose from its data (`Task.from_data`). Where a run recorded no choice, it gets the one that its release
# always made.


def upgrade_language_choices(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a language run stored of its data, with the choices that nbmem 0.1 made without recording them."""
    return {"task": "supervised", "has_system": False, "head": "as configured", "lora_rows": [], **stored}


def upgrade_diffusion_choices(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the `from_data` of a picture or video run with the choices that its release made without recording."""
    unrecorded = {
        "shrinks_buckets": False,  # Small pictures were enlarged to `resolution`.
        "reads_whole_file": False,  # A single file's header, and the encoders beside a transformer, were ignored.
        "caption_tokens": None,  # Captions were cut to the option's value, or to the model's default.
        "follows_frame_rate": False,  # Wan took every frame unless `frame_stride` was set.
    }
    return unrecorded | dict(stored)


def upgrade_whisper_choices(stored: Mapping[str, Any], language_option: str, task_option: str) -> dict[str, Any]:
    """Return a Whisper run's `from_data` with every key of today's.

    The first release recorded nothing. It took the language and the task from the options alone, or else transcribed
    English. No release listened for the language or applied SpecAugment.
    """
    language = "en" if language_option == "auto" else language_option
    task = "transcribe" if task_option == "auto" else task_option
    as_released = {
        "usual": {"language": language, "task": task},
        "per_clip": False,
        "listens": False,
        "has_listened": False,
        "spec_augment": False,
    }
    return as_released | dict(stored)


def upgrade_wenet_choices(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a WeNet run's `from_data` with every key of today's.

    Released runs added no units. They trained a symbol that the units lack as <unk>, and kept every short clip.
    """
    return {"added_units": [], "replaces_unknown": True, "skips_short_clips": False} | dict(stored)


def upgrade_f5_choices(stored: Mapping[str, Any] | list[str]) -> dict[str, Any]:
    """Return an F5-TTS run's `from_data` with every key of today's.

    Released runs stored a bare list of tokens if they trained from scratch, and otherwise nothing. They added no
    tokens, replaced the signs that the vocabulary lacks, and took the version that the weight file suggests.
    """
    if isinstance(stored, list):
        stored = {"tokens": stored}
    as_released = {"added_tokens": [], "replaces_unknown": True, "config": None, "is_version_open": False}
    return as_released | dict(stored)


# For each plain mark, the marks that released F5-TTS runs read as it where the vocabulary lacked them.
_F5_STAND_INS = {",": ";；、،؛", ".": "。｡।۔", "?": "؟", '"': "“”„«»「」『』《》〈〉", "'": "‘’", "-": "‐–—"}


def f5_token_as_released(token: str, known: Container[str]) -> str:
    """Return what a released F5-TTS run read in place of a token. An empty string means that it dropped the token.

    Letters and digits that the vocabulary lacks stay as they are, so that their clips are skipped again.
    """
    category = unicodedata.category(token[0])
    stand_ins = [plain for plain, marks in _F5_STAND_INS.items() if token in set(marks)]
    compatible = unicodedata.normalize("NFKC", token)
    if category.startswith("P"):
        compatible = compatible[0]  # An ellipsis becomes one full stop.
    for form in (token, *stand_ins, compatible):
        if form in known:
            return form
    if category == "Cf":
        return ""
    return token if category[0] in "LMN" else " "
