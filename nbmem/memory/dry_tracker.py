"""The memory tracker for tensors that hold no data. It answers what `meta` cannot, and adds up a rough time."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from nbmem.hardware import Hardware
from nbmem.memory.torch_compat import allocates
from nbmem.memory.tracker import MemoryTracker, tensors_in

aten: Any = torch.ops.aten
META = torch.device("meta")
LAUNCH_S = 1e-5  # No operation is quicker than Python takes to ask for it.


class _Shape(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Memo(NamedTuple):
    result: Any  # With a _Shape in place of each tensor.
    seconds: float


# Most shape rules are written in Python, and a model asks the same few hundred questions over and over.
_memos: dict[Hashable, dict[Hashable, Any]] = {}


class DryTracker(MemoryTracker):
    def __init__(self, hardware: Hardware, limit_bytes: int | None = None) -> None:
        super().__init__(limit_bytes=limit_bytes, granularity_bytes=512 if hardware.is_gpu else 1, dry=True)
        self.hardware = hardware
        self.seconds = 0.0
        self._scratch = _CUDA_SCRATCH if hardware.is_gpu else _CPU_SCRATCH
        self._memos = _memos.setdefault((hardware.title, hardware.capability, hardware.flops_16_per_s), {})

    def repeat(self, key: Hashable, work: Callable[[], None]) -> None:
        """Do work that leaves nothing behind, or only count it if work with the same key was done before."""
        if key not in self._memos:
            before = self._peak, self._peak_bytes, self._peak_serial, self.timeline, self.seconds
            self._mark_peak()
            self.timeline, self.seconds = None, 0.0
            work()
            self._memos[key] = self._peak_bytes - self.live_bytes, self.seconds
            self._peak, self._peak_bytes, self._peak_serial, self.timeline, self.seconds = before
        scratch_bytes, seconds = self._memos[key]
        self.seconds += seconds
        self._spike(scratch_bytes)

    def _spike(self, size_bytes: int) -> None:
        """Memory that is taken and given back at once."""
        self.live["activations"] += size_bytes
        self.live_bytes += size_bytes
        try:
            self._observe()
        finally:
            self.live["activations"] -= size_bytes
            self.live_bytes -= size_bytes

    def _run(self, operation: Any, args: tuple, kwargs: dict) -> Any:
        if operation.is_view:
            return operation(*args, **kwargs)
        options = _describe(tuple(kwargs.items())) if kwargs else None
        key = (operation, _describe(args), options, torch.get_default_dtype())
        if (memo := self._memos.get(key)) is None:
            return self._learn(key, operation, args, kwargs)
        self.seconds += memo.seconds
        return _make(memo.result) if allocates(operation) or memo.result is None else args[0]

    def _learn(self, key: Hashable, operation: Any, args: tuple, kwargs: dict) -> Any:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        if any(tensor.is_meta for tensor in inputs):
            result = _ANSWERS.get(operation.overloadpacket, _ask_torch)(operation, *args, **kwargs)
        else:
            result = operation(*args, **kwargs)
        outputs = list(tensors_in(result))
        if not any(tensor.is_meta for tensor in outputs or inputs):
            return result
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        reuses = any(id(tensor.untyped_storage()) in given for tensor in outputs)
        if reuses and (allocates(operation) or result is not args[0] or torch.Tag.inplace_view in operation.tags):
            return result  # A view in disguise.
        seconds = self._seconds(operation, args, kwargs, result, inputs + outputs)
        self.seconds += seconds
        if all(tensor.is_meta for tensor in outputs):
            self._memos[key] = _Memo(_shapes(result), seconds)
        return result

    def _seconds(self, operation: Any, args: tuple, kwargs: dict, result: Any, tensors: list[Tensor]) -> float:
        """The slowest of computing, moving the bytes and launching."""
        hardware, name = self.hardware, operation.overloadpacket.__name__
        if "empty" in name:
            return 0.0
        if "attention" in name:
            query, key = args[1:3] if "backward" in name else args[:2]
            flops = (10 if "backward" in name else 4) * query.numel() * key.shape[-2]
        elif count := flop_registry.get(operation.overloadpacket):
            flops = count(*args, **kwargs, out_val=result)
        else:
            flops = 0
        flops_per_s = hardware.flops_16_per_s if tensors[0].itemsize == 2 else hardware.flops_32_per_s
        if name == "launch":  # A fused kernel reads what it edits, and writes it back.
            tensors = tensors + args[3] + args[8]
        moved_bytes = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        return max(flops / flops_per_s, moved_bytes / hardware.memory_bytes_per_s, LAUNCH_S)

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        result = super().dispatch(func, args, kwargs)
        if (scratch := self._scratch.get(func)) and args[0].is_meta and (size_bytes := scratch(result, *args)):
            self._spike(size_bytes)
        return result


def _describe(values: Any) -> tuple:
    """All that the shapes of an operation's results can depend on."""
    facts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            facts.append(_describe(value))
        elif kind is not int and isinstance(value, Tensor):
            facts += value.shape, value.stride(), value.dtype, value.is_meta
        else:
            facts += kind, value
    return tuple(facts)


def _shapes(result: Any) -> Any:
    if isinstance(result, Tensor):
        return _Shape(result.shape, result.stride(), result.dtype)
    return type(result)(map(_shapes, result)) if isinstance(result, list | tuple) else result


def _make(shapes: Any) -> Any:
    if isinstance(shapes, _Shape):
        return torch.empty_strided(shapes.size, shapes.stride, dtype=shapes.dtype, device=META)
    return type(shapes)(map(_make, shapes)) if isinstance(shapes, list | tuple) else shapes


def _ask_torch(operation: Any, *args: Any, **kwargs: Any) -> Any:
    return operation(*args, **kwargs)


def _item(_: Any, tensor: Tensor) -> bool | int | float:
    """One, so that a mask hides nothing, a count is not empty, and nothing is divided by zero."""
    return True if tensor.dtype == torch.bool else 1.0 if tensor.is_floating_point() else 1


def _to_copy(operation: Any, tensor: Tensor, **kwargs: Any) -> Tensor:
    if kwargs.get("device") in (None, META):
        return operation(tensor, **kwargs)
    return torch.ones(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype, device=kwargs["device"])


def _ctc_loss(_: Any, log_probs: Tensor, targets: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    frames, examples = log_probs.shape[:2]
    longest = targets.shape[1] if targets.ndim == 2 else targets.numel() // examples
    return log_probs.new_empty(examples), log_probs.new_empty(examples, frames, 2 * longest + 1)


_ANSWERS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense: _item,
    aten.equal: lambda *_: True,
    aten._to_copy: _to_copy,
    aten.copy_: lambda _, target, *args, **kwargs: target,
    aten._fused_adamw_: lambda *args, **kwargs: None,
    aten._fused_adam_: lambda *args, **kwargs: None,
    aten._ctc_loss: _ctc_loss,
    aten._ctc_loss_backward: lambda _, grad, log_probs, *args: log_probs.new_empty(log_probs.shape),
}


# Scratch: the bytes that a kernel takes while it runs, beside its results. A rule gets the result, then the arguments.


def _copies_for_cublas(_: Tensor, *matrices: Tensor) -> int:
    """It reads whole rows or whole columns. Any other layout, such as the gradient of a sum, is copied out first."""

    def is_readable(matrix: Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        return (across == 1 and down >= columns) or (down == 1 and across >= rows)

    return sum(matrix.nbytes for matrix in matrices if matrix.is_meta and not is_readable(matrix))


def _query_gradient_in_fp32(_: Any, gradient: Tensor, query: Tensor, *__: Any) -> int:
    return 4 * query.numel() if query.itemsize == 2 else 0


_CUDA_SCRATCH: dict[Any, Callable[..., int]] = {
    aten.mm.default: _copies_for_cublas,
    aten.bmm.default: _copies_for_cublas,
    aten._softmax_backward_data.default: lambda _, gradient, *__: gradient.nbytes,  # The gradient times the output.
    aten._scaled_dot_product_efficient_attention_backward.default: _query_gradient_in_fp32,
    aten._scaled_dot_product_flash_attention_backward.default: _query_gradient_in_fp32,
}


def _convolution_copies(result: Tensor, inputs: Tensor, weight: Tensor, *_: Any) -> int:
    """A CPU convolves copies in a layout of its own, and copies the results back."""
    return max(inputs.nbytes + weight.nbytes, result.nbytes)


def _convolution_backward_copies(_: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> int:
    weight_gradient_bytes = weight.nbytes * rest[-1][1]
    channels_last_bytes = 0 if inputs.is_contiguous() else weight.nbytes + weight_gradient_bytes
    return channels_last_bytes + max(gradient.nbytes + inputs.nbytes, weight_gradient_bytes)


def _attention_tiles(query: Tensor, key: Tensor) -> int:
    """One tile of scores for each thread."""
    queries = query.shape[-2]
    rows = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    return 4 * torch.get_num_threads() * rows * min(key.shape[-2], 512)


def _attention_backward_tiles(_: Any, gradient: Tensor, query: Tensor, key: Tensor, *__: Any) -> int:
    copy_bytes = 0 if gradient.transpose(1, 2).is_contiguous() else gradient.nbytes
    return copy_bytes + 2 * _attention_tiles(query, key)


_CPU_SCRATCH: dict[Any, Callable[..., int]] = {
    aten.convolution.default: _convolution_copies,
    aten.convolution_backward.default: _convolution_backward_copies,
    aten._scaled_dot_product_flash_attention_for_cpu.default: lambda _, query, key, *__: _attention_tiles(query, key),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward_tiles,
}
