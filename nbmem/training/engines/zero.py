"""The DeepSpeed engine: ZeRO stages 1 to 3, through accelerate.

DeepSpeed holds fp32 weights, reduces and clips the gradients, and runs torch's AdamW on each rank's share. Autocast,
the loss scale and the micro-batches stay nbmem's, so that a run computes as it does on the other engines.
"""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from deepspeed import utils as zero
from torch import Tensor, nn

from nbmem.deepspeed_config import deepspeed_extras, zero_settings
from nbmem.errors import InputError
from nbmem.memory.device import Device
from nbmem.memory.patches import deepspeed_without_shared_memory_op
from nbmem.recipe import Decided
from nbmem.techniques.optimizers import BETAS, EPSILON
from nbmem.techniques.trained import UpdateSettings
from nbmem.techniques.updater import BaseUpdater
from nbmem.training.engines.sharded import Access, Root, ShardedEngine

T = TypeVar("T")
_MOMENTS = {"mean": "exp_avg", "mean_square": "exp_avg_sq"}  # nbmem's names for AdamW's moments, and torch's.


class ZeroEngine(ShardedEngine):
    def run(self, work: Callable[[], T]) -> T:
        def with_autocast() -> T:  # DeepSpeed turns it off on the way in.
            with self.device.autocast(self.precision.autocast_dtype):
                return work()

        with self.device.autocast(None):
            return self._root(with_autocast)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Gather the weights outside the blocks, which a family may read without calling their module."""
        in_blocks = {weight for block in self.layout.blocks for weight in block.parameters()}
        outside = [weight for weight in self.model.parameters() if weight not in in_blocks]
        with deepspeed.zero.GatheredParameters(outside):
            yield

    @property
    def _shards_weights(self) -> bool:
        return self.recipe.engine == "zero3"

    # Starting.

    def _start_training(self) -> None:
        weights: dict[str, Tensor] = dict(self.model.named_parameters())
        shapes = {name: weight.shape for name, weight in weights.items()}  # Stage 3 is about to change them.
        trained = self.trained()
        adamw = self._adamw(list(trained.values()))
        for module in self.layout.absent:  # DeepSpeed would fill them with real bytes.
            for parameter in module.parameters():
                parameter.data = parameter.new_zeros(1)
        if self._shards_weights:  # It must gather a block at a time, because recomputing one passes its hooks by.
            zero.set_z3_leaf_modules(self.model, list({type(block) for block in self.layout.blocks}))
        self._root = self._start_deepspeed(adamw)
        self._undo.callback(self._root.destroy)
        self._start_moments()
        settings = UpdateSettings.of(self.recipe)
        self.updater = ZeroUpdater(self._root, self.model, trained, settings, self.device, self._undo)

        for name, weight in weights.items():
            self.device.meter.tag(getattr(weight, "ds_tensor", weight), "weights")
            access = Access(functools.partial(self._get_weight, weight), functools.partial(self._set_weight, weight))
            self.tensors[name] = self._stand_in((weight.dtype, shapes[name]), access, weight.requires_grad)
        for name, weight in trained.items():
            self.optimizer_state[name] = self._state_of(weight, shapes[name].numel())

    def _adamw(self, weights: list[Tensor]) -> torch.optim.AdamW:
        """Return torch's AdamW. As in the other engines, only matrices decay."""
        matrices = [weight for weight in weights if weight.ndim > 1]
        vectors = [weight for weight in weights if weight.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": self.recipe.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        return torch.optim.AdamW(groups, self.recipe.lr, BETAS, EPSILON, fused=True)

    def _start_deepspeed(self, adamw: torch.optim.Optimizer) -> Any:
        """Return DeepSpeed's engine around the model."""
        zero.logger.setLevel(logging.WARNING)
        self._undo.enter_context(deepspeed_without_shared_memory_op())
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        self._undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
        plugin = DeepSpeedPlugin(hf_ds_config=_config(self.recipe), zero3_init_flag=False)
        try:
            engine, _ = Accelerator(deepspeed_plugin=plugin, mixed_precision="no").prepare(Root(self.model), adamw)
        except (ValueError, AssertionError) as error:
            if not self.recipe.deepspeed_config:
                raise
            raise InputError(
                f"DeepSpeed refuses {self.recipe.deepspeed_config}: {error}", setting="deepspeed_config"
            ) from None
        if not isinstance(engine, deepspeed.DeepSpeedEngine):
            raise InputError("accelerate does not run DeepSpeed on this machine. Use `engine=fsdp`.", setting="engine")
        return engine

    def _start_moments(self) -> None:
        """Make AdamW's state now. DeepSpeed would make it in the first step, and a checkpoint is loaded before that."""
        optimizer = self._root.optimizer
        if self._shards_weights:
            flat_shares = optimizer.fp32_partitioned_groups_flat
        else:
            flat_shares = optimizer.single_partition_of_fp32_groups
        self._step_counts: list[Tensor] = []  # One for each of the optimizer's groups.
        for flat in flat_shares:
            moments = {key: torch.zeros_like(flat) for key in _MOMENTS.values()}
            self._step_counts.append(torch.zeros((), device=flat.device))
            optimizer.optimizer.state[flat] = moments | {"step": self._step_counts[-1]}
            for tensor in (flat, *moments.values()):
                self.device.meter.tag(tensor, "optimizer")
        if not self._shards_weights:
            optimizer._lazy_init_hp_params_optimizer_state()

    # Whole tensors, for checkpoints.

    def _state_of(self, weight: Tensor, size: int) -> dict[str, Tensor]:
        """Return stand-ins for one weight's state as the other engines' AdamW keeps it, so that any can resume it."""
        state = {"steps": self._stand_in((torch.float32, ()), Access(self._get_steps, self._set_steps))}
        for ours, theirs in _MOMENTS.items():
            get = functools.partial(self._get_moment, weight, theirs)
            overwrite = functools.partial(self._set_moment, weight, theirs)
            state[ours] = self._stand_in((torch.float32, (size,)), Access(get, overwrite))
        return state

    def _get_steps(self) -> Tensor:
        return torch.tensor(float(self._step_counts[0]))

    def _set_steps(self, steps: Tensor) -> None:
        """Keep the highest count of any weight, because DeepSpeed has one count for all."""
        for count in self._step_counts:
            count.clamp_(min=steps.item())

    def _get_moment(self, weight: Tensor, key: str) -> Tensor:
        return zero.safe_get_full_optimizer_state(weight, key).cpu().view(-1)

    def _set_moment(self, weight: Tensor, key: str, value: Tensor) -> None:
        if self._shards_weights:
            zero.safe_set_local_optimizer_state(weight, self._own_piece(value), key)
        else:
            zero.safe_set_full_optimizer_state(weight, value.to(self.device.place), key)

    def _get_weight(self, weight: Tensor) -> Tensor:
        with deepspeed.zero.GatheredParameters([weight]):
            return self.device.download(weight)

    def _set_weight(self, weight: Tensor, value: Tensor) -> None:
        """Set both of DeepSpeed's copies: the optimizer's, and the one that the model computes with."""
        if not self._shards_weights:
            zero.safe_set_full_fp32_param(weight, value.to(self.device.place))
        elif weight.requires_grad:
            zero.safe_set_local_fp32_param(weight, self._own_piece(value))
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.data.copy_(value)

    def _own_piece(self, value: Tensor) -> Tensor:
        """Return this rank's share of a value. Stage 3's setters of whole tensors fail where shares are uneven."""
        ranks = self.device.ranks
        padded = nn.functional.pad(value.flatten(), (0, -value.numel() % ranks.count))
        return padded.chunk(ranks.count)[ranks.index].to(self.device.place)


class ZeroUpdater(BaseUpdater):
    """Steps through DeepSpeed. A gradient that overflows counts as zero, because it steps all weights or none."""

    def __init__(
        self,
        deepspeed_engine: Any,
        model: nn.Module,
        weights: dict[str, Tensor],
        settings: UpdateSettings,
        device: Device,
        undo: ExitStack,
    ) -> None:
        super().__init__(model, settings, undo)
        self._deepspeed = deepspeed_engine
        self._ranks = device.ranks
        self._names = list(weights)
        # This step's loss, and then the norm of each gradient. They are read only to see which are finite.
        self._sizes = torch.zeros(1 + len(weights), device=device.place)
        self._correction: Tensor | float = 1.0
        for index, weight in enumerate(weights.values(), 1):
            undo.enter_context(weight.register_hook(functools.partial(self._zero_if_overflowed, index)))

    def backward(self, loss: Tensor, *, last: bool, correction: Tensor | float = 1.0) -> None:
        self._correction = correction
        self._sizes[0] += loss.detach()
        self._deepspeed.set_gradient_accumulation_boundary(last)
        self._deepspeed.optimizer.override_loss_scale(self.scale.value)
        self._deepspeed.backward(loss * self._ranks.count)  # It takes the mean over the ranks, and we want the sum.

    def step(self) -> None:
        for group in self._deepspeed.optimizer.param_groups:
            group["lr"] = self.lr
        # DeepSpeed divides the gradients by its loss scale, so the correction goes in there.
        self._deepspeed.optimizer.override_loss_scale(self.scale.value / float(self._correction))
        self._deepspeed.step()
        self.steps += 1
        loss_is_finite, *norms_are_finite = self._ranks.sum(self._sizes).isfinite().tolist()
        self._sizes.zero_()
        overflowed = [name for name, is_finite in zip(self._names, norms_are_finite, strict=True) if not is_finite]
        self._record(loss_is_finite, overflowed[-1] if overflowed else None)  # The last is the first in backward.

    def _zero_if_overflowed(self, index: int, gradient: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(gradient)
        self._sizes[index] += norm
        return gradient.where(norm < math.inf, 0)


def _config(recipe: Decided) -> dict[str, Any]:
    """Return DeepSpeed's config. The step runs the micro-batches itself, so DeepSpeed is told of none."""
    return deepspeed_extras(recipe) | {
        "zero_optimization": zero_settings(recipe),
        "gradient_clipping": 0.0 if recipe.clipping == "off" else recipe.max_grad_norm,
        "train_micro_batch_size_per_gpu": recipe.micro_batch_size,
        "gradient_accumulation_steps": 1,
    }
