"""Says whether one model is better than another, or that their scores cannot tell.

Both models are scored on the same examples, so the comparison is paired. The interval of their difference comes from
halves of those examples (Hartigan, 1969): put each example in or out by the toss of a coin, take the difference on
those that are in, and repeat. The middle 95% of these differences is the interval.

It excludes zero just when a permutation test, which swaps the two models' scores on random examples, rejects. So for
equal models it does so about one time in twenty or less, with any number of examples, and with scores that are only
ever 0 or 1. A bootstrap or a t-test would be sure of itself after three examples that happen to agree.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from nbmem.metrics import Metric, Tally
from nbmem.units import counted

Outcome = Literal["better", "worse", "cannot tell"]

TAIL = 0.025  # The share of the halves that lie beyond each end of the interval.
FEWEST_TO_TELL = 6  # With five examples, a coin agrees with itself one time in 32, which is more than `TAIL`.
SELECTION_ERROR = 0.1  # How often the best of several equal checkpoints may pass for better than another model.
MOST_ENUMERATED = 12  # Up to this many examples, every subset is tried.
HALVES = 2**MOST_ENUMERATED
HALVES_AT_ONCE = 128  # So that a large test set needs little memory.


class Names(NamedTuple):
    """What a verdict calls the two models."""

    before: str
    after: str


BASE_AND_RESULT = Names("the base model", "the result")


@dataclass(frozen=True)
class Judgement:
    """The result beside the base model, by one metric. As a string, it is the verdict."""

    outcome: Outcome
    metric: str  # Its name.
    before: float | None  # None stands for NaN or infinity.
    after: float | None
    examples: int | None  # Runs of nbmem 0.1 did not always record it.
    interval: tuple[float, float] | None  # Of `after - before`. None if there is too little to make one from.
    sentences: str

    def __str__(self) -> str:
        return self.sentences

    def to_dict(self) -> dict[str, Any]:
        """Return the facts behind the verdict, for JSON."""
        return {"outcome": self.outcome, "metric": self.metric, "examples": self.examples, "interval": self.interval}


def judge(
    metric: Metric,
    before: Sequence[Tally],
    after: Sequence[Tally],
    groups: Sequence[int] = (),
    chosen_from: int = 1,
    names: Names = BASE_AND_RESULT,
) -> Judgement:
    """Compare two models by their tallies on the same examples, as far as both have them.

    Examples with the same number in `groups`, such as copies of one row, are one piece of evidence and not several.
    If one of the models is the best of `chosen_from` on these very examples, the interval is widened to allow for that.
    """
    count = min(len(before), len(after))
    base_tallies, result_tallies = _as_array(before[:count]), _as_array(after[:count])
    base, result = (_finite(metric.of_sum(tallies.sum(0).tolist())) for tallies in (base_tallies, result_tallies))
    if base is None or result is None:
        outcome: Outcome = "worse" if base is not None else "cannot tell"
        claim = _claim(outcome, metric, base, result, count, names)
        return Judgement(outcome, metric.name, base, result, count, None, claim)

    tail = min(TAIL, SELECTION_ERROR / chosen_from)
    groups = groups[:count] or range(count)
    interval = _interval(metric, _by_group(base_tallies, groups), _by_group(result_tallies, groups), tail)
    outcome = "cannot tell"
    # Rounding alone can move every example's loss the same way, by less than is ever shown.
    if interval and (interval[0] > 0 or interval[1] < 0) and metric.format(base) != metric.format(result):
        outcome = "better" if (result > base) == metric.higher_is_better else "worse"

    if interval is None:
        evidence = "That is too few to tell a change from chance: give more to `nbmem evaluate`."
    elif np.array_equal(base_tallies, result_tallies):
        evidence = "The two score the same on every one."
    elif outcome != "cannot tell" and interval[0] == interval[1]:  # As an interval, that would read as a certainty.
        evidence = f"It is {outcome} on every one, which is unlikely to be chance."
    else:
        low, high = (_format_change(metric, end) for end in interval)
        evidence = f"The 95% interval of the change is {low} to {high}{' points' if metric.is_share else ''}."
    sentences = f"{_claim(outcome, metric, base, result, count, names)} {evidence}"
    return Judgement(outcome, metric.name, base, result, count, interval, sentences)


def main_metric(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Return the name of the metric that decides: the first beside the loss that both models have, or else the loss."""
    return next((name for name in after if name != "loss" and name in before), "loss")


def without_evidence(metric: Metric, before: float | None, after: float | None, examples: int | None) -> Judgement:
    """Return the judgement of a run that recorded its metrics, but not the tallies behind them."""
    advice = "The run kept no score for each example: `nbmem evaluate` measures them."
    sentences = f"{_claim('cannot tell', metric, before, after, examples, BASE_AND_RESULT)} {advice}"
    return Judgement("cannot tell", metric.name, before, after, examples, None, sentences)


def without_examples() -> Judgement:
    """Return the judgement of a run that has no validation."""
    sentences = (
        "The run cannot tell the result from the base model, because it scored the two on no examples. "
        "Give some to `nbmem evaluate`."
    )
    return Judgement("cannot tell", "loss", None, None, 0, None, sentences)


def _interval(metric: Metric, before: np.ndarray, after: np.ndarray, tail: float) -> tuple[float, float] | None:
    """Return the range of the change over halves of the examples, less `tail` at each end. None if it has no ends."""
    changes = []
    halves = _halves(len(before))
    for some in np.split(halves, range(HALVES_AT_ONCE, len(halves), HALVES_AT_ONCE)):
        some = some[some.any(1)]
        for base, result in zip((some @ before).tolist(), (some @ after).tolist(), strict=True):
            changes.append(round(metric.of_sum(result) - metric.of_sum(base), 12))  # So that a tie is exactly 0.
    # An empty half says nothing, and so may lie beyond either end.
    dropped = int(tail * len(halves)) - (len(halves) - len(changes))
    if dropped < 0:
        return None
    changes.sort()
    return changes[dropped], changes[-1 - dropped]


def _halves(count: int) -> np.ndarray:
    """Return subsets of so many examples, each as a row that says which are in it. They are the same at every call."""
    if count <= MOST_ENUMERATED:
        return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    return np.random.default_rng(0).integers(2, size=(HALVES, count), dtype=bool)


def _as_array(tallies: Sequence[Tally]) -> np.ndarray:
    return np.array(tallies, dtype=float)  # JSON's null, for a number that was not finite, becomes NaN.


def _by_group(tallies: np.ndarray, groups: Sequence[int]) -> np.ndarray:
    distinct, group_of_example = np.unique(groups, return_inverse=True)
    summed = np.zeros((len(distinct), tallies.shape[1]))
    np.add.at(summed, group_of_example, tallies)
    return summed


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _claim(
    outcome: Outcome, metric: Metric, before: float | None, after: float | None, examples: int | None, names: Names
) -> str:
    opening = f"{names.after[0].upper()}{names.after[1:]} is {outcome} than {names.before}"
    if outcome == "cannot tell":
        opening = f"The scores cannot tell {names.after} from {names.before}"
    what = metric.title if metric.title == metric.name else metric.title[0].lower() + metric.title[1:]
    if metric.name not in what.lower():
        what += f" ({metric.name})"
    on_how_many = f" on {counted(examples, 'example')}" if examples else ""
    return f"{opening}: {what} went from {metric.format(before)} to {metric.format(after)}{on_how_many}."


def _format_change(metric: Metric, change: float) -> str:
    return f"{100 * change:+.1f}" if metric.is_share else f"{change:+.3g}"
