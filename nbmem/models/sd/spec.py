"""Stable Diffusion 1.5, and what SDXL shares with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.single_file import tensors_in
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting

UNET, VAE = "model.diffusion_model.", "first_stage_model."
CLIP_PARAMETERS, VAE_PARAMETERS = 123_060_480, 83_653_863
CLIP_TOKENS = {"max_position_embeddings": 77, "vocab_size": 49408, "bos_token_id": 0, "eos_token_id": 2}
CLIP = diffusion.encoder_config("CLIPTextModel", "clip_text_model", width=768, heads=12, layers=12) | CLIP_TOKENS
SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
SPLITS = {"attention": ("*.attentions.*",), "cross-attention": ("*.attn2.*",), "up": ("up_blocks.*",)}


def options(resolution: str) -> dict[str, Setting]:
    return diffusion.picture_options(resolution, caption_dropout=0.0) | {
        "min_snr": diffusion.MIN_SNR,
        "caption_tokens": Setting(
            "75", "The longest caption. CLIP reads it 75 tokens at a time.", choices=("75", "150", "225")
        ),
        "prediction_type": Setting(
            "auto",
            "What the UNet predicts, where a file lacks its marker.",
            choices=("auto", "epsilon", "v_prediction"),
        ),
    }


def file_opener(model: ModelSpec, encoders: tuple[str, ...], is_own: Callable[[dict[str, Any]], bool]) -> Callable:
    """The file has every weight. Configs and tokenizers are of the pipeline that it lies in, or of the released one."""

    def open_file(source: Source) -> Source | None:
        assert source.file
        tensors = tensors_in(source.file)
        if (first := f"{UNET}input_blocks.0.0.weight") not in tensors or not is_own(tensors):
            return None
        if not (header := tensors[first]):
            raise InputError(f"{source.name} is a pickled checkpoint. Use its .safetensors version.")
        if header[1][1:2] != [4] or "F8" in header[0]:
            raise InputError(
                f"{source.name} is an inpainting model, or in fp8. Use a text-to-image one in 16 or 32 bits."
            )
        for prefix in (VAE, *encoders):
            if not any(name.startswith(prefix) for name in tensors):
                raise InputError(
                    f"{source.name} has nothing under {prefix} Use a checkpoint with its VAE and text encoders."
                )
        is_pipeline = diffusion.is_pipeline(model.configs[diffusion.INDEX]["_class_name"])
        if is_pipeline(beside := replace(source, folder=source.file.parent)):
            return beside
        return replace(source, hub_id=model.hub_id, entry=replace(model, download_bytes=0))

    return open_file


_MODEL = ModelSpec(
    name="sd-1.5",
    hub_id="stable-diffusion-v1-5/stable-diffusion-v1-5",
    parameters=859_520_964,
    download_bytes=2 * (859_520_964 + CLIP_PARAMETERS) + 4 * VAE_PARAMETERS,
    licence="CreativeML OpenRAIL-M",
    configs=diffusion.pipeline_configs(
        "StableDiffusionPipeline",
        unet={
            "_class_name": "UNet2DConditionModel",
            "block_out_channels": [320, 640, 1280, 1280],
            "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
            "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
            "attention_head_dim": 8,
            "cross_attention_dim": 768,
            "sample_size": 64,
        },
        text_encoder=CLIP,
        tokenizer="CLIPTokenizer",
        vae=diffusion.vae_config(),
        safety_checker=None,
        feature_extractor=None,
        scheduler={"_class_name": "PNDMScheduler", **SCHEDULE, "skip_prk_steps": True, "clip_sample": False},
    ),
)
ENCODER = "cond_stage_model.transformer."

SPEC = FamilySpec(
    name="sd",
    title="Stable Diffusion 1.5",
    data_help=diffusion.PICTURES_HELP,
    read_data=diffusion.read_pictures,
    recognises=diffusion.is_pipeline("StableDiffusionPipeline"),
    models=(_MODEL,),
    open_file=file_opener(_MODEL, (ENCODER,), lambda tensors: f"{UNET}label_emb.0.0.weight" not in tensors),
    batch_size=2,
    lr=5e-6,
    epochs=40,
    max_steps=2000,
    options=options("512"),
    check_options=diffusion.check_picture_options,
    splits=SPLITS,
)
