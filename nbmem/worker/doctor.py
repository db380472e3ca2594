"""The checks of `nbmem doctor`: a few steps with one technique, against PyTorch, the plain run and the forecast."""

import functools
import gc
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_model

from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.memory import cuda
from nbmem.memory.budget import resident_bytes
from nbmem.memory.device import Device
from nbmem.memory.rates import measure_rates
from nbmem.memory.torch_compat import on_host
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family, write_tiny
from nbmem.models.model import Tensors
from nbmem.recipe import Recipe, examples_per_rank
from nbmem.run_plan import Plan
from nbmem.techniques import fused
from nbmem.techniques.fused_check import fused_problem
from nbmem.techniques.optimizers import BETAS
from nbmem.training.loader import Collator, Schedule
from nbmem.training.loop import open_trainer
from nbmem.training.trainer import Trainer
from nbmem.units import total_bytes

STEPS = 3
FORECAST_TOLERANCE = 0.03
ATTENTION, FUSED = "attention kernel", "fused update"


class Tolerance(NamedTuple):
    loss: float  # As a share of the plain run's.
    gradient: float  # As a share of the length of PyTorch's, tensor by tensor.


# An exact gradient has room for TF32, in which newer GPUs convolve.
EXACT, CLOSE, ROUGH = Tolerance(1e-4, 1e-2), Tolerance(1e-2, 0.1), Tolerance(1e-2, 0.4)
# Each check: its settings, the settings of the run that it is held against, and its tolerance.
CHECKS: dict[str, tuple[dict[str, Any], dict[str, Any], Tolerance]] = {
    "plain fp32": ({}, {}, EXACT),
    "micro-batches": ({"micro_batch_size": 2}, {}, EXACT),
    "checkpointing": ({"checkpointing": "blocks"}, {}, EXACT),
    "deep checkpointing": ({"checkpointing": "deep"}, {}, EXACT),
    "step in backward": ({"step_in_backward": True}, {}, EXACT),
    "offload to host RAM": ({"offload": "cpu", "step_in_backward": True}, {}, EXACT),
    "offload to disk": ({"offload": "disk", "checkpointing": "blocks", "step_in_backward": True}, {}, EXACT),
    "cached encoder": ({"encoders": "cache"}, {"train": "decoder"}, EXACT),
    "8-bit AdamW": ({"optimizer": "adamw-8bit"}, {}, EXACT._replace(loss=1e-2)),
    "Adafactor": ({"optimizer": "adafactor"}, {}, EXACT._replace(loss=0.1)),
    "fp16-mixed": ({"precision": "fp16-mixed"}, {}, CLOSE),
    "fp16-true": ({"precision": "fp16-true", "step_in_backward": True}, {}, CLOSE),
    "int12": ({"precision": "int12", "step_in_backward": True}, {}, CLOSE),
    "bf16-mixed": ({"precision": "bf16-mixed"}, {}, CLOSE),
    "bf16-true": ({"precision": "bf16-true", "step_in_backward": True}, {}, CLOSE),
    "frozen layers in int8": ({"frozen_precision": "int8"}, {"train": "last:1"}, CLOSE),
    "frozen layers in nf4": ({"frozen_precision": "nf4"}, {"train": "last:1"}, ROUGH),
}


class Size(NamedTuple):
    width: int
    layers: int  # Of the encoder, and of the decoder.
    seconds: int  # Of the window, at 50 tokens each.


# cuDNN's workspaces are in a GPU's peak and in no forecast, so there the model must dwarf them.
# A CPU's tracker counts tensors alone, and a small model is measured as exactly.
LARGE, SMALL = Size(768, 4, 30), Size(128, 2, 4)
FAST_FLOPS_PER_S = 1e12  # At which the large model's checks take a few minutes.


def examine(hardware: Hardware, check: str | None, folder: Path) -> dict[str, Any]:
    """First None, which measures the rates and lists the checks; then each of those; last "context"."""
    _resident_at_first_bytes()
    if check is None:
        rates, versions = measure_rates(Device(hardware)), cuda.versions() if hardware.is_gpu else {}
        return {"checks": checks_for(hardware), "measured": rates, "versions": versions}
    if check == "context":
        return {"measured": _measure_context(hardware)}
    if check == ATTENTION:
        return _verdict({"it holds tokens x tokens scores: no fused kernel ran": _is_attention_quadratic(hardware)})
    if check == FUSED:
        cases = (
            Recipe(precision=one, optimizer=other).decided() for one in ("fp32", "int12") for other in fused.OPTIMIZERS
        )
        problems = (fused_problem(recipe, Device(hardware)) for recipe in cases)
        return _verdict({f"{problem}, so runs take the plain update": True for problem in problems if problem})
    size = LARGE if hardware.is_gpu and hardware.flops_32_per_s > FAST_FLOPS_PER_S else SMALL
    return _check_technique(_write_model(folder, size), hardware, *CHECKS[check])


def checks_for(hardware: Hardware) -> list[str]:
    return [
        ATTENTION,
        *[FUSED] * hardware.has_triton,
        *(name for name in CHECKS if hardware.has_bf16 or "bf16" not in name),
    ]


def plain_plan(recipe: Recipe, **changes: Any) -> Plan:
    """Each `auto` is as in plain PyTorch. Whatever can be offloaded is, if offloading is on."""
    usual: dict[str, Any] = {"micro_batch_size": examples_per_rank(recipe), "steps": STEPS, "warmup_steps": 0}
    usual |= {"clipping": "per-tensor", "max_grad_norm": 1.0}  # The same with and without step in backward.
    plain = recipe.replace(**usual | changes).decided()
    return Plan(plain, 0 if plain.offload == "off" else 2**50, 2**50 if plain.offload == "cpu" else 0)


def take_steps(
    plan: Plan, hardware: Hardware, after_first: Callable[[Trainer], object] = lambda _: None
) -> tuple[list[float], int]:
    """The losses on one batch seen again and again, and the peak in bytes."""
    family, device, losses = load_family(plan.recipe), Device(hardware), []
    data = Dataset.read(plan.recipe).preprocessed(family)
    examples = Schedule(family, data.training, plan.recipe).examples(1)
    with open_trainer(family, plan, device, examples, lambda *_: None) as trainer:
        batch = trainer.collator.for_training(examples, seed=0)
        for step in range(1, STEPS + 1):
            losses.append(trainer.train_step(step, batch, plan.recipe.lr).item())
            if step == 1:
                after_first(trainer)
        return losses, total_bytes(device.meter.peak())


def _check_technique(
    recipe: Recipe, hardware: Hardware, changes: dict[str, Any], base: dict[str, Any], tolerance: Tolerance
) -> dict[str, Any]:
    base = base | {"max_grad_norm": 1e9}  # Clipping would hide a gradient of the wrong size.
    plan, errors = plain_plan(recipe, **base | changes), []
    # The plain run comes first, so that cuBLAS has made its lasting workspaces. Forecasts count them as overhead.
    plain_losses, plain_peak_bytes = _plain_run(plain_plan(recipe, **base), hardware)
    expected = _pytorch_gradients(plain_plan(recipe))
    gc.collect()
    held_bytes = cuda.allocated_bytes() if hardware.is_gpu else 0
    losses, peak_bytes = take_steps(plan, hardware, lambda trainer: errors.extend(_gradient_errors(trainer, expected)))
    peak_bytes -= held_bytes
    family = load_family(plan.recipe)
    forecast_bytes = total_bytes(
        Tracer(family, Dataset.read(plan.recipe).preprocessed(family), hardware).step(plan).peak
    )
    loss_error = _worst([abs(loss / plain - 1) for loss, plain in zip(losses, plain_losses, strict=True)])
    faults = {
        f"the loss is off by more than {tolerance.loss:g}": loss_error is None or loss_error > tolerance.loss,
        "the loss did not fall": not losses[-1] < losses[0],
        f"a gradient is off by more than {tolerance.gradient:g}": not all(one <= tolerance.gradient for one in errors),
        "it saved no memory": bool(changes) and peak_bytes >= plain_peak_bytes and not hardware.is_gpu,
        "the forecast is too low": forecast_bytes < (1 - FORECAST_TOLERANCE) * peak_bytes,
        "the forecast is too high": forecast_bytes > (1 + FORECAST_TOLERANCE) * peak_bytes,
    }
    figures = {"loss_error": loss_error, "gradient_error": _worst(errors)}
    return _verdict(faults) | figures | {"peak_bytes": peak_bytes, "forecast_bytes": forecast_bytes}


def _verdict(faults: dict[str, bool]) -> dict[str, Any]:
    return {"ok": not any(faults.values()), "note": "; ".join(fault for fault, is_so in faults.items() if is_so)}


def _worst(errors: list[float]) -> float | None:
    """`max` would pass over a NaN, and JSON has no way to write one."""
    return max(errors) if all(map(math.isfinite, errors)) else None


_plain_run = functools.cache(take_steps)


@functools.lru_cache(1)
def _write_model(folder: Path, size: Size) -> Recipe:
    """The tiny Whisper's tokenizer and clips, with a larger network."""
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    recipe = write_tiny("whisper", folder)
    sides = {"layers": size.layers, "attention_heads": size.width // 64, "ffn_dim": 4 * size.width}
    shape = {f"{side}_{name}": count for side in ("encoder", "decoder") for name, count in sides.items()}
    shape |= {"d_model": size.width, "max_source_positions": 50 * size.seconds}
    config = WhisperConfig.from_pretrained(recipe.model, **shape)
    torch.manual_seed(0)
    WhisperForConditionalGeneration(config).save_pretrained(recipe.model)
    WhisperFeatureExtractor(config.num_mel_bins, chunk_length=size.seconds).save_pretrained(recipe.model)
    return recipe.replace(lr=0.03 / size.width)  # A wider model overshoots sooner.


@functools.lru_cache(1)
def _pytorch_gradients(plan: Plan) -> Tensors:
    """Of the first batch, by transformers' own model and loss on the CPU, with nothing of nbmem's in the way."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    family = load_family(plan.recipe)
    examples = Schedule(family, Dataset.read(plan.recipe).preprocessed(family).training, plan.recipe).examples(1)
    batch = Collator(family, [None]).for_training(examples, seed=0)
    model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(plan.recipe.model))
    load_model(model, Path(plan.recipe.model, "model.safetensors"))  # from_pretrained may ask the Hub for kernels.
    model(batch["0/features"], labels=batch["labels"]).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def _gradient_errors(trainer: Trainer, expected: Tensors) -> list[float]:
    """Read from the optimizer's state after one step, which is the gradient as it arrived after every technique."""
    errors = []
    with on_host():
        for path, state in trainer.engine.state()[0].items():
            name, _, kind = path.rpartition("/")
            if kind == "mean":  # AdamW's. The 8-bit kind keeps one for its small tensors.
                found, wanted = trainer.engine.get(state) / (1 - BETAS[0]), expected[name].flatten()
            elif kind == "rows":  # Adafactor's mean squares.
                found, wanted = trainer.engine.get(state).sqrt(), expected[name].flatten(1).square().mean(1).sqrt()
            else:
                continue
            errors.append(float((found - wanted).norm() / wanted.norm()))
    return errors


def _is_attention_quadratic(hardware: Hardware) -> bool:
    """With grouped queries in fp16, as a language model asks."""
    device, heads, tokens = Device(hardware), 8, 1024
    with device.counting(), device.computing(in_16_bits=True):
        query, key = (torch.ones(1, count, tokens, 64, dtype=torch.half, device=device.place) for count in (heads, 2))
        before_bytes = total_bytes(device.meter.take_peak())
        torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        return total_bytes(device.meter.peak()) - before_bytes >= heads * tokens**2 * query.itemsize


@functools.cache
def _resident_at_first_bytes() -> int:
    """As a process that plans: with the libraries imported, and the GPU not yet opened."""
    importlib.import_module("nbmem.models.whisper.family")
    return resident_bytes()


def _measure_context(hardware: Hardware) -> dict[str, int]:
    """After the checks, because CUDA loads each kernel when it is first used."""
    if hardware.gpu_bytes is None:
        return {}
    _pytorch_gradients.cache_clear()
    gc.collect()
    sizes = {"context_bytes": hardware.gpu_bytes - cuda.free_or_cached_bytes()}
    sizes["runtime_bytes"] = resident_bytes() - _resident_at_first_bytes()
    return {name: size for name, size in sizes.items() if size > 0}  # Another process may have left the GPU meanwhile.
