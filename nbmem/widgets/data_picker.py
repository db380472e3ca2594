"""Ways to name the data without typing its path: uploading it, and choosing it from a folder's list or from Drive.

The list is not ipyfilechooser's, which writes a file's name into its HTML unescaped, and cannot show one that is not
UTF-8.
"""

import itertools
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from ipywidgets import HTML, FileUpload, Select, VBox

from nbmem import places
from nbmem.data.files import visible
from nbmem.files import printable, writing_to
from nbmem.ui.controls import button, is_visible, named, reporting, row, set_visible
from nbmem.ui.elements import div, plain

_DATA_FILES = (".zip", ".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".list", ".scp")
_MOST_LISTED = 500
_UP = "⬆ the folder above"
_HELP = "Upload files or a zip of up to 10 MB. Put more in a folder, with the notebook's file browser or on Drive."


class DataPicker:
    """The buttons under the panel's `data` box. `choose` is called with the path that the user picks."""

    def __init__(self, choose: Callable[[str], None]) -> None:
        self._choose = choose
        self._folder = Path.cwd()  # The one that the list shows.
        self._listed: list[Path] = []  # What each line of the list stands for.
        self._uploads: Path | None = None

        self._upload = named(FileUpload(multiple=True, description="Upload"), "upload")
        self._upload.observe(lambda _: self._keep_uploads(), "value")
        ways = [self._upload, button("Choose a folder", self._toggle_browser)]
        if places.on_colab():
            ways.append(button("Choose on Drive", self._browse_drive))

        self._list = named(Select(rows=6, layout={"width": "100%"}), "folders")
        self._list.observe(lambda _: self._open_selected(), "index")
        self._place = HTML()
        use = button("Use this folder", lambda: self._use(self._folder), button_style="primary")
        self._browser = VBox([row(use, self._place), self._list], layout={"display": "none"})

        self._message = named(HTML(), "picked")
        self.widget = VBox([row(*ways, HTML(div("help", plain(_HELP)))), self._browser, self._message])

    def _keep_uploads(self) -> None:
        """Write the uploaded files, and choose them. All go to one folder, so that a table can follow its clips."""
        contents = _uploaded_files(self._upload.value)
        if not contents:
            return
        folder = self._uploads or first_free(lambda number: Path("uploads", str(number)).absolute())
        self._uploads = folder
        with reporting(self._message), writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                (folder / name).write_bytes(content)
            names = list(contents)
            is_one_zip = len(names) == 1 and names[0].lower().endswith(".zip")
            self._use(folder / names[0] if is_one_zip else folder)

    def _toggle_browser(self) -> None:
        if is_visible(self._browser):
            set_visible(self._browser, False)
        else:
            self._browse(self._folder)

    def _browse_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._browse(places.DRIVE / "MyDrive")

    def _browse(self, folder: Path) -> None:
        """List a folder's own folders, and then its files that can be data."""
        inside = [folder / name for name in visible(path.name for path in folder.glob("*"))]
        folders = [path for path in inside if path.is_dir()]
        files = [path for path in inside if path.suffix.lower() in _DATA_FILES]
        shown = [*folders, *files][:_MOST_LISTED]
        labels = [printable(f"{path.name}/" if path.is_dir() else path.name) for path in shown]

        self._listed = []  # New options select their first, which must not count as the user's choice.
        self._list.options = [_UP, *labels]
        self._list.index = None
        self._listed = [folder.parent, *shown]
        self._folder = folder
        self._place.value = plain(folder)
        set_visible(self._browser, True)

    def _open_selected(self) -> None:
        if not self._listed or self._list.index is None:
            return
        path = self._listed[self._list.index]
        if path.is_dir():
            self._browse(path)
        else:
            self._use(path)

    def _use(self, path: Path) -> None:
        set_visible(self._browser, False)
        self._choose(nearby(path))


def _uploaded_files(value: Any) -> dict[str, bytes]:
    """Return a FileUpload's contents by their bare names. Its value is a dict in ipywidgets 7, and a tuple in 8."""
    files = value if isinstance(value, dict) else {file["name"]: file for file in value}
    return {PureWindowsPath(name).name: file["content"] for name, file in files.items()}


def first_free(numbered: Callable[[int], Path]) -> Path:
    """Return the first of the paths `numbered(1)`, `numbered(2)`... at which there is nothing yet."""
    return next(path for path in map(numbered, itertools.count(1)) if not os.path.lexists(path))


def nearby(path: Path) -> str:
    """Return a path as short as it can be: relative, if it is inside the working directory."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
