"""The endings of the files that nbmem reads."""

import re

AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma", ".amr", ".sph")
IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg")
MEDIA = (*AUDIO, *IMAGES, *VIDEOS, ".gif")
JSON = (".jsonl", ".ndjson", ".json")
TABLES = (*JSON, ".csv", ".tsv", ".psv", ".parquet", ".xlsx")
UNREAD_TABLES = (".xls", ".ods", ".numbers")
SUBTITLES = (".srt", ".vtt")

MEDIA_PATTERN = "(?i:" + "|".join(re.escape(suffix) for suffix in MEDIA) + ")"


def is_media_name(value: object) -> bool:
    """Return whether a table's cell is the name of a sound, picture or video file."""
    return isinstance(value, str) and value.rstrip().lower().endswith(MEDIA)
