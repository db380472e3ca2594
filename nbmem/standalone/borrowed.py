"""An engine on a model that belongs to the user, and that goes back to them as a plain model."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.recipe import Decided, Recipe
from nbmem.run_plan import Plan
from nbmem.techniques.apply import Layout
from nbmem.training.engines.whole import Engine
from nbmem.training.weights import stored_tensors


class Home(NamedTuple):
    """Where a tensor was before it was borrowed, and in what dtype."""

    device: torch.device
    dtype: torch.dtype


def holds_plain_weights(recipe: Recipe) -> bool:
    """Return whether every parameter holds its own values, so that the model can be saved while it is prepared."""
    return recipe.offload == "off" and not recipe.quantizes and recipe.precision != "int12"


class BorrowedEngine(Engine):
    """Takes the weights from the model itself. `close` puts them back, and so does a start that fails."""

    def __init__(self, layout: Layout, recipe: Decided, device: Device) -> None:
        self.has_trained = False
        tensors = stored_tensors(layout.model)
        self._homes = {name: Home(tensor.device, tensor.dtype) for name, tensor in tensors.items()}
        self._originals: dict[str, Tensor] = {}
        if recipe.quantizes:  # Quantizing loses too much to be undone, so keep copies on the host.
            weights = layout.model.named_parameters()  # Not the buffers, which training may change.
            self._originals = {name: weight.data.cpu() for name, weight in weights if not weight.requires_grad}
        # Without a dry run of the step, the need is unknown. So everything that can be offloaded is.
        offload_bytes = 0 if recipe.offload == "off" else sys.maxsize
        host_room_bytes = sys.maxsize if recipe.offload == "cpu" else 0
        super().__init__(layout, Plan(recipe, offload_bytes, host_room_bytes), device, tensors.__getitem__)

    def close(self) -> None:
        vars(self).pop("updater", None)  # It holds the optimizer's state too, and a failed start may have made none.
        self.optimizer_state.clear()
        try:
            if not self.device.dry:
                self._return_tensors()
        finally:
            super().close()
        places = {home.device for home in self._homes.values()}
        if len(places) == 1 and not self.device.dry:
            self.model.to(places.pop())  # This moves the buffers that are not stored.
        self._originals.clear()
        self.device.release()

    def _return_tensors(self) -> None:
        homes = self._homes_that_hold_the_training() if self.has_trained else self._homes
        for name, tensor in self.tensors.items():
            tensor.grad = None
            tensor.data = self._value(name, tensor).to(homes[name].device, homes[name].dtype)

    def _value(self, name: str, tensor: Tensor) -> Tensor:
        if name in self._originals:
            return self._originals[name]
        was_packed = tensor in self.packed and not self.packed[tensor].codes.is_meta  # A failed start leaves some not.
        if was_packed or self.store.is_offloaded(tensor):
            return self.get(tensor)
        return tensor.data

    def _homes_that_hold_the_training(self) -> dict[str, Home]:
        """Return the homes, with a wider dtype where the model's own cannot hold the trained weights exactly.

        Rounding to the dtype that the model came in could undo most of the training. All its tensors of that dtype
        change together, because its layers need one dtype.
        """
        too_narrow = set()
        for name, tensor in self.trained().items():
            own_dtype = self._homes[name].dtype
            if torch.promote_types(tensor.dtype, own_dtype) != own_dtype:
                too_narrow.add(own_dtype)
        widened = [name for name, home in self._homes.items() if home.dtype in too_narrow]
        in_use = {self.tensors[name].dtype for name in widened if isinstance(self.tensors[name], nn.Parameter)}
        wide_dtype = in_use.pop() if len(in_use) == 1 else torch.float32
        return self._homes | {name: Home(self._homes[name].device, wide_dtype) for name in widened}
