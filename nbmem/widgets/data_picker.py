"""Ways to name the data without typing its path: uploading it, and choosing it from a folder's list or from Drive."""

from collections.abc import Callable
from pathlib import Path

from nbmem import places
from nbmem.data import suffixes
from nbmem.data_sets import paths_of
from nbmem.errors import InputError
from nbmem.recipe import settings_with
from nbmem.recipe_file import PATH_OPTIONS
from nbmem.settings import Trait
from nbmem.ui.controls import button, named, reporting, row, set_visible
from nbmem.ui.elements import heading, note, quiet
from nbmem.ui.file_browser import FileBrowser
from nbmem.ui.lean import HTML, SelectMultiple, VBox
from nbmem.ui.paths import nearby
from nbmem.ui.uploader import Uploader
from nbmem.units import counted, format_bytes
from nbmem.widgets.run_folders import all_runs
from nbmem.widgets.uploads import UploadFolder

DATA_FILES = (".zip", *suffixes.TABLES, ".txt", ".list", ".scp")
_MOST_LISTED = 500
_MOST_ROWS = 4


class DataPicker:
    """The buttons under the panel's `data` box, and the list of uploads. `choose` is called with the data's path."""

    def __init__(self, choose: Callable[[str], None]) -> None:
        self._choose = choose
        self._data = ""
        self._uploads: UploadFolder | None = None
        self._listed_state: object = None

        self._browser = FileBrowser(choose, DATA_FILES)
        ways = [button("Choose a file or folder", self._browser.toggle)]
        if places.on_colab():
            ways.append(button("Choose on Drive", self._browse_drive))
        self._message = named(HTML(), "picked")
        self._title = HTML()
        self._list = SelectMultiple(layout={"flex": "1", "width": "auto"})
        removing = button("Remove the selected", lambda: self._remove(list(self._list.value)))
        self._listing = named(
            VBox([self._title, row(self._list, removing, button("Remove all", self._remove))]), "uploads"
        )
        uploader = Uploader(self._keep, *ways)
        self.widget = named(VBox([uploader.widget, self._browser.widget, self._message, self._listing]), "data-picker")

    def show(self, data: str) -> None:
        """Follow the form's `data`. If that is an earlier upload, it is listed and can be changed."""
        if data != self._data:
            self._message.value = ""
        self._data = data
        self._uploads = UploadFolder.holding(data)
        names = self._uploads.names() if self._uploads else []
        set_visible(self._listing, names)
        if not self._uploads:
            return
        sizes_bytes = {name: (self._uploads.path / name).stat().st_size for name in names}
        if (data, sizes_bytes) == self._listed_state:
            return
        self._listed_state = data, sizes_bytes
        # Tables come first: among hundreds of clips, they are what gets corrected.
        names.sort(key=suffixes.is_media_name)
        self._list.options = [(f"{name} · {format_bytes(sizes_bytes[name])}", name) for name in names[:_MOST_LISTED]]
        self._list.rows = max(2, min(len(names), _MOST_ROWS))
        total = f"{counted(len(names), 'file')} uploaded, {format_bytes(sum(sizes_bytes.values()))}"
        self._title.value = heading(total, quiet(self._use_text(names)))

    def _use_text(self, names: list[str]) -> str:
        """Say which of the uploads are the data."""
        if len(names) > 1 and Path(self._data).is_file():
            return f"Only {Path(self._data).name} is used."
        if len(names) > 1 and any(map(_is_zip, names)):
            return "A zip is used only on its own. To use one, remove the other files."
        if len(names) > 1:
            return "They are used together. To replace one, upload it again under the same name."
        return "To replace a file, upload it again under the same name."

    def _keep(self, arrived: Path, names: list[str]) -> None:
        """Add an upload to those before it, so that a table can follow its clips, and make that the data."""
        uploads = self._uploads or UploadFolder.new()
        _require_unused(uploads)
        targets = uploads.places_for(names)
        replaced = set(targets.values()) & set(uploads.names())
        uploads.add(arrived, targets)
        is_one_zip = len(names) == 1 and _is_zip(names[0])
        self._choose(nearby(uploads.path / targets[names[0]] if is_one_zip else uploads.path))
        what = min(replaced) if len(replaced) == 1 else counted(len(replaced), "file")
        self._message.value = note(f"Replaced {what}.") if replaced else ""

    def _remove(self, names: list[str] | None = None) -> None:
        """Remove these uploads, or all of them."""
        uploads = self._uploads
        with reporting(self._message):
            if not uploads:
                return
            if names == []:
                raise InputError("Click a file in the list first.")
            _require_unused(uploads)
            uploads.remove(names or uploads.names())
            left = uploads.names()
            if not left:
                self._choose("")
            elif len(left) == 1 and _is_zip(left[0]):
                self._choose(nearby(uploads.path / left[0]))
            else:
                self._choose(self._data if Path(self._data).exists() else nearby(uploads.path))

    def _browse_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._browser.browse(places.DRIVE / "MyDrive")


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _require_unused(uploads: UploadFolder) -> None:
    """Raise if a run is reading these uploads at this moment."""
    for folder, state in all_runs():
        recipe = state.recipe
        settings = [getattr(recipe, name) for name in settings_with(Trait.PATH)]
        settings += map(recipe.options.get, PATH_OPTIONS)
        paths = [path for setting in settings for path in paths_of(setting)]
        is_read = any(Path(path).absolute().is_relative_to(uploads.path) for path in paths)
        if state.status == "running" and is_read:
            raise InputError(
                f"{nearby(folder)} is training on these uploads, so they were not changed. Stop it first, or empty "
                "`data` to begin a new set of uploads."
            )
