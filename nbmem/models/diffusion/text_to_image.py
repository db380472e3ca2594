"""The Task of families that learn from captioned pictures: text encoders, caption dropout and prior preservation."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nbmem.data.images import load_image
from nbmem.data.pictures import Edit, Picture
from nbmem.models.diffusion.lost_text import lost_text_notices, require_readable
from nbmem.models.diffusion.model import LatentDenoiser
from nbmem.models.diffusion.options import SampleOptions, TrainOptions
from nbmem.models.diffusion.task import LatentTask
from nbmem.models.diffusion.text_encoders import Lengths, TextEncoder
from nbmem.models.task import Encoder


class TextToImageTask(LatentTask):
    """Learns to draw a picture from its caption.

    The last of `text_encoders` is the main one, which reads the longest text. `sampling` gives the sample prompts,
    which are encoded like the captions. `from_data` also holds `caption_tokens`, the length that captions are padded
    to.
    """

    def __init__(
        self,
        model: LatentDenoiser,
        text_encoders: Sequence[TextEncoder],
        options: TrainOptions,
        sampling: SampleOptions,
    ) -> None:
        super().__init__(model, options)
        self.text_encoders = text_encoders
        self.main_encoder = text_encoders[-1]
        self.sampling = sampling

    # Getting ready.

    def setup(self, examples: Sequence[Picture]) -> None:
        super().setup(examples)
        tokens = self.from_data["caption_tokens"]
        for encoder in self.text_encoders:
            if tokens is None:  # The run was started by a release that cut every caption to one fixed length.
                encoder.lengths = Lengths.fixed(encoder.lengths.padded)
            else:
                encoder.lengths = replace(encoder.lengths, padded=encoder.lengths.holding(tokens))
            encoder.tokens("")  # A tokenizer that cannot load fails here, and not after a long download.

    def decide(self, examples: Sequence[Picture]) -> dict[str, Any]:
        captions = dict.fromkeys(text for example in examples for text in example.texts)
        require_readable(self.main_encoder, captions)
        tokens = max(map(self.main_encoder.length_of, captions), default=self.main_encoder.lengths.padded)
        return super().decide(examples) | {"caption_tokens": tokens}

    def pipeline_call(self) -> dict[str, Any]:
        call = super().pipeline_call()
        if "max_sequence_length" in self.model.pipeline_defaults:
            call["max_sequence_length"] = self.main_encoder.lengths.padded
        return call

    def data_notices(self, examples: Sequence[Picture]) -> list[str]:
        captions = {text: f"that of {example.file}" for example in examples for text in example.texts}
        prompts = {text: f'"{text}"' for text in self.sampling.prompts}
        notices = super().data_notices(examples)
        notices += lost_text_notices(self.text_encoders, captions, "captions")
        notices += lost_text_notices(self.text_encoders, prompts, "`sample_prompts`")
        if self.options.shuffle_tags:
            notices.append(
                "With `shuffle_tags`, captions cannot be cached. The text encoders stay in memory and run every step."
            )
        return notices

    # The encoders.

    def encoders(self) -> list[Encoder]:
        text_encoders = [text_encoder.encoder() for text_encoder in self.text_encoders]
        if self.options.shuffle_tags:
            reason = "`shuffle_tags` makes new captions in every step"
            text_encoders = [replace(encoder, never_cached=reason) for encoder in text_encoders]
        return [self.vae_encoder(), *text_encoders]

    def vae_encoder(self) -> Encoder:
        def largest_inputs(examples: Sequence[Picture]) -> dict[str, Tensor]:
            return {"pixels": torch.empty(self.pixels_shape(self.largest(examples)), dtype=torch.uint8)}

        return Encoder(
            part=self.vae.network("encoder"),
            reads="file",
            inputs=lambda example: {"pixels": self.pixels(example)},
            largest_inputs=largest_inputs,
            run=lambda vae, batch, dtype: {"moments": self.vae.encode(vae, batch["pixels"], dtype)},
            settings=self.buckets.cache_key,
        )

    def pixels(self, example: Picture) -> Tensor:
        """Load an example at the size of its bucket, as uint8 of the shape `pixels_shape`."""
        return torch.from_numpy(load_image(example, *self.size_of(example)))

    def pixels_shape(self, example: Picture) -> tuple[int, ...]:
        return *self.size_of(example), 3

    # From examples to batches.

    def variants(self, example: Picture) -> list[Picture]:
        """Return the example with each of its captions, and last with the empty one if that will be needed.

        Caption dropout needs it for a picture, and classifier-free guidance for a prompt, which has no file. An edit
        may be trained on or sampled.
        """
        texts = list(example.texts)
        may_be_dropped = bool(example.file) and self.options.caption_dropout > 0
        may_be_guided = self.sampling.is_guided and (isinstance(example, Edit) or not example.file)
        if may_be_dropped or may_be_guided:
            texts.append("")
        return [replace(example, text=text) for text in texts]

    def vary(self, example: Picture, rng: random.Random) -> Picture:
        """Choose the caption for one step: the empty one, or one of the example's own, perhaps with shuffled tags."""
        if rng.random() < self.options.caption_dropout:
            return replace(example, text="")
        text = rng.choice(example.captions) if example.captions else example.text
        if self.options.shuffle_tags:
            text = _with_shuffled_tags(text, self.options.keep_tags, rng)
        return replace(example, text=text)

    def bucket(self, example: Picture) -> Hashable:
        """Keep a validation caption that is longer than any training caption apart from the others."""
        return super().bucket(example), self.main_encoder.length_of(example.text)

    def batches(self, examples: Sequence[Picture], batch_size: int, rng: random.Random) -> list[list[Picture]]:
        """Follow each batch of the user's pictures with a batch of `prior_data`, so that both weigh the same."""
        own = super().batches([example for example in examples if not example.is_prior], batch_size, rng)
        prior = super().batches([example for example in examples if example.is_prior], batch_size, rng)
        if not prior:
            return own
        batches = []
        for index, batch in enumerate(own):
            batches += [batch, prior[index % len(prior)]]
        return batches


def _with_shuffled_tags(text: str, kept_count: int, rng: random.Random) -> str:
    tags = [tag.strip() for tag in text.split(",") if tag.strip()]
    kept, free = tags[:kept_count], tags[kept_count:]
    return ", ".join(kept + rng.sample(free, len(free)))
