"""The outputs of frozen encoders, kept on disk so that the encoders can leave memory."""

import dataclasses
import functools
import hashlib
from pathlib import Path

from torch import Tensor

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import atomic_write, sha256
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.places import cache_folder

FORMAT_VERSION = 1


class EncoderCache:
    """One file for each input, named by its content. `encoder` is everything else that the outputs depend on."""

    def __init__(self, encoder: object, reads: str) -> None:
        self.folder, self._reads = cache_folder(f"encoded/{_digest(FORMAT_VERSION, encoder)}"), reads
        self._content = functools.cache(_content)  # Each file is read once a run, however often it is looked up.

    def path(self, example: Example) -> Path:
        if self._reads == "text":
            return self.folder / f"{_digest(example.text)}.safetensors"
        clip = example.start_s, example.duration_s, example.height, example.width, example.variant
        converted = ("sRGB",) * example.is_recoloured  # nbmem 0.1.0 encoded such files as they were.
        return self.folder / f"{_digest(self._content(example.file), clip, *converted)}.safetensors"

    @staticmethod
    def holds(path: Path) -> bool:
        """An entry cut short by a power cut counts as missing."""
        try:
            return bool(TensorFile(path).specs)
        except (OSError, InputError):
            return False

    def read(self, example: Example) -> dict[str, Tensor]:
        file = TensorFile(self.path(example))
        return {name: file.read(name) for name in file.specs}

    def write(self, example: Example, outputs: dict[str, Tensor]) -> None:
        specs = {name: (tensor.dtype, tensor.shape) for name, tensor in outputs.items()}
        with atomic_write(self.path(example), shared=True) as partial:
            write_tensors(partial, specs, outputs.__getitem__, durable=False)


def identity(example: Example, reads: str) -> object:
    """Examples with the same identity have the same outputs. Unlike `path`, it reads no file."""
    return example.text if reads == "text" else dataclasses.replace(example, text="", segments=())


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _content(file: str) -> str:
    """A file's hash, or that of a folder of frames."""
    path = Path(file)
    parts = sorted(part for part in path.iterdir() if part.is_file()) if path.is_dir() else [path]
    return _digest([sha256(part) for part in parts])
