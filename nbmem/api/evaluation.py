"""The base model and a run's result side by side, on examples and by metrics of the user's choice.

The worker returns each example's loss and outputs. The metrics are made from those here, in the user's own process,
because a function that was defined in a notebook exists nowhere else.
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbmem.errors import InputError, suggest
from nbmem.metrics import METRICS, Metric, Tallies, tally_outputs
from nbmem.runs.folder import Sample
from nbmem.runs.record import side_by_side
from nbmem.ui.evaluation import evaluation_html, evaluation_text
from nbmem.verdict import Judgement, judge

# A metric's name, or a function of a label and an output.
MetricLike = str | Callable[[str, str], float]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `Run.evaluate` found. It shows itself as text in a terminal, and as tables in a notebook."""

    judgement: Judgement  # By the first metric.
    examples: int
    before: dict[str, float | None]  # The base model's metrics. None stands for NaN or infinity.
    after: dict[str, float | None]  # The result's.
    answers: list[dict[str, Any]]  # In the data's order, each example's `label`, with the outputs `before` and `after`.
    samples: dict[str, list[Sample]]  # For a model without one right output: its samples `before` and `after`.
    notices: list[str]

    @property
    def verdict(self) -> str:
        """Whether the result is better than the base model, by what, and on how many examples."""
        return str(self.judgement)

    def to_dict(self) -> dict[str, Any]:
        """Return it as `nbmem evaluate --json` prints it."""
        return {"verdict": self.verdict} | dataclasses.asdict(self) | {"judgement": self.judgement.to_dict()}

    def __repr__(self) -> str:
        return evaluation_text(self.to_dict())

    def _repr_html_(self) -> str:
        return evaluation_html(self.to_dict())


def read_metrics(asked: MetricLike | Iterable[MetricLike] | None) -> list[Metric]:
    """Return the metrics that the user names or defines. An empty list leaves the choice to the data."""
    if isinstance(asked, str) or not isinstance(asked, Iterable):
        asked = [] if asked is None else [asked]
    metrics: dict[str, Metric] = {}
    for one in asked:
        if callable(one):
            metric = _from_function(one, taken=[*METRICS, *metrics])
        elif isinstance(one, str) and one.lower() in METRICS:
            metric = METRICS[one.lower()]
        else:
            raise InputError(
                f"There is no metric {one!r}. {suggest(str(one).lower(), METRICS)} "
                "In Python, a metric may also be a function of the label and the output."
            )
        metrics[metric.name] = metric
    return list(metrics.values())


def evaluation_from(measured: Mapping[str, Any], asked: Sequence[Metric]) -> Evaluation:
    """Score and judge what the worker's job `evaluate` has measured."""
    # Any training drifts from the base, so that figure is reported and never judged.
    metrics = [metric for metric in asked if metric.name != "drift"] or [METRICS[name] for name in measured["metrics"]]
    if METRICS["loss"] not in metrics:
        metrics.append(METRICS["loss"])
    base, result = measured["before"], measured["after"]
    before, after = _tallies(base, metrics), _tallies(result, metrics)
    main = metrics[0]

    def scores(tallies: Tallies, drift: float | None) -> dict[str, float | None]:
        values = {metric.name: metric.value(tallies[metric.name]) for metric in metrics}
        if drift is not None:
            values["drift"] = drift
        return {name: value if math.isfinite(value) else None for name, value in values.items()}

    answers = side_by_side(base["answers"], result["answers"])
    return Evaluation(
        judgement=judge(main, before[main.name], after[main.name], base["groups"]),
        examples=len(before["loss"]),
        before=scores(before, base.get("drift")),
        after=scores(after, result.get("drift")),
        answers=[answers[index] for index in base["order_in_data"]],
        samples={side: [Sample(**one) for one in measured[side]["samples"]] for side in ("before", "after")},
        notices=measured["notices"],
    )


def _tallies(side: Mapping[str, Any], metrics: Sequence[Metric]) -> Tallies:
    labels = [answer["label"] for answer in side["answers"]]
    outputs = [answer["output"] for answer in side["answers"]]
    return side["tallies"] | tally_outputs([one for one in metrics if one.name not in side["tallies"]], labels, outputs)


def _from_function(function: Callable[[str, str], float], taken: Sequence[str]) -> Metric:
    """Return the mean of a user's function as a metric. Higher is better, unless the function's attribute says not."""
    stem = getattr(function, "__name__", "<lambda>").replace("<lambda>", "custom")
    name = next(one for one in [stem, *(f"{stem}_{n}" for n in range(2, len(taken) + 3))] if one not in taken)
    try:
        inspect.signature(function).bind("label", "output")
    except TypeError:
        raise InputError(f"The metric {name} must take two arguments: the label and the output.") from None
    except ValueError:  # Some built-in functions have no signature to check.
        pass

    def tally(label: str, output: str) -> tuple[float, int]:
        value = function(label, output)
        try:
            return float(value), 1
        except (TypeError, ValueError):
            raise InputError(f"The metric {name} must return a number, and gave {value!r} for {output!r}.") from None

    return Metric(name, name, getattr(function, "higher_is_better", True), tally=tally)
