"""What a GPU does, and the CPU and `meta` by themselves do not."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from nbmem import hardware
from nbmem.memory import cpu_upcast
from nbmem.memory.device import Device
from nbmem.memory.tracker import MemoryTracker
from nbmem.techniques.grouped_attention import RepeatGroupedHeads
from nbmem.units import total_bytes


@contextlib.contextmanager
def on(name, dry=True):
    device = Device(hardware.find(name), dry=dry)
    with device.counting(), device.emulation.on(in_16_bits=True, dry=dry):
        yield device


@pytest.mark.parametrize("dry", [False, True])
def test_autocast_follows_the_lists_of_cuda_in_a_recomputation_too(dry):
    seen = []

    def block(rows, weight):
        product = F.linear(rows, weight)
        normed = F.layer_norm(product, (8,))
        seen.append((product.dtype, normed.dtype, product.softmax(-1).dtype, F.gelu(product).dtype))
        return normed.sin()

    with on("cpu", dry) as device:
        weight = torch.ones(8, 8, device=device.place, requires_grad=True)
        with device.autocast(torch.float16):
            result = checkpoint(block, torch.ones(2, 8, device=device.place), weight, use_reentrant=False)
        result.sum().backward()
    assert seen == [(torch.float16, torch.float32, torch.float32, torch.float16)] * 2


@pytest.mark.parametrize(
    ("gpu", "dtype", "key_heads", "is_quadratic"),
    [
        ("t4", torch.float16, 4, False),
        ("t4", torch.float32, 4, False),
        ("t4", torch.bfloat16, 4, True),
        ("t4", torch.float16, 2, True),
        ("a100", torch.bfloat16, 2, False),
        ("a100", torch.float32, 2, True),
    ],
)
def test_attention_takes_the_kernel_of_the_gpu(gpu, dtype, key_heads, is_quadratic):
    with on(gpu) as device:
        query, key = (
            torch.empty(1, n, 2048, 64, dtype=dtype, device="meta", requires_grad=True) for n in (4, key_heads)
        )
        F.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()
    assert device.emulation.quadratic_attention == is_quadratic
    assert (device.meter.peak()["activations"] > 4 * 2048 * 2048 * 4) == is_quadratic


@pytest.mark.parametrize(
    ("gpu", "dtype", "saved_key_heads"), [("t4", torch.float16, 4), ("a100", None, 4), ("a100", torch.bfloat16, 2)]
)
def test_grouped_heads_are_repeated_only_where_the_kernel_would_be_quadratic(gpu, dtype, saved_key_heads):
    with on(gpu) as device, RepeatGroupedHeads(device.hardware), device.autocast(dtype):
        query, key = (torch.empty(1, n, 2048, 64, device="meta", requires_grad=True) for n in (4, 2))
        result = F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
    assert not device.emulation.quadratic_attention and result.grad_fn._saved_key.shape[1] == saved_key_heads


def test_upcast_products_are_fp32_products_rounded_once():
    left, right = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).half()
    with on("cpu", dry=False):
        product = left @ right
    assert torch.equal(product, (left.float() @ right.float()).half())


@pytest.mark.parametrize(("kernel", "padding", "dilation"), [(3, 1, 1), (1, 0, 1), (3, 2, 2)])
def test_a_large_convolution_in_strips_gives_the_same_in_fewer_bytes(monkeypatch, kernel, padding, dilation):
    inputs, weight, bias = (torch.randn(shape).half() for shape in ((2, 8, 61, 32), (4, 8, kernel, kernel), (4,)))

    def convolve():
        with MemoryTracker() as tracker, cpu_upcast.CpuUpcast():
            return F.conv2d(inputs, weight, bias, 1, padding, dilation), total_bytes(tracker.peak())

    whole, whole_bytes = convolve()
    monkeypatch.setattr(cpu_upcast, "STRIP_ELEMENTS", 4000)
    in_strips, strips_bytes = convolve()
    torch.testing.assert_close(in_strips, whole)
    assert strips_bytes < 0.6 * whole_bytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layer_norm_adds_up_more_rows_than_16_bits_can_count(dtype):
    norm, rows = torch.nn.LayerNorm(8, dtype=dtype), torch.ones(4096, 8, dtype=dtype)
    with on("cpu", dry=False):
        norm(rows).backward(rows)
    assert norm.bias.grad.tolist() == [4096] * 8
