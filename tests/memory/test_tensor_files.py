"""Safetensors files, read and written a tensor or a slice at a time."""

import hashlib
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from nbmem import InputError, Recipe, hardware
from nbmem.memory import tensor_files, weight_files
from nbmem.memory.device import Device
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.models.family import load_family
from nbmem.models.model import NetworkSpec
from nbmem.questions import child_environment
from nbmem.training.loop import open_trainer
from nbmem.training.weights import Weights, build_empty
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
    path = tmp_path / "theirs"
    save_file(TENSORS, path)
    torch.testing.assert_close({name: TensorFile(path).read(name) for name in TENSORS}, TENSORS)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="incomplete"):
        TensorFile(path)


@pytest.fixture
def small_slices(monkeypatch):
    for module in (tensor_files, weight_files):
        monkeypatch.setattr(module, "SLICE_BYTES", 2**10)


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_slices_add_up_to_the_tensor_and_can_be_written_again(tmp_path, small_slices, save):
    tensors = TENSORS | {"first": torch.randn(200, 4), "second": torch.randn(300, 3).half()}
    save(tensors, tmp_path / "whole")
    stored = weight_files.open_weights(tmp_path / "whole")
    assert [len(rows) for rows in weight_files.slices_of(stored["first"])] == [64, 64, 64, 8]
    specs = {name: spec for name, (spec, _) in stored.items()}
    write_tensors(tmp_path / "again", specs, lambda name: weight_files.slices_of(stored[name]))
    torch.testing.assert_close(load_file(tmp_path / "again"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("differs", [False, True])
def test_tied_tensors_that_differ_in_the_file_are_refused(tmp_path, small_slices, differs):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(200, 4), torch.nn.Linear(4, 200, bias=False))
        model[1].weight = model[0].weight
        return model

    embedding = torch.randn(200, 4)
    head = embedding.clone()
    if differs:
        head[-1, -1] += 1
    save_file({"0.weight": embedding, "1.weight": head}, tmp_path / "tied.safetensors")
    network = NetworkSpec(name="tied", build=build, weight_files=lambda: [tmp_path / "tied.safetensors"])
    weights = Weights(network, build_empty(network), Recipe())
    if differs:
        with pytest.raises(InputError, match=r"ties \d.weight to \d.weight, but its weights hold other values"):
            weights.read("0.weight")
    else:
        assert torch.equal(torch.cat(list(weights.slices("0.weight"))), embedding)


READ_AND_DROP = """
import pathlib, sys
from nbmem.memory.budget import resident_bytes
from nbmem.memory.tensor_files import TensorFile
file, before_bytes = TensorFile(pathlib.Path(sys.argv[1])), resident_bytes()
print(max(resident_bytes() for rows in file.slices("large") if rows.max() == 1) - before_bytes)
assert [file.read(name).max() for name in file.specs] == [1, 1]
print(resident_bytes() - before_bytes)
"""


def test_only_a_slice_is_in_memory_and_nothing_once_it_is_dropped(tmp_path):
    """In a process like the worker's: here, glibc may put a tensor in a hole that other tests left, and keep it."""
    path = tmp_path / "large"
    save_file({"large": torch.ones(2**13, 2**12), "other": torch.ones(2**24)}, path)  # 128 and 64 MiB.
    output = subprocess.check_output([sys.executable, "-c", READ_AND_DROP, path], env=child_environment())
    while_slicing_bytes, afterwards_bytes = map(int, output.split())
    assert while_slicing_bytes < 1.5 * tensor_files.SLICE_BYTES
    assert afterwards_bytes < 2**25


def test_a_loaded_model_keeps_no_file_open_so_that_deleting_one_frees_the_disk(tiny):
    plan = plain_plan(tiny("whisper"))
    with open_trainer(load_family(plan.recipe), plan, Device(hardware.this_cpu()), [], lambda *_: None):
        assert not [file.path for file in psutil.Process().open_files() if plan.recipe.model in file.path]
