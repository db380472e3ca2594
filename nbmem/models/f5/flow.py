"""Conditional flow matching, which is how F5-TTS trains and speaks.

A straight line leads from noise, at time 0, to a real mel spectrogram, at time 1. The model is shown a point on that
line, the text, and the real frames outside a hidden span. It learns the line's velocity, mel - noise, inside the span.
To speak, it starts from noise after a reference clip's frames, and follows its own velocities to time 1.
"""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.models.f5.frames import MEL_BINS
from nbmem.models.model import Tensors

LEAST_HIDDEN_SHARE = 0.7  # The hidden span covers from this share of a clip's frames up to all of them.
GUIDANCE = 2.0  # The strength of classifier-free guidance, as in upstream.


def draw_inputs(mel: Tensor, ids: Tensor, generator: torch.Generator) -> Tensors:
    """Return one example with its noise, its time, and the span of frames that the model must fill in."""
    frames = len(mel)
    time, length_draw, start_draw = torch.rand(3, generator=generator)
    hidden_frames = int(frames * (LEAST_HIDDEN_SHARE + (1 - LEAST_HIDDEN_SHARE) * length_draw))
    start = int(start_draw * (frames - hidden_frames))
    span = torch.zeros(frames, dtype=torch.bool)
    span[start : start + hidden_frames] = True
    noise = torch.randn(mel.shape, generator=generator)
    return {"mel": mel, "noise": noise, "ids": ids, "time": time, "span": span, "valid": torch.ones_like(span)}


def blank_inputs(frames: int, tokens: int) -> Tensors:
    """Return tensors with the shapes and dtypes of `draw_inputs`, for a forecast."""
    mel = torch.empty(frames, MEL_BINS)
    span = torch.empty(frames, dtype=torch.bool)
    ids = torch.empty(tokens, dtype=torch.long)
    return {"mel": mel, "noise": mel, "ids": ids, "time": torch.empty(()), "span": span, "valid": span}


def flow_loss(
    model: nn.Module, batch: Tensors, dtype: torch.dtype, drop_audio: bool = False, drop_text: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the sum of the velocity's squared errors in the hidden spans, and how many values that is."""
    mel = batch["mel"]
    noise = batch["noise"]
    span = batch["span"][..., None]
    noisy = torch.lerp(noise, mel, batch["time"][:, None, None])
    known = torch.zeros_like(mel) if drop_audio else mel.masked_fill(span, 0)
    velocity = model(noisy.to(dtype), known.to(dtype), batch["ids"], batch["time"], batch["valid"], drop_text)
    error = (velocity.float() - (mel - noise)).masked_fill(~span, 0)
    return error.square().sum(), span.sum() * mel.shape[-1]


def untrained_loss(batch: Tensors) -> Tensor:
    """Return the sum that `flow_loss` would give for a model that always predicts zero."""
    return (batch["mel"] - batch["noise"]).masked_fill(~batch["span"][..., None], 0).square().sum()


def continue_mel(
    model: nn.Module, reference: Tensor, ids: Tensor, noise: Tensor, steps: int, dtype: torch.dtype
) -> Tensor:
    """Return the frames that follow the reference, up to the length of the noise, by guided Euler steps."""
    known = functional.pad(reference, (0, 0, 0, noise.shape[1] - reference.shape[1])).to(dtype)
    valid = torch.ones(noise.shape[:2], dtype=torch.bool, device=noise.device)
    # Upstream's sway sampling: the steps are short at first, where the outline of the speech is decided.
    times = [1 - math.cos(math.pi / 2 * step / steps) for step in range(steps + 1)]
    mel = noise
    for start, end in itertools.pairwise(times):
        time = noise.new_full((len(noise),), start)
        conditioned = model(mel.to(dtype), known, ids, time, valid).float()
        unconditioned = model(mel.to(dtype), torch.zeros_like(known), ids, time, valid, drop_text=True).float()
        mel = mel + (end - start) * (conditioned + GUIDANCE * (conditioned - unconditioned))
    return mel[:, reference.shape[1] :]
