"""Causal language models: any that transformers has, and ten instruction-tuned releases by name."""

from collections.abc import Mapping
from typing import Any

from nbmem import settings as parse
from nbmem.data.chats import read_chats
from nbmem.data.examples import Listing
from nbmem.data.source import DataSource
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting, Trait

DEFAULT_MAX_TOKENS = 2048
WITH_A_TEXT_MODEL = ("gemma3",)  # Vision-language models, whose text model is trained and exported alone.

# The part of config.json that all sizes of a model share. With it, a forecast needs no download.
_SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100_000,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "head_dim": 128,
    "bos_token_id": 151_643,
    "eos_token_id": 151_645,
}


def _llama3(rope_factor: float) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "bos_token_id": 128_000,
        "eos_token_id": [128_001, 128_008, 128_009],
    }


def _sizes(layers: int, width: int, mlp: int, heads: int, kv_heads: int, *, tied: bool = True) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


def _release(
    hub_id: str,
    parameters: int,
    config: dict[str, Any],
    *,
    lr: float,
    licence: str = "Apache-2.0",
    stores_tied_head: bool = False,
) -> ModelSpec:
    """Return the catalog's entry for a 16-bit model. Some store a copy of their tied head, a larger download."""
    name = hub_id.partition("/")[2].lower().removesuffix("-instruct")
    stored_parameters = parameters
    if stores_tied_head:
        stored_parameters += config["vocab_size"] * config["hidden_size"]
    return ModelSpec(name, hub_id, parameters, 2 * stored_parameters, licence, {"config.json": config}, lr)


_LLAMA_3_1_LICENCE = "The Llama 3.1 Community License; gated"
_LLAMA_3_2_LICENCE = "The Llama 3.2 Community License; gated"
RELEASES = (
    _release("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008, _SMOLLM2 | _sizes(30, 576, 1536, 9, 3), lr=1e-4),
    _release("HuggingFaceTB/SmolLM2-360M-Instruct", 361_821_120, _SMOLLM2 | _sizes(32, 960, 2560, 15, 5), lr=1e-4),
    _release(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        1_711_376_384,
        _SMOLLM2 | _sizes(24, 2048, 8192, 32, 32) | {"rope_theta": 130_000},
        lr=5e-5,
    ),
    _release("Qwen/Qwen3-0.6B", 596_049_920, _QWEN3 | _sizes(28, 1024, 3072, 16, 8), lr=2e-5, stores_tied_head=True),
    _release("Qwen/Qwen3-1.7B", 1_720_574_976, _QWEN3 | _sizes(28, 2048, 6144, 16, 8), lr=2e-5, stores_tied_head=True),
    _release("Qwen/Qwen3-4B", 4_022_468_096, _QWEN3 | _sizes(36, 2560, 9728, 32, 8), lr=1e-5),
    _release("Qwen/Qwen3-8B", 8_190_735_360, _QWEN3 | _sizes(36, 4096, 12288, 32, 8, tied=False), lr=1e-5),
    _release(
        "meta-llama/Llama-3.2-1B-Instruct",
        1_235_814_400,
        _llama3(rope_factor=32.0) | _sizes(16, 2048, 8192, 32, 8),
        lr=2e-5,
        licence=_LLAMA_3_2_LICENCE,
    ),
    _release(
        "meta-llama/Llama-3.2-3B-Instruct",
        3_212_749_824,
        _llama3(rope_factor=32.0) | _sizes(28, 3072, 8192, 24, 8),
        lr=1e-5,
        licence=_LLAMA_3_2_LICENCE,
    ),
    _release(
        "meta-llama/Llama-3.1-8B-Instruct",
        8_030_261_248,
        _llama3(rope_factor=8.0) | _sizes(32, 4096, 14336, 32, 8, tied=False),
        lr=1e-5,
        licence=_LLAMA_3_1_LICENCE,
    ),
)


def _read_data(source: DataSource, options: Mapping[str, Any]) -> Listing:
    return read_chats(source, options.get("prompt_column"), options.get("answer_column"))


def _recognises(source: Source) -> bool:
    """Return whether a config is that of a causal language model. `Architecture` says later if it can be trained."""
    config = source.config("config.json")
    if config.get("model_type") in (None, "whisper"):
        return False
    classes = config.get("architectures")
    if not classes:
        return "vocab_size" in config
    return config["model_type"] in WITH_A_TEXT_MODEL or str(classes[0]).endswith(("ForCausalLM", "LMHeadModel"))


def _parse_max_tokens(value: Any) -> int:
    count = parse.count(value)
    if count < 8:
        raise ValueError("8 or more")
    return count


_OF_TEXT = Trait.FROZEN | Trait.DATA

SPEC = FamilySpec(
    name="language",
    title="Language model",
    data_help="It is a CSV, JSON Lines or Parquet file of conversations or of prompts and answers, or plain text.",
    read_data=_read_data,
    recognises=_recognises,
    models=RELEASES,
    batch_size=8,
    lr=2e-5,
    epochs=2,
    options={
        "max_tokens": Setting(
            "auto",
            f"The longest sequence. auto is {DEFAULT_MAX_TOKENS}, or the model's context if that is shorter.",
            _parse_max_tokens,
            ("auto",),
            traits=_OF_TEXT | Trait.COMMON,
            hint="such as 1024",
        ),
        "prompt_column": Setting(None, "The column of prompts, if its name is unusual.", parse.text, traits=_OF_TEXT),
        "answer_column": Setting(None, "The column of answers, if its name is unusual.", parse.text, traits=_OF_TEXT),
        "pack": Setting(
            "auto",
            "A batch runs without padding, and a start that its examples share runs once. auto is on where it can be.",
            parse.boolean,
            ("auto",),
        ),
        "sample_prompts": Setting(
            (), "The prompts of the samples, one on each line.", parse.texts, traits=Trait.COMMON
        ),
        "sample_tokens": Setting(128, "The longest answer of a sample, in tokens.", parse.count, traits=Trait.NONE),
    },
    splits={"attention": ("*attn.*", "*attention.*"), "mlp": ("*.mlp",)},
    has_tokens=True,
)
