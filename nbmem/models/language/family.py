"""Puts a causal language model's four parts together. They share its tokenizer and template, a `TextProcessor`."""

from collections.abc import Mapping
from typing import Any, cast

from nbmem.models.catalog import FamilySpec
from nbmem.models.family import Family
from nbmem.models.language.exporter import LanguageExporter
from nbmem.models.language.model import CausalModel
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.replay import TextReplay
from nbmem.models.language.sampler import TextSampler
from nbmem.models.language.tasks import TaskForData
from nbmem.models.language.vision import family as vision
from nbmem.models.source import Source
from nbmem.models.task import Task


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    """Build the family. Nothing is read or downloaded until a part needs it."""
    build = vision.build_parts if "image_size" in options else _build_parts
    model, processor, task, sampler, exporter = build(source, options)
    return Family(spec, source, options, model, cast(Task[Any], task), sampler, exporter, TextReplay(model, processor))


def _build_parts(
    source: Source, options: Mapping[str, Any]
) -> tuple[CausalModel, TextProcessor, TaskForData, TextSampler, LanguageExporter]:
    model = CausalModel(source, packs=options["pack"])
    processor = TextProcessor(source, model, options["max_tokens"])
    sampler = TextSampler(processor, options["sample_prompts"], options["sample_tokens"])
    return model, processor, TaskForData(model, processor, options), sampler, LanguageExporter(source, model, processor)
