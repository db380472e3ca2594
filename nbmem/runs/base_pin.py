"""Which base model a run began from, recorded so that any machine can find it again and refuse another.

A pin is stored in a run's plan, in an export's nbmem.json, and in the header of a delta or an adapter. It holds no path
of the user's, because those files are shared. `models/source.py` makes pins and obeys them.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbmem.runs.folder import Export

HEADER_KEY = "nbmem_base"
ABSENT = ""  # In place of the digest of a local file that was looked for, and that the base did not have.
WHOLE_FILE = "."  # In place of the name of a base that is one file, so that the file may be renamed.


@dataclass(frozen=True, kw_only=True)
class BasePin:
    """The identity of a base model. An empty pin accepts any base. A run that recorded no pin gets that."""

    # For messages: a name in the catalog or on the Hub, or the last part of a path.
    name: str = ""
    # The repository that files of the base are downloaded from, if any are.
    hub_id: str | None = None
    # The branch, tag or commit that the user named, if they named one.
    revision: str | None = None
    # The commit of each repository: the base's own, and others such as a vocoder's.
    commits: Mapping[str, str] = field(default_factory=dict)
    # Which of the repository's weight files are used, where it has variants such as fp16 and fp32, each with
    # its SHA-256. It may be empty before the download. The commit and the family's preference then decide.
    hub_files: Mapping[str, str] = field(default_factory=dict)
    # The SHA-256 of each local file that is used, by its path inside the model's folder.
    local_files: Mapping[str, str] = field(default_factory=dict)
    # The published model that the base is or descends from, and its licence, where they are known.
    root: str | None = None
    licence: str | None = None
    # If nbmem trained the base: the title of the model that it was trained from, then of that one's base, and so on.
    ancestors: Sequence[str] = field(default_factory=list)

    @property
    def commit(self) -> str | None:
        """The commit of the base's own repository."""
        return self.commits.get(self.hub_id or "")

    @property
    def title(self) -> str:
        """The base's name as `model` would give it: OWNER/NAME@COMMIT for a model on the Hub."""
        if self.commit and not self.local_files:
            return f"{self.hub_id}@{self.commit}"
        return self.name

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any] | None) -> "BasePin":
        """Rebuild a stored pin. None gives an empty one, and keys that a later release added are ignored."""
        known = {one.name for one in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in (stored or {}).items() if name in known})

    def to_header(self) -> dict[str, str]:
        """Return the pin as metadata for a safetensors file."""
        return {HEADER_KEY: json.dumps(self.to_dict(), sort_keys=True)}

    @classmethod
    def from_header(cls, metadata: Mapping[str, str]) -> "BasePin":
        """Read the pin in a safetensors file's metadata. It is empty if the file has none, or a damaged one."""
        try:
            return cls.from_dict(json.loads(metadata[HEADER_KEY]))
        except (KeyError, ValueError, AttributeError):
            return cls()

    @classmethod
    def of_export(cls, folder: Path) -> "BasePin":
        """Read the pin in an export's nbmem.json. It is empty if the folder has none, or a damaged one."""
        export = Export.read(folder)
        return cls.from_dict(export.base) if export and isinstance(export.base, dict) else cls()
