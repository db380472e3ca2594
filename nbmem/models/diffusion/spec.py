"""The options, data and config files that diffusion families have in common. Nothing here imports torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nbmem import settings as parse
from nbmem.data.examples import Listing
from nbmem.errors import InputError
from nbmem.models.single_file import Layout, tensors_in
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting, Trait

INDEX = "model_index.json"
CONFIG_FILES = {"scheduler": "scheduler_config.json", "feature_extractor": "preprocessor_config.json"}
_OF_DIFFUSERS = ("scheduler", "transformer", "unet", "vae")  # The other components are of transformers.
QWEN3_4B_PARAMETERS = 4_022_468_096
QWEN3_4B = {
    **{"model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 2560, "intermediate_size": 9728},
    **{"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    **{"max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1_000_000, "tie_word_embeddings": True},
}
PICTURES_HELP = "Pictures, each with its caption in a .txt file of the same name. With a prompt, none needs a caption."


def count_up_to(limit: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if (count := parse.count(value)) > limit:
            raise ValueError(f"a whole number from 1 to {limit}")
        return count

    return read


def diffusion_options(resolution: str) -> dict[str, Setting]:
    size_help = "The size to train at: 768, or 576x1024 as height x width."
    return {
        "resolution": Setting(resolution, size_help, parse.resolution, traits=Trait.FROZEN | Trait.COMMON),
        "buckets": Setting(True, "Keep each example's shape, at the area of resolution. Off crops.", parse.boolean),
        "sample_steps": Setting(
            "auto", "Denoising steps for each sample.", count_up_to(500), ("auto",), traits=Trait.NONE
        ),
        "sample_guidance": Setting(
            "auto", "The guidance scale of samples.", parse.non_negative, ("auto",), traits=Trait.NONE
        ),
    }


def picture_options(resolution: str, caption_dropout: float) -> dict[str, Setting]:
    def of_data(help: str, more: Trait = Trait.NONE) -> Setting:
        return Setting(None, help, parse.text, traits=Trait.FROZEN | Trait.DATA | more)

    return {
        "prompt": of_data("One caption for every picture, in place of their own.", Trait.COMMON),
        "sample_prompts": Setting(
            (), "What to draw before, during and after training, one a line.", parse.texts, traits=Trait.COMMON
        ),
        **diffusion_options(resolution),
        "caption_dropout": Setting(caption_dropout, "How often a picture is trained with no caption.", parse.share),
        "shuffle_tags": Setting(
            False, "Shuffle a caption's parts between commas. Text encoders then stay in memory.", parse.boolean
        ),
        "keep_tags": Setting(0, "So many of the first tags stay in their place.", parse.whole),
        "noise_offset": Setting(
            0.0, "Noise for whole channels, such as 0.05, which teaches dark and bright pictures.", parse.non_negative
        ),
        "sample_seeds": Setting(
            1,
            "How many pictures are drawn for each prompt, each from noise of its own.",
            count_up_to(16),
            traits=Trait.NONE,
        ),
        "trigger": of_data("The word that stands for [trigger] in captions, and is put before those without it."),
        "prior_data": of_data("Pictures of your subject's class, so that the model keeps it.", Trait.PATH),
        "prior_prompt": of_data("One caption for every picture in prior_data."),
    }


MIN_SNR = Setting(
    None, "Weigh nearly clean pictures less, by the min-SNR rule with this gamma, such as 5.", parse.positive
)


def flow_options(resolution: str, caption_dropout: float, shift: float) -> dict[str, Setting]:
    shift_help = "Above 1, more of the training is at high noise."
    return picture_options(resolution, caption_dropout) | {"timestep_shift": Setting(shift, shift_help, parse.positive)}


def text_tokens(default: int | str) -> Setting:
    help = "The length that captions are padded to. Sample with the same."
    return Setting(default, help, count_up_to(512), ("auto",) if default == "auto" else ())


def clip_options(frames: int, parse_frames: Callable[[Any], int] = parse.count) -> dict[str, Setting]:
    traits = Trait.FROZEN | Trait.DATA | Trait.COMMON
    return {
        "frames": Setting(frames, "Frames in each clip.", parse_frames, traits=traits),
        "frame_stride": Setting(1, "Take every Nth frame of the video.", parse.count, traits=traits),
    }


def check_picture_options(options: Mapping[str, Any]) -> None:
    if options["keep_tags"] and not options["shuffle_tags"]:
        raise InputError("keep_tags has no effect without shuffle_tags. Set that, or remove keep_tags.")


def read_pictures(path: str, options: Mapping[str, Any], **reader: Any) -> Listing:
    from nbmem.data.images import read_captioned

    names = "prompt", "trigger", "prior_data", "prior_prompt"
    return read_captioned(path, **{name: options[name] for name in names}, **reader)


def is_pipeline(class_name: str) -> Callable[[Source], bool]:
    return lambda source: source.config(INDEX).get("_class_name") == class_name


def transformer_opener(
    model: ModelSpec, layout: Layout, mark: str, own_bytes: int
) -> Callable[[Source], Source | None]:
    """For a file with `mark` in a tensor's name. It is the transformer, whose `own_bytes` then need no download.

    The rest is of the pipeline in whose folder the file lies, or else of the released one.
    """

    def open_file(source: Source) -> Source | None:
        assert source.file
        tensors = tensors_in(source.file)
        if not any(mark in name for name in tensors):
            return None
        if any("lora" in name for name in tensors):
            raise InputError(f"{source.name} is a LoRA. Merge it into its base model, and name the result.")
        if is_pipeline(model.configs[INDEX]["_class_name"])(beside := replace(source, folder=source.file.parent)):
            return beside
        headers = [header for header in layout.network_in(source.file, tensors).values() if header]
        count = sum(math.prod(shape) for dtype, shape in headers if "F" in dtype)
        if headers and not math.isclose(count, model.parameters, rel_tol=1e-3):
            raise InputError(
                f"{source.name} holds {count:,} parameters, where {model.name} has {model.parameters:,}. It is another "
                "size, a shard, or quantized. Use a whole file in fp8 or wider, or name the pipeline's folder."
            )
        entry = replace(model, download_bytes=model.download_bytes - own_bytes)
        return replace(source, hub_id=model.hub_id, entry=entry)

    return open_file


def config_file(component: str) -> str:
    return f"{component}/{CONFIG_FILES.get(component, 'config.json')}"


def pipeline_configs(class_name: str, **components: dict[str, Any] | str | None) -> dict[str, Any]:
    """A pipeline's config files. A component is a config with its `_class_name`, a tokenizer's class, or absent."""
    index: dict[str, Any] = {"_class_name": class_name}
    for name, given in components.items():
        library = "diffusers" if name in _OF_DIFFUSERS else "transformers"
        index[name] = [given and library, given["_class_name"] if isinstance(given, dict) else given]
    return {INDEX: index} | {config_file(name): given for name, given in components.items() if isinstance(given, dict)}


def encoder_config(class_name: str, model_type: str, width: int, heads: int, layers: int) -> dict[str, Any]:
    """Of a CLIP or a BERT."""
    return {
        "_class_name": class_name,
        "model_type": model_type,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
    }


def vae_config(class_name: str = "AutoencoderKL", **particular: Any) -> dict[str, Any]:
    decoder = {"up_block_types": ["UpDecoderBlock2D"] * 4} if "Temporal" not in class_name else {}
    return {
        "_class_name": class_name,
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        **decoder,
        "layers_per_block": 2,
        "latent_channels": 4,
    } | particular


def t5_config(width: int, vocab_size: int) -> dict[str, Any]:
    return {
        "_class_name": "T5EncoderModel",
        "model_type": "t5",
        "d_model": width,
        "d_ff": width * 5 // 2,
        "d_kv": 64,
        "num_heads": width // 64,
        "num_layers": 24,
        "feed_forward_proj": "gated-gelu",
        "vocab_size": vocab_size,
    }
