"""Ways to name the data without typing its path: uploading it, and choosing from a folder's list or from Drive."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from ipywidgets import HTML, FileUpload, Select, VBox

from nbmem import places
from nbmem.data.files import visible
from nbmem.files import printable, writing_to
from nbmem.ui.controls import button, named, reporting, row, set_visible
from nbmem.ui.elements import div, plain

_DATA_FILES = ".zip", ".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx", ".list", ".scp"
_MOST_LISTED = 500
_UP = "⬆ the folder above"
_HELP = "Upload files or a zip of up to 10 MB. Put more in a folder, with the notebook's file browser or on Drive."


class DataPicker:
    def __init__(self, choose: Callable[[str], None]) -> None:
        self._choose, self._folder, self._listed = choose, Path.cwd(), list[Path]()
        self._uploads: Path | None = None
        self._upload = named(FileUpload(multiple=True, description="Upload"), "upload")
        self._upload.observe(lambda _: self._keep_uploads(), "value")
        self._list, self._place = named(Select(rows=6, layout={"width": "100%"}), "folders"), HTML()
        self._list.observe(lambda _: self._open(), "index")
        use = button("Use this folder", lambda: self._use(self._folder), button_style="primary")
        self._browser = VBox([row(use, self._place), self._list], layout={"display": "none"})
        self._message = named(HTML(), "picked")
        ways = [self._upload, button("Choose a folder", self._toggle)]
        ways += [button("Choose on Drive", self._browse_drive)] * places.on_colab()
        self.widget = VBox([row(*ways, HTML(div("help", plain(_HELP)))), self._browser, self._message])

    def _keep_uploads(self) -> None:
        """All go to one new folder, so that a list can follow its clips. A zip stands for itself."""
        value: Any = self._upload.value  # By name in ipywidgets 7, and in a row in 8.
        files = value.items() if isinstance(value, dict) else ((one["name"], one) for one in value)
        if not (contents := {PureWindowsPath(name).name: file["content"] for name, file in files}):
            return
        numbered = (Path("uploads", str(number)).absolute() for number in itertools.count(1))
        folder = self._uploads = self._uploads or next(one for one in numbered if not os.path.lexists(one))
        with reporting(self._message), writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in contents.items():
                (folder / name).write_bytes(content)
            is_zip = len(contents) == 1 and name.lower().endswith(".zip")
            self._use(folder / name if is_zip else folder)

    def _toggle(self) -> None:
        if self._browser.layout.display == "none":
            self._browse(self._folder)
        else:
            set_visible(self._browser, False)

    def _browse_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._browse(places.DRIVE / "MyDrive")

    def _browse(self, folder: Path) -> None:
        inside = [folder / name for name in visible(one.name for one in folder.glob("*"))]
        folders = [one for one in inside if one.is_dir()]
        shown = [*folders, *(one for one in inside if one.suffix.lower() in _DATA_FILES)][:_MOST_LISTED]
        self._folder, self._listed = folder, []  # New options select their first, which is no choice of the user's.
        self._list.options = [_UP, *(printable(one.name) + "/" * (one in folders) for one in shown)]
        self._list.index = None
        self._listed, self._place.value = [folder.parent, *shown], plain(folder)
        set_visible(self._browser, True)

    def _open(self) -> None:
        if self._listed and self._list.index is not None:
            path = self._listed[self._list.index]
            self._browse(path) if path.is_dir() else self._use(path)

    def _use(self, path: Path) -> None:
        set_visible(self._browser, False)
        self._choose(nearby(path))


def nearby(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
