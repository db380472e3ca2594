"""Reads and writes WeNet's folder: `train.yaml`, `units.txt`, `global_cmvn` and `final.pt`."""

import copy
import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from nbmem.errors import InputError
from nbmem.models.source import Source
from nbmem.models.wenet.config import Config
from nbmem.models.wenet.features import Statistics
from nbmem.models.wenet.units import TAG, Splitter, Units

TAG_LIST = "non_lang_syms.txt"
_KEYS_OF_2022 = ("cmvn_file", "is_json_cmvn")  # Today's layout has them under `cmvn_conf`.


def require(source: Source, file: str) -> Path:
    """Return one of the model's files, or raise if it has none."""
    path = source.fetch(file)
    if path:
        return path
    if source.entry:
        raise InputError(
            f"{source.name} has no weights on the Hub. Unpack a released WeNet archive and give its folder as the "
            "`model`, or set `random_weights` to train from scratch.",
            setting="model",
        )
    raise InputError(f"{source.name} has no {file}. Put the model's own beside its train.yaml.")


def read_splitter(source: Source, config: Config) -> Splitter:
    """Return the splitter that the model was trained with."""
    if config.word_piece_file:
        return Splitter(config.whole_words, require(source, config.word_piece_file))
    # An old train.yaml names no tokenizer. Its archive holds a SentencePiece file if the units are word pieces.
    if source.folder and "tokenizer" not in source.config("train.yaml"):
        return Splitter(config.whole_words, min(source.folder.glob("*.model"), default=None))
    return Splitter(config.whole_words, None)


def read_units(source: Source, config: Config) -> Units:
    """Read units.txt, and raise if it is not of the size that train.yaml states or implies."""
    file = require(source, "units.txt")
    units = Units.read(file, read_splitter(source, config))
    needed = config.unit_count or max(len(units.symbols), config.sos + 1, config.eos + 1)
    if len(units.symbols) != needed:
        raise InputError(f"{file} has {len(units.symbols)} units, but train.yaml needs {needed}. Use a matching pair.")
    return units


def write_folder(
    folder: Path,
    train_yaml: Mapping[str, Any],
    config: Config,
    units: Units,
    statistics: Statistics | None,
    state: Mapping[str, Tensor],
) -> None:
    """Write a model in WeNet's current layout, with paths that hold wherever the folder is moved."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(dict(state), folder / "final.pt")
    units.write(folder / "units.txt")
    if statistics:
        (folder / "global_cmvn").write_text(json.dumps(dataclasses.asdict(statistics)))
    pieces = units.splitter.word_piece_file
    if pieces:
        shutil.copyfile(pieces, folder / pieces.name)
    if _has_tag_list(train_yaml):
        tags = filter(TAG.fullmatch, units.symbols)
        (folder / TAG_LIST).write_text("".join(f"{tag}\n" for tag in tags), encoding="utf-8")
    updated = _updated_train_yaml(train_yaml, config, units, has_cmvn=statistics is not None)
    (folder / "train.yaml").write_text(yaml.safe_dump(updated, sort_keys=False))


def _has_tag_list(train_yaml: Mapping[str, Any]) -> bool:
    """Return whether the base model has a list of tags, and so whether the export gets one.

    WeNet's trainer keeps tags whole only with such a list. But a list also makes it put all text in capitals, so a
    model that had no list gets none.
    """
    return bool((train_yaml.get("tokenizer_conf") or {}).get("non_lang_syms_path"))


def _updated_train_yaml(train_yaml: Mapping[str, Any], config: Config, units: Units, has_cmvn: bool) -> dict[str, Any]:
    """Return the base model's train.yaml with the paths, sizes and loss of the export."""
    unit_count = len(units.symbols)
    pieces = units.splitter.word_piece_file
    values = {key: copy.deepcopy(value) for key, value in train_yaml.items() if key not in _KEYS_OF_2022}
    values |= {
        "input_dim": config.features.num_mel_bins,
        "output_dim": unit_count,
        "cmvn": "global_cmvn" if has_cmvn else None,
        "cmvn_conf": {"cmvn_file": "global_cmvn", "is_json_cmvn": True},
        "tokenizer": "bpe" if pieces else "char",
    }
    # WeNet's loader needs these sections, even if they are empty.
    for section in ("decoder_conf", "model_conf", "dataset_conf", "tokenizer_conf"):
        values[section] = values.get(section) or {}
    values["model_conf"]["ctc_weight"] = config.loss.ctc_weight
    fbank = values["dataset_conf"].get("fbank_conf") or {}
    values["dataset_conf"]["fbank_conf"] = fbank | {"num_mel_bins": config.features.num_mel_bins}

    special = {symbol: units.symbols.index(symbol) for symbol in ("<blank>", "<unk>") if symbol in units.symbols}
    values["tokenizer_conf"] |= {
        "symbol_table_path": "units.txt",
        "bpe_path": pieces.name if pieces else None,
        "non_lang_syms_path": TAG_LIST if _has_tag_list(train_yaml) else None,
        "special_tokens": special | {"<sos>": config.sos % unit_count, "<eos>": config.eos % unit_count},
    }
    if units.splitter.whole_words:
        values["tokenizer_conf"] |= {"split_with_space": True, "connect_symbol": " "}
    return values
