"""Whisper, in every size."""

from nbmem import settings as parse
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec, Source
from nbmem.models.whisper.transcripts import TASKS, parse_language, read_clips
from nbmem.settings import Setting, Trait


def _model(size: str, width: int, layers: int, parameters: int, lr: float) -> ModelSpec:
    is_v3, is_english = "v3" in size, size.endswith(".en")
    mels = 128 if is_v3 else 80
    config = {
        "model_type": "whisper",
        "d_model": width,
        "encoder_layers": layers,
        "decoder_layers": 4 if "turbo" in size else layers,
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), width // 64),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 4 * width),
        "num_mel_bins": mels,
        "vocab_size": 51865 + is_v3 - is_english,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 50257 - is_english),
        "decoder_start_token_id": 50258 - is_english,
    }
    return ModelSpec(
        name=f"whisper-{size}",
        hub_id=f"openai/whisper-{size}",
        parameters=parameters - is_english * width,
        download_bytes=parameters * (2 if is_v3 else 4),
        licence="MIT" if "turbo" in size else "Apache-2.0",
        configs={"config.json": config, "preprocessor_config.json": {"feature_size": mels}},
        lr=lr,
    )


def _parameter_names(source: Source) -> list[str]:
    config, layers = source.config("config.json"), ["proj_out", "model.decoder.embed_tokens"]
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        parts = [
            one + part for one in attentions for part in (".q_proj", ".k_proj", ".v_proj", ".out_proj", "_layer_norm")
        ]
        parts += ["fc1", "fc2", "final_layer_norm"]
        layers += [f"model.{side}.layers.{index}.{part}" for index in range(config[f"{side}_layers"]) for part in parts]
        layers += [f"model.{side}.{part}" for part in ("conv1", "conv2", "embed_positions", "layer_norm")]
    return [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]


_OF_CLIPS = Trait.FROZEN | Trait.DATA
_SIZES = {
    "tiny": (384, 4, 37_760_640, 5e-5),
    "base": (512, 6, 72_593_920, 2.5e-5),
    "small": (768, 12, 241_734_912, 1e-5),
    "medium": (1024, 24, 763_857_920, 6e-6),
}

SPEC = FamilySpec(
    name="whisper",
    title="Whisper",
    data_help="It is a folder of audio clips, with a metadata.csv that has the columns file_name and transcription.",
    tried_on="The path of a sound file",
    read_data=read_clips,
    recognises=lambda source: source.config("config.json").get("model_type") == "whisper",
    models=(
        *(_model(size, *numbers) for size, numbers in _SIZES.items()),
        _model("large", 1280, 32, 1_543_304_960, 5e-6),
        _model("large-v2", 1280, 32, 1_543_304_960, 5e-6),
        _model("large-v3", 1280, 32, 1_543_490_560, 5e-6),
        _model("large-v3-turbo", 1280, 32, 808_878_080, 5e-6),
        *(_model(f"{size}.en", *numbers) for size, numbers in _SIZES.items()),
    ),
    batch_size=8,
    lr=1e-5,
    epochs=3,
    options={
        "language": Setting(
            "auto",
            "The language that is spoken, by code or by name. auto is each clip's, or the base model's, or English.",
            parse_language,
            ("auto",),
            traits=_OF_CLIPS | Trait.COMMON,
            hint="such as Swahili, or sw",
        ),
        "task": Setting(
            "auto",
            "Whether the texts are transcripts, or translations into English. auto is each clip's, or the base's.",
            choices=("auto", *TASKS),
            traits=_OF_CLIPS | Trait.COMMON,
        ),
        "pack": Setting(
            False,
            "Short examples share one window or sequence, in place of padding.",
            parse.boolean,
            traits=Trait.FROZEN | Trait.COMMON,
        ),
        "keep_silent": Setting(
            False, "Train on clips whose transcript is empty, to teach silence.", parse.boolean, traits=_OF_CLIPS
        ),
    },
    splits={"decoder": ("model.decoder",), "encoder": ("model.encoder",), "attention": ("*_attn.*",)},
    parameter_names=_parameter_names,
)
