"""A tiny U2++ in WeNet's layout, and tones that spell their transcripts."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import soundfile
import torch

from nbmem.models.wenet.config import SAMPLE_RATE, read_config
from nbmem.models.wenet.features import Statistics, fbank
from nbmem.models.wenet.folder import write_folder
from nbmem.models.wenet.network import Network
from nbmem.models.wenet.spec import U2PP
from nbmem.models.wenet.units import Splitter, Units
from nbmem.recipe import Recipe

TEXTS = ("ab c", "ba", "c ab", "cab", "a b", "bc a", "ca", "b ac", "abc", "c b", "ac", "a cb")


def shrink(train_yaml: Mapping[str, Any]) -> dict[str, Any]:
    """Return the same model at a tiny size, without dropout, and with masks to suit short clips."""
    encoder = _shrink_stack(train_yaml["encoder_conf"]) | {"output_size": 16}
    decoder = _shrink_stack(train_yaml["decoder_conf"])
    if train_yaml["decoder"] == "bitransformer":
        decoder["r_num_blocks"] = 1
    short_spans = {"spec_aug_conf": {"max_t": 3, "max_f": 3}, "spec_sub_conf": {"max_t": 3}}
    dataset = train_yaml["dataset_conf"] | short_spans
    return {**train_yaml, "encoder_conf": encoder, "decoder_conf": decoder, "dataset_conf": dataset}


def _shrink_stack(section: Mapping[str, Any]) -> dict[str, Any]:
    no_dropout = {key: 0.0 for key in section if key.endswith("dropout_rate")}
    return {**section, **no_dropout, "attention_heads": 2, "linear_units": 64, "num_blocks": 1}


def write_tiny(folder: Path, train_yaml: Mapping[str, Any] | None = None) -> Recipe:
    """Write a model and its data, and return a recipe that trains on them. The default model is a tiny U2++."""
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    waves = [_tones(text) for text in TEXTS]
    with (data / "data.list").open("w") as lines:
        for index, (text, wave) in enumerate(zip(TEXTS, waves, strict=True)):
            soundfile.write(data / f"{index}.wav", wave.numpy(), SAMPLE_RATE)
            print(json.dumps({"key": str(index), "wav": f"{index}.wav", "txt": text}), file=lines)

    train_yaml = train_yaml or shrink(U2PP)
    config = read_config(train_yaml)
    units = Units.gather(TEXTS, Splitter(config.whole_words, None))
    statistics = Statistics.measure(fbank(wave, config.features, torch.Generator()) for wave in waves)
    state = Network(config, len(units.symbols), statistics).state_dict()
    write_folder(folder / "model", train_yaml, config, units, statistics, state)
    return Recipe(folder / "model", data=data, batch_size=4, steps=3, lr=2e-3)


def _tones(text: str) -> torch.Tensor:
    """Return an eighth of a second for each character: silence for a space, and a tone of its own for each letter."""
    time_s = torch.arange(SAMPLE_RATE // 8) / SAMPLE_RATE
    tones = [torch.sin(2 * torch.pi * 600 * " abc".index(letter) * time_s) for letter in f" {text}"]
    noise = torch.randn(len(tones) * len(time_s))
    return 0.3 * torch.cat(tones) + 0.003 * noise
