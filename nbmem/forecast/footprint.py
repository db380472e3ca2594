"""The sizes that follow from a model's weights alone, and so need no trace.

The trace gives the peak of a step. But checkpoints, exports and the traffic between ranks are no part of a traced step,
and the planner wants a cheap lower bound before it pays for a trace. Those formulas stand here. They all start from
`held_bytes`, which reads the same specs that the techniques allocate by, so they cannot drift from the trace.
"""

import math
from dataclasses import dataclass

from torch import nn

from nbmem.memory.tensor_files import SLICE_BYTES, spec_bytes
from nbmem.models.family import Family
from nbmem.models.source import Source
from nbmem.recipe import Recipe, examples_per_rank
from nbmem.techniques import row_updates
from nbmem.techniques.apply import held_bytes
from nbmem.techniques.ema import Ema
from nbmem.training.build import lay_out
from nbmem.training.checkpoint import changed_by_training
from nbmem.training.delta import stored_specs
from nbmem.training.weights import stored_tensors


@dataclass(frozen=True)
class Footprint:
    """The sizes of one model under one precision, optimizer and `train`, with nothing offloaded or sharded."""

    weight_bytes: int
    optimizer_bytes: int
    table_state_bytes: int  # The optimizer state of the tables in host RAM, which `optimizer_bytes` leaves out.
    gradient_bytes: int  # Of all trained weights together.
    largest_gradient_bytes: int
    ema_bytes: int  # The moving average of the weights, which is kept in host RAM.
    table_bytes: int  # The tables that are kept in host RAM, with their optimizer state and gradients.
    result_bytes: int  # The trained weights alone, as a file holds them.
    delta_bytes: int  # Their change from the base, in 4 bits.
    blocks: int
    largest_trained: int  # The parameters of the largest trained weight, host tables apart.
    largest_trained_in_blocks: int
    largest_block_bytes: int  # With its optimizer state.
    gathered_parameters: int  # Those outside the blocks, and those of the largest block: what ZeRO 3 needs at once.

    @classmethod
    def of(cls, family: Family, model: nn.Module, recipe: Recipe) -> "Footprint":
        """Work out the sizes for a model that is frozen as the recipe asks. Raise if a setting would do nothing."""
        layout = lay_out(family, model, recipe)
        layout.check(recipe)
        held = held_bytes(layout, recipe)
        precision = layout.precision(recipe)
        tables = {table.weight for table in family.model.host_tables(model)}
        trained = {weight for weight in held if weight.requires_grad} - tables
        trained_in_blocks = trained & {weight for block in layout.blocks for weight in block.parameters()}
        gradients_bytes = [weight.numel() * precision.of(weight).itemsize for weight in trained]
        table_state_bytes = sum(map(row_updates.state_bytes, tables))
        table_bytes = table_state_bytes + sum(map(row_updates.gradient_bytes, tables))
        table_bytes += sum(weight.numel() * precision.of(weight).itemsize for weight in tables)
        blocks_bytes = [sum(sum(held[weight]) for weight in block.parameters()) for block in layout.blocks]
        blocks_parameters = [_count_parameters(block) for block in family.model.blocks(model)]
        outside_parameters = _count_parameters(model) - sum(blocks_parameters)

        result_specs = {}
        for name, tensor in changed_by_training(stored_tensors(model)).items():
            dtype = precision.of(tensor) if tensor in held else tensor.dtype  # A buffer keeps its own.
            result_specs[name] = (dtype, tensor.shape)

        return cls(
            weight_bytes=sum(one.weight_bytes for one in held.values()),
            optimizer_bytes=sum(one.optimizer_bytes for one in held.values()),
            table_state_bytes=table_state_bytes,
            gradient_bytes=sum(gradients_bytes),
            largest_gradient_bytes=max(gradients_bytes, default=0),
            ema_bytes=Ema.host_bytes(list(model.parameters())) if recipe.ema else 0,
            table_bytes=table_bytes,
            result_bytes=sum(map(spec_bytes, result_specs.values())),
            delta_bytes=sum(map(spec_bytes, stored_specs(result_specs).values())),
            blocks=len(layout.blocks),
            largest_trained=max((weight.numel() for weight in trained), default=0),
            largest_trained_in_blocks=max((weight.numel() for weight in trained_in_blocks), default=0),
            largest_block_bytes=max(blocks_bytes, default=0),
            gathered_parameters=outside_parameters + max(blocks_parameters, default=0),
        )

    @property
    def resting_bytes(self) -> int:
        """Return what the GPU holds between steps."""
        return self.weight_bytes + self.optimizer_bytes

    @property
    def host_bytes(self) -> int:
        """Return what host RAM holds for the whole run, with nothing offloaded."""
        return self.ema_bytes + self.table_bytes

    @property
    def save_bytes(self) -> int:
        """Return the size of a full checkpoint."""
        return self.result_bytes + self.ema_bytes + self.optimizer_bytes + self.table_state_bytes

    @property
    def delta_save_bytes(self) -> int:
        """Return the size of a checkpoint that holds the weights, and their moving average, as deltas."""
        deltas = 2 if self.ema_bytes else 1
        return deltas * self.delta_bytes + self.optimizer_bytes + self.table_state_bytes

    def least_peak_bytes(self, recipe: Recipe) -> int:
        """Return a lower bound on one rank's peak with nothing offloaded: all but the activations."""
        if recipe.deepspeed_config:  # It may offload any of these.
            return 0
        size_bytes = self.resting_bytes
        if not recipe.step_in_backward or micro_batches_per_step(recipe) > 1:
            size_bytes += self.gradient_bytes
        else:
            size_bytes += self.largest_gradient_bytes
        is_sharded = recipe.engine != "ddp"
        return size_bytes // recipe.gpus if is_sharded else size_bytes

    def sent_bytes(self, recipe: Recipe) -> int:
        """Return what each rank sends to the others in one step.

        To gather a tensor, or to reduce it into shards, each of n ranks sends (n - 1) / n of it. An all-reduce is both.
        """
        micro_batches = micro_batches_per_step(recipe)
        if recipe.engine in ("fsdp", "zero3"):  # Weights are gathered for forward, and again for backward.
            size_bytes = micro_batches * (2 * self.weight_bytes + self.gradient_bytes)
        elif recipe.engine == "zero2":  # Every micro-batch is reduced, and the updated weights are gathered once.
            size_bytes = (micro_batches + 1) * self.gradient_bytes
        else:
            size_bytes = 2 * self.gradient_bytes
        return size_bytes * (recipe.gpus - 1) // recipe.gpus


def reading_bytes(source: Source, whole_bytes: int) -> int:
    """Return the host RAM that loading one of a model's tensors takes, if reading it whole would take `whole_bytes`.

    A large tensor comes in slices. At worst the host holds a slice, the previous slice, and an upcast copy of twice
    the size: four slices in all.
    """
    if source.file:  # A single file's tensors are converted first, and that needs them whole.
        return whole_bytes
    return min(whole_bytes, 4 * SLICE_BYTES)


def micro_batches_per_step(recipe: Recipe) -> int:
    """Return how many forward and backward passes each rank makes in one step."""
    return math.ceil(examples_per_rank(recipe) / int(recipe.micro_batch_size))


def _count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
