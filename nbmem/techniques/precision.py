"""Which dtype each weight is held in, and which the model computes in."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import BatchNorm, wrap_forward
from nbmem.settings import matches

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    """A precision such as `fp16-mixed`, applied to one network.

    `fp32_layers` are patterns of the layers that keep fp32 weights and compute in fp32, and "*" is the whole network.
    `fp32_streams` says that the network passes fp32 tensors to its 16-bit layers. `host_tables` are too large for
    the fp32 copy that mixed precision keeps of other trained weights.
    """

    def __init__(
        self,
        name: str,
        model: nn.Module,
        fp32_layers: Sequence[str],
        fp32_streams: bool,
        host_tables: Sequence[nn.Embedding] = (),
    ) -> None:
        dtype_name, _, kind = name.partition("-")
        self.dtype = torch.float32 if "*" in fp32_layers else _DTYPES[dtype_name]
        self._is_mixed = kind == "mixed"
        self._fp32_layers = [module for path, module in model.named_modules() if path and matches(path, fp32_layers)]
        # BatchNorm's statistics are fp32, and CUDA wants its weights to match them.
        batch_norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
        self._fp32_ids = {id(weight) for module in self._fp32_layers + batch_norms for weight in module.parameters()}
        self._table_ids = {id(table.weight) for table in host_tables}
        # Where every weight and stream has one dtype, autocast would only add fp32 copies of activations.
        mixes_dtypes = self._is_mixed or fp32_streams or bool(self._fp32_layers)
        self.autocast_dtype = self.dtype if mixes_dtypes and self.dtype != torch.float32 else None

    def of(self, weight: Tensor) -> torch.dtype:
        """Return the dtype that this weight is held in."""
        if not weight.is_floating_point():
            return weight.dtype
        if self.keeps_fp32(weight) or (self._is_mixed and weight.requires_grad and id(weight) not in self._table_ids):
            return torch.float32
        return self.dtype

    def keeps_fp32(self, weight: Tensor) -> bool:
        """Return whether this weight is fp32 because of the layer that it is in."""
        return id(weight) in self._fp32_ids

    def shield_fp32_layers(self, device: Device, undo: ExitStack) -> None:
        """Make the fp32 layers cast their inputs to fp32, and compute without autocast."""

        def in_fp32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with device.autocast(None):
                return forward(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})

        if self.autocast_dtype:
            for module in self._fp32_layers:
                wrap_forward(module, in_fp32, undo)
                vars(module)["computes_in_fp32"] = True  # So that nothing narrows its input on its behalf.
                undo.callback(vars(module).pop, "computes_in_fp32", None)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.float()
    return value
