"""The one training step, for every family and on every device, and the model as scores and samples borrow it."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nbmem.data.examples import Example
from nbmem.memory.device import Device
from nbmem.models.family import Encoder, Family, Part, Tensors
from nbmem.seeds import seed_for
from nbmem.training.encoding import Progress
from nbmem.training.engine import Engine
from nbmem.training.feed import Feed, split
from nbmem.training.networks import cached_encoders, frozen_network, is_frozen, lay_out, reader
from nbmem.training.plan import Plan


class Workbench(ExitStack):
    """Loads `model`, which is empty so far, and the encoders that stay resident. Leaving it frees them."""

    def __init__(
        self,
        family: Family,
        model: nn.Module,
        plan: Plan,
        device: Device,
        feed: Feed,
        *,
        saved: Sequence[Path] = (),
        trains: bool = True,
    ) -> None:
        super().__init__()
        self.family, self.model, self.recipe, self.feed = family, model, plan.recipe, feed
        self._device, self.device, self.batch_size = device, device.place, int(plan.recipe.micro_batch_size)
        read = reader(family.network(), model, self.recipe, device, saved)
        self.engine = Engine(lay_out(family, model, self.recipe), plan, device, read, trains=trains)
        self.dtype = self.engine.precision.dtype
        self.callback(self.engine.unload)
        self.callback(self.engine.close)
        self._encoders: dict[int, tuple[Encoder, nn.Module, Engine]] = {}
        cached = cached_encoders(family, model, self.recipe)
        for index, encoder in enumerate(family.encoders()):
            if cached[index]:
                continue
            if isinstance(encoder.part, str):
                self._encoders[index] = encoder, model.get_submodule(encoder.part), self.engine
            else:
                network = frozen_network(family, encoder.part, self.recipe, device)
                self._encoders[index] = encoder, *self.enter_context(network)
        self._frozen = [module for encoder, module, _ in self._encoders.values() if is_frozen(encoder, model)]
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.affine]
        self._frozen += [norm for norm in norms if not norm.weight.requires_grad]  # Their statistics stay too.
        self._set_training()

    def train_step(self, step: int, batch: Tensors, lr: float) -> Tensor:
        """Returns the batch's mean loss."""
        updater, seed = self.engine.updater, seed_for(self.recipe.seed, "step", step)
        torch.manual_seed(seed)
        updater.lr = lr
        pieces = split(batch, self.batch_size)
        total, count = torch.zeros(2, device=self.device)
        for index, piece in enumerate(pieces):
            with self.engine.forward_pass():
                piece_sum, piece_count = self.loss(self.on_device(piece), seed)
            total, count = total + piece_sum.detach(), count + piece_count
            # The batch's count is known only at its last piece. A guess keeps the gradients in range until then.
            if index == 0:
                guess = count.clamp(min=1) * len(pieces)
            correction = guess / count.clamp(min=1)
            updater.backward(piece_sum / guess, last=index == len(pieces) - 1, correction=correction)
        updater.step()
        self.engine.store.settle()
        return total / count.clamp(min=1)

    def loss(self, batch: Tensors, seed: int = 0) -> tuple[Tensor, Tensor]:
        return self.family.loss(self.model, batch, self.dtype, random.Random(seed))

    def on_device(self, host_batch: Tensors) -> Tensors:
        """The batch on the device, and through the resident encoders."""
        batch = {name: self._device.upload(tensor) for name, tensor in host_batch.items() if "/" not in name}
        for index, (encoder, module, engine) in self._encoders.items():
            names = [name for name in host_batch if name.startswith(f"{index}/")]
            if inputs := {name.partition("/")[2]: self._device.upload(host_batch[name]) for name in names}:
                with self._device.autocast(engine.precision.autocast_dtype):
                    batch |= encoder.run(module, inputs, engine.precision.dtype)
        return batch

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            with torch.no_grad(), self.engine.forward_pass():
                yield
        finally:
            self.engine.store.settle()
            self._set_training()

    def validate(self, examples: Sequence[Example], *, scored: bool, progress: Progress) -> dict[str, float]:
        total, count, answers, met = 0.0, 0.0, [], []
        groups = self.family.validation_batches(examples, int(self.recipe.batch_size))
        with self.evaluating():
            for done, group in enumerate(groups):
                progress("Scoring on the validation data", done, len(groups))
                met += group
                for piece in split(self.feed.for_validation(group), self.batch_size):
                    batch = self.on_device(piece)
                    piece_sum, piece_count = map(float, self.loss(batch))
                    total, count = total + piece_sum, count + piece_count
                    answers += self.family.predict(self, batch) if scored else []
                    del batch
        return {"loss": total / max(count, 1)} | (self.family.scores(answers, met) if scored else {})

    def batch(self, examples: Sequence[Example]) -> Tensors:
        return self.on_device(self.feed.for_validation(examples))

    @contextlib.contextmanager
    def borrow(self, part: Part) -> Iterator[nn.Module]:
        self.engine.store.settle()
        with frozen_network(self.family, part, self.recipe, self._device) as (module, engine), engine.forward_pass():
            yield module

    def _set_training(self) -> None:
        self.model.train()
        for module in self._frozen:
            module.eval()  # Without dropout, as when its outputs are cached.
