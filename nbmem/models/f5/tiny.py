"""A tiny F5-TTS with its vocoder, and a made-up voice that sings each letter as a note."""

import string
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import yaml
from safetensors.torch import save_file

from nbmem.models.f5 import vocoder
from nbmem.models.f5.architecture import model_config, read_architecture
from nbmem.models.f5.backbones import BACKBONES
from nbmem.models.f5.exporter import KEY_PREFIX
from nbmem.models.f5.files import CONFIG, VOCABULARY
from nbmem.models.f5.frames import SAMPLE_RATE
from nbmem.models.f5.text import Vocabulary
from nbmem.recipe import Recipe

WORDS = ["bead", "cafe", "face", "deaf", "aged", "cage", "fade", "edge", "badge", "faced", "caged", "added"]
NOTE_S = 0.08


def write_tiny(folder: Path) -> Recipe:
    """Write a tiny DiT and twelve words in LJSpeech's layout, and return a recipe that trains on them."""
    write_model(folder / "model")
    _write_words(folder / "data")
    options = {"batch_frames": 160, "sample_steps": 2}
    return Recipe(folder / "model", data=folder / "data", options=options, batch_size=4, steps=3, lr=1e-3)


def write_model(folder: Path, backbone: str = "DiT", **changes: Any) -> None:
    """Write a backbone with random weights, its vocabulary and a vocoder. `changes` go into its architecture."""
    arch = {"dim": 64, "depth": 2, "heads": 2, "dim_head": 32, "ff_mult": 2, "dropout": 0.0}
    if backbone == "DiT":
        arch |= {"text_dim": 32, "conv_layers": 1}
    config = model_config("tiny", backbone, **arch | changes)
    vocabulary = Vocabulary([*" ,.'", *string.ascii_letters])
    network = BACKBONES[backbone](read_architecture(config, len(vocabulary.tokens), CONFIG))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(yaml.safe_dump({"model": config}))
    vocabulary.write(folder / VOCABULARY)
    save_file({KEY_PREFIX + key: tensor for key, tensor in network.state_dict().items()}, folder / "model.safetensors")
    _write_vocoder(folder / vocoder.FOLDER)


def _write_vocoder(folder: Path) -> None:
    sizes = {"dim": 16, "intermediate_dim": 32, "num_layers": 1}
    folder.mkdir()
    (folder / vocoder.CONFIG).write_text(yaml.safe_dump({"backbone": {"init_args": sizes}}))
    torch.save(vocoder.Vocos(**sizes).state_dict(), folder / vocoder.WEIGHTS)


def _write_words(folder: Path) -> None:
    """Write each word as notes of 200 Hz for an a, 400 Hz for a b and so on, over a little hiss."""
    (folder / "wavs").mkdir(parents=True)
    times_s = np.arange(int(NOTE_S * SAMPLE_RATE)) / SAMPLE_RATE
    hiss_rng = np.random.default_rng(0)
    for word in WORDS:
        places = [string.ascii_lowercase.index(letter) + 1 for letter in word]
        notes = np.concatenate([np.sin(2 * np.pi * 200 * place * times_s) for place in places])
        hiss = hiss_rng.normal(0, 0.02, len(notes))
        soundfile.write(folder / "wavs" / f"{word}.wav", 0.2 * notes + hiss, SAMPLE_RATE)
    (folder / "metadata.csv").write_text("".join(f"{word}|{word}|{word}\n" for word in WORDS))
