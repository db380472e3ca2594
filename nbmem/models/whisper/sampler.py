"""Transcribes sound files as the export will."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbmem.data.clips import Clip
from nbmem.models.model import LoadedModel
from nbmem.models.recognition import TranscriptSampler
from nbmem.models.whisper.task import WhisperTask
from nbmem.runs.folder import Sample


class WhisperSampler(TranscriptSampler):
    """Takes the task from the generation config, and detects each clip's language if that config fixes none."""

    _task: WhisperTask

    def sample(self, trainer: LoadedModel, requests: Sequence[Clip], stem: Path) -> list[Sample]:
        return super().sample(trainer, [self._with_prompt(trainer, clip) for clip in requests], stem)

    def _with_prompt(self, trainer: LoadedModel, clip: Clip) -> Clip:
        generation = self._task.generation
        if generation["is_multilingual"] and "language" not in generation:
            clip = replace(clip, language=self._task.guess_language(trainer, clip).language)
        return replace(clip, task=clip.task or generation.get("task", ""))
