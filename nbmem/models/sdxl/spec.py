"""The catalog's entry for Stable Diffusion XL. Illustrious, Pony and NoobAI are single files of it."""

from nbmem.data.kinds import Kind
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.sd import spec as sd
from nbmem.models.source import ModelSpec

# Where a single file keeps the two text encoders.
CLIP_PREFIX = "conditioner.embedders.0.transformer."
OPEN_CLIP_PREFIX = "conditioner.embedders.1.model."
_UNET_PARAMETERS = 2_567_463_684
_OPEN_CLIP_PARAMETERS = 694_659_840

_MODEL = ModelSpec(
    name="sdxl",
    hub_id="stabilityai/stable-diffusion-xl-base-1.0",
    parameters=_UNET_PARAMETERS,
    download_bytes=2 * (_UNET_PARAMETERS + configs.CLIP_L_PARAMETERS + _OPEN_CLIP_PARAMETERS) + 4 * sd.VAE_PARAMETERS,
    licence="CreativeML Open RAIL++-M",
    configs=configs.pipeline_configs(
        "StableDiffusionXLPipeline",
        unet={
            "_class_name": "UNet2DConditionModel",
            "block_out_channels": [320, 640, 1280],
            "down_block_types": ["DownBlock2D"] + ["CrossAttnDownBlock2D"] * 2,
            "up_block_types": ["CrossAttnUpBlock2D"] * 2 + ["UpBlock2D"],
            "attention_head_dim": [5, 10, 20],
            "transformer_layers_per_block": [1, 2, 10],
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
            "sample_size": 128,
        },
        text_encoder=configs.CLIP_L,
        text_encoder_2=configs.clip_text_config("CLIPTextModelWithProjection", width=1280, heads=20, layers=32)
        | {"hidden_act": "gelu", "projection_dim": 1280},
        tokenizer="CLIPTokenizer",
        tokenizer_2="CLIPTokenizer",
        vae=configs.vae_config(scaling_factor=0.13025),
        scheduler={"_class_name": "EulerDiscreteScheduler", **sd.SCHEDULE, "timestep_spacing": "leading"},
    ),
)

SPEC = FamilySpec(
    name="sdxl",
    title="SDXL",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws from a prompt",
    data_help=diffusion.PICTURES_HELP,
    read_data=diffusion.read_pictures,
    recognises=diffusion.is_pipeline("StableDiffusionXLPipeline"),
    models=(_MODEL,),
    open_file=sd.file_opener(_MODEL, (CLIP_PREFIX, OPEN_CLIP_PREFIX), is_sdxl=True),
    batch_size=1,
    lr=3e-6,
    epochs=40,
    max_steps=2000,
    options=sd.unet_options("1024"),
    check_options=options.check_picture_options,
    splits=sd.SPLITS,
)
