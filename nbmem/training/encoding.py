"""Runs each frozen encoder over the examples that its cache lacks, one encoder at a time."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn

from nbmem.data.examples import Example
from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host
from nbmem.models.family import Encoder, Family, Tensors
from nbmem.recipe import Recipe
from nbmem.techniques.encoder_cache import EncoderCache
from nbmem.training.build import frozen_network
from nbmem.training.engines.whole import Engine
from nbmem.training.loader import applies

Progress = Callable[[str, int, int], None]  # What is being done, how much of it is, and how much there is.


def encode_one(encoder: Encoder, module: nn.Module, engine: Engine, inputs: Tensors) -> Tensors:
    """One example at a time, so that an entry does not depend on its neighbours."""
    with torch.no_grad(), engine.forward_pass():
        batch = {name: engine.device.upload(tensor)[None] for name, tensor in inputs.items()}
        return {name: tensor[0] for name, tensor in encoder.run(module, batch, engine.precision.dtype).items()}


def fill_cache(
    family: Family, encoder: Encoder, examples: Sequence[Example], recipe: Recipe, device: Device, progress: Progress
) -> EncoderCache:
    """Ranks split the work. Machines that do not share their cache then each make up what they lack."""
    cache, ranks = EncoderCache(_fingerprint(family, encoder, recipe), encoder.reads), device.ranks
    entries = list({cache.path(example): example for example in examples if applies(encoder, example)}.items())
    report = functools.partial(progress, "Encoding the data")
    for index, count in dict.fromkeys([(ranks.index, ranks.count), (ranks.local_index, ranks.local_count)]):
        missing = [example for path, example in entries[index::count] if not cache.holds(path)]
        with contextlib.ExitStack() as stack:
            if missing:
                module, engine = stack.enter_context(frozen_network(family, encoder.part, recipe, device))
            for example in ranks.in_rounds(missing, report):
                with on_host():
                    inputs = encoder.inputs(example)
                outputs = encode_one(encoder, module, engine, inputs)
                with on_host():
                    cache.write(example, {name: device.download(tensor) for name, tensor in outputs.items()})
                del outputs
        ranks.wait()
    return cache


def _fingerprint(family: Family, encoder: Encoder, recipe: Recipe) -> tuple:
    part, path = (family.network(), encoder.part) if isinstance(encoder.part, str) else (encoder.part, "")
    files = [] if recipe.random_weights else [file.resolve() for file in part.weight_files()]
    # A downloaded file is named by its hash. Any other may have been replaced under the same name.
    weights = [(file.name, file.stat().st_size, family.source.folder and file.stat().st_mtime_ns) for file in files]
    model = family.source.hub_id or str(family.source.folder or family.source.name)
    precision = recipe.arithmetic, recipe.fp32_layers
    return model, part.name, path, weights or recipe.seed, encoder.settings, precision
