"""A run's general set: recordings of its base on general inputs. A few measure drift, and the rest are replayed.

The set is one file in the run's folder, and travels with its backup. So a resumed run replays the very same recordings
on any machine, and never loads its base. Each recording is also kept in nbmem's cache, for other runs of that base.
"""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import safetensors
import safetensors.torch
import torch

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import atomic_write
from nbmem.memory.process_group import ProcessGroup
from nbmem.memory.torch_compat import on_host
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.models.replay import Recording, Replay
from nbmem.recipe import Recipe
from nbmem.runs.base_pin import ABSENT
from nbmem.runs.folder import RunFolder
from nbmem.techniques.encoder_cache import EncoderCache
from nbmem.training.encoding import Progress
from nbmem.training.loader import split
from nbmem.training.trainer import Trainer

FORMAT_VERSION = 1
RECORDING_VERSION = 1  # Raise it when the base would write other text, so that the cache's entries are not used.
_DESCRIPTION = "description"  # The name of the tensor that holds all else as JSON.


def has_general_inputs(family: Family, recipe: Recipe) -> bool:
    """Return whether a run's drift can be measured. Random weights know nothing that they could forget."""
    if family.replay is None or recipe.random_weights:
        return False
    return family.spec.writes_replay_data or bool(recipe.replay_data)


@dataclass(frozen=True)
class GeneralSet:
    """The recordings of a run, and what its base answered to a few general prompts."""

    held_out: list[Recording]
    replayed: list[Recording] = field(default_factory=list)
    base_answers: dict[str, str] = field(default_factory=dict)
    fingerprint: str = ""  # Of the examples in `replay_data`.

    # Measuring a model.

    @property
    def examples(self) -> list[Example]:
        """The clips that the rows need. A trainer must be opened with them, for its encoder's cache."""
        return [one.example for one in self.held_out + self.replayed if one.example]

    def tallies(self, trainer: Trainer) -> list[tuple[float, float]]:
        """Return each held-out row's KL from the base as a sum, and the number of tokens that it is a sum over."""
        replay = _replay_of(trainer.family)
        tallies: list[tuple[float, float]] = []
        with trainer.evaluating():
            for micro_batch in split(trainer.collator.for_replay(self.held_out), trainer.batch_size):
                batch = trainer.on_device(micro_batch)
                is_scored = batch["weights"] > 0
                sums = (replay.divergences(trainer.model, batch) * is_scored).sum(1)
                tallies += zip(sums.tolist(), is_scored.sum(1).tolist(), strict=True)
                del batch  # Or it would still be on the device beside the next.
        return tallies

    def drift(self, trainer: Trainer) -> float:
        """Return the KL of the trainer's model from the base, in nats a token."""
        sums, counts = zip(*self.tallies(trainer), strict=True)
        return max(sum(sums) / sum(counts), 0.0)  # Rounding can leave the base itself just below zero.

    def answers(self, trainer: Trainer) -> list[dict[str, str]]:
        """Return a few general prompts, each with the base's answer and that of the trainer's model."""
        if not self.base_answers:
            return []
        with trainer.evaluating():
            after = _replay_of(trainer.family).answers(trainer)
        return [
            {"input": prompt, "before": before, "after": after[prompt]}
            for prompt, before in self.base_answers.items()
            if prompt in after
        ]

    # Making one.

    @classmethod
    def record(
        cls, base: Trainer, data: Dataset, count: int = 0, progress: Progress = lambda *_: None, *, answers: bool = True
    ) -> "GeneralSet":
        """Record the held-out inputs and `count` others with a trainer that holds the base. All ranks get the set."""
        replay = _replay_of(base.family)
        held_out = replay.held_out(data.general)
        examples = held_out + (replay.to_replay(data.general, count) if count else [])
        rows = _record(base, examples, progress)
        base_answers = {}
        if answers and base.runs_unshared_work:
            with base.evaluating():
                base_answers = replay.answers(base)

        content = b""
        if base.ranks.is_main:
            clips = examples if replay.reads == "file" else [None] * len(examples)
            recordings = [Recording(row, clip) for row, clip in zip(rows, clips, strict=True)]
            parts = recordings[: len(held_out)], recordings[len(held_out) :]
            content = cls(*parts, base_answers, data.general_fingerprint())._to_bytes(data)
        return cls._from_bytes(_from_main_rank(base.ranks, content), data)

    # Its file.

    @classmethod
    def read(cls, folder: RunFolder, data: Dataset) -> "GeneralSet | None":
        """Return a run's set, or None if it has none. Raise if it needs clips that `data` no longer has."""
        try:
            return cls._from_bytes(folder.general.read_bytes(), data)
        except FileNotFoundError:
            return None
        except (safetensors.SafetensorError, KeyError, json.JSONDecodeError):
            raise InputError(f"{folder.general} is damaged. Restore it, or train into a new folder.") from None

    def write(self, folder: RunFolder, data: Dataset) -> None:
        """Store the set in a run's folder."""
        with atomic_write(folder.general) as partial:
            partial.write_bytes(self._to_bytes(data))

    def _to_bytes(self, data: Dataset) -> bytes:
        recordings = self.held_out + self.replayed
        positions = {example: position for position, example in enumerate(data.general)}
        description = {
            "version": FORMAT_VERSION,
            "held_out": len(self.held_out),
            "positions": [positions[one.example] if one.example else None for one in recordings],
            "answers": self.base_answers,
            "fingerprint": self.fingerprint,
        }
        with on_host():
            tensors = {f"{at}/{name}": row for at, one in enumerate(recordings) for name, row in one.tensors.items()}
            return safetensors.torch.save(tensors | {_DESCRIPTION: _as_tensor(json.dumps(description).encode())})

    @classmethod
    def _from_bytes(cls, content: bytes, data: Dataset) -> "GeneralSet":
        with on_host():
            tensors = safetensors.torch.load(content)
            description = json.loads(tensors.pop(_DESCRIPTION).numpy().tobytes())
        if description["version"] > FORMAT_VERSION:
            raise InputError("This run was trained by a newer nbmem. Upgrade nbmem.")
        positions = description["positions"]
        if any(position is not None for position in positions):
            require_same_general_data(description["fingerprint"], data)
        recordings = [Recording({}, None if position is None else data.general[position]) for position in positions]
        for key in sorted(tensors):
            index, _, name = key.partition("/")
            recordings[int(index)].tensors[name] = tensors[key]
        count = description["held_out"]
        return cls(recordings[:count], recordings[count:], description["answers"], description["fingerprint"])


def require_same_general_data(fingerprint: str, data: Dataset) -> None:
    """Raise unless `replay_data` holds the examples that have this fingerprint."""
    if fingerprint != data.general_fingerprint():
        raise InputError(
            "`replay_data` no longer holds the examples that the run began with. Restore them, or train into a new "
            "folder.",
            setting="replay_data",
        )


def _record(base: Trainer, examples: Sequence[Example], progress: Progress) -> list[Tensors]:
    """Return the examples' recordings, from the cache or else from the base. Only the main rank gets them all."""
    replay = _replay_of(base.family)
    cache = _open_cache(base) if base.ranks.is_main else None
    rows: dict[int, Tensors] = {}
    if cache:
        with on_host():
            rows = {at: cache.read(one) for at, one in enumerate(examples) if cache.holds(cache.path(one))}
    missing = base.ranks.broadcast([at for at in range(len(examples)) if at not in rows])
    for start in range(0, len(missing), replay.recorded_at_once):
        progress("Recording the base on general inputs", start, len(missing))
        if not base.runs_unshared_work:
            continue
        group = missing[start : start + replay.recorded_at_once]
        with base.evaluating():
            rows.update(zip(group, replay.record(base, [examples[at] for at in group]), strict=True))
        if cache:
            with on_host(), contextlib.suppress(OSError):  # The cache only saves time.
                for at in group:
                    cache.write(examples[at], rows[at])
    return [rows[at] for at in sorted(rows)]


def _open_cache(base: Trainer) -> EncoderCache | None:
    """Return the cache of this base's recordings, or None if there is nowhere to keep one."""
    replay, recipe, pin = _replay_of(base.family), base.recipe, base.family.pin()
    local_files = {name: digest for name, digest in pin.local_files.items() if digest != ABSENT}
    identity = sorted(pin.commits.items()), sorted(local_files.items())
    if not any(identity):
        return None
    numerics: list[object] = [recipe.precision, recipe.frozen_precision, recipe.fp32_layers]
    if recipe.frozen_precision != "auto" or recipe.precision == "int12":  # These change only some of the layers.
        numerics += [recipe.train, recipe.lora]
    try:
        return EncoderCache(("general", RECORDING_VERSION, identity, numerics, replay.settings()), replay.reads)
    except (OSError, InputError):
        return None


def _from_main_rank(ranks: ProcessGroup, content: bytes) -> bytes:
    if not ranks.are_real:
        return content
    size = ranks.broadcast(len(content))
    with on_host():
        return ranks.join(_as_tensor(content or b"\0"), size)[0].numpy().tobytes()


def _as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _replay_of(family: Family) -> Replay:
    assert family.replay is not None
    return family.replay
