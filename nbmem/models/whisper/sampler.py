"""Transcribes sound files as the export will."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbmem.data.clips import Clip
from nbmem.models.model import LoadedModel
from nbmem.models.predictor import Prediction, SpeechPredictor
from nbmem.models.recognition import TranscriptSampler
from nbmem.models.whisper.files import WhisperFiles
from nbmem.models.whisper.languages import language_code, task_name
from nbmem.models.whisper.task import WhisperTask
from nbmem.runs.folder import Sample


class WhisperSampler(TranscriptSampler):
    """Takes the task from the generation config, and detects each clip's language if that config fixes none."""

    _task: WhisperTask

    def __init__(self, task: WhisperTask, files: WhisperFiles) -> None:
        super().__init__(task)
        self._files = files

    def sample(self, trainer: LoadedModel, requests: Sequence[Clip], stem: Path) -> list[Sample]:
        clips = [_with_prompt(self._task, trainer, replace(clip, language=self._named(clip))) for clip in requests]
        return super().sample(trainer, clips, stem)

    def _named(self, clip: Clip) -> str:
        """Return a validation clip's own language, unless the export would have to detect it."""
        return clip.language if "language" in self._task.generation else ""

    def predictor(self, examples: Sequence[Clip]) -> SpeechPredictor:
        return WhisperPredictor(self, self._task, self._files.window_s)


class WhisperPredictor(SpeechPredictor):
    """Transcribes in batches. A table may name a clip's task, and its language unless the run had only one."""

    def __init__(self, sampler: WhisperSampler, task: WhisperTask, window_s: float) -> None:
        super().__init__(sampler, window_s)
        self._task = task

    def predict(self, trainer: LoadedModel, requests: Sequence[Clip], stem: Path) -> list[Prediction]:
        clips = [_with_prompt(self._task, trainer, self._as_listed(clip)) for clip in requests]
        return [Prediction(text) for text in self._task.outputs(trainer, clips)]

    def _as_listed(self, clip: Clip) -> Clip:
        language = "" if "language" in self._task.generation else language_code(clip.language)
        return replace(clip, language=language, task=task_name(clip.task))


def _with_prompt(task: WhisperTask, trainer: LoadedModel, clip: Clip) -> Clip:
    generation = task.generation
    if generation["is_multilingual"] and "language" not in generation and not clip.language:
        clip = replace(clip, language=task.guess_language(trainer, clip).language)
    return replace(clip, task=clip.task or generation.get("task", ""))
