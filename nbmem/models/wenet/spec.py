"""WeNet's Conformer and U2++ at their AISHELL sizes. Their weights are archives on WeNet's site, not on the Hub."""

from collections.abc import Mapping
from typing import Any

from nbmem import settings as parse
from nbmem.data import suffixes
from nbmem.data.audio import read_audio
from nbmem.data.examples import Listing
from nbmem.data.kinds import Kind
from nbmem.data.source import DataSource
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import ModelSpec
from nbmem.settings import Setting, Trait

RELEASED_UNIT_COUNT = 4233
MIN_SECONDS = 0.1
MAX_SECONDS = 180  # At a speed of 0.9 and 25 encoded frames a second, this fills the table of 5,000 positions.


def _train_yaml(
    decoder: str, encoder_conf: dict, decoder_conf: dict, model_conf: dict, dataset_conf: dict
) -> dict[str, Any]:
    """Return the settings that both released recipes share, with these additions to their sections."""
    stack = {"attention_heads": 4, "linear_units": 2048, "dropout_rate": 0.1, "positional_dropout_rate": 0.1}
    return {
        "encoder": "conformer",
        "encoder_conf": stack | {"output_size": 256, "num_blocks": 12} | encoder_conf,
        "decoder": decoder,
        "decoder_conf": stack | decoder_conf,
        "tokenizer": "char",
        "tokenizer_conf": {"special_tokens": {"<blank>": 0, "<unk>": 1, "<sos>": 2, "<eos>": 2}},
        "cmvn": "global_cmvn",
        "model_conf": {"ctc_weight": 0.3, "lsm_weight": 0.1} | model_conf,
        "dataset_conf": {"speed_perturb": True, "spec_aug": True} | dataset_conf,
        "input_dim": 80,
        "output_dim": RELEASED_UNIT_COUNT,
    }


CONFORMER = _train_yaml(
    "transformer",
    encoder_conf={"cnn_module_kernel": 15},
    decoder_conf={"num_blocks": 6},
    model_conf={},
    dataset_conf={"fbank_conf": {"num_mel_bins": 80, "dither": 0.1}},
)
U2PP = _train_yaml(
    "bitransformer",
    encoder_conf={
        "attention_dropout_rate": 0.1,
        "cnn_module_kernel": 8,
        "cnn_module_norm": "layer_norm",
        "causal": True,
        "use_dynamic_chunk": True,
    },
    decoder_conf={
        "num_blocks": 3,
        "r_num_blocks": 3,
        "self_attention_dropout_rate": 0.1,
        "src_attention_dropout_rate": 0.1,
    },
    model_conf={"reverse_weight": 0.3},
    dataset_conf={"fbank_conf": {"num_mel_bins": 80, "dither": 1.0}, "spec_sub": True, "spec_sub_conf": {"max_t": 30}},
)


def _read_data(data: DataSource, options: Mapping[str, Any]) -> Listing:
    return read_audio(data, min_s=MIN_SECONDS, max_s=options["max_seconds"])


def _parse_seconds(value: Any) -> float:
    seconds = parse.positive(value)
    if not MIN_SECONDS < seconds <= MAX_SECONDS:
        raise ValueError(f"a number above {MIN_SECONDS}, up to {MAX_SECONDS}")
    return seconds


SPEC = FamilySpec(
    name="wenet",
    title="WeNet",
    learns_from=Kind.SPEECH,
    purpose="writes down speech",
    data_help="Speech with transcripts: a data.list, Kaldi's wav.scp and text, or audio files with a metadata.csv.",
    tried_on="A sound file",
    tried_on_files=suffixes.AUDIO,
    read_data=_read_data,
    recognises=lambda source: "encoder_conf" in source.config("train.yaml"),
    models=(
        ModelSpec("wenet-conformer", None, 46_197_266, 0, "Apache-2.0", {"train.yaml": CONFORMER}),
        ModelSpec("wenet-u2pp", None, 48_347_803, 0, "Apache-2.0", {"train.yaml": U2PP}),
    ),
    batch_size=16,
    lr=2e-4,
    epochs=10,
    max_grad_norm=5.0,
    options={
        "ctc_weight": Setting(
            "auto",
            "CTC's share of the loss; the decoder has the rest. auto is train.yaml's.",
            parse.share,
            ("auto",),
            traits=Trait.FROZEN | Trait.COMMON,
            label="CTC weight",
        ),
        "max_seconds": Setting(
            30.0,
            "Longer clips are skipped. The longest one kept sets the memory.",
            _parse_seconds,
            traits=Trait.FROZEN | Trait.DATA | Trait.COMMON,
        ),
    },
    splits={
        "encoder": ("encoder.*", "ctc.*"),
        "decoder": ("decoder.*", "ctc.*"),
        "attention": ("*.self_attn.*", "*.src_attn.*"),
    },
)
