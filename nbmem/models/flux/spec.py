"""The catalog's entries for FLUX.1 dev and schnell."""

from dataclasses import replace
from typing import Any

from nbmem import settings as parse
from nbmem.data.kinds import Kind
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.flux import layout
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting

MOST_TEXT_TOKENS = 512  # The stock pipeline refuses more.
VAE_PARAMETERS = 83_819_683
VAE = configs.vae_config(
    latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False
)
# T5, CLIP and the VAE. Everything is released in bf16, so the download has 2 bytes for each parameter.
_FROZEN_PARAMETERS = 4_762_310_656 + configs.CLIP_L_PARAMETERS + VAE_PARAMETERS
_DOUBLE_BLOCK_PARAMETERS = 339_831_296
_SINGLE_BLOCK_PARAMETERS = 141_591_808


def _configs(dev: bool) -> dict[str, Any]:
    return configs.pipeline_configs(
        "FluxPipeline",
        transformer={
            "_class_name": "FluxTransformer2DModel",
            "num_layers": 19,
            "num_single_layers": 38,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "in_channels": 64,
            "joint_attention_dim": 4096,
            "pooled_projection_dim": 768,
            "guidance_embeds": dev,
        },
        text_encoder=configs.CLIP_L,
        text_encoder_2=configs.t5_config(width=4096, vocab_size=32128),
        tokenizer="CLIPTokenizer",
        tokenizer_2="T5TokenizerFast",
        vae=VAE,
        scheduler={
            "_class_name": "FlowMatchEulerDiscreteScheduler",
            "shift": 3.0 if dev else 1.0,
            "use_dynamic_shifting": dev,
        },
    )


def _model(version: str, parameters: int, licence: str) -> ModelSpec:
    return ModelSpec(
        name=f"flux.1-{version}",
        hub_id=f"black-forest-labs/FLUX.1-{version}",
        parameters=parameters,
        download_bytes=2 * (parameters + _FROZEN_PARAMETERS),
        licence=f"{licence}. Gated: accept its terms on the Hub.",
        configs=_configs(dev=version == "dev"),
    )


_DEV = _model("dev", 11_901_408_320, "FLUX.1 [dev] Non-Commercial License")
_SCHNELL = _model("schnell", 11_891_178_560, "Apache-2.0")


def _open_file(source: Source) -> Source | None:
    """Complete a file that holds Flux's transformer with dev's or schnell's other parts. Return None for any other."""
    assert source.file
    if source.file.suffix.lower() == ".gguf":
        raise InputError(f"{source.name} is a GGUF file, which is for inference. Use the model's safetensors file.")
    if not layout.holds_flux(source.file):
        return None
    found = layout.architecture(source.file)
    released = _DEV if found["guidance_embeds"] else _SCHNELL
    config = released.configs[configs.config_file("transformer")]
    pruned = (config["num_layers"] - found["num_layers"]) * _DOUBLE_BLOCK_PARAMETERS
    pruned += (config["num_single_layers"] - found["num_single_layers"]) * _SINGLE_BLOCK_PARAMETERS
    entry = replace(released, parameters=released.parameters - pruned, download_bytes=2 * _FROZEN_PARAMETERS)
    return diffusion.with_rest_of_pipeline(source, entry)


SPEC = FamilySpec(
    name="flux",
    title="Flux",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws from a prompt",
    data_help=diffusion.PICTURES_HELP,
    read_data=diffusion.read_pictures,
    recognises=diffusion.is_pipeline("FluxPipeline"),
    models=(_DEV, _SCHNELL),
    open_file=_open_file,
    batch_size=1,
    lr=1e-5,
    epochs=40,
    max_steps=500,
    options=options.flow_options(resolution="512", caption_dropout=0.0, shift=1.0)
    | {
        "guidance": Setting("auto", "The guidance input in training; auto is 1.", parse.non_negative, ("auto",)),
        "text_tokens": options.text_tokens_option(MOST_TEXT_TOKENS),
    },
    check_options=options.check_picture_options,
    splits={
        "attention": ("*.attn.*",),
        "double": ("transformer_blocks.*",),
        "single": ("single_transformer_blocks.*",),
    },
)
