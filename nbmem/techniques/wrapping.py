"""Techniques change a module by wrapping its `forward`, so that names, weights and classes stay as they were."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """From now until `undo` closes, the module runs `wrapper(forward, *args, **kwargs)`."""
    forward, own = module.forward, vars(module)
    if "forward" in own:
        undo.callback(own.__setitem__, "forward", forward)
    else:
        undo.callback(own.pop, "forward")
    own["forward"] = functools.wraps(forward)(functools.partial(wrapper, forward))
