"""Choosing a run's result when it ends, and exporting it in the formats that its disk has room for."""

from nbmem.models.family import Family
from nbmem.recipe import Recipe
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.history import History
from nbmem.runs.record import require_own_export
from nbmem.training import resuming
from nbmem.training.engines.whole import Engine
from nbmem.training.evaluation import Evaluator
from nbmem.training.export import export
from nbmem.training.reporter import Reporter
from nbmem.training.validation import Validation


def fall_back_to_best(
    engine: Engine, evaluator: Evaluator, reporter: Reporter, last_step: int
) -> tuple[Checkpoint, Validation] | None:
    """If validation can tell that the last weights are worse than the best checkpoint's, load and score those.

    Return None if the last weights stay, and the model then holds them. They must have been validated already.
    """
    saves = reporter.folder.saves
    best_step = reporter.device.ranks.broadcast(checkpoints.best_step(saves))
    if not best_step or not reporter.recall(lambda history: history.is_worse(last_step, best_step)):
        return None
    best = resuming.load_best(engine, reporter)
    if not best:
        return None
    validation = evaluator.validate(scored=True)
    evaluator.report(validation, best_step, with_answers=True)

    # A model that grows sure of itself pays more for each mistake, so its loss may rise while it makes fewer.
    last = Checkpoint.open(checkpoints.step_folder(saves, last_step))
    if reporter.recall(lambda history: _outcome(history, best_step, last_step)) == "better" and not last.is_delta:
        resuming.load_weights(engine, last.result_files)
        return None
    reporter.log("result", step=best_step)
    reporter.notify(
        f"The result is of step {best_step:,}, the best checkpoint: by step {last_step:,} the validation loss had "
        "clearly risen."
    )
    return best, validation


def _outcome(history: History, earlier_step: int, later_step: int) -> str | None:
    judgement = history.compare(earlier_step, later_step)
    return judgement.outcome if judgement else None


def export_result(
    family: Family, recipe: Recipe, storage: StoragePlan, result: Checkpoint | None, last_step: int, reporter: Reporter
) -> None:
    """Export `result`, which is the last checkpoint or the best. Every rank calls this, and the main rank writes."""
    run = reporter.folder
    reporter.begin("Exporting")
    if result and reporter.device.ranks.is_main:
        if storage.prunes_before_export:
            checkpoints.make_room(run.saves, keep_step=last_step)
        for format in storage.result_formats(is_lora=bool(recipe.lora)):
            target = run.export_path(format)
            require_own_export(run, target)
            if format == "delta":
                # One file has no manifest beside it, so this event is what marks it as nbmem's own.
                run.log("export", file=target.name, step=result.step)
            export(family, recipe, result.result_files, target, format, result.step)
    reporter.log("memory", phase="exporting", **reporter.measure())
