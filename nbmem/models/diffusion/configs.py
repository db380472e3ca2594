"""Builds the config files of released pipelines, which the catalog holds so that a forecast needs no network.

A config states only what differs from its class's defaults. Nothing here imports torch.
"""

from typing import Any

INDEX = "model_index.json"
# The components that have no weights, and the names of their config files.
CONFIG_FILES = {"scheduler": "scheduler_config.json", "feature_extractor": "preprocessor_config.json"}
_DIFFUSERS_COMPONENTS = ("scheduler", "transformer", "unet", "vae")  # The others are classes of transformers.

QWEN3_4B_PARAMETERS = 4_022_468_096
QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": True,
}
CLIP_L_PARAMETERS = 123_060_480


def config_file(component: str) -> str:
    """Return the path of a component's config within its pipeline."""
    return f"{component}/{CONFIG_FILES.get(component, 'config.json')}"


def pipeline_configs(class_name: str, **components: dict[str, Any] | str | None) -> dict[str, Any]:
    """Return a pipeline's config files, by their paths.

    Each component is one of three things: a config that has a `_class_name`; the class name of a tokenizer; or None
    if the pipeline lacks that component.
    """
    index: dict[str, Any] = {"_class_name": class_name}
    files = {INDEX: index}
    for name, given in components.items():
        library = "diffusers" if name in _DIFFUSERS_COMPONENTS else "transformers"
        if given is None:
            index[name] = [None, None]
        elif isinstance(given, str):
            index[name] = [library, given]
        else:
            index[name] = [library, given["_class_name"]]
            files[config_file(name)] = given
    return files


def encoder_config(class_name: str, model_type: str, *, width: int, heads: int, layers: int) -> dict[str, Any]:
    """Return the config of a CLIP or a BERT."""
    return {
        "_class_name": class_name,
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
    }


def clip_text_config(class_name: str = "CLIPTextModel", *, width: int, heads: int, layers: int) -> dict[str, Any]:
    """Return the config of a CLIP text encoder."""
    tokens = {"max_position_embeddings": 77, "vocab_size": 49408, "bos_token_id": 0, "eos_token_id": 2}
    return encoder_config(class_name, "clip_text_model", width=width, heads=heads, layers=layers) | tokens


CLIP_L = clip_text_config(width=768, heads=12, layers=12)


def vae_config(class_name: str = "AutoencoderKL", **changes: Any) -> dict[str, Any]:
    """Return the config of Stable Diffusion's VAE, with these changes."""
    config = {
        "_class_name": class_name,
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "layers_per_block": 2,
        "latent_channels": 4,
    }
    if class_name != "AutoencoderKLTemporalDecoder":
        config["up_block_types"] = ["UpDecoderBlock2D"] * 4
    return config | changes


def t5_config(*, width: int, vocab_size: int) -> dict[str, Any]:
    """Return the config of a T5 v1.1 encoder of 24 layers."""
    return {
        "_class_name": "T5EncoderModel",
        "model_type": "t5",
        "d_model": width,
        "d_ff": width * 5 // 2,
        "d_kv": 64,
        "num_heads": width // 64,
        "num_layers": 24,
        "feed_forward_proj": "gated-gelu",
        "vocab_size": vocab_size,
    }
