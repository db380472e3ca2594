"""A tiny Stable Diffusion of two stages, with the fp16 variant that the released one has."""

from pathlib import Path
from typing import Any

import torch

from nbmem.models.diffusion import tiny
from nbmem.models.sd.spec import SPEC
from nbmem.models.source import ModelSpec
from nbmem.recipe import Recipe

TINY_CLIP = tiny.TINY_ENCODER | {"vocab_size": 256, "num_hidden_layers": 2}
TINY_UNET = {"block_out_channels": [32, 32], "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 6}


def write_tiny(folder: Path) -> Recipe:
    stages = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    unet = TINY_UNET | stages | {"attention_head_dim": 2, "cross_attention_dim": 16}
    return write_shrunk(folder, SPEC.models[0], unet=unet)


def write_shrunk(folder: Path, model: ModelSpec, **shrunk: dict[str, Any]) -> Recipe:
    """Write a released model with these changes to its networks' configs, and with a tiny VAE and CLIP."""
    shrunk |= {"vae": tiny.TINY_VAE, "text_encoder": TINY_CLIP}
    pipeline = tiny.write_pipeline(folder / "model", model, shrunk, [torch.float32, torch.float16])
    options = {"resolution": "48", "caption_dropout": 0.1, "sample_steps": 2}
    return Recipe(pipeline, data=tiny.write_pictures(folder / "data"), options=options, batch_size=2, steps=3, lr=1e-3)
