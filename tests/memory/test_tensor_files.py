import hashlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from nbmem import InputError
from nbmem.memory.tensor_files import TensorFile, write_tensors

TENSORS = {
    "odd": torch.tensor([True, False, True]),
    "half": torch.arange(6.0).view(2, 3).t().bfloat16().contiguous(),
    "scalar": torch.tensor(7),
    "empty": torch.ones(0, 2),
}


def test_the_library_reads_what_we_write(tmp_path):
    specs = {name: (tensor.dtype, tensor.shape) for name, tensor in TENSORS.items()}
    digest = write_tensors(tmp_path / "ours", specs, TENSORS.__getitem__)
    torch.testing.assert_close(load_file(tmp_path / "ours"), TENSORS)
    assert digest == hashlib.sha256((tmp_path / "ours").read_bytes()).hexdigest()


def test_we_read_what_the_library_writes_unless_it_is_cut_short(tmp_path):
    save_file(TENSORS, path := tmp_path / "theirs")
    torch.testing.assert_close({name: TensorFile(path).read(name) for name in TENSORS}, TENSORS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="incomplete"):
        TensorFile(path)
