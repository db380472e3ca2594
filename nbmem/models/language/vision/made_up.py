"""Processors that need no download: transformers' own classes, around a tokenizer with a token for each byte.

They make as many tokens of a picture as the released processor does. So they serve the forecast of a catalog model
whose files are not here yet, a run on random weights, and the tiny models of the tests.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TEXT = "</s>"
_CHAT_TOKENS = (END_OF_TEXT, "<|end|>", "<|system|>", "<|user|>", "<|assistant|>")
_TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %}{{ '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)


class Parts(NamedTuple):
    """What a processor is made of."""

    image_processor: Any
    tokenizer: Any
    settings: dict[str, Any]  # Those of processor_config.json.


def _idefics3(config: Any) -> Parts:
    tile_pixels = config.vision_config.image_size
    tile_tokens = (tile_pixels // config.vision_config.patch_size // config.scale_factor) ** 2
    image_processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 4 * tile_pixels}, max_image_size={"longest_edge": tile_pixels}
    )
    places = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    others = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *places]
    return Parts(image_processor, _tokenizer(config, "<image>", "<image>", others), {"image_seq_len": tile_tokens})


def _qwen(config: Any) -> Parts:
    vision = config.vision_config
    token_pixels = (vision.patch_size * vision.spatial_merge_size) ** 2
    image_processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=vision.patch_size,
        temporal_patch_size=vision.temporal_patch_size,
        merge_size=vision.spatial_merge_size,
        size={"shortest_edge": 64 * token_pixels, "longest_edge": 16_384 * token_pixels},
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    others = ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    return Parts(image_processor, _tokenizer(config, "<|image_pad|>", written, others), {})


def _gemma4(config: Any) -> Parts:
    vision = config.vision_config
    image_processor = transformers.Gemma4ImageProcessorPil(
        patch_size=vision.patch_size, pooling_kernel_size=vision.pooling_kernel_size
    )
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = _tokenizer(config, "<|image|>", "<|image|>", [*named.values(), "<|video|>"], extra_special_tokens=named)
    return Parts(image_processor, tokenizer, {})


MADE_UP: dict[str, Callable[[Any], Parts]] = {
    "idefics3": _idefics3,
    "qwen3_vl": _qwen,
    "qwen3_5": _qwen,
    "gemma4": _gemma4,
}


def _tokenizer(config: Any, picture_token: str, written: str, others: Sequence[str], **settings: Any) -> Any:
    """Make a tokenizer in which the picture's token has the id that the config gives it.

    `written` is what the chat template writes for a picture, and `others` are the processor's further tokens.
    """
    special = [token for token in (*_CHAT_TOKENS, *others) if token != picture_token]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special]
    tokens += [f"<unused{index}>" for index in range(len(tokens), config.image_token_id)]
    tokens.insert(config.image_token_id, picture_token)
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*special, picture_token])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT, **settings
    )
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", written)
    return tokenizer
