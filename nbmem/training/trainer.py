"""The model in memory, and the one training step that serves every family on every device.

The forecast runs this same step on tensors that hold no data.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.memory.device import Device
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
from nbmem.training.validation import Validation, validate

Loss = Callable[[Tensors], tuple[Tensor, Tensor]]  # Gives the sum and the count of a batch that is on the device.


class _ResidentEncoder(NamedTuple):
    """An encoder whose outputs are not cached. It stays on the device, and runs at every step."""

    encoder: Encoder
    module: nn.Module
    engine: Engine


class Trainer(ExitStack):
    """Loads a model and its resident encoders onto the device. Leaving the context frees them.

    `model` has no weights yet. They come from the `saved` files where those have them, and else from the base. Without
    `trains` there is no optimizer.
    """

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
        self.family = family
        self.model = model
        self.recipe = plan.recipe
        self.collator = collator
        self.device = device.place
        self.batch_size = plan.recipe.micro_batch_size
        self.ranks = device.ranks
        self.next_batch: Callable[[], Tensors | None] = lambda: None  # Gives it, if it has been loaded by now.
        self._device = device

        read = reader(family.model.network(), model, self.recipe, device, saved)
        self.engine = build_model(lay_out(family, model, self.recipe), plan, device, read, trains=trains)
        self.dtype = self.engine.precision.dtype
        self.callback(self.engine.unload)
        self.callback(self.engine.close)
        try:
            self._encoders = self._load_resident_encoders()
        except BaseException:
            self.close()  # The context is never entered, and a second try needs the memory back.
            raise

        norms = [module for module in model.modules() if isinstance(module, BatchNorm) and module.affine]
        self._norm_statistics = [buffer for norm in norms for buffer in norm.buffers()]
        # A frozen encoder runs without dropout, as when its outputs are cached. A frozen norm keeps its statistics.
        self._always_in_eval_mode = [one.module for one in self._encoders.values() if is_frozen(one.encoder, model)]
        self._always_in_eval_mode += [norm for norm in norms if not norm.weight.requires_grad]
        self._set_training()

    def _load_resident_encoders(self) -> dict[int, _ResidentEncoder]:
        """Return the encoders that are not cached, by their index among the task's."""
        resident = {}
        cached = cached_encoders(self.family, self.model, self.recipe)
        for index, encoder in enumerate(self.family.task.encoders()):
            if cached[index]:
                continue
            if isinstance(encoder.part, str):
                module, engine = self.model.get_submodule(encoder.part), self.engine
            else:
                network = frozen_network(self.family, encoder.part, self.recipe, self._device)
                module, engine = self.enter_context(network)
            resident[index] = _ResidentEncoder(encoder, module, engine)
        return resident

    @property
    def runs_unshared_work(self) -> bool:
        """Whether this rank runs the model for work that is done only once. With shards, every rank has to."""
        return self.ranks.is_main or self.engine.in_lockstep

    # Training.

    def train_step(self, step: int, batch: Tensors, lr: float, *, is_filler: bool = False) -> Tensor:
        """Update the weights on this rank's share of a batch, and return the mean loss of the whole batch."""
        seed = seed_for(self.recipe.seed, "step", step)
        return self._update(batch, functools.partial(self.loss, seed=seed), seed, lr, is_filler)

    def replay_step(
        self, step: int, batch: Tensors, lr: float, *, weight: float = 1, is_filler: bool = False
    ) -> Tensor:
        """Do the same for general rows that follow the step. Their loss is `weight` times their KL from the base."""

        def loss(on_device: Tensors) -> tuple[Tensor, Tensor]:
            assert self.family.replay
            loss_sum, count = self.family.replay.loss(self.model, on_device)
            return weight * loss_sum, count

        with self.engine.updater.replaying():
            return self._update(batch, loss, seed_for(self.recipe.seed, "replay", step), lr, is_filler)

    def _update(self, batch: Tensors, loss: Loss, seed: int, lr: float, is_filler: bool) -> Tensor:
        """Take one update against a loss, and return that loss's mean.

        All ranks must run the same number of forward and backward passes. So a rank with fewer micro-batches repeats
        some, and multiplies their loss by zero. With `is_filler`, it does that to all of them.
        """
        updater = self.engine.updater
        ranks = self.ranks
        self._seed_dropout(seed)
        updater.lr = lr

        micro_batches = split(self.collator.padded_alike(batch, ranks), self.batch_size)
        passes = max(ranks.gather(len(micro_batches)))
        totals = torch.zeros(2, device=self.device)  # The loss's sum and its count, over all ranks so far.
        for index in range(passes):
            micro_batch = micro_batches[index % len(micro_batches)]
            with self.engine.forward_pass():
                loss_sum, count = self.engine.run(functools.partial(self._loss_of_host_batch, loss, micro_batch))
            if is_filler or index >= len(micro_batches):
                loss_sum = loss_sum * 0
                count = count * 0
            totals += ranks.sum(torch.stack([loss_sum.detach(), count.to(loss_sum)]))

            # The gradients are those of the sum divided by the whole batch's count, which is known only at the last
            # micro-batch. Until then a guess keeps them in range, and the updater corrects for it at the end.
            if index == 0:
                guessed_count = totals[1].clamp(min=1) * passes
            updater.backward(
                loss_sum / guessed_count, last=index == passes - 1, correction=guessed_count / totals[1].clamp(min=1)
            )
        self._upload_next_batch()  # The host is ahead of the GPU here, so the copy runs beside the backward pass.
        updater.step()
        self.engine.store.settle()
        for buffer in self._norm_statistics:
            ranks.broadcast_tensor(buffer)
        return totals[0] / totals[1].clamp(min=1)

    def _upload_next_batch(self) -> None:
        """Start copying the next step's first micro-batch. Real ranks pad theirs anew, so it would not be found."""
        batch = self.next_batch()
        if batch and not self.ranks.are_real:
            self._device.upload_early(split(batch, self.batch_size)[0].values())

    def _seed_dropout(self, seed: int) -> None:
        rank = self.ranks.index
        torch.manual_seed(seed_for(seed, rank) if rank else seed)  # Each rank has its own dropout masks.
        if self._device.is_cuda:
            torch.default_generator.manual_seed(seed)  # LayerDrop draws on the host, and ranks must skip alike.

    def _loss_of_host_batch(self, loss: Loss, host_batch: Tensors) -> tuple[Tensor, Tensor]:
        return loss(self.on_device(host_batch))

    def loss(self, batch: Tensors, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Return the task's loss on a batch that is on the device, as a sum and a count."""
        return self.family.task.loss(self.model, batch, self.dtype, random.Random(seed))

    def on_device(self, host_batch: Tensors) -> Tensors:
        """Upload a batch, and run the resident encoders on the inputs that `loader.for_encoder` named for them."""
        upload = self._device.upload
        batch = {name: upload(tensor) for name, tensor in host_batch.items() if "/" not in name}
        for index, (encoder, module, engine) in self._encoders.items():
            prefix = f"{index}/"
            names = [name for name in host_batch if name.startswith(prefix)]
            if names:
                inputs = {name.removeprefix(prefix): upload(host_batch[name]) for name in names}
                with self._device.autocast(engine.precision.autocast_dtype):
                    batch |= encoder.run(module, inputs, engine.precision.dtype)
        return batch

    def _set_training(self) -> None:
        self.model.train(self.family.task.uses_dropout)
        for module in self._always_in_eval_mode:
            module.eval()

    # Validation and samples.

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in eval mode, without gradients. Inside, the trainer serves as a `LoadedModel`."""
        self.model.eval()
        try:
            with torch.no_grad(), self.engine.forward_pass(), self.engine.gathered():
                yield
        finally:
            self.engine.store.settle()
            self._set_training()

    def validate(self, examples: Sequence[Example], *, scored: bool, progress: Progress) -> Validation:
        """Return the mean loss on these examples, and with `scored` the task's other metrics too."""
        return validate(self, examples, answered=None if scored else 0, progress=progress, ranks=self.ranks)

    def batch(self, examples: Sequence[Example]) -> Tensors:
        """Return these examples as a batch on the device, encoded, and with the same noise at every call."""
        return self.on_device(self.collator.for_validation(examples))

    @contextlib.contextmanager
    def load_network(self, network: NetworkSpec | str) -> Iterator[nn.Module]:
        """Hold another network, such as a VAE's decoder, on the device for as long as the context lasts.

        A name stands for that part of the trained network, with the base's weights: one that is otherwise not loaded.
        """
        self.engine.store.settle()
        with frozen_network(self.family, network, self.recipe, self._device) as (module, engine), engine.forward_pass():
            yield module
