"""Choosing a file or a folder from a list, in place of typing its path.

The list is not ipyfilechooser's, which writes a file's name into its HTML unescaped, and cannot show one that is not
UTF-8.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from nbmem.data.files import visible
from nbmem.files import printable, writing_to
from nbmem.ui.controls import button, is_visible, named, row, set_visible
from nbmem.ui.elements import plain
from nbmem.ui.lean import HTML, Select, VBox
from nbmem.ui.paths import first_free, nearby
from nbmem.ui.uploader import UPLOADS, Uploader

_MOST_LISTED = 500
_UP = "⬆ the folder above"


class FileBrowser:
    """A list of folders, and of files with these `suffixes`. It is hidden until `browse` or `toggle` is called."""

    def __init__(self, choose: Callable[[str], None], suffixes: Sequence[str], takes_folders: bool = True) -> None:
        self._choose = choose
        self._suffixes = suffixes
        self.folder = Path.cwd()  # The one that the list shows.
        self._listed: list[Path] = []  # What each line of the list stands for.
        self._list = named(Select(rows=6, layout={"width": "100%"}), "folders")
        self._list.observe(lambda _: self._open_selected(), "index")
        self._place = HTML()
        top = [self._place]
        if takes_folders:
            top.insert(0, button("Use this folder", lambda: self._use(self.folder), button_style="primary"))
        self.widget = VBox([row(*top), self._list], layout={"display": "none"})

    def toggle(self) -> None:
        """Show the list, or hide it again."""
        if is_visible(self.widget):
            set_visible(self.widget, False)
        else:
            self.browse(self.folder)

    def browse(self, folder: Path) -> None:
        """List a folder's own folders, and then its files."""
        inside = [folder / name for name in visible(path.name for path in folder.glob("*"))]
        folders = [path for path in inside if path.is_dir()]
        files = [path for path in inside if path.suffix.lower() in self._suffixes]
        shown = [*folders, *files][:_MOST_LISTED]
        labels = [printable(f"{path.name}/" if path.is_dir() else path.name) for path in shown]

        self._listed = []  # New options select their first, which must not count as the user's choice.
        self._list.options = [_UP, *labels]
        self._list.index = None
        self._listed = [folder.parent, *shown]
        self.folder = folder
        self._place.value = plain(folder)
        set_visible(self.widget, True)

    def _open_selected(self) -> None:
        if not self._listed or self._list.index is None:
            return
        path = self._listed[self._list.index]
        if path.is_dir():
            self.browse(path)
        else:
            self._use(path)

    def _use(self, path: Path) -> None:
        set_visible(self.widget, False)
        self._choose(nearby(path))


class InputPicker:
    """The buttons that upload or choose an input for a trained model. `choose` is called with its path."""

    def __init__(self, choose: Callable[[str], None], suffixes: Sequence[str], takes_many: bool) -> None:
        self._choose = choose
        self.browser = FileBrowser(choose, suffixes, takes_folders=takes_many)
        choosing = button("Choose a file or folder" if takes_many else "Choose a file", self.browser.toggle)
        self.widget = VBox([Uploader(self._keep, choosing, takes_many=takes_many).widget, self.browser.widget])

    def _keep(self, arrived: Path, names: list[str]) -> None:
        """Give each upload a folder of its own, apart from the training data."""
        folder = first_free(lambda number: UPLOADS.absolute() / f"inputs-{number}")
        with writing_to(folder):
            arrived.rename(folder)
        self._choose(nearby(folder / names[0] if len(names) == 1 else folder))
