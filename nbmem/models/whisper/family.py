"""Whisper: speech recognition and translation into English."""

from collections.abc import Mapping
from typing import Any

from nbmem.models.catalog import FamilySpec
from nbmem.models.family import Family
from nbmem.models.source import Source
from nbmem.models.whisper.exporter import WhisperExporter
from nbmem.models.whisper.files import WhisperFiles
from nbmem.models.whisper.model import WhisperModel
from nbmem.models.whisper.replay import SpeechReplay
from nbmem.models.whisper.sampler import WhisperSampler
from nbmem.models.whisper.task import WhisperTask


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    """Put the four parts together. They share one reader of the model's small files."""
    files = WhisperFiles(source)
    task = WhisperTask(
        files,
        language=options["language"],
        task=options["task"],
        pack=options["pack"],
        spec_augment=options["spec_augment"],
    )
    model, sampler, exporter = WhisperModel(files), WhisperSampler(task, files), WhisperExporter(files, task)
    return Family(spec, source, options, model, task, sampler, exporter, SpeechReplay(files, task))
