"""Runs the vision tower apart from the rest of the network, so that its outputs can be cached while it is frozen.

Each model calls its tower in its own way, and goes on from its outputs in its own way. Neither is copied here. To get
the outputs, the model's `get_image_features` runs until the tower returns, and an exception ends it there. To use
them, the whole model runs as usual, while the tower only hands back what it gave before.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from nbmem.memory.torch_compat import wrap_forward
from nbmem.models.model import Tensors


class OutputForm(NamedTuple):
    """How a tower's outputs become one tensor of three dimensions, in which pictures follow each other, and back."""

    kept: Callable[[Any], Tensor]
    restored: Callable[[Tensor], Any]


def _with_deep_stack(kept: Tensor) -> Any:
    merged, *deep_stack = kept.unbind(1)
    output = BaseModelOutputWithPooling(last_hidden_state=merged, pooler_output=merged)
    output["deepstack_features"] = deep_stack
    return output


_TILES = OutputForm(lambda output: output.last_hidden_state, BaseModelOutputWithPooling)
_TOKENS = OutputForm(lambda output: output.last_hidden_state[:, None], lambda kept: _TILES.restored(kept[:, 0]))
# Qwen's tower ends in its projector. Qwen3-VL also adds the outputs of three inner layers between its text layers.
_PROJECTED = OutputForm(
    lambda output: torch.stack([output.pooler_output, *output.get("deepstack_features", ())], 1), _with_deep_stack
)
# By the type of the model. Any other's tower runs inside its own forward pass, and is never cached.
OUTPUT_FORMS = {
    "idefics3": _TILES,
    "smolvlm": _TILES,
    "gemma3": _TILES,
    "gemma4": _TOKENS,
    "qwen2_vl": _PROJECTED,
    "qwen2_5_vl": _PROJECTED,
    "qwen3_vl": _PROJECTED,
    "qwen3_5": _PROJECTED,
}

_owners: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class _TowerDone(Exception):
    """Ends a forward pass once the tower has run."""


def tower_of(network: Any) -> nn.Module:
    """Return a network's vision tower, or the network itself if it has none."""
    return network.get_encoder(modality="image")


def remember_owner(network: Any) -> None:
    """Record which network a tower belongs to. An `Encoder` is handed only the tower."""
    _owners[tower_of(network)] = weakref.ref(network)


def is_loaded(tower: nn.Module) -> bool:
    """Return whether a tower has its weights. One whose outputs are cached has shapes with no bytes behind them."""
    return any(next(tower.parameters()).stride())


def run_alone(tower: nn.Module, inputs: Tensors) -> Any:
    """Return a tower's own output for a model's picture inputs. No other part of the model needs to be loaded."""
    outputs = []

    def run_and_stop(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        outputs.append(forward(*args, **kwargs))
        raise _TowerDone

    network: Any = _owners[tower]()
    with contextlib.ExitStack() as undo, contextlib.suppress(_TowerDone):
        wrap_forward(tower, run_and_stop, undo)
        network.base_model.get_image_features(**inputs)
    return outputs.pop()


@contextlib.contextmanager
def answering_with(tower: nn.Module, output: Any) -> Iterator[None]:
    """Make a tower return this output, in place of computing one."""
    with contextlib.ExitStack() as undo:
        wrap_forward(tower, lambda *args, **kwargs: output, undo)
        yield
