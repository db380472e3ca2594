"""Makes the generation config that the export carries, and that validation follows too.

A base model's own config may forbid what a run trains. It suppresses brackets, quotes and the first token of much
Mandarin, it may force a language, and in older fine-tunes it lacks keys that `generate` needs.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nbmem.data.clips import Clip
from nbmem.models.whisper.languages import TASKS
from nbmem.models.whisper.tokens import Tokens, can_be_timed

DEFAULT_LATEST_FIRST_TIMESTAMP = 50  # One second, as in the released models.
# Settings of the base model that would override or forbid what was trained.
_DROPPED_KEYS = (
    "forced_decoder_ids",
    "language",
    "task",
    "_from_model_config",  # With it, transformers ignores Whisper's own keys.
    "return_timestamps",  # If it is false, transformers refuses long audio.
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "bad_words_ids",
    "no_repeat_ngram_size",
)


def complete_config(base: Mapping[str, Any], tokens: Tokens, config: Any) -> dict[str, Any]:
    """Return the base's generation config with all that `generate` needs, and without what would constrain it."""
    complete = {name: value for name, value in base.items() if name not in _DROPPED_KEYS}
    complete |= {
        "bos_token_id": config.bos_token_id,
        "pad_token_id": config.pad_token_id,
        "decoder_start_token_id": tokens.start,
        "eos_token_id": tokens.end,
        "max_length": config.max_target_positions,
        "is_multilingual": tokens.is_multilingual,
        "no_timestamps_token_id": tokens.no_timestamps,
        "prev_sot_token_id": tokens.find_special("startofprev"),
    }
    if tokens.is_multilingual:
        complete["lang_to_id"] = {f"<|{code}|>": token for code, token in tokens.language_ids().items()}
        complete["task_to_id"] = {task: tokens.special(task) for task in TASKS}
    return complete


def settings_that_allow(clips: Sequence[Clip], base: Mapping[str, Any], tokens: Tokens) -> dict[str, Any]:
    """Return suppression settings that allow every token of these clips' labels. With no clips, allow any text."""
    written: set[int] = set()
    written_first: set[int] = set()
    latest_first_timestamp = base.get("max_initial_timestamp_index") or DEFAULT_LATEST_FIRST_TIMESTAMP
    for clip in clips:
        plain = tokens.labels(clip)[tokens.prompt_length :]
        written.update(plain)
        written_first.add(plain[0])
        if can_be_timed(clip):
            # The first timestamp stands where the other form has <|notimestamps|>.
            first_timestamp, *rest = tokens.labels(clip, timed=True)[tokens.prompt_length - 1 :]
            written.update(rest)
            latest_first_timestamp = max(latest_first_timestamp, first_timestamp - tokens.timestamp(0))
    if not clips:
        written = written_first = set(range(tokens.end + 1))  # The control tokens come after the end token.
    return {
        "suppress_tokens": [token for token in base.get("suppress_tokens") or [] if token not in written],
        "begin_suppress_tokens": [
            token for token in base.get("begin_suppress_tokens") or [] if token not in written_first
        ],
        "max_initial_timestamp_index": latest_first_timestamp,
    }


def settings_that_prompt(prompts: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the language and task to decode in, after training on these pairs of them.

    After several languages none is set, so that the model detects which it hears. After both tasks it transcribes.
    """
    languages, tasks = zip(*prompts, strict=True)
    settings = {"task": "transcribe" if "transcribe" in tasks else "translate"}
    if len(set(languages)) == 1:
        settings["language"] = languages[0]
    return settings
