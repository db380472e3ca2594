"""The outputs of frozen encoders, kept on disk so that the encoders can leave memory.

Entries outlive runs and releases. An entry's name is a digest of the `repr` of some values, so those values, their
types and their order are a stored format: change any, and users encode all their data again.
"""

import functools
import hashlib
from collections.abc import Hashable
from pathlib import Path

from torch import Tensor

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import atomic_write, sha256
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.places import cache_folder

FORMAT_VERSION = 1


class EncoderCache:
    """One encoder's entries: a file for each input, named by the input's content.

    `encoder` describes everything else that the outputs depend on. `reads` is "text" if the encoder's input is an
    example's text. With any other value, its input is in the example's `encoded_files`.
    """

    def __init__(self, encoder: object, reads: str) -> None:
        self.folder = cache_folder(f"encoded/{_digest(FORMAT_VERSION, encoder)}")
        self._reads = reads
        self._content_digest = functools.cache(_content_digest)  # So that a run reads each file only once.

    def path(self, example: Example) -> Path:
        """Return where this example's entry is, or will be."""
        if self._reads == "text":
            name = _digest(example.text)
        else:
            name = _digest(*map(self._content_digest, example.encoded_files), *example.encoder_key)
        return self.folder / f"{name}.safetensors"

    @staticmethod
    def holds(path: Path) -> bool:
        """Return whether there is a whole entry at this path. One that a power cut left short counts as missing."""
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


def identity(example: Example, reads: str) -> Hashable:
    """Return a key that examples share only if they share an entry. Unlike `EncoderCache.path`, it reads no file."""
    if reads == "text":
        return example.text
    return example.encoded_files, example.encoder_key


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _content_digest(file: str) -> str:
    """Return the digest of a file, or of all the files in a folder of frames."""
    path = Path(file)
    parts = sorted(part for part in path.iterdir() if part.is_file()) if path.is_dir() else [path]
    return _digest([sha256(part) for part in parts])
