"""The catalog's entry for FLUX.2 klein 4B, the base model. The distilled one has the same shapes."""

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
from nbmem.models.flux.layout import JOINT_ATTENTION
from nbmem.models.single_file import Layout, in_blocks
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting, Trait

MOST_TEXT_TOKENS = 1024
_PARAMETERS = 3_875_544_576
_VAE_PARAMETERS = 84_046_115

# Each layer of the original layout, and diffusers' layers whose rows make it up.
_FEED_FORWARD = {
    "img_mlp.0": ["ff.linear_in"],
    "img_mlp.2": ["ff.linear_out"],
    "txt_mlp.0": ["ff_context.linear_in"],
    "txt_mlp.2": ["ff_context.linear_out"],
}
_SINGLE_BLOCK = {
    "linear1": ["attn.to_qkv_mlp_proj"],
    "linear2": ["attn.to_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}
LAYOUT = Layout(
    layers={
        "img_in": ["x_embedder"],
        "txt_in": ["context_embedder"],
        "time_in.in_layer": ["time_guidance_embed.timestep_embedder.linear_1"],
        "time_in.out_layer": ["time_guidance_embed.timestep_embedder.linear_2"],
        "double_stream_modulation_img.lin": ["double_stream_modulation_img.linear"],
        "double_stream_modulation_txt.lin": ["double_stream_modulation_txt.linear"],
        "single_stream_modulation.lin": ["single_stream_modulation.linear"],
        "final_layer.linear": ["proj_out"],
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    }
    | in_blocks("double_blocks", "transformer_blocks", JOINT_ATTENTION | _FEED_FORWARD)
    | in_blocks("single_blocks", "single_transformer_blocks", _SINGLE_BLOCK),
    anchor="single_stream_modulation.lin",
    swapped=("final_layer.adaLN_modulation.1",),
    scales=("query_norm", "key_norm"),
)

_MODEL = ModelSpec(
    name="flux.2-klein-4b",
    hub_id="black-forest-labs/FLUX.2-klein-base-4B",
    parameters=_PARAMETERS,
    download_bytes=2 * (_PARAMETERS + configs.QWEN3_4B_PARAMETERS + _VAE_PARAMETERS),
    licence="Apache-2.0",
    configs=configs.pipeline_configs(
        "Flux2KleinPipeline",
        transformer={
            "_class_name": "Flux2Transformer2DModel",
            "num_layers": 5,
            "num_single_layers": 20,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "in_channels": 128,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        },
        text_encoder={"_class_name": "Qwen3ForCausalLM", **configs.QWEN3_4B},
        tokenizer="Qwen2TokenizerFast",
        vae=configs.vae_config("AutoencoderKLFlux2", latent_channels=32, batch_norm_eps=1e-4),
        scheduler={"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0, "use_dynamic_shifting": True},
    ),
)

_CONTROL = Setting(
    None,
    "To learn an edit: the folder of the pictures before it, each named as the one after it in the data.",
    parse.text,
    traits=Trait.FROZEN | Trait.DATA | Trait.PATH | Trait.COMMON,
)


def _read_pictures_or_edits(data: DataSource, values: Mapping[str, Any]) -> Listing:
    from nbmem.data.images import read_images, read_images_or_edits

    read = functools.partial(read_images_or_edits, control=values["control"])
    return diffusion.read_pictures(data, values, read=read, read_prior=read_images)


SPEC = FamilySpec(
    name="klein",
    title="FLUX.2 klein",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws or edits from a prompt",
    data_help=f"{diffusion.PICTURES_HELP} For an edit, `control` has the pictures before it.",
    read_data=_read_pictures_or_edits,
    recognises=diffusion.is_pipeline("Flux2KleinPipeline"),
    models=(_MODEL,),
    open_file=diffusion.transformer_opener(
        _MODEL, LAYOUT, mark="single_stream_modulation", transformer_bytes=2 * _PARAMETERS
    ),
    batch_size=1,
    lr=1e-5,
    epochs=40,
    max_steps=1000,
    options=options.flow_options(resolution="1024", caption_dropout=0.05, shift=3.0)
    | {"text_tokens": options.text_tokens_option(MOST_TEXT_TOKENS), "control": _CONTROL},
    check_options=options.check_picture_options,
    splits={
        "attention": ("*.attn.*",),
        "double": ("transformer_blocks.*",),
        "single": ("single_transformer_blocks.*",),
    },
)
