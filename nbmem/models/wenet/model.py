"""Describes WeNet's network, whose size depends on its units, and how `final.pt` fills it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from nbmem.errors import InputError
from nbmem.models.model import Model, NetworkSpec, Stored
from nbmem.models.new_rows import with_new_rows
from nbmem.models.source import Source
from nbmem.models.wenet.config import Config, read_config
from nbmem.models.wenet.features import Statistics
from nbmem.models.wenet.folder import require
from nbmem.models.wenet.layers import FeedForward
from nbmem.models.wenet.network import Network
from nbmem.models.wenet.spec import RELEASED_UNIT_COUNT
from nbmem.models.wenet.units import SPECIAL, Units

# The names of the tensors that have a row for each unit: in the CTC head, and at both ends of each decoder.
HAS_UNIT_ROWS = re.compile(r".*(ctc_lo|output_layer|decoder\.embed\.0)\.(weight|bias)")


class WenetModel(Model):
    """Describes the network. Until `use_units` is called, it has the size that train.yaml states, for a forecast."""

    units: Units  # Known after `use_units`.

    def __init__(self, source: Source, ctc_weight: float | str) -> None:
        self.source = source
        self.config = _read_config_of(source, ctc_weight)
        self.statistics: Statistics | None = None
        # Whether weights that train.yaml has no layer for are refused. A run that began without that check goes on.
        self.is_strict = False
        self.never_trained = _heads_outside_the_loss(self.config)
        self._unit_count = self.config.unit_count or RELEASED_UNIT_COUNT
        self._added_count = 0

    def use_units(self, units: Units) -> None:
        """Give the network a row for each of these units."""
        self.units = units
        self._unit_count = len(units.symbols)
        self._added_count = len(units.added)
        # In old folders, the last unit starts and ends a transcript. It keeps that role when others follow it.
        own_count = len(units.own)
        self.config = replace(self.config, sos=self.config.sos % own_count, eos=self.config.eos % own_count)

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="model",
            build=lambda: Network(self.config, self._unit_count, self.statistics),
            weight_files=lambda: [require(self.source, "final.pt")],
            convert=self._convert,
        )

    def _convert(self, stored: dict[str, Stored], shapes: Mapping[str, torch.Size]) -> dict[str, Stored]:
        if self.is_strict:
            self._require_all_used(stored, shapes)
        converted = dict(stored)
        if self._added_count:
            for name in filter(HAS_UNIT_ROWS.fullmatch, stored):
                converted[name] = with_new_rows(stored[name], self._added_count)
        return converted

    def _require_all_used(self, stored: dict[str, Stored], shapes: Mapping[str, torch.Size]) -> None:
        """Raise if final.pt has blocks, or CMVN statistics, that train.yaml leaves out."""
        unused = [name for name in stored if name.startswith(("encoder.", "decoder.")) and name not in shapes]
        # Older versions of WeNet made and saved this layer without using it.
        unused = [name for name in unused if "concat_linear" not in name]
        if unused:
            raise InputError(
                f"The final.pt of {self.source.name} has {unused[0]}, which its train.yaml has no layer for. Use the "
                "train.yaml that came with these weights."
            )

    def blocks(self, model: Any) -> list[nn.Module]:
        blocks = list(model.encoder.encoders)
        for weighted in model.decoders_in_loss():
            blocks += weighted.decoder.decoders
        return blocks

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        inner = [module for block in self.blocks(model) for module in block.children()]
        return [model.encoder.embed, *(module for module in inner if isinstance(module, FeedForward))]

    def asks_for_checkpointing(self) -> bool:
        return self.config.encoder.gradient_checkpointing or self.config.decoder.gradient_checkpointing


def _read_config_of(source: Source, ctc_weight: float | str) -> Config:
    """Return the config of train.yaml, as this run changes it."""
    config = read_config(source.config("train.yaml"))
    if ctc_weight != "auto":
        config = replace(config, loss=replace(config.loss, ctc_weight=float(ctc_weight)))
    if source.random_weights:  # The units and the statistics then come from the data.
        marker = SPECIAL.index("<sos/eos>")
        config = replace(config, cmvn=True, sos=marker, eos=marker)
    return config


def _heads_outside_the_loss(config: Config) -> tuple[str, ...]:
    """Return patterns for the parameters that get no gradient, because their share of the loss is 0."""
    patterns = []
    if config.loss.ctc_weight == 0:
        patterns.append("ctc.*")
    if config.loss.ctc_weight == 1:
        patterns.append("decoder.*")
    if config.loss.reverse_weight == 1:
        patterns.append("decoder.left_decoder.*")
    if config.bidirectional and config.loss.reverse_weight == 0:
        patterns.append("decoder.right_decoder.*")
    return tuple(patterns)
