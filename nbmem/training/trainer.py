"""The one training step, for every family and on every device, and the model as validation and samples borrow it."""

import contextlib
import functools
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.memory.device import Device
from nbmem.memory.process_group import ALONE
from nbmem.memory.torch_compat import BatchNorm
from nbmem.models.family import Family
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.task import Encoder
from nbmem.run_plan import Plan
from nbmem.seeds import seed_for
from nbmem.training.build import build_model, cached_encoders, frozen_network, is_frozen, lay_out, reader
from nbmem.training.encoding import Progress
from nbmem.training.engines.whole import Engine
from nbmem.training.loader import Collator, split


class Validation(NamedTuple):
    scores: dict[str, float]  # The loss, and the family's own metrics if they were asked for.
    answers: list[tuple[Example, str]]  # That those metrics are made from.
    answering_s: float


class Trainer(ExitStack):
    """Loads `model`, which is empty so far, and the encoders that stay resident. Leaving it frees them."""

    def __init__(
        self,
        family: Family,
        model: nn.Module,
        plan: Plan,
        device: Device,
        collator: Collator,
        *,
        saved: Sequence[Path] = (),
        trains: bool = True,
    ) -> None:
        super().__init__()
        self.family, self.model, self.recipe, self.collator = family, model, plan.recipe, collator
        self._device, self.device, self.batch_size = device, device.place, plan.recipe.micro_batch_size
        read = reader(family.model.network(), model, self.recipe, device, saved)
        self.engine = build_model(lay_out(family, model, self.recipe), plan, device, read, trains=trains)
        self.dtype = self.engine.precision.dtype
        self.callback(self.engine.unload)
        self.callback(self.engine.close)
        self._encoders: dict[int, tuple[Encoder, nn.Module, Engine]] = {}
        cached = cached_encoders(family, model, self.recipe)
        for index, encoder in enumerate(family.task.encoders()):
            if cached[index]:
                continue
            if isinstance(encoder.part, str):
                self._encoders[index] = encoder, model.get_submodule(encoder.part), self.engine
            else:
                network = frozen_network(family, encoder.part, self.recipe, device)
                self._encoders[index] = encoder, *self.enter_context(network)
        self._frozen = [module for encoder, module, _ in self._encoders.values() if is_frozen(encoder, model)]
        norms = [module for module in model.modules() if isinstance(module, BatchNorm) and module.affine]
        self._statistics = [buffer for norm in norms for buffer in norm.buffers()]
        self._frozen += [norm for norm in norms if not norm.weight.requires_grad]  # Their statistics stay too.
        self._set_training()

    def train_step(self, step: int, batch: Tensors, lr: float, *, is_filler: bool = False) -> Tensor:
        """Takes this rank's share of the batch, and returns the mean loss of all of it.

        Ranks pass through the model together, so one that runs out of examples repeats some that count for nothing.
        """
        updater, ranks, seed = self.engine.updater, self._device.ranks, seed_for(self.recipe.seed, "step", step)
        torch.manual_seed(seed_for(seed, ranks.index) if ranks.index else seed)  # Each rank has its own dropout masks.
        if self._device.is_cuda:
            torch.default_generator.manual_seed(seed)  # LayerDrop draws on the host, and ranks must skip alike.
        updater.lr = lr
        pieces = split(self.collator.padded_alike(batch, ranks), self.batch_size)
        passes, totals = max(ranks.gather(len(pieces))), torch.zeros(2, device=self.device)
        for index in range(passes):
            with self.engine.forward_pass():
                piece_sum, count = self.engine.run(functools.partial(self._pass, pieces[index % len(pieces)], seed))
            if is_filler or index >= len(pieces):
                piece_sum, count = piece_sum * 0, count * 0
            totals += ranks.sum(torch.stack([piece_sum.detach(), count.to(piece_sum)]))
            # The batch's count is known only at its last piece. A guess keeps the gradients in range until then.
            if index == 0:
                guess = totals[1].clamp(min=1) * passes
            updater.backward(piece_sum / guess, last=index == passes - 1, correction=guess / totals[1].clamp(min=1))
        updater.step()
        self.engine.store.settle()
        for buffer in self._statistics:
            ranks.broadcast_tensor(buffer)
        return totals[0] / totals[1].clamp(min=1)

    def _pass(self, host_batch: Tensors, seed: int) -> tuple[Tensor, Tensor]:
        return self.loss(self.on_device(host_batch), seed)

    def loss(self, batch: Tensors, seed: int = 0) -> tuple[Tensor, Tensor]:
        return self.family.task.loss(self.model, batch, self.dtype, random.Random(seed))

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
            with torch.no_grad(), self.engine.forward_pass(), self.engine.gathered():
                yield
        finally:
            self.engine.store.settle()
            self._set_training()

    def validate(self, examples: Sequence[Example], *, scored: bool, progress: Progress) -> Validation:
        ranks = ALONE if self.engine.in_lockstep else self._device.ranks
        total, count, answering_s, answers = 0.0, 0.0, 0.0, []
        # Grouped as one process would, because padding leaks into some models' outputs.
        groups = self.family.task.validation_batches(examples, self.recipe.batch_size)
        shares = [groups[index :: ranks.count] for index in range(ranks.count)]
        with self.evaluating():
            report = functools.partial(progress, "Validating")
            for group in ranks.in_rounds(shares[ranks.index], report):
                for piece in split(self.collator.for_validation(group), self.batch_size):
                    batch = self.on_device(piece)
                    piece_sum, piece_count = map(float, self.loss(batch))
                    total, count = total + piece_sum, count + piece_count
                    started_s = time.monotonic()
                    answers += self.family.task.predict(self, batch) if scored else []
                    answering_s += time.monotonic() - started_s
                    del batch
        totals, counts, answers_by_rank = zip(*ranks.gather([total, count, answers]), strict=True)
        met = [example for groups in shares for group in groups for example in group]
        answers = [one for some in answers_by_rank for one in some]
        scores = {"loss": sum(totals) / max(sum(counts), 1)} | (self.family.task.scores(answers, met) if scored else {})
        return Validation(scores, list(zip(met, answers, strict=False)), answering_s)

    def batch(self, examples: Sequence[Example]) -> Tensors:
        return self.on_device(self.collator.for_validation(examples))

    @contextlib.contextmanager
    def load_network(self, part: NetworkSpec) -> Iterator[nn.Module]:
        self.engine.store.settle()
        with frozen_network(self.family, part, self.recipe, self._device) as (module, engine), engine.forward_pass():
            yield module

    def _set_training(self) -> None:
        self.model.train()
        for module in self._frozen:
            module.eval()  # Without dropout, as when its outputs are cached.
