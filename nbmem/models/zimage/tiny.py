"""A tiny Z-Image, in bf16 and in shards, as released."""

from pathlib import Path

import torch

from nbmem.models.diffusion import tiny
from nbmem.models.zimage.spec import SPEC
from nbmem.recipe import Recipe

_TRANSFORMER = {
    "dim": 96,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "n_heads": 3,
    "n_kv_heads": 3,
    "in_channels": 4,
    "cap_feat_dim": 16,
    "axes_dims": [8, 12, 12],
}


def write_tiny(folder: Path) -> Recipe:
    vae = tiny.TINY_VAE | {"latent_channels": 4}
    shrunk: dict[str, dict] = {"transformer": _TRANSFORMER, "vae": vae, "text_encoder": tiny.TINY_QWEN}
    model = tiny.write_pipeline(folder / "model", SPEC.models[0], shrunk, [torch.bfloat16], {"transformer": 2})
    options = {"resolution": "48", "caption_dropout": 0.1, "sample_steps": 2}
    return Recipe(model, data=tiny.write_pictures(folder / "data"), options=options, batch_size=2, steps=3, lr=1e-3)
