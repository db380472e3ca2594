"""Turns a picture into what a model takes of it: the tokens that stand for it in the text, and the tower's inputs.

Both come from the model's own processor, one picture at a time. The tokens depend only on a picture's size, so they
are found with a blank one, and no picture is decoded before a step needs it.
"""

import copy
import functools
import heapq
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import CONFIG_MAPPING

from nbmem.data.illustrated import Size, inspect_picture
from nbmem.data.pictures import Picture
from nbmem.data.pixels import load_image
from nbmem.errors import InputError
from nbmem.memory.torch_compat import on_host
from nbmem.models.language.model import PROCESSOR_FILES
from nbmem.models.language.processor import OLDER_TOKENIZER_FILES, TOKENIZER_FILES
from nbmem.models.language.vision import loading
from nbmem.models.language.vision.made_up import MADE_UP, Parts
from nbmem.models.language.vision.spec import DEFAULT_IMAGE_SIZE
from nbmem.models.model import Tensors
from nbmem.models.source import Source

PIXELS = "pixel_values"
SMALL_SIZE: Size = (64, 64)
MEASURED_ROWS = 4  # A forecast measures this many rows by each trait that may make a row the largest.
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # Inputs that mark the pictures' tokens.
_OF_TEXT = ("input_ids", "attention_mask", *_TOKEN_TYPES)
# These tile every picture exactly, so their mask of pixels hides nothing. It would be larger than the tower's outputs.
_NEVER_MASKED = ("idefics3", "smolvlm")


class PictureTokens(NamedTuple):
    """What stands for a picture of some size in the text."""

    text: str
    length: int  # In tokens, with those that frame the picture and its tiles.
    replaced: int  # How many of them the tower's outputs replace.


class _Probe(NamedTuple):
    """What a processor gives for a conversation with one small picture."""

    token_types: list[str]
    inputs: Tensors


class PictureProcessor:
    """A model's processor with `image_size` applied. Until `download`, a catalog model's is made up."""

    def __init__(self, source: Source, image_size: int | str) -> None:
        self._source = source
        self._image_size = image_size
        self._tokens: dict[Size, PictureTokens] = {}
        self._blank_inputs: dict[Size, Tensors] = {}

    def download(self) -> None:
        """Download the processor's files, and forget whatever was worked out without them."""
        self._fetch()
        self._forget()

    def keep_size(self, image_size: int | str) -> None:
        """Take the size that a run was trained at, unless another was asked for."""
        if self._image_size == "auto" and image_size != "auto":
            self._image_size = image_size
            self._forget()

    def _forget(self) -> None:
        self._tokens.clear()
        self._blank_inputs.clear()
        for name in ("config", "parts", "size_settings", "processor", "probe"):
            vars(self).pop(name, None)

    # The processor.

    @functools.cached_property
    def config(self) -> Any:
        stated = self._source.config("config.json")
        return CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated))

    @property
    def token_id(self) -> int:
        """Return the id of the token that a tower's output replaces."""
        return self.config.image_token_id

    @property
    def placeholder(self) -> str:
        """Return what the chat template writes for a picture, and the processor expands."""
        return self.processor.image_token

    @property
    def is_made_up(self) -> bool:
        """Return whether the model's own processor is not on this machine."""
        return not (self._source.local("preprocessor_config.json") or self._source.local("processor_config.json"))

    @functools.cached_property
    def parts(self) -> Parts:
        source = self._source
        if not source.entry:
            self._fetch()
        tokenizer_file = source.local("tokenizer.json") or source.local("tokenizer_config.json")
        if self.is_made_up or not tokenizer_file:
            if (source.entry or source.random_weights) and self.config.model_type in MADE_UP:
                return MADE_UP[self.config.model_type](self.config)
            raise self.refusal("it has no preprocessor_config.json, which says how to prepare a picture")
        try:
            return loading.load_parts(source, tokenizer_file.parent)
        except (ImportError, OSError, ValueError) as error:
            raise self._failure(error) from None

    @functools.cached_property
    def size_settings(self) -> dict[str, Any]:
        """Return what `image_size` changes in the image processor's config."""
        return loading.size_settings(self.parts.image_processor, self._image_size, self._source.name)

    @functools.cached_property
    def processor(self) -> Any:
        released = self.parts.image_processor
        sized = type(released).from_dict(loading.with_size(released.to_dict(), self.size_settings))
        try:
            return loading.assemble(self.config, self.parts._replace(image_processor=sized))
        except Exception as error:  # Each model's processor is code of its own, which may raise anything.
            raise self._failure(error) from None

    @functools.cached_property
    def probe(self) -> _Probe:
        """Run the processor as its users do, and raise unless nbmem can make each of its outputs."""
        try:
            given = self._ask_about_blank(self.parts.tokenizer.chat_template)
            with on_host():
                is_picture = given["input_ids"] == self.token_id
                inputs = self._inputs_for(_blank(SMALL_SIZE))
                marked = [name for name in _TOKEN_TYPES if name in given and given[name].any()]
                marks_pictures = all(torch.equal(given[name].bool(), is_picture) for name in marked)
                has_tokens = bool(is_picture.any())
        except InputError:
            raise
        except Exception as error:
            raise self._failure(error) from None
        if not has_tokens or PIXELS not in inputs or "cross_attention_mask" in given or not marks_pictures:
            raise self.refusal("it does not read a picture as tokens among those of the text")
        return _Probe(marked, inputs)

    def prompt_ids(self, template: str) -> list[int]:
        """Return the ids that the processor gives the question "a" about a picture of `SMALL_SIZE`."""
        return self._ask_about_blank(template)["input_ids"][0].tolist()

    def _ask_about_blank(self, template: str) -> Any:
        content = [{"type": "image", "image": _blank(SMALL_SIZE)}, {"type": "text", "text": "a"}]
        with on_host():
            return self.processor.apply_chat_template(
                [{"role": "user", "content": content}],
                chat_template=template,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )

    def refusal(self, reason: str) -> InputError:
        """Return the error for a model that nbmem cannot train on pictures."""
        title = (self.config.architectures or [self.config.model_type])[0]
        return InputError(
            f"nbmem cannot train {self._source.name} ({title}) on pictures: {reason}. Choose another, such as "
            "`model=qwen3-vl-2b`.",
            setting="model",
        )

    def _failure(self, error: Exception) -> InputError:
        return self.refusal(f"its processor fails here ({' '.join(str(error).split())[:300].rstrip('.')})")

    def _fetch(self) -> None:
        for file in (*PROCESSOR_FILES, "chat_template.json", *TOKENIZER_FILES):
            self._source.fetch(file)
        if not self._source.local("tokenizer.json"):
            for file in OLDER_TOKENIZER_FILES:
                self._source.fetch(file)

    # A picture's tokens.

    def tokens(self, size: Size) -> PictureTokens:
        """Return the tokens of a picture. Raise a ValueError if the processor takes none of this size."""
        if size not in self._tokens:
            cheaply = {"resample": Image.Resampling.NEAREST, "do_rescale": False, "do_normalize": False}
            ids = self._process(_blank(size), **cheaply)["input_ids"][0].tolist()
            text = self.parts.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
            self._tokens[size] = PictureTokens(text, len(ids), ids.count(self.token_id))
        return self._tokens[size]

    def token_types(self, ids: Tensor) -> Tensors:
        """Return the further inputs that tell the model which of these tokens are a picture's."""
        return {name: (ids == self.token_id).long() for name in self.probe.token_types}

    def length(self, sizes: Sequence[Size]) -> int:
        """Return how many tokens these pictures take together, or 0 if the processor refuses one."""
        try:
            return sum(self.tokens(size).length for size in sizes)
        except ValueError:
            return 0

    def largest_row(self, rows: Collection[tuple[Size, ...]]) -> tuple[Size, ...]:
        """Return the sizes of the row whose pictures take most tokens. Without any, it is one square picture.

        Measuring every size would hold up a forecast. So unless all are known, only the likely rows are measured:
        those with most pixels, and, since some models scale every picture up, those whose pictures are squarest.
        """
        distinct = set(filter(None, rows))
        if not distinct:
            side = self._image_size if isinstance(self._image_size, int) else DEFAULT_IMAGE_SIZE
            return ((side, side),)
        likely = {row for row in distinct if all(size in self._tokens for size in row)}
        for trait in (_pixels, _squareness, _count_and_pixels):
            likely.update(heapq.nlargest(MEASURED_ROWS, distinct, key=trait))
        return max(sorted(likely), key=self.length)

    # The tower's inputs.

    def inputs(self, file: str) -> Tensors:
        """Return the tensors that the model takes of a picture, as for a batch of that one."""
        pixels = load_image(Picture(file), *inspect_picture(file).size)
        return self._inputs_for(Image.fromarray(pixels))

    def blank_inputs(self, size: Size) -> Tensors:
        """Return `inputs` for a white picture."""
        if size not in self._blank_inputs:
            self._blank_inputs[size] = self._inputs_for(_blank(size))
        return self._blank_inputs[size]

    def _inputs_for(self, image: Image.Image) -> Tensors:
        given = self._process(image)
        unused = [*_OF_TEXT, "pixel_attention_mask"] if self.config.model_type in _NEVER_MASKED else _OF_TEXT
        return {name: value for name, value in given.items() if isinstance(value, Tensor) and name not in unused}

    def _process(self, image: Image.Image, **settings: Any) -> Any:
        with on_host():
            return self.processor(
                text=[self.placeholder],
                images=[[image]],
                add_special_tokens=False,
                padding=False,
                return_tensors="pt",
                **settings,
            )


def _blank(size: Size) -> Image.Image:
    height, width = size
    return Image.new("RGB", (width, height), "white")


def _pixels(row: Sequence[Size]) -> float:
    return sum(height * width for height, width in row)


def _squareness(row: Sequence[Size]) -> float:
    return sum(min(size) / max(size) for size in row)


def _count_and_pixels(row: Sequence[Size]) -> tuple[int, float]:
    return len(row), _pixels(row)
