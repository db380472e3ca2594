"""`prepare`: nbmem's techniques on any model."""

import contextlib
import functools
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.errors import InputError, suggest
from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_clipping_nothing, version, wrap_forward
from nbmem.models.model import find_blocks, has_layers
from nbmem.recipe import SETTINGS, Decided, Recipe, check_precision, settings_with
from nbmem.run_plan import Plan
from nbmem.settings import Trait, words
from nbmem.standalone import hf_trainer
from nbmem.standalone.tracking import this_machine, watched
from nbmem.techniques.apply import Layout
from nbmem.techniques.freezing import freeze
from nbmem.training.build import build_model
from nbmem.training.weights import stored_tensors

Homes = dict[str, tuple[torch.device, torch.dtype]]  # Where each tensor was before, and in what.
FORMAT_VERSION = 1
_NOTHING_TO_CLIP = (
    "With step_in_backward the gradients are used up during backward, so clipping or measuring them afterwards does "
    "nothing. Give max_grad_norm to nbmem.prepare, and read the norm from optimizer.grad_norm."
)
_STILL_SCALED = (
    "The fp16 gradients were changed while they were still multiplied by the loss scale, so any clipping was wrong. "
    "Call optimizer.unscale_() first, or give max_grad_norm to nbmem.prepare and leave the clipping to it."
)
_prepared: weakref.WeakKeyDictionary[nn.Module, weakref.ref] = weakref.WeakKeyDictionary()


def prepare(model: nn.Module, *, blocks: Sequence[nn.Module] | None = None, **settings: Any) -> "Optimizer":
    """Moves the model to the device, applies the settings, which are a recipe's, and returns its optimizer.

    `blocks` are the model's repeated blocks in the order in which they run, should they not be found.
    Preparing a model again first undoes the last time.
    """
    recipe = _decided(settings)
    device = watched.get() or Device(this_machine())
    check_precision(recipe, device.hardware)
    if any(weight.is_meta != device.dry for weight in model.parameters()):
        raise InputError(
            "Inside dry_run, prepare needs a model that was built there, so that real weights are never touched."
            if device.dry
            else "This model's weights hold no data. Load it outside dry_run, and prepare that."
        )
    if (earlier := _prepared.get(model)) and (optimizer := earlier()):
        optimizer.undo()
    blocks = find_blocks(model) if blocks is None else list(blocks)
    if not blocks and (recipe.checkpointing != "off" or recipe.offload != "off"):
        raise InputError(
            "No repeated blocks were found to checkpoint or offload. Name them: blocks=[model.a, model.b]."
        )
    with ExitStack() as undo:
        for weight in model.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
        if settings.get("train"):
            freeze(model, recipe.train, blocks, {})
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError('Every weight of this model is frozen. Pass train="all", or patterns.')
        fp32_layers = words(recipe.fp32_layers)
        layout = Layout(model, blocks, nested_blocks(blocks), wide_layers(blocks), fp32_layers)
        layout.check(recipe)
        optimizer = Optimizer(layout, recipe, device, undo.pop_all())
    _prepared[model] = weakref.ref(optimizer)
    return optimizer


def _decided(settings: dict[str, Any]) -> Decided:
    """With no step to run dry there is no planning, so what is left out is as in plain PyTorch."""
    for name in settings.keys() - set(known := settings_with(Trait.PREPARE)):
        raise InputError(f"prepare has no setting called {name}. {suggest(name, known)}")
    recipe = Recipe(**settings)
    for name in settings.keys() - {"clipping", "max_grad_norm"}:  # These follow from the others.
        if getattr(recipe, name) == "auto" != SETTINGS[name].plain:
            raise InputError(f"prepare cannot decide {name}=auto, for it does not know your step. Try some in dry_run.")
    return recipe.decided()


def _warn_if_used_up() -> None:
    if any(optimizer._has_stepped_in_backward for one in _prepared.values() if (optimizer := one())):
        warnings.warn(_NOTHING_TO_CLIP, stacklevel=5)


class Optimizer(torch.optim.Optimizer):
    """Call `backward(loss)` and then `step()`. Learning rate schedulers work on it as on any other."""

    def __init__(self, layout: Layout, recipe: Decided, device: Device, undo: ExitStack) -> None:
        model, self._undo = layout.model, undo
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        super().__init__(self._weights, {"lr": recipe.lr})
        model.zero_grad()
        tensors = stored_tensors(model)
        homes = {name: (tensor.device, tensor.dtype) for name, tensor in tensors.items()}
        # Quantizing loses too much to be undone, so those weights wait on the host.
        kept = (
            {}
            if recipe.frozen_precision == "auto"
            else {n: t.data.cpu() for n, t in tensors.items() if not t.requires_grad}
        )
        blocks_bytes = 0 if recipe.offload == "off" else sys.maxsize
        plan = Plan(recipe, blocks_bytes, sys.maxsize if recipe.offload == "cpu" else 0)
        for block in layout.blocks:  # A loop may call a part of the model, and backward must recompute it as it ran.
            wrap_forward(block, functools.partial(_computing_on, device), undo)
        self._engine = build_model(layout, plan, device, tensors.__getitem__, trains=True)
        self.device = device.place
        for notice in self._engine.notices:
            warnings.warn(notice, stacklevel=3)
        undo.callback(self._restore, homes, kept)
        wrap_forward(model, self._forward, undo)
        if blocks_bytes or kept or self._engine.packed:
            undo.enter_context(model.register_state_dict_pre_hook(_refuse_state_dict))
        self._cached: list[Any] = [
            one for one in model.modules() if getattr(getattr(one, "config", None), "use_cache", False)
        ]
        for module in self._cached if recipe.checkpointing != "off" else ():
            if hasattr(module, "base_model_prefix"):  # A model of transformers, whose layers only share its config.
                wrap_forward(module, functools.partial(_without_cache, module.config), undo)
        if recipe.step_in_backward:
            on_clipping_nothing(_warn_if_used_up)
        self._has_stepped_in_backward = False
        self._scaled: list[tuple[Tensor, int]] = []  # The gradients that bear the loss scale, and their versions.

    @property
    def grad_norm(self) -> float:
        """The true norm of all the gradients of the latest backward pass, before clipping."""
        with self._computing():
            updater = self._engine.updater
            return updater.joint_norm().item() if updater.has_loss else updater.previous_norm

    def backward(self, loss: Tensor, *, accumulate: bool = False) -> None:
        """In place of `loss.backward()`. Pass `accumulate=True` for each micro-batch but the last."""
        if self._has_stepped_in_backward:
            raise InputError(
                "backward has updated the weights already. Call step, or pass accumulate=True until the last."
            )
        with self._computing():
            self._engine.updater.backward(loss, last=not accumulate)
            self._has_stepped_in_backward = self._engine.recipe.step_in_backward and not accumulate
        if accumulate or self._has_stepped_in_backward:
            return
        if self._engine.recipe.compute_precision != "fp16-true":
            self.unscale_()
        else:  # In fp16 the smallest of them would be lost, so they stay scaled unless the loop asks.
            self._scaled = [(one.grad, version(one.grad)) for one in self._weights if one.grad is not None]

    def unscale_(self) -> None:
        """Gives `.grad` its true values, as `GradScaler.unscale_` does. Only `fp16-true` needs it."""
        with self._computing():
            self._engine.updater.unscale()
        self._scaled = []

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Finishes the update, and drops the gradients."""
        with self._computing():
            if closure or not self._engine.updater.has_loss:
                raise InputError(
                    "Call optimizer.backward(loss) before step, in place of loss.backward(), and pass no closure. "
                    "With transformers' Trainer, call optimizer.attach(trainer) before trainer.train()."
                )
            if any(version(gradient) != before for gradient, before in self._scaled):
                warnings.warn(_STILL_SCALED, stacklevel=2)
            self._has_stepped_in_backward, self._scaled = False, []
            self._engine.updater.step()
            self._engine.store.settle()

    def attach(self, trainer: Any) -> None:
        """Makes a transformers `Trainer` train with this optimizer, until `undo`."""
        if trainer.model is not self._engine.model or trainer.optimizer not in (None, self):
            raise InputError("Make the Trainer with the prepared model, and with no other optimizer.")
        hf_trainer.check_arguments(trainer.args, self._engine.recipe)
        hf_trainer.redirect(trainer.accelerator, self.backward, lambda: self.grad_norm, self._undo)
        trainer.optimizer = self
        for module in self._cached:  # Trainer has turned it off for good, and would save the model so.
            module.config.use_cache = True

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, and tensors on the host."""
        tensors, numbers = self._engine.state()
        groups = [{key: value for key, value in self.param_groups[0].items() if key != "params"}]
        state = {name: self._engine.get(tensor) for name, tensor in tensors.items()}
        return {"version": FORMAT_VERSION, "state": state, "numbers": numbers, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != FORMAT_VERSION or state_dict["state"].keys() != self._engine.state()[0].keys():
            raise InputError("This state is of another model, split or optimizer. Prepare the model as it was then.")
        self._engine.load_state(state_dict["state"].__getitem__, state_dict["numbers"])
        self.param_groups[0].update(state_dict["param_groups"][0])

    def undo(self) -> None:
        """Leaves a plain model where it was, with the weights as trained: in its own dtype, if that holds them."""
        self._undo.close()

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        engine = self._engine
        if not hasattr(engine, "updater"):
            raise InputError("This optimizer was undone, or its model was prepared again. Use the new one.")
        engine.updater.lr = float(self.param_groups[0]["lr"])
        with engine.device.computing(engine.recipe.precision != "fp32"):
            yield

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine

        def cast(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return (
                value.to(engine.precision.dtype)
                if is_float and engine.recipe.compute_precision.endswith("true")
                else value
            )

        with self._computing(), engine.forward_pass():
            return forward(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    def _restore(self, homes: Homes, kept: dict[str, Tensor]) -> None:
        engine = self._engine
        if engine.updater.steps or self._has_stepped_in_backward:
            homes = _wide_enough(homes, engine.tensors)
        del engine.updater
        engine.optimizer_state.clear()
        for name, tensor in engine.tensors.items():
            if not engine.device.dry:
                is_away = engine.store.is_away(tensor) or tensor in engine.packed
                value = kept[name] if name in kept else engine.get(tensor) if is_away else tensor.data
                tensor.grad, tensor.data = None, value.to(*homes[name])
        engine.close()
        if not engine.device.dry and len(places := {place for place, _ in homes.values()}) == 1:
            engine.model.to(places.pop())  # The buffers that are not stored.
        engine.device.release()


def _wide_enough(homes: Homes, held: dict[str, Tensor]) -> Homes:
    """Rounding to the dtype that the model came in can undo most of the training. Its layers need one dtype for all."""
    trained = {name: tensor.dtype for name, tensor in held.items() if tensor.requires_grad}
    narrow = {
        homes[name][1] for name, one in trained.items() if torch.promote_types(one, homes[name][1]) != homes[name][1]
    }
    in_use = {
        held[name].dtype
        for name, (_, dtype) in homes.items()
        if dtype in narrow and isinstance(held[name], nn.Parameter)
    }
    wide = in_use.pop() if len(in_use) == 1 else torch.float32
    return {name: (place, wide if dtype in narrow else dtype) for name, (place, dtype) in homes.items()}


def _computing_on(device: Device, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with device.computing(in_16_bits=False):
        return forward(*args, **kwargs)


def _without_cache(config: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A cache of keys and values would be appended to a second time when a block is recomputed."""
    was_on, config.use_cache = config.use_cache, config.use_cache and not torch.is_grad_enabled()
    try:
        return forward(*args, **kwargs)
    finally:
        config.use_cache = was_on


def _refuse_state_dict(*_: Any) -> None:
    raise InputError("Some of this model's weights are offloaded or quantized. Call optimizer.undo() before saving it.")


def nested_blocks(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Such as a block's attention and its feed-forward layer."""
    return [child for block in blocks for child in block.children() if has_layers(child)]


def wide_layers(blocks: Sequence[nn.Module]) -> list[Sequence[nn.Module]]:
    """Only what is certain to treat each row on its own: a plain sequence of linear layers and activations."""
    by_row = nn.Linear, nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh
    sequences = [module for block in blocks for module in block.modules() if type(module) is nn.Sequential]
    return [[module] for module in sequences if len(module) > 2 and all(type(layer) in by_row for layer in module)]
