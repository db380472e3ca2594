"""Exporting a run's result when it ends, in the formats that its disk has room for."""

from nbmem.models.family import Family
from nbmem.recipe import Recipe
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.record import require_own_export
from nbmem.training.export import export
from nbmem.training.reporter import Reporter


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
