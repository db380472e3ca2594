"""The catalog's entry for Stable Video Diffusion, image to video."""

from collections.abc import Mapping
from typing import Any

from nbmem import settings as parse
from nbmem.data import suffixes
from nbmem.data.examples import Listing
from nbmem.data.kinds import Kind
from nbmem.data.source import DataSource
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion import configs, options
from nbmem.models.diffusion import spec as diffusion
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting

_PARAMETERS = 1_524_623_082
_CONFIGS = configs.pipeline_configs(
    "StableVideoDiffusionPipeline",
    unet={
        "_class_name": "UNetSpatioTemporalConditionModel",
        "block_out_channels": [320, 640, 1280, 1280],
        "num_attention_heads": [5, 10, 20, 20],
        "layers_per_block": 2,
        "cross_attention_dim": 1024,
        "num_frames": 25,
        "sample_size": 96,
    },
    image_encoder=configs.encoder_config(
        "CLIPVisionModelWithProjection", "clip_vision_model", width=1280, heads=16, layers=32
    )
    | {"hidden_act": "gelu", "image_size": 224, "patch_size": 14, "projection_dim": 1024},
    feature_extractor={
        "_class_name": "CLIPImageProcessor",
        "image_processor_type": "CLIPImageProcessor",
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    vae=configs.vae_config("AutoencoderKLTemporalDecoder", scaling_factor=0.18215),
    scheduler={
        "_class_name": "EulerDiscreteScheduler",
        "beta_schedule": "scaled_linear",
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "prediction_type": "v_prediction",
        "sigma_min": 0.002,
        "sigma_max": 700.0,
        "use_karras_sigmas": True,
        "timestep_spacing": "leading",
        "timestep_type": "continuous",
        "steps_offset": 1,
    },
)


def _read_clips(data: DataSource, values: Mapping[str, Any]) -> Listing:
    from nbmem.data.video import read_videos

    return read_videos(data, frames=values["frames"], stride=values["frame_stride"])


def _parse_dropout(value: Any) -> float:
    share = parse.share(value)
    if share > 1 / 3:
        raise ValueError("a share from 0 to 0.33, as three cases each happen that often")
    return share


SPEC = FamilySpec(
    name="svd",
    title="Stable Video Diffusion",
    learns_from=Kind.VIDEOS,
    loading_code=diffusion.LOADING_CODE,
    purpose="sets a picture in motion",
    data_help="Video files, or folders that each hold one video's frames. A long video gives several clips.",
    tried_on="A picture",
    tried_on_files=suffixes.IMAGES,
    read_data=_read_clips,
    recognises=diffusion.is_pipeline("StableVideoDiffusionPipeline"),
    models=(
        ModelSpec(
            name="svd-xt",
            hub_id="stabilityai/stable-video-diffusion-img2vid-xt",
            parameters=_PARAMETERS,
            download_bytes=2 * (_PARAMETERS + 632_076_800) + 4 * 97_742_847,  # The UNet and CLIP in fp16; the VAE.
            licence="Stability AI Community License. Commercial use needs registration, and revenue under $1M a year.",
            configs=_CONFIGS,
        ),
    ),
    batch_size=1,
    lr=1e-5,
    epochs=20,
    max_steps=1000,
    options={
        "frames": Setting(25, "Frames in each clip.", parse.count, traits=options.CLIP_TRAITS),
        "frame_stride": Setting(1, "Take every Nth frame of the video.", parse.count, traits=options.CLIP_TRAITS),
        **options.diffusion_options(resolution="576x1024"),
        "fps": Setting(
            "auto", "The frame rate that the model is told. auto is each clip's own.", parse.count, ("auto",)
        ),
        "motion": Setting(127, "The motion bucket that the model is told. Higher means more movement.", parse.whole),
        "conditioning_dropout": Setting(0.1, "How often the first frame is hidden, for guidance.", _parse_dropout),
    },
    splits={
        "temporal": ("*.temporal_transformer_blocks.*",),
        "spatial": ("*.transformer_blocks.*", "*.spatial_res_block.*"),
    },
)
