"""A tiny FLUX.2 klein, in bf16 and with its text encoder in shards, as released."""

from pathlib import Path

import torch

from nbmem.models.diffusion import tiny
from nbmem.models.klein.spec import SPEC
from nbmem.recipe import Recipe

_TRANSFORMER = {
    "num_layers": 1,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "axes_dims_rope": [4, 4, 4, 4],
    "in_channels": 16,
    "joint_attention_dim": 48,
}


def write_tiny(folder: Path) -> Recipe:
    vae = {name: value for name, value in tiny.TINY_VAE.items() if name != "scaling_factor"} | {"latent_channels": 4}
    shrunk: dict[str, dict] = {"transformer": _TRANSFORMER, "vae": vae, "text_encoder": tiny.TINY_QWEN}
    model = tiny.write_pipeline(folder / "model", SPEC.models[0], shrunk, [torch.bfloat16], {"text_encoder": 2})
    options = {"resolution": "48", "text_tokens": 16, "caption_dropout": 0.1, "sample_steps": 2}
    return Recipe(model, data=tiny.write_pictures(folder / "data"), options=options, batch_size=2, steps=3, lr=1e-3)
