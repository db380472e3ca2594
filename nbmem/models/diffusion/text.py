"""Frozen text encoders, and what keeps T5 within fp16's range."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.family import Encoder, Part, Tensors

HEADROOM = 64  # A power of two, so that scaling by it rounds nothing. It stretches fp16's 65,504 to 4 million.


@dataclass
class Tokenizer:
    pipeline: Pipeline
    component: str
    class_name: str
    length: int  # Every caption is padded or cut to this.

    @functools.cached_property
    def _loaded(self) -> Any:
        import transformers

        folder = self.pipeline.tokenizer_folder(self.component)
        return folder and getattr(transformers, self.class_name).from_pretrained(folder)

    def __call__(self, text: str) -> Tensors:
        if self._loaded is None:  # Random weights know no vocabulary, so bytes do as well as tokens.
            ids = torch.tensor(list(f"{text}\n".encode()[: self.length].ljust(self.length, b"\0")))
            return {"input_ids": ids, "attention_mask": (ids > 0).long()}
        tokens = self._loaded(text, padding="max_length", max_length=self.length, truncation=True)
        return {name: torch.tensor(tokens[name]) for name in ("input_ids", "attention_mask")}

    def cuts(self, text: str) -> bool:
        if self._loaded is None:
            return False
        return len(self._loaded(text, max_length=self.length + 1, truncation=True)["input_ids"]) > self.length

    def encoder(self, part: Part, run: Callable[[Any, Tensors, torch.dtype], Tensors]) -> Encoder:
        padding = torch.zeros(self.length, dtype=torch.long)
        return Encoder(
            part=part,
            reads="text",
            inputs=lambda example: self(example.text),
            largest_inputs=lambda _: {"input_ids": padding, "attention_mask": padding},
            run=run,
            settings=(self.length,),
        )


def t5_part(pipeline: Pipeline) -> Part:
    return pipeline.part("text_encoder_2", _build_t5, rename=_t5_key)


def _t5_key(key: str) -> str:
    return "embed_tokens.weight" if key == "shared.weight" else key.removeprefix("encoder.")


def _build_t5(config: dict[str, Any]) -> nn.Module:
    """T5's residual stream passes fp16's range, and so do the branches that are added to it.

    Each branch is linear in one of its projections, and has no bias. So that projection's input is shrunk, and the
    branch's output restored in fp32. Weights and matrix products stay in 16 bits, and the stream becomes fp32.
    """
    from transformers import T5Config, T5EncoderModel

    stack = T5EncoderModel(T5Config.from_dict(config)).encoder
    for block in stack.block:
        attention, feed_forward = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        for first, last in ((attention.v, attention.o), (feed_forward.wi_1, feed_forward.wo)):
            first.register_forward_pre_hook(lambda _, inputs: inputs[0] / HEADROOM)
            last.register_forward_hook(lambda _, inputs, output: output.float() * HEADROOM)
    return stack
