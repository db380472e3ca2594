"""Weights and inputs that follow from their names alone, so that upstream's code and ours can be given the same."""

import hashlib
import zlib

import numpy as np
import torch

from nbmem.models.wenet.spec import CONFORMER, U2PP
from nbmem.models.wenet.tiny import shrink

_SIZES = {"dim": 32, "depth": 2, "heads": 2, "dim_head": 8, "ff_mult": 2, "mel_dim": 10, "text_num_embeds": 12}
_DIT = _SIZES | {"text_dim": 16, "conv_layers": 2}
_V0 = {"text_mask_padding": False, "pe_attn_head": 1}
F5_CASES = {
    "dit_v1": ("DiT", _DIT),
    "dit_v0": ("DiT", _DIT | _V0),
    "dit_options": ("DiT", _DIT | {"qk_norm": "rms_norm", "long_skip_connection": True, "attn_mask_enabled": True}),
    "unett": ("UNetT", _SIZES | _V0 | {"depth": 4}),
    "mmdit": ("MMDiT", _SIZES),
}
WENET_CASES = {
    name: shrink(full) | {"output_dim": 9, "cmvn_conf": {"cmvn_file": "global_cmvn", "is_json_cmvn": True}}
    for name, full in (("conformer", CONFORMER), ("u2pp", U2PP))
}
CMVN = {"mean_stat": [5.0 + at / 8 for at in range(80)], "var_stat": [40.0 + at for at in range(80)], "frame_num": 10}
TEXTS = ["Tea (well-steeped); “two” cups, 3.5%.", "Größe: é—x", "我不要一杯茶，OK? 银行很好。"]
FIXED = ("inv_freq", ".pe", ".mean", ".istd", "window", "tracked")  # Buffers that each side must build for itself.


def draw(name, *shape):
    """Return normal noise that is seeded by a name. NumPy promises that this generator's numbers never change."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def filled(model):
    """Give the model seeded weights of a moderate size, and return it in eval mode."""
    for name, tensor in model.state_dict().items():
        if not name.endswith(FIXED):
            values = draw(name, *tensor.shape)
            tensor.copy_(values / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.3 * values + 0.2)
            if name.endswith("running_var"):
                tensor.abs_().add_(0.5)
    return model.eval()


def summary(*tensors):
    """Return four projections on seeded directions, which any wrong value moves."""
    values = torch.cat([tensor.detach().flatten() for tensor in tensors]).double()
    return (draw("summary", 4, len(values)).double() @ values / len(values) ** 0.5).tolist()


def gradients(model, loss):
    loss.backward()
    return summary(*(weight.grad for _, weight in sorted(model.named_parameters())))


def layout(model):
    """Return a digest of the keys and shapes that a checkpoint has, less Vocos's window."""
    shapes = sorted((key, *tensor.shape) for key, tensor in model.state_dict().items() if not key.endswith("window"))
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


def wave():
    return 0.3 * torch.sin(torch.arange(4000).double() ** 2 / 5000).float() + 0.02 * draw("wave", 4000)


def f5_batch():
    """Return two clips of 20 and 15 frames. Ids count from 1, where upstream's count from 0."""
    frame = torch.arange(20)
    return {
        "mel": draw("mel", 2, 20, 10),
        "noise": draw("noise", 2, 20, 10),
        "time": torch.tensor([0.3, 0.85]),
        "ids": torch.tensor([[3, 1, 12, 7, 7, 2], [5, 9, 4, 0, 0, 0]]),
        "valid": frame < torch.tensor([[20], [15]]),
        "span": (frame > 2) & (frame < torch.tensor([[18], [14]])),
    }


def wenet_batch():
    """Return features and their lengths, and labels and theirs."""
    labels = torch.tensor([[3, 5, 5, 8], [7, 4, -1, -1]])
    return 2 * draw("features", 2, 50, 80), torch.tensor([50, 37]), labels, torch.tensor([4, 2])
