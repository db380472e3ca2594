"""The metrics agree with their libraries, and the verdict makes no claim from noise."""

import json

import jiwer
import numpy as np
import pytest
import sacrebleu

from nbmem.metrics import METRICS, scores_of, tally_outputs
from nbmem.models.language.scoring import metric_for, without_reasoning
from nbmem.verdict import FEWEST_TO_TELL, judge

EXACT, LOSS, WER, CHRF = (METRICS[name] for name in ("exact", "loss", "wer", "chrf"))
WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "door", "red", "green"]


def score(name, labels, outputs):
    return scores_of(tally_outputs([METRICS[name]], labels, outputs))[name]


def sentences(rng, count):
    return [" ".join(rng.choice(WORDS, rng.integers(1, 12))) for _ in range(count)]


def garbled(rng, labels, share):
    return [" ".join(rng.choice(WORDS) if rng.random() < share else word for word in one.split()) for one in labels]


def ones(values):
    return [(float(value), 1) for value in values]


def test_the_text_metrics_are_jiwers_and_sacrebleus():
    rng = np.random.default_rng(0)
    labels = sentences(rng, 40)
    outputs = ["", *garbled(rng, labels[1:30], 0.3), *sentences(rng, 10)]
    letters = [[text.replace(" ", "") for text in texts] for texts in (labels, outputs)]
    assert score("wer", labels, outputs) == pytest.approx(jiwer.wer(labels, outputs))
    assert score("cer", labels, outputs) == pytest.approx(jiwer.cer(*letters))
    assert score("chrf", labels, outputs) == pytest.approx(sacrebleu.corpus_chrf(outputs, [labels]).score)


@pytest.mark.parametrize(
    ("output", "share"),
    [
        ('{"open": true, "at": {"rooms": [1, 2.0]}, "name": "Ann", "more": 0}', 1),
        ('```json\n{"name": "Ann", "open": true, "at": {"rooms": [1, 2]}}\n```', 1),
        ('{"name": "ann", "open": 1, "at": {"rooms": [1, 2]}}', 0.5),
        ('{"name": "Ann", "at": 3}', 0.25),
        ('{"name": "Ann", "open": true, "at": {"rooms": [1, 2', 0),
        ("[" * 100_000, 0),
    ],
    ids=range(6),
)
def test_json_is_the_share_of_the_labels_fields_that_are_right(output, share):
    assert score("json", ['{"name": "Ann", "open": true, "at": {"rooms": [1, 2]}}'], [output]) == share


def test_an_exact_answer_may_differ_only_in_the_space_around_it():
    assert score("exact", ["café"] * 4, [" cafe\u0301\n", "Café", "café.", "café au lait"]) == 0.25
    assert without_reasoning("<think>\nIt is shut.\n</think>\n\nshut") == "shut"


@pytest.mark.parametrize(
    ("labels", "metric"),
    [
        ([json.dumps({"id": number}) for number in range(9)] + ["none"], "json"),
        (["3", "true", "New York", "正面"], "exact"),
        (["asks for a refund of the whole order", "complains about a late delivery"] * 3, "exact"),
        (["The door is shut.", "It is red and green.", "yes"], "chrf"),
        (["今天的天气非常好我们去公园", "他昨天买了三本很厚的书"], "chrf"),
    ],
)
def test_the_metric_is_chosen_from_the_labels(labels, metric):
    assert metric_for(labels) == metric


def equal_models(kind, rng, count):
    """Two models' tallies, drawn alike. Some examples are hard for both, as real ones are."""
    hardness = rng.random(count)
    lengths = rng.integers(1, 40, count)

    def draw():
        if kind == "exact":
            return ones(rng.random(count) > hardness)
        if kind == "loss":  # With a long tail, and weighted by length.
            return list(zip(lengths * hardness * rng.lognormal(0, 1.5, count), lengths, strict=True))
        return list(zip(rng.binomial(lengths, hardness / 10), lengths, strict=True))

    return draw(), draw()


@pytest.mark.parametrize("kind", ["exact", "loss", "wer"])
@pytest.mark.parametrize(("count", "pairs"), [(1, 50), (2, 50), (3, 50), (5, 100), (6, 200), (8, 200), (50, 100)])
def test_equal_models_are_called_better_or_worse_at_most_one_time_in_ten(kind, count, pairs):
    rng = np.random.default_rng(count)
    outcomes = [judge(METRICS[kind], *equal_models(kind, rng, count)).outcome for _ in range(pairs)]
    assert outcomes.count("cannot tell") >= (0.9 * pairs if count >= FEWEST_TO_TELL else pairs)


def test_the_same_holds_for_chrf_which_is_no_mean_of_its_examples():
    rng = np.random.default_rng(0)
    outcomes = []
    for _ in range(100):
        labels = sentences(rng, 8)
        before, after = (tally_outputs([CHRF], labels, garbled(rng, labels, 0.4))["chrf"] for _ in range(2))
        outcomes.append(judge(CHRF, before, after).outcome)
    assert outcomes.count("cannot tell") >= 90


def test_a_real_gain_is_told_and_its_interval_holds_it():
    rng = np.random.default_rng(0)
    judgements = [judge(EXACT, ones(rng.random(50) < 0.5), ones(rng.random(50) < 0.85)) for _ in range(40)]
    assert sum(one.outcome == "better" for one in judgements) >= 34
    assert sum(one.interval[0] <= 0.35 <= one.interval[1] for one in judgements) >= 36


def test_six_examples_that_agree_are_the_fewest_that_tell():
    five, six = (judge(EXACT, ones([0] * count), ones([1] * count)) for count in (5, 6))
    assert (five.outcome, five.interval, six.outcome) == ("cannot tell", None, "better")
    assert "cannot tell" in str(five) and "5 examples" in str(five) and "too few" in str(five)
    assert str(six).startswith("The result is better than the base model: exact answers went from 0.0% to 100.0% on 6")
    assert judge(WER, ones([0] * 6), ones([1] * 6)).outcome == "worse"
    assert judge(EXACT, ones([0] * 200), ones([1] * 4 + [0] * 196)).outcome == "cannot tell"


def test_copies_of_a_row_and_picking_the_best_are_no_evidence():
    before, after = ones([0] * 30), ones([1] * 30)
    assert judge(EXACT, before, after, groups=[0, 1, 2] * 10).outcome == "cannot tell"
    assert judge(EXACT, before[:6], after[:6], chosen_from=20).outcome == "cannot tell"
    assert judge(EXACT, before, after, chosen_from=20).outcome == "better"


def test_rounding_is_no_change_and_a_loss_that_is_not_finite_is_worse():
    assert judge(LOSS, ones([1.5] * 30), ones([1.5 - 1e-6] * 30)).outcome == "cannot tell"
    assert judge(LOSS, ones([1.5] * 2), [(None, 1), (1, 1)]).outcome == "worse"
