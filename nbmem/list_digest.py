"""The digest of a long list, as runs store it for their data."""

import hashlib
from collections.abc import Iterable


def digest_of_list(written_items: Iterable[str]) -> str:
    """Return the SHA-256 of the text `[first, second, ...]`, without building it: it may be as long as the data."""
    digest = hashlib.sha256(b"[")
    for index, item in enumerate(written_items):
        separator = ", " if index else ""
        digest.update(f"{separator}{item}".encode())
    digest.update(b"]")
    return digest.hexdigest()
