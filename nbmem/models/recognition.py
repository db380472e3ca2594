"""What the families that turn speech into text share: error rates, the worst clips, and transcripts as samples."""

import unicodedata
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

import regex

from nbmem.data.audio import audio_example
from nbmem.data.clips import Clip
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.sampler import Sampler
from nbmem.models.task import Task
from nbmem.runs.folder import Sample, WorstExample

DEFAULT_SAMPLE_COUNT = 4
# Zero-width joiners, direction marks and apostrophes. These are deleted, whereas other punctuation becomes a space.
_IGNORED_MARK = regex.compile(r"[\p{Default_Ignorable_Code_Point}'’]")
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")
# A letter of a script that has no spaces between words. The last class is Thai, Lao, Khmer, Burmese and the like.
UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}]")


class RecognitionTask(Task[Clip]):
    """A task whose output is a transcript, which is scored by word and character error rates."""

    has_one_right_output = True

    @abstractmethod
    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        """Return a transcript for each clip of a batch."""

    @abstractmethod
    def dry_predict(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Run the iteration of `predict` that needs most memory, on tensors that hold no values."""

    def scores(self, answers: Sequence[str], examples: Sequence[Clip]) -> dict[str, float]:
        return error_rates([clip.text for clip in examples], answers)

    def worst_examples(
        self, trainer: LoadedModel, examples: Sequence[Clip], answers: Sequence[tuple[Clip, str]], count: int
    ) -> list[WorstExample]:
        """Rank the clips by character error rate. In a clip of one word, any typo is a word error rate of 100%."""
        wrong = []
        for clip, heard in answers:
            rate = _character_error_rate(clip.text, heard)
            if rate > 0:
                wrong.append(WorstExample(clip.file, _describe_place(clip), clip.text, heard, "cer", rate))
        return sorted(wrong, key=lambda example: -example.value)[:count]


class TranscriptSampler(Sampler):
    """Transcribes the sound files that the user names, or else a few validation clips."""

    def __init__(self, task: RecognitionTask) -> None:
        self._task = task

    def requests(self, asked: Sequence[str], validation: Sequence[Clip]) -> list[Clip]:
        if asked:
            return [audio_example(file) for file in asked]
        stride = max(1, len(validation) // DEFAULT_SAMPLE_COUNT)
        return list(validation[::stride][:DEFAULT_SAMPLE_COUNT])

    def sample(self, trainer: LoadedModel, requests: Sequence[Clip], stem: Path) -> list[Sample]:
        samples = []
        for clip in requests:
            [transcript] = self._task.predict(trainer, trainer.batch([clip]))
            samples.append(Sample(clip.file, transcript))
        return samples

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        self._task.dry_predict(trainer, batch)


def normalise(text: str, is_turkic: bool = False) -> str:
    """Return the text in lower case, without punctuation, symbols or invisible marks.

    Combining marks stay, because in many scripts they are the vowels. In Turkic languages, I is the capital of ı.
    """
    text = unicodedata.normalize("NFKC", _IGNORED_MARK.sub("", text)).replace("İ", "i")
    if is_turkic:
        text = text.replace("I", "ı")
    text = unicodedata.normalize("NFC", text.casefold())
    return " ".join(_PUNCTUATION.sub(" ", text).split())


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """Return `wer` and `cer` as fractions, or nothing if the references are all empty.

    `cer` ignores spaces. It comes first, as the main metric, where most of the text is in a script that has none.
    """
    import jiwer

    said = []
    heard = []
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        is_turkic = any(letter in reference + hypothesis for letter in "ıİ")
        said.append(normalise(reference, is_turkic))
        heard.append(normalise(hypothesis, is_turkic))
    said_letters = [text.replace(" ", "") for text in said]
    heard_letters = [text.replace(" ", "") for text in heard]
    all_letters = "".join(said_letters)
    if not all_letters:
        return {}
    wer = jiwer.wer(said, heard)
    cer = jiwer.cer(said_letters, heard_letters)
    if len(UNSPACED_LETTER.findall(all_letters)) > len(all_letters) / 2:
        return {"cer": cer, "wer": wer}
    return {"wer": wer, "cer": cer}


def _character_error_rate(reference: str, hypothesis: str) -> float:
    """Return one clip's rate. If its reference is empty, any output counts as 100% wrong."""
    rates = error_rates([reference], [hypothesis])
    if rates:
        return rates["cer"]
    return 1.0 if normalise(hypothesis) else 0.0


def _describe_place(clip: Clip) -> str:
    name = Path(clip.file).name
    if clip.start_s:
        return f"{name} at {clip.start_s:.1f} s"
    return name
