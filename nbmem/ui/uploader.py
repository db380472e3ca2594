"""Uploads of any size, with progress. `script.py` sends the files in pieces, and this puts them together again.

Files gather in a hidden folder, and are handed over only once all have arrived. So an upload that is broken off
changes nothing.
"""

import base64
import json
import uuid
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from ipywidgets import Widget
from traitlets import Unicode

from nbmem import places
from nbmem.data.files import visible
from nbmem.errors import InputError
from nbmem.files import PARTIAL, printable, remove, writing_to
from nbmem.ui.controls import named, row
from nbmem.ui.elements import bar, div, heading, note, plain
from nbmem.ui.lean import HTML, Text, VBox
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes

UPLOADS = Path("uploads")
OTHER_WAY = "Put the files in a folder, with the notebook's own file browser or on Drive, and choose them there."
_NO_SCRIPT = f"This page cannot upload. {OTHER_WAY}"
_WAITING = "The notebook is not answering. If a cell is running, the upload goes on when that ends."
_BROKEN_OFF = "This upload was broken off, and nothing of it is kept. Upload it again."
_BUTTON = '<button class="jupyter-button widget-button">{}</button><input type="file" hidden {}>'

# Takes the folder that holds an upload, and the names of its files there. It moves those that it wants to keep.
Keeper = Callable[[Path, list[str]], None]


class _Inbox(Text):
    """The hidden box that pieces arrive in. ipywidgets 8 would send each one back to the page."""

    value = Unicode().tag(sync=True, echo_update=False)


class Uploader:
    """The buttons for uploading, with other widgets `beside` them, and a bar of progress. `keep` gets each upload."""

    def __init__(self, keep: Keeper, *beside: Widget, takes_many: bool = True) -> None:
        self._keep = keep
        self._batch = ""  # The page's name for the upload that is under way.
        self._staging: Path | None = None
        self._names: dict[str, None] = {}  # In the order of their arrival.
        self._received_bytes = 0

        buttons = _BUTTON.format("Upload a file", "")
        if takes_many:
            buttons = _BUTTON.format("Upload files", "multiple") + _BUTTON.format("Upload a folder", "webkitdirectory")
        self._inbox = named(_Inbox(layout={"display": "none"}), "pieces")
        self._inbox.observe(lambda _: self._receive(), "value")
        self._receipt = named(HTML(), "receipt")
        remarks = div("without-script", note(_NO_SCRIPT, "warning")) + div("while-waiting", note(_WAITING, "warning"))
        children = [row(HTML(div("with-script", buttons)), *beside), self._receipt, named(HTML(remarks), "remarks")]
        self.widget = named(VBox([*children, self._inbox]), "uploader")

    def _receive(self) -> None:
        """Take a piece from the box, and answer with a receipt that says whether the page is to send more."""
        if not self._inbox.value:
            return
        piece = json.loads(self._inbox.value)
        self._inbox.value = ""
        wants_more = False
        html = ""
        try:
            self._store(piece)
            if piece.get("is_last"):
                self._hand_over()
            else:
                wants_more = True
                html = self._progress_html(piece["total_bytes"])
        except InputError as error:
            html = note(in_panel_words(error), "bad")
        finally:
            if not wants_more:
                self._discard()
            name = plain(f"{piece['batch']}-{piece['number']}")
            more = " data-more" if wants_more else ""
            self._receipt.value = f'<div data-piece="{name}"{more}>{html}</div>'

    def _store(self, piece: dict[str, Any]) -> None:
        if "unreadable" in piece:
            raise InputError(f"The browser could not read {piece['unreadable']}. Nothing was kept: upload again.")
        if piece["number"] == 0:
            self._begin(piece["batch"], piece["total_bytes"])
        if piece["batch"] != self._batch or not self._staging:
            raise InputError(_BROKEN_OFF)
        for part in piece["parts"]:
            content = base64.b64decode(part["data"])
            self._received_bytes += len(content)
            name = _safe_name(part["name"])
            if not name:
                continue
            file = self._staging / name
            with writing_to(UPLOADS / name):
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("ab" if part["offset"] else "wb") as stream:
                    stream.write(content)
            self._names[name] = None

    def _begin(self, batch: str, total_bytes: int) -> None:
        self._discard()
        free_bytes = places.free_bytes(UPLOADS)
        if total_bytes > free_bytes:
            raise InputError(
                f"These files take {format_bytes(total_bytes)}, and the disk has {format_bytes(free_bytes)} free. "
                "Free some space, or upload fewer."
            )
        self._batch = batch
        self._staging = UPLOADS.absolute() / f".{uuid.uuid4().hex}{PARTIAL}"

    def _hand_over(self) -> None:
        if not (self._staging and self._names):
            raise InputError("There was nothing to keep: hidden files are left out.")
        self._keep(self._staging, list(self._names))

    def _discard(self) -> None:
        if self._staging:
            remove(self._staging)
        self._staging = None
        self._names = {}
        self._received_bytes = 0

    def _progress_html(self, total_bytes: int) -> str:
        done = f"{format_bytes(self._received_bytes)} of {format_bytes(total_bytes)}"
        progress = heading("Uploading", done) + bar({"weights": self._received_bytes}, total_bytes, thin=True)
        # Only the page knows whether it is still sending. After a reload it is not.
        return div("while-sending", progress) + div("unless-sending", note(_BROKEN_OFF, "warning"))


def _safe_name(name: str) -> str:
    """Return a file's name as a relative path that stays inside its folder, or "" for a hidden file."""
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name or printable(name) != name:
        raise InputError(f"{name!r} cannot be the name of a file here. Rename it, and upload again.")
    if len(visible(path.parts)) < len(path.parts):
        return ""
    return path.as_posix()
