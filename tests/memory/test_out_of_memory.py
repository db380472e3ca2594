"""Which errors mean that the GPU is full."""

import pytest
import torch

from nbmem.memory.out_of_memory import is_out_of_memory


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
        "CUDA driver error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "NCCL error: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
        "NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 10485760 bytes",
        "Triton Error [CUDA]: out of memory",
    ],
)
def test_each_library_has_its_own_way_to_say_so(message):
    assert is_out_of_memory(RuntimeError(message))


def test_the_allocators_error_counts_also_as_the_cause_of_another():
    wrapped = ValueError("The block failed.")
    assert not is_out_of_memory(wrapped)
    wrapped.__cause__ = torch.OutOfMemoryError("Tried to allocate 2.00 GiB.")
    assert is_out_of_memory(wrapped)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("Out of host RAM"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasSgemm`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        ValueError("The file 'CUDA error: out of memory.txt' is empty."),
    ],
    ids=repr,
)
def test_other_failures_do_not_count(error):
    assert not is_out_of_memory(error)
