"""F5-TTS and E2-TTS: text to speech, by filling in the hidden part of a mel spectrogram."""

import dataclasses
import functools
import random
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import soundfile
import torch
import yaml
from torch import Tensor, nn

from nbmem.data.audio import audio_example
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.exporter import ExportedWeights
from nbmem.models.f5 import flow, sound
from nbmem.models.f5.architecture import EMBEDDING, Architecture, Checkpoint, read_architecture
from nbmem.models.f5.backbones import BACKBONES, AudioEmbedding, UNetT
from nbmem.models.f5.layers import AttentionBase, FeedForward, InputEmbedding, TextBlock
from nbmem.models.f5.spec import (
    CONFIG,
    FRAMES_PER_S,
    MEL_BINS,
    RELEASED_WEIGHTS,
    SAMPLE_RATE,
    V0,
    V1,
    frame_count,
    length_fault,
    longest_frames,
    stated_model,
    weights_in,
    with_neighbours,
)
from nbmem.models.f5.text import Vocabulary, gather_tokens, read_tokens, tokenize, tokenizer_for
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.source import Source
from nbmem.models.unsplit import UnsplitFamily
from nbmem.runs.folder import Sample

KEY_PREFIX = "ema_model.transformer."
RELEASED_VOCABULARY = Source("SWivid/F5-TTS", "SWivid/F5-TTS"), "F5TTS_v1_Base/vocab.txt"  # All releases share it.
RELEASED_VOCABULARY_SIZE = 2545
IDEAL_REFERENCE_S = 6
LONGEST_PIECE_S = 15
CLEARLY_LOWER = 0.9  # Of a loss, as a share of another.


class F5(UnsplitFamily):
    vocabulary: Vocabulary

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        # Each step runs with and without the conditions, over the reference and about as much again.
        self.passes_per_sample = 4 * options["sample_steps"]
        self._files = with_neighbours(source)
        self._stated = stated_model(self._files)
        if self._stated and options["f5_version"] != "auto":
            raise InputError(f"f5_version is for weights with no config, and {source.name} has one. Leave it at auto.")

    # The model.

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        if self._stated:
            return self._stated
        model = self._checkpoint.model(self.options["f5_version"])
        return model | {"tokenizer": tokenizer_for(self._own_tokens or [])}

    @functools.cached_property
    def architecture(self) -> Architecture:
        size = len(self._own_tokens) if self._own_tokens else RELEASED_VOCABULARY_SIZE
        if not self._stated and (trained_size := self._checkpoint.shape(EMBEDDING)[0] - 1) != size:
            whose = "its" if self._own_tokens else "the released"
            raise InputError(
                f"{self._checkpoint.file} knows {trained_size} tokens, but {whose} vocab.txt has {size}. "
                "Put the one that it was trained with beside it."
            )
        return read_architecture(self._config, size, f"{self.source.name}/{CONFIG}")

    @functools.cached_property
    def _own_tokens(self) -> list[str] | None:
        file = None if self.source.entry else self._files.fetch("vocab.txt")
        return read_tokens(file) if file else None

    @functools.cached_property
    def _tokenizer(self) -> str:
        return self._config.get("tokenizer", "pinyin")

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        """May download."""
        found = [self.source.file] if self.source.file else weights_in(self.source.folder)
        if len(found) == 1:
            return Checkpoint(found[0])
        if found and "model" not in [file.stem for file in found]:
            names = ", ".join(file.name for file in found)
            raise InputError(f"{self.source.name} holds several checkpoints ({names}). Give one file as the model.")
        released = RELEASED_WEIGHTS.get(self.source.name) if self.source.entry else None
        return Checkpoint(self.source.weight_files(*[released] if released else ["model.safetensors", "model.pt"])[0])

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="backbone",
            build=lambda: BACKBONES[self.architecture.backbone](self.architecture),
            weight_files=lambda: [self._checkpoint.file],
            rename=lambda key: key.removeprefix(self._checkpoint.prefix),
            initial_value=self._initial_value,
        )

    def _initial_value(self, key: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        # A modulated backbone starts with every block shut, and with an output of zero.
        shut = self.architecture.backbone != "UNetT" and re.search(r"attn_norm|norm_out|proj_out", key)
        if shut or ".grn." in key:
            return torch.zeros(shape)
        if key.endswith(".g"):
            return torch.ones(shape)
        return torch.randn(shape, generator=generator) if key == EMBEDDING else None

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.layers if isinstance(model, UNetT) else model.transformer_blocks)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        kinds = TextBlock, InputEmbedding, AudioEmbedding, AttentionBase, FeedForward
        return [module for module in model.modules() if isinstance(module, kinds)]

    def asks_for_checkpointing(self) -> bool:
        return bool(self._config["arch"].get("checkpoint_activations"))

    # The data.

    def setup(self, examples: Sequence[Example]) -> None:
        self.vocabulary = Vocabulary(self._own_tokens or self._other_tokens(examples), self._tokenizer)
        for prompt in self.options["sample_prompts"]:
            self.vocabulary.encode(prompt)

    def _other_tokens(self, examples: Sequence[Example]) -> list[str]:
        if self.source.random_weights:
            self.from_data = self.from_data or gather_tokens((example.text for example in examples), self._tokenizer)
            # Filled up to the usual size, so that the model's shape does not depend on its data.
            spare = [f"<unused{line}>" for line in range(RELEASED_VOCABULARY_SIZE)]
            return [*self.from_data, *spare][:RELEASED_VOCABULARY_SIZE]
        if self.source.entry and not self.source.hub_id:
            raise InputError(f"{self.source.name} has no released weights. Set random_weights to train from scratch.")
        repository, name = RELEASED_VOCABULARY
        if not (file := (self.source.entry or self.source.file) and repository.fetch(name)):
            raise InputError(f"{self.source.name} has no vocab.txt. Add the one that its weights were trained with.")
        return read_tokens(file)

    def preprocess(self, listing: Listing) -> Listing:
        screened = Listing([], list(listing.skipped), list(listing.notices))
        for example in listing.examples:
            if fault := self._fault(example):
                screened.skipped.append(Skipped(example.file, fault))
            else:
                screened.examples.append(example)
        texts = [example.text for example in listing.examples]
        if unknown := self.vocabulary.unknown(*texts):
            screened.notices.append(f"The vocabulary lacks {unknown}. Clips with these are skipped until respelled.")
        if stand_ins := self.vocabulary.stand_ins(*texts):
            screened.notices.append(f"The vocabulary lacks some signs, and reads {stand_ins}.")
        return screened

    def _fault(self, clip: Example) -> str | None:
        if control := re.search(r"<\|[^|<>]*\|>", clip.text):
            return f"has the control token {control[0]} in its transcript: remove it"
        if unknown := self.vocabulary.unknown(clip.text):
            return f"has characters that the model's vocabulary lacks: {unknown}"
        tokens, frames = len(self.vocabulary.spell(clip.text)), _frames(clip)
        if not 0 < tokens <= frames:
            return f"has a transcript of {tokens} characters, where its sound has room for 1 to {frames}"
        return None

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        """Clips of like length, under a budget of frames that counts their padding."""
        batches: list[list[Example]] = []
        for clip in sorted(rng.sample(list(examples), len(examples)), key=_frames):
            if not batches or len(batches[-1]) >= min(batch_size, self.options["batch_frames"] // _frames(clip)):
                batches.append([])
            batches[-1].append(clip)
        return rng.sample(batches, len(batches))

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Example]]:
        return self.batches(examples, batch_size, random.Random(0))

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        return flow.draw_inputs(
            sound.log_mel(sound.load_wave(example)), self.vocabulary.encode(example.text), generator
        )

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        return self.worst_batches(examples, 1)[0][1]

    def worst_batches(self, examples: Sequence[Example], batch_size: int) -> list[tuple[int, Tensors]]:
        """For each size of batch, its longest clips. Which size is worst depends on the micro-batch."""
        if not examples:
            budget, most = self.options["batch_frames"], longest_frames(self.options)
            longest = {size: min(budget // size, most) for size in range(1, batch_size + 1)}
            return [(size, flow.blank_inputs(frames, frames)) for size, frames in longest.items() if frames]
        # Clips of equal length change places between passes, so any of them may bring its text.
        tokens: dict[int, int] = defaultdict(int)
        for clip in examples:
            tokens[_frames(clip)] = max(tokens[_frames(clip)], len(tokenize(clip.text, self._tokenizer)))
        frames_by_size: dict[int, set[int]] = defaultdict(set)
        for batch in self.validation_batches(examples, batch_size):
            frames_by_size[len(batch)].update(map(_frames, batch))
        return [
            (size, flow.blank_inputs(max(counts), max(tokens[frames] for frames in counts)))
            for size, counts in frames_by_size.items()
        ]

    # Training and its results.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        if not model.training:
            return flow.flow_loss(model, batch, dtype)
        drop_audio, drop_both = rng.random() < flow.DROP_AUDIO_SHARE, rng.random() < flow.DROP_BOTH_SHARE
        return flow.flow_loss(model, batch, dtype, drop_audio or drop_both, drop_both)

    def notices(self, trainer: LoadedModel, examples: Sequence[Example]) -> list[str]:
        remarks = [] if self._stated else [self._check_version(trainer, examples)]
        if self.source.file and not (self._own_tokens or self.source.random_weights):
            remarks.append("There is no vocab.txt beside the weights, so the released one is used.")
        if self.source.random_weights and not sound.find_vocos(self._files).local(sound.VOCOS_WEIGHTS):
            remarks.append(
                f"The vocoder is random, so samples are noise. For speech: `hf download {sound.VOCOS_HUB_ID}`."
            )
        return remarks

    def _check_version(self, trainer: LoadedModel, examples: Sequence[Example]) -> str:
        """Weights of v0 load into v1 and back, and then compute something else. Their loss gives that away."""
        arch = self.architecture
        version, other, changes = ("v1", "v0", V0) if arch.text_mask_padding else ("v0", "v1", V1)
        if self.options["f5_version"] == "auto" and arch.backbone != "MMDiT":
            losses = []
            for tried in (dataclasses.replace(arch, **changes), arch):
                for module in trainer.model.modules():
                    if hasattr(module, "arch"):
                        vars(module)["arch"] = tried
                batches = (trainer.batch([clip]) for clip in examples[:4])
                losses.append(sum(float(flow.flow_loss(trainer.model, batch, trainer.dtype)[0]) for batch in batches))
            if losses[0] < CLEARLY_LOWER * losses[1]:
                raise InputError(
                    f"{self.source.name} has no config, and its loss is {1 - losses[0] / losses[1]:.0%} lower as "
                    f"{other} than as {version}, which was assumed. Set f5_version={other}."
                )
        return f"The weights have no config, and are taken for a {arch.backbone} of {arch.depth} blocks, {version}."

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        usable = self.preprocess(Listing(list(validation))).examples
        clips = sorted(usable, key=lambda clip: abs(clip.duration_s - IDEAL_REFERENCE_S))
        reference = self._given_reference() or next(iter(clips), None)
        if reference is None:
            raise InputError("The run's data is gone, and with it the clip whose voice samples take. Put it back.")
        # By default it reads another clip's transcript, so that the result can be heard beside a real recording.
        usual = [clip.text for clip in clips if clip.text != reference.text][:1] or [reference.text]
        prompts = [" ".join(prompt.split()) for prompt in asked or self.options["sample_prompts"] or usual]
        for prompt in prompts:
            if not len(self.vocabulary.encode(prompt)):
                raise InputError("There is nothing to say: a text is empty. Give a sentence.")
        clip = {field.name: getattr(reference, field.name) for field in dataclasses.fields(Example)}
        return [flow.Request(**clip, prompt=prompt) for prompt in prompts]

    def _given_reference(self) -> Example | None:
        if not (file := self.options["reference_audio"]):
            return None
        clip = dataclasses.replace(audio_example(file), text=" ".join(self.options["reference_text"].split()))
        if fault := length_fault(clip, self.options) or self._fault(clip):
            raise InputError(f"The reference {file} {fault}. Use another clip, or correct reference_text.")
        return clip

    @property
    def _piece_frames(self) -> int:
        return min(int(LONGEST_PIECE_S * FRAMES_PER_S), self.options["batch_frames"])

    @functools.cached_property
    def _vocoder(self) -> NetworkSpec:
        return sound.vocos_part(sound.find_vocos(self._files))

    def sample(self, trainer: LoadedModel, requests: Sequence[Any], stem: Path) -> list[Sample]:
        samples, steps = [], self.options["sample_steps"]
        for index, request in enumerate(requests):
            wave = flow.speak(trainer, request, self.vocabulary, self._vocoder, steps, self._piece_frames)
            file = f"{stem}-{index}.wav"
            soundfile.write(file, wave.nan_to_num().clamp(-1, 1).numpy(), SAMPLE_RATE)
            samples.append(Sample(request.prompt, file=file))
        return samples

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        known = longest_frames(self.options)
        noise = torch.zeros(1, known + self._piece_frames, MEL_BINS, device=trainer.device)
        ids = batch["ids"].new_ones(1, noise.shape[1] * batch["ids"].shape[1] // batch["mel"].shape[1])
        mel = flow.continue_mel(trainer.model, torch.zeros_like(noise[:, :known]), ids, noise, 1, trainer.dtype)
        with trainer.load_network(self._vocoder) as vocoder:
            vocoder(mel)

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        # Upstream reads a safetensors file as the state of its moving average, and its trainer needs these two.
        scalars = {"initted": torch.tensor(True), "step": torch.tensor(0)}
        weights.write(folder / "model.safetensors", prefix=KEY_PREFIX, extra=scalars)
        (folder / CONFIG).write_text(yaml.safe_dump({"model": self._config}, sort_keys=False), encoding="utf-8")
        self.vocabulary.write(folder / "vocab.txt")
        if own_vocoder := sound.find_vocos(self._files).folder:
            shutil.copytree(own_vocoder, folder / "vocos", dirs_exist_ok=True)


def _frames(clip: Example) -> int:
    return frame_count(clip.duration_s)


FAMILY = F5
