"""Reads Whisper's data: clips, with the language, task and times that their columns or control tokens give them."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from nbmem.data.audio import SLACK_S, join_texts, read_audio
from nbmem.data.clips import Clip, Segment
from nbmem.data.examples import Listing, UnusableError, usable
from nbmem.data.source import DataSource
from nbmem.models.whisper.languages import LANGUAGES, TASKS, language_code, task_name

MOST_TOKENS = 448
WINDOW_S = 30.0
_CONTROL_TOKEN = re.compile(r"<\|([^|<>]*)\|>")
_TIMED_TEXT = re.compile(r"<\|(\d+(?:\.\d+)?)\|>(.+?)<\|(\d+(?:\.\d+)?)\|>\s*", re.DOTALL)
# Control tokens that tell nothing new, because the labels get them anyway where they belong.
_IMPLIED_TOKENS = ("startoftranscript", "notimestamps", "nospeech", "nocaptions", "endoftext")


def read_clips(data: DataSource, options: Mapping[str, Any]) -> Listing:
    """List the clips that Whisper can take. A clip's language and task are in Whisper's spelling, or empty."""
    listing = read_audio(data, min_s=0.1, max_s=WINDOW_S, keep_silent=True)
    kept = replace(listing, examples=[])
    for clip in cast(list[Clip], listing.examples):
        try:
            _check_transcript(clip, options["keep_silent"])
            kept.examples.append(_without_control_tokens(clip))
        except UnusableError as error:
            kept.skipped.append(error.skipped)
    _standardise_column(kept, "language", language_code, options["language"])
    _standardise_column(kept, "task", task_name, options["task"])
    return usable(kept, data)


def _check_transcript(clip: Clip, keep_silent: bool) -> None:
    if not clip.text and not keep_silent:
        raise UnusableError(clip.file, "has no transcript: if it holds no speech, `keep_silent` trains on it")
    # A word is at least one token. Once the tokenizer is downloaded, the task finds what else is too long.
    word_count = len(clip.text.split())
    if word_count > MOST_TOKENS:
        raise UnusableError(clip.file, f"has a transcript of {word_count} words, past {MOST_TOKENS} tokens")


def _without_control_tokens(clip: Clip) -> Clip:
    """Turn control tokens, as Whisper itself writes them, into the clip's language, task and segments."""
    if not _CONTROL_TOKEN.search(clip.text):
        return clip
    prompt, text = _split_off_prompt(clip.text.strip().removesuffix("<|endoftext|>").strip())
    segments, untimed_text = _split_off_segments(text)
    segment_texts = [words for _, _, words in segments]

    stray = _CONTROL_TOKEN.search(" ".join([*segment_texts, untimed_text]))
    is_partly_timed = bool(segments and untimed_text)
    # A clip that has segments already got its times from a table or from subtitles.
    if stray or is_partly_timed or clip.segments:
        raise UnusableError(
            clip.file,
            f"has {stray[0] if stray else 'control tokens'} where Whisper takes none: write plain text, or "
            "<|0.00|> text<|1.50|> for each part of a clip that has no other times",
        )
    if not segments:
        return replace(clip, text=untimed_text, **prompt)
    return replace(clip, text=join_texts(segment_texts), segments=_within_clip(segments, clip), **prompt)


def _split_off_prompt(text: str) -> tuple[dict[str, Any], str]:
    """Return the language and task that the leading control tokens name, and the rest of the text."""
    prompt = {}
    while found := _CONTROL_TOKEN.match(text):
        name = found[1]
        if name in TASKS:
            prompt["task"] = name
        elif name in LANGUAGES:
            prompt["language"] = name
        elif name not in _IMPLIED_TOKENS:
            break
        text = text[found.end() :].lstrip()
    return prompt, text


def _split_off_segments(text: str) -> tuple[list[Segment], str]:
    """Return the timed segments that the text begins with, and the rest of it."""
    segments = []
    while found := _TIMED_TEXT.match(text):
        start_s, words, end_s = found.groups()
        segments.append((float(start_s), float(end_s), words.strip()))
        text = text[found.end() :]
    return segments, text


def _within_clip(segments: list[Segment], clip: Clip) -> tuple[Segment, ...]:
    """Cut the segments off at the clip's end. Raise if their times are out of order, or far past that end."""
    times_s = [time_s for start_s, end_s, _ in segments for time_s in (start_s, end_s)]
    if any(early > late for early, late in itertools.pairwise([*times_s, clip.duration_s + SLACK_S])):
        raise UnusableError(clip.file, f"has timestamps that run backwards, or past its {clip.duration_s:.2f} s")
    return tuple((min(start, clip.duration_s), min(end, clip.duration_s), words) for start, end, words in segments)


def _standardise_column(listing: Listing, column: str, to_word: Callable[[str], str], option: str) -> None:
    """Put each clip's language or task in Whisper's spelling. Leave it empty where the run's default applies."""
    counts = Counter(getattr(clip, column) for clip in listing.examples)
    words = {stated: to_word(stated) for stated in counts}
    if option != "auto":
        overridden = [stated for stated in counts if stated and words[stated] != option]
        if overridden:
            listing.notices.append(
                f"`{column}={option}` holds for every clip, although the data also names {', '.join(overridden[:5])}. "
                f"With `{column}=auto`, each clip has its own."
            )
        words = dict.fromkeys(counts, "")
    elif any(counts):
        unknown = [stated for stated in counts if not words[stated]]
        if unknown:
            listing.notices.append(
                f"{sum(counts[stated] for stated in unknown):,} clips have no {column} that Whisper knows "
                f"({', '.join(map(repr, unknown[:5]))}). The run finds theirs before its first step, or asks."
            )
    standardised = []
    for clip in listing.examples:
        change: dict[str, Any] = {column: words[getattr(clip, column)]}
        standardised.append(replace(clip, **change))
    listing.examples = standardised
