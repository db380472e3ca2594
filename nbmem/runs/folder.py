"""The layout of a run's folder, the small records stored in it, and the lock that admits one writer."""

import dataclasses
import fcntl
import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from nbmem.errors import InputError
from nbmem.files import printable, write_text_atomically

FORMAT_VERSION = 1
T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """The model's output for one file or prompt."""

    input: str  # The file or prompt that it answers.
    text: str = ""  # A transcript, where that is the result.
    file: str | None = None  # An image, a sound or a video, where that is the result.
    pictures: Sequence[str] = ()  # The files that the prompt shows.

    def __str__(self) -> str:
        return f"{self.input}: {self.file or self.text}"


@dataclass(frozen=True)
class WorstExample:
    """A validation example that the trained model does badly on. Often its label is what is wrong."""

    input: str  # The file, or the prompt.
    place: str  # Where in the data it is.
    label: str
    output: str
    metric: str  # `cer` or `loss`.
    value: float
    pictures: Sequence[str] = ()  # The files that the prompt shows.


@dataclass(frozen=True)
class Export:
    """nbmem.json, which an exported model's folder holds beside the files that its library reads."""

    step: int | None  # The step that the weights are from. A merged delta or adapter may not record it.
    steps: int | None  # The length of the schedule at the time.
    files: list[str]  # The files that nbmem wrote, apart from nbmem.json itself.
    frozen: list[str]  # Those of them that are the base model's frozen encoders, unchanged.
    base: dict[str, Any] | None = None  # The model that it was trained from, as a `BasePin`.

    NAME = "nbmem.json"

    @classmethod
    def read(cls, model: Path) -> "Export | None":
        return read_record(cls, model / cls.NAME)

    def write(self, model: Path) -> None:
        write_record(self, model / self.NAME)


@dataclass(frozen=True)
class Extraction:
    """extraction.json: how much of a full fine-tune's gain is kept by the adapter that was extracted from it."""

    rank: int
    base_loss: float
    trained_loss: float
    adapter_loss: float

    NAME = "extraction.json"

    @property
    def kept_gain(self) -> float | None:
        """The fraction of the fall in validation loss that the adapter keeps. None if the loss did not fall."""
        gain = self.base_loss - self.trained_loss
        return (self.base_loss - self.adapter_loss) / gain if gain > 0 else None

    def __str__(self) -> str:
        kept = "Training gained nothing" if self.kept_gain is None else f"It keeps {self.kept_gain:.1%} of the gain"
        return (
            f"The adapter has the rank {self.rank}. {kept}: the validation loss is {self.base_loss:.4g} for the base "
            f"model, {self.trained_loss:.4g} for the trained one and {self.adapter_loss:.4g} with the adapter."
        )


def read_record(kind: type[T], file: Path) -> T | None:
    """Read a dataclass from a JSON file. Return None if the file is missing, damaged or another program's."""
    try:
        values = json.loads(file.read_bytes())
        return kind(**{name: values[name] for name in kind.__annotations__ if name in values})
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_record(record: object, file: Path) -> None:
    """Write a dataclass as a JSON file, with the format's version."""
    write_text_atomically(file, json.dumps({"version": FORMAT_VERSION} | vars(record), indent=1))


class RunFolder:
    """The paths of a run's files, its events, its plan and its lock.

    The folder may also hold the user's files, so a run takes it only where the names below are free. The hidden names
    say nbmem, so that no user has them.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.recipe = self.path / "recipe.yaml"
        self.plan = self.path / "plan.json"
        self.events = self.path / "events.jsonl"
        self.saves = self.path / "saves"
        self.deltas = self.saves / "deltas"  # The same checkpoints, for a backup with no room for full ones.
        self.samples = self.path / "samples"
        self.model = self.path / "model"
        self.plots = [self.path / "memory.png", self.path / "loss.png"]
        self.skipped = self.path / "skipped.txt"
        self.output = self.path / "worker.log"  # Whatever the libraries print, and the traceback of a failure.
        self.backup_note = self.path / "backup.json"  # Only in a backup.
        self.examples = self.path / ".nbmem-examples.json"  # A digest of each file of the data.
        self.general = self.path / ".nbmem-general.safetensors"  # What the base model does on general inputs.
        self.reference = self.path / ".nbmem-reference.safetensors"  # What it makes of each preference pair.
        self.downloads = self.path / ".nbmem-downloads"  # On a short disk, the base weights until the first checkpoint.
        self.upload = self.path / ".nbmem-upload"  # What is on its way to the Hub.
        self.reserve = self.path / ".nbmem-reserve"  # Deleted on a full disk, so that the error can be logged.
        self.stop_request = self.path / ".stop"
        self._lock = self.path / ".lock"

    def export_path(self, format: str) -> Path:
        """Return where an export in this format goes, unless the user names a place."""
        return self.path / (format if format in ("model", "lora") else f"{format}.safetensors")

    def require_free(self, *more: Path) -> None:
        """Raise if this folder, which holds no run, has a file that a run or a backup would write, or one of `more`."""
        for path in (self.recipe, self.plan, self.events, self.saves, self.samples, self.model, *self.plots, *more):
            if os.path.lexists(path):
                raise InputError(
                    f"{self.path} holds no run, and one would overwrite its {path.name}. Choose a new folder."
                )

    # The events.

    def first_event(self) -> dict[str, Any]:
        """Return the event with which the run began. Its `time` tells runs apart.

        It is empty unless an nbmem run began here: other programs write an events.jsonl too.
        """
        try:
            with self.events.open("rb") as file:
                event = json.loads(file.readline(2**10))
            is_ours = event["kind"] == "start" and "time" in event and "version" in event
        except (OSError, ValueError, KeyError, TypeError):
            return {}
        return event if is_ours else {}

    def log_start(self, anew: bool) -> None:
        """Log that the run starts. With `anew`, first discard the events of any earlier attempt."""
        if anew:
            write_text_atomically(self.events, _line("start", version=FORMAT_VERSION, marks_exports=True))
        else:
            self.log("start", version=FORMAT_VERSION)

    def log(self, kind: str, **fields: Any) -> None:
        """Append one event."""
        line = _line(kind, **fields).encode()
        with self.events.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):  # A kill tore the last line, and this one must not join it.
                line = b"\n" + line
            file.write(line)

    def describe(self, sample: Sample) -> dict[str, Any]:
        """Return a sample as JSON for an event. Its file is named relative to this folder, which may be moved."""
        file = os.path.relpath(sample.file, self.path) if sample.file else None
        return dataclasses.asdict(sample) | {"file": file}

    def read_sample(self, described: dict[str, Any]) -> Sample:
        """Undo `describe`."""
        file = str(self.path / described["file"]) if described["file"] else None
        return Sample(described["input"], described["text"], file, tuple(described.get("pictures", ())))

    # The plan.

    def read_plan(self) -> dict[str, Any] | None:
        """Return the content of plan.json, or None if the run is not planned yet."""
        try:
            return json.loads(self.plan.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise InputError(f"{self.plan} is damaged. Restore it, or train into a new folder.") from None

    def update_plan(self, **entries: Any) -> None:
        """Replace some entries of plan.json with what the run has learned since it was planned."""
        write_text_atomically(self.plan, json.dumps(json.loads(self.plan.read_bytes()) | entries))

    def update_planned_recipe(self, settings: dict[str, Any]) -> None:
        """Change some settings of the recipe in plan.json, such as `steps` once the speed is measured."""
        plan = json.loads(self.plan.read_bytes())
        plan["recipe"] |= settings
        plan["estimate"]["recipe"] |= settings
        write_text_atomically(self.plan, json.dumps(plan))

    # The lock. It is a bare flock and not filelock's, because the worker must inherit the open file and so the lock.

    def claim(self) -> IO[bytes]:
        """Take the right to train here, for as long as the returned file is open. It ends with the process."""
        file = self._lock.open("ab")
        for _ in range(10):  # Another process may hold the lock for a moment, in `is_claimed`.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return file
            except BlockingIOError:
                time.sleep(0.05)
        file.close()
        raise InputError(f"Another run is training in {self.path}. Stop it first, or choose another folder.")

    def is_claimed(self) -> bool:
        """Return whether a process is training here."""
        try:
            with self._lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # No run has ever been here.
            return False
        return False


def _line(kind: str, **fields: Any) -> str:
    return json.dumps({"kind": kind, "time": round(time.time(), 3)} | _json_safe(fields)) + "\n"


def _json_safe(value: Any) -> Any:
    """Return a value that JSON can hold: with None for NaN and infinity, and escapes for bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_json_safe, value))
    if isinstance(value, str):
        return printable(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
