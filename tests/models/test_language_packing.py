"""A packed row, with shared starts computed once, gives what the padded batch gives."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from nbmem import hardware
from nbmem.data.conversations import Conversation
from nbmem.forecast.trace import Tracer
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language import batches, packing
from nbmem.models.language.sequences import Tokenized
from nbmem.worker.doctor import plain_plan

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": 50, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0, "initializer_range": 0.2}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
SLIDING = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
ARCHITECTURES = {
    "llama": GROUPED | {"num_hidden_layers": 1},
    "qwen3": GROUPED,
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.1, "attn_implementation": "eager"},
    "gemma3_text": SLIDING,
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": GROUPED | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
}
SYSTEM = [5, 6, 7, 8, 9, 10, 11]
# Two share a start and two a longer one. One is the start of another, one is a copy, and one shares nothing.
ROWS = [[*SYSTEM, 20, 21, 22], [30, 31, 32], [*SYSTEM, 20, 23], [*SYSTEM, 40], SYSTEM, [*SYSTEM, 40]]


def padded(rows):
    """Return the rows as a batch, and the places of all their tokens."""
    width = max(map(len, rows)) + 1
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    return {"ids": ids}, ids.flatten().nonzero()[:, 0]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_hidden_states_and_gradients_are_those_of_each_row_alone(kind):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind]))
    packing.accept_packing(network)
    decoder = network.get_decoder()
    embedded = []
    network.get_input_embeddings().register_forward_hook(lambda _, ids, __: embedded.append(ids[0].numel()))

    found = packing.hidden_at(decoder, *padded(ROWS))
    expected = torch.cat([decoder(input_ids=torch.tensor([row]), use_cache=False)[0][0] for row in ROWS])

    assert embedded[0] == len(SYSTEM) + 3 + 3 + 1 + 1
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    weights, slope = list(decoder.parameters()), torch.randn_like(found)
    gradients = [torch.autograd.grad(hidden, weights, slope) for hidden in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(255, 257), min_size=1, max_size=6), min_size=1, max_size=6))
def test_each_distinct_start_is_in_the_packed_row_once(rows):
    plan = packing.plan_packing([np.array(row) for row in rows], torch.device("cpu"))
    starts = {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}
    if plan is None:
        assert len(starts) == len(rows) * max(map(len, rows))
        return
    ids = padded(rows)[0]["ids"][:, :-1]
    assert len(plan.sources) == len(starts)
    assert torch.equal(plan.unpack(plan.pack(ids)) * (ids != 0), ids)


def test_a_dry_run_packs_the_rows_that_it_is_told_of():
    row = {"ids": torch.empty(30), **packing.dry_inputs([30, 25, 22], shared_tokens=20)}
    batch = {name: torch.empty(4, *tensor.shape, device="meta") for name, tensor in row.items()}
    plan = packing.plan_packing(packing._needed_rows(batch, torch.empty(0)), torch.device("meta"))
    assert plan.sequences.query_counts == [30, 5, 2, 30]


@pytest.mark.parametrize(("gpu", "precision"), [("t4", "fp16-mixed"), ("a100", "bf16-true")])
def test_a_system_prompt_is_forecast_once_for_a_batch_and_with_no_mask(tiny, tmp_path, gpu, precision):
    said = [
        {"system": "Add them. " * 20, "user": f"{number} + 1", "assistant": "2" * number} for number in range(1, 21)
    ]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns.items()]} for turns in said]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def trace(pack):
        recipe = tiny("language").replace(data=tmp_path / "train.jsonl", batch_size=8, replay=0, options={"pack": pack})
        plan = plain_plan(recipe, precision=precision)
        return Tracer(load_family(plan.recipe), Dataset.read(plan.recipe), hardware.find(gpu)).step(plan)

    packed, padded = trace("auto"), trace(False)
    assert not packed.quadratic_attention
    assert sum(packed.block_bytes) < 0.5 * sum(padded.block_bytes)


def test_the_sequences_of_one_conversation_share_a_batch_and_every_sequence_is_met():
    def sequence(source, part):
        return Tokenized("", tokens=part, source=source, part=part, spans=(), ids=None, tokenizer=None)

    sources = [Conversation("", str(number)) for number in range(9)]
    examples = [sequence(source, part) for source in sources for part in (1, 3)]
    epoch = batches.batches_by_conversation(examples, 4, random.Random(0))
    assert [len({one.source for one in batch}) for batch in epoch] == [2] * 5
    assert {one for batch in epoch for one in batch} == set(examples)
    assert batches.batches_by_conversation(examples[::2], 4, random.Random(0)) is None
