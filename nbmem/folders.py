"""Where nbmem keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("NBMEM_CACHE") or "~/.cache/nbmem").expanduser() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
