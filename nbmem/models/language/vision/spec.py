"""What is known without torch of the language models that also read pictures: their releases, options and reader."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbmem import settings as parse
from nbmem.data.examples import Listing
from nbmem.data.picture_chats import PictureOptions, read_picture_chats
from nbmem.data.source import DataSource
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting, Trait

DEFAULT_IMAGE_SIZE = 1024
SMALLEST_IMAGE_SIZE = 16
MAX_TOKENS_WITH_PICTURES = 8192  # For `max_tokens=auto`. A picture of the default size may take over 1,000.
# These are used as language models first. Any other is forecast with a picture in each row, until there is data.
USUALLY_FOR_TEXT = ("gemma3", "gemma4", "mistral3", "qwen3_5")

_SMOLVLM = {
    "model_type": "idefics3",
    "text_config": {
        "model_type": "llama",
        "vocab_size": 49280,
        "max_position_embeddings": 8192,
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "pad_token_id": 2,
    },
    "vision_config": {
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    },
    "scale_factor": 4,
    "image_token_id": 49190,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
}


def _qwen3_vl(layers: int, width: int, mlp: int, heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_vl",
        "text_config": {
            "model_type": "qwen3_vl_text",
            "vocab_size": 151_936,
            "max_position_embeddings": 262_144,
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": mlp,
            "num_attention_heads": heads,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_parameters": {"rope_type": "default", "rope_theta": 5_000_000, "mrope_section": [24, 20, 20]},
            "eos_token_id": 151_645,
        },
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_heads": 16,
            "out_hidden_size": width,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        "image_token_id": 151_655,
        "tie_word_embeddings": True,
    }


def _release(hub_id: str, parameters: int, config: dict[str, Any], *, lr: float) -> ModelSpec:
    name = hub_id.partition("/")[2].lower().removesuffix("-instruct")
    return ModelSpec(name, hub_id, parameters, 2 * parameters, "Apache-2.0", {"config.json": config}, lr)


RELEASES = (
    # At the 1e-4 that suits its language model, the loss collapses within a few steps once the tower trains too.
    _release("HuggingFaceTB/SmolVLM-256M-Instruct", 256_484_928, _SMOLVLM, lr=3e-5),
    _release("Qwen/Qwen3-VL-2B-Instruct", 2_127_532_032, _qwen3_vl(28, 2048, 6144, 16), lr=2e-5),
    _release("Qwen/Qwen3-VL-4B-Instruct", 4_437_815_808, _qwen3_vl(36, 2560, 9728, 32), lr=1e-5),
)

# Qwen keeps its projectors inside its tower: `merger`, `deepstack_merger_list` and, in GLM's copy, `downsample`.
_SPLITS = {
    "language": ("*.language_model", "*.text_model", "lm_head"),
    "vision": ("*.vision_model", "*.vision_tower", "*.visual.[!md]*"),
    "projector": ("*.connector", "*.multi_modal_projector", "*.projector", "*.embed_vision", "*.visual.[md]*"),
}


def _parse_image_size(value: Any) -> int:
    pixels = parse.count(value)
    if pixels < SMALLEST_IMAGE_SIZE:
        raise ValueError(f"{SMALLEST_IMAGE_SIZE} or more")
    return pixels


_LOADING_CODE = """\
from transformers import AutoModelForImageTextToText, AutoProcessor

model = AutoModelForImageTextToText.from_pretrained(FOLDER)
processor = AutoProcessor.from_pretrained(FOLDER)"""

_OF_DATA = Trait.FROZEN | Trait.DATA
_OPTIONS = {
    "image_size": Setting(
        "auto",
        f"Bounds a picture's tokens, by the side of a square in pixels. auto is at most {DEFAULT_IMAGE_SIZE}.",
        _parse_image_size,
        ("auto",),
        traits=_OF_DATA | Trait.COMMON,
        hint="such as 512",
    ),
    "image_column": Setting(None, "The column of pictures, if its name is unusual.", parse.text, traits=_OF_DATA),
    "prompt": Setting(None, "One text for every picture: its caption, or the question.", parse.text, traits=_OF_DATA),
}


def _read_data(source: DataSource, options: Mapping[str, Any]) -> Listing:
    return read_picture_chats(source, PictureOptions(*(options.get(name) for name in PictureOptions._fields)))


def reads_pictures(config: Mapping[str, Any]) -> bool:
    """Return whether a language model's config.json has a vision tower."""
    return bool(config.get("vision_config"))


def with_vision(text: FamilySpec) -> FamilySpec:
    """Return the language family with this file's releases, and with a variant for the models that read pictures."""
    text = replace(text, models=(*text.models, *RELEASES))
    variant = replace(
        text,
        title="Vision-language model",
        data_help="It is a table of pictures with questions and answers, conversations, or a folder of pictures with a "
        ".txt beside each. Text alone works too.",
        read_data=_read_data,
        options={**text.options, **_OPTIONS},
        splits={**_SPLITS, **text.splits},
        tried_on="A picture's file, or a prompt",
        loading_code=_LOADING_CODE,
        purpose="reads text and pictures",
    )
    return replace(text, variant=variant, takes_variant=reads_pictures)
