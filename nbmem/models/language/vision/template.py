"""The chat template of a model that reads pictures. It writes each picture's tokens into the prompt."""

from collections.abc import Sequence
from typing import Any

from nbmem.data.conversations import PICTURE_MARK, USER, Turn
from nbmem.data.illustrated import inspect_picture, pictures_of
from nbmem.errors import InputError
from nbmem.models.language.call_writing import PLACEHOLDER, TEMPLATE_FAILURES, RefusedByTemplate
from nbmem.models.language.template import ChatTemplate, DataTraits
from nbmem.models.language.tokens import Escaper, leading_ids
from nbmem.models.language.vision.pictures import PictureProcessor

# Stands for `PICTURE_MARK` while a turn is escaped, since that mark is also one of SmolVLM's control tokens.
_PICTURE = "\ufdd2"


class PictureTemplate(ChatTemplate):
    """Gives the template each message in parts where it has pictures, as a processor's users do."""

    def __init__(
        self, tokenizer: Any, traits: DataTraits, embedding_rows: int, pictures: PictureProcessor | None
    ) -> None:
        """`pictures` is None for a run on text alone."""
        self._pictures = pictures
        self._takes_strings = _takes_strings(tokenizer)
        super().__init__(tokenizer, traits, embedding_rows)
        # A processor adds the tokenizer's BOS, unless the template has written it.
        self._start = tokenizer.bos_token if pictures and leading_ids(tokenizer) else ""
        # In an answer, such as a page's HTML, the model would take these for the place of a picture.
        media_tokens = pictures.processor.all_special_multimodal_tokens if pictures else []
        soft_tokens = [tokenizer.convert_ids_to_tokens(pictures.token_id)] if pictures else []
        self._media_escaper = Escaper({*media_tokens, *soft_tokens})

    @property
    def trained_source(self) -> str:
        """Return the template as training renders it, with its date fixed."""
        return self._dated_source

    def content(self, turn: Turn) -> Any:
        if self._takes_strings and not turn.pictures:
            return turn.text
        parts: list[dict[str, str]] = []
        for index, text in enumerate(turn.text.split(_PICTURE) if turn.pictures else [turn.text]):
            if index:
                parts.append({"type": "image"})
            if text or not turn.pictures:
                parts.append({"type": "text", "text": text})
        return parts

    def prompt(self, turns: Sequence[Turn]) -> str:
        files = pictures_of(turns)
        if not self._pictures:
            if files:
                raise InputError(
                    "This run trains on text alone, so its vision tower is not loaded and it reads no picture. "
                    "Its export does. To train with pictures, put some in `data`."
                )
            return super().prompt(turns)
        try:
            return self.with_pictures(turns, [self._pictures.tokens(inspect_picture(file).size).text for file in files])
        except ValueError as error:
            if isinstance(error, InputError | RefusedByTemplate):
                raise
            raise RefusedByTemplate(f"has a picture that the model's processor refuses ({error})") from None

    def with_pictures(self, turns: Sequence[Turn], picture_texts: Sequence[str]) -> str:
        """Return the prompt, with these tokens for the turns' pictures."""
        assert self._pictures
        marked = [
            turn._replace(text=turn.text.replace(PICTURE_MARK, _PICTURE)) if turn.pictures else turn for turn in turns
        ]
        first, *others = super().prompt(marked).split(self._pictures.placeholder)
        if len(others) != len(picture_texts):
            raise RefusedByTemplate("has a picture that the model's chat template leaves out")
        prompt = first + "".join(picture + text for picture, text in zip(picture_texts, others, strict=True))
        return prompt if prompt.startswith(self._start) else self._start + prompt

    def _escaped(self, turn: Turn) -> Turn:
        turn = super()._escaped(turn)
        return turn._replace(text=self._media_escaper.escape(turn.text))


def _takes_strings(tokenizer: Any) -> bool:
    """Return whether a template writes a message whose content is a string. Some take only a list of parts."""
    if not tokenizer.chat_template:
        return True
    try:
        return PLACEHOLDER in tokenizer.apply_chat_template([{"role": USER, "content": PLACEHOLDER}], tokenize=False)
    except TEMPLATE_FAILURES:
        return False
