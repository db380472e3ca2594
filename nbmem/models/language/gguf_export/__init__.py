"""A language model as one GGUF file, which llama.cpp, Ollama and LM Studio load.

    layouts.py      what llama.cpp must be told of each architecture, and how it wants the tensors
    vocabulary.py   the tokenizer
    templates.py    the chat template, for llama.cpp and for Ollama's Modelfile
    writer.py       the file itself

This file imports no torch, so that a run's formats can be listed without it.
"""

from collections.abc import Mapping
from typing import Any

from nbmem.errors import InputError

# llama.cpp's name for each architecture that is written, by the `model_type` of the text model's config.
ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen35",
    "qwen3_vl_text": "qwen3vl",
    "gemma4_text": "gemma4",
    "lfm2": "lfm2",
    "ministral3": "mistral3",
}


def has_architecture(config: Mapping[str, Any]) -> bool:
    """Return whether the text model of this config.json is of a type that is written."""
    text_config = config.get("text_config") or config
    return text_config.get("model_type") in ARCHITECTURES


def refusal(reason: str) -> InputError:
    """Return the error for a model that only llama.cpp's own converter may be able to write."""
    return InputError(
        f"nbmem writes no GGUF of this model: {reason}. Export it with `format=model`, and give that folder to "
        "convert_hf_to_gguf.py of llama.cpp (https://github.com/ggml-org/llama.cpp).",
        setting="format",
    )
