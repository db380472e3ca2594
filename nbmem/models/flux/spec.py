"""FLUX.1 dev and schnell."""

from dataclasses import replace
from typing import Any

from nbmem import settings as parse
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.flux import layout
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting

VAE_PARAMETERS = 83_819_683
VAE = diffusion.vae_config(
    latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False
)
_FROZEN_PARAMETERS = (
    4_762_310_656 + 123_060_480 + VAE_PARAMETERS
)  # T5, CLIP and the VAE. Everything is released in bf16.
_DOUBLE_PARAMETERS, _SINGLE_PARAMETERS = 339_831_296, 141_591_808  # Of one block.


def _configs(dev: bool) -> dict[str, Any]:
    return diffusion.pipeline_configs(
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
        text_encoder=diffusion.encoder_config("CLIPTextModel", "clip_text_model", width=768, heads=12, layers=12)
        | {"max_position_embeddings": 77, "vocab_size": 49408, "bos_token_id": 0, "eos_token_id": 2},
        text_encoder_2=diffusion.t5_config(width=4096, vocab_size=32128),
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
        licence=f"{licence}. Gated: accept its terms on the hub.",
        configs=_configs(dev=version == "dev"),
    )


_DEV = _model("dev", 11_901_408_320, "FLUX.1 [dev] Non-Commercial License")
_SCHNELL = _model("schnell", 11_891_178_560, "Apache-2.0")
_is_flux = diffusion.is_pipeline("FluxPipeline")


def _open_file(source: Source) -> Source | None:
    """The file is the transformer. The rest is of the pipeline in whose folder it lies, or else of the released one."""
    if source.file and source.file.suffix.lower() == ".gguf":
        raise InputError(f"{source.name} is a GGUF file, which is for inference. Use the model's safetensors file.")
    if not source.file or not layout.holds_flux(source.file):
        return None
    found = layout.architecture(source.file)
    if _is_flux(beside := replace(source, folder=source.file.parent)):
        return beside
    base = _DEV if found["guidance_embeds"] else _SCHNELL
    config = base.configs[diffusion.config_file("transformer")]
    pruned = (config["num_layers"] - found["num_layers"]) * _DOUBLE_PARAMETERS
    pruned += (config["num_single_layers"] - found["num_single_layers"]) * _SINGLE_PARAMETERS
    entry = replace(base, parameters=base.parameters - pruned, download_bytes=2 * _FROZEN_PARAMETERS)
    return replace(source, hub_id=base.hub_id, entry=entry)


SPEC = FamilySpec(
    name="flux",
    title="Flux",
    data_help=diffusion.PICTURES_HELP,
    read_data=diffusion.read_pictures,
    recognises=_is_flux,
    models=(_DEV, _SCHNELL),
    open_file=_open_file,
    batch_size=1,
    lr=1e-5,
    epochs=40,
    max_steps=500,
    options=diffusion.flow_options(resolution="512", caption_dropout=0.0, shift=1.0)
    | {
        "guidance": Setting("auto", "The guidance input in training; auto is 1.", parse.non_negative, ("auto",)),
        "text_tokens": diffusion.text_tokens("auto"),
    },
    check_options=diffusion.check_picture_options,
    splits={
        "attention": ("*.attn.*",),
        "double": ("transformer_blocks.*",),
        "single": ("single_transformer_blocks.*",),
    },
)
