"""A tensor that autograd saves comes back from offload as the same view of its bytes."""

import copy

import pytest
import torch
from torch import nn

import nbmem


class Spectral(nn.Module):
    """Filters in the frequency domain, with complex weights that are stored as pairs of reals."""

    def __init__(self, conjugates):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(33, 2))
        self.conjugates = conjugates

    def forward(self, signals):
        spectrum = torch.fft.rfft(signals)
        response = torch.view_as_complex(self.weight)
        if self.conjugates == "weights":
            response = response.conj()
        if self.conjugates == "activations":
            spectrum = spectrum.conj()
        return torch.fft.irfft(spectrum * response)


@pytest.mark.parametrize("conjugates", ["nothing", "weights", "activations"])
def test_complex_views_give_the_gradients_of_plain_pytorch(conjugates):
    torch.manual_seed(0)
    plain = nn.Sequential(*(Spectral(conjugates) for _ in range(4)))
    offloaded = copy.deepcopy(plain)
    signals = torch.randn(32, 64)
    plain(signals).square().mean().backward()

    optimizer = nbmem.prepare(offloaded, blocks=list(offloaded), precision="fp32", offload="cpu", checkpointing="off")
    optimizer.backward(offloaded(signals).square().mean())
    for ours, theirs in zip(offloaded, plain, strict=True):
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
    optimizer.undo()
