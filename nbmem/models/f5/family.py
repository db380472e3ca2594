"""F5-TTS and E2-TTS: text to speech in the voice of a short clip."""

from collections.abc import Mapping
from typing import Any

from nbmem.models.catalog import FamilySpec
from nbmem.models.f5.exporter import F5Exporter
from nbmem.models.f5.model import F5Model
from nbmem.models.f5.sampler import F5Sampler, SampleOptions
from nbmem.models.f5.task import F5Task
from nbmem.models.family import Family
from nbmem.models.source import Source


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    """Put the four parts together. The task owns the vocabulary, which the sampler and the exporter read."""
    model = F5Model(source, options["f5_version"])
    task = F5Task(model, options["batch_frames"])
    sample_options = SampleOptions(
        prompts=options["sample_prompts"],
        steps=options["sample_steps"],
        reference_audio=options["reference_audio"],
        reference_text=options["reference_text"],
        batch_frames=options["batch_frames"],
    )
    sampler = F5Sampler(model.source, task, sample_options)
    return Family(spec, source, options, model, task, sampler, F5Exporter(model, task))
