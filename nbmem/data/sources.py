"""TEMPORARY: until chats.py uses `listings.list_texts`."""

from nbmem.data.files import HELD_OUT  # noqa: F401
from nbmem.data.listings import list_texts
from nbmem.data.text import READING, Reading


def listed_once(read, path, *arguments, has_media=False):
    def run(found, reading, *rest):
        token = READING.set(record := Reading())
        try:
            listing = read(found, *rest)
        finally:
            READING.reset(token)
        listing.notices = record.notices()
        return listing

    return list_texts(run, path, *arguments)
