"""Turns the path that a user gave into a folder or a file on this machine."""

import os
from pathlib import Path

from nbmem.data import archives, hub_datasets
from nbmem.data.examples import UnusableError
from nbmem.data.kinds import Kind
from nbmem.data.source import DataSource


def locate(source: DataSource, needs: Kind) -> Path:
    """Return the folder or file that a source stands for. A zip or a dataset is unpacked into the cache first."""
    # pathlib's forms of these raise on an unknown user, and on a name that is too long.
    found = Path(os.path.abspath(os.path.expanduser(source.path)))  # noqa: PTH100, PTH111
    if not source.path or not os.path.exists(found):  # noqa: PTH110
        missing = f"There is no folder or file at {found if source.path else repr(source.path)}. Check the path."
        return hub_datasets.from_hub(source, needs, missing)
    if found.is_dir():
        if hub_datasets.is_saved_dataset(found):
            return hub_datasets.from_saved(found, source, needs)
        return found
    if found.suffix.lower() in (".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"):
        raise UnusableError(found, "is not a zip: unpack it, and give the folder")
    if found.suffix.lower() == ".zip":
        return archives.unzip(found)
    return found
