"""A pipeline's frozen text encoders, each with its tokenizer: CLIP, BERT, T5 and Qwen3.

Most of these models attend to a caption's padding, so a run pads all its captions to one length. That is the model's
default, or more if a training caption needs more. An even longer validation caption or prompt gets the length that it
needs. A text is cut only at the model's maximum.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from nbmem.data.pictures import Picture
from nbmem.models.diffusion.overflow import guard, guard_attention
from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.task import Encoder

MOST_ADDED_TOKENS = 16  # An upper bound on the tokens that a tokenizer and a chat template put around a caption.
# Stands in for a tokenizer that is not downloaded yet: up to six Latin letters, or any other character, are a token.
_ROUGH_TOKEN = re.compile(r"[A-Za-z]{1,6}|\S")


@dataclass(frozen=True)
class Lengths:
    """The lengths that an encoder reads, in tokens: `padded` for every caption, and up to `most` for a longer one."""

    padded: int
    most: int
    step: int = 64  # A length above `padded` is rounded up to a multiple of this.

    @classmethod
    def fixed(cls, tokens: int) -> Self:
        return cls(tokens, tokens)

    @classmethod
    def from_option(cls, value: int | str, *, default: int, most: int, step: int = 64) -> Self:
        """Return the lengths that an option asks for: a number fixes the length, and `auto` lets it grow."""
        if value == "auto":
            return cls(default, most, step)
        return cls.fixed(int(value))

    def holding(self, tokens: int) -> int:
        """Return the length that a caption of so many tokens is padded or cut to."""
        if tokens <= self.padded:
            return self.padded
        return min(self.most, math.ceil(tokens / self.step) * self.step)


@dataclass
class TextEncoder:
    """One text encoder of a pipeline, which turns a caption into tensors of the batch."""

    title: str  # For messages.
    pipeline: Pipeline
    component: str
    lengths: Lengths
    # Runs the network on a batch of tokens, and returns the tensors that join the batch.
    run: Callable[[Any, Tensors], Tensors]
    # Prepares a caption for the tokenizer as the stock pipeline does, such as by applying a chat template.
    as_read: Callable[[str], str] = str

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None under `random_weights` where it would have to be downloaded."""
        return self.pipeline.tokenizer(self.component.replace("text_encoder", "tokenizer"))

    # Lengths.

    def count(self, text: str) -> int:
        """Return how many tokens a caption has before it is padded or cut."""
        return len(self.tokenizer(self.as_read(text), verbose=False)["input_ids"])

    def length_of(self, text: str) -> int:
        """Return the length that a caption is padded or cut to. It is an estimate until the tokenizer is downloaded."""
        most_tokens = len(text.encode()) + MOST_ADDED_TOKENS  # No token is shorter than a byte.
        if self.lengths.holding(most_tokens) == self.lengths.padded:
            return self.lengths.padded
        if self.pipeline.has_small_files and self.tokenizer is not None:
            return self.lengths.holding(self.count(text))
        return self.lengths.holding(len(_ROUGH_TOKEN.findall(text)))

    def cuts(self, text: str) -> bool:
        return self.count(text) > self.length_of(text)

    def unknown_pieces(self, text: str) -> list[str]:
        """Return the pieces of a caption that the vocabulary lacks. They all become one and the same token."""
        # The end token is left out, because it is CLIP's unknown token as well.
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
        return [text[start:end].strip() for token, (start, end) in spans if token == self.tokenizer.unk_token_id]

    # Encoding.

    def tokens(self, text: str) -> Tensors:
        """Return a caption's `input_ids` and `attention_mask`."""
        length = self.length_of(text)
        if self.tokenizer is None:
            return bytes_as_tokens(text, length)
        tokens = self.tokenizer(self.as_read(text), padding="max_length", max_length=length, truncation=True)
        return {name: torch.tensor(tokens[name]) for name in ("input_ids", "attention_mask")}

    def most_positions(self, captions: Sequence[str]) -> int:
        """Return the length of the longest tensor that `tokens` makes of these captions."""
        return max(map(self.length_of, captions), default=self.lengths.padded)

    def network(self) -> NetworkSpec:
        return self.pipeline.network(self.component, _encoding_stack, rename=_name_in_stack)

    def encoder(self) -> Encoder:
        """Return this encoder as a task lists it."""

        def largest_inputs(examples: Sequence[Picture]) -> Tensors:
            length = self.most_positions([text for example in examples for text in example.texts])
            return dict.fromkeys(("input_ids", "attention_mask"), torch.zeros(length, dtype=torch.long))

        # The cache's key holds the padded length, and the maximum if a text may be longer than that.
        settings = [self.most_positions([])]
        if self.lengths.most > self.lengths.padded:
            settings.append(self.lengths.most)
        return Encoder(
            part=self.network(),
            reads="text",
            inputs=lambda example: self.tokens(example.text),
            largest_inputs=largest_inputs,
            run=lambda network, tokens, _dtype: self.run(network, tokens),
            settings=tuple(settings),
            blocks=lambda network: list(getattr(network, "block", ())),  # T5's. CLIP and BERT are small.
        )


def bytes_as_tokens(text: str, length: int) -> Tensors:
    """Return a caption's bytes in place of its tokens. That is enough for random weights, and needs no tokenizer."""
    ids = torch.tensor(list(f"{text}\n".encode()[:length].ljust(length, b"\0")))
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def _encoding_stack(model: Any) -> nn.Module:
    """Return the part of a transformers model that encodes, guarded against fp16's overflow."""
    if model.config.model_type in ("t5", "umt5"):
        for block in model.encoder.block:
            attention = block.layer[0].SelfAttention
            feed_forward = block.layer[1].DenseReluDense
            guard_attention(attention.v, attention.o)
            guard(feed_forward.wi_1)
            guard(feed_forward.dropout, feed_forward.wo)  # T5 casts to 16 bits between these two.
        return model.encoder
    if model.config.model_type == "bert":
        model.pooler = None
    return getattr(model, "text_model", model)


def _name_in_stack(key: str) -> str:
    """Return the name that a released file's tensor has in what `_encoding_stack` returns."""
    if key == "shared.weight":  # T5's encoder shares its embedding with a decoder.
        return "embed_tokens.weight"
    if key.startswith(("encoder.block.", "encoder.final_layer_norm.", "encoder.embed_tokens.")):
        return key.removeprefix("encoder.")
    return key.removeprefix("text_model.")


class Qwen(TextEncoder):
    """Qwen3, which reads a caption as a user's turn.

    The states after each of `layer_counts` layers are joined along the channels. Later layers are never loaded.
    """

    def __init__(self, pipeline: Pipeline, lengths: Lengths, layer_counts: Sequence[int], *, thinks: bool) -> None:
        super().__init__("Qwen3", pipeline, "text_encoder", lengths, self._states, self._as_turn)
        self.layer_counts = layer_counts
        self.thinks = thinks

    def network(self) -> NetworkSpec:
        return self.pipeline.network(
            self.component, self._shortened, rename=lambda key: key.removeprefix("model."), fp32_streams=True
        )

    def encoder(self) -> Encoder:
        tapped = tuple(count - 1 for count in self.layer_counts)
        return replace(super().encoder(), blocks=lambda network: list(network.layers), tapped_blocks=tapped)

    def _as_turn(self, text: str) -> str:
        turns = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, enable_thinking=self.thinks
        )

    def _shortened(self, model: Any) -> nn.Module:
        """Return the layers that are read, without the final norm, and guarded against fp16's overflow."""
        stack = model.base_model
        del stack.layers[max(self.layer_counts) :]
        stack.norm = nn.Identity()
        for layer in stack.layers:
            guard_attention(layer.self_attn.v_proj, layer.self_attn.o_proj)
            guard(layer.mlp.up_proj)
            guard(layer.mlp.down_proj)
        return stack

    def _states(self, stack: Any, tokens: Tensors) -> Tensors:
        """Run the layers, and return the joined `states` and each caption's number of tokens, as `lengths`."""
        is_real = tokens["attention_mask"].bool()
        positions = torch.arange(is_real.shape[1], device=is_real.device)
        # Given a mask, transformers repeats the keys for each head, which a T4's memory-efficient attention needs.
        mask = (positions <= positions[:, None]) & is_real[:, None, None]
        stream: Tensor = stack.embed_tokens(tokens["input_ids"])
        rotations = stack.rotary_emb(stream, positions[None])
        taken = []
        for count, layer in enumerate(stack.layers, 1):
            stream = layer(stream, attention_mask=mask, position_embeddings=rotations)
            if count in self.layer_counts:
                taken.append(stream)
        return {"states": torch.cat(taken, -1), "lengths": is_real.sum(1)}
