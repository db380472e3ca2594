"""The metrics that a model is scored by, each declared once.

A metric is made of tallies. A tally is a few numbers about one example that add up over examples, such as its wrong
words and all its words. So the metric of any subset follows from them, which is what `verdict.py` needs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbmem import call_scores, text_scores

Tally = Sequence[float]
# For each metric, by its name, a tally for each example.
Tallies = dict[str, list[Tally]]

# A drift, in nats a token, below the first is hardly noticed in a model's answers. Above the second it is plain.
LITTLE_DRIFT = 0.1
SEVERE_DRIFT = 0.5


def ratio(summed: Tally) -> float:
    """Return the value of the usual kind of tally: a sum, and the count that it is a sum over."""
    total, count = summed
    return total / (count or 1)


@dataclass(frozen=True)
class Metric:
    """A number that says how well a model does on some examples."""

    name: str
    title: str
    higher_is_better: bool = True
    is_share: bool = False  # It is a fraction, which is shown as a percentage.
    # Scores an output against its label. Without it, the metric needs the model itself, as the loss does.
    tally: Callable[[str, str], Tally] | None = None
    # Turns the sum of some tallies into the metric.
    of_sum: Callable[[Tally], float] = ratio

    def value(self, tallies: Iterable[Tally]) -> float:
        """Return the metric of these examples together."""
        return self.of_sum([sum(column) for column in zip(*tallies, strict=True)])

    def format(self, value: float | None) -> str:
        """Write a value of this metric. None stands for NaN or infinity."""
        if value is None:
            return "not finite"
        return f"{value:.1%}" if self.is_share else f"{value:.4g}"


_BUILT_IN = [
    Metric("loss", "Validation loss", higher_is_better=False),
    Metric("wer", "Word error rate", higher_is_better=False, is_share=True, tally=text_scores.word_errors),
    Metric("cer", "Character error rate", higher_is_better=False, is_share=True, tally=text_scores.character_errors),
    Metric("exact", "Exact answers", is_share=True, tally=text_scores.exact_match),
    Metric("json", "Right JSON fields", is_share=True, tally=text_scores.right_fields),
    Metric("chrf", "Character n-gram F-score", tally=text_scores.character_ngrams, of_sum=text_scores.chrf_of),
    Metric("calls", "Right tool calls", is_share=True, tally=call_scores.right_calls),
    Metric("functions", "Right functions", is_share=True, tally=call_scores.right_functions),
    Metric("arguments", "Right arguments", is_share=True, tally=call_scores.right_arguments),
    Metric("preferred", "Pairs in the preferred order", is_share=True),
    Metric("drift", "Drift on general text", higher_is_better=False),
]
METRICS = {metric.name: metric for metric in _BUILT_IN}


def metric_named(name: str) -> Metric:
    """Return a built-in metric. Any other name is taken for a plain number, so that it can at least be shown."""
    return METRICS.get(name) or Metric(name, name)


def tally_outputs(metrics: Iterable[Metric], labels: Sequence[str], outputs: Sequence[str]) -> Tallies:
    """Score each output against its label, by those of the metrics that need no more than that."""
    pairs = list(zip(labels, outputs, strict=True))
    return {one.name: [one.tally(label, output) for label, output in pairs] for one in metrics if one.tally and pairs}


def scores_of(tallies: Mapping[str, Sequence[Tally]]) -> dict[str, float]:
    """Return each metric's value over all the examples that it has tallies for."""
    return {name: metric_named(name).value(each) for name, each in tallies.items()}
