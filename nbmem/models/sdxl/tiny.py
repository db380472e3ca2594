"""A tiny SDXL of two stages, with two transformer blocks in each attention block."""

from pathlib import Path

from nbmem.models.sd.tiny import TINY_CLIP, TINY_UNET, write_shrunk
from nbmem.models.sdxl.spec import SPEC
from nbmem.recipe import Recipe

_UNET = TINY_UNET | {
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": [2, 2],
    "transformer_layers_per_block": [1, 2],
    "cross_attention_dim": 32,
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 6 * 4 + 16,
}


def write_tiny(folder: Path) -> Recipe:
    return write_shrunk(folder, SPEC.models[0], unet=_UNET, text_encoder_2=TINY_CLIP | {"projection_dim": 16})
