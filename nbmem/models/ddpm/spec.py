"""The catalog's entry for unconditional diffusion models: a diffusers UNet2DModel and its noise schedule."""

import itertools
from typing import Any

from nbmem import settings
from nbmem.data.images import read_images
from nbmem.data.kinds import Kind
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting, Trait


def folder_of(source: Source, component: str) -> str:
    """Return the folder of a component's files, with its slash. The first such pipelines had every file at the top."""
    if source.entry or not source.config("unet/config.json"):
        return ""
    return f"{component}/"


def unet_config(source: Source) -> dict[str, Any]:
    return source.config(f"{folder_of(source, 'unet')}config.json")


def _recognises(source: Source) -> bool:
    config = unet_config(source)
    is_conditional = config.get("num_class_embeds") or config.get("class_embed_type")
    is_on_rgb_pixels = config.get("in_channels") == config.get("out_channels") == 3
    return config.get("_class_name") == "UNet2DModel" and is_on_rgb_pixels and not is_conditional


def _parameter_names(source: Source) -> list[str]:
    """Return every name that a parameter of this UNet may have, and some that none has."""
    config = unet_config(source)
    resnet = ["norm1", "conv1", "time_emb_proj", "norm2", "conv2", "conv_shortcut"]
    layers_by_list = {
        "attentions": ["group_norm", "to_q", "to_k", "to_v", "to_out.0"],
        "resnets": resnet,
        "downsamplers": ["conv", *resnet],
        "upsamplers": ["conv", *resnet],
    }
    stages = [f"{way}_blocks.{index}" for way in ("down", "up") for index in range(len(config["block_out_channels"]))]
    layers = ["conv_in", "time_embedding.linear_1", "time_embedding.linear_2", "time_proj", "conv_norm_out", "conv_out"]
    for stage, index in itertools.product([*stages, "mid_block"], range(config.get("layers_per_block", 2) + 1)):
        for list_name, inner_layers in layers_by_list.items():
            layers += [f"{stage}.{list_name}.{index}.{inner}" for inner in inner_layers]
    return [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]


_CIFAR10 = {
    "config.json": {
        "_class_name": "UNet2DModel",
        "sample_size": 32,
        "in_channels": 3,
        "out_channels": 3,
        "block_out_channels": [128, 256, 256, 256],
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
        "attention_head_dim": None,
        "downsample_padding": 0,
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "norm_eps": 1e-6,
    },
    "scheduler_config.json": {"_class_name": "DDPMScheduler", "variance_type": "fixed_large"},
}

SPEC = FamilySpec(
    name="ddpm",
    title="Unconditional diffusion",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws tiny pictures, with no prompt",
    data_help="It is a folder of images.",
    tried_on="Any seed, such as 7, or nothing",
    read_data=lambda data, _options: read_images(data, captions=False),
    recognises=_recognises,
    models=(ModelSpec("ddpm-cifar10", "google/ddpm-cifar10-32", 35_746_307, 143_000_000, "Apache-2.0", _CIFAR10),),
    batch_size=8,
    lr=2e-5,
    epochs=20,
    options={
        "resolution": Setting(
            None,
            "The size of the images. By default the model's own.",
            settings.resolution,
            traits=Trait.FROZEN | Trait.COMMON,
        )
    },
    splits={"decoder": ("up_blocks", "conv_norm_out", "conv_out"), "attention": ("*.attentions",)},
    parameter_names=_parameter_names,
)
