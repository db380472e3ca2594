"""diffusers' UNets: their blocks, and where those are in Stability's original layout, which ComfyUI loads."""

import itertools
import re
from typing import Any

from torch import nn


def unet_stages(unet: Any) -> list[Any]:
    return [stage for stage in (*unet.down_blocks, unet.mid_block, *unet.up_blocks) if stage is not None]


def unet_blocks(unet: Any) -> list[nn.Module]:
    """Residual and attention blocks, as they alternate. Whole stages are too uneven in size to be the unit."""
    pairs = (itertools.zip_longest(stage.resnets, getattr(stage, "attentions", ())) for stage in unet_stages(unet))
    return [block for pair in itertools.chain(*pairs) for block in pair if block is not None]


def original_place(name: str, config: dict[str, Any]) -> tuple[str, str] | None:
    """For a name inside a stage: the original name of its block, and the rest. Those are numbered straight through."""
    pattern = r"(down|mid|up)_blocks?\.(\d*)\.?(resnets|attentions|downsamplers|upsamplers)\.(\d+)\.(.+)"
    if not (found := re.fullmatch(pattern, name)):
        return None
    side, stage, kind, index, inner = found.groups()
    is_attention, per_stage = int(kind == "attentions"), config.get("layers_per_block", 2) + 1
    if side == "mid":
        return f"middle_block.{2 * int(index) + is_attention}", inner
    first = per_stage * int(stage)
    if kind == "downsamplers":
        return f"input_blocks.{first + per_stage}.0", inner.replace("conv", "op")
    if kind == "upsamplers":
        return f"output_blocks.{first + per_stage - 1}.{1 + ('Attn' in config['up_block_types'][int(stage)])}", inner
    number = first + int(index) + (side == "down")
    return f"{'input' if side == 'down' else 'output'}_blocks.{number}.{is_attention}", inner
