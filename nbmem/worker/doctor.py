"""The checks of `nbmem doctor`, as the worker runs them.

Each technique trains a Whisper with random weights for a few steps on one batch. Its gradients are held against
those of transformers' own model, its losses against a run without the technique, and its peak against the forecast.
"""

import contextlib
import functools
import gc
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_model

from nbmem.data.examples import Example
from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.memory import cuda
from nbmem.memory.budget import resident_bytes
from nbmem.memory.device import Device
from nbmem.memory.rates import measure_rates
from nbmem.memory.torch_compat import on_host
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family, load_family, write_tiny
from nbmem.models.model import Tensors
from nbmem.recipe import Recipe, examples_per_rank
from nbmem.run_plan import Plan
from nbmem.techniques import fused, fused_layers
from nbmem.techniques.fused_check import fused_problem
from nbmem.techniques.grouped_attention import RepeatGroupedHeads
from nbmem.techniques.optimizers import BETAS
from nbmem.training.loader import Collator, Schedule
from nbmem.training.loop import open_trainer
from nbmem.training.trainer import Trainer
from nbmem.units import total_bytes

STEPS = 3
FORECAST_TOLERANCE = 0.03
EVERYTHING_BYTES = 2**50  # As a plan's size: all that there is.
ATTENTION_CHECK = "attention kernel"
FUSED_CHECK = "fused update"
LAYERS_CHECK = "fused layers"


class Tolerance(NamedTuple):
    loss: float  # As a share of the plain run's loss.
    gradient: float  # As a share of the norm of transformers' gradient, tensor by tensor.


EXACT = Tolerance(loss=1e-4, gradient=1e-2)  # The gradient has room for TF32, in which newer GPUs convolve.
CLOSE = Tolerance(loss=1e-2, gradient=0.1)
ROUGH = Tolerance(loss=1e-2, gradient=0.4)


class Check(NamedTuple):
    technique: dict[str, Any]  # The settings that turn it on.
    tolerance: Tolerance
    train: str = "all"  # What trains, both with the technique and in the plain run.


CHECKS = {
    "plain fp32": Check({}, EXACT),
    "micro-batches": Check({"micro_batch_size": 2}, EXACT),
    "checkpointing": Check({"checkpointing": "blocks"}, EXACT),
    "deep checkpointing": Check({"checkpointing": "deep"}, EXACT),
    "step in backward": Check({"step_in_backward": True}, EXACT),
    "offload to host RAM": Check({"offload": "cpu", "step_in_backward": True}, EXACT),
    "offload to disk": Check({"offload": "disk", "checkpointing": "blocks", "step_in_backward": True}, EXACT),
    "cached encoder": Check({"encoders": "cache"}, EXACT, train="decoder"),
    "8-bit AdamW": Check({"optimizer": "adamw-8bit"}, EXACT._replace(loss=1e-2)),
    "Adafactor": Check({"optimizer": "adafactor"}, EXACT._replace(loss=0.1)),
    "fp16-mixed": Check({"precision": "fp16-mixed"}, CLOSE),
    "fp16-true": Check({"precision": "fp16-true", "step_in_backward": True}, CLOSE),
    "int12": Check({"precision": "int12", "step_in_backward": True}, CLOSE),
    "bf16-mixed": Check({"precision": "bf16-mixed"}, CLOSE),
    "bf16-true": Check({"precision": "bf16-true", "step_in_backward": True}, CLOSE),
    "frozen layers in int8": Check({"frozen_precision": "int8"}, CLOSE, train="last:1"),
    "frozen layers in nf4": Check({"frozen_precision": "nf4"}, ROUGH, train="last:1"),
}


class ModelSize(NamedTuple):
    width: int
    layers: int  # Of the encoder, and of the decoder.
    seconds: int  # Of the window, at 50 tokens each.


# cuDNN's workspaces are in a GPU's peak and in no forecast, so there the model must dwarf them.
LARGE = ModelSize(width=768, layers=4, seconds=30)
# A CPU's tracker counts tensors alone, so there a small model is measured just as exactly.
SMALL = ModelSize(width=128, layers=2, seconds=4)


def examine(hardware: Hardware, check: str | None, folder: Path) -> dict[str, Any]:
    """Answer one of doctor's questions.

    It asks first for None, which measures the rates and lists the checks. Then it asks for each of those checks, and
    last for "context".
    """
    _resident_at_first_bytes()
    if check is None:
        rates = measure_rates(Device(hardware))
        versions = cuda.versions() if hardware.is_gpu else {}
        return {"checks": checks_for(hardware), "measured": rates, "versions": versions}
    if check == "context":
        return {"measured": _measure_context(hardware)}
    if check == ATTENTION_CHECK:
        return _verdict(_attention_faults(hardware))
    if check == FUSED_CHECK:
        return _verdict(_fused_update_faults(hardware))
    if check == LAYERS_CHECK:
        return _verdict(fused_layers.typical_problems(Device(hardware)))
    size = LARGE if hardware.is_fast_gpu else SMALL
    return _check_technique(_write_model(folder, size), hardware, CHECKS[check])


def checks_for(hardware: Hardware) -> list[str]:
    """Return the names of the checks that this hardware can run."""
    names = [ATTENTION_CHECK]
    if hardware.has_triton:
        names.append(FUSED_CHECK)
    if hardware.is_gpu:
        names.append(LAYERS_CHECK)
    return names + [name for name in CHECKS if hardware.has_bf16 or "bf16" not in name]


def plain_plan(recipe: Recipe, **changes: Any) -> Plan:
    """Return a plan of a few steps with each `auto` as in plain PyTorch. With `offload`, all that can leave does."""
    settings: dict[str, Any] = {
        "micro_batch_size": examples_per_rank(recipe),
        "steps": STEPS,
        "warmup_steps": 0,
        "clipping": "per-tensor",  # This one is the same with and without step in backward.
        "max_grad_norm": 1.0,
    }
    plain = recipe.replace(**settings | changes).decided()
    offload_bytes = 0 if plain.offload == "off" else EVERYTHING_BYTES
    host_room_bytes = EVERYTHING_BYTES if plain.offload == "cpu" else 0
    return Plan(plain, offload_bytes, host_room_bytes)


def take_steps(
    plan: Plan, hardware: Hardware, after_first: Callable[[Trainer], object] = lambda _: None
) -> tuple[list[float], int]:
    """Train on one batch again and again. Return the losses, and the peak in bytes."""
    family = load_family(plan.recipe)
    device = Device(hardware)
    examples = _first_examples(family, plan)
    losses = []
    with open_trainer(family, plan, device, examples, lambda *_: None) as trainer:
        batch = trainer.collator.for_training(examples, seed=0)
        for step in range(1, STEPS + 1):
            losses.append(trainer.train_step(step, batch, plan.recipe.lr).item())
            if step == 1:
                after_first(trainer)
        return losses, total_bytes(device.meter.peak())


def _first_examples(family: Family, plan: Plan) -> list[Example]:
    """Return the examples of the run's first batch."""
    data = Dataset.read(plan.recipe).preprocessed(family)
    return Schedule(family, data.training, plan.recipe).examples(1)


_plain_run = functools.cache(take_steps)  # Many checks are held against the same one.


def _check_technique(recipe: Recipe, hardware: Hardware, check: Check) -> dict[str, Any]:
    """Train with one technique, and return the verdict with the figures that it rests on."""
    shared = {"train": check.train, "max_grad_norm": 1e9}  # Clipping would hide a gradient of the wrong size.
    plan = plain_plan(recipe, **shared, **check.technique)
    # The plain run comes first, so that cuBLAS has made its lasting workspaces. Forecasts count them as overhead.
    plain_losses, plain_peak_bytes = _plain_run(plain_plan(recipe, **shared), hardware)
    expected_gradients = _transformers_gradients(plain_plan(recipe))
    gc.collect()
    workspace_bytes = cuda.allocated_bytes() if hardware.is_gpu else 0

    gradient_errors: list[float] = []

    def compare_gradients(trainer: Trainer) -> None:
        gradient_errors.extend(_gradient_errors(trainer, expected_gradients))

    losses, peak_bytes = take_steps(plan, hardware, after_first=compare_gradients)
    peak_bytes -= workspace_bytes
    forecast_bytes = _forecast_peak_bytes(plan, hardware)
    loss_error = _worst([abs(loss / plain - 1) for loss, plain in zip(losses, plain_losses, strict=True)])
    gradient_error = _worst(gradient_errors)

    faults = []
    if loss_error is None or loss_error > check.tolerance.loss:
        faults.append(f"the loss is off by more than {check.tolerance.loss:g}")
    if not losses[-1] < losses[0]:
        faults.append("the loss did not fall")
    if gradient_error is None or gradient_error > check.tolerance.gradient:
        faults.append(f"a gradient is off by more than {check.tolerance.gradient:g}")
    if check.technique and not hardware.is_gpu and peak_bytes >= plain_peak_bytes:
        faults.append("it saved no memory")
    if forecast_bytes < (1 - FORECAST_TOLERANCE) * peak_bytes:
        faults.append("the forecast is too low")
    if forecast_bytes > (1 + FORECAST_TOLERANCE) * peak_bytes:
        faults.append("the forecast is too high")
    return _verdict(faults) | {
        "loss_error": loss_error,
        "gradient_error": gradient_error,
        "peak_bytes": peak_bytes,
        "forecast_bytes": forecast_bytes,
    }


def _forecast_peak_bytes(plan: Plan, hardware: Hardware) -> int:
    family = load_family(plan.recipe)
    data = Dataset.read(plan.recipe).preprocessed(family)
    return total_bytes(Tracer(family, data, hardware).step(plan).peak)


def _verdict(faults: list[str]) -> dict[str, Any]:
    return {"ok": not faults, "note": "; ".join(faults)}


def _worst(errors: list[float]) -> float | None:
    """Return the largest error, or None if one is not finite. `max` would pass over a NaN, and JSON has none."""
    return max(errors) if all(map(math.isfinite, errors)) else None


@functools.lru_cache(1)
def _write_model(folder: Path, size: ModelSize) -> Recipe:
    """Write the tiny Whisper's tokenizer and clips with a network of this size. Return a recipe that trains it."""
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

    recipe = write_tiny("whisper", folder)
    shape = {"d_model": size.width, "max_source_positions": 50 * size.seconds}
    for side in ("encoder", "decoder"):
        shape[f"{side}_layers"] = size.layers
        shape[f"{side}_attention_heads"] = size.width // 64
        shape[f"{side}_ffn_dim"] = 4 * size.width
    config = WhisperConfig.from_pretrained(recipe.model, **shape)
    torch.manual_seed(0)
    WhisperForConditionalGeneration(config).save_pretrained(recipe.model)
    WhisperFeatureExtractor(config.num_mel_bins, chunk_length=size.seconds).save_pretrained(recipe.model)
    return recipe.replace(lr=0.03 / size.width)  # A wider model overshoots sooner.


@functools.lru_cache(1)
def _transformers_gradients(plan: Plan) -> Tensors:
    """Return the first batch's gradients by transformers' own model and loss, on the CPU, with no technique."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    family = load_family(plan.recipe)
    batch = Collator(family, [None]).for_training(_first_examples(family, plan), seed=0)
    model = WhisperForConditionalGeneration(WhisperConfig.from_pretrained(plan.recipe.model))
    load_model(model, Path(plan.recipe.model, "model.safetensors"))  # from_pretrained may ask the Hub for kernels.
    model(batch["0/features"], labels=batch["labels"]).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def _gradient_errors(trainer: Trainer, expected: Tensors) -> list[float]:
    """Return the relative error of each tensor's first gradient.

    It is read from the optimizer's state after one step, which holds the gradient as it arrived after every technique.
    """
    errors = []
    with on_host():
        for path, state in trainer.engine.state()[0].items():
            name, _, kind = path.rpartition("/")
            if kind == "mean":  # AdamW's first moment. The 8-bit kind keeps one for its small tensors.
                found = trainer.engine.get(state) / (1 - BETAS[0])
                wanted = expected[name].flatten()
            elif kind == "rows":  # Adafactor's mean square of each row.
                found = trainer.engine.get(state).sqrt()
                wanted = expected[name].flatten(1).square().mean(1).sqrt()
            else:
                continue
            errors.append(float((found - wanted).norm() / wanted.norm()))
    return errors


def _attention_faults(hardware: Hardware) -> list[str]:
    """Check that attention with grouped queries in fp16, as a language model asks for it, takes a fused kernel."""
    device = Device(hardware)
    heads, tokens = 8, 1024
    # A run enters this mode around its attention layers. A CPU's kernel takes grouped heads as they are.
    as_in_a_run = RepeatGroupedHeads(hardware) if hardware.is_gpu else contextlib.nullcontext()
    with device.counting(), device.computing(in_16_bits=True), as_in_a_run:
        query = torch.ones(1, heads, tokens, 64, dtype=torch.half, device=device.place)
        key = torch.ones(1, 2, tokens, 64, dtype=torch.half, device=device.place)
        before_bytes = total_bytes(device.meter.take_peak())
        torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        taken_bytes = total_bytes(device.meter.peak()) - before_bytes
    if taken_bytes >= heads * tokens**2 * query.itemsize:
        return ["it holds tokens x tokens scores: no fused kernel ran"]
    return []


def _fused_update_faults(hardware: Hardware) -> list[str]:
    """Check each fused optimizer against its plain twin, on fp32 weights and on packed ones."""
    faults = []
    for precision in ("fp32", "int12"):
        for optimizer in fused.OPTIMIZERS:
            problem = fused_problem(Recipe(precision=precision, optimizer=optimizer).decided(), Device(hardware))
            if problem:
                faults.append(f"{problem}, so runs take the plain update")
    return list(dict.fromkeys(faults))


@functools.cache
def _resident_at_first_bytes() -> int:
    """Return the RAM that this process held as one that plans does: with the libraries imported, and no GPU opened."""
    importlib.import_module("nbmem.models.whisper.family")
    return resident_bytes()


def _measure_context(hardware: Hardware) -> dict[str, int]:
    """Return what CUDA takes on the GPU and in RAM. This comes last, because CUDA loads each kernel on first use."""
    if hardware.gpu_bytes is None:
        return {}
    _transformers_gradients.cache_clear()
    gc.collect()
    sizes = {
        "context_bytes": hardware.gpu_bytes - cuda.free_or_cached_bytes(),
        "runtime_bytes": resident_bytes() - _resident_at_first_bytes(),
    }
    return {name: size for name, size in sizes.items() if size > 0}  # Another process may have left the GPU meanwhile.
