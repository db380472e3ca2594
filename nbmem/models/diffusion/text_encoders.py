"""A pipeline's frozen text encoders with their tokenizers: CLIP, BERT, T5 and Qwen3."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.models.diffusion.overflow import guard, guard_attention
from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.task import Encoder


@dataclass
class TextEncoder:
    title: str  # For messages.
    pipeline: Pipeline
    component: str
    length: int  # In tokens. Every caption is padded or cut to this.
    run: Callable[[Any, Tensors], Tensors]  # From the network and a batch of tokens to what the batch gains.
    as_read: Callable[[str], str] = str  # A caption as the stock pipeline hands it to the tokenizer.

    @functools.cached_property
    def tokenizer(self) -> Any:
        """None in a rehearsal with random weights, which downloads nothing."""
        return self.pipeline.tokenizer(self.component.replace("text_encoder", "tokenizer"))

    def tokens(self, text: str) -> Tensors:
        if self.tokenizer is None:  # Random weights know no vocabulary, so bytes do as well as tokens.
            ids = torch.tensor(list(f"{text}\n".encode()[: self.length].ljust(self.length, b"\0")))
            return {"input_ids": ids, "attention_mask": (ids > 0).long()}
        tokens = self.tokenizer(self.as_read(text), padding="max_length", max_length=self.length, truncation=True)
        return {name: torch.tensor(tokens[name]) for name in ("input_ids", "attention_mask")}

    def cuts(self, text: str) -> bool:
        ids = self.tokenizer(self.as_read(text), max_length=self.length + 1, truncation=True)["input_ids"]
        return len(ids) > self.length

    def unknown_pieces(self, text: str) -> list[str]:
        """What its vocabulary lacks. All of that becomes one and the same token."""
        # Without the end token, which is CLIP's unknown token as well.
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
        return [text[start:end].strip() for token, (start, end) in spans if token == self.tokenizer.unk_token_id]

    def part(self) -> NetworkSpec:
        return self.pipeline.part(self.component, _text_stack, rename=_stack_key)

    def longest(self, captions: Sequence[str]) -> int:
        """The most tokens that these become, told without the tokenizer."""
        return self.length

    def encoder(self) -> Encoder:
        def largest_inputs(examples: Sequence[Any]) -> Tensors:
            length = self.longest([text for one in examples for text in one.captions or [one.text]])
            return dict.fromkeys(("input_ids", "attention_mask"), torch.zeros(length, dtype=torch.long))

        return Encoder(
            part=self.part(),
            reads="text",
            inputs=lambda example: self.tokens(example.text),
            largest_inputs=largest_inputs,
            run=lambda network, tokens, dtype: self.run(network, tokens),
            settings=(self.length,),
            blocks=lambda network: list(getattr(network, "block", ())),  # T5's. The others are small.
        )


def _text_stack(model: Any) -> nn.Module:
    """The part of a transformers model that encodes, with what fp16 needs."""
    if model.config.model_type in ("t5", "umt5"):
        for block in model.encoder.block:  # The residual stream becomes fp32 with the first branch added to it.
            attention, feed_forward = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
            guard_attention(attention.v, attention.o)
            guard(feed_forward.wi_1)
            guard(feed_forward.dropout, feed_forward.wo)  # Between the two, T5 casts to 16 bits.
        return model.encoder
    if model.config.model_type == "bert":
        model.pooler = None
    return getattr(model, "text_model", model)


def _stack_key(key: str) -> str:
    """CLIP's released keys begin with `text_model`, which only some versions' modules do. T5 shares its embedding."""
    if key == "shared.weight":
        return "embed_tokens.weight"
    is_in_t5 = key.startswith(("encoder.block.", "encoder.final_layer_norm.", "encoder.embed_tokens."))
    return key.removeprefix("encoder." if is_in_t5 else "text_model.")


class Qwen(TextEncoder):
    """A caption is a user's turn. The states after these many `layers` are joined, and later layers never load."""

    def __init__(self, pipeline: Pipeline, length: int, layers: Sequence[int], *, thinks: bool) -> None:
        def as_turn(text: str) -> str:
            turns = [{"role": "user", "content": text}]
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
            )

        super().__init__("Qwen3", pipeline, "text_encoder", length, self._states, as_turn)
        self.layers = layers

    def part(self) -> NetworkSpec:
        def shortened(model: Any) -> nn.Module:
            stack = model.base_model
            del stack.layers[max(self.layers) :]
            stack.norm = nn.Identity()
            for layer in stack.layers:
                guard_attention(layer.self_attn.v_proj, layer.self_attn.o_proj)
                guard(layer.mlp.up_proj)
                guard(layer.mlp.down_proj)
            return stack

        return self.pipeline.part(
            self.component, shortened, rename=lambda key: key.removeprefix("model."), fp32_streams=True
        )

    def encoder(self) -> Encoder:
        tapped = tuple(count - 1 for count in self.layers)
        return replace(super().encoder(), blocks=lambda network: list(network.layers), tapped_blocks=tapped)

    def _states(self, stack: Any, tokens: Tensors) -> Tensors:
        """With a mask, transformers repeats the keys for each head, which a T4's lean attention kernel needs."""
        is_real = tokens["attention_mask"].bool()
        positions = torch.arange(is_real.shape[1], device=is_real.device)
        mask = (positions <= positions[:, None]) & is_real[:, None, None]
        stream: Tensor = stack.embed_tokens(tokens["input_ids"])
        rotations, taken = stack.rotary_emb(stream, positions[None]), []
        for count, layer in enumerate(stack.layers, 1):
            stream = layer(stream, attention_mask=mask, position_embeddings=rotations)
            taken += [stream] * (count in self.layers)
        return {"states": torch.cat(taken, -1), "lengths": is_real.sum(1)}
