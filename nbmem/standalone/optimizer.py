"""The optimizer that `prepare` returns, which is a user's handle on an engine."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.device import Device
from nbmem.memory.torch_compat import wrap_forward
from nbmem.recipe import Decided
from nbmem.standalone import hf_trainer
from nbmem.standalone.borrowed import BorrowedEngine, holds_plain_weights
from nbmem.standalone.gradient_guard import GradientGuard
from nbmem.techniques.apply import Layout
from nbmem.techniques.updater import Updater

FORMAT_VERSION = 1  # Of `state_dict`.


class Optimizer(torch.optim.Optimizer):
    """Call `backward(loss)` and then `step()`. Learning rate schedulers work on it as on any other."""

    def __init__(self, layout: Layout, recipe: Decided, device: Device, undo: ExitStack) -> None:
        """Apply the techniques. On success, move the cleanups in `undo` to this optimizer's own `undo` method."""
        model = layout.model
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        super().__init__(weights, {"lr": recipe.lr})
        self.device = device.place
        self._guard = GradientGuard(weights)
        self._has_stepped_in_backward = False
        self._is_undone = False

        model.zero_grad()
        for block in layout.blocks:  # A loop may call a part of the model, and backward must recompute it as it ran.
            wrap_forward(block, functools.partial(_computing_on, device), undo)
        self._engine = undo.enter_context(contextlib.closing(BorrowedEngine(layout, recipe, device)))
        wrap_forward(model, self._forward, undo)
        if not holds_plain_weights(recipe):
            undo.enter_context(model.register_state_dict_pre_hook(_refuse_state_dict))
        self._with_cache: list[Any] = [module for module in model.modules() if _keeps_cache(module)]
        if recipe.checkpointing != "off":
            for module in self._with_cache:
                if hasattr(module, "base_model_prefix"):  # A model of transformers. Its layers only share its config.
                    wrap_forward(module, functools.partial(_without_cache, module.config), undo)
        for notice in self._engine.notices:
            warnings.warn(notice, stacklevel=3)
        self._undo = undo.pop_all()

    @property
    def grad_norm(self) -> float:
        """The true norm of all the gradients of the latest backward pass, before clipping."""
        with self._computing() as updater, self._guard.lifted():
            if updater.has_loss:
                return updater.joint_norm().item()
            return updater.clipper.previous_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped, whole or in part, because a gradient overflowed."""
        return self._updater().overflows.skipped_steps

    def backward(self, loss: Tensor, *, accumulate: bool = False) -> None:
        """Call this in place of `loss.backward()`. Pass `accumulate=True` for each micro-batch but the last."""
        recipe = self._engine.recipe
        with self._computing() as updater:
            if self._has_stepped_in_backward:
                raise InputError(
                    "backward has updated the weights already. Call `step`, or pass `accumulate=True` until the last."
                )
            self._guard.check_and_release()
            updater.backward(loss, last=not accumulate)
            if recipe.step_in_backward and not accumulate:
                self._has_stepped_in_backward = True
                self._engine.has_trained = True
                self._guard.mark_used_up()
            elif not accumulate and recipe.compute_precision != "fp16-true":
                updater.unscale()
            elif updater.scale.value != 1:
                # The gradients stay scaled: more will be accumulated, or they are fp16 and small ones would underflow.
                self._guard.watch_scaled()

    def unscale_(self) -> None:
        """Give `.grad` its true values, as `GradScaler.unscale_` does. Only `fp16-true` needs it."""
        with self._computing() as updater:
            if not self._has_stepped_in_backward:
                self._guard.check_and_release()
                updater.unscale()

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Clip, finish the update, and drop the gradients. Raise `RunError` if too many steps have overflowed."""
        with self._computing() as updater:
            if closure or not updater.has_loss:
                raise InputError(
                    "Call `optimizer.backward(loss)` before step, in place of loss.backward(), and pass no closure. "
                    "With transformers' Trainer, call `optimizer.attach(trainer)` before trainer.train()."
                )
            self._guard.check_and_release()
            self._has_stepped_in_backward = False
            self._engine.has_trained = True
            updater.step()
            self._engine.store.settle()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._guard.release()
        super().zero_grad(set_to_none)

    def attach(self, trainer: Any) -> None:
        """Make a transformers `Trainer` train with this optimizer, until `undo`."""
        if trainer.model is not self._engine.model or trainer.optimizer not in (None, self):
            raise InputError("Make the Trainer with the prepared model, and with no other optimizer.")
        hf_trainer.check_arguments(trainer.args, self._engine.recipe)
        self._undo.enter_context(hf_trainer.redirected(trainer.accelerator, self.backward, lambda: self.grad_norm))
        trainer.optimizer = self
        for module in self._with_cache:  # Trainer has set `use_cache=False`, which would end up in the saved config.
            module.config.use_cache = True

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain numbers and tensors on the host, which load with `weights_only=True`."""
        self._updater()
        tensors, numbers = self._engine.state()
        group = {key: value for key, value in self.param_groups[0].items() if key != "params"}
        state = {name: self._engine.get(tensor) for name, tensor in tensors.items()}
        return {"version": FORMAT_VERSION, "state": state, "numbers": numbers, "param_groups": [group]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._updater()
        own_tensors, _ = self._engine.state()
        if state_dict.get("version") != FORMAT_VERSION or state_dict["state"].keys() != own_tensors.keys():
            raise InputError("This state is of another model, split or optimizer. Prepare the model as it was then.")
        self._engine.load_state(state_dict["state"].__getitem__, state_dict["numbers"])
        self._engine.has_trained |= self._engine.updater.steps > 0
        self.param_groups[0].update(state_dict["param_groups"][0])

    def undo(self) -> None:
        """Leave a plain model where it was, with the weights as trained: in its own dtype, if that holds them."""
        self._is_undone = True
        self._guard.release()
        self._undo.close()

    def _updater(self) -> Updater:
        """Return the engine's updater. Raise if this optimizer has been undone."""
        if self._is_undone:
            raise InputError("This optimizer was undone, or its model was prepared again. Use the new one.")
        assert isinstance(self._engine.updater, Updater)
        return self._engine.updater

    @contextlib.contextmanager
    def _computing(self) -> Iterator[Updater]:
        """Compute as the hardware would, and give the updater with the scheduler's current learning rate."""
        updater = self._updater()
        updater.lr = float(self.param_groups[0]["lr"])
        with self._engine.device.computing(in_16_bits=self._engine.recipe.precision != "fp32"):
            yield updater

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the model under the techniques. Where all its weights are 16 bits, so must its inputs be."""
        engine = self._engine
        narrows_inputs = engine.recipe.compute_precision.endswith("true")

        def cast(value: Any) -> Any:
            if narrows_inputs and isinstance(value, Tensor) and value.is_floating_point():
                return value.to(engine.precision.dtype)
            return value

        with self._computing(), engine.forward_pass():
            return forward(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def _computing_on(device: Device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with device.computing(in_16_bits=False):
        return forward(*args, **kwargs)


def _keeps_cache(module: nn.Module) -> bool:
    """Return whether a module's config asks for a cache of attention's keys and values."""
    config = getattr(module, "config", None)
    return bool(getattr(config, "use_cache", False))


def _without_cache(config: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Turn the cache off in a pass that takes gradients. A recomputed block would append to it a second time."""
    was_on = config.use_cache
    if torch.is_grad_enabled():
        config.use_cache = False
    try:
        return forward(*args, **kwargs)
    finally:
        config.use_cache = was_on


def _refuse_state_dict(*_: Any) -> None:
    raise InputError(
        "Some of this model's weights are offloaded or quantized. Call `optimizer.undo()` before saving it."
    )
