"""Causal language models: any that transformers has, and the instruction-tuned releases of releases.py by name."""

from collections.abc import Mapping
from typing import Any

from nbmem import settings as parse
from nbmem.data.cells import clean
from nbmem.data.chats import read_chats
from nbmem.data.examples import Listing
from nbmem.data.source import DataSource
from nbmem.models.catalog import FamilySpec
from nbmem.models.language.releases import RELEASES
from nbmem.models.language.vision.spec import with_vision
from nbmem.models.source import Source
from nbmem.settings import Setting, Trait

DEFAULT_MAX_TOKENS = 2048
DEFAULT_BETA = 0.1


def _read_data(source: DataSource, options: Mapping[str, Any]) -> Listing:
    return read_chats(source, options.get("prompt_column"), options.get("answer_column"))


def _recognises(source: Source) -> bool:
    """Return whether a config is that of a causal language model. `Architecture` says later if it can be trained."""
    config = source.config("config.json")
    if config.get("model_type") in (None, "whisper"):
        return False
    classes = config.get("architectures")
    has_towers = "vision_config" in config  # Qwen2.5-VL and PaddleOCR-VL have no `text_config` beside it.
    if not classes:
        return "vocab_size" in config or has_towers
    if has_towers and str(classes[0]).endswith("ForConditionalGeneration"):
        return True
    return str(classes[0]).endswith(("ForCausalLM", "LMHeadModel"))


def _parse_max_tokens(value: Any) -> int:
    count = parse.count(value)
    if count < 8:
        raise ValueError("8 or more")
    return count


def _parse_tokens(value: Any) -> tuple[str, ...]:
    """Read a list of tokens, or one text with commas or newlines between them. Only in a list may one hold a comma."""
    listed = value if isinstance(value, list | tuple) else parse.text(value).replace(",", "\n")
    return tuple(dict.fromkeys(clean(token) for token in parse.texts(listed)))


_OF_TEXT = Trait.FROZEN | Trait.DATA

_LOADING_CODE = """\
from transformers import pipeline

model = pipeline("text-generation", FOLDER)
chat = [{"role": "user", "content": "Your text"}]  # If your data has a system message, put that first.
print(model(chat, do_sample=False)[0]["generated_text"][-1]["content"])"""

_FOR_TEXT = FamilySpec(
    name="language",
    title="Language model",
    purpose="answers in text",
    data_help="It is a CSV, JSON Lines or Parquet file of conversations or of prompts and answers, or plain text.",
    read_data=_read_data,
    recognises=_recognises,
    models=RELEASES,
    batch_size=8,
    lr=2e-5,
    epochs=2,
    options={
        "max_tokens": Setting(
            "auto",
            f"The longest sequence. auto is {DEFAULT_MAX_TOKENS}, or the model's context if that is shorter.",
            _parse_max_tokens,
            ("auto",),
            traits=_OF_TEXT | Trait.COMMON,
            hint="such as 1024",
        ),
        "prompt_column": Setting(None, "The column of prompts, if its name is unusual.", parse.text, traits=_OF_TEXT),
        "answer_column": Setting(None, "The column of answers, if its name is unusual.", parse.text, traits=_OF_TEXT),
        "tool_format": Setting(
            "own",
            "How tool calls are written: by the model's own chat template, or as JSON in tags for one that has none.",
            choices=("own", "hermes"),
            traits=_OF_TEXT,
        ),
        "new_tokens": Setting(
            (), "Tokens to add to the tokenizer, with commas between them.", _parse_tokens, traits=_OF_TEXT
        ),
        "beta": Setting(DEFAULT_BETA, "For DPO: a higher value keeps the model closer to its base.", parse.positive),
        "pack": Setting(
            "auto",
            "A batch runs without padding, and a start that its examples share runs once. auto is on where it can be.",
            parse.boolean,
            ("auto",),
        ),
        "sample_prompts": Setting(
            (), "The prompts of the samples, one on each line.", parse.texts, traits=Trait.COMMON
        ),
        "sample_tokens": Setting(128, "The longest answer of a sample, in tokens.", parse.count, traits=Trait.NONE),
    },
    splits={"attention": ("*attn.*", "*attention.*"), "mlp": ("*.mlp", "*.feed_forward")},
    loading_code=_LOADING_CODE,
    has_tokens=True,
    read_replay_data=lambda source: _read_data(source, {}),
    writes_replay_data=True,
)
SPEC = with_vision(_FOR_TEXT)
