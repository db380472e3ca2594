"""Puts a causal language model's four parts together. They share its tokenizer and template, a `TextProcessor`."""

from collections.abc import Mapping
from typing import Any, cast

from nbmem.models.catalog import FamilySpec
from nbmem.models.family import Family
from nbmem.models.language.exporter import LanguageExporter
from nbmem.models.language.model import CausalModel
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sampler import TextSampler
from nbmem.models.language.tasks import TaskForData
from nbmem.models.source import Source
from nbmem.models.task import Task


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    """Build the family. Nothing is read or downloaded until a part needs it."""
    model = CausalModel(source, packs=options["pack"])
    processor = TextProcessor(source, model, options["max_tokens"])
    task = cast(Task[Any], TaskForData(model, processor, options))
    sampler = TextSampler(processor, options["sample_prompts"], options["sample_tokens"])
    return Family(spec, source, options, model, task, sampler, LanguageExporter(source, model, processor))
