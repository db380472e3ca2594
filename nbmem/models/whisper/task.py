"""What Whisper learns: log-mel features in, the cross-entropy of the transcript's tokens out.

A run records its choices in `from_data`, so that a resume, the other ranks, the export and `sample` all agree:

    usual         The default language and task, for clips that name none.
    per_clip      Whether a clip's own language and task override those defaults.
    listens       Whether the default language comes from the base model's language detection, in `probe`.
    has_listened  Whether that detection has run. Until then, the default language is only a placeholder.
    spec_augment  Whether training masks the features.
    packs         Whether short clips share windows.
    most_clips    How many may share one, or None for as many as fit.
    decoding      What the export's generation config changes in the base model's.
"""

import functools
import itertools
import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmem import migrations
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing, Skipped
from nbmem.errors import InputError
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.recognition import RecognitionTask
from nbmem.models.task import Encoder
from nbmem.models.whisper import decoding, generation, hearing
from nbmem.models.whisper.files import WhisperFiles
from nbmem.models.whisper.languages import describe_language, main_scripts
from nbmem.models.whisper.packing import MOST_CLIPS, Packer, clips_per_window
from nbmem.models.whisper.prompts import Prompts, default_prompts, prompt_of_base, require_clear_tasks
from nbmem.models.whisper.tokens import UNFINISHED, Tokens, can_be_timed
from nbmem.models.whisper.windows import ROUNDING_S, log_mel_features, with_masks
from nbmem.recipe import Recipe

IGNORED = -100  # The label that cross-entropy skips.
GENTLE_LR = 2e-5  # Chosen on whisper-tiny. From whisper-small on, the default is lower anyway.
DECODED_AT_ONCE = 4  # So few, because each clip caches keys and values for 1,500 frames in every layer.
LONGEST_GAP_S = 2.0  # Between two clips of one recording. A longer gap may hold speech that has no text.
FULL_WINDOW = 1  # The `variant` of a clip that is extended to the end of its window.
NAMELESS_CLIP = Clip(file="")  # It names no language or task, and so stands for all the clips that take the default.


class WhisperTask(RecognitionTask):
    """Trains transcription or translation, with timestamps where the data has times."""

    padding: ClassVar = {"labels": IGNORED}
    generation: dict[str, Any]  # The export's generation config, which validation follows too. Known after `setup`.

    def __init__(
        self, files: WhisperFiles, *, language: str, task: str, pack: bool | str, spec_augment: bool | str
    ) -> None:
        self._files = files
        self._language_option = language
        self._task_option = task
        self._pack_option = pack
        self._auto_may_pack = False
        self._caches_encoder = False
        self._spec_augment_option = spec_augment
        self._is_new_run = False
        self._clips: Sequence[Clip] = [NAMELESS_CLIP]

    @functools.cached_property
    def tokens(self) -> Tokens:
        """Turns clips into labels. This first instance serves forecasts, and `setup` replaces it."""
        prompts = default_prompts(self._language_option, self._task_option, [], base=("", ""))
        return Tokens(self._files.tokenizer, self._files.config, prompts)

    @property
    def _most_tokens(self) -> int:
        return self._files.config.max_target_positions

    # Getting ready.

    def configure(self, recipe: Recipe) -> None:
        super().configure(recipe)
        self._auto_may_pack = _suits_packing(recipe)
        self._caches_encoder = _caches_encoder(recipe)

    def is_configured_for(self, recipe: Recipe) -> bool:
        as_configured = self._auto_may_pack, self._caches_encoder
        return self._pack_option != "auto" or as_configured == (_suits_packing(recipe), _caches_encoder(recipe))

    def setup(self, examples: Sequence[Clip]) -> None:
        self._files.download()
        self._clips = examples or [NAMELESS_CLIP]
        self.tokens = Tokens(self._files.tokenizer, self._files.config, Prompts())
        if self.from_data is None:
            self._is_new_run = True
            self.from_data = self._make_choices(examples)
        else:
            self.from_data = migrations.upgrade_whisper_choices(
                self.from_data, self._language_option, self._task_option
            )
        self.tokens.prompts = Prompts(**self.from_data["usual"], per_clip=self.from_data["per_clip"])
        self.tokens.prompt(NAMELESS_CLIP)  # Refuses a language that this model lacks.

        base = self._files.generation_config()
        if not self.from_data.get("decoding"):
            allowing = generation.settings_that_allow(examples, base, self.tokens)
            self.from_data["decoding"] = allowing | self._prompt_settings()
        complete = generation.complete_config(base, self.tokens, self._files.config)
        self.generation = complete | self.from_data["decoding"]

    def _make_choices(self, clips: Sequence[Clip]) -> dict[str, Any]:
        """Return a new run's `from_data`, as far as it can be known without running the model."""
        prompts = default_prompts(self._language_option, self._task_option, clips, self._base_prompt())
        is_language_open = self._language_option == "auto" and not self._files.source.random_weights
        if is_language_open and not self.tokens.is_multilingual:
            _require_latin_script(clips)
        return {
            "usual": {"language": prompts.language, "task": prompts.task},
            "per_clip": True,
            "listens": is_language_open and self.tokens.is_multilingual and bool(hearing.clips_to_hear(clips)),
            "has_listened": False,
            "spec_augment": self._augments,
            "packs": self._packs(clips),
            "most_clips": MOST_CLIPS,
        }

    def _base_prompt(self) -> tuple[str, str]:
        return prompt_of_base(self._files.generation_config(), self._files.tokenizer)

    def _prompt_settings(self) -> dict[str, str]:
        """Return the language and task for the generation config. A language that is only assumed is left out."""
        if not self.tokens.is_multilingual:
            return {}
        settings = generation.settings_that_prompt(map(self.tokens.prompts.of, self._clips))
        # `nbmem merge` never runs `probe`, and may have no data. Its export then detects the language by itself.
        is_only_assumed = self._must_listen or self._clips == [NAMELESS_CLIP]
        base_language, _ = self._base_prompt()
        if self._is_new_run and is_only_assumed and self._language_option == "auto" and not base_language:
            settings.pop("language", None)
        return settings

    @property
    def _must_listen(self) -> bool:
        return self.from_data["listens"] and not self.from_data["has_listened"]

    @property
    def _augments(self) -> bool:
        if self.from_data is not None:
            return self.from_data.get("spec_augment", False)
        if self._spec_augment_option == "auto":
            return self._files.config.apply_spec_augment
        return bool(self._spec_augment_option)

    def _packs(self, clips: Sequence[Clip]) -> bool:
        """Return whether a run on these training clips packs them. A stored run does as it began."""
        if self._pack_option != "auto":
            return bool(self._pack_option)
        if self.from_data is not None:
            return self.from_data.get("packs", False)
        return self._auto_may_pack and clips_per_window(clips, self._files.window_s) is not None

    def preprocess(self, listing: Listing) -> Listing:
        clips = cast(list[Clip], listing.examples)
        if self._is_new_run:
            require_clear_tasks(clips)
        kept = Listing([], list(listing.skipped), listing.notices)
        for clip, following in itertools.zip_longest(clips, clips[1:]):
            clip = self._with_unfinished_segment(clip, following)
            fault = self._find_fault(clip)
            if fault:
                kept.skipped.append(Skipped(clip.file, fault))
            else:
                kept.examples.append(clip)
        return kept

    def _find_fault(self, clip: Clip) -> str | None:
        """Return why the model cannot take this clip, if it cannot."""
        forms = self.tokens.forms(clip)
        length = max(map(len, forms))
        if length > self._most_tokens:
            return f"has a transcript of {length} tokens, past {self._most_tokens}"
        if clip.duration_s > self._files.window_s + ROUNDING_S:
            return f"is longer than the model's {self._files.window_s} s"
        highest_token = max(map(max, forms))
        if highest_token >= self._files.config.vocab_size:
            return f"has token {highest_token}, which the tokenizer knows and the model has no embedding for"
        return None

    def _with_unfinished_segment(self, clip: Clip, following: Clip | None) -> Clip:
        """Add the start of the next segment, if a full window from this clip's start would end in the middle of it.

        Long-form decoding meets such windows all the time. A model that is tuned only on clips which end with their
        last word transcribes the fragment, or jumps past it.
        """
        if following is None or following.file != clip.file or not clip.segments or not following.segments:
            return clip
        offset_s = following.start_s - clip.start_s
        start_s = offset_s + following.segments[0][0]
        end_s = offset_s + following.segments[0][1]
        is_cut_off = start_s < self._files.window_s < end_s
        follows_directly = -ROUNDING_S < start_s - clip.duration_s < LONGEST_GAP_S
        if not (is_cut_off and follows_directly):
            return clip
        unfinished = max(start_s, clip.duration_s), UNFINISHED, ""
        marked = replace(clip, segments=(*clip.segments, unfinished))
        return marked if self.tokens.longest(marked) <= self._most_tokens else clip

    def encoders(self) -> list[Encoder]:
        config = self._files.config
        shape = config.num_mel_bins, 2 * config.max_source_positions  # The encoder's second convolution has stride 2.
        never_cached = ""
        if self._packs([]):
            never_cached = "`pack` draws its windows afresh in each epoch"
        elif self._augments:
            never_cached = "`spec_augment` masks the sound afresh at each step"
        encoder = Encoder(
            part="model.encoder",
            reads="file",
            inputs=lambda clip: {"features": log_mel_features(clip, self._files)},
            largest_inputs=lambda _: {"features": torch.empty(shape)},
            run=lambda module, inputs, dtype: {"encoded": module(inputs["features"].to(dtype))[0]},
            never_cached=never_cached,
        )
        return [encoder]

    def advice(self, examples: Sequence[Clip]) -> list[str]:
        """Suggest `pack` for short clips, if a batch size of the user's is what keeps `auto` from packing them."""
        window_s = self._files.window_s
        sharing = clips_per_window(examples, window_s)
        if sharing is None or self._pack_option != "auto" or self._caches_encoder or self._packs(examples):
            return []
        return [
            f"Whisper pads each of these short clips to {window_s} s. With `pack`, about {sharing:.0f} of them share "
            "a window, and an epoch is far quicker. `batch_size` then counts windows."
        ]

    def probe_examples(self, training: Sequence[Clip]) -> list[Clip]:
        return hearing.clips_to_hear(training) if self._must_listen else []

    def probe(self, trainer: LoadedModel, examples: Sequence[Clip]) -> None:
        """Take the language that the base model hears in these clips, for all the clips that name none."""
        if not self._must_listen:
            return
        if examples:
            guesses = [self.guess_language(trainer, clip) for clip in examples]
            heard = hearing.choose_language(guesses, self._expected_language(), self.tokens.count)
            if heard:
                self.tokens.prompts = replace(self.tokens.prompts, language=heard)
        self.from_data["usual"]["language"] = self.tokens.prompts.language
        self.from_data["has_listened"] = True
        for settings in (self.from_data["decoding"], self.generation):
            settings.pop("language", None)
            settings.update(self._prompt_settings())

    def guess_language(self, trainer: LoadedModel, clip: Clip) -> hearing.Guess:
        """Return the languages that the model hears in one clip."""
        encoded = trainer.batch([clip])["encoded"]
        probabilities, readiness = decoding.guess_language(trainer.model, encoded, self.tokens)
        _, task = self.tokens.prompts.of(clip)
        return hearing.Guess(clip, probabilities, readiness, is_transcript=task == "transcribe")

    def _expected_language(self) -> str:
        """Return the only language that other clips name, or if none does, the one that the base was tuned for."""
        named = {clip.language for clip in self._clips if clip.language}
        if len(named) > 1:
            return ""
        base_language, _ = self._base_prompt()
        return next(iter(named), base_language)

    def notices(self, trainer: LoadedModel, examples: Sequence[Clip]) -> list[str]:
        prompts = [self.tokens.prompts.of(clip) for clip in self._clips]
        languages = dict.fromkeys(language for language, _ in prompts)
        tasks = dict.fromkeys(task for _, task in prompts)
        notices = [f"Language: {', '.join(map(describe_language, languages))}. Task: {', '.join(tasks)}."]
        if len(languages) > 1:
            notices.append("Each clip trains in its own language, and the export detects which of them it hears.")
        if len(tasks) > 1:
            notices.append("The export transcribes, unless it is called with task='translate'.")
        return notices

    # From examples to batches.

    def variants(self, example: Clip) -> list[Clip]:
        if _ends_unfinished(example):
            return [example, replace(example, variant=FULL_WINDOW, duration_s=self._files.window_s)]
        return [example]

    def vary(self, example: Clip, rng: random.Random) -> Clip:
        variant = super().vary(example, rng)
        if self._augments:
            return with_masks(variant, rng.getrandbits(32))
        return variant

    def decided_options(self, examples: Sequence[Clip]) -> dict[str, Any]:
        """State `pack`, because the batch size that is decided counts windows, and would turn `auto` off."""
        return {"pack": True} if self._pack_option == "auto" and self._packs(examples) else {}

    def highest_default_lr(self, recipe: Recipe) -> float:
        """Return GENTLE_LR with packing or replay, and else no limit.

        A packed step has few windows, so its gradient is noisy. And at a higher rate, replay keeps less.
        """
        is_packed = self._pack_option is True or recipe.options.get("pack") is True  # By the user, or as decided.
        return GENTLE_LR if is_packed or recipe.replay_data else math.inf

    def default_batch_size(self, examples: Sequence[Clip], family_default: int) -> int:
        """Return so many windows that a step has no more clips than without packing, and a run no fewer steps."""
        return max(1, int(family_default / self.clips_in_a_row(examples)))

    def clips_in_a_row(self, examples: Sequence[Clip]) -> float:
        """Return about how many of these training clips one row of a batch holds. Without packing that is 1."""
        sharing = clips_per_window(examples, self._files.window_s)
        return sharing if sharing and self._packs(examples) else 1

    def batches(self, examples: Sequence[Clip], batch_size: int, rng: random.Random) -> list[list[Clip]]:
        if not self._packs(examples):
            return super().batches(examples, batch_size, rng)
        most_text_tokens = self._most_tokens - self.tokens.prompt_length - 1  # One is the end token.
        most_clips = MOST_CLIPS if self.from_data is None else self.from_data.get("most_clips")
        packer = Packer(self._files.window_s, most_text_tokens, self.tokens.count, self._packing_key, most_clips)
        return packer.batches(examples, batch_size, rng)

    def _packing_key(self, clip: Clip) -> Hashable:
        """Return what clips must have in common to share a window. It is the same before and after `probe`."""
        language, task = self.tokens.prompts.of(clip)
        if self.from_data and self.from_data.get("listens"):
            return clip.language, task
        return language, task

    def inputs(self, example: Clip, generator: torch.Generator, training: bool) -> Tensors:
        if _ends_unfinished(example):
            timed = example.variant == FULL_WINDOW
        elif training and can_be_timed(example):
            # Half the time, as in pretraining, so that the model still works with and without timestamps.
            timed = bool(torch.rand((), generator=generator) < 0.5)
        else:
            timed = False
        return {"labels": torch.tensor(self.tokens.labels(example, timed))}

    def largest_inputs(self, examples: Sequence[Clip]) -> Tensors:
        length = self._most_tokens
        if examples and not self._packs(examples):
            length = min(length, max(map(self.tokens.longest, examples)))
        return {"labels": torch.empty(length, dtype=torch.long)}

    # The loss and the metrics.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        labels = batch["labels"]
        # The decoder reads the start token and then the labels. Padding becomes token 0, after all real tokens.
        ids = F.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self._files.config.decoder_start_token_id)
        hidden = model.model.decoder(ids, encoder_hidden_states=batch["encoded"], use_cache=False)[0]
        return model.proj_out(hidden, labels).sum(), (labels != IGNORED).sum()

    def predict(self, trainer: LoadedModel, batch: Tensors) -> list[str]:
        """Transcribe each clip in its own language and task, which its labels begin with."""
        prompts = F.pad(batch["labels"][:, : self.tokens.prompt_length], (1, 0), value=self.tokens.start)
        most_tokens = self._decoding_limit(batch)
        written = []
        for some_prompts, encoded in zip(
            prompts.split(DECODED_AT_ONCE), batch["encoded"].split(DECODED_AT_ONCE), strict=True
        ):
            written += decoding.decode_greedily(trainer.model, some_prompts, encoded, self.generation, most_tokens)
        return [self.tokens.decode(ids) for ids in written]

    def dry_predict(self, trainer: LoadedModel, batch: Tensors) -> None:
        encoded = batch["encoded"][:DECODED_AT_ONCE]
        ids = torch.zeros(len(encoded), self._decoding_limit(batch), dtype=torch.long, device=trainer.device)
        decoding.next_logits(trainer.model, ids, encoded, decoding.empty_cache())

    def _decoding_limit(self, batch: Tensors) -> int:
        """Return the most tokens to write. A model that loops is cut off at about twice the true transcript."""
        length = batch["labels"].shape[1]
        has_transcript = length > 4  # Even an empty one has a language, a task, <|notimestamps|> and the end token.
        if has_transcript:
            return min(2 * length + 8, self._most_tokens)
        return self._most_tokens


def _ends_unfinished(clip: Clip) -> bool:
    return bool(clip.segments) and clip.segments[-1][1] == UNFINISHED


def _require_latin_script(clips: Sequence[Clip]) -> None:
    """Raise if the transcripts for an English-only model are plainly not English."""
    scripts = main_scripts(clip.text for clip in clips)
    if scripts and "Latin" not in scripts:
        raise InputError(
            f"This Whisper only transcribes English, and the transcripts are in {scripts[0]}. Choose a `model` "
            "without .en in its name, or set `language=en` to train this one anyway.",
            setting="language",
            choices={"en": "Train the English-only model on these transcripts."},
        )


def _suits_packing(recipe: Recipe) -> bool:
    """Return whether `pack=auto` may pack.

    A batch size of the user's was meant in clips, and would become one of windows. And a frozen encoder is better
    cached, which packing would prevent.
    """
    has_default_batch = recipe.batch_size == "auto" and recipe.micro_batch_size == "auto"
    return has_default_batch and not _caches_encoder(recipe)


def _caches_encoder(recipe: Recipe) -> bool:
    """Return whether the encoder may be frozen, and its outputs therefore cached."""
    return recipe.train not in ("all", "encoder", "attention") or recipe.encoders == "cache"
