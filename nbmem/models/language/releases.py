"""The catalog's language models, each with enough of its config.json that a forecast needs no download."""

from typing import Any

from nbmem.models.source import ModelSpec

# The part of config.json that all sizes of a model share.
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
_LFM2 = {
    "model_type": "lfm2",
    "vocab_size": 65536,
    "max_position_embeddings": 128_000,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],  # The other layers are short convolutions.
    "block_auto_adjust_ff_dim": False,  # Or the class would take two thirds of `intermediate_size`.
    "bos_token_id": 1,
    "eos_token_id": 7,
    "pad_token_id": 0,
}


def _qwen3_5(sizes: dict[str, Any], value_heads: int, vision: dict[str, int]) -> dict[str, Any]:
    text = sizes | {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "head_dim": 256,
        "linear_num_value_heads": value_heads,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "eos_token_id": 248_044,
    }
    return {
        "model_type": "qwen3_5",
        "text_config": text,
        "vision_config": vision | {"out_hidden_size": sizes["hidden_size"]},
        "image_token_id": 248_056,
        "tie_word_embeddings": sizes["tie_word_embeddings"],
    }


def _qwen_vision(depth: int, width: int, mlp: int, heads: int) -> dict[str, int]:
    return {"depth": depth, "hidden_size": width, "intermediate_size": mlp, "num_heads": heads}


def _gemma4(sizes: dict[str, Any], *, full_every: int, sharing_layers: int, double_mlp: bool = False) -> dict[str, Any]:
    """The last `sharing_layers` reuse earlier layers' keys and values. With `double_mlp` theirs is twice as wide."""
    period = ["sliding_attention"] * (full_every - 1) + ["full_attention"]
    text = sizes | {
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "layer_types": period * (sizes["num_hidden_layers"] // full_every),
        "num_kv_shared_layers": sharing_layers,
        "use_double_wide_mlp": double_mlp,
        "final_logit_softcapping": 30.0,
    }
    return {
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": {"use_clipped_linears": True},
        "audio_config": {"use_clipped_linears": True},
        "image_token_id": 258_880,
        "eos_token_id": [1, 106],
        "tie_word_embeddings": True,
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
    unused_parameters: int = 0,
) -> ModelSpec:
    """Return the catalog's entry for a 16-bit model.

    The files may hold `unused_parameters`, which only add to the download: a copy of a tied head, Qwen3.5's layer that
    drafts further tokens, or the keys and values of Gemma 4's layers that share another's.
    """
    name = hub_id.partition("/")[2].lower().removesuffix("-instruct").removesuffix("-it")
    download_bytes = 2 * (parameters + unused_parameters)
    return ModelSpec(name, hub_id, parameters, download_bytes, licence, {"config.json": config}, lr)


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
    _release(
        "Qwen/Qwen3-0.6B", 596_049_920, _QWEN3 | _sizes(28, 1024, 3072, 16, 8), lr=2e-5, unused_parameters=155_582_464
    ),
    _release(
        "Qwen/Qwen3-1.7B", 1_720_574_976, _QWEN3 | _sizes(28, 2048, 6144, 16, 8), lr=2e-5, unused_parameters=311_164_928
    ),
    _release("Qwen/Qwen3-4B", 4_022_468_096, _QWEN3 | _sizes(36, 2560, 9728, 32, 8), lr=1e-5),
    _release("Qwen/Qwen3-8B", 8_190_735_360, _QWEN3 | _sizes(36, 4096, 12288, 32, 8, tied=False), lr=1e-5),
    _release(
        "Qwen/Qwen3.5-0.8B",
        852_985_920,
        _qwen3_5(_sizes(24, 1024, 3584, 8, 2), value_heads=16, vision=_qwen_vision(12, 768, 3072, 12)),
        lr=2e-5,
        unused_parameters=20_452_864,
    ),
    _release(
        "Qwen/Qwen3.5-2B",
        2_213_241_664,
        _qwen3_5(_sizes(24, 2048, 6144, 8, 2), value_heads=16, vision=_qwen_vision(24, 1024, 4096, 16)),
        lr=2e-5,
        unused_parameters=60_828_160,
    ),
    _release(
        "Qwen/Qwen3.5-4B",
        4_539_265_536,
        _qwen3_5(_sizes(32, 2560, 9216, 16, 4), value_heads=32, vision=_qwen_vision(24, 1024, 4096, 16)),
        lr=1e-5,
        unused_parameters=120_599_552,
    ),
    _release(
        "Qwen/Qwen3.5-9B",
        9_409_813_744,
        _qwen3_5(_sizes(32, 4096, 12288, 16, 4, tied=False), value_heads=32, vision=_qwen_vision(27, 1152, 4304, 16)),
        lr=1e-5,
        unused_parameters=243_290_624,
    ),
    _release(
        "google/gemma-4-E2B-it",
        5_104_297_504,
        _gemma4(_sizes(35, 1536, 6144, 8, 1), full_every=5, sharing_layers=20, double_mlp=True),
        lr=2e-5,
        unused_parameters=18_880_512,
    ),
    _release(
        "google/gemma-4-E4B-it",
        7_941_100_832,
        _gemma4(_sizes(42, 2560, 10240, 8, 2), full_every=6, sharing_layers=18),
        lr=1e-5,
        unused_parameters=55_055_616,
    ),
    _release(
        "LiquidAI/LFM2.5-1.2B-Instruct",
        1_170_340_608,
        _LFM2 | _sizes(16, 2048, 8192, 32, 8),
        lr=2e-5,
        licence="The LFM Open License v1.0",
    ),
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
