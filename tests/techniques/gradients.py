"""How the tests of this folder compare two runs.

A tiny model's loss is about the same whatever its layers compute, and AdamW makes a full step of any gradient. So it is
the gradients that tell whether a technique is right.
"""

import torch

MAX_GRAD_NORM = 0.01  # Below the gradient norm of every tiny model, so that clipping always has work to do.


def joint_norm(tensors):
    return torch.stack([tensor.norm() for tensor in tensors.values()]).norm().item()


def gradient_error(found, expected):
    """Return the worst error of any gradient in `found`, as a share of the expected one's length.

    Some gradients are zero but for rounding. So a length counts as at least a hundredth of all the gradients' together.
    """
    least_length = joint_norm({name: expected[name] for name in found}) / 100
    errors = [(found[name] - expected[name]).norm() / expected[name].norm().clamp(min=least_length) for name in found]
    return torch.stack(errors).max().item()  # Unlike Python's `max`, this does not pass over a NaN.
