"""Rows for the symbols that a run adds to a pretrained vocabulary, in its embeddings and output layers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.weight_files import Stored

MOST_SYMBOLS_SHOWN = 12


def with_new_rows(stored: Stored, count: int) -> Stored:
    """Return a stored tensor with `count` more rows, each the mean of the old ones.

    An average row changes the model least: in an output layer its logit is the mean of the others, so the new symbol
    starts out unlikely.
    """
    (dtype, shape), read = stored

    def read_with_new_rows() -> Tensor:
        old = read()
        # A delta file needs the exact values of its base. A mean taken in fp32 would differ between machines.
        mean = old.double().mean(0, keepdim=True).to(old.dtype)
        return torch.cat([old, mean.expand(count, *old.shape[1:])])

    return (dtype, (shape[0] + count, *shape[1:])), read_with_new_rows


def require_trainable(model: nn.Module, names: Iterable[str], symbols: Sequence[str]) -> None:
    """Raise if symbols were added and one of the named parameters, which hold their rows, is frozen."""
    frozen = [name for name in names if not model.get_parameter(name).requires_grad]
    if symbols and frozen:
        raise InputError(
            f"The transcripts have symbols that the model lacks: {describe_symbols(symbols)}. It can learn them only "
            f"in layers that this run freezes ({', '.join(frozen)}). Train those too, without `lora`, or respell the "
            "transcripts.",
            setting="train",
            choices={"all": "Train every layer, and learn the new symbols."},
        )


def describe_symbols(symbols: Sequence[str]) -> str:
    """List symbols for a message. A lone character comes with its code point, because many look alike."""
    shown = []
    for symbol in symbols[:MOST_SYMBOLS_SHOWN]:
        if len(symbol) == 1:
            shown.append(f"{symbol!r} (U+{ord(symbol):04X})")
        else:
            shown.append(repr(symbol))
    listed = ", ".join(shown)
    if len(symbols) > len(shown):
        return f"{listed} and {len(symbols) - len(shown):,} more"
    return listed
