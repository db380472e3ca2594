"""The tokenizer, as llama.cpp rebuilds it: its tokens, its merges, and the name of the rule that splits text first.

llama.cpp has a fixed set of such rules. The right one is found by what the tokenizer does to a probe, so it does not
matter how its files spell the rule, or which tokens were added. It is the tokenizer that training used.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import gguf
import regex

from nbmem.models.language.gguf_export import refusal

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
# By llama.cpp's name for it, the published patterns of each rule. Each pattern splits what the one before has left.
_SPLITTING_RULES = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}|\P{N}+", _GPT2],
    "llama-bpe": [rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"],
    "qwen2": [rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"],
    "qwen35": [rf"(?i:{_ENDINGS})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"],
    "tekken": [
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ],
}
# No two of those rules split this alike.
_PROBE = (
    "It's  1234567 o'clock, WE'LL say:\n\n  (camelCase HTTPServer)\t/a/b.\n/c 3.14  नमस्ते 你好，世界！ é🙂 \r\n end "
)
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp leaves control tokens out of an answer. These of Gemma 4 mark its calls and thoughts, which are parsed.
_SHOWN_SPECIAL_TOKEN = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)
_MERGE_THAT_NEVER_APPLIES = "[PAD] [PAD]"  # llama.cpp refuses a file without merges, as a tokenizer of bytes has.


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, rows: int) -> None:
    """State the tokenizer, with a token for each of the embedding's `rows`."""
    stated = json.loads(tokenizer.backend_tokenizer.to_str())
    if stated["model"]["type"] != "BPE":
        raise refusal(f"its tokenizer is of the type {stated['model']['type']}")
    if stated["model"].get("byte_fallback"):
        _require_gemmas_spaces(tokenizer.backend_tokenizer)
        writer.add_tokenizer_model("gemma4")
        writer.add_token_scores([0.0] * rows)  # Merges decide, but some readers insist on scores.
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_rule(tokenizer.backend_tokenizer))
    writer.add_add_space_prefix(False)

    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    writer.add_token_list([by_id.get(index, f"[PAD{index}]") for index in range(rows)])
    writer.add_token_types([_token_type(by_id.get(index), added.get(index)) for index in range(rows)])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in stated["model"]["merges"]]
    writer.add_token_merges(merges or [_MERGE_THAT_NEVER_APPLIES])


def add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any, stop_ids: Sequence[int], *, adds_bos: bool) -> None:
    """State how a text begins, and the tokens that end an answer. The first of `stop_ids` ends a turn."""
    # Left unstated, the BOS would be token 11.
    writer.add_bos_token_id(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_eot_token_id(stop_ids[0])
    further = [one for one in stop_ids[1:] if one != tokenizer.eos_token_id]
    if further:
        writer.add_eom_token_id(further[-1])
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(False)


def _token_type(token: str | None, added: Any) -> gguf.TokenType:
    if token is None:
        return gguf.TokenType.UNUSED
    if added is None:
        return gguf.TokenType.BYTE if _BYTE_TOKEN.fullmatch(token) else gguf.TokenType.NORMAL
    if added.special and not _SHOWN_SPECIAL_TOKEN.fullmatch(token):
        return gguf.TokenType.CONTROL
    return gguf.TokenType.USER_DEFINED


def _splitting_rule(backend: Any) -> str:
    """Return llama.cpp's name for the way in which a byte-level tokenizer splits text before it merges."""
    is_text_changed = backend.normalizer and backend.normalizer.normalize_str(_PROBE) != _PROBE
    if backend.pre_tokenizer and backend.decoder and not is_text_changed:
        pieces = [backend.decoder.decode([piece]) for piece, _ in backend.pre_tokenizer.pre_tokenize_str(_PROBE)]
        for name, patterns in _SPLITTING_RULES.items():
            expected = [_PROBE]
            for pattern in patterns:
                expected = [piece for text in expected for piece in regex.findall(pattern, text)]
            if pieces == expected:
                return name
    raise refusal("its tokenizer splits text by a rule that nbmem does not know")


def _require_gemmas_spaces(backend: Any) -> None:
    """Raise unless the tokenizer only writes each space as ▁. That of Llama 2 also puts one before the text."""
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    pieces = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
    if [piece for piece, _ in pieces] != [_PROBE.replace(" ", "▁")]:
        raise refusal("its tokenizer is SentencePiece's")
