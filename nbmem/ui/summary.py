"""A run that has ended, as HTML: first whether it is better and what it forgot, and then how training went.

It is drawn from the run's folder alone, so it is the same in every cell, page and session.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbmem.metrics import metric_named
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.runs.record import RunRecord
from nbmem.ui.elements import div, explanation, folded, heading, note, plain, quiet, table, title
from nbmem.ui.evaluation import TONES
from nbmem.ui.markup import answers_table, metrics_table, samples_table, worst_table
from nbmem.ui.paths import nearby
from nbmem.ui.run_charts import RunCharts
from nbmem.ui.terminal import backup_text, drift_text
from nbmem.ui.wording import in_panel_words
from nbmem.units import counted, format_bytes, format_seconds

SHOWN_ANSWERS = 5
SHOWN_GENERAL_ANSWERS = 3
BASE = "Base model"
RESULT = "Result"
ONWARD = "Under this report you can try the model on inputs of your own, and export it."


def summary_html(run: RunRecord, in_panel: bool = False) -> str:
    """Return the whole summary. In the panel, its sentences name the panel's boxes and buttons."""
    history = run.history
    worded = in_panel_words if in_panel else str
    parts = [
        title(nearby(run.folder), plain(_account(run))),
        div("leading", _outcome_html(run, in_panel)) + (explanation(ONWARD) if in_panel and history.saved_step else ""),
        *_warnings_html(run, worded),
        scores_html(run),
        examples_html(run),
        _forgetting_html(run.forgetting),
        _strengths_html(run.strengths),
        _files_html(run),
        _notices_html([worded(notice) for notice in history.notices]),
        backup_html(history),
    ]
    if history.steps:
        parts.append(RunCharts(is_still=True).html(history, run.forecast) + peak_html(run))
    return div("stack nbmem-summary", *(f"<div>{part}</div>" for part in parts if part))


def _account(run: RunRecord) -> str:
    """Say how the run ended, after how many steps and how much time."""
    steps = counted(run.steps, "step")
    forecast = run.forecast
    if run.status != "finished" and forecast:
        steps = f"step {run.steps:,} of {forecast.recipe.steps:,}"
    return f"{run.status.capitalize()} after {steps}, in {format_seconds(run.history.elapsed_s)}"


def _outcome_html(run: RunRecord, in_panel: bool) -> str:
    worded = in_panel_words if in_panel else str
    judgement = run.judgement
    if judgement:
        return note(worded(judgement), TONES[judgement.outcome])
    if run.status == "failed":
        return note(worded(run.error), "bad")
    saved_step = run.history.saved_step
    if not saved_step:
        return note("It stopped before its first checkpoint.")
    going_on = "press “Resume this run”" if in_panel else "run this cell again"
    return note(f"Step {saved_step:,} is saved. To go on, {going_on}. The verdict comes when it has finished.")


def _warnings_html(run: RunRecord, worded: Callable[[object], str]) -> list[str]:
    history = run.history
    warnings = [history.advice if run.status == "finished" else None, history.overfitting]
    return [note(worded(warning), "warning") for warning in warnings if warning and warning not in history.notices]


def scores_html(run: RunRecord) -> str:
    """Return the metrics of the base beside those of the result, or of the latest validation so far."""
    before, after, judgement = run.before, run.after, run.judgement
    if before and after and judgement:
        verdicts_metric_first = sorted(before.items(), key=lambda score: score[0] != judgement.metric)
        guessing = _guessing_html(run.answers) if judgement.metric == "exact" else ""
        return metrics_table({BASE: dict(verdicts_metric_first), RESULT: after}) + guessing
    history = run.history
    steps = _first_and_last(history.scores, history)
    if not steps:
        return ""
    columns = {_when(step, run): history.scores[step] for step in steps}
    return metrics_table(columns, [history.scored_examples.get(step) for step in steps])


def _guessing_html(answers: Sequence[Mapping[str, Any]]) -> str:
    """Say what guessing would score. A base model that has never met the labels is a far lower bar."""
    for label, count in Counter(answer["label"] for answer in answers).most_common(1):
        if count > 1:
            guessed = f"For comparison, always answering “{label}” would get about {count / len(answers):.0%} right."
            return f"<div>{plain(guessed)}</div>"
    return ""


def examples_html(run: RunRecord) -> str:
    """Return what the base and the result make of the same inputs, beside the expected answer where there is one."""
    answers = run.answers
    parts = []
    if answers:
        count = quiet(f"{min(SHOWN_ANSWERS, len(answers))} of those that were scored, and that it never trained on")
        parts += [heading("Examples", count), answers_table(answers[:SHOWN_ANSWERS])]
    if not answers or run.recipe.options.get("sample_prompts"):  # Default samples would only repeat the answers.
        parts.append(_samples_html(run))
    if run.worst:
        hint = explanation(
            "Some may just be hard, and some right but unsure. Where the expected answer is wrong, correct your data."
        )
        parts.append(folded("The examples that it does worst on", hint + worst_table(run.worst)))
    return div("stack nbmem-samples", *parts) if any(parts) else ""


def _samples_html(run: RunRecord) -> str:
    history = run.history
    files = RunFolder(run.folder)
    columns = {
        _when(step, run): [files.read_sample(described) for described in history.samples[step]]
        for step in _first_and_last(history.samples, history)
    }
    return heading("Samples") + samples_table(columns) if columns else ""


def _forgetting_html(forgetting: Mapping[str, Any] | None) -> str:
    if not forgetting:
        return ""
    answers = forgetting.get("answers", [])
    hint = explanation("This matters only if you will also use the model for other things than your task.")
    parts = [heading("What it forgot"), f"<div>{plain(drift_text(forgetting['drift']))}{hint}</div>"]
    if answers:
        parts.append(answers_table(answers[:SHOWN_GENERAL_ANSWERS]))
    if answers[SHOWN_GENERAL_ANSWERS:]:
        parts.append(folded("More general questions", answers_table(answers[SHOWN_GENERAL_ANSWERS:])))
    return div("stack", *parts)


def _strengths_html(strengths: Sequence[Mapping[str, Any]]) -> str:
    if not strengths:
        return ""
    metrics = [metric_named(name) for name in strengths[0]["scores"]]
    rows = [[quiet("Strength"), *(quiet(metric.title) for metric in metrics)]]
    for row in strengths:
        rows.append([f"{row['strength']:g}", *(metric.format(row["scores"].get(metric.name)) for metric in metrics)])
    hint = explanation("An export at a lower strength takes only that share of the change, and so forgets less.")
    return heading("Task against forgetting") + hint + div("metrics", table(rows))


def _files_html(run: RunRecord) -> str:
    if run.status != "finished":
        return ""
    sentences = []
    if run.model:
        sentences.append(f"The trained model is in {nearby(run.model)}.")
    if run.result and run.result != run.model:
        kind = "adapter" if run.recipe.lora else "delta"
        sentences.append(f"The {kind} is in {nearby(run.result)}.")
    return note(" ".join(sentences)) if sentences else ""


def _notices_html(notices: Sequence[str]) -> str:
    return "".join(f"<div>{quiet(notice)}</div>" for notice in notices)


def backup_html(history: History) -> str:
    """Return how far the backup has come, if there is one."""
    if not history.backup:
        return ""
    return note(backup_text(history), "warning" if history.backup["problem"] else "plain")


def peak_html(run: RunRecord) -> str:
    """Return a sentence that sets the measured memory beside its forecast."""
    history = run.history
    forecast = run.forecast
    if not (forecast and history.steps):
        return ""
    return quiet(
        f"The peak is {format_bytes(history.peak_bytes)}, measured on {forecast.hardware}; "
        f"the forecast was {format_bytes(forecast.peak_bytes)}. "
        f"Host RAM peaked at {format_bytes(history.host_peak_bytes)}."
    )


def _first_and_last(by_step: Mapping[int, Any], history: History) -> list[int]:
    """Return the first and the last of these steps. Where the best checkpoint is the result, that is the last."""
    steps = [step for step in by_step if not history.best_step or step <= history.best_step]
    return sorted({min(steps), max(steps)}) if steps else []


def _when(step: int, run: RunRecord) -> str:
    if not step:
        return BASE
    is_result = run.status == "finished" and step == run.history.result_step
    return RESULT if is_result else f"After step {step:,}"
