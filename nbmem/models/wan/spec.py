"""The catalog's entry for Wan 2.1, text to video."""

import functools
from collections.abc import Mapping
from typing import Any

from nbmem import settings as parse
from nbmem.data.examples import Listing
from nbmem.data.kinds import Kind
from nbmem.data.source import DataSource
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.single_file import Layout, in_blocks
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting

FPS = 16  # The rate at which Wan's clips play.
FRAMES_PER_LATENT = 4  # The first frame has a latent of its own, and each further four share one.
MOST_TEXT_TOKENS = 1024
_PARAMETERS = 1_418_996_800
_FROZEN_PARAMETERS = 5_680_910_336 + 126_892_531  # umT5 and the VAE. Everything is released in fp32.

# Each layer of the original layout, and diffusers' layer for it.
_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_BLOCK = {
    **{f"self_attn.{original}": [f"attn1.{layer}"] for original, layer in _ATTENTION.items()},
    **{f"cross_attn.{original}": [f"attn2.{layer}"] for original, layer in _ATTENTION.items()},
    "ffn.0": ["ffn.net.0.proj"],
    "ffn.2": ["ffn.net.2"],
    "norm3": ["norm2"],
    "modulation": ["scale_shift_table"],
}
LAYOUT = Layout(
    layers={
        "head.head": ["proj_out"],
        "head.modulation": ["scale_shift_table"],
        "time_embedding.0": ["condition_embedder.time_embedder.linear_1"],
        "time_embedding.2": ["condition_embedder.time_embedder.linear_2"],
        "text_embedding.0": ["condition_embedder.text_embedder.linear_1"],
        "text_embedding.2": ["condition_embedder.text_embedder.linear_2"],
        "time_projection.1": ["condition_embedder.time_proj"],
    }
    | in_blocks("blocks", "blocks", _BLOCK),
    anchor="time_projection.1",
)

# The statistics of the VAE's 16 channels.
_MEANS = "-.7571 -.7089 -.9113 .1075 -.1745 .9653 -.1517 1.5508 .4134 -.0715 .5517 -.3632 -.1922 -.9497 .2503 -.2921"
_SCALES = (
    "2.8184 1.4541 2.3275 2.6558 1.2196 1.7708 2.6052 2.0743 3.2687 2.1526 2.8652 1.5579 1.6382 1.1253 2.8251 1.916"
)

_MODEL = ModelSpec(
    name="wan2.1-1.3b",
    hub_id="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    parameters=_PARAMETERS,
    download_bytes=4 * (_PARAMETERS + _FROZEN_PARAMETERS),
    licence="Apache-2.0",
    configs=configs.pipeline_configs(
        "WanPipeline",
        transformer={
            "_class_name": "WanTransformer3DModel",
            "num_layers": 30,
            "num_attention_heads": 12,
            "attention_head_dim": 128,
            "ffn_dim": 8960,
            "text_dim": 4096,
        },
        text_encoder=configs.t5_config(width=4096, vocab_size=256_384)
        | {"_class_name": "UMT5EncoderModel", "model_type": "umt5"},
        tokenizer="T5TokenizerFast",
        vae={
            "_class_name": "AutoencoderKLWan",
            "base_dim": 96,
            "dim_mult": [1, 2, 4, 4],
            "z_dim": 16,
            "latents_mean": list(map(float, _MEANS.split())),
            "latents_std": list(map(float, _SCALES.split())),
        },
        scheduler={
            "_class_name": "UniPCMultistepScheduler",
            "prediction_type": "flow_prediction",
            "use_flow_sigmas": True,
            "flow_shift": 3.0,
        },
    ),
)


def _parse_frames(value: Any) -> int:
    count = parse.count(value)
    if count % FRAMES_PER_LATENT != 1:
        raise ValueError("one more than a multiple of 4, such as 17, 33 or 81")
    return count


def _read_clips_and_pictures(data: DataSource, values: Mapping[str, Any]) -> Listing:
    from nbmem.data.video import read_clips_and_pictures

    stride = options.unless_auto(values["frame_stride"], None)
    read = functools.partial(read_clips_and_pictures, frames=values["frames"], stride=stride, target_fps=FPS)
    return diffusion.read_pictures(data, values, read=read)


_STRIDE_HELP = f"Take every Nth frame. auto brings each video nearest to the {FPS} frames a second that Wan plays."

SPEC = FamilySpec(
    name="wan",
    title="Wan",
    learns_from=Kind.VIDEOS,
    loading_code=diffusion.LOADING_CODE,
    purpose="makes a video from a prompt",
    data_help="Videos or pictures, each with its caption in a .txt file of the same name. Or give one `prompt`.",
    read_data=_read_clips_and_pictures,
    recognises=diffusion.is_pipeline("WanPipeline"),
    models=(_MODEL,),
    open_file=diffusion.transformer_opener(
        _MODEL, LAYOUT, mark="patch_embedding.bias", transformer_bytes=4 * _PARAMETERS
    ),
    batch_size=1,
    lr=1e-5,
    epochs=20,
    max_steps=1000,
    options={
        "frames": Setting(33, "Frames in each clip.", _parse_frames, traits=options.CLIP_TRAITS),
        "frame_stride": Setting("auto", _STRIDE_HELP, parse.count, ("auto",), traits=options.CLIP_TRAITS),
        **options.flow_options(resolution="480x832", caption_dropout=0.05, shift=3.0),
        "text_tokens": options.text_tokens_option(MOST_TEXT_TOKENS),
    },
    check_options=options.check_picture_options,
    splits={"attention": ("*.attn1.*", "*.attn2.*"), "cross-attention": ("*.attn2.*",)},
)
