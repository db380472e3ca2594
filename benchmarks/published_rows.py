"""The published GPU measurements: which are kept aside, what is assumed where one is silent, and what is not run."""

import json
import math
from typing import Any

from benchmarks.harness import shared

Row = dict[str, Any]

_LORA = {"rank": 4, "targets": ["to_k", "to_q", "to_v", "to_out.0"], "dtype": "float32"}
_BF16 = {"weight_dtype": "bfloat16"}
_MIXED = {"weight_dtype": "float32", "autocast_dtype": "float16"}
_LIGHTEST = {"batch_size": 1, "optimizer": "adafactor", "checkpointing": True}

# By the start of a row's id. These fill gaps and never overrule a source. An out-of-memory report gets the lightest
# common setting, so that a gap cannot help the forecast to agree with it.
_ASSUMED: dict[str, Row] = {
    "llama3b-torchtune": {"attention": "sdpa"},
    "cogvideox2b": _BF16,
    "cogvideox5b-lora": {"lora": _LORA},
    "hunyuanvideo-full": {"gpu": "80GB card"},
    "svd": _MIXED | {"frames": 25, "trainable": "temporal_transformer_blocks"},
    "svd-16gb": {"resolution": [320, 512], "checkpointing": True},
    "svd-xt": _LIGHTEST,
    "flux1": _BF16 | _LIGHTEST | {"resolution": [512, 512], "text_tokens": 512},
    "flux1-lora": {"lora": _LORA},
    "whisper": {"seq_len": 64, "attention": "sdpa"},
    "whisper-large-24gb": {"optimizer": "adamw", "checkpointing": True},
    "whisper-medium-20gb": {"batch_size": 1},
}
_F5_CLIP_FRAMES = 750

_NOT_RUN = {
    "llama3b-torchtune-ckpt": "compiled, with a chunked loss",
    "ltx-lora": "the figure was reached before the first step",
    "svd-temporal-320x448": "no batch size, frames, precision or optimizer",
    "svd-576x1024": "no split, precision or optimizer",
    "hunyuandit": "no batch size, precision or optimizer, and not diffusers' code",
    "sdxl": "no resolution or checkpointing, and not diffusers' code",
    "whisper-large-v3-vasista": "no batch size",
}


def read_rows() -> list[Row]:
    """Return the rows, each with its model's config as `spec`.

    Every second model is kept `aside` with all its rows, because rows of one model would give each other away.
    """
    data = json.loads(shared("measurements/gpu.json").read_text())
    aside = list(data["configs"])[1::2]
    return [
        _filled(row) | {"spec": data["configs"].get(row["model"]), "aside": row["model"] in aside}
        for row in data["rows"]
    ]


def why_not_run(row: Row) -> str | None:
    """Return why a row cannot be reproduced, or None if it can. Every out-of-memory report is tried."""
    if row["metric"] == "oom":
        return None
    return next((reason for start, reason in _NOT_RUN.items() if row["id"].startswith(start)), None)


def preset(row: Row) -> str:
    """Return a preset with the row's attention kernels. Cards that are not named ran bf16 or flash attention."""
    older = {"V100": "v100", "2060": "2080ti", "Colab": "t4"}
    return next((name for word, name in older.items() if word in (row["gpu"] or "")), "a100")


def _filled(row: Row) -> Row:
    """Return the row with an assumption in each of its gaps."""
    assumed: Row = {}
    for start, gaps in _ASSUMED.items():
        if row["id"].startswith(start):
            assumed |= gaps
    frames = row["input"].get("mel_frames_per_batch")
    if frames:
        assumed["batch_size"] = math.ceil(frames / _F5_CLIP_FRAMES)
    stated = {key: value for key, value in row.items() if value is not None}
    sizes = {key: value for key, value in row["input"].items() if value is not None}
    return row | assumed | stated | {"input": assumed | sizes}
