"""Lets code that was written for a CUDA card run unchanged on tensors without data."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbmem.memory.device import Device
from nbmem.memory.dry_ledger import META


def _is_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class _CudaIsMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            return args[0].to(META)
        if func is Tensor.to or func is torch._C._nn._parse_to:
            args = tuple(META if _is_cuda(arg) else arg for arg in args)
        if func is Tensor.numpy and args[0].is_meta:
            return args[0].cpu().numpy()
        return func(*args, **kwargs | ({"device": META} if _is_cuda(kwargs.get("device")) else {}))


@contextlib.contextmanager
def pretend(device: Device) -> Iterator[None]:
    start_autocast, optimizers = torch.autocast.__init__, importlib.import_module("torch.optim.optimizer")

    def autocast_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type in ("cuda", "meta"):
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_cpu))
        stack.enter_context(mock.patch.object(torch, "clear_autocast_cache", device.stand_in.cast_weights.clear))
        # On a card, optimizers by default update all tensors at once, which takes a copy of them all.
        for kernels in ("fused", "foreach") if device.hardware.is_gpu else ("fused",):
            name = f"_get_{kernels}_kernels_supported_devices"
            stack.enter_context(mock.patch.object(optimizers, name, lambda: ["meta", "cuda"]))
        stack.enter_context(META)
        stack.enter_context(_CudaIsMeta())
        yield
