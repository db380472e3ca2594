"""Recognises a GPU that ran out of memory, whichever library noticed it. This file does not import torch."""

import re

# Only torch's allocator raises `OutOfMemoryError`. The driver and the libraries take memory beside that allocator, and
# their failures arrive as a `RuntimeError` with one of these in its message.
_SIGNS = (
    # The runtime and the driver, as torch, Triton and NCCL quote them.
    r"(CUDA (driver )?error|Triton Error \[CUDA\]): out of memory",
    r"cuda failure( 2)? 'out of memory'",
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|Failed to CUDA (calloc|malloc)",
    # cuBLAS, cuDNN, cuFFT and cuSOLVER.
    r"CU(BLAS|DNN|FFT|SOLVER)_(STATUS_)?ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    # A library that finds no room for its handle says that it could not start.
    r"CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate|CUDNN_STATUS_NOT_INITIALIZED",
    # torch passes over each convolution algorithm whose workspace does not fit, and says this when none is left.
    r"unable to find an engine to execute this computation|Unable to find a valid cuDNN algorithm",
)
_ANY_SIGN = re.compile("|".join(_SIGNS), re.IGNORECASE)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether this error, or one that it was raised from, says that the GPU is full.

    A leaner plan may then succeed. Running out of host RAM is a `MemoryError`, and does not count.
    """
    if any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__):
        return True
    if isinstance(error, RuntimeError) and _ANY_SIGN.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
