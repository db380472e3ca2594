"""A tiny model of each type that needs code of its own in nbmem, with towers where the released one has them.

All have the tokenizer of tiny.py, and widths that are multiples of 32, as GGUF's Q8_0 needs.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nbmem.models.language.tiny import tiny_tokenizer

VOCABULARY_ROWS = 288  # Some more than the tokenizer has. The ids of the towers' tokens are among those.
_TEXT = {
    "vocab_size": VOCABULARY_ROWS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}

_QWEN3_5_TEXT = _TEXT | {
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
}
_GEMMA4_TEXT = _TEXT | {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCABULARY_ROWS,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 0,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _TEXT,
    "qwen3": _TEXT | {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_5": {
        "text_config": _QWEN3_5_TEXT,
        "vision_config": {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        | {"out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 16},
        **{"vision_start_token_id": 280, "vision_end_token_id": 281, "image_token_id": 282, "video_token_id": 283},
    },
    "qwen3_5_text": _QWEN3_5_TEXT | {"tie_word_embeddings": True},
    "gemma4": {
        "text_config": _GEMMA4_TEXT,
        "vision_config": _TOWER
        | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 64}
        | {"use_clipped_linears": True},
        "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"subsampling_conv_channels": [8, 8], "output_proj_dims": 32},
        **{"boi_token_id": 280, "eoi_token_id": 281, "image_token_id": 282, "video_token_id": 283},
        **{"boa_token_id": 284, "eoa_token_index": 285, "audio_token_id": 286},
    },
    "gemma4_text": _GEMMA4_TEXT,
    "lfm2": _TEXT | {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False},
    "mistral3": {
        "text_config": _TEXT | {"model_type": "ministral3", "head_dim": 32, "max_position_embeddings": 262_144},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "patch_size": 4, "image_size": 32},
        "image_token_index": 282,
    },
}


def tiny_model(model_type: str) -> Any:
    """Return transformers' own model of this type, with the same random weights at every call."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    auto_class = AutoModelForImageTextToText if "text_config" in CONFIGS[model_type] else AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return auto_class.from_config(config)


def write_tiny_model(folder: Path, model_type: str) -> Path:
    """Write `tiny_model` and its tokenizer into a folder, as the Hub lays them out, and return the folder."""
    tiny_tokenizer().save_pretrained(folder)
    tiny_model(model_type).save_pretrained(folder)
    return folder
