"""The forecast of time against what other people measured on a T4: python -m benchmarks.step_times [GRADE ...]

The rows are those of ../shared/measurements/t4-times.json. They timed other programs, so each is forecast at the
nearest settings that nbmem has. With no grade, all are: exact, close and loose.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.trace import Tracer
from nbmem.memory.budget import Budget
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.run_plan import Plan
from nbmem.training.weights import build_empty

Row = dict[str, Any]
T4 = hardware.find("t4")

TINY_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}
# By a row's `model`: the catalog model of the same shape, and the settings for what the row trains.
NEAREST: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-4B-Base": {"model": "qwen3-4b", "lora": 32},
    "TinyLlama-1.1B": {"model": None, "lora": 32},  # The catalog has none, so TINY_LLAMA is written to a folder.
    "Qwen/Qwen3-0.6B": {"model": "qwen3-0.6b"},
    "openai/whisper-large-v3": {"model": "whisper-large-v3", "lora": 64, "train": "*.q_proj,*.v_proj"},
    "black-forest-labs/FLUX.1-dev": {
        "model": "flux.1-dev",
        "lora": 4,
        "train": "*.to_q,*.to_k,*.to_v,*.to_out.0",
        "options": {"text_tokens": 77},
    },
    "CompVis/stable-diffusion-v1-4": {"model": "sd-1.5"},
    "stable-diffusion-v1-5": {"model": "sd-1.5"},
    "stable-diffusion-xl": {"model": "sdxl"},
}


def forecast_seconds(row: Row) -> float:
    """Return the forecast for a published row: one optimizer step, or for inference one pass of the UNet."""
    if row["task"] == "inference":
        return _unet_pass_seconds(row)
    with tempfile.TemporaryDirectory() as tiny_llama:
        Path(tiny_llama, "config.json").write_text(json.dumps(TINY_LLAMA))
        recipe = _nearest_recipe(row, tiny_llama)
        tracer = Tracer(load_family(recipe), Dataset(), T4)
        plan = Plan(recipe.decided())
        return CostModel(tracer, recipe, Budget.of(recipe, T4)).step_s(plan, tracer.step(plan))


def _nearest_recipe(row: Row, tiny_llama: str) -> Recipe:
    settings = dict(NEAREST[row["model"]])
    model = settings.pop("model") or tiny_llama
    options = dict(settings.pop("options", {}))
    batch_size = row["micro_batch"] * row["accumulation"]
    if row["task"] == "language":
        options["max_tokens"] = row["tokens_per_step"] // batch_size
    if row["task"] == "image":
        height, width = row["resolution"]
        options["resolution"] = f"{height}x{width}"
        settings["encoders"] = "cache"
    return Recipe(
        model,
        random_weights=True,
        replay=0,
        options=options,
        precision="fp32" if row["precision"] == "fp32" else "fp16-mixed",
        frozen_precision=row["quantized"] or "auto",
        optimizer=row["optimizer"].replace("_", "-"),
        checkpointing="blocks" if row["checkpointing"] else "off",
        batch_size=batch_size,
        micro_batch_size=row["micro_batch"],
        **settings,
    )


@functools.cache
def _unet(model: str) -> Any:
    return build_empty(load_family(Recipe(model)).model.network()).to("meta").half().eval()


def _unet_pass_seconds(row: Row) -> float:
    unet = _unet(NEAREST[row["model"]]["model"])
    height, width = row["resolution"]

    def batch_of(*shape: int) -> torch.Tensor:
        return torch.empty(row["micro_batch"], *shape, dtype=torch.float16, device="meta")

    latents = batch_of(4, height // 8, width // 8)
    text = batch_of(77, unet.config.cross_attention_dim)
    for_sdxl = {"text_embeds": batch_of(1280), "time_ids": batch_of(6)}
    device = Device(T4, dry=True)
    with device.counting(), device.computing(in_16_bits=True), torch.no_grad():
        unet(latents, batch_of(), text, added_cond_kwargs=for_sdxl)
    return device.meter.seconds


def _table_row(row: Row) -> list[str]:
    seconds, published_s = forecast_seconds(row), row["seconds_per_step"]
    settings = [f"{row['micro_batch']} x {row['accumulation']}", row["precision"], row["optimizer"]]
    if row["checkpointing"]:
        settings.append("checkpointing")
    described = ", ".join(filter(None, settings))
    return [
        row["model"],
        described,
        row["grade"],
        f"{published_s:.3g}",
        f"{seconds:.3g}",
        f"{seconds / published_s - 1:+.0%}",
    ]


if __name__ == "__main__":
    grades = sys.argv[1:] or ["exact", "close", "loose"]
    rows = json.loads(harness.shared("measurements/t4-times.json").read_text())["rows"]
    columns = ["model", "settings", "grade", "published, s", "forecast, s", "off by"]
    harness.print_table(columns, (_table_row(row) for row in rows if row["grade"] in grades))
