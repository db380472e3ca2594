"""A tiny model of each type that the catalog has for pictures, with its processor, and a few pictures of colours."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from nbmem.models.language import tiny_types
from nbmem.models.language.vision.made_up import MADE_UP
from nbmem.recipe import Recipe

_TEXT = tiny_types.CONFIGS["llama"]
_QWEN3_5 = tiny_types.CONFIGS["qwen3_5"]
CONFIGS: dict[str, dict[str, Any]] = {
    "idefics3": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": 16, "patch_size": 4},
        "scale_factor": 2,
        "image_token_id": 282,
        "pad_token_id": 256,
    },
    "qwen3_vl": _QWEN3_5
    | {
        "text_config": _TEXT
        | {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5]}},
        "vision_config": _QWEN3_5["vision_config"] | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
        "tie_word_embeddings": True,
    },
    "qwen3_5": _QWEN3_5,
    "gemma4": tiny_types.CONFIGS["gemma4"],
}
IMAGE_SIZES = {"idefics3": 32, "qwen3_vl": 32, "qwen3_5": 32, "gemma4": 101}  # Gemma's is the least that it takes.
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (40, 60, 230), "yellow": (240, 230, 40)}
SHAPES = ((40, 40), (24, 48), (48, 20))


def write_tiny(folder: Path, model_type: str = "idefics3") -> Recipe:
    """Write a model and twelve rows with none, one or two pictures, and return a recipe that trains for four steps."""
    write_tiny_model(folder / "model", model_type)
    _write_data(folder / "data")
    options = {"image_size": IMAGE_SIZES[model_type], "sample_tokens": 8}
    return Recipe(folder / "model", data=folder / "data", batch_size=4, steps=4, lr=1e-3, replay=0, options=options)


def write_tiny_model(folder: Path, model_type: str) -> Path:
    """Write a model with random weights and its processor, as the Hub lays them out, and return the folder."""
    config = AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
    for name, tensor in model.state_dict().items():
        if model_type == "gemma4" and name.endswith("k_norm.weight"):
            tensor.mul_(0.125)  # Gemma 4 does not scale its scores. At 1, a softmax would magnify every rounding.
    model.save_pretrained(folder)
    parts = MADE_UP[model_type](config)
    parts.tokenizer.save_pretrained(folder)
    parts.image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(parts.settings))
    return folder


def _write_data(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    noise = np.random.default_rng(0)
    rows = []
    for index in range(12):
        names = [list(COLOURS)[(index + at) % len(COLOURS)] for at in range((1, 2, 1, 0)[index % 4])]
        files = [f"{index}-{at}.png" for at in range(len(names))]
        for at, (name, file) in enumerate(zip(names, files, strict=True)):
            pixels = noise.normal(COLOURS[name], 30, (*SHAPES[(index + at) % len(SHAPES)], 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / file)
        question = "Which colours?" if names else f"Name {index} colours."
        rows.append({"images": files, "question": question, "answer": " and ".join(names) or "No."})
    (folder / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
