"""Families that learn from captioned pictures: text encoders, caption dropout, prior preservation and prompts."""

import functools
import random
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from nbmem.data.examples import Example
from nbmem.data.images import load_image
from nbmem.models.diffusion.family import LatentDiffusion
from nbmem.models.diffusion.text_encoders import TextEncoder
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.single_file import Layout, has_encoders
from nbmem.models.task import Encoder

_SHOWN_PIECES = 8
_NEVER_CACHED = "With shuffle_tags, captions cannot be cached. The text encoders stay in memory, and run in every step."


class TextToImage(LatentDiffusion):
    @abstractmethod
    def text_encoders(self) -> list[TextEncoder]:
        """The last is the one that passes on most of a caption."""

    @functools.cached_property
    def _text_encoders(self) -> list[TextEncoder]:
        return self.text_encoders()

    def pixels(self, example: Example) -> torch.Tensor:
        return torch.from_numpy(load_image(example, *self.bucket(example)))

    def largest_pixels(self, examples: Sequence[Example]) -> tuple[int, ...]:
        return *self.largest_bucket(examples), 3

    def encoders(self) -> list[Encoder]:
        pictures = Encoder(
            part=self.vae.part("encoder"),
            reads="file",
            inputs=lambda example: {"pixels": self.pixels(example)},
            largest_inputs=lambda examples: {"pixels": torch.empty(self.largest_pixels(examples), dtype=torch.uint8)},
            run=lambda vae, batch, dtype: {"moments": self.vae.encode(vae, batch["pixels"], dtype)},
            settings=(
                *self.sizes,
                *(self.options[name] for name in ("frames", "frame_stride") if name in self.options),
            ),
        )
        reason = "shuffle_tags makes new captions in every step" * self.options["shuffle_tags"]
        return [pictures, *(replace(text.encoder(), never_cached=reason) for text in self._text_encoders)]

    def setup(self, examples: Sequence[Example]) -> None:
        super().setup(examples)
        for encoder in self._text_encoders:
            encoder.tokens("")  # A tokenizer that cannot load fails now, and not after a long download.

    def data_notices(self, examples: Sequence[Example]) -> list[str]:
        captions = {text: f"that of {one.file}" for one in examples for text in one.captions or [one.text]}
        prompts = {text: f'"{text}"' for text in self.options["sample_prompts"]}
        notices = [
            *super().data_notices(examples),
            *self._lost(captions, "captions"),
            *self._lost(prompts, "sample_prompts"),
        ]
        return notices + [_NEVER_CACHED] * self.options["shuffle_tags"]

    def _lost(self, texts: dict[str, str], kind: str) -> list[str]:
        """What of these texts does not reach the network. Each comes with the words that point to it."""
        notices, last = [], self._text_encoders[-1]
        if last.tokenizer is None:
            return []
        for encoder in self._text_encoders:
            if unknown := {text: pieces for text in texts if (pieces := encoder.unknown_pieces(text))}:
                shown = list(dict.fromkeys(piece[:20] for pieces in unknown.values() for piece in pieces))
                notices.append(
                    f"{encoder.title} cannot read all of {len(unknown)} of the {len(texts)} {kind}, such as "
                    f"{texts[next(iter(unknown))]}. Its vocabulary lacks {' '.join(shown[:_SHOWN_PIECES])}, so it "
                    "sees one unknown token for each. Reword or translate what matters."
                )
        if cut := [text for text in texts if last.cuts(text)]:
            notices.append(
                f"{len(cut)} of the {len(texts)} {kind} are cut to {last.length} tokens, such as {texts[cut[0]]}. "
                "Put what matters first."
            )
        return notices

    def variants(self, example: Example) -> list[Example]:
        """The empty caption serves dropout in training, and guidance for a prompt, which has no file."""
        needs_empty = self.options["caption_dropout"] if example.file else self.is_guided
        texts = [*(example.captions or [example.text]), *([""] if needs_empty else [])]
        return [replace(example, text=text) for text in texts]

    def vary(self, example: Example, rng: random.Random) -> Example:
        if rng.random() < self.options["caption_dropout"]:
            return replace(example, text="")
        text = rng.choice(example.captions) if example.captions else example.text
        if self.options["shuffle_tags"]:
            tags, kept = [tag.strip() for tag in text.split(",") if tag.strip()], self.options["keep_tags"]
            text = ", ".join(tags[:kept] + rng.sample(tags[kept:], len(tags[kept:])))
        return replace(example, text=text)

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        """With a prior, a batch of its pictures follows each batch of the user's, so neither outweighs the other."""
        own = super().batches([one for one in examples if not one.is_prior], batch_size, rng)
        if not (prior := super().batches([one for one in examples if one.is_prior], batch_size, rng)):
            return own
        return [batch for index, mine in enumerate(own) for batch in (mine, prior[index % len(prior)])]

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        caption = validation[0].text if validation else self.options["prompt"] or "a photo"
        prompts, trigger = asked or self.options["sample_prompts"] or [caption], self.options["trigger"]
        texts = [prompt.replace("[trigger]", trigger) if trigger else prompt for prompt in prompts]
        return [Example("", text, variant=seed) for text in texts for seed in range(self.options["sample_seeds"])]

    def conditions(self, trainer: LoadedModel, request: Example) -> list[Tensors]:
        return [trainer.batch([variant]) for variant in self.variants(request)]


class FlowTransformer(TextToImage):
    """A transformer that learns by flow matching, and that people pass around as one file without its encoders."""

    objective_name = "flow"
    lora_component = "transformer"
    layout: ClassVar[Layout]
    formats: ClassVar = {
        "comfyui": "The transformer as one file in its original layout, which ComfyUI loads.",
        "comfyui-fp8": "The same at half the size, with its matrices rounded to 8 bits.",
    }

    @abstractmethod
    def within_fp16s_range(self, model: Any) -> nn.Module:
        """The stock network, with its residual streams in fp32 wherever the rest is in fp16."""

    def network(self) -> NetworkSpec:
        part = self.pipeline.part(self.trained, self.within_fp16s_range, fp32_streams=True)
        if file := self.source.file:
            return replace(part, weight_files=lambda: [file], convert=functools.partial(self.layout.convert, file))
        return part

    def data_notices(self, examples: Sequence[Example]) -> list[str]:
        notices, source = super().data_notices(examples), self.source
        if source.file:
            unused = " The file's own are not used." if has_encoders(source.file) else ""
            notices.append(f"The text encoders and the VAE are those of {source.hub_id or source.folder}.{unused}")
        return notices

    def export_as(self, format: str, path: Path, weights: ExportedWeights) -> None:
        self.layout.write(path, weights, fp8=format == "comfyui-fp8")
