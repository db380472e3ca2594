"""DeepSpeed's ZeRO, through accelerate. It holds fp32 weights, and autocast and the loss scale stay ours."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from deepspeed import utils as zero
from torch import Tensor

from nbmem.deepspeed_config import deepspeed_extras, zero_settings
from nbmem.errors import InputError
from nbmem.recipe import Decided
from nbmem.techniques.loss_scale import LossScale
from nbmem.techniques.optimizers import BETAS, EPSILON
from nbmem.training.engines.sharded import Access, Root, ShardedEngine

_MOMENTS = {"mean": "exp_avg", "mean_square": "exp_avg_sq"}


class ZeroEngine(ShardedEngine):
    def _start_training(self) -> None:
        recipe, weights = self.recipe, dict(self.model.named_parameters())
        shapes, trained = {name: weight.shape for name, weight in weights.items()}, self.trained()
        groups = [
            {"params": alike, "weight_decay": recipe.weight_decay * is_matrix}
            for is_matrix in (True, False)
            if (alike := [weight for weight in trained.values() if (weight.ndim > 1) == is_matrix])
        ]
        adamw = torch.optim.AdamW(groups, recipe.lr, BETAS, EPSILON, fused=True)
        for module in self.layout.absent:  # DeepSpeed would fill them with real bytes.
            for weight in module.parameters():
                weight.data = weight.new_zeros(1)
        if recipe.engine == "zero3":  # Gathered a block at a time, because recomputing a block passes its hooks by.
            zero.set_z3_leaf_modules(self.model, list({type(block) for block in self.layout.blocks}))
        self._root = self._prepare(Root(self.model), adamw)
        self._undo.callback(self._root.destroy)
        self._optimizer = self._root.optimizer
        self._start_moments()
        self.updater = ZeroUpdater(self._root, trained, self)  # type: ignore[assignment]
        for name, weight in weights.items():
            self.device.meter.tag(getattr(weight, "ds_tensor", weight), "weights")
            access = Access(functools.partial(self._get, weight), functools.partial(self._set_weight, weight))
            self.tensors[name] = self._stand_in((weight.dtype, shapes[name]), access, weight.requires_grad)
        self.optimizer_state |= {name: self._state_of(weight, shapes[name]) for name, weight in trained.items()}

    def _prepare(self, root: Root, adamw: torch.optim.Optimizer) -> Any:
        zero.logger.setLevel(logging.WARNING)
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Compiled on the spot, and only for inference.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        self._undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
        plugin = DeepSpeedPlugin(hf_ds_config=_config(self.recipe), zero3_init_flag=False)
        try:
            engine, _ = Accelerator(deepspeed_plugin=plugin, mixed_precision="no").prepare(root, adamw)
        except (ValueError, AssertionError) as error:
            if not self.recipe.deepspeed_config:
                raise
            raise InputError(f"DeepSpeed refuses {self.recipe.deepspeed_config}: {error}") from None
        if not isinstance(engine, deepspeed.DeepSpeedEngine):
            raise InputError("accelerate does not run DeepSpeed on this machine. Use engine=fsdp.")
        return engine

    def _start_moments(self) -> None:
        """DeepSpeed would make them in the first step, and a checkpoint must be loaded before it."""
        optimizer = self._optimizer
        flats = getattr(optimizer, "fp32_partitioned_groups_flat", None) or optimizer.single_partition_of_fp32_groups
        for flat in flats:
            moments = {key: torch.zeros_like(flat) for key in _MOMENTS.values()}
            optimizer.optimizer.state[flat] = moments | {"step": torch.zeros((), device=flat.device)}
            for tensor in (flat, *moments.values()):
                self.device.meter.tag(tensor, "optimizer")
        self._counters = [optimizer.optimizer.state[flat] for flat in flats]
        if self.recipe.engine != "zero3":
            optimizer._lazy_init_hp_params_optimizer_state()

    def _state_of(self, weight: Tensor, shape: torch.Size) -> dict[str, Tensor]:
        """As the other engines' AdamW keeps it, so that a checkpoint resumes on any of them."""

        def moment(key: str) -> Access:
            return Access(
                lambda: zero.safe_get_full_optimizer_state(weight, key).cpu().view(-1),
                functools.partial(self._set_moment, weight, key),
            )

        def count_steps(steps: Tensor) -> None:
            for state in self._counters:
                state["step"].clamp_(min=steps.item())

        steps = Access(lambda: torch.tensor(float(self._counters[0]["step"])), count_steps)
        return {"steps": self._stand_in((torch.float32, ()), steps)} | {
            ours: self._stand_in((torch.float32, (shape.numel(),)), moment(theirs)) for ours, theirs in _MOMENTS.items()
        }

    def _get(self, weight: Tensor) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight]):
            return self.device.download(weight)

    def _own_piece(self, value: Tensor) -> Tensor:
        """Stage 3's setters of whole tensors fail where the ranks do not divide the size."""
        ranks = self.device.ranks
        padded = torch.nn.functional.pad(value.flatten(), (0, -value.numel() % ranks.count))
        return padded.chunk(ranks.count)[ranks.index].to(self.device.place)

    def _set_moment(self, weight: Tensor, key: str, value: Tensor) -> None:
        if self.recipe.engine == "zero3":
            zero.safe_set_local_optimizer_state(weight, self._own_piece(value), key)
        else:
            zero.safe_set_full_optimizer_state(weight, value.to(self.device.place), key)

    def _set_weight(self, weight: Tensor, value: Tensor) -> None:
        if self.recipe.engine != "zero3":
            zero.safe_set_full_fp32_param(weight, value.to(self.device.place))
        elif weight.requires_grad:
            zero.safe_set_local_fp32_param(weight, self._own_piece(value))
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data.copy_(value)

    def run(self, work: Any) -> Any:
        def with_autocast() -> Any:  # DeepSpeed turns it off on the way in.
            with self.device.autocast(self.precision.autocast_dtype):
                return work()

        with self.device.autocast(None):
            return self._root(with_autocast)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """A family may read a weight outside the blocks without calling its module."""
        in_blocks = {weight for block in self.layout.blocks for weight in block.parameters()}
        with deepspeed.zero.GatheredParameters([one for one in self.model.parameters() if one not in in_blocks]):
            yield


class ZeroUpdater:
    """As `Updater`. A gradient that overflows counts as zero, because DeepSpeed steps all weights or none."""

    def __init__(self, deepspeed_engine: Any, weights: dict[str, Tensor], engine: ZeroEngine) -> None:
        self.lr, self.steps, self.previous_norm = engine.recipe.lr, 0, 0.0
        self.scale = LossScale(engine.model, engine.recipe.precision, engine._undo)
        self._deepspeed, self._device, self._names = deepspeed_engine, engine.device, list(weights)
        self._sizes = torch.zeros(1 + len(weights), device=engine.device.place)  # Of the loss, and of each gradient.
        self._correction: Tensor | float = 1.0
        for index, weight in enumerate(weights.values(), 1):
            engine._undo.enter_context(weight.register_hook(functools.partial(self._screen, index)))

    def backward(self, loss: Tensor, *, last: bool, correction: Tensor | float = 1.0) -> None:
        self._correction = correction
        self._sizes[0] += loss.detach()
        self._deepspeed.set_gradient_accumulation_boundary(last)
        self._deepspeed.optimizer.override_loss_scale(self.scale.value)
        self._deepspeed.backward(loss * self._device.ranks.count)  # It takes the mean over the ranks.

    def step(self) -> None:
        for group in self._deepspeed.optimizer.param_groups:
            group["lr"] = self.lr
        self._deepspeed.optimizer.override_loss_scale(self.scale.value / float(self._correction))
        self._deepspeed.step()
        self.steps += 1
        loss_is_finite, *finite = self._device.ranks.sum(self._sizes).isfinite().tolist()
        self._sizes.zero_()
        overflowed = [name for name, good in zip(self._names, finite, strict=True) if not good]
        self.scale.record(loss_is_finite, overflowed[-1] if overflowed else None)

    def _screen(self, index: int, gradient: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(gradient)
        self._sizes[index] += norm
        return gradient.where(norm < math.inf, 0)


def _config(recipe: Decided) -> dict[str, Any]:
    """The step runs the micro-batches, so DeepSpeed is told of none."""
    return deepspeed_extras(recipe) | {
        "zero_optimization": zero_settings(recipe),
        "gradient_clipping": 0.0 if recipe.clipping == "off" else recipe.max_grad_norm,
        "train_micro_batch_size_per_gpu": recipe.micro_batch_size,
        "gradient_accumulation_steps": 1,
    }
