"""Gives each of the `new_tokens` a row in the embedding and in the head.

A new token's row starts as the mean of the rows of the pieces that the base would have cut its text into. It then reads
much as that text did, and its logit is never above all of theirs. The rows are made as the base's weights are read, so
every later step (a delta, an adapter, `--strength`) sees a base that has always had them.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbmem.memory.tensor_files import Spec, row_ranges
from nbmem.memory.weight_files import Stored, slices_of
from nbmem.models.language.new_tokens import NewRows
from nbmem.models.language.vocabulary_weights import rows_of

OTHER_TABLES = ("embed_tokens_per_layer.weight",)  # Gemma 4 looks each token up a second time.


def config_with_rows(stated: dict[str, Any], row_count: int) -> dict[str, Any]:
    """Return a config.json whose vocabulary has this many rows."""
    if isinstance(stated.get("text_config"), dict):
        repeated = {"vocab_size": row_count} if "vocab_size" in stated else {}
        text_config = {"model_type": stated["model_type"]} | stated["text_config"]
        return stated | repeated | {"text_config": stated["text_config"] | _counts_of_rows(text_config, row_count)}
    return stated | _counts_of_rows(stated, row_count)


def _counts_of_rows(text_config: Mapping[str, Any], row_count: int) -> dict[str, int]:
    if text_config["model_type"].startswith("gemma4"):
        return {"vocab_size": row_count, "vocab_size_per_layer_input": row_count}
    return {"vocab_size": row_count}


def with_new_rows(table: Stored, row_count: int, new_rows: NewRows) -> Stored:
    """Return a stored table that has a row for each token, grown to `row_count` rows, with the new ones set."""
    (dtype, shape), _ = table
    spec = dtype, torch.Size([row_count, *shape[1:]])
    return spec, _GrownTable(table, spec, new_rows)


@dataclass(frozen=True)
class _GrownTable:
    """A `SlicedReader`, because Gemma 4's second table is too large to be in host RAM twice."""

    table: Stored
    spec: Spec
    new_rows: NewRows

    def __call__(self) -> Tensor:
        dtype, shape = self.spec
        whole = torch.empty(tuple(shape), dtype=dtype)
        for rows, values in zip(row_ranges(self.spec), self.slices(), strict=True):
            whole[rows.start : rows.stop] = values
        return whole

    def slices(self) -> Iterator[Tensor]:
        all_pieces = [piece for pieces in self.new_rows.values() for piece in pieces]
        piece_rows = rows_of(self.table, all_pieces).split([len(pieces) for pieces in self.new_rows.values()])
        starts = {token: rows.mean(0) for token, rows in zip(self.new_rows, piece_rows, strict=True)}

        (dtype, (old_count, *row_shape)), _ = self.table
        _, (row_count, *_) = self.spec
        to_come = itertools.chain(slices_of(self.table), [torch.zeros(row_count - old_count, *row_shape, dtype=dtype)])
        held = next(to_come)
        for rows in row_ranges(self.spec):
            while len(held) < len(rows):
                held = torch.cat([held, next(to_come)])
            grown, held = held[: len(rows)].clone(), held[len(rows) :]
            for token, start in starts.items():
                if token in rows:
                    grown[token - rows.start] = start
            yield grown
