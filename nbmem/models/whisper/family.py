"""Whisper: log-mel features in, token cross-entropy out."""

import contextlib
import functools
import itertools
import json
import random
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)
from transformers.models.whisper.modeling_whisper import WhisperAttention, WhisperEncoderLayer, sinusoids

from nbmem.data.examples import Example, Listing, Skipped
from nbmem.errors import InputError
from nbmem.memory.torch_compat import UnrecordedClamp
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.recognition import Recogniser
from nbmem.models.task import Encoder
from nbmem.models.whisper import packing
from nbmem.models.whisper.tokens import SUPPRESSIONS, UNFINISHED, Tokens, can_be_timed
from nbmem.models.whisper.transcripts import LANGUAGES
from nbmem.runs.folder import Sample

IGNORED = -100
SINUSOIDS = "model.encoder.embed_positions.weight"
DECODED_AT_ONCE = 4  # Each clip keeps keys and values for 1,500 frames in every layer.
SMALL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "normalizer.json"),
)
LONGEST_GAP_S = 2.0  # Between clips of one recording. A longer one may hold speech that has no text.
_CACHES_AND_MASKS = "cache", "past_key_values", "attention_mask"  # transformers has renamed the first.


class FrameAttention(WhisperAttention):
    """Attention to the 1,500 frames of sound, without transformers' copies of queries, keys and values."""

    def forward(self, hidden_states: Tensor, key_value_states: Tensor | None = None, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in _CACHES_AND_MASKS):
            return super().forward(hidden_states, key_value_states, **kwargs)
        frames = hidden_states if key_value_states is None else key_value_states
        projected = self.q_proj(hidden_states), self.k_proj(frames), self.v_proj(frames)
        query, key, value = (one.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for one in projected)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout * self.training)
        return self.out_proj(mixed.transpose(1, 2).flatten(2)), None


class EncoderLayer(WhisperEncoderLayer):
    """In fp16 transformers clamps its output. Backward would need that, and so recompute the last linear layer."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        with UnrecordedClamp() if hidden_states.dtype == torch.float16 else contextlib.nullcontext():
            return super().forward(hidden_states, *args, **kwargs)


class VocabularyHead(nn.Linear):
    """Given labels it returns each token's loss, so that the logits can be made a few rows at a time."""

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = super().forward(hidden)
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none").view(labels.shape)


class Whisper(Recogniser):
    never_trained = (SINUSOIDS,)
    padding: ClassVar = {"labels": IGNORED}
    generation: dict[str, Any]  # The export's generation config, which validation follows too. Known after `fetch`.

    @functools.cached_property
    def config(self) -> Any:
        return WhisperConfig(**self.source.config("config.json") | {"attn_implementation": "sdpa"})

    @functools.cached_property
    def tokens(self) -> Tokens:
        found = self.source.local("tokenizer.json") or self.source.local("merges.txt")
        return Tokens(found and found.parent, self.config, self.options)

    @functools.cached_property
    def _extractor(self) -> Any:
        settings = self.source.config("preprocessor_config.json")
        settings = settings or self.source.config("processor_config.json").get("feature_extractor", {})
        return WhisperFeatureExtractor(**{"feature_size": self.config.num_mel_bins} | settings)

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="whisper",
            build=self._build,
            weight_files=lambda: self.source.weight_files("model.safetensors", "pytorch_model.bin"),
            initial_value=lambda name, shape, _: sinusoids(*shape) if name == SINUSOIDS else None,
        )

    def _build(self) -> nn.Module:
        model = WhisperForConditionalGeneration(self.config)
        head = VocabularyHead(self.config.d_model, self.config.vocab_size, bias=False)
        head.weight, model.proj_out = model.proj_out.weight, head
        for module in model.modules():
            if isinstance(module, WhisperAttention) and not module.is_causal:
                module.__class__ = FrameAttention
            elif isinstance(module, WhisperEncoderLayer):
                module.__class__ = EncoderLayer
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.model.encoder.layers, *model.model.decoder.layers]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [module for name, module in model.named_modules() if name.endswith("_attn")]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        layers = [] if self.config.activation_dropout else self.blocks(model)
        return [[model.proj_out], *([layer.fc1, layer.activation_fn, layer.fc2] for layer in layers)]  # type: ignore[list-item]

    def encoders(self) -> list[Encoder]:
        shape = self.config.num_mel_bins, 2 * self.config.max_source_positions
        return [
            Encoder(
                part="model.encoder",
                reads="file",
                inputs=self._features,
                largest_inputs=lambda _: {"features": torch.empty(shape)},
                run=lambda encoder, inputs, dtype: {"encoded": encoder(inputs["features"].to(dtype))[0]},
                never_cached="pack draws its windows afresh in each epoch" * self.options["pack"],
            )
        ]

    def _features(self, example: Example) -> Tensors:
        rate, longest_s = self._extractor.sampling_rate, self._extractor.chunk_length
        if example.duration_s > longest_s + 0.01:
            raise InputError(
                f"{example.file} is over {longest_s} s. Cut it, or use the export in transformers' pipeline."
            )
        features = self._extractor(packing.load_window(example, rate), sampling_rate=rate, return_tensors="pt")
        return {"features": features.input_features[0]}

    def setup(self, examples: Sequence[Example]) -> None:
        for file in SMALL_FILES:
            # The newer file stands in for the older. Asking for it in vain would fail a machine that is offline.
            if file != "processor_config.json" or not self.source.local("preprocessor_config.json"):
                self.source.fetch(file)
        for name in ("config", "tokens", "_extractor"):
            vars(self).pop(name, None)  # They may have been made from the catalog's stand-ins.
        if not (self.tokens.tokenizer or self.source.random_weights):
            raise InputError(f"{self.source.name} has no tokenizer. Add the tokenizer.json of the model it came from.")
        base = self._base_generation()
        if not self.from_data:
            # A run that recorded nothing, {}, began before the data or the base model could name a language.
            is_new = self.from_data is None
            usual = self.tokens.usual_prompt(examples, base) if is_new else self.tokens.usual
            self.from_data = {"usual": usual, "per_clip": is_new}
        self.tokens.usual, self.tokens.per_clip = self.from_data["usual"], self.from_data["per_clip"]
        self.tokens.labels(Example(""))  # Refuses a language that this model lacks.
        self.from_data["decoding"] = self.from_data.get("decoding") or self.tokens.decoding(examples, base)
        self.generation = self.tokens.generation_config(base) | self.from_data["decoding"]
        self._prompts = dict.fromkeys(map(self.tokens.language_and_task, examples or [Example("")]))

    def _base_generation(self) -> dict[str, Any]:
        """Older models keep some of it, or all of it, in config.json."""
        config, file = self.source.config("config.json"), "generation_config.json"
        older = {name: config.get(name) for name in ("forced_decoder_ids", *SUPPRESSIONS)}
        stated = self.source.config(file) if self.source.local(file) else {}
        return older | {name: value for name, value in stated.items() if value is not None}

    def preprocess(self, listing: Listing) -> Listing:
        kept, limit = Listing([], list(listing.skipped), listing.notices), self.config.max_target_positions
        for example, following in itertools.zip_longest(listing.examples, listing.examples[1:]):
            example = self._with_unfinished_segment(example, following)
            if (length := self.tokens.longest(example)) > limit:
                kept.skipped.append(Skipped(example.file, f"has a transcript of {length} tokens, past {limit}"))
            elif example.duration_s > (longest_s := self._extractor.chunk_length) + 0.01:
                kept.skipped.append(Skipped(example.file, f"is longer than the model's {longest_s} s"))
            else:
                kept.examples.append(example)
        return kept

    def _with_unfinished_segment(self, clip: Example, following: Example | None) -> Example:
        """Notes where the next segment starts, if a full window from this clip's start would end in the middle of it.

        Long-form decoding meets such windows all the time. A model that is tuned only on clips which end with their
        last word transcribes the fragment, or jumps past it.
        """
        if not (following and following.file == clip.file and clip.segments and following.segments):
            return clip
        start_s, end_s = (following.start_s - clip.start_s + time_s for time_s in following.segments[0][:2])
        is_cut_off = (
            start_s < self._extractor.chunk_length < end_s and -0.01 < start_s - clip.duration_s < LONGEST_GAP_S
        )
        marked = replace(clip, segments=(*clip.segments, (max(start_s, clip.duration_s), UNFINISHED, "")))
        return marked if is_cut_off and self.tokens.longest(marked) <= self.config.max_target_positions else clip

    def variants(self, example: Example) -> list[Example]:
        if example.segments and example.segments[-1][1] == UNFINISHED:
            return [example, replace(example, variant=1, duration_s=self._extractor.chunk_length)]
        return [example]

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        if not self.options["pack"]:
            return super().batches(examples, batch_size, rng)
        tokens, most_tokens = self.tokens, self.config.max_target_positions - self.tokens.prompt_length - 1
        packer = packing.Packer(self._extractor.chunk_length, most_tokens, tokens.count, tokens.language_and_task)
        return packer.batches(examples, batch_size, rng)

    def advice(self, examples: Sequence[Example]) -> list[str]:
        window_s, plain = self._extractor.chunk_length, [one.duration_s for one in examples if not one.segments]
        if (
            self.options["pack"]
            or 2 * len(plain) <= len(examples)
            or (mean_s := statistics.fmean(plain)) > window_s / 4
        ):
            return []
        return [
            f"The clips average {mean_s:.1f} s, and Whisper pads each to {window_s} s. With pack, about "
            f"{window_s / (mean_s + packing.GAP_S):.0f} of them share a window, and a pass is far quicker."
        ]

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        # Half the time with timestamps, as in pretraining, so that the model keeps both ways of answering.
        if len(self.variants(example)) > 1:
            timed = example.variant == 1
        else:
            timed = training and can_be_timed(example) and bool(torch.rand((), generator=generator) < 0.5)
        return {"labels": torch.tensor(self.tokens.labels(example, timed))}

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        limit = self.config.max_target_positions
        length = max((self.tokens.longest(example) for example in examples), default=limit)
        return {"labels": torch.empty(limit if self.options["pack"] else min(length, limit), dtype=torch.long)}

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        labels = batch["labels"]
        shifted = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self.config.decoder_start_token_id)
        hidden = model.model.decoder(shifted, encoder_hidden_states=batch["encoded"], use_cache=False)[0]
        return model.proj_out(hidden, labels).sum(), (labels != IGNORED).sum()

    def notices(self, trainer: LoadedModel, examples: Sequence[Example]) -> list[str]:
        languages, tasks = (list(dict.fromkeys(words)) for words in zip(*self._prompts, strict=True))
        named = ", ".join(f"{LANGUAGES[code].title()} ({code})" for code in languages)
        remarks = [f"Language: {named}. Task: {', '.join(tasks)}."]
        if len(languages) > 1:
            remarks.append("Each clip trains in its own language, and the export detects which of them it hears.")
        if len(tasks) > 1:
            remarks.append("The export transcribes, unless it is called with task='translate'.")
        if self.config.apply_spec_augment:
            remarks.append("This model's config asks for SpecAugment, which nbmem does not apply to Whisper.")
        if self.tokens.is_multilingual and len(languages) == 1 and not self.source.random_weights:
            longest = sorted(examples, key=lambda example: -example.duration_s)[:3]
            guesses = [self._detect_language(trainer, example) for example in longest]
            heard = {code if odds > 0.7 else languages[0] for code, odds in guesses}  # A guess is no warning.
            if len(heard) == 1 and languages[0] not in heard:
                remarks.append(
                    f"The model takes the speech for {LANGUAGES[heard.pop()].title()}. If it is, set `language`."
                )
        return remarks

    def _detect_language(self, trainer: LoadedModel, example: Example) -> tuple[str, float]:
        """The likeliest code, and its probability."""
        ids, start = self.generation["lang_to_id"], torch.tensor([[self.tokens.start]], device=trainer.device)
        logits = self._next_logits(trainer.model, start, trainer.batch([example])["encoded"], None)
        odds, index = logits[0, list(ids.values())].softmax(0).max(0)
        return list(ids)[int(index)].strip("<|>"), float(odds)

    def sample(self, trainer: LoadedModel, requests: Sequence[Example], stem: Path) -> list[Sample]:
        if self.tokens.is_multilingual and "language" not in self.generation:  # As the export will.
            requests = [replace(one, language=self._detect_language(trainer, one)[0]) for one in requests]
        task = self.generation.get("task", "")
        return super().sample(trainer, [replace(one, task=one.task or task) for one in requests], stem)

    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        """Each clip in its own language and task, with which its labels begin."""
        prompts = F.pad(batch["labels"][:, : self.tokens.prompt_length], (1, 0), value=self.tokens.start)
        groups = zip(prompts.split(DECODED_AT_ONCE), batch["encoded"].split(DECODED_AT_ONCE), strict=True)
        limit = self._decoding_limit(batch)
        return [self.tokens.decode(ids) for group in groups for ids in self._decode(trainer.model, *group, limit)]

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        encoded = batch["encoded"][:DECODED_AT_ONCE]
        ids = torch.zeros(len(encoded), self._decoding_limit(batch), dtype=torch.long, device=trainer.device)
        self._next_logits(trainer.model, ids, encoded, EncoderDecoderCache(DynamicCache(), DynamicCache()))

    def _decoding_limit(self, batch: Tensors) -> int:
        """A model that loops is cut off at about twice the true transcript, where there is one."""
        length, limit = batch["labels"].shape[1], self.config.max_target_positions
        return min(2 * length + 8, limit) if length > 4 else limit

    def _decode(self, model: Any, ids: Tensor, encoded: Tensor, limit: int) -> list[list[int]]:
        """Greedily from the prompts in `ids`, with the suppressed tokens of the export."""
        tokens, cache = self.tokens, EncoderDecoderCache(DynamicCache(), DynamicCache())
        ended = torch.zeros_like(ids[:, 0], dtype=torch.bool)
        written: list[Tensor] = []
        never, not_first = (self.generation[name] for name in SUPPRESSIONS)
        for _ in range(limit - ids.shape[1]):
            logits = self._next_logits(model, ids, encoded, cache)
            logits[:, never if written else never + not_first] = -torch.inf
            ids = logits.argmax(-1).masked_fill(ended, tokens.end)[:, None]
            written.append(ids)
            ended |= ids[:, 0] == tokens.end
            if ended.all():
                break
        return torch.cat(written, 1).tolist()

    @staticmethod
    def _next_logits(model: Any, ids: Tensor, encoded: Tensor, cache: Any) -> Tensor:
        # The cache goes by position, because transformers has renamed that argument.
        hidden = model.model.decoder(ids, None, encoded, cache, use_cache=cache is not None)[0]
        return model.proj_out(hidden[:, -1]).float()

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        for name in SMALL_FILES:
            if found := self.source.local(name):
                shutil.copyfile(found, folder / name)
        if self.tokens.tokenizer and not (folder / "tokenizer.json").exists():
            self.tokens.tokenizer.save_pretrained(folder)
        self._extractor.save_pretrained(folder)
        dtype = str(weights.dtype).removeprefix("torch.")
        config = self.source.config("config.json") | {"dtype": dtype, "torch_dtype": dtype}
        config["architectures"] = [WhisperForConditionalGeneration.__name__]
        # Older loaders, and some converters, read these from config.json.
        config |= {name: self.generation.get(name) for name in ("forced_decoder_ids", *SUPPRESSIONS)}
        for name, values in (("config.json", config), ("generation_config.json", self.generation)):
            (folder / name).write_text(json.dumps(values, indent=2))
        weights.write(folder / "model.safetensors")


FAMILY = Whisper
