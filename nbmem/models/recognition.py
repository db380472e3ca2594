"""What the families that turn speech into text share."""

import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import regex

from nbmem.data.audio import audio_example
from nbmem.data.examples import Example
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.unsplit import UnsplitFamily
from nbmem.runs.folder import Sample, WorstExample

DEFAULT_SAMPLES = 4
_UNSEEN = regex.compile(r"[\p{Default_Ignorable_Code_Point}'’]")  # Joiners and marks of direction; and apostrophes.
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")
# The last class is Thai, Lao, Khmer, Burmese and their neighbours.
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}]")


class Recogniser(UnsplitFamily):
    has_one_right_output = True

    @abstractmethod
    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        """A transcript for each example of a batch."""

    def scores(self, answers: Sequence[str], examples: Sequence[Example]) -> dict[str, float]:
        return error_rates([example.text for example in examples], answers)

    def worst_examples(
        self, trainer: LoadedModel, examples: Sequence[Example], answers: Sequence[tuple[Example, str]], count: int
    ) -> list[WorstExample]:
        """By characters, because in a clip of a word or two, words cannot tell a slip from another text."""
        misses = []
        for clip, heard in answers:
            rate = error_rates([clip.text], [heard]).get("cer", float(bool(normalise(heard))))
            place = Path(clip.file).name + f" at {clip.start_s:.1f} s" * bool(clip.start_s)
            misses += [WorstExample(clip.file, place, clip.text, heard, "cer", rate)] * (rate > 0)
        return sorted(misses, key=lambda miss: -miss.value)[:count]

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        if asked:
            return [audio_example(file) for file in asked]
        return list(validation[:: max(1, len(validation) // DEFAULT_SAMPLES)][:DEFAULT_SAMPLES])

    def sample(self, trainer: LoadedModel, requests: Sequence[Example], stem: Path) -> list[Sample]:
        return [Sample(request.file, self.predict(trainer, trainer.batch([request]))[0]) for request in requests]


def normalise(text: str, dotless_i: bool = False) -> str:
    """Lower case, without punctuation, symbols or invisible marks. Combining marks stay: they are often vowels."""
    text = unicodedata.normalize("NFKC", _UNSEEN.sub("", text)).replace("İ", "i")
    text = text.replace("I", "ı") if dotless_i else text
    return " ".join(_PUNCTUATION.sub(" ", unicodedata.normalize("NFC", text.casefold())).split())


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """As fractions. `cer` ignores spaces, and comes first where most of the text is in a script that has none."""
    import jiwer

    said, heard = [], []
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        is_turkic = bool({"ı", "İ"} & set(reference + hypothesis))  # There, I is the capital of ı and not of i.
        said.append(normalise(reference, is_turkic))
        heard.append(normalise(hypothesis, is_turkic))
    said_letters, heard_letters = ([text.replace(" ", "") for text in texts] for texts in (said, heard))
    if not (letters := "".join(said_letters)):
        return {}
    wer, cer = jiwer.wer(said, heard), jiwer.cer(said_letters, heard_letters)
    return {"cer": cer, "wer": wer} if 2 * len(_UNSPACED.findall(letters)) > len(letters) else {"wer": wer, "cer": cer}
