"""Turns text into token ids, a piece at a time.

Two problems are solved here.

Cost. A tokenizer needs over a hundred bytes of memory for each byte that it is given, and the prompts of one
conversation repeat each other. So text is cut into pieces whose tokens do not depend on their neighbours, and the
tokens of recent pieces are remembered. A tokenizer finds its added tokens before it does anything else, which makes the
place before one a safe cut. Plain text is cut between words.

Control tokens that someone typed. A tokenizer cannot tell the `<|im_end|>` that the template wrote from one in a user's
question. `escape` puts a mark inside the typed one, so that it is no longer found. The mark is deleted after the search
for added tokens and before all other steps, so the characters become the tokens of ordinary text.

The invariant: for text without a mark, `encode` gives exactly the ids that the tokenizer gives for the whole text.
"""

import functools
import json
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nbmem.errors import InputError

ESCAPE_MARK = "\ufdd0"  # Unicode keeps this for programs' own use, and the reader removes it from the data.
PIECE_CHARACTERS = 2**15
CONTEXT_CHARACTERS = 32  # This much of the previous piece makes the tokenizer treat the next piece as mid-text.
REMEMBERED_PIECES = 256
_UP_TO_LAST_SPACE_BETWEEN_WORDS = re.compile(r".*\w(?= \w)", re.DOTALL)
_UP_TO_LAST_LINE = re.compile(r".*\n(?=\w)", re.DOTALL)

Ids = array  # Token ids as unsigned ints: 4 bytes for each, where a list takes 36.


def load_tokenizer(model_name: str, folder: Path) -> Any:
    """Load the tokenizer in a folder, without running any code from there."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The tokenizer of {model_name} cannot be loaded: {cause}") from None
    if not (tokenizer.is_fast and tokenizer.eos_token):
        raise InputError(
            f"The tokenizer of {model_name} needs a tokenizer.json and an eos_token. Add them, in a folder."
        )
    return tokenizer


def byte_tokenizer(*special: str) -> Any:
    """Make a tokenizer with a token for each byte, for random weights. The first of `special` ends a text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[0])


def leading_ids(tokenizer: Any) -> list[int]:
    """Return the BOS token's id if the model expects that before every text, or else nothing."""
    # Gemma 4 cannot read a text without it, yet the tokenizer of its -it releases leaves it to the chat template.
    if tokenizer.bos_token == "<bos>" and "<|turn>" in tokenizer.get_added_vocab():
        return [tokenizer.bos_token_id]
    first = tokenizer("a").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


class Escaper:
    """Marks some control tokens wherever a text holds them, so that they are tokenized as ordinary text."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = [token for token in tokens if len(token) > 1]
        # Most texts hold no first character of any token, and Llama 3 has 256 tokens to look for.
        self._first_characters = {token[0] for token in self._tokens}

    def escape(self, text: str) -> str:
        """Return the text with a mark after the first character of each of the tokens."""
        if not any(character in text for character in self._first_characters):
            return text
        for token in self._tokens:
            text = text.replace(token, token[0] + ESCAPE_MARK + token[1:])
        return text


class PieceTokenizer:
    """Tokenizes in pieces, and adds no special token of its own: a template writes those itself."""

    def __init__(self, tokenizer: Any, template_tokens: Collection[str]) -> None:
        """`template_tokens` are the added tokens that the chat template writes. Text is cut before each."""
        self._core: Tokenizer = tokenizer.backend_tokenizer
        self._core.no_truncation()
        self._core.no_padding()
        self._template_tokens = template_tokens
        # With any of these three flags, whether a token is found depends on what stands before it.
        independent = [
            re.escape(token.content)
            for token in tokenizer.added_tokens_decoder.values()
            if token.content in template_tokens and not (token.lstrip or token.single_word or token.normalized)
        ]
        self._before_template_token = re.compile(f"(?={'|'.join(independent)})") if independent else None
        self._encode_piece = functools.lru_cache(REMEMBERED_PIECES)(self._encode_whole)

    def encode(self, text: str) -> Ids:
        """Return the ids of a text."""
        pieces = self._before_template_token.split(text) if self._before_template_token else [text]
        ids = array("I")
        for piece in pieces:
            ids += self._encode_piece(piece)
        return ids

    def encode_after(self, context: str, text: str) -> Ids:
        """Return the ids with which a model writes `text`, once it has been given the ids of `context`.

        These need not be the ids of `text` alone: SentencePiece puts a space before a text, but not in the middle.
        """
        # If one token would span the seam, as with a newline and an indentation, the text is tokenized apart.
        for before in (context, "\n"):
            before_ids = self.encode(before)
            ids = self.encode(before + text)
            if ids[: len(before_ids)] == before_ids:
                return ids[len(before_ids) :]
        return self.encode(text)

    def encode_long(self, parts: Iterable[str]) -> Iterator[Ids]:
        """Yield, some thousands at a time, the ids of the one text that `parts` make together."""
        context = ""
        for piece in _cut_between_words(parts):
            yield self.encode_after(context, piece) if context else self.encode(piece)
            context = piece[-CONTEXT_CHARACTERS:]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of these ids, with its special tokens."""
        return self._core.decode(list(ids), skip_special_tokens=False)

    def _encode_whole(self, piece: str) -> Ids:
        core = self._core_that_drops_marks if ESCAPE_MARK in piece else self._core
        (encoding,) = core.encode_batch_fast([piece], add_special_tokens=False)  # "fast" computes no offsets.
        return array("I", encoding.ids)

    @functools.cached_property
    def _core_that_drops_marks(self) -> Tokenizer:
        """Return a copy of the tokenizer whose normalizer deletes the marks. Most data never needs it."""
        settings = json.loads(self._core.to_str())
        normalizers = [{"type": "Replace", "pattern": {"String": ESCAPE_MARK}, "content": ""}]
        if settings["normalizer"]:
            normalizers.append(settings["normalizer"])
        settings["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        for token in settings["added_tokens"]:
            if token["special"] or token["content"] in self._template_tokens:
                token["normalized"] = False  # Or it would be looked for again once the mark is gone.
        return Tokenizer.from_str(json.dumps(settings))


def _cut_between_words(parts: Iterable[str]) -> Iterator[str]:
    """Join the parts of a text, and cut it into long pieces at places that tokens do not span."""
    held = ""
    for part in parts:
        if len(held) >= PIECE_CHARACTERS:
            piece = _UP_TO_LAST_SPACE_BETWEEN_WORDS.match(held) or _UP_TO_LAST_LINE.match(held)
            cut = piece.end() if piece else len(held)
            yield held[:cut]
            held = held[cut:]
        held += part
    yield held
