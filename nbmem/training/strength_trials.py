"""Turns the model that is in memory into the base plus a share of its change, to try it before it is exported."""

from collections.abc import Sequence
from pathlib import Path

from nbmem.memory.tensor_files import TensorFile
from nbmem.metrics import LITTLE_DRIFT
from nbmem.runs.checkpoints import Checkpoint
from nbmem.techniques.lora import DOWN
from nbmem.training.build import build_frozen_as_asked
from nbmem.training.evaluation import Evaluator
from nbmem.training.general_set import GeneralSet
from nbmem.training.reporter import Reporter
from nbmem.training.strength import Blend
from nbmem.training.trainer import Trainer
from nbmem.training.weights import Weights

STRENGTHS = (0.75, 0.5)


def load_strength(trainer: Trainer, saved: Sequence[Path], strength: float) -> None:
    """Overwrite the trained tensors with those of the `saved` files at this strength, one at a time."""
    network = trainer.family.model.network()
    empty = build_frozen_as_asked(trainer.family, trainer.recipe)
    trained = Weights(network, empty, trainer.recipe, saved)
    blend = Blend(trained, Weights(network, empty, trainer.recipe), strength)
    for name in TensorFile(saved[0]).specs:
        tensor = trainer.engine.tensors[name]
        if name.endswith(DOWN):  # An adapter's change is a product, of which only the other factor is scaled.
            trainer.engine.overwrite(tensor, trained.read(name))
        else:
            trainer.engine.overwrite_from(tensor, blend.stored(name))


def try_strengths(
    trainer: Trainer, evaluator: Evaluator, general: GeneralSet | None, result: Checkpoint | None, reporter: Reporter
) -> None:
    """If the result has learned its task and drifted too, log both at a few strengths. This spoils the weights.

    It reads the base's files and the checkpoint, which on several ranks not every machine may have.
    """
    if not general or not result or trainer.ranks.count > 1 or trainer.engine.in_lockstep:
        return
    judgement = reporter.recall(lambda history: history.judgement_at(result.step).to_dict())
    drift = reporter.recall(lambda history: history.forgetting.get("drift")) or 0.0
    if judgement["outcome"] != "better" or drift < LITTLE_DRIFT:
        return
    metric = judgement["metric"]
    at_full_strength = reporter.recall(lambda history: history.scores[result.step][metric])

    def score() -> None:
        rows = [{"strength": 1.0, "scores": {metric: at_full_strength, "drift": drift}}]
        for strength in STRENGTHS:
            load_strength(trainer, result.result_files, strength)
            scores = {metric: evaluator.score_quietly()[metric], "drift": general.drift(trainer)}
            rows.append({"strength": strength, "scores": scores})
        reporter.log("strengths", rows=rows)

    evaluator.rescore_if_time("Trying a share of the change", result.step, len(STRENGTHS), score)
