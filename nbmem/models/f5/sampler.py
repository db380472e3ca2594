"""Speaks a text in the voice of a reference clip, at that clip's pace."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import soundfile
import torch
from torch import Tensor

from nbmem.data.audio import audio_example
from nbmem.data.clips import Clip
from nbmem.errors import InputError
from nbmem.memory.torch_compat import on_host
from nbmem.models.f5 import flow, sound, vocoder
from nbmem.models.f5.frames import FRAMES_PER_S, MEL_BINS, SAMPLE_RATE, length_fault, longest_frames
from nbmem.models.f5.task import F5Task
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.sampler import Sampler
from nbmem.models.source import Source
from nbmem.runs.folder import Sample

IDEAL_REFERENCE_S = 6
LONGEST_PIECE_S = 15  # A long text is spoken in pieces, which bounds the memory.
REFERENCE_RMS = 0.1  # A quieter reference is raised to this, and the result is lowered again.
SHORTEST_TEXT_BYTES = 10  # A shorter text gets the time of this many bytes, because a lone word is spoken slowly.


@dataclass(frozen=True, slots=True, kw_only=True)
class Request(Clip):
    """A reference clip with its transcript, and what to say in its voice."""

    prompt: str


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The family's options that the sampler reads."""

    prompts: Sequence[str]
    steps: int
    reference_audio: str | None
    reference_text: str | None
    batch_frames: int


class F5Sampler(Sampler):
    """Writes a WAV file for each prompt."""

    def __init__(self, source: Source, task: F5Task, options: SampleOptions) -> None:
        self._source = source
        self._task = task
        self._options = options
        self._piece_frames = min(int(LONGEST_PIECE_S * FRAMES_PER_S), options.batch_frames)
        # Each step runs with and without the conditions, over the reference and about as much again.
        self.passes_per_sample = 4 * options.steps

    @functools.cached_property
    def _vocoder(self) -> NetworkSpec:
        return vocoder.vocoder_network(vocoder.find_vocoder(self._source))

    def requests(self, asked: Sequence[str], validation: Sequence[Clip]) -> list[Request]:
        clips = [clip for clip in validation if not self._task.find_fault(clip)]
        clips.sort(key=lambda clip: abs(clip.duration_s - IDEAL_REFERENCE_S))
        reference = self._choose_reference(clips)
        # By default it reads another clip's transcript, so that the result can be heard beside a real recording.
        default_prompt = next((clip.text for clip in clips if clip.text != reference.text), reference.text)
        clip_values = {field.name: getattr(reference, field.name) for field in fields(Clip)}
        requests = []
        for text in asked or self._options.prompts or [default_prompt]:
            prompt = " ".join(text.split())
            ids = self._task.vocabulary.encode(prompt)  # Refuses symbols that the model has no token for.
            if len(ids) == 0:
                raise InputError("There is nothing to say: a text is empty. Give a sentence.")
            requests.append(Request(**clip_values, prompt=prompt))
        return requests

    def _choose_reference(self, best_first: Sequence[Clip]) -> Clip:
        """Return the clip that the options name, or else the best of the validation clips."""
        file = self._options.reference_audio
        if not file:
            if not best_first:
                raise InputError("The run's data is gone, and with it the clip whose voice samples take. Put it back.")
            return best_first[0]
        transcript = " ".join((self._options.reference_text or "").split())
        clip = replace(audio_example(file), text=transcript)
        fault = length_fault(clip, self._options.batch_frames) or self._task.find_fault(clip)
        if fault:
            raise InputError(
                f"The reference {file} {fault}. Use another clip, or correct `reference_text`.",
                setting="reference_audio",
            )
        return clip

    def sample(self, trainer: LoadedModel, requests: Sequence[Request], stem: Path) -> list[Sample]:
        samples = []
        for index, request in enumerate(requests):
            wave = self._speak(trainer, request)
            file = f"{stem}-{index}.wav"
            soundfile.write(file, wave.nan_to_num().clamp(-1, 1).numpy(), SAMPLE_RATE)
            samples.append(Sample(request.prompt, file=file))
        return samples

    def _speak(self, trainer: LoadedModel, request: Request) -> Tensor:
        """Return the wave of one request, on the host."""
        with on_host():
            reference_wave = sound.load_wave(request)
            rms = float(reference_wave.square().mean().sqrt())
            gain = max(1.0, REFERENCE_RMS / max(rms, 1e-5))
            reference_mel = sound.log_mel(reference_wave * gain)
        mels = self._generate_mels(trainer, request, reference_mel)
        waves = []
        with trainer.load_network(self._vocoder) as vocos:
            for mel in mels:
                spectrum = vocos(mel.to(trainer.device))[0]
                with on_host():
                    waves.append(vocoder.to_wave(spectrum.cpu()) / gain)
                del spectrum  # Or it would stay on the device while the next is made.
            return torch.cat(waves)

    def _generate_mels(self, trainer: LoadedModel, request: Request, reference_mel: Tensor) -> list[Tensor]:
        """Return the mel frames of each piece of the prompt. Their number follows from the reference's pace."""
        frames_per_byte = len(reference_mel) / len(request.text.encode())
        generator = torch.Generator().manual_seed(0)
        mels = []
        for piece in pieces(request.prompt, int(self._piece_frames / frames_per_byte)):
            text_bytes = max(len(piece.encode()), SHORTEST_TEXT_BYTES)
            frames = min(round(frames_per_byte * text_bytes), self._piece_frames)
            noise = torch.randn(len(reference_mel) + frames, MEL_BINS, generator=generator)
            ids = self._task.vocabulary.encode(f"{request.text} {piece}")
            known, ids, noise = (tensor[None].to(trainer.device) for tensor in (reference_mel, ids, noise))
            mels.append(flow.continue_mel(trainer.model, known, ids, noise, self._options.steps, trainer.dtype).cpu())
        return mels

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Speak the longest piece after the longest reference, with as many tokens a frame as the batch has."""
        reference_frames = longest_frames(self._options.batch_frames)
        frames = reference_frames + self._piece_frames
        noise = torch.zeros(1, frames, MEL_BINS, device=trainer.device)
        ids = batch["ids"].new_ones(1, frames * batch["ids"].shape[1] // batch["mel"].shape[1])
        mel = flow.continue_mel(
            trainer.model, torch.zeros_like(noise[:, :reference_frames]), ids, noise, 1, trainer.dtype
        )
        with trainer.load_network(self._vocoder) as vocos:
            vocos(mel)


def pieces(text: str, max_bytes: int) -> Iterator[str]:
    """Cut a text into pieces of at most `max_bytes`: after punctuation, or else between words, or else anywhere."""
    while len(text.encode()) > max_bytes:
        head = text.encode()[:max_bytes].decode(errors="ignore") or text[0]
        pause = re.match(r".*(?:[.!?,;:] |[。！？，；：])", head) or re.match(r".* ", head)
        cut = pause.end() if pause else len(head)
        yield text[:cut].rstrip()
        text = text[cut:].lstrip()
    if text:
        yield text
