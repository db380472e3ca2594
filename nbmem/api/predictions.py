"""`Run.predict`, as the notebook's process does it, and what it returns."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.api import client
from nbmem.errors import InputError
from nbmem.files import printable
from nbmem.hardware import Hardware
from nbmem.recipe import SETTINGS
from nbmem.runs.predictions import ERROR, PREDICTION, check_destination
from nbmem.training.formats import STRENGTH
from nbmem.ui.terminal import status_line
from nbmem.units import counted

Inputs = str | os.PathLike | Iterable[str | os.PathLike]

SHOWN_ROWS = 10
SHOWN_COLUMNS = 4  # Of the input's own.
NAMED_FAILURES = 5


class Predictions(list[dict[str, Any]]):
    """A row for each input: its own cells, its `prediction`, and an `error` if it has none."""

    def __init__(self, path: str, rows: list[dict[str, Any]], failed: list[dict[str, str]], notices: list[str]) -> None:
        super().__init__(rows)
        self.path = Path(path)  # Where they were written.
        self.failed = failed  # The `input` and the `error` of each row that has no prediction.
        self.notices = notices

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {"path": str(self.path), "inputs": len(self), "failed": self.failed, "notices": self.notices}

    def __repr__(self) -> str:
        return printable("\n".join([self._summary(), *self._failures(), *self.notices]))

    def _repr_html_(self) -> str:
        from nbmem.ui.elements import div, note, page, plain, quiet, table
        from nbmem.ui.terminal import shortened

        shown = self[:SHOWN_ROWS]
        own = [name for name in shown[0] if name not in (PREDICTION, ERROR)][:SHOWN_COLUMNS]
        cells = [[*(row.get(name, "") for name in own), row.get(ERROR) or row[PREDICTION]] for row in shown]
        rows = [[div("said", plain(shortened(str(cell)))) for cell in row] for row in cells]
        notes = [note(self._summary(), "warning" if self.failed else "good")]
        notes += [note(text) for text in (*self._failures(), *self.notices)]
        return page(*notes, table([[quiet(name) for name in (*own, PREDICTION)], *rows]))

    def _summary(self) -> str:
        written = f"Wrote {counted(len(self) - len(self.failed), 'prediction')} to {self.path}."
        return f"{written} {len(self.failed):,} of the {len(self):,} inputs failed." if self.failed else written

    def _failures(self) -> list[str]:
        named = self.failed[:NAMED_FAILURES]
        return [one["error"] if one["input"] in one["error"] else f"{one['input']}: {one['error']}" for one in named]


def predict(
    folder: Path,
    hardware: Hardware,
    inputs: Inputs,
    to: str | os.PathLike | None,
    settings: Mapping[str, Any],
    on_progress: Callable[[str], None] | None,
) -> Predictions:
    """Check what can be checked without the worker, and then ask it."""
    declared = {**SETTINGS, "strength": STRENGTH}
    arguments = {name: declared[name].read(name, value) for name, value in settings.items()}
    arguments |= {"inputs": _checked(inputs), "to": None}
    if to is not None:
        arguments["to"] = Path(to).expanduser().absolute()
        places.mount_for(arguments["to"])
        check_destination(arguments["to"])
    client.chatter.close()
    with status_line(on_progress) as show:
        return Predictions(
            **client.ask_once("predict", on_progress=show, folder=folder, hardware=hardware, **arguments)
        )


def _checked(inputs: Inputs) -> str | list[str]:
    """Return an absolute path, or a list of prompts or files."""
    if isinstance(inputs, str | os.PathLike):
        path = os.path.abspath(os.path.expanduser(inputs))  # noqa: PTH100, PTH111 (pathlib's raise on an unknown user)
        places.mount_for(path)
        if not os.fspath(inputs) or not os.path.exists(path):  # noqa: PTH110
            raise InputError(f"There is no folder or file at {path}. Check the path, or for one prompt use `sample`.")
        return path
    is_table = isinstance(inputs, Mapping) or hasattr(inputs, "columns")  # Going through one gives its names.
    asked = list(inputs) if isinstance(inputs, Iterable) and not is_table else []
    if not asked or not all(isinstance(one, str | os.PathLike) for one in asked):
        raise InputError("`inputs` must be the path of a folder or a table, or a list of prompts or of files.")
    return [os.fspath(one) for one in asked]
