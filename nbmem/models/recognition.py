"""What the families that turn speech into text share: error rates, the worst clips, and transcripts as samples."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from nbmem.data.audio import audio_example
from nbmem.data.clips import Clip
from nbmem.metrics import METRICS, ratio, scores_of, tally_outputs
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.sampler import Sampler
from nbmem.models.task import Label, Task
from nbmem.runs.folder import Sample, WorstExample
from nbmem.text_scores import character_errors, is_mostly_unspaced, normalise

DEFAULT_SAMPLE_COUNT = 4


class RecognitionTask(Task[Clip]):
    """A task whose output is a transcript, which is scored by word and character error rates."""

    has_one_right_output = True

    @abstractmethod
    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        """Return a transcript for each clip of a batch."""

    @abstractmethod
    def dry_predict(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Run the iteration of `predict` that needs most memory, on tensors that hold no values."""

    def metrics(self, examples: Sequence[Clip]) -> list[str]:
        return _rates_for([clip.text for clip in examples])

    def label(self, example: Clip) -> Label:
        return Label(_describe_place(example), example.text, example.file)

    def outputs(self, trainer: LoadedModel, examples: Sequence[Clip]) -> list[str]:
        transcripts = []
        for start in range(0, len(examples), trainer.batch_size):
            transcripts += self.predict(trainer, trainer.batch(examples[start : start + trainer.batch_size]))
        return transcripts

    def worst_examples(
        self,
        trainer: LoadedModel,
        losses: Sequence[tuple[Clip, float]],
        outputs: Sequence[tuple[Clip, str]],
        count: int,
    ) -> list[WorstExample]:
        """Rank the clips by character error rate. In a clip of one word, any typo is a word error rate of 100%."""
        wrong = []
        for clip, heard in outputs:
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


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """Return `wer` and `cer` as fractions, with the main one first, or nothing if the references are all empty."""
    return scores_of(tally_outputs([METRICS[name] for name in _rates_for(references)], references, hypotheses))


def _rates_for(references: Sequence[str]) -> list[str]:
    """Return the error rates that suit these texts. `cer` leads where most are in a script that has no spaces."""
    if not any(map(normalise, references)):
        return []
    return ["cer", "wer"] if is_mostly_unspaced(references) else ["wer", "cer"]


def _character_error_rate(reference: str, hypothesis: str) -> float:
    """Return one clip's rate. If its reference is empty, any output counts as 100% wrong."""
    errors, characters = character_errors(reference, hypothesis)
    return ratio((errors, characters)) if characters else float(errors > 0)


def _describe_place(clip: Clip) -> str:
    name = Path(clip.file).name
    if clip.start_s:
        return f"{name} at {clip.start_s:.1f} s"
    return name
