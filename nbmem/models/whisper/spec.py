"""The catalog's Whisper models, and the family's options and defaults."""

from nbmem import settings as parse
from nbmem.data import suffixes
from nbmem.data.kinds import Kind
from nbmem.data.unlabelled_audio import read_unlabelled_audio
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec, Source
from nbmem.models.whisper.languages import TASKS, parse_language
from nbmem.models.whisper.transcripts import WINDOW_S, read_clips
from nbmem.settings import Setting, Trait

# For each size: the width, the layers on each side, the number of parameters, and the default learning rate.
_SIZES = {
    "tiny": (384, 4, 37_760_640, 5e-5),
    "base": (512, 6, 72_593_920, 2.5e-5),
    "small": (768, 12, 241_734_912, 1e-5),
    "medium": (1024, 24, 763_857_920, 6e-6),
}
_CHANGES_THE_CLIPS = Trait.FROZEN | Trait.DATA


def _model(size: str, width: int, layers: int, parameters: int, lr: float) -> ModelSpec:
    """Describe a released model, with enough of its config for a forecast. `parameters` is the multilingual one's."""
    is_v3 = "v3" in size
    is_turbo = "turbo" in size
    vocabulary_size = 51866 if is_v3 else 51865  # Version 3 added Cantonese.
    end_token = 50257
    if size.endswith(".en"):  # These have one token less, and so one row less in the embedding.
        vocabulary_size -= 1
        end_token -= 1
        parameters -= width
    mel_bins = 128 if is_v3 else 80
    config = {
        "model_type": "whisper",
        "d_model": width,
        "encoder_layers": layers,
        "decoder_layers": 4 if is_turbo else layers,
        "encoder_attention_heads": width // 64,
        "decoder_attention_heads": width // 64,
        "encoder_ffn_dim": 4 * width,
        "decoder_ffn_dim": 4 * width,
        "num_mel_bins": mel_bins,
        "vocab_size": vocabulary_size,
        "bos_token_id": end_token,
        "eos_token_id": end_token,
        "pad_token_id": end_token,
        "decoder_start_token_id": end_token + 1,
    }
    bytes_per_weight = 2 if is_v3 else 4
    return ModelSpec(
        name=f"whisper-{size}",
        hub_id=f"openai/whisper-{size}",
        parameters=parameters,
        download_bytes=parameters * bytes_per_weight,
        licence="MIT" if is_turbo else "Apache-2.0",
        configs={"config.json": config, "preprocessor_config.json": {"feature_size": mel_bins}},
        lr=lr,
    )


def _parameter_names(source: Source) -> list[str]:
    """List every name that a parameter of this model may have, without importing torch."""
    config = source.config("config.json")
    modules = ["proj_out", "model.decoder.embed_tokens"]
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        in_layer = []
        for attention in attentions:
            in_layer += [f"{attention}.{name}" for name in ("q_proj", "k_proj", "v_proj", "out_proj")]
            in_layer.append(f"{attention}_layer_norm")
        in_layer += ["fc1", "fc2", "final_layer_norm"]
        for index in range(config[f"{side}_layers"]):
            modules += [f"model.{side}.layers.{index}.{name}" for name in in_layer]
        modules += [f"model.{side}.{name}" for name in ("conv1", "conv2", "embed_positions", "layer_norm")]
    return [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]


_LOADING_CODE = """\
from transformers import pipeline

transcribe = pipeline("automatic-speech-recognition", FOLDER)
print(transcribe("clip.wav")["text"])"""

SPEC = FamilySpec(
    name="whisper",
    title="Whisper",
    learns_from=Kind.SPEECH,
    loading_code=_LOADING_CODE,
    purpose="writes down or translates speech",
    data_help="It is a folder of audio clips, with a metadata.csv that has the columns file_name and transcription.",
    tried_on="A sound file",
    tried_on_files=suffixes.AUDIO,
    read_data=read_clips,
    read_replay_data=lambda source: read_unlabelled_audio(source, max_s=WINDOW_S),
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
            "The spoken language, by code or by name. auto is each clip's own, or the one that Whisper hears.",
            parse_language,
            ("auto",),
            traits=_CHANGES_THE_CLIPS | Trait.COMMON,
            hint="such as Swahili, or sw",
        ),
        "task": Setting(
            "auto",
            "Whether the texts are transcripts, or translations into English. auto is each clip's, or the base's.",
            choices=("auto", *TASKS),
            traits=_CHANGES_THE_CLIPS | Trait.COMMON,
        ),
        "pack": Setting(
            "auto",
            "Short examples share one window or sequence, in place of padding. auto is on where that pays.",
            parse.boolean,
            ("auto",),
            traits=Trait.FROZEN | Trait.COMMON,
        ),
        "keep_silent": Setting(
            False,
            "Train on clips whose transcript is empty, to teach silence.",
            parse.boolean,
            traits=_CHANGES_THE_CLIPS,
        ),
        "spec_augment": Setting(
            "auto",
            "Mask random spans of the sound in training, against overfitting. auto follows the model's config.",
            parse.boolean,
            ("auto",),
            label="SpecAugment",
        ),
    },
    splits={"decoder": ("model.decoder",), "encoder": ("model.encoder",), "attention": ("*_attn.*",)},
    parameter_names=_parameter_names,
)
