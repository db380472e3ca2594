"""Conditional flow matching: the velocity from noise, at time 0, to a mel spectrogram, at time 1; and speech by it.

A backbone takes the noisy mel, the known part of the real one, token ids, the time, and which frames are not padding.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.data.examples import Example
from nbmem.memory.torch_compat import on_host
from nbmem.models.f5.sound import load_wave, log_mel, to_wave
from nbmem.models.f5.spec import MEL_BINS
from nbmem.models.f5.text import Vocabulary
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors

LEAST_HIDDEN_SHARE = 0.7
DROP_AUDIO_SHARE = 0.3
DROP_BOTH_SHARE = 0.2
GUIDANCE = 2.0
REFERENCE_RMS = 0.1  # Quieter references are raised to this, and the result is lowered again.
SHORTEST_TEXT_BYTES = 10  # A lone word takes longer than its letters would in a sentence.


def draw_inputs(mel: Tensor, ids: Tensor, generator: torch.Generator) -> Tensors:
    """One example with its noise, its time, and the span of frames that the model must fill in."""
    frames = len(mel)
    time, share, place = torch.rand(3, generator=generator)
    hidden = int(frames * (LEAST_HIDDEN_SHARE + (1 - LEAST_HIDDEN_SHARE) * share))
    span = torch.zeros(frames, dtype=torch.bool)
    span.narrow(0, int(place * (frames - hidden)), hidden).fill_(True)
    noise = torch.randn(mel.shape, generator=generator)
    return {"mel": mel, "noise": noise, "ids": ids, "time": time, "span": span, "valid": torch.ones_like(span)}


def blank_inputs(frames: int, tokens: int) -> Tensors:
    """The shapes and dtypes of `draw_inputs`."""
    mel, span = torch.empty(frames, MEL_BINS), torch.empty(frames, dtype=torch.bool)
    ids = torch.empty(tokens, dtype=torch.long)
    return {"mel": mel, "noise": mel, "ids": ids, "time": torch.empty(()), "span": span, "valid": span}


def flow_loss(
    model: nn.Module, batch: Tensors, dtype: torch.dtype, drop_audio: bool = False, drop_text: bool = False
) -> tuple[Tensor, Tensor]:
    mel, noise, span = batch["mel"], batch["noise"], batch["span"][..., None]
    noisy = torch.lerp(noise, mel, batch["time"][:, None, None])
    known = torch.zeros_like(mel) if drop_audio else mel.masked_fill(span, 0)
    velocity = model(noisy.to(dtype), known.to(dtype), batch["ids"], batch["time"], batch["valid"], drop_text)
    error = (velocity.float() - (mel - noise)).masked_fill(~span, 0)
    return error.square().sum(), span.sum() * mel.shape[-1]


def continue_mel(
    model: nn.Module, reference: Tensor, ids: Tensor, noise: Tensor, steps: int, dtype: torch.dtype
) -> Tensor:
    """The frames that follow the reference, up to the length of the noise, by guided Euler steps."""
    known = functional.pad(reference, (0, 0, 0, noise.shape[1] - reference.shape[1])).to(dtype)
    valid = torch.ones(noise.shape[:2], dtype=torch.bool, device=noise.device)
    # The steps are short at first, where the outline of the speech is decided.
    times = [1 - math.cos(math.pi / 2 * step / steps) for step in range(steps + 1)]
    mel = noise
    for now, then in itertools.pairwise(times):
        time = noise.new_full((len(noise),), now)
        guided = model(mel.to(dtype), known, ids, time, valid).float()
        free = model(mel.to(dtype), torch.zeros_like(known), ids, time, valid, True).float()
        mel = mel + (then - now) * (guided + GUIDANCE * (guided - free))
    return mel[:, reference.shape[1] :]


@dataclass(frozen=True, slots=True, kw_only=True)
class Request(Example):
    """A reference clip with its transcript, and what to say in its voice."""

    prompt: str


def pieces(text: str, max_bytes: int) -> Iterator[str]:
    """The text cut after punctuation if possible, or else between words, or else anywhere."""
    while len(text.encode()) > max_bytes:
        head = text.encode()[:max_bytes].decode(errors="ignore") or text[0]
        pause = re.match(r".*(?:[.!?,;:] |[。！？，；：])", head) or re.match(r".* ", head)
        cut = pause.end() if pause else len(head)
        yield text[:cut].rstrip()
        text = text[cut:].lstrip()
    if text:
        yield text


def speak(
    trainer: LoadedModel, request: Request, vocabulary: Vocabulary, vocoder: NetworkSpec, steps: int, piece_frames: int
) -> Tensor:
    """The wave. At most `piece_frames` are generated at once, which bounds the memory."""
    with on_host():
        wave = load_wave(request)
        gain = max(1.0, REFERENCE_RMS / max(float(wave.square().mean().sqrt()), 1e-5))
        reference = log_mel(wave * gain)
    frames_per_byte = len(reference) / len(request.text.encode())
    generator, mels = torch.Generator().manual_seed(0), []
    for piece in pieces(request.prompt, int(piece_frames / frames_per_byte)):
        frames = min(round(frames_per_byte * max(len(piece.encode()), SHORTEST_TEXT_BYTES)), piece_frames)
        noise = torch.randn(len(reference) + frames, MEL_BINS, generator=generator)
        ids = vocabulary.encode(f"{request.text} {piece}")
        known, ids, noise = (tensor[None].to(trainer.device) for tensor in (reference, ids, noise))
        mels.append(continue_mel(trainer.model, known, ids, noise, steps, trainer.dtype).cpu())
    with trainer.load_network(vocoder) as vocos:
        return torch.cat([_wave_of(vocos(mel.to(trainer.device))[0], gain) for mel in mels])


def _wave_of(spectrum: Tensor, gain: float) -> Tensor:
    with on_host():
        return to_wave(spectrum.cpu()) / gain
