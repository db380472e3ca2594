"""Causal language models: any that transformers has, and ten instruction-tuned releases by name."""

from typing import Any

from nbmem import settings as parse
from nbmem.data.chats import read_chats
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting, Trait

DEFAULT_MAX_TOKENS = 2048
WITH_A_TEXT_MODEL = ("gemma3",)  # Models that also see, whose text model is trained and exported alone.

_SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
_SMOLLM2 |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "rope_theta": 100_000}
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "max_position_embeddings": 40960, "rms_norm_eps": 1e-6}
_QWEN3 |= {"bos_token_id": 151_643, "eos_token_id": 151_645, "head_dim": 128, "rope_theta": 1_000_000}


def _llama(rope_factor: float) -> dict[str, Any]:
    scaling = {"rope_type": "llama3", "factor": rope_factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        **{"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5},
        **{"bos_token_id": 128_000, "eos_token_id": [128_001, 128_008, 128_009], "rope_theta": 500_000.0},
        "rope_scaling": scaling | {"original_max_position_embeddings": 8192},
    }


def _model(hub_id: str, parameters: int, kind: dict[str, Any], *sizes: int, lr: float) -> ModelSpec:
    name = hub_id.partition("/")[2].lower().removesuffix("-instruct")
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    config = kind | dict(zip(keys, sizes, strict=True)) | {"tie_word_embeddings": not name.endswith("8b")}
    stored_twice = config["vocab_size"] * config["hidden_size"] * (name in ("qwen3-0.6b", "qwen3-1.7b"))
    is_llama = name.startswith("llama")
    licence = f"The Llama {name[6:9]} Community License; gated" if is_llama else "Apache-2.0"
    return ModelSpec(name, hub_id, parameters, 2 * (parameters + stored_twice), licence, {"config.json": config}, lr)


def _recognises(source: Source) -> bool:
    config = source.config("config.json")
    if config.get("model_type") in (None, "whisper"):
        return False
    if not (classes := config.get("architectures")):
        return "vocab_size" in config
    return config["model_type"] in WITH_A_TEXT_MODEL or str(classes[0]).endswith(("ForCausalLM", "LMHeadModel"))


def _max_tokens(value: Any) -> int:
    if (count := parse.count(value)) < 8:
        raise ValueError("8 or more")
    return count


_OF_TEXT = Trait.FROZEN | Trait.DATA
_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"

SPEC = FamilySpec(
    name="language",
    title="Language model",
    data_help="It is a CSV, JSON Lines or Parquet file of conversations or of prompts and answers, or plain text.",
    read_data=lambda path, options: read_chats(path, options.get("prompt_column"), options.get("answer_column")),
    recognises=_recognises,
    models=(
        _model(_SMOL.format("135M"), 134_515_008, _SMOLLM2, 30, 576, 1536, 9, 3, lr=1e-4),
        _model(_SMOL.format("360M"), 361_821_120, _SMOLLM2, 32, 960, 2560, 15, 5, lr=1e-4),
        _model(
            _SMOL.format("1.7B"), 1_711_376_384, _SMOLLM2 | {"rope_theta": 130_000}, 24, 2048, 8192, 32, 32, lr=5e-5
        ),
        _model("Qwen/Qwen3-0.6B", 596_049_920, _QWEN3, 28, 1024, 3072, 16, 8, lr=2e-5),
        _model("Qwen/Qwen3-1.7B", 1_720_574_976, _QWEN3, 28, 2048, 6144, 16, 8, lr=2e-5),
        _model("Qwen/Qwen3-4B", 4_022_468_096, _QWEN3, 36, 2560, 9728, 32, 8, lr=1e-5),
        _model("Qwen/Qwen3-8B", 8_190_735_360, _QWEN3, 36, 4096, 12288, 32, 8, lr=1e-5),
        _model("meta-llama/Llama-3.2-1B-Instruct", 1_235_814_400, _llama(32.0), 16, 2048, 8192, 32, 8, lr=2e-5),
        _model("meta-llama/Llama-3.2-3B-Instruct", 3_212_749_824, _llama(32.0), 28, 3072, 8192, 24, 8, lr=1e-5),
        _model("meta-llama/Llama-3.1-8B-Instruct", 8_030_261_248, _llama(8.0), 32, 4096, 14336, 32, 8, lr=1e-5),
    ),
    batch_size=8,
    lr=2e-5,
    epochs=2,
    options={
        "max_tokens": Setting(
            "auto",
            f"The longest sequence. auto is {DEFAULT_MAX_TOKENS}, or the model's context if that is shorter.",
            _max_tokens,
            ("auto",),
            traits=_OF_TEXT | Trait.COMMON,
            hint="such as 1024",
        ),
        "prompt_column": Setting(None, "The column of prompts, if its name is unusual.", parse.text, traits=_OF_TEXT),
        "answer_column": Setting(None, "The column of answers, if its name is unusual.", parse.text, traits=_OF_TEXT),
        "pack": Setting(False, "The short examples of a batch share a sequence, in place of padding.", parse.boolean),
        "sample_prompts": Setting(
            (), "The prompts of the samples, one on each line.", parse.texts, traits=Trait.COMMON
        ),
        "sample_tokens": Setting(128, "The longest answer of a sample, in tokens.", parse.count, traits=Trait.NONE),
    },
    splits={"attention": ("*attn.*", "*attention.*"), "mlp": ("*.mlp",)},
    has_tokens=True,
)
