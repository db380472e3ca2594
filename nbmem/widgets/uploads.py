"""A folder of uploaded data. It records what was uploaded, so that any panel can list that, and removes only that."""

import itertools
import json
import os
from pathlib import Path, PurePosixPath

from nbmem.data.files import visible
from nbmem.errors import InputError
from nbmem.files import remove_files, write_text_atomically, writing_to
from nbmem.ui.paths import first_free
from nbmem.ui.uploader import UPLOADS

_RECORD = ".nbmem-uploads.json"


class UploadFolder:
    """One folder under `uploads/`. It need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def new(cls) -> "UploadFolder":
        """Return a folder that nothing is in yet."""
        return cls(first_free(lambda number: UPLOADS.absolute() / str(number)))

    @classmethod
    def holding(cls, data: str) -> "UploadFolder | None":
        """Return the folder of uploads that this path is, or is in."""
        path = Path(data).absolute()
        home = UPLOADS.absolute()
        if not data or path == home or not path.is_relative_to(home):
            return None
        folder = cls(home / path.relative_to(home).parts[0])
        return folder if folder.names() else None

    def names(self) -> list[str]:
        """Return the uploads that are still there, by their paths inside the folder."""
        try:
            recorded = [PurePosixPath(name) for name in json.loads((self.path / _RECORD).read_bytes())]
        except (OSError, ValueError, TypeError):
            return []
        inside = (name for name in recorded if not name.is_absolute() and ".." not in name.parts)
        return visible(str(name) for name in inside if (self.path / name).is_file())

    def places_for(self, arriving: list[str]) -> dict[str, str]:
        """Return where each arriving file goes. A lone file replaces its namesake, even one inside a subfolder."""
        places = {name: name for name in arriving}
        if len(arriving) == 1:
            namesakes = [name for name in self.names() if PurePosixPath(name).name == arriving[0]]
            if len(namesakes) == 1:
                places[arriving[0]] = namesakes[0]
        return places

    def add(self, arrived: Path, places: dict[str, str]) -> None:
        """Move files from the folder in which they arrived to their places here. Only uploads are replaced."""
        for place in set(places.values()) - set(self.names()):
            if os.path.lexists(self.path / place):
                raise InputError(f"{self.path / place} is there already, and is no upload. Rename one of the two.")
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._record(list(dict.fromkeys(itertools.chain(self.names(), places.values()))))
            for name, place in places.items():
                (self.path / place).parent.mkdir(parents=True, exist_ok=True)
                (arrived / name).replace(self.path / place)
            self.path.touch()  # Its time is how a change in a subfolder is noticed.

    def remove(self, names: list[str]) -> None:
        """Delete these uploads, and the folder itself if nothing else is in it."""
        with writing_to(self.path):
            remove_files([self.path / name for name in names], within=self.path)
            left = self.names()
            if left:
                self._record(left)
            else:
                remove_files([self.path / _RECORD], within=self.path)

    def _record(self, names: list[str]) -> None:
        write_text_atomically(self.path / _RECORD, json.dumps(names))
