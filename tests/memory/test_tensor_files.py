import hashlib
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from nbmem import InputError, hardware
from nbmem.api.client import worker_environment
from nbmem.memory.device import Device
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.models.family import load_family
from nbmem.training.loop import open_trainer
from nbmem.worker.doctor import plain_plan

TENSORS = {
    "odd": torch.tensor([True, False, True]),
    "half": torch.arange(6.0).view(2, 3).t().bfloat16().contiguous(),
    "scalar": torch.tensor(7),
    "empty": torch.ones(0, 2),
}


def test_the_library_reads_what_we_write(tmp_path):
    specs = {name: (tensor.dtype, tensor.shape) for name, tensor in TENSORS.items()}
    digest = write_tensors(tmp_path / "ours", specs, TENSORS.__getitem__, metadata={"step": "3"})
    assert TensorFile(tmp_path / "ours").metadata == {"format": "pt", "step": "3"}
    torch.testing.assert_close(load_file(tmp_path / "ours"), TENSORS)
    assert digest == hashlib.sha256((tmp_path / "ours").read_bytes()).hexdigest()


def test_we_read_what_the_library_writes_unless_it_is_cut_short(tmp_path):
    save_file(TENSORS, path := tmp_path / "theirs")
    torch.testing.assert_close({name: TensorFile(path).read(name) for name in TENSORS}, TENSORS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="incomplete"):
        TensorFile(path)


READ_AND_DROP = """
import pathlib, sys
from nbmem.memory.budget import resident_bytes
from nbmem.memory.tensor_files import TensorFile
file, before_bytes = TensorFile(pathlib.Path(sys.argv[1])), resident_bytes()
assert [file.read(name).max() for name in file.specs] == [1, 1, 1]
print(resident_bytes() - before_bytes)
"""


def test_what_was_read_and_dropped_takes_no_memory(tmp_path):
    """In a process like the worker's: here, glibc may put a tensor in a hole that other tests left, and keep it."""
    save_file({str(index): torch.ones(2**24) for index in range(3)}, path := tmp_path / "large")
    grown_bytes = int(subprocess.check_output([sys.executable, "-c", READ_AND_DROP, path], env=worker_environment()))
    assert grown_bytes < 2**25


def test_a_loaded_model_keeps_no_file_open_so_that_deleting_one_frees_the_disk(tiny):
    plan = plain_plan(tiny("whisper"))
    with open_trainer(load_family(plan.recipe), plan, Device(hardware.this_cpu()), [], lambda *_: None):
        assert not [file.path for file in psutil.Process().open_files() if plan.recipe.model in file.path]
