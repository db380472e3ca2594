"""The checks of test_every_family.py can fail: each catches a small fault that is put into its technique."""

import pytest
import torch

from nbmem.techniques import checkpointing, int12
from nbmem.techniques.clipping import Clipper
from nbmem.techniques.offload import Offloader
from nbmem.techniques.rounding import Rounder
from tests.techniques import test_every_family as checks


def clip_each_gradient_alone(monkeypatch):
    monkeypatch.setattr(Clipper, "uses_own_norm", True)


def forget_to_write_back_the_optimizers_state(monkeypatch):
    evict = Offloader._evict

    def evict_without_state(store, group):
        if group.category == "optimizer":
            group.is_changed = False
        evict(store, group)

    monkeypatch.setattr(Offloader, "_evict", evict_without_state)


def checkpoint_only_one_block(monkeypatch):
    monkeypatch.setattr(checkpointing, "checkpointed_count", lambda setting, _: 0 if setting == "off" else 1)


def drop_the_lower_4_bits(monkeypatch):
    unpack = int12.unpack

    def unpack_8_bits(packed, part):
        size = len(packed) * int12.BLOCK // int12.packed_bytes(int12.BLOCK)
        return unpack(packed.clone().index_fill_(0, torch.arange(size, size + size // 2), 0), part)

    monkeypatch.setattr(int12, "unpack", unpack_8_bits)


def lose_a_thousandth_of_a_wide_layers_gradient(monkeypatch):
    in_chunks = checkpointing._in_chunks

    def leaky(*arguments):
        output = in_chunks(*arguments)
        output.register_hook(lambda gradient: 0.999 * gradient)
        return output

    monkeypatch.setattr(checkpointing, "_in_chunks", leaky)


def never_store_the_rounded_weights_of_vectors(monkeypatch):
    round_into = Rounder.round_into

    def round_only_long_tensors(rounder, target, exact, seed):
        if target.numel() > 1000:
            round_into(rounder, target, exact, seed)

    monkeypatch.setattr(Rounder, "round_into", round_only_long_tensors)


CASES = [
    (clip_each_gradient_alone, checks.test_by_default_all_gradients_are_clipped_together_and_each_moves_its_weight, []),
    (
        forget_to_write_back_the_optimizers_state,
        checks.test_exact_techniques_give_the_same_bits_in_fewer_bytes,
        ["offload"],
    ),
    (
        checkpoint_only_one_block,
        checks.test_exact_techniques_give_the_same_bits_in_fewer_bytes,
        ["blocks"],
    ),
    (drop_the_lower_4_bits, checks.test_12_bit_weights_follow_fp32_and_train_alike_under_the_exact_techniques, []),
    (lose_a_thousandth_of_a_wide_layers_gradient, checks.test_deep_checkpointing_differs_only_in_the_order_of_sums, []),
    (never_store_the_rounded_weights_of_vectors, checks.test_16_bit_weights_follow_fp32_and_frozen_ones_stay, []),
]


@pytest.mark.parametrize(("put_in_fault", "check", "arguments"), CASES, ids=[case[0].__name__ for case in CASES])
def test_a_check_fails_on_a_deliberate_fault(two_steps, monkeypatch, put_in_fault, check, arguments):
    check(two_steps, "whisper", *arguments)
    put_in_fault(monkeypatch)
    with pytest.raises(AssertionError):
        check(two_steps.__wrapped__, "whisper", *arguments)  # Past the cache of runs, which must stay free of faults.
