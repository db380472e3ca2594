"""Decides which parameters train, and counts them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from nbmem.errors import InputError
from nbmem.settings import check_patterns, last_blocks, matches, split_patterns


def freeze(
    model: nn.Module,
    train: str,
    blocks: Sequence[nn.Module],
    splits: Mapping[str, Sequence[str]],
    never_trained: Iterable[str] = (),
) -> None:
    """Turn `requires_grad` on for the parameters that `train` names, and off for all others.

    `train` is any mixture of `all`, `last:N`, glob patterns, and names of `splits`, which each stand for some patterns.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    allowed = [(name, weight) for name, weight in named if not matches(name, never_trained)]
    check_patterns(train, [name for name, _ in allowed], splits)
    last_count = last_blocks(train)
    if last_count > len(blocks):
        raise InputError(
            f"`train` cannot be {train}. The model has {len(blocks)} blocks: use last:1 to last:{len(blocks)}.",
            setting="train",
        )
    patterns = split_patterns(train, splits)
    in_last_blocks = {weight for block in blocks[len(blocks) - last_count :] for weight in block.parameters()}
    trained = {weight for name, weight in allowed if weight in in_last_blocks or matches(name, patterns)}
    for _, weight in named:
        weight.requires_grad_(weight in trained and weight.is_floating_point())


def count_by_part(model: nn.Module) -> list[tuple[str, int, int]]:
    """Return (part, trained parameters, all parameters) for each part. A stack of numbered blocks is one part."""
    trained: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        part = re.split(r"\.\d+\.|\.[^.]+$", name)[0]  # Up to the first number, or else up to the last dot.
        total[part] += weight.numel()
        if weight.requires_grad:
            trained[part] += weight.numel()
    return [(part, trained[part], total[part]) for part in total]
