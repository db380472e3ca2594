"""Turns a clip into the log-mel frames that the models read and write. All of it runs on the host."""

import functools

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from nbmem.data.audio import load_audio
from nbmem.data.clips import Clip
from nbmem.models.f5.frames import FFT_SAMPLES, HOP_SAMPLES, MEL_BINS, SAMPLE_RATE, frame_count


@functools.cache
def filterbank() -> Tensor:
    """Return the filters [frequencies, bins]: triangles of peak 1, with corners evenly spaced on the mel scale."""
    filters = mel_filter_bank(FFT_SAMPLES // 2 + 1, MEL_BINS, 0, SAMPLE_RATE / 2, SAMPLE_RATE, mel_scale="htk")
    return torch.from_numpy(filters).float()


def log_mel(wave: Tensor) -> Tensor:
    """Return the frames [frames, bins] of a wave [samples]."""
    spectrum = torch.stft(wave, FFT_SAMPLES, HOP_SAMPLES, window=torch.hann_window(FFT_SAMPLES), return_complex=True)
    return (spectrum.abs().T @ filterbank()).clamp(min=1e-5).log()


def load_wave(clip: Clip) -> Tensor:
    """Return the clip's samples. They never make more frames than were budgeted, however resampling rounds."""
    most_samples = frame_count(clip.duration_s) * HOP_SAMPLES - 1
    return torch.from_numpy(load_audio(clip, SAMPLE_RATE))[:most_samples]
