"""A stand-in for T5 in the export of a HunyuanDiT that was trained without it.

The stock pipeline cannot run without a T5. This one reads nothing, and gives the zeros that training gave.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from nbmem.models.diffusion.configs import INDEX
from nbmem.models.diffusion.pipeline import write_json

_BLANK_TOKENIZER = ["transformers", "PreTrainedTokenizerFast"]  # As the pipeline's index names it.


def has_t5(index: Mapping[str, Any]) -> bool:
    """Return whether a pipeline's index lists a real T5."""
    return index.get("tokenizer_2") not in ([None, None], _BLANK_TOKENIZER)


def write_blank_t5(folder: Path, width: int) -> None:
    """Add a tokenizer that drops every character, and a T5 with no layers and one embedding of zeros, to a pipeline."""
    from tokenizers import Regex, Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast, T5Config, T5EncoderModel

    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer.normalizer = normalizers.Replace(Regex(r"[\s\S]"), "")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder / "tokenizer_2")

    t5 = T5EncoderModel(T5Config(vocab_size=1, d_model=width, num_layers=0))
    nn.init.zeros_(t5.shared.weight)
    t5.save_pretrained(folder / "text_encoder_2")

    index = json.loads((folder / INDEX).read_bytes())
    index["text_encoder_2"] = ["transformers", "T5EncoderModel"]
    index["tokenizer_2"] = _BLANK_TOKENIZER
    write_json(folder / INDEX, index)
