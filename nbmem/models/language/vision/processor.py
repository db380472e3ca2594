"""The tokenizer and the chat template of a model that reads pictures, and the pictures' way into generation."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from torch import Tensor

from nbmem.data.conversations import PICTURE_MARK, USER, Turn
from nbmem.data.examples import Listing
from nbmem.data.illustrated import pictures_of
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import Tokenized
from nbmem.models.language.template import ChatTemplate, DataTraits
from nbmem.models.language.vision import loading, rows
from nbmem.models.language.vision.model import VisionModel
from nbmem.models.language.vision.pictures import PIXELS, SMALL_SIZE
from nbmem.models.language.vision.sequences import Pictured
from nbmem.models.language.vision.spec import MAX_TOKENS_WITH_PICTURES
from nbmem.models.language.vision.template import PictureTemplate
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.source import Source


class VisionProcessor(TextProcessor):
    """While its model is in use for text alone, it differs from a `TextProcessor` only in refusing pictures."""

    _model: VisionModel

    def __init__(self, source: Source, model: VisionModel, max_tokens: int | Literal["auto"]) -> None:
        super().__init__(source, model, max_tokens)
        self.pictures = model.pictures
        # How the training data usually asks about a picture: any system prompt, and the question.
        self.usual_prompt: Sequence[tuple[str, str]] = ((USER, PICTURE_MARK),)

    @property
    def reads_pictures(self) -> bool:
        """Return whether the run trains with pictures."""
        return self._model.reads_pictures

    def setup(self, traits: DataTraits) -> None:
        super().setup(traits)
        if self._model.architecture.has_towers:
            self._source.fetch("chat_template.json")
        if self.reads_pictures:
            self.pictures.download()

    @property
    def max_tokens(self) -> int:
        if not self.reads_pictures or self._asked_max_tokens != "auto":
            return super().max_tokens
        return min(MAX_TOKENS_WITH_PICTURES, self.context_tokens or MAX_TOKENS_WITH_PICTURES)

    def _load_tokenizer(self) -> Any:
        if self.reads_pictures and not self.tokenizer_folder():
            return self.pictures.parts.tokenizer
        tokenizer = super()._load_tokenizer()  # Not the processor's own, which the thread that loads batches uses.
        if self._model.architecture.has_towers:
            tokenizer.chat_template = loading.chat_template(self._source) or tokenizer.chat_template
        return tokenizer

    @functools.cached_property
    def template(self) -> ChatTemplate:
        pictures = self.pictures if self.reads_pictures else None
        return PictureTemplate(self.tokenizer, self.traits, self._model.architecture.vocabulary_rows, pictures)

    def check_against_processor(self) -> None:
        """Raise unless a prompt with a picture gets the very ids that the model's own processor gives it."""
        assert isinstance(self.template, PictureTemplate)
        asked = Turn(USER, f"{PICTURE_MARK}a", pictures=("",))
        expected = self.pictures.prompt_ids(self.template.trained_source)
        prompt = self.template.with_pictures([asked], [self.pictures.tokens(SMALL_SIZE).text])
        if self.sequencer.pieces.encode(prompt).tolist() != expected:
            raise self.pictures.refusal("its processor does more to a prompt than to put in each picture's tokens")

    def tokenize(self, listing: Listing) -> Listing:
        tokenized = super().tokenize(listing)
        if self.reads_pictures:
            sequences = [one for one in tokenized.examples if isinstance(one, Tokenized)]
            tokenized.examples = [Pictured.of(sequence, self.pictures) for sequence in sequences]
        return tokenized

    @contextlib.contextmanager
    def generation_inputs(
        self, trainer: LoadedModel, prompts: Sequence[Sequence[Turn]], ids: Tensor
    ) -> Iterator[Tensors]:
        files = [file for turns in prompts for file in pictures_of(turns)]
        if not files:
            yield {}
            return
        joined = rows.join_pictures([self.pictures.inputs(file) for file in files])
        inputs = rows.for_model({name: tensor.to(trainer.device) for name, tensor in joined.items()})
        inputs[PIXELS] = inputs[PIXELS].to(trainer.dtype)
        with self._model.showing(trainer, inputs):
            yield inputs | self.pictures.token_types(ids)
