"""Replay for Whisper: on the user's audio without transcripts, which the base transcribes in the language it hears."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nbmem.data.clips import Clip
from nbmem.data.examples import Example
from nbmem.memory.torch_compat import on_host
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.replay import DEFAULT_SHARE, MOST_HELD_OUT, Replay, empty_recording, likeliest, recording
from nbmem.models.whisper import decoding
from nbmem.models.whisper.files import WhisperFiles
from nbmem.models.whisper.task import DECODED_AT_ONCE, WhisperTask

HELD_OUT_SHARE = 1 / 8
# A transcript is cut at this length, which also ends one that loops. English has about 3.5 tokens a second.
TOKENS_PER_S = 5
FEWEST_TOKENS = 16


class SpeechReplay(Replay):
    """Every token is scored, the language's too, so that the model also goes on telling languages apart."""

    reads = "file"
    recorded_at_once = DECODED_AT_ONCE

    def __init__(self, files: WhisperFiles, task: WhisperTask) -> None:
        self._files = files
        self._task = task

    def default_share(self, training: Sequence[Any]) -> float:
        """Return the usual share of a batch's clips. A general row has one, and a packed row of the task several."""
        return min(1.0, round(DEFAULT_SHARE * self._task.clips_in_a_row(training), 2))

    def held_out(self, given: Sequence[Example]) -> list[Example]:
        return list(given[: _held_out_count(given)])

    def to_replay(self, given: Sequence[Example], count: int) -> list[Example]:
        # A single clip is both held out and replayed, and its drift then says little.
        return list(given[_held_out_count(given) :][:count] or given[:count])

    def settings(self) -> tuple[Any, ...]:
        generation = self._task.generation
        return generation["suppress_tokens"], generation["begin_suppress_tokens"]

    def record(self, trainer: LoadedModel, examples: Sequence[Clip]) -> list[Tensors]:
        network: Any = trainer.model
        encoded = torch.cat([trainer.batch([clip])["encoded"] for clip in examples])
        prompts = [self._prompt(network, one) for one in encoded.split(1)]
        limits = [self._most_tokens(clip) for clip in examples]
        on_device = torch.tensor(prompts, device=trainer.device)
        written = decoding.decode_greedily(network, on_device, encoded, self._task.generation, max(limits))

        recordings = []
        end = self._task.tokens.end
        for prompt, tokens, limit, one in zip(prompts, written, limits, encoded.split(1), strict=True):
            transcript = tokens[: tokens.index(end)] if end in tokens else tokens
            ids = (prompt + transcript)[:limit]
            hidden = _hidden_states(network, torch.tensor([ids], device=trainer.device), one)
            top_ids, top_log_probs = likeliest(network.proj_out(hidden[0]).float())
            with on_host():
                recordings.append(recording(ids, range(len(ids)), top_ids.cpu(), top_log_probs.cpu()))
        return recordings

    def _prompt(self, network: Any, encoded: Tensor) -> list[int]:
        tokens = self._task.tokens
        if not tokens.is_multilingual:
            return [tokens.start, tokens.no_timestamps]
        probabilities, _ = decoding.guess_language(network, encoded, tokens)
        language = max(probabilities, key=probabilities.__getitem__)
        return [tokens.start, tokens.special(language), tokens.special("transcribe"), tokens.no_timestamps]

    def _most_tokens(self, clip: Example) -> int:
        _, duration_s = clip.span_s
        return min(FEWEST_TOKENS + math.ceil(TOKENS_PER_S * duration_s), self._files.config.max_target_positions)

    def log_probs(self, model: Any, batch: Tensors) -> Tensor:
        hidden = _hidden_states(model, batch["ids"], batch["encoded"])  # A row's `places` are all its indices.
        return -model.proj_out(hidden, batch["top_ids"].long())

    def largest_recording(self, given: Sequence[Example]) -> Tensors:
        tokens = max(map(self._most_tokens, given))
        return empty_recording(tokens, tokens)

    def dry_writing(self, trainer: LoadedModel, batch: Tensors) -> Callable[[], object]:
        encoded = torch.cat([batch["encoded"][:1]] * self.recorded_at_once)
        ids = torch.zeros(len(encoded), batch["ids"].shape[1] - 1, dtype=torch.long, device=trainer.device)
        cache = decoding.empty_cache()
        decoding.next_logits(trainer.model, ids, encoded, cache)
        return functools.partial(decoding.next_logits, trainer.model, ids[:, :1], encoded, cache)

    def writing_passes(self, given: Sequence[Example], count: int) -> int:
        clips = self.held_out(given) + self.to_replay(given, count)
        return math.ceil(len(clips) / self.recorded_at_once) * max(map(self._most_tokens, clips))


def _held_out_count(given: Sequence[Example]) -> int:
    return min(MOST_HELD_OUT, math.ceil(HELD_OUT_SHARE * len(given)))


def _hidden_states(network: Any, ids: Tensor, encoded: Tensor) -> Tensor:
    return network.model.decoder(ids, encoder_hidden_states=encoded, use_cache=False)[0]
