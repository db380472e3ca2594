"""The memory tracker for a dry run, whose tensors are on `meta` and hold no data.

Problem. Real training code must run on such tensors, count its memory as a GPU would, and do so in about a second.
But `meta` cannot answer questions about values, lacks some operations, and works out most shapes in slow Python.

Method. Every aten operation passes through `DryTracker._run`.
- Where `meta` has no answer, `_ANSWERS` gives one that leads the code down the path that needs most memory.
- The shapes of an operation's results are remembered by the shapes of its arguments. A model repeats the same few
  hundred calls, so nearly all are answered from this cache.
- Each operation adds its time (`kernel_times`), and its scratch memory counts for an instant (`kernel_scratch`).

Invariant. A remembered answer must be what running the operation would give, down to which tensors share storage. So
an operation whose result is a view of an argument is never remembered.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmem.hardware import Hardware
from nbmem.memory.kernel_scratch import CPU_SCRATCH, CUDA_SCRATCH
from nbmem.memory.kernel_times import kernel_seconds
from nbmem.memory.torch_compat import allocates
from nbmem.memory.tracker import MemoryTracker, tensors_in

aten: Any = torch.ops.aten
META = torch.device("meta")
CUDA_BLOCK_BYTES = 512  # CUDA's allocator rounds every tensor up to a multiple of this.
_OUTPUT_ARGUMENTS = "out", "grad_input"  # The keywords by which an operation is given the tensor for its result.


class _Shape(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


class _KnownCall(NamedTuple):
    result: Any  # With a _Shape in place of each tensor.
    seconds: float


class _KnownWork(NamedTuple):
    scratch_bytes: int
    seconds: float


# What trackers have worked out so far. It is shared by those whose hardware has the same kernels and rates.
_known_by_hardware: dict[Hashable, dict[Hashable, Any]] = {}


class DryTracker(MemoryTracker):
    """Counts tensors on `meta` as this hardware would hold them, and adds up in `seconds` how long it would compute."""

    def __init__(self, hardware: Hardware, limit_bytes: int | None = None) -> None:
        granularity_bytes = CUDA_BLOCK_BYTES if hardware.is_gpu else 1
        super().__init__(limit_bytes=limit_bytes, granularity_bytes=granularity_bytes, dry=True)
        self.hardware = hardware
        self.seconds = 0.0
        self._scratch_rules = CUDA_SCRATCH if hardware.is_gpu else CPU_SCRATCH
        kernels_and_rates = (
            hardware.title,
            hardware.capability,
            hardware.flops_16_per_s,
            hardware.flops_32_per_s,
            hardware.memory_bytes_per_s,
            hardware.attention_flops_per_s,
            hardware.attention_backward_flops_per_s,
        )
        self._known = _known_by_hardware.setdefault(kernels_and_rates, {})

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        result = super().dispatch(func, args, kwargs)
        count_scratch = self._scratch_rules.get(func)
        if count_scratch and args[0].is_meta:
            scratch_bytes = count_scratch(result, *args)
            if scratch_bytes:
                self._spike(scratch_bytes)
        return result

    def repeat(self, key: Hashable, work: Callable[[], None]) -> None:
        """Count the time and the scratch memory of work that leaves no tensor behind. It runs once for each key."""
        if key not in self._known:
            self._known[key] = self._measure_apart(work)
        known = self._known[key]
        self.seconds += known.seconds
        self._spike(known.scratch_bytes)

    def _measure_apart(self, work: Callable[[], None]) -> _KnownWork:
        """Run the work and return what it took. The tracker's own peak, timeline and clock stay as they were."""
        before = self._peak, self._peak_bytes, self._peak_serial, self.timeline, self.seconds
        self._mark_peak()
        self.timeline = None
        self.seconds = 0.0
        work()
        measured = _KnownWork(self._peak_bytes - self.live_bytes, self.seconds)
        self._peak, self._peak_bytes, self._peak_serial, self.timeline, self.seconds = before
        return measured

    def _spike(self, size_bytes: int) -> None:
        """Count memory that is taken and given back at once."""
        self.live["activations"] += size_bytes
        self.live_bytes += size_bytes
        try:
            self._observe()
        finally:
            self.live["activations"] -= size_bytes
            self.live_bytes -= size_bytes

    def _run(self, operation: Any, args: tuple, kwargs: dict) -> Any:
        """Return an operation's result, from the cache if it was called with such arguments before."""
        if operation.is_view:
            return operation(*args, **kwargs)
        options = _signature(tuple(kwargs.items())) if kwargs else None
        key = (operation, _signature(args), options, torch.get_default_dtype())
        known = self._known.get(key)
        if known is None:
            return self._run_and_remember(key, operation, args, kwargs)
        self.seconds += known.seconds
        for name in _OUTPUT_ARGUMENTS:
            if name in kwargs and operation._schema.returns:  # FSDP's operations fill `out`, and return nothing.
                return kwargs[name]
        if allocates(operation) or known.result is None:
            return _tensors_from(known.result)
        return args[0]  # It works in place.

    def _run_and_remember(self, key: tuple, operation: Any, args: tuple, kwargs: dict) -> Any:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        answer = _ANSWERS.get(operation.overloadpacket)
        if answer and any(tensor.is_meta for tensor in inputs):
            result = answer(operation, *args, **kwargs)
        else:
            result = operation(*args, **kwargs)

        outputs = list(tensors_in(result))
        is_on_host = not any(tensor.is_meta for tensor in outputs or inputs)
        if is_on_host:
            return result
        read = {name: value for name, value in kwargs.items() if name not in _OUTPUT_ARGUMENTS}
        if len(read) < len(kwargs):
            seconds = kernel_seconds(self.hardware, operation, args, read, result)
            self.seconds += seconds
            if key[2] == _signature(tuple(kwargs.items())):  # Otherwise the operation has resized it.
                self._known[key] = _KnownCall(None, seconds)
            return result
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        if any(id(tensor.untyped_storage()) in input_storages for tensor in outputs):
            changes_shape = torch.Tag.inplace_view in operation.tags
            is_plain_in_place = not allocates(operation) and result is args[0] and not changes_shape
            if not is_plain_in_place:
                return result  # It is a view, although its schema does not say so.

        seconds = kernel_seconds(self.hardware, operation, args, kwargs, result)
        self.seconds += seconds
        if all(tensor.is_meta for tensor in outputs):
            self._known[key] = _KnownCall(_shapes_of(result), seconds)
        return result


def _signature(values: Any) -> tuple:
    """Return all that the shapes of an operation's results can depend on, as a key.

    This runs for every operation, so it compares exact types, which is faster than `isinstance`.
    """
    facts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            facts.append(_signature(value))
        elif kind is not int and isinstance(value, Tensor):
            facts += value.shape, value.stride(), value.dtype, value.is_meta
        else:
            facts += kind, value  # The type tells 1 from 1.0 and True, which are equal as keys.
    return tuple(facts)


def _shapes_of(result: Any) -> Any:
    """Return a result with a _Shape in place of each tensor."""
    if isinstance(result, Tensor):
        return _Shape(result.shape, result.stride(), result.dtype)
    if isinstance(result, list | tuple):
        return type(result)(map(_shapes_of, result))
    return result


def _tensors_from(shapes: Any) -> Any:
    """Return a remembered result with a new tensor in place of each _Shape."""
    if isinstance(shapes, _Shape):
        return torch.empty_strided(shapes.size, shapes.stride, dtype=shapes.dtype, device=META)
    if isinstance(shapes, list | tuple):
        return type(shapes)(map(_tensors_from, shapes))
    return shapes


# What stands in for the operations that `meta` cannot do. Each takes the operation, and then its arguments.


def _item(_operation: Any, tensor: Tensor) -> bool | int | float:
    """Answer 1 for any value, so that a mask hides nothing, a count is not empty, and nothing is divided by zero."""
    if tensor.dtype == torch.bool:
        return True
    return 1.0 if tensor.is_floating_point() else 1


def _to_copy(operation: Any, tensor: Tensor, **kwargs: Any) -> Tensor:
    """Answer a copy to the host with ones, for the same reason."""
    if kwargs.get("device") in (None, META):
        return operation(tensor, **kwargs)
    return torch.ones(tensor.shape, dtype=kwargs.get("dtype") or tensor.dtype, device=kwargs["device"])


def _ctc_loss(_operation: Any, log_probs: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return the losses, and the table that is kept for the backward pass: a blank around each label, at each frame."""
    frames, examples = log_probs.shape[:2]
    longest = targets.shape[1] if targets.ndim == 2 else targets.numel() // examples
    return log_probs.new_empty(examples), log_probs.new_empty(examples, frames, 2 * longest + 1)


def _rms_norm_gradients(
    _operation: Any, grad: Tensor, rows: Tensor, _shape: Any, _inverse_rms: Tensor, weight: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor | None]:
    return rows.new_empty(rows.shape), weight.new_empty(weight.shape) if wanted[1] else None


def _attention_gradients(_operation: Any, _grad: Tensor, *arguments: Any, **_: Any) -> tuple[Tensor | None, ...]:
    """Return those of the queries, the keys, the values and no bias. torch's own answer has a wrong signature."""
    return *(torch.empty_like(tensor) for tensor in arguments[:3]), None


_ANSWERS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense: _item,
    aten.equal: lambda *args: True,
    aten._to_copy: _to_copy,
    aten.copy_: lambda operation, target, *args, **kwargs: target,
    aten._fused_adamw_: lambda *args, **kwargs: None,
    aten._fused_adam_: lambda *args, **kwargs: None,
    aten._fused_rms_norm_backward: _rms_norm_gradients,
    aten._efficient_attention_backward: _attention_gradients,
    aten._ctc_loss: _ctc_loss,
    aten._ctc_loss_backward: lambda operation, gradient, log_probs, *args: log_probs.new_empty(log_probs.shape),
}
