"""A tiny Stable Video Diffusion in the layout of img2vid-xt, where every network also has an fp16 variant."""

from pathlib import Path

import torch
from PIL import ImageChops

from nbmem.models.diffusion import tiny
from nbmem.models.svd.spec import SPEC
from nbmem.recipe import Recipe

# diffusers fixes the norms at 32 groups, and with one channel to a group the UNet would norm its timestep away.
_UNET = {
    "block_out_channels": [64],
    "down_block_types": ["DownBlockSpatioTemporal"],
    "up_block_types": ["UpBlockSpatioTemporal"],
    "layers_per_block": 1,
    "num_attention_heads": [2],
    "cross_attention_dim": 16,
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 24,
}
_VAE = {
    "block_out_channels": [32, 32],
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "layers_per_block": 1,
    "scaling_factor": 3.0,
}


def write_tiny(folder: Path) -> Recipe:
    clip = tiny.TINY_ENCODER | {"patch_size": 32, "projection_dim": 16}
    shrunk: dict[str, dict] = {"image_encoder": clip, "unet": _UNET, "vae": _VAE}
    model = tiny.write_pipeline(folder / "model", SPEC.models[0], shrunk, [torch.float32, torch.float16])
    data = folder / "data"
    for index, size in enumerate(((8, 16), (16, 8))):
        clip_folder = data / f"pan-{index}"
        clip_folder.mkdir(parents=True, exist_ok=True)
        for frame in range(6):
            ImageChops.offset(tiny.gradient_picture(index, *size), frame, 0).save(clip_folder / f"{frame}.png")
    options = {"resolution": "8x16", "frames": 3, "sample_steps": 2}
    return Recipe(model, data=data, options=options, batch_size=2, steps=2, lr=1e-3)
