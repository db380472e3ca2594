"""TEMPORARY: a family that is still one class."""

from collections.abc import Mapping
from typing import Any

from nbmem.models.catalog import FamilySpec
from nbmem.models.exporter import Exporter
from nbmem.models.model import Model
from nbmem.models.sampler import Sampler
from nbmem.models.source import Source
from nbmem.models.task import Task


class UnsplitFamily(Model, Task[Any], Sampler, Exporter):
    chats: bool = False

    def __init__(self, spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        self.spec, self.source, self.options = spec, source, options
