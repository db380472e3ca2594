"""Finds the norms, rotary embeddings and gated MLPs of transformers and diffusers, and routes them to fused kernels.

Each model has its own copy of these layers, and copies of one name differ: a norm may multiply by 1 + weight, an MLP
may clamp, a rotary embedding may pair other columns. So a name only makes a layer a candidate. It is then run on a few
numbers on the host, and is routed only if it computes what the kernel does. Any other layer is left as it is.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn

from nbmem.memory import patches
from nbmem.memory.layer_ops import PLAIN, Activation, LayerOps, narrowed_for
from nbmem.memory.torch_compat import has_forward_hooks, on_host, wrap_forward

T = TypeVar("T")
LIBRARIES = "transformers.", "diffusers.", "torch.nn."
PROBE_WIDTH = 8
_known: dict[Hashable, Any] = {}  # What each probe found. A model repeats the same few kinds of layer.


def route(model: nn.Module, ops: LayerOps, undo: ExitStack) -> None:
    """Make each layer of the model that is recognised compute through `ops`, until `undo` closes."""
    for module in model.modules():
        name = type(module).__name__
        if not type(module).__module__.startswith(LIBRARIES):
            continue
        if name.endswith("RMSNorm"):
            _route_norm(module, ops, undo)
        elif name.endswith("MLP"):
            _route_mlp(module, ops, undo)
        elif name.endswith("Attention"):
            _route_rotary(module, ops, undo)
            _narrow_input_once(module, undo)


def _probe(key: Hashable, find: Callable[[], T | None]) -> T | None:
    """Return what `find` returns on the host, or None if the layer cannot even be run that way."""
    if key not in _known:
        try:
            with on_host(), torch.no_grad():
                _known[key] = find()
        except Exception:  # Whatever a layer raises that is not of the expected kind.
            _known[key] = None
    return _known[key]


def _numbers(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _with_parts(module: nn.Module, **parts: nn.Module | nn.Parameter) -> nn.Module:
    """Return a shallow copy of a module with other parameters or children. The module's own may hold no data."""
    twin = copy.copy(module)
    attributes = vars(twin)
    attributes.pop("forward", None)
    for registry in ("_parameters", "_modules"):
        attributes[registry] = {name: parts.get(name, part) for name, part in attributes[registry].items()}
    return twin


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-5)


def _settings_of(module: nn.Module) -> Hashable:
    """Return the module's class and its plain attributes, which is all that a probe's answer depends on."""
    plain = {name: value for name, value in vars(module).items() if isinstance(value, bool | int | float | str)}
    return type(module), *sorted((name, value) for name, value in plain.items() if name != "layer_idx")


# Norms.


def _route_norm(norm: Any, ops: LayerOps, undo: ExitStack) -> None:
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    weight = getattr(norm, "weight", None)
    has_only_a_vector = all(name == "weight" and one.ndim == 1 for name, one in norm.named_parameters())
    if not isinstance(epsilon, float) or not has_only_a_vector:
        return
    width = PROBE_WIDTH if weight is None else len(weight)

    def find_offset() -> int | None:
        own_weight = nn.Parameter(_numbers(width, seed=1))
        twin = _with_parts(norm, weight=own_weight)
        rows = _numbers(1, 2, width) * torch.tensor([[1.0], [epsilon**0.5]])  # In the second row, epsilon matters.
        for offset in (0, 1):
            if _agree(
                twin.forward(rows), PLAIN.rms_norm(rows, None if weight is None else offset + own_weight, epsilon)
            ):
                return offset
        return None

    offset = _probe((_settings_of(norm), weight is None, width), find_offset)
    if offset is None:
        return

    def run(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:  # Such as a gate.
            return forward(*args, **kwargs)
        (rows,) = args
        weight = getattr(norm, "weight", None)
        if weight is None or not offset:
            return ops.rms_norm(rows, weight, epsilon)
        wide = rows.float() if rows.dtype == torch.bfloat16 else rows  # bf16 is too coarse to hold 1 + weight.
        return ops.rms_norm(wide, 1 + weight.float(), epsilon).to(rows.dtype)

    wrap_forward(norm, run, undo)


# Gated MLPs.


class _MlpNames(NamedTuple):
    """The names of a gated MLP's projections. Without `up`, `gate` gives the gates and then the values."""

    gate: str
    up: str | None
    down: str


_MLP_NAMES = (
    _MlpNames("gate_proj", "up_proj", "down_proj"),
    _MlpNames("w1", "w3", "w2"),
    _MlpNames("gate_up_proj", None, "down_proj"),
)


def _route_mlp(mlp: nn.Module, ops: LayerOps, undo: ExitStack) -> None:
    children = dict(mlp.named_children())
    names = next((one for one in _MLP_NAMES if all(name in children for name in one if name)), None)
    if names is None:
        return
    others = [child for name, child in children.items() if name not in names]
    # Only an activation may be passed over. A dropout, or a hook on the activation, would be lost.
    if len(others) > 1 or any(has_forward_hooks(other) or isinstance(other, nn.Dropout) for other in others):
        return

    def find_activation() -> Activation | None:
        widths = {names.gate: PROBE_WIDTH if names.up else 2 * PROBE_WIDTH}
        stand_ins = {
            name: _Product(_numbers(PROBE_WIDTH, widths.get(name, PROBE_WIDTH), seed=seed))
            for seed, name in enumerate(names, 1)
            if name
        }
        twin = _with_parts(mlp, **stand_ins)
        rows = _numbers(1, 3, PROBE_WIDTH) * torch.tensor([[0.3], [1.0], [300.0]])  # The last would meet any clamp.
        for activation in get_args(Activation):
            if _agree(twin.forward(rows), _gated_mlp(twin, names, activation, PLAIN, rows)):
                return activation
        return None

    activation = _probe((_settings_of(mlp), *map(_settings_of, others)), find_activation)
    if activation is None:
        return

    def run(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            return forward(*args, **kwargs)
        return _gated_mlp(mlp, names, activation, ops, args[0])

    wrap_forward(mlp, run, undo)


def _gated_mlp(mlp: nn.Module, names: _MlpNames, activation: Activation, ops: LayerOps, rows: Tensor) -> Tensor:
    gate = getattr(mlp, names.gate)
    if names.up:
        up = getattr(mlp, names.up)
        rows = narrowed_for(rows, gate, up)
        gates, values = gate(rows), up(rows)
    else:
        gates, values = gate(rows).chunk(2, -1)
    return getattr(mlp, names.down)(ops.gate(gates, values, activation))


class _Product(nn.Module):
    """Stands in for a linear layer in a probe. Making an `nn.Linear` would draw from torch's global generator."""

    def __init__(self, matrix: Tensor) -> None:
        super().__init__()
        self.matrix = matrix

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.matrix


# Attention: its input's cast, and its rotary embedding.


def _narrow_input_once(attention: nn.Module, undo: ExitStack) -> None:
    """Cast the input of transformers' attention once, and not for each of its three projections."""
    projections = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]
    if not all(isinstance(layer, nn.Linear) and not has_forward_hooks(layer) for layer in projections):
        return
    if list(inspect.signature(type(attention).forward).parameters)[1:3] != ["hidden_states", "position_embeddings"]:
        return  # Not the attention of a language model's block, whose input is a norm's output.

    def run(forward: Callable[..., Any], /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return forward(narrowed_for(hidden_states, *filter(None, projections)), *args, **kwargs)

    wrap_forward(attention, run, undo)


def _route_rotary(attention: nn.Module, ops: LayerOps, undo: ExitStack) -> None:
    """Replace the function that this layer calls for its rotary embedding, while the layer runs."""
    home = sys.modules[type(attention).__module__]
    if home.__name__ == "diffusers.models.attention_processor":  # Its processors import the function as they run.
        home = sys.modules["diffusers.models.embeddings"]
    for name, adapter in _ROTARY_ADAPTERS.items():
        stock = getattr(home, name, None)
        replacement = _rotary_replacement(stock, adapter, ops) if stock else None
        if replacement:
            wrap_forward(attention, functools.partial(_with_replaced, home, name, replacement), undo)


def _with_replaced(
    home: ModuleType, name: str, replacement: Callable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with patches.function_replaced(home, name, replacement):
        return forward(*args, **kwargs)


class _RotaryAdapter(NamedTuple):
    """How one library calls its rotary function."""

    # Takes `ops.rotate` and then the library's arguments. It returns None for a call that the kernel cannot serve.
    run: Callable[..., Any]
    # Each puts (batch, heads, tokens, width) and two tables of (tokens, width) into one form that the call may have.
    example_calls: list[Callable[[Tensor, Tensor, Tensor], tuple]]


def _rotary_replacement(stock: Callable, adapter: _RotaryAdapter, ops: LayerOps) -> Callable | None:
    """Return a function with the signature and the results of `stock`, or None if it is of an unknown kind."""

    def find_pairing(form: int) -> bool | None:
        heads, cos, sin = _numbers(2, 3, 5, PROBE_WIDTH), _numbers(5, PROBE_WIDTH, seed=1), _numbers(5, PROBE_WIDTH)
        arguments = adapter.example_calls[form](heads, cos, sin)
        expected = torch.stack(list(stock(*arguments)))
        for interleaved in (False, True):
            found = adapter.run(functools.partial(PLAIN.rotate, interleaved=interleaved), *arguments)
            if _agree(torch.stack(list(found)), expected):
                return interleaved
        return None

    forms = range(len(adapter.example_calls))
    pairings = [_probe((stock, form), functools.partial(find_pairing, form)) for form in forms]
    interleaved = next((pairing for pairing in pairings if pairing is not None), None)
    if interleaved is None:
        return None
    rotate = functools.partial(ops.rotate, interleaved=interleaved)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        result = adapter.run(rotate, *args, **kwargs)
        return stock(*args, **kwargs) if result is None else result

    return replacement


def _rotate_as_transformers(rotate: Callable, *tensors: Any, unsqueeze_dim: int = 1, **others: Any) -> Any:
    """Take the queries and the keys, or just one of them, and then the two tables."""
    if others or len(tensors) not in (3, 4) or not all(isinstance(tensor, Tensor) for tensor in tensors):
        return None
    *all_heads, cos, sin = tensors
    if unsqueeze_dim not in (1, 2) or cos.ndim != 3 or any(heads.ndim != 4 for heads in all_heads):
        return None
    # `unsqueeze_dim` is where the heads are.
    results = [rotate(heads.transpose(unsqueeze_dim, 2), cos, sin).transpose(unsqueeze_dim, 2) for heads in all_heads]
    return results[0] if len(results) == 1 else tuple(results)


def _rotate_as_diffusers(rotate: Callable, heads: Tensor, tables: Any, *, sequence_dim: int = 2, **others: Any) -> Any:
    if others or isinstance(tables, Tensor) or heads.ndim != 4:
        return None
    cos, sin = (table.to(heads.device).unsqueeze(0) for table in tables)
    if cos.ndim != 3:
        return None
    return rotate(heads.transpose(sequence_dim, 1), cos, sin).transpose(sequence_dim, 1)


_ROTARY_ADAPTERS = {
    "apply_rotary_pos_emb": _RotaryAdapter(
        _rotate_as_transformers,
        [
            lambda heads, cos, sin: (heads, -heads, cos[None], sin[None]),
            lambda heads, cos, sin: (heads, cos[None], sin[None]),
        ],
    ),
    "apply_rotary_emb": _RotaryAdapter(_rotate_as_diffusers, [lambda heads, cos, sin: (heads, (cos, sin))]),
}
