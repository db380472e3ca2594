"""Which language and task each clip trains in. Together they are its prompt: the tokens that its labels begin with."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbmem.data.clips import Clip
from nbmem.errors import InputError
from nbmem.models.whisper.languages import language_code, task_name


@dataclass(frozen=True)
class Prompts:
    """The language and task of the clips that name none. If `per_clip` is false, they override every clip's own."""

    language: str = "en"
    task: str = "transcribe"
    per_clip: bool = True

    def of(self, clip: Clip) -> tuple[str, str]:
        """Return the clip's language and task."""
        if not self.per_clip:
            return self.language, self.task
        return clip.language or self.language, clip.task or self.task


def default_prompts(language_option: str, task_option: str, clips: Sequence[Clip], base: tuple[str, str]) -> Prompts:
    """Take each default from its option, or else from most clips, or else from what the `base` model was tuned for."""
    base_language, base_task = base
    language = language_option
    if language == "auto":
        language = _commonest(clip.language for clip in clips) or base_language or "en"
    task = task_option
    if task == "auto":
        task = _commonest(clip.task for clip in clips) or base_task or "transcribe"
    return Prompts(language, task)


def prompt_of_base(generation: Mapping[str, Any], tokenizer: Any) -> tuple[str, str]:
    """Return the language and task that a model's generation config fixes. Each is empty if it is left open."""
    forced_ids = [token for _, token in generation.get("forced_decoder_ids") or [] if token is not None]
    forced_names = tokenizer.convert_ids_to_tokens(forced_ids) if tokenizer else []
    language = _first_known([generation.get("language"), *forced_names], language_code)
    task = _first_known([generation.get("task"), *forced_names], task_name)
    return language, task


def require_clear_tasks(clips: Sequence[Clip]) -> None:
    """Raise if some clips are marked as translations, and others do not say whether they are."""
    unnamed = [clip for clip in clips if clip.text and not clip.task]
    if unnamed and any(clip.task == "translate" for clip in clips):
        raise InputError(
            f"The data marks some clips as translations, and {len(unnamed):,} clips, such as {unnamed[0].file}, "
            "do not say whether they are. Give each its task in the table, or set `task` for all clips.",
            setting="task",
            choices={"transcribe": "Every text is a transcript.", "translate": "Every text is an English translation."},
        )


def _commonest(words: Iterable[str]) -> str:
    counts = Counter(word for word in words if word)
    return max(counts, key=counts.__getitem__, default="")


def _first_known(names: Iterable[Any], to_word: Callable[[str], str]) -> str:
    words = (to_word(str(name)) for name in names if name)
    return next((word for word in words if word), "")
