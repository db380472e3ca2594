"""Supervised fine-tuning on conversations with pictures. The loss is the same: only the inputs are more."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from nbmem.data.conversations import Conversation
from nbmem.data.examples import Example, Listing
from nbmem.data.illustrated import Illustrated, Size
from nbmem.models.language.lengths import estimate_sequences
from nbmem.models.language.model import IGNORED, CausalModel
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sampler import split_example
from nbmem.models.language.sequences import Sized
from nbmem.models.language.supervised_task import SupervisedTask
from nbmem.models.language.vision import rows
from nbmem.models.language.vision.model import VisionModel
from nbmem.models.language.vision.pictures import SMALL_SIZE
from nbmem.models.language.vision.processor import VisionProcessor
from nbmem.models.language.vision.sequences import Pictured
from nbmem.models.model import Tensors
from nbmem.models.task import Encoder

TEXT_TOKENS_WITHOUT_DATA = 1024  # What a forecast without data assumes beside a row's picture.


class PictureTask(SupervisedTask):
    """Takes conversations of which some have pictures. Their tokens are in prompts, so they never train."""

    model: VisionModel
    processor: VisionProcessor

    def __init__(self, model: CausalModel, processor: TextProcessor, options: Mapping[str, Any]) -> None:
        super().__init__(model, processor, {**options, "pack": False})
        self._image_size = options.get("image_size")
        self._picture_estimates: dict[int, tuple[Sequence[Example], list[Sized]]] = {}

    @classmethod
    def suits(cls, examples: Sequence[Example]) -> bool:
        return any(_sizes(example) for example in examples)

    def on_chosen(self) -> None:
        self.model.use_pictures()

    def setup(self, examples: Sequence[Example]) -> None:
        self.model.pictures.keep_size(self.from_data.setdefault("image_size", self._image_size))
        super().setup(examples)
        self.model.pictures.probe  # noqa: B018  It refuses a processor that nbmem cannot follow.
        self.processor.check_against_processor()
        if "usual_prompt" not in self.from_data:
            self.from_data["usual_prompt"] = _commonest_prompt(examples)
        self.processor.usual_prompt = self.from_data["usual_prompt"] or self.processor.usual_prompt

    def preprocess(self, listing: Listing) -> Listing:
        tokenized = super().preprocess(listing)
        if self.suits(tokenized.examples):
            pictures = self.model.pictures
            lengths = [pictures.tokens(size).length for example in tokenized.examples for size in _sizes(example)]
            fewest, most = min(lengths), max(lengths)
            tokens = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
            tokenized.notices.append(f"A picture takes {tokens} tokens. `image_size` changes that.")
        return tokenized

    # From examples to batches.

    def encoders(self) -> list[Encoder]:
        model = self.model
        model_type = model.architecture.config.model_type
        image_processor = model.pictures.processor.image_processor
        tower = Encoder(
            part=model.tower_name,
            reads="file",
            inputs=self._picture_inputs,
            largest_inputs=self._largest_picture_inputs,
            run=model.encode,
            settings=(type(image_processor).__name__, image_processor.to_json_string(), self._never_skips_tower),
            never_cached="" if model.output_form else f"a {model_type} model's tower runs only inside the model",
        )
        return [tower]

    def inputs(self, example: Sized, generator: torch.Generator, training: bool) -> Tensors:
        inputs = super().inputs(example, generator, training)
        if not self._needs_blank(cast(Pictured, example)):
            return inputs
        blank = torch.tensor(self.processor.sequencer.pieces.encode(self.model.pictures.tokens(SMALL_SIZE).text))
        labels = torch.cat([inputs["labels"], torch.full_like(blank, IGNORED)])
        return inputs | {"ids": torch.cat([inputs["ids"], blank]), "labels": labels}

    def _picture_inputs(self, example: Pictured) -> Tensors:
        pictures = self.model.pictures
        if self._needs_blank(example):
            return rows.as_row([pictures.probe.inputs], pictures.probe.inputs)
        return rows.as_row([pictures.inputs(file) for file in example.pictures], pictures.probe.inputs)

    def _needs_blank(self, example: Pictured) -> bool:
        """Return whether a row without pictures gets a blank one after its end, where no trained token sees it."""
        return not example.picture_count and self._never_skips_tower

    @property
    def _never_skips_tower(self) -> bool:
        """Whether every row passes through the vision tower, even one without pictures."""
        # Ranks must run the same layers in the same order, and a backward pass needs a weight that trains.
        return dist.is_initialized() or self.model.may_freeze_language

    # The forecast.

    def _largest_picture_inputs(self, examples: Sequence[Example]) -> Tensors:
        pictures = self.model.pictures
        self.model.expect_pictures(pictures.largest_row([_sizes(example) for example in examples]))
        return rows.as_row([pictures.blank_inputs(size) for size in self.model.dry_sizes], pictures.probe.inputs)

    def _sized(self, examples: Sequence[Any]) -> Sequence[Sized]:
        """Return the examples if they are tokenized. Else estimate their texts, and add the largest row's pictures."""
        if examples and isinstance(examples[0], Sized):
            return examples
        if id(examples) not in self._picture_estimates:
            self._picture_estimates[id(examples)] = examples, self._estimate(examples)
        return self._picture_estimates[id(examples)][1]

    def _estimate(self, examples: Sequence[Example]) -> list[Sized]:
        pictures = self.model.pictures
        max_tokens = self.processor.max_tokens
        picture_tokens = pictures.length(pictures.largest_row([_sizes(example) for example in examples]))
        if not examples:
            tokens = min(max_tokens, picture_tokens + TEXT_TOKENS_WITHOUT_DATA)
            return [Sized("", tokens=tokens, trained_tokens=max(1, tokens - picture_tokens))]
        sequences = []
        with_pictures = [_text_of(example) for example in examples if isinstance(example, Illustrated)]
        without = [example for example in examples if not isinstance(example, Illustrated)]
        for texts, added_tokens in ((with_pictures, picture_tokens), (without, 0)):
            for one in estimate_sequences(texts, max_tokens, self._tokenize_if_downloaded()):
                tokens = min(max_tokens, one.tokens + added_tokens)
                sequences.append(Sized("", tokens=tokens, trained_tokens=one.trained_tokens))
        return sequences


def _sizes(example: Example) -> tuple[Size, ...]:
    return example.sizes if isinstance(example, Illustrated | Pictured) else ()


def _text_of(conversation: Illustrated) -> Conversation:
    return Conversation.of([turn._replace(pictures=()) for turn in conversation.turns], conversation.file)


def _commonest_prompt(examples: Sequence[Example]) -> list[list[str]]:
    """Return the roles and the texts of the commonest opening that ends in pictures, or [] if none does."""
    openings = (split_example(example, 0)[0].turns for example in examples if isinstance(example, Illustrated))
    counts = Counter(
        tuple((turn.role, turn.text) for turn in turns)
        for turns in openings
        if turns[-1].pictures and not any(turn.pictures or turn.calls for turn in turns[:-1])
    )
    return [list(turn) for prompt, _ in counts.most_common(1) for turn in prompt]


TASK = PictureTask
