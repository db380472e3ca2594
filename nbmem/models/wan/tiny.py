"""A tiny Wan, in fp32 and with its text encoder in shards, as released; and both clips and pictures to learn."""

from pathlib import Path

import numpy as np

from nbmem.data.video import write_video
from nbmem.models.diffusion import tiny
from nbmem.models.wan.spec import FPS, SPEC
from nbmem.recipe import Recipe

_TRANSFORMER = {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 128, "text_dim": 16}


def write_tiny(folder: Path) -> Recipe:
    shrunk: dict[str, dict] = {
        "transformer": _TRANSFORMER,
        "vae": {"base_dim": 8, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
        "text_encoder": tiny.TINY_T5 | {"num_layers": 2},
    }
    model = tiny.write_pipeline(folder / "model", SPEC.models[0], shrunk, shards={"text_encoder": 2})
    data = folder / "data"
    data.mkdir(exist_ok=True)
    for index, caption in enumerate(("left", "right", "still", "calm")):
        picture = tiny.gradient_picture(index, 32, 48)
        (data / f"{index}.txt").write_text(caption, encoding="utf-8")
        if caption in ("left", "right"):
            direction = -1 if caption == "left" else 1
            pan = np.stack([np.roll(np.asarray(picture), direction * frame, axis=1) for frame in range(5)])
            write_video(str(data / f"{index}.mp4"), pan, FPS)
        else:
            picture.save(data / f"{index}.png")
    options = {"resolution": "32x48", "frames": 5, "text_tokens": 16, "caption_dropout": 0.1, "sample_steps": 2}
    return Recipe(model, data=data, options=options, batch_size=2, steps=3, lr=1e-3)
