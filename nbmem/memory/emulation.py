"""Makes the CPU, and tensors without data, compute as a GPU would.

The problem: forecasts and most tests run without a GPU, but the bytes of a step depend on choices that torch makes
differently on CUDA: which operations autocast narrows, which attention kernel runs, and how dropout keeps its mask.

The method: a `TorchFunctionMode` sees each call, casts its arguments by CUDA's autocast lists, and sends attention and
dropout to the kernels that CUDA would take. It follows the CPU's autocast switch, because gradient checkpointing
restores that one when it recomputes a block.

The tests compare it with torch's own CUDA code, on the simulated GPU.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.fx.experimental._config
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbmem.hardware import Hardware
from nbmem.memory import patches
from nbmem.memory.attention_kernels import attend_in_linear_memory
from nbmem.memory.cpu_upcast import CpuUpcast
from nbmem.memory.dry_tracker import META
from nbmem.memory.torch_compat import parse_to, without_autocast
from nbmem.memory.tracker import tensors_in

# CUDA's autocast lists, by the names that reach them from Python. The CPU's own lists differ.
_IN_16_BITS = """
    linear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addr addbmm baddbmm einsum prelu lstm_cell gru_cell
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
"""
_IN_FP32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow __pow__ __rpow__ square
    softplus layer_norm group_norm rms_norm normalize cosine_similarity cdist logsumexp interpolate
    cross_entropy nll_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss binary_cross_entropy_with_logits
    softmax log_softmax sum prod cumsum cumprod norm linalg_vector_norm
"""
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sample index_put tensordot scatter_add"
_AUTOCAST_RULES = (
    dict.fromkeys(_IN_16_BITS.split(), "16 bits")
    | dict.fromkeys(_IN_FP32.split(), "fp32")
    | dict.fromkeys(_IN_WIDEST.split(), "widest")
)
# The commonest calls that need nothing, which are let through first.
_UNCHANGED = {"__get__", "__set__", "untyped_storage", "view", "transpose", "contiguous", "size", "dim", "numel"}


class CudaEmulation(TorchFunctionMode):
    """The emulation of one kind of hardware. Enter it through `on` or `for_user_code`."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self.hardware = hardware
        self.quadratic_attention = False  # Whether attention fell to the kernel that holds tokens x tokens.
        self._cast_weights: dict[Tensor, Tensor] = {}  # Autocast keeps these until its region ends.
        self._is_on = False

    @contextlib.contextmanager
    def on(self, *, in_16_bits: bool, dry: bool) -> Iterator[None]:
        """Enter what this kind of run needs, unless it is on already. Real work in fp32 needs none of it."""
        if self._is_on:
            yield
            return
        with contextlib.ExitStack() as stack:
            if in_16_bits and not self.hardware.is_gpu:
                stack.enter_context(CpuUpcast())
            if in_16_bits or dry:
                stack.enter_context(self)
            if dry:
                config: Any = torch.fx.experimental._config
                stack.enter_context(config.patch(meta_nonzero_assume_all_nonzero=True))  # A mask selects everything.
                stack.enter_context(patches.meta_autocast_on_the_cpus_switch())
            if dry and not self.hardware.is_gpu:
                stack.enter_context(patches.counting_generator_states())
            self._is_on = True
            try:
                yield
            finally:
                self._is_on = False

    @contextlib.contextmanager
    def for_user_code(self) -> Iterator[None]:
        """Dry-run code that was written for a GPU: whatever it puts on `cuda` goes to `meta`."""
        with (
            self.on(in_16_bits=True, dry=True),
            patches.cuda_autocast_on_the_cpus_switch(self._cast_weights.clear),
            patches.optimizers_on_meta(as_on_a_gpu=self.hardware.is_gpu),
            META,
            _CudaIsMeta(),
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _UNCHANGED:
            return func(*args, **kwargs)
        if name == "backward":
            if func is Tensor.backward:
                args = (*args, kwargs.pop("gradient", None))
            return self._call_and_stay_on(torch.autograd, torch.autograd.backward, args, kwargs)
        if name == "multi_head_attention_forward":
            return self._call_and_stay_on(F, func, args, kwargs)
        if not torch.is_autocast_enabled("cpu"):
            return self._call(name, func, args, kwargs)
        with without_autocast():  # The CPU's own lists must not cast a second time.
            states_its_dtype = isinstance(kwargs.get("dtype"), torch.dtype)
            if name in _AUTOCAST_RULES and not states_its_dtype:
                dtype = _autocast_dtype(_AUTOCAST_RULES[name], args)
                args = self._cast(args, dtype)
                kwargs = {key: self._cast(value, dtype) for key, value in kwargs.items()}
            return self._call(name, func, args, kwargs)

    def _call_and_stay_on(self, home: ModuleType, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Call a function of `home` whose inner calls the emulation must see. A mode is off inside what it calls."""
        with patches.without_dispatch_to_modes(home), self:
            return func(*args, **kwargs)

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        """Cast an argument as autocast does: floats but for fp64, in lists too, and each trained weight only once."""
        if type(value) in (list, tuple):
            return type(value)(self._cast(item, dtype) for item in value)
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype in (dtype, torch.float64):
            return value
        is_trained_weight = value.dtype == torch.float32 and value.is_leaf and value.requires_grad
        if not (is_trained_weight and torch.is_autocast_cache_enabled()):
            return value.to(dtype)
        if value not in self._cast_weights:
            self._cast_weights[value] = value.to(dtype)
        return self._cast_weights[value]

    def _call(self, name: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        """Call a function through the kernel that the hardware would take."""
        if name == "scaled_dot_product_attention":
            query = args[0] if args else kwargs["query"]
            if query.is_meta:
                return self._attend(*args, **kwargs)
        if func is F.group_norm:
            args = args[0].contiguous(), *args[1:]  # A CPU would keep channels last, and so need other copies later.
        if func is F.dropout and self.hardware.is_gpu and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask is of bools, not floats.
        return func(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        """Run attention on `meta` tensors, which left alone always take the quadratic kernel."""
        mask = attn_mask
        if mask is not None and mask.dtype == torch.bool:
            mask = query.new_empty(mask.shape)  # torch turns a mask of bools into one that is added.
        result = attend_in_linear_memory(self.hardware, query, key, value, mask, dropout_p, is_causal)
        if result is not None:
            return result
        self.quadratic_attention = True
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)


def _autocast_dtype(rule: str, args: tuple) -> torch.dtype:
    if rule == "fp32":
        return torch.float32
    if rule == "widest" and any(tensor.dtype == torch.float32 for tensor in tensors_in(args)):
        return torch.float32
    return torch.get_autocast_dtype("cpu")


def _is_cuda(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


class _CudaIsMeta(TorchFunctionMode):
    """Sends to `meta` whatever a user's code sends to `cuda`, and keeps that code on its ordinary path.

    The dry tracker answers yes to every question about data. A yes to `isnan` or `isinf` would make a loop skip its
    work. So their results are marked with `_is_alarm`, and `bool` or `item` of a marked tensor gives False.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if func is Tensor.cuda:
            return args[0].to(META)
        if func is Tensor.numpy and args[0].is_meta:
            return args[0].cpu().numpy()
        if func is torch.rand and args in (([],), ((),)) and not kwargs:
            return torch.ones((), device="cpu")  # LayerDrop skips a layer when this draw is low.
        is_about_alarm = bool(args) and isinstance(args[0], Tensor) and "_is_alarm" in vars(args[0])
        if is_about_alarm and name in ("__bool__", "item"):
            return False

        if func is Tensor.to or func is parse_to:
            args = tuple(META if _is_cuda(arg) else arg for arg in args)
        if _is_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": META}
        result = func(*args, **kwargs)
        gives_alarm = name in ("isnan", "isinf") or (is_about_alarm and name == "any")
        if gives_alarm and result.is_meta:
            result._is_alarm = True
        return result
