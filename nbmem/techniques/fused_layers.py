"""Fused layers: on a GPU, the work between the matrix products runs in kernels that pass over each tensor once.

The problem: a norm, a rotary embedding or a gated activation is up to ten operations in plain PyTorch, each of which
reads and writes a whole activation, often in fp32. That is half of a small language model's step.

The method: `FusedOps` overrides each operation of `LayerOps` with a kernel of fused_ops.py. nbmem's own modules get it
as their `layer_ops`, and library_layers.py routes the layers of transformers and diffusers through it.

The invariant: no kernel is used unchecked. A kernel is compiled for its dtypes and widths, which only the running
model shows. So the first call of each such variant, in a run's first forward pass, compares its results and gradients
with the plain operation's on a few random rows. If they differ, or it cannot be compiled, the plain operation is used.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory.attention_kernels import takes_efficient_attention, takes_flash_attention
from nbmem.memory.device import Device
from nbmem.memory.layer_ops import PLAIN, Activation, LayerOps
from nbmem.memory.out_of_memory import is_out_of_memory
from nbmem.memory.packed_attention import Scoring, Sequences
from nbmem.memory.torch_compat import on_host
from nbmem.techniques import fused_ops, library_layers
from nbmem.techniques.cpu_layers import CpuOps
from nbmem.techniques.fused import TRITON_ALIGNMENT

# How far a result or a gradient may be from the plain one in fp32, relative to its norm, by the narrowest dtype used.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
TRIAL_ROWS = 11  # Odd, so that the last tile is not full.
TRIAL_LOGITS = fused_ops.WIDEST_TILE + TRITON_ALIGNMENT  # More than a tile's columns.
# The queries and the keys of a trial's sequences. They span several of a kernel's tiles, and two share a start.
TRIAL_QUERIES, TRIAL_KEYS = [70, 3, 66], [70, 3, 133]


def fuse_layers(model: nn.Module, dtype: torch.dtype, device: Device, notices: list[str], undo: ExitStack) -> None:
    """Make a model that computes in `dtype` use fused layers, until `undo` closes. Failures are put in `notices`."""
    ops: LayerOps
    if device.hardware.is_gpu:
        ops = FusedOps(device, notices)
    elif dtype == torch.float32:
        ops = CpuOps()
    else:  # A CPU computes in 16 bits only to stand in for a GPU.
        return
    for module in model.modules():
        if hasattr(module, "layer_ops"):
            undo.callback(setattr, module, "layer_ops", module.layer_ops)
            module.layer_ops = ops  # type: ignore[assignment]
    library_layers.route(model, ops, undo)


def typical_problems(device: Device) -> list[str]:
    """Try the kernels that a typical language model needs in fp16, and return the notices of those that fail."""
    notices: list[str] = []
    ops = FusedOps(device, notices)
    draw = _Draw(device)
    heads = draw(1, 2, 1, 128, dtype=torch.float16)
    rows = heads.view(2, -1)
    bounds = draw.integers([0, 1, 2], torch.int32)
    ops.rms_norm(rows, rows[0], 1e-6)
    ops.rotate(heads, rows[None], rows[None], interleaved=False)
    ops.gate(rows, rows, "silu")
    ops.score_logits(rows, draw.integers([[0], [1]]), draw(2, 1))
    ops.attend_packed(heads, heads, heads, Sequences([1, 1], [1, 1], bounds, bounds, None), Scoring())
    return notices


class _Draw:
    """Makes a trial's inputs on the device, from a generator of its own."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._device.upload(torch.randn(shape, generator=self._generator), dtype)

    def trained(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Return an input whose gradient is compared too."""
        return self(*shape, dtype=dtype).requires_grad_()

    def integers(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return self._device.upload(torch.tensor(values, dtype=dtype))


Trial = Callable[[_Draw], Sequence[Any]]  # Makes the arguments that both versions of an operation are called with.


class FusedOps(LayerOps):
    """Each operation takes its kernel if that has passed its trial, and is otherwise the plain one."""

    def __init__(self, device: Device, notices: list[str]) -> None:
        self._device = device
        self._notices = notices
        self._verdicts: dict[Hashable, bool] = {}
        self._has_triton = device.hardware.has_triton

    def rms_norm(self, rows: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        width, dtype = rows.shape[-1], rows.dtype

        def trial(draw: _Draw) -> Sequence[Any]:
            own_weight = None if weight is None else draw.trained(width, dtype=dtype)
            return draw.trained(TRIAL_ROWS, width, dtype=dtype), own_weight, epsilon

        if not self._works("norm", (width, dtype, weight is None), fused_ops.RmsNorm.apply, PLAIN.rms_norm, trial):
            return super().rms_norm(rows, weight, epsilon)
        return fused_ops.RmsNorm.apply(rows, None if weight is None else weight.to(dtype), epsilon)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
        width, rotated_width = heads.shape[-1], cos.shape[-1]

        def kernel(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return fused_ops.Rotate.apply(heads, cos, sin, interleaved)

        def plain(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            return PLAIN.rotate(heads, cos, sin, interleaved=interleaved)

        def trial(draw: _Draw) -> Sequence[Any]:
            tables = [draw(1, TRIAL_ROWS, rotated_width, dtype=table.dtype) for table in (cos, sin)]
            return draw.trained(2, TRIAL_ROWS, 3, width, dtype=heads.dtype), *tables

        variant = width, rotated_width, interleaved, heads.dtype, cos.dtype, sin.dtype
        tables_suit = cos.shape == sin.shape and cos.shape[1] == heads.shape[1] and len(cos) in (1, len(heads))
        suits = self._has_triton and tables_suit and not (cos.requires_grad or sin.requires_grad)
        if suits and self._works("rotary embedding", variant, kernel, plain, trial):
            return kernel(heads, cos, sin)
        return plain(heads, cos, sin)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype | None = None) -> Tensor:
        if not self._has_triton:
            return super().gate(gates, values, activation, dtype)
        dtype = torch.promote_types(dtype or gates.dtype, values.dtype)
        matrices = fused_ops.as_matrices(gates, values)
        width, stride = gates.shape[-1], fused_ops.row_stride(matrices[0])

        def kernel(gates: Tensor, values: Tensor) -> Tensor:
            return fused_ops.Gate.apply(gates[:, :width], values[:, :width], activation, dtype)

        def plain(gates: Tensor, values: Tensor) -> Tensor:
            return PLAIN.gate(gates[:, :width], values[:, :width], activation)

        def trial(draw: _Draw) -> Sequence[Any]:
            return [draw.trained(TRIAL_ROWS, stride, dtype=matrix.dtype) for matrix in matrices]

        variant = width, stride, activation, gates.dtype, values.dtype, dtype
        if not self._works("gated activation", variant, kernel, plain, trial):
            return super().gate(gates, values, activation, dtype)
        return fused_ops.Gate.apply(*matrices, activation, dtype).view(gates.shape)

    def score_logits(self, logits: Tensor, places: Tensor, label_logits: Tensor) -> Tensor:
        if self._loss_works(logits):
            return fused_ops.score_logits(logits, places, label_logits)
        return super().score_logits(logits, places, label_logits)

    def logit_gradients(self, logits: Tensor, places: Tensor, log_sums: Tensor, label_grads: Tensor) -> Tensor:
        if self._loss_works(logits):
            return fused_ops.logit_gradients(logits, places, log_sums, label_grads)
        return super().logit_gradients(logits, places, log_sums, label_grads)

    def _loss_works(self, logits: Tensor) -> bool:
        rows, width = logits.shape
        if not self._has_triton or rows == 0 or width == 1:
            return False
        is_aligned = width % TRITON_ALIGNMENT == 0

        def both_passes(ops: Any) -> Callable[..., Sequence[Tensor]]:
            def run(logits: Tensor, places: Tensor, label_grads: Tensor) -> Sequence[Tensor]:
                label_logits = torch.zeros_like(label_grads)
                log_sums = ops.score_logits(logits.clone(), places, label_logits)
                return log_sums, label_logits, ops.logit_gradients(logits.clone(), places, log_sums, label_grads)

            return run

        def trial(draw: _Draw) -> Sequence[Any]:
            own_width = TRIAL_LOGITS if is_aligned else TRIAL_LOGITS + 1
            places = [[60 * row - 1, row] for row in range(TRIAL_ROWS)]  # Some lie outside the chunk.
            return draw(TRIAL_ROWS, own_width, dtype=logits.dtype), draw.integers(places), draw(TRIAL_ROWS, 2)

        return self._works("loss", (is_aligned, logits.dtype), both_passes(fused_ops), both_passes(PLAIN), trial)

    def attend_packed(
        self, query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scoring: Scoring
    ) -> Tensor:
        hardware = self._device.hardware
        takes_flash = takes_flash_attention(hardware, query, value, mask=None)
        # torch's backward pass forgets the memory-efficient kernel's sliding window, so that is never used.
        needs_window = scoring.window and scoring.window < max(sequences.key_counts)
        is_plain_causal = not (needs_window or scoring.cap or scoring.dropout)
        widths = query.shape[-1], key.shape[-1], value.shape[-1]

        def kernel(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> Tensor:
            return fused_ops.attend_at_once(query, key, value, sequences, scoring.scale, takes_flash)

        def plain(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> Tensor:
            return PLAIN.attend_packed(query, key, value, sequences, Scoring(scoring.scale))

        def trial(draw: _Draw) -> Sequence[Any]:
            tokens = sum(TRIAL_QUERIES)
            tensors = [draw.trained(1, tokens, 2, width, dtype=query.dtype) for width in widths]
            counts = TRIAL_QUERIES, TRIAL_KEYS
            bounds = [draw.integers([0, *itertools.accumulate(some)], torch.int32) for some in counts]
            last_start, shared = tokens - TRIAL_QUERIES[-1], TRIAL_KEYS[-1] - TRIAL_QUERIES[-1]
            key_places = draw.integers([*range(last_start), *range(shared), *range(last_start, tokens)])
            return *tensors, Sequences(TRIAL_QUERIES, TRIAL_KEYS, bounds[0], bounds[1], key_places)

        suits = is_plain_causal and (takes_flash or takes_efficient_attention(hardware, query, value))
        if suits and self._works("attention", (widths, query.dtype, scoring.scale), kernel, plain, trial):
            return kernel(query, key, value, sequences)
        return super().attend_packed(query, key, value, sequences, scoring)

    def _works(self, name: str, variant: Hashable, kernel: Callable, plain: Callable, trial: Trial) -> bool:
        """Return whether this variant of a kernel may be used. It is tried the first time, unless the run is dry."""
        if self._device.dry:
            return True
        if (name, variant) not in self._verdicts:
            problem = _problem_in_trial(kernel, plain, trial, self._device)
            self._verdicts[name, variant] = problem is None
            notice = f"The fused {name} does not work here ({problem}), so the plain and slower one is used."
            if problem and notice not in self._notices:
                self._notices.append(notice)
        return self._verdicts[name, variant]


def _problem_in_trial(kernel: Callable, plain: Callable, trial: Trial, device: Device) -> str | None:
    """Return what is wrong with a kernel, or None if it gives the plain operation's results and gradients."""
    # The trial happens inside the model's forward pass, and must not be seen by checkpointing or by offload.
    own_saving = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved)
    try:
        with on_host(), own_saving, torch.enable_grad():
            arguments = trial(_Draw(device))
            found = _results_and_gradients(kernel, arguments, device)
            expected = _results_and_gradients(plain, [_in_fp32(argument) for argument in arguments], device)
            tolerance = max(TOLERANCES.get(one.dtype, 0) for one in arguments if isinstance(one, Tensor))
            are_close = [
                (tensor - reference).norm() <= tolerance * reference.norm()  # NaN fails too.
                for tensor, reference in zip(found, expected, strict=True)
            ]
            if not torch.stack(are_close).all().item():
                return "it gave other numbers than the plain one"
    except Exception as error:  # Whatever an import, a compiler or a driver raises.
        if is_out_of_memory(error):
            raise
        message = " ".join(str(error).split())
        return f"{type(error).__name__}: {message[:200]}"
    return None


def _in_fp32(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.detach().float().requires_grad_(argument.requires_grad)
    return argument


def _results_and_gradients(operation: Callable, arguments: Sequence[Any], device: Device) -> list[Tensor]:
    result = operation(*arguments)
    if not isinstance(result, Tensor):  # The loss's kernels, which are themselves both passes.
        return list(result)
    trained = [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]
    result_grad = _Draw(device)(*result.shape, dtype=result.dtype).flip(-1)  # Flipped, or it would be the first input.
    return [result.detach(), *torch.autograd.grad(result, trained, result_grad)]
