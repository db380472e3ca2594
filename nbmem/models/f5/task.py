"""What F5-TTS learns: to fill in the hidden part of a mel spectrogram, given the rest of it and the text.

A run records its choices in `from_data`, so that it can resume and export after its data has gone:

    tokens            From scratch, with no vocab.txt: the tokens that were gathered from the data.
    added_tokens      The tokens of the transcripts that the vocabulary lacked, in the order of their rows.
    replaces_unknown  Whether such tokens are replaced by known ones instead, as in runs of earlier releases.
    config            For weights that came with no config: the one that they imply.
    is_version_open   Whether that config's version is still a guess, which the model's loss must settle.
"""

import contextlib
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from nbmem import migrations
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing, Skipped
from nbmem.errors import InputError
from nbmem.models.f5 import flow, sound, vocoder
from nbmem.models.f5.architecture import VERSIONS
from nbmem.models.f5.checkpoint import TOKEN_EMBEDDING
from nbmem.models.f5.frames import frame_count, longest_frames
from nbmem.models.f5.model import RELEASED_VOCABULARY_SIZE, F5Model
from nbmem.models.f5.text import Vocabulary, gather_tokens, read_tokens, tokenize
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.new_rows import describe_symbols, require_trainable
from nbmem.models.task import Task

# All released models share this vocabulary.
RELEASED_VOCABULARY_HUB_ID = "SWivid/F5-TTS"
RELEASED_VOCABULARY_FILE = "F5TTS_v1_Base/vocab.txt"
# For classifier-free guidance, the share of steps that drop the known frames, and the share that drop the text too.
DROP_AUDIO_SHARE = 0.3
DROP_BOTH_SHARE = 0.2
CLIPS_FOR_VERSION = 4  # The losses as v0 and as v1 are compared on this many clips.
CLEARLY_LOWER = 0.9  # A loss is clearly lower than another if it is under this share of it.
CONTROL_TOKEN = re.compile(r"<\|[^|<>]*\|>")


class F5Task(Task[Clip]):
    """Trains by flow matching on batches of similar length, and adds a token for each new symbol in the data."""

    vocabulary: Vocabulary  # With the tokens that this run adds. Known after `setup`.

    def __init__(self, model: F5Model, batch_frames: int) -> None:
        self._model = model
        self._batch_frames = batch_frames
        self._is_new_run = False
        self._base_tokens: list[str] = []
        self._training: Sequence[Clip] = []

    # Getting ready.

    def setup(self, examples: Sequence[Clip]) -> None:
        if self.from_data is None:
            self._is_new_run = True
            self._model.is_strict = True
            self.from_data = self._make_choices()
            self._pin_vocoder()
        else:
            self.from_data = migrations.upgrade_f5_choices(self.from_data)
        if self.from_data["config"]:
            self._model.config = self.from_data["config"]
        self._training = examples
        if self._model.own_tokens:
            self._base_tokens = self._model.own_tokens
        elif self._model.source.random_weights:
            self._base_tokens = self._gathered_tokens(examples)
        else:
            self._base_tokens = self._released_tokens()
        self._update_vocabulary()

    def _make_choices(self) -> dict[str, Any]:
        """Return a new run's `from_data`, as far as it can be known without the data and without running the model."""
        model = self._model
        implied_config = None if model.stated_config else model.config
        has_versions = implied_config is not None and implied_config["backbone"] != "MMDiT"
        return {
            "added_tokens": [],
            "replaces_unknown": False,
            "config": implied_config,
            "is_version_open": has_versions and model.version_option == "auto" and not model.source.random_weights,
        }

    def _pin_vocoder(self) -> None:
        """Fetch one small file of the vocoder, which pins its commit. Without a connection the run can still train."""
        source = self._model.source
        if not source.random_weights:
            with contextlib.suppress(InputError):
                vocoder.find_vocoder(source).fetch(vocoder.CONFIG)

    def _gathered_tokens(self, clips: Sequence[Clip]) -> list[str]:
        """Return the data's own tokens, filled up to the released size so that a forecast knows the model's shape."""
        if not self.from_data.get("tokens"):
            self.from_data["tokens"] = gather_tokens((clip.text for clip in clips), self._model.tokenizer)
        spare = [f"<unused{line}>" for line in range(RELEASED_VOCABULARY_SIZE)]
        return [*self.from_data["tokens"], *spare][:RELEASED_VOCABULARY_SIZE]

    def _released_tokens(self) -> list[str]:
        """Return the released vocabulary, for a catalog model or a lone weight file. Upstream has the same default."""
        source = self._model.source
        if source.entry and not source.hub_id:
            raise InputError(
                f"{source.name} has no released weights. Set `random_weights` to train from scratch.",
                setting="random_weights",
            )
        needs_own_vocabulary = self._is_new_run and self._model.tokenizer != "pinyin"
        file = None
        if (source.entry or source.file) and not needs_own_vocabulary:
            file = source.secondary(RELEASED_VOCABULARY_HUB_ID).fetch(RELEASED_VOCABULARY_FILE)
        if file is None:
            raise InputError(f"{source.name} has no vocab.txt. Add the one that its weights were trained with.")
        return read_tokens(file)

    def _update_vocabulary(self) -> None:
        added = self.from_data["added_tokens"]
        tokens = [*self._base_tokens, *added]
        self.vocabulary = Vocabulary(tokens, self._model.tokenizer, self.from_data["replaces_unknown"])
        self._model.added_token_count = len(added)

    def preprocess(self, listing: Listing) -> Listing:
        """Skip the clips that cannot be learnt. In a new run, add the tokens that the others need.

        That includes the validation clips, so that their loss is that of their true transcripts.
        """
        kept = Listing([], list(listing.skipped), list(listing.notices))
        for clip in cast(list[Clip], listing.examples):
            fault = self.find_fault(clip, may_add_tokens=self._is_new_run)
            if fault:
                kept.skipped.append(Skipped(clip.file, fault))
            else:
                kept.examples.append(clip)
        if self._is_new_run:
            self.from_data["added_tokens"] += self.vocabulary.unknown(clip.text for clip in kept.examples)
            self._update_vocabulary()
        return kept

    def find_fault(self, clip: Clip, may_add_tokens: bool = False) -> str | None:
        """Return why the model cannot take this clip, if it cannot."""
        control_token = CONTROL_TOKEN.search(clip.text)
        if control_token:
            return f"has the control token {control_token[0]} in its transcript: remove it"
        if not may_add_tokens and (unknown := self.vocabulary.unknown([clip.text])):
            return f"has characters that the model's vocabulary lacks: {describe_symbols(unknown)}"
        token_count = len(self.vocabulary.spell(clip.text))
        frames = _frames(clip)  # Each token is laid on a frame.
        if not 0 < token_count <= frames:
            return f"has a transcript of {token_count} characters, where its sound has room for 1 to {frames}"
        return None

    def probe_examples(self, training: Sequence[Clip]) -> list[Clip]:
        if not self.from_data["is_version_open"]:
            return []
        stride = max(1, len(training) // CLIPS_FOR_VERSION)
        return list(training[::stride][:CLIPS_FOR_VERSION])

    def probe(self, trainer: LoadedModel, examples: Sequence[Clip]) -> None:
        """Raise if training needs new tokens and their rows are frozen. Settle the version, if that is open."""
        added = self.from_data["added_tokens"]
        if added:
            trained_tokens = {token for clip in self._training for token in self.vocabulary.spell(clip.text)}
            require_trainable(trainer.model, [TOKEN_EMBEDDING], [token for token in added if token in trained_tokens])
        if self.from_data["is_version_open"]:
            self._model.set_version(trainer.model, self._find_version(trainer, examples))
            self.from_data["config"] = self._model.config
            self.from_data["is_version_open"] = False

    def _find_version(self, trainer: LoadedModel, clips: Sequence[Clip]) -> str:
        """Return the version that the weights were trained as. They load as either, but only one has a low loss."""
        suggested = self._model.architecture.version
        losses = dict.fromkeys(VERSIONS, 0.0)
        untrained_loss = 0.0
        for clip in clips:
            batch = trainer.batch([clip])
            untrained_loss += float(flow.untrained_loss(batch))
            for version in VERSIONS:
                self._model.set_version(trainer.model, version)
                losses[version] += float(flow.flow_loss(trainer.model, batch, trainer.dtype)[0])
        better, worse = sorted(losses, key=losses.__getitem__)
        if losses[better] < CLEARLY_LOWER * losses[worse]:
            return better
        has_learnt = losses[better] < CLEARLY_LOWER * untrained_loss  # Untrained weights suit either version.
        if self._model.checkpoint.shows_v0 or not has_learnt:
            return suggested
        raise InputError(
            f"{self._model.source.name} has no config, and its loss does not show which version it was trained as. "
            "Put its config beside it, or set `f5_version`.",
            setting="f5_version",
            choices={"v1": "It descends from F5TTS_v1_Base.", "v0": "It descends from the first F5TTS_Base."},
        )

    def notices(self, trainer: LoadedModel, examples: Sequence[Clip]) -> list[str]:
        source = self._model.source
        notices = []
        if not self._model.stated_config:
            arch = self._model.architecture
            notices.append(
                f"The weights have no config. They are a {arch.backbone} of {arch.depth} blocks, {arch.version}."
            )
        if source.file and not self._model.own_tokens and not source.random_weights:
            notices.append("There is no vocab.txt beside the weights, so the released vocabulary is used.")
        if self.from_data["added_tokens"]:
            notices.append(f"The vocabulary gets new tokens for {describe_symbols(self.from_data['added_tokens'])}.")
        if source.random_weights and not vocoder.find_vocoder(source).local(vocoder.WEIGHTS):
            notices.append(f"The vocoder is random, so samples are noise. For speech: `hf download {vocoder.HUB_ID}`.")
        return notices

    # From examples to batches.

    def batches(self, examples: Sequence[Clip], batch_size: int, rng: random.Random) -> list[list[Clip]]:
        """Group clips of similar length, under a budget of frames that counts their padding."""
        shuffled = rng.sample(list(examples), len(examples))
        batches: list[list[Clip]] = []
        for clip in sorted(shuffled, key=_frames):
            # The clips come shortest first, so the batch would be padded to this one's length.
            capacity = min(batch_size, self._batch_frames // _frames(clip))
            if batches and len(batches[-1]) < capacity:
                batches[-1].append(clip)
            else:
                batches.append([clip])
        return rng.sample(batches, len(batches))

    def validation_batches(self, examples: Sequence[Clip], batch_size: int) -> list[list[Clip]]:
        return self.batches(examples, batch_size, random.Random(0))

    def inputs(self, example: Clip, generator: torch.Generator, training: bool) -> Tensors:
        mel = sound.log_mel(sound.load_wave(example))
        return flow.draw_inputs(mel, self.vocabulary.encode(example.text), generator)

    def largest_inputs(self, examples: Sequence[Clip]) -> Tensors:
        [(_, inputs)] = self.worst_batches(examples, batch_size=1)
        return inputs

    def worst_batches(self, examples: Sequence[Clip], batch_size: int) -> list[tuple[int, Tensors]]:
        """Return the longest clips for each size of batch. Which size needs most memory depends on the micro-batch."""
        if not examples:
            return self._worst_allowed_batches(batch_size)
        # Clips of equal length change places between epochs, so a batch may get the longest text of any of them.
        most_tokens_by_frames: dict[int, int] = defaultdict(int)
        for clip in examples:
            token_count = len(tokenize(clip.text, self._model.tokenizer))
            most_tokens_by_frames[_frames(clip)] = max(most_tokens_by_frames[_frames(clip)], token_count)
        frames_by_size: dict[int, set[int]] = defaultdict(set)
        for batch in self.validation_batches(examples, batch_size):
            frames_by_size[len(batch)].update(map(_frames, batch))
        worst = []
        for size, lengths in frames_by_size.items():
            most_tokens = max(most_tokens_by_frames[frames] for frames in lengths)
            worst.append((size, flow.blank_inputs(max(lengths), most_tokens)))
        return worst

    def _worst_allowed_batches(self, batch_size: int) -> list[tuple[int, Tensors]]:
        """Return, for a forecast without data, the longest clips that the budget allows, with a token a frame."""
        worst = []
        for size in range(1, min(batch_size, self._batch_frames) + 1):
            frames = longest_frames(self._batch_frames // size)
            worst.append((size, flow.blank_inputs(frames, tokens=frames)))
        return worst

    # The loss.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        if not model.training:
            return flow.flow_loss(model, batch, dtype)
        drops_audio = rng.random() < DROP_AUDIO_SHARE
        drops_both = rng.random() < DROP_BOTH_SHARE
        return flow.flow_loss(model, batch, dtype, drop_audio=drops_audio or drops_both, drop_text=drops_both)


def _frames(clip: Clip) -> int:
    return frame_count(clip.duration_s)
