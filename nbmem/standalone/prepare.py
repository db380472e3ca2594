"""`prepare`: nbmem's techniques on a user's own model, for their own training loop."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from nbmem.errors import InputError, suggest
from nbmem.memory.device import Device
from nbmem.models.model import find_blocks, has_layers
from nbmem.recipe import SETTINGS, Decided, Recipe, check_precision, settings_with
from nbmem.settings import Trait, words
from nbmem.standalone.optimizer import Optimizer
from nbmem.standalone.tracking import this_machine, watched_device
from nbmem.techniques.apply import Layout
from nbmem.techniques.freezing import freeze

_ROW_WISE_LAYERS = nn.Linear, nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh
# Each model's latest optimizer. Both are held weakly, because an optimizer refers to its model.
_prepared: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Optimizer]] = weakref.WeakKeyDictionary()


def prepare(model: nn.Module, *, blocks: Sequence[nn.Module] | None = None, **settings: Any) -> Optimizer:
    """Move the model to the device, apply the techniques that `settings` name, and return its optimizer.

    `settings` are those of a recipe, such as `precision` or `checkpointing`. `blocks` are the model's repeated blocks,
    in the order in which they run. By default they are found from its structure.
    Preparing a model again first undoes the earlier call, so that a notebook's cell can be rerun.
    """
    recipe = _decide(settings)
    device = watched_device() or Device(this_machine(), caps=False)
    check_precision(recipe, device.hardware)
    _check_weights_suit(model, device)
    earlier = _prepared[model]() if model in _prepared else None
    if earlier:
        earlier.undo()
    blocks = find_blocks(model) if blocks is None else list(blocks)
    if not blocks and (recipe.checkpointing != "off" or recipe.offload != "off"):
        raise InputError(
            "No repeated blocks were found to checkpoint or offload. Name them: `blocks=[model.a, model.b]`."
        )

    with ExitStack() as undo:  # If anything fails from here on, the model is left as it came.
        for weight in model.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
        if settings.get("train"):
            freeze(model, recipe.train, blocks, splits={})
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("Every weight of this model is frozen. Pass `train=all`, or patterns.", setting="train")
        layout = _lay_out(model, blocks, words(recipe.fp32_layers))
        layout.check(recipe)
        optimizer = Optimizer(layout, recipe, device, undo)
    _prepared[model] = weakref.ref(optimizer)
    return optimizer


def _decide(settings: dict[str, Any]) -> Decided:
    """Return the settings as a recipe. Nothing is planned, so an omitted setting behaves as in plain PyTorch."""
    known = settings_with(Trait.PREPARE)
    unknown = [name for name in settings if name not in known]
    if unknown:
        raise InputError(f"prepare has no setting called `{unknown[0]}`. {suggest(unknown[0], known)}")
    recipe = Recipe(**settings)
    for name in settings:
        follows_from_others = name in ("clipping", "max_grad_norm")
        if getattr(recipe, name) == "auto" and SETTINGS[name].plain != "auto" and not follows_from_others:
            raise InputError(
                f"prepare cannot decide `{name}=auto`, for it does not know your step. Try some in `dry_run`.",
                setting=name,
            )
    return recipe.decided()


def _check_weights_suit(model: nn.Module, device: Device) -> None:
    """Raise unless the weights hold data outside a dry run, and none inside one."""
    if all(weight.is_meta == device.dry for weight in model.parameters()):
        return
    if device.dry:
        raise InputError(
            "Inside `dry_run`, prepare needs a model that was built there, so that real weights are never touched."
        )
    raise InputError("This model's weights hold no data. Load it outside `dry_run`, and prepare that.")


def _lay_out(model: nn.Module, blocks: Sequence[nn.Module], fp32_layers: Sequence[str]) -> Layout:
    """Describe a model of which nothing is known but its structure."""
    # Such as a block's attention and its feed-forward layer.
    nested_blocks = [child for block in blocks for child in block.children() if has_layers(child)]
    wide_layers = [[module] for block in blocks for module in block.modules() if _is_row_wise(module)]
    # transformers' attention layers say whether they group heads. Other code may do so wherever a pass can begin.
    is_from_transformers = hasattr(model, "base_model_prefix")
    may_group_heads = [] if is_from_transformers else [*nested_blocks, *blocks, model]
    return Layout(model, blocks, nested_blocks, wide_layers, fp32_layers, may_group_heads=may_group_heads)


def _is_row_wise(module: nn.Module) -> bool:
    """Return whether a module is certain to treat each row on its own: a plain sequence of layers that do."""
    if type(module) is not nn.Sequential:
        return False
    return len(module) > 2 and all(type(layer) in _ROW_WISE_LAYERS for layer in module)
