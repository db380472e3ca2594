"""A tiny model and data for tests: a byte-level Llama with a tied head and grouped-query attention, and some sums."""

import json
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, LlamaForCausalLM

from nbmem.models.language.tokens import byte_tokenizer
from nbmem.recipe import Recipe

TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' + message.content + '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
NUMBERS = ("zero", "one", "two", "three", "four")


def tiny_tokenizer() -> Any:
    """Return a tokenizer of bytes, with a chat template and its tokens."""
    tokenizer = byte_tokenizer("</s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>")
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def write_tiny(folder: Path) -> Recipe:
    """Write the model and twenty sums into a folder, and return a recipe that trains it for four steps."""
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder / "model")
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = [
        {
            "prompt": f"What is {first} + {second}?",
            "answer": f"{NUMBERS[first]} and {NUMBERS[second]}: {first + second}",
        }
        for first in range(5)
        for second in range(4)
    ]
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return Recipe(folder / "model", data=folder / "data", batch_size=4, steps=4, lr=1e-3, options={"sample_tokens": 16})
