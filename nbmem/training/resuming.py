"""Loading a run's checkpoints back into training. With several ranks, all of them make the same calls."""

from collections.abc import Callable, Sequence
from pathlib import Path

from nbmem.errors import InputError
from nbmem.memory.tensor_files import TensorFile
from nbmem.memory.torch_compat import on_host
from nbmem.memory.weight_files import open_weights
from nbmem.models.family import Family, load_family
from nbmem.recipe import Recipe
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import AVERAGE, BEST, OPTIMIZER, Checkpoint
from nbmem.techniques.ema import Ema
from nbmem.training import delta
from nbmem.training.engines.whole import Engine
from nbmem.training.reporter import Reporter


def find_checkpoint(reporter: Reporter) -> Checkpoint | None:
    """Return the checkpoint that the run goes on from, or None for a new run. The main rank chooses it for all."""
    run = reporter.folder
    ranks = reporter.device.ranks
    if ranks.is_main:
        checkpoint = checkpoints.last_good(run.saves, reporter.notify)
        ranks.broadcast(checkpoint.step if checkpoint else 0)
        if not checkpoints.verified(run.saves / BEST):
            # A kill left it half written. The validation that produced it is about to be repeated.
            checkpoints.delete(run.saves / BEST)
        return checkpoint

    step = ranks.broadcast(0)
    if not step:
        return None
    checkpoint = checkpoints.verified(checkpoints.step_folder(run.saves, step))
    if not checkpoint:
        raise InputError(f"This machine lacks the checkpoint of step {step}. Share {run.path} with it.")
    return checkpoint


def weights_to_load(
    checkpoint: Checkpoint | None, family: Family, recipe: Recipe, storage: StoragePlan, reporter: Reporter
) -> list[Path]:
    """Return the files whose tensors take the place of the base model's. An empty list means the base as it is."""
    if checkpoint:
        return [checkpoint.weights_file]
    if not storage.deletes_download:
        return []
    # These weights will be deleted, so they go into the run's folder: nbmem never deletes from the user's Hub cache.
    reporter.progress("Getting the model")
    return load_family(recipe, reporter.folder.downloads, pin=family.pin()).model.network().weight_files()


def restore_state(
    checkpoint: Checkpoint, engine: Engine, average: Ema | None, open_base: Callable[[], delta.Base], reporter: Reporter
) -> None:
    """Load the optimizer's state and the moving average. The weights themselves are loaded with the model."""
    engine.load_state(TensorFile(checkpoint.folder / OPTIMIZER).read, checkpoint.manifest["optimizer"])
    if average:
        _restore_average(checkpoint, average, open_base)
    if checkpoint.is_delta:
        reporter.notify(
            f"The checkpoint of step {checkpoint.step:,} is a quantized delta. So this resume is close, and not exact."
        )


def _restore_average(checkpoint: Checkpoint, average: Ema, open_base: Callable[[], delta.Base]) -> None:
    file = TensorFile(checkpoint.folder / AVERAGE)
    merged = open_base().merged(file) if checkpoint.is_delta else {}
    with on_host():
        for name, weight in average.weights.items():
            if name in merged:
                _, read = merged[name]
                weight.copy_(read())
            else:
                weight.copy_(file.read(name))


def load_best(engine: Engine, reporter: Reporter) -> Checkpoint | None:
    """Load the best checkpoint's weights into the model, and return it. Return None if the last one is the best."""
    folder = reporter.folder.saves / BEST
    ranks = reporter.device.ranks
    # The main rank answers first, because it may only just have written or deleted the folder.
    is_on_main_rank = ranks.broadcast(checkpoints.exists(folder))
    if not all(ranks.gather(is_on_main_rank and checkpoints.exists(folder))):
        return None
    best = Checkpoint.open(folder)
    load_weights(engine, [best.weights_file])
    return best


def load_weights(engine: Engine, files: Sequence[Path]) -> None:
    """Overwrite the model's weights with those in a full checkpoint's files, a slice at a time."""
    for file in files:
        for name, stored in open_weights(file).items():
            engine.overwrite_from(engine.tensors[name], stored)
