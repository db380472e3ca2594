"""Runs a padded micro-batch as one row of tokens, with no padding, and with each shared start computed once.

The problem: padding is wasted work, and so is a system prompt, a tools schema or a pair's prompt that is computed
again for every example. In a causal model, what a token becomes depends only on the tokens before it.

The method: sort the rows, so that each has its longest common start with the one before it. Put into the packed row
only the tokens that follow that start, each with its position in its own sequence. Most layers see one token at a
time, and need no more. Attention is told where each sequence's keys are (memory/packed_attention.py). A recurrence or
a convolution is run on the padded rows, which are gathered for it.

The invariant: without dropout, every hidden state and every gradient is that of the padded batch.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from nbmem.memory.layer_ops import PLAIN, product_dtype
from nbmem.memory.packed_attention import Scoring, Sequences, take_tokens
from nbmem.memory.torch_compat import on_host, wrap_forward
from nbmem.models.model import Tensors, find_blocks

ATTENTION_NAME = "nbmem_packed"  # In transformers' registry of attention functions.
# The children of a block that mix a sequence's tokens by other means than attention, and so must see whole rows.
ROW_MIXERS = ("linear_attn", "conv")
# Sharing costs a copy of the keys and values, which a shorter start than this share of its row does not pay for.
LEAST_SHARED = 1 / 32
_DRY_START, _DRY_ROW = "dry_start", "dry_row_"


@dataclass(frozen=True, eq=False)
class Packing:
    """How the tokens of a padded batch lie in one packed row. Its tensors are on the batch's device."""

    sequences: Sequences
    sources: Tensor  # For each token of the packed row, its index in the flattened batch.
    places: Tensor  # For each token of the batch, its index in the packed row. Padding has 0.

    def pack(self, rows: Tensor) -> Tensor:
        """Turn (rows, tokens, ...) into (1, packed tokens, ...)."""
        return rows.flatten(0, 1).index_select(0, self.sources).unsqueeze(0)

    def unpack(self, row: Tensor) -> Tensor:
        """Turn (1, packed tokens, ...) into (rows, tokens, ...). The padding gets values of no meaning."""
        return take_tokens(row, self.places.flatten()).squeeze(0).unflatten(0, self.places.shape)


def hidden_at(decoder: Any, batch: Tensors, places: Tensor) -> Tensor:
    """Return the decoder's output at these indices of the flattened `ids`. What follows a row's last is not run."""
    rows = _needed_rows(batch, places)
    width = max(map(len, rows))
    ids = batch["ids"][:, :width]
    padded_width = batch["ids"].shape[1]
    places = places // padded_width * width + places % padded_width
    packing = plan_packing(rows, ids.device)
    if packing is None:
        return decoder(input_ids=ids, use_cache=False)[0].flatten(0, 1).index_select(0, places)
    hidden = decoder(
        input_ids=packing.pack(ids),
        position_ids=(packing.sources % width).unsqueeze(0),
        # transformers passes a 4D mask on as it is, and makes none. Any attention but ours would fail on this one.
        attention_mask=ids.new_empty((0, 0, 0, 0), dtype=torch.bool),
        use_cache=False,
        packing=packing,
    )[0]
    return take_tokens(hidden, packing.places.flatten()[places]).squeeze(0)


def plan_packing(rows: Sequence[np.ndarray], device: torch.device) -> Packing | None:
    """Return how to pack these rows of ids, or None if they have one length and share no start."""
    width = max(map(len, rows))
    places = np.zeros((len(rows), width), dtype=np.int64)
    sources: list[np.ndarray] = []
    keys: list[np.ndarray] = []
    packed_tokens = 0
    # Big-endian bytes sort as the lists of ids would.
    order = sorted(range(len(rows)), key=lambda index: rows[index].astype(">u4").tobytes())
    for turn, index in enumerate(order):
        length = len(rows[index])
        before = order[turn - 1]
        shared = common_start(rows[before], rows[index]) if turn else 0
        if shared < LEAST_SHARED * length:
            shared = 0
        if shared:
            places[index, :shared] = places[before, :shared]
        if shared < length:  # Otherwise the row is a copy of the one before.
            places[index, shared:length] = np.arange(packed_tokens, packed_tokens + length - shared)
            sources.append(np.arange(index * width + shared, index * width + length))
            keys.append(places[index, :length])
            packed_tokens += length - shared
    if packed_tokens == places.size:
        return None

    query_counts, key_counts = [len(one) for one in sources], [len(one) for one in keys]
    parts = [np.cumsum([0, *query_counts]), np.cumsum([0, *key_counts]), np.concatenate(keys), np.concatenate(sources)]
    uploaded = _upload([*parts, places.flatten()], device)
    query_bounds, key_bounds, key_places, source_places, flat_places = uploaded
    shares_starts = key_counts != query_counts
    sequences = Sequences(
        query_counts, key_counts, query_bounds.int(), key_bounds.int(), key_places if shares_starts else None
    )
    return Packing(sequences, source_places, flat_places.view(places.shape))


def common_start(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many ids two sequences have in common at their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _upload(arrays: Sequence[np.ndarray], device: torch.device) -> Sequence[Tensor]:
    """Return the arrays on the device, through one copy."""
    sizes = [len(array) for array in arrays]
    uploaded = torch.empty(sum(sizes), dtype=torch.long, device=device)
    with on_host():
        uploaded.copy_(torch.from_numpy(np.concatenate(arrays)))
    return uploaded.split(sizes)


def _needed_rows(batch: Tensors, places: Tensor) -> list[np.ndarray]:
    """Return, on the host, each row's ids up to the last of its `places`. Every row keeps at least one."""
    ids = batch["ids"]
    if ids.is_meta or _DRY_START in batch:
        return _made_up_rows(batch)
    with on_host():  # The GPU is idle: it has just been waited for, to find the places.
        downloaded = torch.cat([ids.flatten(), places]).cpu().numpy()
    rows = downloaded[: ids.numel()].reshape(ids.shape)
    row_of_place, columns = np.divmod(downloaded[ids.numel() :], ids.shape[1])
    lengths = np.ones(len(rows), dtype=np.int64)
    np.maximum.at(lengths, row_of_place, columns + 1)
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


# A dry run has no ids to pack by. It is told the rows' lengths through the shapes of inputs that hold no bytes.


def dry_inputs(lengths: Sequence[int], shared_tokens: int, shared_with_previous: Sequence[int] = ()) -> Tensors:
    """Return the inputs that tell a dry run of rows of these lengths, longest first, which share so long a start.

    `shared_with_previous` says for each row how long a start it has in common with the row before, as a pair's do.
    """
    shapes = itertools.zip_longest(shared_with_previous, lengths, fillvalue=0)
    inputs = {f"{_DRY_ROW}{index}": torch.empty(*shape, 0) for index, shape in enumerate(shapes)}
    return inputs | {_DRY_START: torch.empty(shared_tokens, 0)}


def _made_up_rows(batch: Tensors) -> list[np.ndarray]:
    """Return ids as `dry_inputs` described them. Rows that it did not describe are whole, and share nothing."""
    count, width = batch["ids"].shape
    rows: list[np.ndarray] = []
    for index in range(count):
        row = np.full(width, index + 1)
        if f"{_DRY_ROW}{index}" in batch:
            shared, length = batch[f"{_DRY_ROW}{index}"].shape[-3:-1]
            row = row[:length]
            if shared:
                row[:shared] = rows[-1][:shared]
            row[: min(batch[_DRY_START].shape[-2], len(row) - 1)] = 0
        rows.append(row)
    return rows


# Teaching a network of transformers' to take a packed row.


def accept_packing(network: Any) -> None:
    """Make the network's decoder take the keyword `packing`. Without that keyword it runs as before."""
    decoder = network.get_decoder()
    for block in find_blocks(decoder) or _only_block(decoder):
        _PackedBlock(block, decoder.config)


def _only_block(decoder: nn.Module) -> list[nn.Module]:
    return [block for child in decoder.modules() if isinstance(child, nn.ModuleList) for block in child][:1]


class _PackedBlock:
    """Wraps one block, to switch its attention and its row mixers for as long as it runs a packed row.

    The switch is made by each block, and not around the decoder, because gradient checkpointing runs a block again
    after the decoder has returned. `checkpointing=deep` even runs its attention again after the block has returned.
    """

    def __init__(self, block: nn.Module, config: Any) -> None:
        self._config = config
        self._packing: Packing | None = None  # Of the block's latest call. Not every block passes keywords on.
        for_good = ExitStack()
        wrap_forward(block, self._run_block, for_good)
        for name, child in block.named_children():
            if name in ROW_MIXERS:
                wrap_forward(child, self._run_mixer, for_good)
        for module in block.modules():
            if hasattr(module, "is_causal") and hasattr(module, "config"):
                module.layer_ops = PLAIN  # type: ignore[assignment]
                wrap_forward(module, self._run_attention, for_good)

    def _run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._packing = kwargs.get("packing")
        return forward(*args, **kwargs)

    def _run_attention(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("packing") is None:
            return forward(*args, **kwargs)
        usual = self._config._attn_implementation
        self._config._attn_implementation = ATTENTION_NAME
        try:
            return forward(*args, **kwargs)
        finally:
            self._config._attn_implementation = usual

    def _run_mixer(self, forward: Callable[..., Any], /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        packing = self._packing
        if packing is None:
            return forward(hidden_states, *args, **kwargs)
        # Rows are padded on the right, where a causal layer needs no mask.
        return packing.pack(forward(packing.unpack(hidden_states), *args, **kwargs | {"attention_mask": None}))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    packing: Packing,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Serve as transformers' attention function, which is given (1, heads, tokens, head width)."""
    scoring = Scoring(scaling, dropout, _window_of(module), softcap)
    # Autocast has no rule for the kernel that takes lengths, and a mask must have the dtype of the scores.
    by_token = [tensor.transpose(1, 2).to(product_dtype(tensor)) for tensor in (query, key, value)]
    return module.layer_ops.attend_packed(*by_token, packing.sequences, scoring), None


def _window_of(attention: Any) -> int | None:
    """Return how many tokens this attention layer looks back, or None if it sees all."""
    layer_types = getattr(attention.config, "layer_types", None)
    if layer_types and layer_types[attention.layer_idx] != "sliding_attention":
        return None
    return getattr(attention.config, "sliding_window", None)


AttentionInterface.register(ATTENTION_NAME, _attend)
