"""Lets a model answer questions about pictures. A picture's file on its own is asked the training data's question."""

import os
from collections.abc import Sequence
from pathlib import Path

from nbmem.data.cells import BadRow
from nbmem.data.conversations import PICTURE_MARK, Turn
from nbmem.data.illustrated import inspect_picture, pictures_of
from nbmem.data.picture_cells import PICTURE_SUFFIXES
from nbmem.data.picture_tables import read_picture_turns
from nbmem.errors import InputError
from nbmem.models.language.generation import Request
from nbmem.models.language.sampler import DEFAULT_SAMPLES, SAMPLED_AT_ONCE, TextSampler
from nbmem.models.language.vision.model import VisionModel
from nbmem.models.language.vision.processor import VisionProcessor
from nbmem.models.model import LoadedModel, Tensors


class VisionSampler(TextSampler):
    """Takes a picture's file, or a conversation in JSON with picture parts, wherever a prompt is taken."""

    _processor: VisionProcessor

    def __init__(
        self, model: VisionModel, processor: VisionProcessor, prompts: Sequence[str], answer_tokens: int
    ) -> None:
        super().__init__(processor, prompts, answer_tokens)
        self._model = model

    @property
    def picture_suffixes(self) -> tuple[str, ...]:
        return PICTURE_SUFFIXES if self._model.reads_pictures else ()

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Read the largest pictures for as many prompts as are answered at once, with room for their answers."""
        if not self._model.reads_pictures:
            super().dry_sample(trainer, batch)
            return
        count = max(min(len(self._prompts) or DEFAULT_SAMPLES, SAMPLED_AT_ONCE), trainer.batch_size)
        self._model.dry_prompts(trainer, count, batch["ids"].shape[1] + self._answer_tokens)

    def _request(self, prompt: str, answer_tokens: int) -> Request:
        if _names_picture(prompt):
            turns = self._asking_about([str(Path(prompt.strip()).expanduser().absolute())])
        else:
            try:
                turns = read_picture_turns(prompt)
            except BadRow as reason:
                raise InputError(f"This conversation {reason}.") from None
        if not pictures_of(turns):
            return super()._request(prompt, answer_tokens)
        if len(turns) == 1 and not turns[0].text.replace(PICTURE_MARK, "").strip():
            turns = self._asking_about(turns[0].pictures)
        for file in pictures_of(turns):
            inspect_picture(file)  # It raises now, before the model is loaded.
        return Request(
            "", turns[-1].shown, turns=self._processor.with_usual_opening(tuple(turns)), answer_tokens=answer_tokens
        )

    def _asking_about(self, files: Sequence[str]) -> list[Turn]:
        """Return the turns in which the training data usually asks about pictures."""
        *earlier, question = (Turn(role, text) for role, text in self._processor.usual_prompt)
        text = question.text
        if text.count(PICTURE_MARK) != len(files):
            text = PICTURE_MARK * len(files) + text.replace(PICTURE_MARK, "")
        return [*earlier, question._replace(text=text, pictures=tuple(files))]


def _names_picture(prompt: str) -> bool:
    """Return whether a prompt is a picture's path. One word is, even if mistyped. A sentence may end in a name too."""
    prompt = prompt.strip()
    if not prompt.lower().endswith(PICTURE_SUFFIXES):
        return False
    return " " not in prompt or os.path.isfile(os.path.expanduser(prompt))  # noqa: PTH111, PTH113  pathlib's may raise.
