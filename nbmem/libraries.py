"""The libraries whose insides nbmem leans on, and the newest release of each that it was tested with.

None has an upper bound in pyproject.toml, because replacing a library that Colab has installed forces a restart. So a
newer one is allowed, and is named wherever something has gone wrong. Nothing here imports those libraries.
"""

import importlib.metadata
import re

# Each is (major, minor). A later patch release counts as tested.
NEWEST_TESTED = {
    "torch": (2, 13),
    "transformers": (5, 27),
    "diffusers": (0, 44),
    "accelerate": (1, 16),
    "bitsandbytes": (0, 51),
    "huggingface-hub": (2, 8),
}


def installed_version(library: str) -> str | None:
    """Return the version of an installed library, or None if it is not installed."""
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def newer_than_tested() -> str:
    """Return sentences that name each library that is newer than those tested, or "" if there is none."""
    newer, requirements = [], []
    for library, (major, minor) in NEWEST_TESTED.items():
        version = installed_version(library) or ""
        release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
        if release > (major, minor):
            newer.append(f"{library} {version}")
            requirements.append(f"'{library}<{major}.{minor + 1}'")
    if not newer:
        return ""
    return (
        f"Newer than nbmem was tested with: {', '.join(newer)}. "
        f"If that is the cause of a failure, run `pip install {' '.join(requirements)}`."
    )
