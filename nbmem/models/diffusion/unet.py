"""The blocks of diffusers' UNets, and where those stand in Stability's original layout, which ComfyUI loads."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

_INSIDE_A_STAGE = re.compile(
    r"(?P<side>down|mid|up)_blocks?\.(?P<stage>\d*)\.?"
    r"(?P<kind>resnets|attentions|downsamplers|upsamplers)\.(?P<index>\d+)\.(?P<rest>.+)"
)


def unet_stages(unet: Any) -> list[Any]:
    """Return the stages on the way down, the middle one, and those on the way up."""
    return [stage for stage in (*unet.down_blocks, unet.mid_block, *unet.up_blocks) if stage is not None]


def unet_blocks(unet: Any) -> list[nn.Module]:
    """Return the residual and attention blocks, in order. Whole stages differ too much in size to serve as blocks."""
    blocks: list[nn.Module] = []
    for stage in unet_stages(unet):
        for pair in itertools.zip_longest(stage.resnets, getattr(stage, "attentions", ())):
            blocks += [block for block in pair if block is not None]
    return blocks


def original_place(name: str, config: Mapping[str, Any]) -> tuple[str, str] | None:
    """Split a name inside a stage into the original name of its block and the rest. Return None for any other name.

    The original layout has no stages. It numbers its levels straight through, and a level lists a residual block (0),
    then any attention block (1), then any upsampler. The input convolution and each downsampler are levels too.
    """
    found = _INSIDE_A_STAGE.fullmatch(name)
    if not found:
        return None
    index = int(found["index"])
    position = 1 if found["kind"] == "attentions" else 0
    if found["side"] == "mid":
        return f"middle_block.{2 * index + position}", found["rest"]

    stage = int(found["stage"])
    levels_per_stage = config.get("layers_per_block", 2) + 1
    first_level = levels_per_stage * stage
    if found["kind"] == "downsamplers":
        return f"input_blocks.{first_level + levels_per_stage}.0", found["rest"].replace("conv", "op")
    if found["kind"] == "upsamplers":
        position = 2 if "Attn" in config["up_block_types"][stage] else 1
        return f"output_blocks.{first_level + levels_per_stage - 1}.{position}", found["rest"]
    if found["side"] == "down":
        return f"input_blocks.{1 + first_level + index}.{position}", found["rest"]
    return f"output_blocks.{first_level + index}.{position}", found["rest"]
