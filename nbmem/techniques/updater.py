"""From gradients to new weights: clipping, skipping what overflowed, and stepping during the backward pass."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import foreach_norm, local, without_emulation
from nbmem.recipe import Decided
from nbmem.seeds import seed_for
from nbmem.techniques import fused
from nbmem.techniques.loss_scale import LossScale
from nbmem.techniques.offload import Offloader
from nbmem.techniques.optimizers import OPTIMIZERS, GradientScale, Scratch, Update
from nbmem.techniques.precision import Rounder
from nbmem.units import MIB

BUCKET_BYTES, FEWEST_BUCKETS = 16 * MIB, 50  # The second keeps step in backward worth while in a small model.


class Updater:
    """Every check stays on the device until `step`, which waits for it once.

    Ranks add up each gradient as it appears, and then all make the same update, so their weights stay identical.
    torch's DDP wrapper cannot serve here: it reduces only after a step in backward would have used the gradient.
    Small gradients wait in a bucket, and then travel and are applied together.
    """

    def __init__(
        self,
        model: nn.Module,
        state: dict[str, dict[str, Tensor]],
        recipe: Decided,
        device: Device,
        store: Offloader,
        undo: ExitStack,
        *,
        codes: Mapping[Tensor, Tensor],
        is_fused: bool,
    ) -> None:
        """`state` is the optimizer's, by parameter name. `codes` are those of the weights that are packed."""
        self.lr, self.steps, self.previous_norm = recipe.lr, 0, 0.0
        self.scale = LossScale(model, recipe.compute_precision, undo)
        self._recipe, self._device, self._state, self._store = recipe, device, state, store
        self._weights = {name: weight for name, weight in model.named_parameters() if name in state}
        self._stored = {name: codes.get(weight, weight) for name, weight in self._weights.items()}
        self._optimizer = OPTIMIZERS[recipe.optimizer](device)
        self._slice_size = 2**22 if device.hardware.is_gpu else 2**19  # A CPU likes them to stay in its cache.
        held = [local(weight) for weight in self._weights.values()]
        is_fused &= recipe.optimizer in fused.OPTIMIZERS and all(map(fused.takes, held))
        narrow = [weight for weight in held if weight.itemsize == 2]
        longest = 0 if is_fused else _longest_slice(narrow, self._slice_size)
        self._rounder = Rounder(narrow[0].dtype, longest, device) if narrow else None
        sliced = [] if is_fused else narrow if recipe.optimizer == "adamw" else held
        self._weight_scratch = Scratch(longest, device)
        self._gradient_scratch = Scratch(_longest_slice(sliced, self._slice_size), device)
        noise = self._rounder.noise if self._rounder else None
        self._fused = fused.FusedOptimizer(recipe, device, noise) if is_fused else None
        if self._fused:
            self._norm_of = dict(zip(self._weights, torch.zeros(len(held), device=device.place), strict=True))
        self._norms: dict[str, Tensor] = {}
        self._losses: list[Tensor] = []
        self._unscale: Tensor | float = 1.0
        self._is_last = self._is_unscaled = False
        self._summing: dict[str, Callable[[], object]] = {}
        self._bucket: dict[str, int] = {}  # The bytes of each gradient in it.
        # Of whole weights: shards differ in size, and every rank must close its buckets at the same gradients.
        whole_bytes = sum(weight.numel() * weight.itemsize for weight in self._weights.values())
        self._bucket_bytes = min(BUCKET_BYTES, whole_bytes // FEWEST_BUCKETS)
        for name, weight in self._weights.items():
            undo.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, name)))

    @property
    def has_loss(self) -> bool:
        return bool(self._losses)

    def backward(self, loss: Tensor, *, last: bool, correction: Tensor | float = 1.0) -> None:
        """Gradients add up until the `last` micro-batch, and are then multiplied by `correction`."""
        if self._is_unscaled:  # More is added to gradients that a user's loop has been shown.
            self._multiply_gradients(self.scale.value)
        self._is_unscaled = False
        self._losses.append(loss.detach())
        self._unscale = correction / self.scale.value
        self._is_last = last
        if self._fused and self._recipe.step_in_backward:
            self._shared = self._share(joint_norm=0.0)
        try:
            (loss * self.scale.value).backward()
            with without_emulation(), torch.no_grad():
                self._empty_bucket()
        finally:
            self._is_last, self._bucket = False, {}

    def unscale(self) -> None:
        """Gives the gradients their true values, for a user's loop to see. A power of two loses nothing in fp32."""
        if self.has_loss and not self._is_unscaled and self.scale.value != 1:
            self._multiply_gradients(self._unscale)
            self._unscale, self._is_unscaled = 1.0, True

    @torch.no_grad()
    def joint_norm(self) -> Tensor:
        """Of this step's gradients before clipping, with those that a step in backward has used up."""
        if self._fused and (names := self._waiting()[::-1]):
            norms = foreach_norm([self._summed(name) for name in names], 2, torch.float32)
            self._norms |= zip(names, torch.stack(norms).mul_(self._unscale), strict=True)
        else:
            for name in reversed(self._waiting()):
                self._measure(name)
        return torch.linalg.vector_norm(torch.stack(list(self._norms.values())))

    def _waiting(self) -> list[str]:
        return [name for name, weight in self._weights.items() if weight.grad is not None]

    def _multiply_gradients(self, factor: Tensor | float) -> None:
        for weight in self._weights.values():
            if weight.grad is not None:
                weight.grad.mul_(factor)

    @torch.no_grad()
    def step(self) -> bool:
        """Updates whatever still has a gradient, and says whether every gradient was finite."""
        waiting = self._waiting()
        if self._recipe.step_in_backward:
            self._update_alone(waiting)
        elif waiting and self._fused:
            self._update_fused(waiting, self._share(self.joint_norm()), have_norms=True)
        elif waiting:
            joint_norm = self.joint_norm()
            scale = self._gradient_scale(joint_norm, joint_norm)
            for name in waiting:
                is_shared = self._recipe.clipping in ("off", "global")
                own = scale if is_shared else self._gradient_scale(self._norms[name], joint_norm)
                self._consume(name, functools.partial(self._apply, name, own))
        self.steps, self._is_unscaled = self.steps + 1, False
        norms, losses, self._norms, self._losses = self._norms, self._losses, {}, []
        if self._device.dry or not norms:
            return True
        loss = self._device.ranks.sum(sum(losses[1:], losses[0]).float().sum())
        values = torch.stack([loss, *norms.values()]).cpu()
        loss_is_finite, *finite = values.isfinite().tolist()
        overflowed = next((name for name, good in zip(norms, finite, strict=True) if not good), None)
        if overflowed is None:
            self.previous_norm = values[1:].norm().item()
        self.scale.record(loss_is_finite, overflowed)
        return overflowed is None

    def _on_gradient(self, name: str, weight: Tensor) -> None:
        with without_emulation():
            assert weight.grad is not None
            self._device.meter.tag(local(weight.grad), "gradients")
            if self._is_last and self._waits_in_bucket(name):
                self._bucket[name] = weight.grad.nbytes
                if sum(self._bucket.values()) >= self._bucket_bytes:
                    self._empty_bucket()
            elif self._is_last:
                self._pass_on([name])

    def _waits_in_bucket(self, name: str) -> bool:
        """Not a gradient whose block is about to leave the device, and none that FSDP has added up already."""
        weight = self._weights[name]
        gains = self._device.ranks.count > 1 or (self._recipe.step_in_backward and self._is_batched(name))
        is_leaving = self._recipe.step_in_backward and self._store.is_away(self._stored[name])
        return gains and not is_leaving and local(weight) is weight and weight.nbytes <= self._bucket_bytes / 2

    def _is_batched(self, name: str) -> bool:
        weight = self._weights[name]
        return bool(self._fused and self._fused.is_small(weight) and self._stored[name] is weight)

    def _empty_bucket(self) -> None:
        names, self._bucket = list(self._bucket), {}
        for dtype in dict.fromkeys(self._weights[name].dtype for name in names):
            self._pass_on([name for name in names if self._weights[name].dtype == dtype])

    def _pass_on(self, names: Sequence[str]) -> None:
        """They travel while backward goes on. Several become views of one tensor, so nothing is copied back."""
        together = self._gradient(names[0])
        if len(names) > 1 and self._device.ranks.count > 1:
            weights = [self._weights[name] for name in names]
            together = torch.cat([self._gradient(name).flatten() for name in names])
            self._device.meter.tag(together, "gradients")
            for weight, part in zip(weights, together.split([one.numel() for one in weights]), strict=True):
                weight.grad = part.view(weight.shape)
        self._summing |= dict.fromkeys(names, self._start_sum(together))
        del together
        if self._recipe.step_in_backward:
            self._update_alone(names)

    def _gradient(self, name: str) -> Tensor:
        gradient = self._weights[name].grad
        assert gradient is not None
        return gradient

    def _start_sum(self, gradient: Tensor) -> Callable[[], object]:
        """FSDP has added up the sharded ones already."""
        return self._device.ranks.start_sum(gradient) if local(gradient) is gradient else lambda: None

    def _summed(self, name: str) -> Tensor:
        (self._summing.pop(name, None) or self._start_sum(self._gradient(name)))()
        return self._gradient(name)

    def _measure(self, name: str) -> Tensor:
        gradient = local(whole := self._summed(name))
        if gradient.itemsize == 2 and not self._device.hardware.is_gpu:
            # A CPU makes an fp32 copy to take the norm in fp32.
            pieces = gradient.reshape(-1).split(self._slice_size)
            gradient = torch.stack([torch.linalg.vector_norm(self._gradient_scratch.copy(piece)) for piece in pieces])
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
        if local(whole) is not whole:
            self._device.ranks.sum(norm.square_()).sqrt_()
        self._norms[name] = norm.mul_(self._unscale)
        return self._norms[name]

    def _update_alone(self, names: Sequence[str]) -> None:
        """Without knowing the joint norm."""

        def update(name: str) -> None:
            norm = self._measure(name)
            self._apply(name, self._gradient_scale(norm, norm))

        if self._fused and names:
            for name in names:
                self._summed(name)
            self._update_fused(names, self._shared, have_norms=False)
        else:
            for name in names:
                self._consume(name, functools.partial(update, name))

    def _consume(self, name: str, update: Callable[[], None]) -> None:
        weight, stored, recipe = self._weights[name], self._stored[name], self._recipe
        self._store.bring(stored)
        key = (
            recipe.optimizer,
            recipe.step_in_backward,
            bool(self._fused),
            weight.shape,
            local(weight).shape,
            stored.dtype,
        )
        self._device.repeat(key, update)
        weight.grad = None

    def _share(self, joint_norm: Tensor | float) -> Tensor:
        """For the fused update. Every kind of clipping is by the larger of a gradient's own norm and a least one."""
        least_norm = {"global": joint_norm, "previous": self.previous_norm}.get(self._recipe.clipping, 0.0)
        shared = torch.empty(3, device=self._device.place)
        for place, value in zip(shared, (self._unscale, least_norm, joint_norm), strict=True):
            place.fill_(value)
        return shared

    def _update_fused(self, names: Sequence[str], shared: Tensor, *, have_norms: bool) -> None:
        optimizer = self._fused
        assert optimizer

        def described(name: str) -> fused.Trained:
            norm = self._norms[name] if have_norms else self._norms.setdefault(name, self._norm_of[name])
            seed = seed_for(self._recipe.seed, self.steps, name)
            return fused.Trained(
                self._stored[name].data, self._gradient(name), self._state[name], norm, have_norms, seed
            )

        def update(name: str) -> None:
            if self._is_batched(name):
                optimizer.update_small([described(name)], shared, self.lr)
            else:
                optimizer.update(described(name), shared, self.lr)

        together = {
            name: None for name in names if self._is_batched(name) and not self._store.is_away(self._stored[name])
        }
        optimizer.update_small(list(map(described, together)), shared, self.lr)
        for name in names:
            if name in together:
                self._weights[name].grad = None
            else:
                self._consume(name, functools.partial(update, name))

    def _gradient_scale(self, norm: Tensor, known_norm: Tensor) -> GradientScale:
        """Clips by `norm`, and skips the update unless `known_norm`, of all the gradients at hand, is finite."""
        counts = (known_norm < math.inf).float()
        factor = counts * self._unscale
        if self._recipe.clipping != "off":
            if self._recipe.clipping == "previous":
                norm = norm.clamp(min=self.previous_norm)  # Its own norm still catches a sudden spike.
            factor.div_(norm.add(1e-6).div_(self._recipe.max_grad_norm).clamp_(min=1.0))
        return GradientScale(counts, factor.nan_to_num_(0.0))

    def _apply(self, name: str, scale: GradientScale) -> None:
        weight = self._weights[name]
        assert weight.grad is not None
        ranks, is_sharded = self._device.ranks, local(weight) is not weight
        update = Update(
            local(weight).data,
            local(weight.grad),
            scale,
            state=self._state[name],
            step=self.steps + 1,
            lr=self.lr,
            weight_decay=self._recipe.weight_decay if weight.ndim > 1 else 0.0,
            slice_size=self._slice_size,
            weight_scratch=self._weight_scratch,
            gradient_scratch=self._gradient_scratch,
            rounder=self._rounder if weight.itemsize == 2 else None,
            seed=seed_for(self._recipe.seed, self.steps, name),
            whole_size=weight.numel(),
            codes=None if self._stored[name] is weight else self._stored[name].data,
            across=ranks.sum if is_sharded else lambda tensor: tensor,
        )
        if is_sharded:  # So that each weight meets the noise that it would on one rank.
            update.seed += ranks.index * math.ceil(len(weight) / ranks.count) * weight.shape[1:].numel()
        self._optimizer.apply(update)


def _longest_slice(weights: Iterable[Tensor], slice_size: int) -> int:
    """A slice is never less than a row."""
    return max((min(one.numel(), max(slice_size, one.shape[1:].numel())) for one in weights), default=0)
