"""Runs Whisper's decoder one token at a time: greedy decoding, and the guess at a clip's language."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache

from nbmem.models.whisper.tokens import Tokens


def empty_cache() -> Any:
    """Return a cache for the keys and values of self-attention and cross-attention."""
    return EncoderDecoderCache(DynamicCache(), DynamicCache())


def next_logits(model: Any, ids: Tensor, encoded: Tensor, cache: Any = None) -> Tensor:
    """Return the fp32 logits of the token after `ids`, for each row. `encoded` is the encoder's output."""
    # The cache is passed by position, because transformers has renamed that argument.
    hidden = model.model.decoder(ids, None, encoded, cache, use_cache=cache is not None)[0]
    return model.proj_out(hidden[:, -1]).float()


def decode_greedily(
    model: Any, prompts: Tensor, encoded: Tensor, generation: Mapping[str, Any], most_tokens: int
) -> list[list[int]]:
    """Return the tokens that follow each row of `prompts`, under the suppressions of a generation config."""
    end = generation["eos_token_id"]
    cache = empty_cache()
    has_ended = torch.zeros_like(prompts[:, 0], dtype=torch.bool)
    written: list[Tensor] = []
    ids = prompts
    for _ in range(most_tokens - prompts.shape[1]):
        logits = next_logits(model, ids, encoded, cache)
        logits[:, generation["suppress_tokens"]] = -torch.inf
        if not written:
            logits[:, generation["begin_suppress_tokens"]] = -torch.inf
        ids = logits.argmax(-1).masked_fill(has_ended, end)[:, None]
        written.append(ids)
        has_ended |= ids[:, 0] == end
        if has_ended.all():
            break
    return torch.cat(written, 1).tolist()


def guess_language(model: Any, encoded: Tensor, tokens: Tokens) -> tuple[dict[str, float], float]:
    """Return the probability of each language for one clip, and the model's readiness to name a language at all.

    After the start token, Whisper writes a language or <|nospeech|>. The readiness is the total probability of
    those tokens. It is near 1 for a released model, and near 0 for one that never learnt to name languages.
    """
    start = torch.tensor([[tokens.start]], device=encoded.device)
    logits = next_logits(model, start, encoded)[0]
    language_ids = tokens.language_ids()
    probabilities = logits[list(language_ids.values())].softmax(0).tolist()
    silence_ids = [tokens.find_special(name) for name in ("nospeech", "nocaptions")]  # It has had both names.
    expected_ids = {*language_ids.values(), *(token for token in silence_ids if token is not None)}
    readiness = float(logits.softmax(0)[sorted(expected_ids)].sum())
    return dict(zip(language_ids, probabilities, strict=True)), readiness
