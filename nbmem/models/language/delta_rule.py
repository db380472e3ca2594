"""The gated delta rule, which is the linear attention of Qwen3.5, in plain PyTorch and a chunk of tokens at a time.

Each head keeps a matrix S, from keys to values. At token t it decays, corrects what it holds for the key k, and is read
with the query q:

    S <- exp(g) S        S <- S + k u',  with the correction u = beta (v - S' k)        output = S' q

The problem: token by token that is thousands of tiny kernels.

The method (Yang, Kautz and Hatamizadeh, arXiv 2412.06464): within a chunk, let G be the running sum of g, and let
D[i, j] = exp(G[i] - G[j]) for j <= i be the decay from token j to token i. Each correction depends on the earlier ones
through a triangular system, whose inverse is T:

    T = (I + diag(beta) (K K' * D) below the diagonal)^-1 diag(beta)
    U = T V - T diag(exp G) K S                  the corrections, given the S that the chunk starts with
    O = diag(exp G) Q S + (Q K' * D) U           the outputs
    S <- exp(G[-1]) S + K' diag(D[-1]) U         the S that the next chunk starts with

Only U and S must be computed chunk after chunk, which `_Scan` does in three kernels a chunk. All else is computed for
all chunks at once. No exponent is ever positive, so nothing here can overflow.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_TOKENS = 64


def gated_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Return the outputs of rows that each start from S = 0, in the shape of `value`.

    `query`, `key` and `value` are (rows, tokens, heads, width), and the other two (rows, tokens, heads). All are fp32,
    and autocast must be off.
    """
    rows, tokens, heads, _ = value.shape
    size = min(CHUNK_TOKENS, tokens)
    query, key, value = (_in_chunks(one, size) for one in (query, key, value))
    log_decay, beta = (_in_chunks(one[..., None], size) for one in (log_decay, beta))

    running = log_decay.cumsum(-2)
    since_start = running.exp()
    is_later = torch.ones(size, size, dtype=torch.bool, device=value.device).triu(1)
    decay = (running - running.mT).masked_fill(is_later, -torch.inf).exp()

    identity = torch.eye(size, device=value.device)
    system = key @ key.mT * decay * beta  # The solver reads only what is below the diagonal.
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True) * beta.mT
    corrections, states = _Scan.apply(
        inverse @ value, inverse * since_start.mT @ key, key * decay[..., -1, :, None], since_start[..., -1:, :]
    )
    output = torch.addcmul(query @ key.mT * decay @ corrections, since_start, query @ states)
    return output.unflatten(1, (rows, heads)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens]


def _in_chunks(tensor: Tensor, size: int) -> Tensor:
    """Lay (rows, tokens, heads, width) out as (chunks, rows * heads, size, width), with zeros after the last token."""
    missing_tokens = -tensor.shape[1] % size
    if missing_tokens:
        tensor = F.pad(tensor, (0, 0, 0, 0, 0, missing_tokens))
    return tensor.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous().flatten(1, 2)


class _Scan(torch.autograd.Function):
    """Goes through the chunks in order, and returns each one's corrections U and the state S that it starts with.

        U[i] = values[i] - read_keys[i] S[i]        S[i + 1] = decays[i] S[i] + written_keys[i]' U[i]

    Left to autograd, each chunk's slice of a tensor would get a gradient as large as the whole tensor.
    """

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, read_keys: Tensor, written_keys: Tensor, decays: Tensor
    ) -> tuple[Tensor, Tensor]:
        chunks, heads, _, key_width = read_keys.shape
        corrections = values.clone()
        states = values.new_zeros(chunks, heads, key_width, values.shape[-1])
        u, s, read, written, decay = (one.unbind() for one in (corrections, states, read_keys, written_keys.mT, decays))
        for i in range(chunks - 1):
            s[i + 1].addcmul_(decay[i], s[i])
            _add_product(s[i + 1], written[i], u[i])
            _add_product(u[i + 1], read[i + 1], s[i + 1], sign=-1)
        ctx.save_for_backward(read_keys, written_keys, decays, corrections, states)
        return corrections, states

    @staticmethod
    def backward(ctx: Any, corrections_grad: Tensor, states_grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        read_keys, written_keys, decays, corrections, states = ctx.saved_tensors
        corrections_grad = corrections_grad.clone(memory_format=torch.contiguous_format)
        # One more than there are chunks: the state after the last is never read, and so has no gradient.
        states_grad = F.pad(states_grad, (0, 0, 0, 0, 0, 0, 0, 1))
        tensors = corrections_grad, states_grad, read_keys.mT, written_keys, decays
        u_grad, s_grad, read, written, decay = (one.unbind() for one in tensors)
        for i in reversed(range(1, len(states))):
            s_grad[i].addcmul_(decay[i], s_grad[i + 1])
            _add_product(s_grad[i], read[i], u_grad[i], sign=-1)
            _add_product(u_grad[i - 1], written[i - 1], s_grad[i])
        next_states_grad = states_grad[1:]
        return (
            corrections_grad,
            (corrections_grad @ states.mT).neg_(),
            corrections @ next_states_grad.mT,
            (states * next_states_grad).sum((-2, -1), keepdim=True),
        )


def _add_product(target: Tensor, left: Tensor, right: Tensor, sign: int = 1) -> None:
    torch.baddbmm(target, left, right, alpha=sign, out=target)  # torch counts no operations for `baddbmm_`.
