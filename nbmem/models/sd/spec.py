"""The catalog's entry for Stable Diffusion 1.5, and what SDXL shares with it."""

from dataclasses import replace
from typing import Any

from nbmem import settings as parse
from nbmem.data.kinds import Kind
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.single_file import tensors_in
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting

# Where a single file keeps each network.
UNET_PREFIX = "model.diffusion_model."
VAE_PREFIX = "first_stage_model."
CLIP_PREFIX = "cond_stage_model.transformer."

WINDOW_TOKENS = 75  # How much of a caption CLIP reads at once.
MOST_CAPTION_TOKENS = 20 * WINDOW_TOKENS
VAE_PARAMETERS = 83_653_863
SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
SPLITS = {"attention": ("*.attentions.*",), "cross-attention": ("*.attn2.*",), "up": ("up_blocks.*",)}


def _parse_caption_tokens(value: Any) -> str:
    count = parse.count(value)
    if count % WINDOW_TOKENS or count > MOST_CAPTION_TOKENS:
        raise ValueError(f"another multiple of {WINDOW_TOKENS} up to {MOST_CAPTION_TOKENS}")
    return str(count)


def unet_options(resolution: str) -> dict[str, Setting]:
    """Return the options of Stable Diffusion 1.5 and SDXL."""
    return options.picture_options(resolution, caption_dropout=0.0) | {
        "min_snr": options.MIN_SNR,
        "caption_tokens": Setting(
            "auto",
            "The longest caption, which CLIP reads 75 tokens at a time. auto follows the captions.",
            _parse_caption_tokens,
            ("auto", "75", "150", "225"),
        ),
        "prediction_type": Setting(
            "auto",
            "What the UNet predicts. auto is what the model states.",
            choices=("auto", "epsilon", "v_prediction"),
        ),
    }


def file_opener(model: ModelSpec, encoder_prefixes: tuple[str, ...], *, is_sdxl: bool) -> diffusion.FileOpener:
    """Return a `FamilySpec.open_file` for all-in-one checkpoints. Only configs and tokenizers come from elsewhere."""

    def open_file(source: Source) -> Source | None:
        assert source.file
        tensors = tensors_in(source.file)
        first_layer = f"{UNET_PREFIX}input_blocks.0.0.weight"
        embeds_sizes = f"{UNET_PREFIX}label_emb.0.0.weight" in tensors  # Only SDXL is told a picture's sizes.
        if first_layer not in tensors or embeds_sizes != is_sdxl:
            return None
        header = tensors[first_layer]
        if not header:
            raise InputError(f"{source.name} is a pickled checkpoint. Use its .safetensors version.")
        dtype, shape = header
        if shape[1:2] != [4] or "F8" in dtype:
            raise InputError(
                f"{source.name} is an inpainting model, or in fp8. Use a text-to-image one in 16 or 32 bits."
            )
        if any(name.startswith("edm_") for name in tensors):
            raise InputError(
                f"{source.name} was trained on EDM's noise schedule, as Playground v2.5 and CosXL were, which nbmem "
                "cannot train. Use a model with Stable Diffusion's own schedule."
            )
        for prefix in (VAE_PREFIX, *encoder_prefixes):
            if not any(name.startswith(prefix) for name in tensors):
                raise InputError(  # Each prefix ends in a dot, which also ends the sentence.
                    f"{source.name} has nothing under {prefix} Use a checkpoint with its VAE and text encoders."
                )
        return diffusion.with_rest_of_pipeline(source, replace(model, download_bytes=0))

    return open_file


_MODEL = ModelSpec(
    name="sd-1.5",
    hub_id="stable-diffusion-v1-5/stable-diffusion-v1-5",
    parameters=859_520_964,
    download_bytes=2 * (859_520_964 + configs.CLIP_L_PARAMETERS) + 4 * VAE_PARAMETERS,
    licence="CreativeML OpenRAIL-M",
    configs=configs.pipeline_configs(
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
        text_encoder=configs.CLIP_L,
        tokenizer="CLIPTokenizer",
        vae=configs.vae_config(),
        safety_checker=None,
        feature_extractor=None,
        scheduler={"_class_name": "PNDMScheduler", **SCHEDULE, "skip_prk_steps": True, "clip_sample": False},
    ),
)

SPEC = FamilySpec(
    name="sd",
    title="Stable Diffusion 1.5",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws from a prompt",
    data_help=diffusion.PICTURES_HELP,
    read_data=diffusion.read_pictures,
    recognises=diffusion.is_pipeline("StableDiffusionPipeline"),
    models=(_MODEL,),
    open_file=file_opener(_MODEL, (CLIP_PREFIX,), is_sdxl=False),
    batch_size=2,
    lr=5e-6,
    epochs=40,
    max_steps=2000,
    options=unet_options("512"),
    check_options=options.check_picture_options,
    splits=SPLITS,
)
