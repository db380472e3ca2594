"""Triton kernels for rotary embeddings, gated activations and the loss on logits. fused_layers.py launches them.

torch has no kernel for these, and in plain PyTorch each is several passes over its tensors. A kernel here reads its
inputs once, computes in fp32, and rounds once. memory/layer_ops.py is the reference.

Every tensor is taken as a matrix, and a program works on ROWS rows of it. Counts of rows change from batch to batch, so
they are never specialized on: a kernel is compiled once for a model. Arguments come in the order of `fused.launch`.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as T


@triton.jit
def _own_rows(ROWS: constexpr) -> T:
    """Return this program's rows, as a column."""
    return tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit(do_not_specialize=["rows", "heads_per_token", "table_rows"])
def rotate(
    heads: T, cos: T, sin: T, result: T, rows: T, heads_per_token: T, table_rows: T,
    WIDTH: constexpr, ROTATED: constexpr, INTERLEAVED: constexpr, BACKWARD: constexpr,
    ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Rotate each row, which is one head of one token.

    Of a pair (a, b), the first becomes a cos - b sin and the second b cos + a sin, each with its own column of the
    tables. The backward pass is the transpose: the sign is the other, and the sine is that of the partner's column.
    """
    row = _own_rows(ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    if INTERLEAVED:
        is_first = column % 2 == 0
        partner = column ^ 1
    else:
        is_first = column < ROTATED // 2
        partner = (column + ROTATED // 2) % ROTATED
    inside = (row < rows) & (column < WIDTH)
    is_rotated = (row < rows) & (column < ROTATED)
    start = row.to(tl.int64) * WIDTH
    table_start = (row // heads_per_token % table_rows).to(tl.int64) * ROTATED

    own = tl.load(heads + start + column, inside, 0).to(tl.float32)
    other = tl.load(heads + start + partner, is_rotated, 0).to(tl.float32)
    cosine = tl.load(cos + table_start + column, is_rotated, 1).to(tl.float32)
    if BACKWARD:
        sine = -tl.load(sin + table_start + partner, is_rotated, 0).to(tl.float32)
    else:
        sine = tl.load(sin + table_start + column, is_rotated, 0).to(tl.float32)
    rotated = own * cosine + other * tl.where(is_first, -sine, sine)
    tl.store(result + start + column, rotated.to(result.dtype.element_ty), inside)


@triton.jit
def _openness(gates: T, IS_GELU: constexpr) -> tuple[T, T]:
    """Return s = sigmoid(u) and du/dx, where the activation is x s.

    For SiLU u is x. GELU's tanh form is x (1 + tanh(v)) / 2, which is x sigmoid(2 v).
    """
    if IS_GELU:
        twice_root: constexpr = 1.5957691216057308  # 2 sqrt(2 / pi)
        cubic: constexpr = 0.044715
        argument = twice_root * gates * (1 + cubic * gates * gates)
        slope = twice_root * (1 + 3 * cubic * gates * gates)
    else:
        argument = gates
        slope = tl.full(gates.shape, 1, tl.float32)
    return tl.sigmoid(argument), slope


@triton.jit(do_not_specialize=["rows"])
def gate(
    gates: T, values: T, result: T, rows: T,
    WIDTH: constexpr, STRIDE: constexpr, IS_GELU: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Compute activation(gates) * values. Their rows are STRIDE apart, as they may be two parts of one tensor."""
    row = _own_rows(ROWS).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate_values = tl.load(gates + row * STRIDE + column, inside, 0).to(tl.float32)
    gated = tl.load(values + row * STRIDE + column, inside, 0).to(tl.float32)
    openness, _ = _openness(gate_values, IS_GELU)
    tl.store(result + row * WIDTH + column, (gate_values * openness * gated).to(result.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def gate_gradients(
    gates: T, values: T, result_grad: T, gates_grad: T, values_grad: T, rows: T,
    WIDTH: constexpr, STRIDE: constexpr, IS_GELU: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Compute both gradients of `gate`. The activation is computed again, so it was never kept."""
    row = _own_rows(ROWS).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate_values = tl.load(gates + row * STRIDE + column, inside, 0).to(tl.float32)
    gated = tl.load(values + row * STRIDE + column, inside, 0).to(tl.float32)
    place = row * WIDTH + column
    grad = tl.load(result_grad + place, inside, 0).to(tl.float32)
    openness, slope = _openness(gate_values, IS_GELU)
    derivative = openness + openness * (1 - openness) * slope * gate_values
    tl.store(gates_grad + place, (grad * gated * derivative).to(gates_grad.dtype.element_ty), inside)
    tl.store(values_grad + place, (grad * gate_values * openness).to(values_grad.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "labels"])
def score_logits(
    logits: T, places: T, label_logits: T, log_sums: T, rows: T, labels: T, width: T,
    ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Find each row's logsumexp in one pass, and note the logit of each of its `labels` that is in this chunk."""
    row = _own_rows(ROWS).to(tl.int64)
    exists = row < rows
    largest = tl.full((ROWS, 1), -1e30, tl.float32)  # Finite, so that no difference below is inf - inf.
    total = tl.zeros((ROWS, 1), tl.float32)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        part = tl.load(logits + row * width + column, exists & (column < width), -float("inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(part, 1, keep_dims=True))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(part - new_largest), 1, keep_dims=True)
        largest = new_largest
    tl.store(log_sums + row, largest + tl.log(tl.where(exists, total, 1.0)), exists)

    for label in range(labels):
        place = tl.load(places + row * labels + label, exists, -1)
        is_here = (place >= 0) & (place < width)
        logit = tl.load(logits + row * width + place, is_here, 0).to(tl.float32)
        tl.store(label_logits + row * labels + label, logit, is_here)


@triton.jit(do_not_specialize=["rows", "labels"])
def logit_gradients(
    places: T, log_sums: T, label_grads: T, logits: T, rows: T, labels: T, width: T,
    ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """Replace the logits by their gradient: the sum over the labels of gradient * (softmax - onehot)."""
    row = _own_rows(ROWS).to(tl.int64)
    exists = row < rows
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = exists & (column < width)
    row_grad = tl.zeros((ROWS, 1), tl.float32)
    at_labels = tl.zeros((ROWS, COLUMNS), tl.float32)
    for label in range(labels):
        place = tl.load(places + row * labels + label, exists, -1).to(tl.int32)
        label_grad = tl.load(label_grads + row * labels + label, exists, 0)
        row_grad += label_grad
        at_labels += tl.where(column == place, label_grad, 0.0)
    part = tl.load(logits + row * width + column, inside, 0).to(tl.float32)
    softmax = tl.exp(part - tl.load(log_sums + row, exists, 0))
    tl.store(logits + row * width + column, (softmax * row_grad - at_labels).to(logits.dtype.element_ty), inside)
