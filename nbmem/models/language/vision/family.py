"""The parts of a language model that also reads pictures. Its data decides whether a run uses its vision tower."""

from collections.abc import Mapping, Sequence
from typing import Any

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.language.tasks import TaskForData
from nbmem.models.language.vision.exporter import VisionExporter
from nbmem.models.language.vision.model import VisionModel
from nbmem.models.language.vision.pictures import PictureProcessor
from nbmem.models.language.vision.processor import VisionProcessor
from nbmem.models.language.vision.sampler import VisionSampler
from nbmem.models.language.vision.spec import USUALLY_FOR_TEXT
from nbmem.models.source import Source
from nbmem.recipe import Recipe
from nbmem.settings import words

PICTURE_TASK = "picture"


def build_parts(
    source: Source, options: Mapping[str, Any]
) -> tuple[VisionModel, VisionProcessor, TaskForData, VisionSampler, VisionExporter]:
    """Return the model, the processor, the task, the sampler and the exporter."""
    model = VisionModel(source, PictureProcessor(source, options["image_size"]), packs=options["pack"])
    processor = VisionProcessor(source, model, options["max_tokens"])
    sampler = VisionSampler(model, processor, options["sample_prompts"], options["sample_tokens"])
    task = _TaskForPictures(model, processor, options)
    return model, processor, task, sampler, VisionExporter(source, model, processor)


class _TaskForPictures(TaskForData):
    """Also chooses the task where there is no data to tell by, as in a first forecast."""

    _model: VisionModel

    def configure(self, recipe: Recipe) -> None:
        super().configure(recipe)
        self._model.may_freeze_language = not {"all", "language"} & set(words(recipe.train))
        is_for_pictures = self._model.pictures.config.model_type not in USUALLY_FOR_TEXT or self._has_image_size
        if not recipe.data and is_for_pictures and self._name is None:
            self._choose(PICTURE_TASK)

    def _suitable_name(self, examples: Sequence[Example]) -> str:
        if not examples and self._name == PICTURE_TASK:
            return PICTURE_TASK
        name = super()._suitable_name(examples)
        if examples and name != PICTURE_TASK and self._has_image_size:
            raise InputError(
                "`image_size` has no effect, as the data has no pictures. Remove it.", setting="image_size"
            )
        return name

    @property
    def _has_image_size(self) -> bool:
        return self._options["image_size"] != "auto"
