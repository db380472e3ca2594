"""The catalog's entry for Z-Image, the base model. Turbo has the same shapes."""

from nbmem.data.kinds import Kind
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.flux import spec as flux
from nbmem.models.single_file import Layout, in_blocks
from nbmem.models.source import ModelSpec

_PARAMETERS = 6_154_908_736

# Each layer of the original layout, and diffusers' layers whose rows make it up. The other layers keep their names.
_ATTENTION = {
    "attention.qkv": ["attention.to_q", "attention.to_k", "attention.to_v"],
    "attention.out": ["attention.to_out.0"],
    "attention.q_norm": ["attention.norm_q"],
    "attention.k_norm": ["attention.norm_k"],
}
LAYOUT = Layout(
    layers={
        "x_embedder": ["all_x_embedder.2-1"],
        "final_layer.linear": ["all_final_layer.2-1.linear"],
        "final_layer.adaLN_modulation.1": ["all_final_layer.2-1.adaLN_modulation.1"],
    }
    | in_blocks("noise_refiner", "noise_refiner", _ATTENTION)
    | in_blocks("context_refiner", "context_refiner", _ATTENTION)
    | in_blocks("layers", "layers", _ATTENTION),
    anchor="x_embedder",
)

_MODEL = ModelSpec(
    name="z-image",
    hub_id="Tongyi-MAI/Z-Image",
    parameters=_PARAMETERS,
    download_bytes=2 * (_PARAMETERS + configs.QWEN3_4B_PARAMETERS + flux.VAE_PARAMETERS),
    licence="Apache-2.0",
    configs=configs.pipeline_configs(
        "ZImagePipeline",
        transformer={
            "_class_name": "ZImageTransformer2DModel",
            "dim": 3840,
            "n_layers": 30,
            "n_refiner_layers": 2,
            "n_heads": 30,
            "n_kv_heads": 30,
            "in_channels": 16,
            "cap_feat_dim": 2560,
            "axes_dims": [32, 48, 48],
            "axes_lens": [1536, 512, 512],
        },
        text_encoder={"_class_name": "Qwen3Model", **configs.QWEN3_4B},
        tokenizer="Qwen2Tokenizer",
        vae=flux.VAE,
        scheduler={"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 6.0},
    ),
)

SPEC = FamilySpec(
    name="zimage",
    title="Z-Image",
    learns_from=Kind.PICTURES,
    loading_code=diffusion.LOADING_CODE,
    purpose="draws from a prompt",
    data_help=diffusion.PICTURES_HELP,
    read_data=diffusion.read_pictures,
    recognises=diffusion.is_pipeline("ZImagePipeline"),
    models=(_MODEL,),
    open_file=diffusion.transformer_opener(_MODEL, LAYOUT, mark="noise_refiner", transformer_bytes=2 * _PARAMETERS),
    batch_size=1,
    lr=1e-5,
    epochs=40,
    max_steps=1000,
    options=options.flow_options(resolution="1024", caption_dropout=0.05, shift=3.0),
    check_options=options.check_picture_options,
    splits={"attention": ("*.attention.*",), "layers": ("layers.*",)},
)
