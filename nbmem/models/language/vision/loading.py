"""Loads a model's own processor for pictures and text, and bounds the size to which it scales a picture."""

import inspect
import math
from pathlib import Path
from typing import Any

import transformers

from nbmem.errors import InputError
from nbmem.models.language.tokens import load_tokenizer
from nbmem.models.language.vision.made_up import Parts
from nbmem.models.language.vision.spec import DEFAULT_IMAGE_SIZE
from nbmem.models.source import Source

GEMMA_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # The only ones that Gemma 4's processor takes.
_OLDER_SIZE_KEYS = ("min_pixels", "max_pixels")  # In Qwen's older files, where they outrank `size`.


def load_parts(source: Source, folder: Path) -> Parts:
    """Load the parts of the processor in a folder, without running any code from there."""
    tokenizer = load_tokenizer(source.name, folder)
    tokenizer.chat_template = chat_template(source) or tokenizer.chat_template
    image_processor = transformers.AutoImageProcessor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    settings = source.config("processor_config.json") if source.local("processor_config.json") else {}
    return Parts(image_processor, tokenizer, settings)


def chat_template(source: Source) -> str | None:
    """Return the template that older releases keep in a file of the processor's, apart from the tokenizer's."""
    if not source.local("chat_template.json"):
        return None
    return source.config("chat_template.json").get("chat_template")


def assemble(config: Any, parts: Parts) -> Any:
    """Return the processor of these parts, with none for videos or sound.

    `AutoProcessor` would load those too, and the one for videos cannot be imported without torchvision.
    """
    own_class = transformers.PROCESSOR_MAPPING[type(config)]

    def check_part(processor: Any, name: str, part: Any) -> Any:
        return None if part is None else own_class.check_argument_for_proper_class(processor, name, part)

    subclass = type(own_class.__name__, (own_class,), {"check_argument_for_proper_class": check_part})
    accepted = inspect.signature(own_class.__init__).parameters
    arguments = {name: value for name, value in parts.settings.items() if name in accepted}
    arguments |= dict.fromkeys(own_class.get_attributes())
    arguments |= {"image_processor": parts.image_processor, "tokenizer": parts.tokenizer}
    return subclass(**arguments | {"chat_template": parts.tokenizer.chat_template})


def size_settings(image_processor: Any, image_size: int | str, model_name: str) -> dict[str, Any]:
    """Return the settings with which an image processor makes no more tokens than for a square of `image_size`.

    Only the processor scales pictures, so that the export treats them as training did. Each kind has its own bound.
    With `auto`, a bound that is lower than nbmem's default stays.
    """
    is_auto = isinstance(image_size, str)
    side = DEFAULT_IMAGE_SIZE if isinstance(image_size, str) else image_size

    def bound(own: int, asked: int) -> int:
        return min(own, asked) if is_auto else asked

    size = {key: value for key, value in dict(getattr(image_processor, "size", None) or {}).items() if value}
    if hasattr(image_processor, "max_soft_tokens") and hasattr(image_processor, "pooling_kernel_size"):
        token_side = image_processor.patch_size * image_processor.pooling_kernel_size
        budgets = [tokens for tokens in GEMMA_TOKEN_BUDGETS if tokens * token_side**2 <= side**2]
        if not budgets:
            least = math.ceil(math.sqrt(GEMMA_TOKEN_BUDGETS[0]) * token_side)
            message = f"{model_name} reads no picture smaller than `image_size={least}`. Raise it."
            raise InputError(message, setting="image_size")
        return {"max_soft_tokens": bound(image_processor.max_soft_tokens, budgets[-1])}
    if hasattr(image_processor, "merge_size") and size.keys() == {"shortest_edge", "longest_edge"}:
        most_pixels = bound(size["longest_edge"], side**2)  # Despite their names, these two are areas.
        return {"size": {"shortest_edge": min(size["shortest_edge"], most_pixels), "longest_edge": most_pixels}}
    if size.keys() == {"longest_edge"} and getattr(image_processor, "do_image_splitting", True):
        return {"size": {"longest_edge": bound(size["longest_edge"], side)}}
    if not is_auto:
        raise InputError(
            f"The processor of {model_name} scales every picture by a rule of its own, so `image_size` would have no "
            "effect. Remove it.",
            setting="image_size",
        )
    return {}


def with_size(image_config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return an image processor's config with these `size_settings`."""
    if not settings:
        return image_config
    return {key: value for key, value in image_config.items() if key not in _OLDER_SIZE_KEYS} | settings
