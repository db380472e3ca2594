"""Reads what a `train.yaml` says about the model and its features. Whatever nbmem lacks is refused by name.

The names and defaults are WeNet's. The file also records an optimizer, batches and filters. Those belong to the run
that wrote it, and are not read.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from nbmem import settings as parse
from nbmem.errors import InputError

SAMPLE_RATE = 16000
# For each kind of input layer, the kernel and the stride of its convolutions.
SUBSAMPLINGS = {"conv2d": [(3, 2), (3, 2)], "conv2d6": [(3, 2), (5, 3)], "conv2d8": [(3, 2), (3, 2), (3, 2)]}


@dataclass(frozen=True)
class StackConfig:
    """What the encoder's and the decoder's sections have in common."""

    attention_heads: int = 4
    linear_units: int = 2048
    num_blocks: int = 6
    dropout_rate: float = 0.1
    positional_dropout_rate: float = 0.1
    gradient_checkpointing: bool = False


@dataclass(frozen=True)
class EncoderConfig(StackConfig):
    """The section `encoder_conf`."""

    output_size: int = 256
    attention_dropout_rate: float = 0.0
    input_layer: str = "conv2d"
    static_chunk_size: int = 0
    use_dynamic_chunk: bool = False
    cnn_module_kernel: int = 15
    cnn_module_norm: str = "batch_norm"
    causal: bool = False


@dataclass(frozen=True)
class DecoderConfig(StackConfig):
    """The section `decoder_conf`."""

    r_num_blocks: int = 0  # Of the decoder that reads from right to left.
    self_attention_dropout_rate: float = 0.0
    src_attention_dropout_rate: float = 0.0


@dataclass(frozen=True)
class LossConfig:
    """The section `model_conf`."""

    ctc_weight: float = 0.5
    reverse_weight: float = 0.0  # The right-to-left decoder's share of the attention loss.
    lsm_weight: float = 0.0  # Label smoothing.


@dataclass(frozen=True)
class FeatureConfig:
    """The filter bank and its augmentations, from the section `dataset_conf`. By default there are none."""

    num_mel_bins: int = 80
    dither: float = 0.0
    speeds: tuple[float, ...] = (1.0,)
    time_masks: tuple[int, int] = (0, 0)  # This and the next two are a number of spans, and their greatest width.
    frequency_masks: tuple[int, int] = (0, 0)
    substitutions: tuple[int, int] = (0, 0)
    most_trimmed: int = 0  # The most frames that `spec_trim` cuts off the end.


@dataclass(frozen=True)
class Config:
    """All that nbmem reads of the file."""

    conformer: bool  # Or else the encoder is a plain Transformer.
    bidirectional: bool  # Whether there is a second decoder, which reads from right to left.
    encoder: EncoderConfig
    decoder: DecoderConfig
    loss: LossConfig
    features: FeatureConfig
    cmvn: bool  # Whether features are normalised by a global mean and variance.
    unit_count: int | None  # None in the config of a model that was never trained.
    sos: int  # The units that start and end a transcript. -1 is the last unit.
    eos: int
    whole_words: bool  # Whether the units are words, and not characters.
    word_piece_file: str | None  # The name of the SentencePiece model, if the units are word pieces.


# Settings for which nbmem supports only one value, with that value. None means that the setting must be absent.
_FIXED_IN_STACKS = {
    "normalize_before": True,
    "query_bias": True,
    "key_bias": True,
    "value_bias": True,
    "mlp_bias": True,
    "n_kv_head": None,
    "head_dim": None,
    "layer_norm_type": "layer_norm",
    "norm_eps": 1e-5,
    "mlp_type": "position_wise_feed_forward",
}
_FIXED_IN_ANY_ENCODER = _FIXED_IN_STACKS | {"use_dynamic_left_chunk": False, "final_norm": True}
_FIXED_IN_ENCODER = {
    "conformer": {
        **_FIXED_IN_ANY_ENCODER,
        "macaron_style": True,
        "use_cnn_module": True,
        "conv_bias": True,
        "activation_type": "swish",
        "pos_enc_layer_type": "rel_pos",
        "selfattention_layer_type": "rel_selfattn",
        "positionwise_conv_kernel_size": 1,
        "conv_norm_eps": 1e-5,
        "conv_inner_factor": 2,
    },
    "transformer": {
        **_FIXED_IN_ANY_ENCODER,
        "cnn_module_kernel": None,
        "cnn_module_norm": None,
        "causal": None,
        "activation_type": "relu",
        "pos_enc_layer_type": "abs_pos",
        "selfattention_layer_type": "selfattn",
    },
}
_FIXED_IN_DECODER = {
    **_FIXED_IN_STACKS,
    "use_output_layer": True,
    "src_attention": True,
    "src_query_bias": True,
    "src_key_bias": True,
    "src_value_bias": True,
    "activation_type": "relu",
    "input_layer": "embed",
    "tie_word_embedding": False,
}
_FIXED_IN_LOSS = {"length_normalized_loss": False, "apply_non_blank_embedding": False, "ignore_id": -1}
_FIXED_ELSEWHERE = {
    "predictor": None,
    "lora_conf": None,
    "collate_conf": None,
    "model": "asr_model",
    "ctc": "ctc",
    "ctc_conf.ctc_blank_id": 0,
    "cmvn": "global_cmvn",
    "is_json_cmvn": True,
    "cmvn_conf.is_json_cmvn": True,
    "dataset_conf.feats_type": "fbank",
    "dataset_conf.resample_conf.resample_rate": SAMPLE_RATE,
    "dataset_conf.fbank_conf.frame_length": 25,
    "dataset_conf.fbank_conf.frame_shift": 10,
    "dataset_conf.fbank_conf.window_type": "povey",
}
_CHOICES = {"input_layer": tuple(SUBSAMPLINGS), "cnn_module_norm": ("batch_norm", "layer_norm")}
_WITHOUT_EFFECT = ("use_sdpa",)  # Which kernel runs changes no result.


class _Document:
    """The parsed file, read by dotted names such as `encoder_conf.num_blocks`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, name: str) -> Any:
        """Return a value as it stands in the file, or None."""
        parent, _, key = name.rpartition(".")
        if parent:
            return self.mapping(parent).get(key)
        return self.values.get(key)

    def mapping(self, name: str) -> Mapping[str, Any]:
        """Return a section, which is empty if the file lacks it."""
        value = self.get(name) or {}
        if not isinstance(value, Mapping):
            raise InputError(f"In train.yaml, {name} cannot be {value!r}. Give it lines such as 'name: value'.")
        return value

    def read(self, name: str, default: Any, parser: Callable[[Any], Any]) -> Any:
        """Return a value as the parser of a setting reads it."""
        value = self.get(name)
        if value is None or value == "":
            return default
        try:
            return parser(value)
        except ValueError as expected:
            raise InputError(f"In train.yaml, {name} cannot be {value!r}. Use {expected}.") from None

    def choose(self, name: str, *supported: Any) -> Any:
        """Return a value that must be among the supported ones. The first of them is the default."""
        value = self.get(name)
        if value is None:
            return supported[0]
        if value in supported:
            return value
        asked = name if isinstance(value, Mapping) else f"{name}: {value}"
        fix = "Use a model without it" if supported[0] is None else f"It has {' or '.join(map(str, supported))}"
        raise InputError(f"train.yaml asks for {asked}, which nbmem lacks. {fix}.")

    def section(self, name: str, kind: type, fixed: Mapping[str, Any]) -> Any:
        """Read a section into the dataclass `kind`. Raise on an unknown key, or on another value than a `fixed` one."""
        defaults = dataclasses.asdict(kind())
        for key in self.mapping(name):
            is_known = key in defaults or key in _WITHOUT_EFFECT
            if key in fixed or not is_known:
                self.choose(f"{name}.{key}", fixed.get(key))
        return kind(**{key: self._field(name, key, default) for key, default in defaults.items()})

    def _field(self, section: str, key: str, default: Any) -> Any:
        """Read one field of a section. It has its default's type. An integer may be 0 only if its default is."""
        name = f"{section}.{key}"
        if key in _CHOICES:
            return self.choose(name, *_CHOICES[key])
        if isinstance(default, bool):
            return self.read(name, default, parse.boolean)
        if isinstance(default, float):
            return self.read(name, default, parse.share)
        return self.read(name, default, parse.count if default else parse.whole)


def read_config(values: Mapping[str, Any]) -> Config:
    """Read a parsed train.yaml. Raise if it asks for anything that nbmem lacks."""
    document = _Document(values)
    for name, supported in _FIXED_ELSEWHERE.items():
        document.choose(name, supported)
    encoder = document.choose("encoder", *_FIXED_IN_ENCODER)
    word_piece_file = None
    if document.choose("tokenizer", "char", "bpe") == "bpe":
        # The path is one on the machine that trained the model. The file is looked for beside train.yaml.
        word_piece_file = PurePath(document.read("tokenizer_conf.bpe_path", "bpe.model", parse.text)).name
    config = Config(
        conformer=encoder == "conformer",
        bidirectional=document.choose("decoder", "bitransformer", "transformer") == "bitransformer",
        encoder=document.section("encoder_conf", EncoderConfig, _FIXED_IN_ENCODER[encoder]),
        decoder=document.section("decoder_conf", DecoderConfig, _FIXED_IN_DECODER),
        loss=document.section("model_conf", LossConfig, _FIXED_IN_LOSS),
        features=_read_features(document),
        cmvn=bool(values.get("cmvn") or values.get("cmvn_file")),
        unit_count=document.read("output_dim", None, parse.count),
        sos=document.read("tokenizer_conf.special_tokens.<sos>", -1, parse.whole),
        eos=document.read("tokenizer_conf.special_tokens.<eos>", -1, parse.whole),
        whole_words=any(document.get(f"{section}.split_with_space") for section in ("tokenizer_conf", "dataset_conf")),
        word_piece_file=word_piece_file,
    )
    _check_combinations(config, document.read("input_dim", config.features.num_mel_bins, parse.count))
    return config


def _read_features(document: _Document) -> FeatureConfig:
    def is_on(augmentation: str, default: bool = False) -> bool:
        return document.read(f"dataset_conf.{augmentation}", default, parse.boolean)

    def count(name: str, default: int) -> int:
        return document.read(f"dataset_conf.{name}", default, parse.whole)

    def width(name: str, default: int) -> int:
        return document.read(f"dataset_conf.{name}", default, parse.count)

    augmentations: dict[str, Any] = {}
    if is_on("speed_perturb"):
        augmentations["speeds"] = (0.9, 1.0, 1.1)
    if is_on("spec_aug", default=True):
        augmentations["time_masks"] = count("spec_aug_conf.num_t_mask", 2), width("spec_aug_conf.max_t", 50)
        augmentations["frequency_masks"] = count("spec_aug_conf.num_f_mask", 2), width("spec_aug_conf.max_f", 10)
    if is_on("spec_sub"):
        augmentations["substitutions"] = count("spec_sub_conf.num_t_sub", 3), width("spec_sub_conf.max_t", 20)
    if is_on("spec_trim"):
        augmentations["most_trimmed"] = width("spec_trim_conf.max_t", 20)
    return FeatureConfig(
        num_mel_bins=document.read("dataset_conf.fbank_conf.num_mel_bins", 80, parse.count),
        dither=document.read("dataset_conf.fbank_conf.dither", 0.0, parse.non_negative),
        **augmentations,
    )


def _check_combinations(config: Config, input_dim: int) -> None:
    """Raise if settings that are each valid do not go together."""

    def require(holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"In train.yaml, {rule}. Correct the file.")

    encoder = config.encoder
    divisors = 2, encoder.attention_heads, config.decoder.attention_heads
    require(input_dim == config.features.num_mel_bins, "input_dim must equal fbank_conf.num_mel_bins")
    require(input_dim >= 15, "fbank_conf.num_mel_bins must be 15 or more")
    require(
        all(encoder.output_size % divisor == 0 for divisor in divisors),
        "output_size must be even, and a multiple of each attention_heads",
    )
    require(encoder.causal or encoder.cnn_module_kernel % 2 == 1, "cnn_module_kernel must be odd unless causal is true")
    require(config.bidirectional or not config.loss.reverse_weight, "reverse_weight needs decoder: bitransformer")
    require(config.loss.lsm_weight <= 0.5, "lsm_weight must be 0.5 or less")
