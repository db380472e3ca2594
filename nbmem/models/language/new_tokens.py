"""The option `new_tokens`: adds them to the tokenizer and to its exported files. `new_rows.py` has their rows."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from nbmem.errors import InputError

NewRows = Mapping[int, Sequence[int]]  # For each new token's id, the ids of the pieces of its text.


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> NewRows:
    """Add the tokens to the tokenizer. They are not special, so decoding keeps them and a prompt may hold them.

    One that the tokenizer has already keeps its id and its row. The base may be a run that added it.
    """
    vocabulary = tokenizer.get_vocab() if tokens else {}
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens}
    for token, ids in pieces.items():
        if not ids:
            raise InputError(
                f"The model's tokenizer drops {token!r}. Remove it from `new_tokens`.", setting="new_tokens"
            )
    new = [token for token in pieces if token not in vocabulary]
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in new])
    return {tokenizer.convert_tokens_to_ids(token): pieces[token] for token in new}


def write_tokens(folder: Path, tokenizer: Any, new_rows: NewRows) -> None:
    """Add the new tokens to the copies of the base's tokenizer files in a folder, and change nothing else in them."""
    if not new_rows:
        return
    core = json.loads(tokenizer.backend_tokenizer.to_str())
    added = {entry["id"]: entry for entry in core["added_tokens"] if entry["id"] in new_rows}

    # This file needs every added token, also those that the base listed elsewhere: a gap would shift the new ids.
    file = folder / "tokenizer.json"
    released = json.loads(file.read_bytes()) if file.exists() else core
    _write_json(file, released | {"added_tokens": core["added_tokens"]})

    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if "added_tokens_decoder" in config:
        for token_id, entry in added.items():
            config["added_tokens_decoder"][str(token_id)] = {key: entry[key] for key in entry if key != "id"}
        _write_json(file, config)

    file = folder / "added_tokens.json"
    if file.exists():
        _write_json(file, json.loads(file.read_bytes()) | {entry["content"]: entry["id"] for entry in added.values()})


def _write_json(file: Path, values: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(values, ensure_ascii=False, indent=2), encoding="utf-8")
