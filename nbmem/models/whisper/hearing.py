"""Chooses the language of clips that name none, from what the base model hears in a few of them.

A wrong language token spoils a fine-tune without any error, so the choice is made only where it is clear. Otherwise
the user is asked. There are two kinds of evidence:

- The model gives each clip a probability for every language. These are averaged over the clips.
- The transcripts' script rules languages out. That settles Hindi against Urdu, which sound alike, and it exposes
  translations and romanised text.

The choice is clear if the likeliest language that suits the script is well ahead of the next, and the clips do not
disagree among themselves. English needs more, because it is what Whisper guesses for whatever it cannot make out.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex

from nbmem.data.clips import Clip
from nbmem.errors import InputError
from nbmem.models.whisper.languages import LANGUAGES, describe_language, languages_written_in, main_scripts

CLIPS_HEARD = 10
LEAST_READINESS = 0.5  # Below this, the model has not learnt to name languages, and its guesses are noise.
LEAST_PROBABILITY = 0.25  # Of the language that is chosen.
LEAST_LEAD = 3.0  # Of that language over the next, as a ratio of probabilities.
CERTAIN = 0.9  # The probability from which a guess counts as sure.
# Whisper's tokenizer has one token for most English words, and two or more for most words of other languages.
MOST_TOKENS_PER_ENGLISH_WORD = 1.4
MOST_CHOICES = 4  # How many languages an error offers the user.


@dataclass(frozen=True)
class Guess:
    """What the model made of one clip."""

    clip: Clip
    probabilities: dict[str, float]  # By language code. They add up to 1.
    readiness: float  # The probability that the model gave to naming any language, or silence.
    is_transcript: bool = True  # A translation is in English, so it tells nothing of the language that is spoken.

    @property
    def language(self) -> str:
        """The likeliest language."""
        return max(self.probabilities, key=self.probabilities.__getitem__)

    def suits_script(self, language: str) -> bool:
        """Return whether the clip's own text could be in this language."""
        return not self.is_transcript or language in languages_written_in(main_scripts([self.clip.text]))


def clips_to_hear(clips: Sequence[Clip]) -> list[Clip]:
    """Return a few of the clips that hold speech and name no language, evenly spread over the data."""
    unnamed = list(dict.fromkeys(clip for clip in clips if clip.text and not clip.language))
    count = min(CLIPS_HEARD, len(unnamed))
    return [unnamed[(2 * index + 1) * len(unnamed) // (2 * count)] for index in range(count)]


def choose_language(guesses: Sequence[Guess], expected: str, count_tokens: Callable[[str], int]) -> str | None:
    """Return the language that is spoken, or None if this model cannot tell and the script suits the default.

    `expected` is the language that the other clips name, or that the base model was tuned for, if there is one. It
    decides between two close languages. If the choice is not clear, raise an `InputError` that offers the likeliest.
    """
    transcripts = [guess.clip.text for guess in guesses if guess.is_transcript]
    scripts = main_scripts(transcripts)
    means = {
        code: statistics.fmean(guess.probabilities[code] for guess in guesses) for code in guesses[0].probabilities
    }
    ranked = sorted(means, key=lambda code: -means[code])
    written = languages_written_in(scripts)
    suitable = [code for code in ranked if code in written]

    # The comparison is also false for NaN.
    can_hear = statistics.fmean(guess.readiness for guess in guesses) >= LEAST_READINESS
    if not can_hear:
        if not suitable or (expected or "en") in suitable:
            return None
        raise _question(f"The transcripts are in {scripts[0]}, and this model cannot tell languages apart.", suitable)

    favourite = ranked[0]
    if favourite not in written and (not suitable or means[suitable[0]] < LEAST_PROBABILITY):
        raise _question(
            f"Whisper takes the speech for {describe_language(favourite)}, but the transcripts are in {scripts[0]}. "
            "If they are translations into English, set `task=translate`.",
            [favourite, *suitable],
        )

    best = suitable[0]
    _require_agreement(guesses, best)
    is_ahead = all(means[best] >= LEAST_LEAD * means[other] for other in suitable[1:])
    is_clear = is_ahead and means[best] >= LEAST_PROBABILITY
    if best == "en" and means[best] < CERTAIN and not _looks_english(transcripts, count_tokens):
        is_clear = False
    if is_clear:
        return best
    if expected in suitable[:2]:
        return expected
    heard = " or ".join(f"{describe_language(code)} at {means[code]:.0%}" for code in suitable[:2])
    raise _question(f"Whisper is not sure which language is spoken. It hears {heard}.", suitable)


def _require_agreement(guesses: Sequence[Guess], language: str) -> None:
    """Raise if the data holds another language too.

    A single clip that sounds like another language may only have an accent. So it takes two such clips, or one whose
    script does not suit `language` either.
    """
    foreign = [
        guess
        for guess in guesses
        if guess.language != language
        and guess.probabilities[guess.language] >= CERTAIN
        and guess.suits_script(guess.language)
    ]
    if len(foreign) >= 2 or any(not guess.suits_script(language) for guess in foreign):
        raise _question(
            f"The clips seem to be in several languages: Whisper hears {describe_language(language)} in some, and "
            f"{describe_language(foreign[0].language)} in {foreign[0].clip.file}. To train on several, give each "
            "clip its own in a column called language.",
            [language, *(guess.language for guess in foreign)],
        )


def _looks_english(transcripts: Sequence[str], count_tokens: Callable[[str], int]) -> bool:
    words = regex.findall(r"[\p{L}\p{M}]+", " ".join(transcripts).lower())
    return bool(words) and count_tokens(" ".join(words)) <= MOST_TOKENS_PER_ENGLISH_WORD * len(words)


def _question(cause: str, codes: Sequence[str]) -> InputError:
    offered = list(dict.fromkeys(codes))[:MOST_CHOICES]
    return InputError(
        f"{cause} Set `language` to the one that is spoken, such as `language={offered[0]}`.",
        setting="language",
        choices={code: LANGUAGES[code].title() for code in offered},
    )
