"""What the names and shapes in an F5-TTS weight file tell about the model."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from nbmem.errors import InputError
from nbmem.memory.tensor_files import TensorFile
from nbmem.memory.torch_compat import on_host
from nbmem.models.f5.architecture import VERSIONS, model_config
from nbmem.models.f5.files import COMMON_TENSOR

TOKEN_EMBEDDING = "text_embed.text_embed.weight"


class Checkpoint:
    """One backbone in a weight file. Upstream's files hold trained weights, their moving average, or both.

    If a file has both, the average is used. The backbone's keys in the file begin with `prefix`. The keys of `shapes`
    do not.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        stored = _stored_shapes(file)
        prefixes = [key.removesuffix(COMMON_TENSOR) for key in stored if key.endswith(COMMON_TENSOR)]
        if not prefixes:
            raise InputError(f"{file} holds no weights of F5-TTS or E2-TTS. Name a checkpoint of one.")
        averaged = [prefix for prefix in prefixes if "ema" in prefix]
        self.prefix = (averaged or prefixes)[0] + "transformer."
        self.shapes = {key.removeprefix(self.prefix): stored[key] for key in stored if key.startswith(self.prefix)}
        # Upstream had stopped saving its mel filters by the time of v1.
        self._is_older_than_v1 = any("mel_spec." in key for key in stored)

    @property
    def backbone(self) -> str:
        """The name of the backbone."""
        if self._count("layers"):
            return "UNetT"
        if self._count("audio_embed"):
            return "MMDiT"
        return "DiT"

    @property
    def shows_v0(self) -> bool:
        """Whether the file itself points to v0: it is in the older format, or it is E2-TTS, which has no v1."""
        return self._is_older_than_v1 or self.backbone == "UNetT"

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens. The embedding has one more row, for the filler."""
        return self._rows(TOKEN_EMBEDDING) - 1

    def implied_config(self, version: str) -> dict[str, Any]:
        """Return the `model` section that these shapes imply. They do not show the `version`: auto guesses it."""
        dim = self._rows("time_mlp.0.weight")
        dim_head = 2 * self._rows("inv_freq")
        arch: dict[str, Any] = {
            "dim": dim,
            "depth": self._count(r"(layers|transformer_blocks)\.\d+"),
            "dim_head": dim_head,
            "heads": self._rows("to_q.weight") // dim_head,
            "ff_mult": self._rows("ff.0.0.weight") // dim,
        }
        if self._count(".*q_norm"):
            arch["qk_norm"] = "rms_norm"
        if self._count("long_skip_connection"):
            arch["long_skip_connection"] = True
        if self.backbone != "MMDiT":
            arch["text_dim"] = self._shape(TOKEN_EMBEDDING)[1]
            arch["conv_layers"] = self._count(r"text_embed\.text_blocks\.\d+")
            if version == "auto":
                version = "v0" if self.shows_v0 else "v1"
            arch |= VERSIONS[version]
        return model_config(self.file.stem, self.backbone, **arch)

    def _shape(self, ending: str) -> tuple[int, ...]:
        """Return the shape of the first tensor whose name has this ending."""
        for key, shape in self.shapes.items():
            if key.endswith(ending):
                return shape
        raise InputError(f"{self.file} lacks {ending}. Use a complete checkpoint.")

    def _rows(self, ending: str) -> int:
        return self._shape(ending)[0]

    def _count(self, pattern: str) -> int:
        """Count the distinct prefixes of tensor names that match a pattern, such as the numbered blocks."""
        matches = (re.match(pattern, key) for key in self.shapes)
        return len({match[0] for match in matches if match})


def _stored_shapes(file: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor. Those in a training checkpoint's state dicts get that dict's name as prefix."""
    if file.suffix == ".safetensors":
        return {key: tuple(shape) for key, (_, shape) in TensorFile(file).specs.items()}
    try:
        with on_host():
            content = dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError):
        raise InputError(f"{file} is damaged, or holds more than tensors. Save its weights as safetensors.") from None
    for name in ("ema_model_state_dict", "model_state_dict"):
        content |= {f"{name}.{key}": tensor for key, tensor in content.get(name, {}).items()}
    return {key: tuple(tensor.shape) for key, tensor in content.items() if isinstance(tensor, torch.Tensor)}
