"""The catalog's entry for HunyuanDiT v1.2."""

from nbmem import settings as parse
from nbmem.data.kinds import Kind
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting

_PARAMETERS = 1_499_952_032
_T5_PARAMETERS = 1_669_958_656
_FROZEN_PARAMETERS = 352_035_840 + _T5_PARAMETERS + 83_653_863  # BERT, mT5 and the VAE.
_CONFIGS = configs.pipeline_configs(
    "HunyuanDiTPipeline",
    transformer={
        "_class_name": "HunyuanDiT2DModel",
        "num_layers": 40,
        "num_attention_heads": 16,
        "attention_head_dim": 88,
        "hidden_size": 1408,
        "mlp_ratio": 4.3637,
        "in_channels": 4,
        "patch_size": 2,
        "sample_size": 128,
        "cross_attention_dim": 1024,
        "cross_attention_dim_t5": 2048,
        "pooled_projection_dim": 1024,
        "text_len": 77,
        "text_len_t5": 256,
        "use_style_cond_and_image_meta_size": False,
    },
    text_encoder=configs.encoder_config("BertModel", "bert", width=1024, heads=16, layers=24) | {"vocab_size": 47020},
    text_encoder_2=configs.t5_config(width=2048, vocab_size=250112),
    tokenizer="BertTokenizer",
    tokenizer_2="T5Tokenizer",
    vae=configs.vae_config(scaling_factor=0.13025, force_upcast=False),
    scheduler={
        "_class_name": "DDPMScheduler",
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.018,
        "prediction_type": "v_prediction",
        "clip_sample": False,
        "steps_offset": 1,
    },
    feature_extractor=None,
    safety_checker=None,
)

SPEC = FamilySpec(
    name="hunyuandit",
    title="HunyuanDiT",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws from a Chinese or English prompt",
    data_help=f"{diffusion.PICTURES_HELP} Captions may be Chinese or English.",
    read_data=diffusion.read_pictures,
    recognises=diffusion.is_pipeline("HunyuanDiTPipeline"),
    models=(
        ModelSpec(
            name="hunyuandit-v1.2",
            hub_id="Tencent-Hunyuan/HunyuanDiT-v1.2-Diffusers",
            parameters=_PARAMETERS,
            download_bytes=4 * (_PARAMETERS + _FROZEN_PARAMETERS),
            licence="Tencent Hunyuan Community License. It does not apply in the European Union.",
            configs=_CONFIGS,
        ),
    ),
    batch_size=1,
    lr=1e-5,
    epochs=40,
    max_steps=2000,
    options=options.picture_options(resolution="1024", caption_dropout=0.1)
    | {
        "min_snr": options.MIN_SNR,
        "t5": Setting(
            True, "Use T5. Off saves a 6 GiB download, but the model never learnt to do without.", parse.boolean
        ),
    },
    check_options=options.check_picture_options,
    splits={"attention": ("*.attn1.*", "*.attn2.*")},
    spared_download_bytes=lambda values: 0 if values["t5"] else 4 * _T5_PARAMETERS,
)
