"""Forecasts, samples and metrics as HTML."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.metrics import metric_named
from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import Sample
from nbmem.ui import media
from nbmem.ui.elements import (
    bar,
    div,
    explanation,
    folded,
    gauge,
    heading,
    note,
    page,
    plain,
    quiet,
    sizes_legend,
    table,
    title,
)
from nbmem.ui.plots import Chart, draw_timeline
from nbmem.ui.terminal import shortened
from nbmem.units import format_bytes, format_count, format_score, format_seconds

# What each metric means, for a reader who has not met it.
_MEANINGS = {
    "loss": "How surprised the model is by the right outputs.",
    "wer": "Wrong, missing and extra words, over the words expected. Extra ones can take it past 100%.",
    "cer": "Wrong, missing and extra characters, over those expected. Extra ones can take it past 100%.",
    "exact": "The share of answers that equal the expected one.",
    "json": "The share of the expected fields that are right.",
    "chrf": "How much of their wording the answers share with the expected ones, up to 100.",
    "calls": "The share of answers with the expected function and exactly the expected arguments.",
    "functions": "The share of answers that call the expected function.",
    "arguments": "The share of the expected arguments that are right.",
    "preferred": "How often the chosen answer is ranked above the rejected one.",
    "drift": "How far its predictions on general inputs have moved from the base model's.",
}
_BAR_HELP = (
    "At the worst moment of a training step. The weights are the model itself. Gradients, the optimizer and "
    "activations are what training keeps beside it."
)
_ANSWER_COLUMNS = {"label": "Expected", "before": "Base model", "after": "Result"}


def estimate_html(estimate: Estimate) -> str:
    """Return a whole forecast as an output of its own."""
    top = title(f"Forecast for {estimate.recipe.model} on {estimate.hardware}")
    left = div("stack", verdict_html(estimate), costs_html(estimate))
    right = div("stack", step_html(estimate, is_still=True))
    return page(top, div("row", left, right))


def memory_title(estimate: Estimate | None) -> str:
    """Return the title for the memory that tensors take. Only on a known GPU is that called GPU memory."""
    if not estimate:
        return "Memory for training"
    return "Memory (no GPU)" if "CPU" in estimate.hardware else "GPU memory"


def peak_html(estimate: Estimate, remark: str = "") -> str:
    """Return the bar of the forecast peak, by category, and one of what is offloaded. `remark` follows its title."""
    sizes_bytes = estimate.breakdown | {"overhead": estimate.overhead_bytes}
    html = gauge(memory_title(estimate) + remark, sizes_bytes, estimate.limit_bytes) + sizes_legend(sizes_bytes)
    offloaded_bytes = estimate.offloaded_bytes
    if offloaded_bytes:
        place = "host RAM or the disk" if estimate.recipe.offload == "disk" else "host RAM"
        html += heading(f"Offloaded to {place}, which is slower", f"<b>{format_bytes(offloaded_bytes)}</b> more")
        html += bar({"offloaded": offloaded_bytes}, max(offloaded_bytes, estimate.limit_bytes))
    return f"<div>{html}</div>"


def verdict_html(estimate: Estimate) -> str:
    """Return whether the run fits: the bar, the verdict and any advice."""
    advice = [note(line, "warning") for line in estimate.advice if line != estimate.verdict]
    caption = explanation(_BAR_HELP)
    verdict = note(estimate.verdict, "good" if estimate.fits else "bad")
    return div("stack", f"<div>{peak_html(estimate)}{caption}</div>", verdict, *advice)


def costs_html(estimate: Estimate) -> str:
    """Return what else the run takes: host RAM, disk, time and files."""
    host = gauge("Host RAM", {"overhead": estimate.host_bytes}, estimate.host_limit_bytes, thin=True)
    disk = gauge("Disk", {"overhead": estimate.disk_bytes}, estimate.disk_limit_bytes, thin=True)
    time = f"{format_seconds(estimate.seconds_per_step)} a step, {format_seconds(estimate.total_seconds)} in all"
    if estimate.sessions > 1:
        time += f", over {estimate.sessions:,} sessions"
    download = format_bytes(estimate.download_bytes) if estimate.download_bytes else "nothing"
    result = format_bytes(estimate.result_bytes)
    facts = {
        "Trained parameters": _share(estimate.trainable_parameters, estimate.parameters),
        "Time, roughly": time,
        "Files": f"{download} to download, {format_bytes(estimate.save_bytes)} for each checkpoint",
        "Result": f"{result}, as an adapter" if estimate.recipe.lora else result,
    }
    return div("stack", div("row nbmem-pair", host, disk), table([(quiet(name), fact) for name, fact in facts.items()]))


def step_html(estimate: Estimate, is_still: bool = False, is_folded: bool = False) -> str:
    """Return the plot of memory through one step, which `is_folded` hides too, and under it the folded details."""
    chart = ""
    if estimate.timeline:
        plot = Chart(draw_timeline, 6, 1.7, is_still=is_still).html(estimate)
        chart = folded("Memory through one step", plot) if is_folded else heading("Memory through one step") + plot
    phases = [(plain(phase), format_bytes(size)) for phase, size in estimate.phases.items()]
    details = [
        folded("Which parts train", table([_part_row(part) for part in estimate.parts], scrolls=True)),
        folded("The peak of each phase", table(phases)),
    ]
    if estimate.reasons:
        reasons = [f"<div>{plain(reason)}</div>" for reason in estimate.reasons]
        details.append(folded("What nbmem chose, and why", div("stack", *reasons)))
    return f"<div>{chart}{''.join(details)}</div>"


def _part_row(part: Mapping[str, Any]) -> tuple[str, str]:
    if not part["trainable_parameters"]:
        return quiet(part["name"]), quiet(f"{format_count(part['parameters'])}, frozen")
    return plain(part["name"]), _share(part["trainable_parameters"], part["parameters"])


def _share(trained: int, whole: int) -> str:
    return f"all {format_count(whole)}" if trained == whole else f"{format_count(trained)} of {format_count(whole)}"


def samples_html(samples: Sequence[Sample]) -> str:
    """Return samples as an output of their own."""
    return page(samples_table({"Result": samples}))


def samples_table(columns: Mapping[str, Sequence[Sample]]) -> str:
    """Return a table with a row for each input. Each column, under its title, answers the same inputs in order."""
    rows = [[quiet("Input"), *map(quiet, columns)]]
    for answers in zip(*columns.values(), strict=False):
        first = answers[0]
        rows.append([_input_html(first.input, first.pictures), *map(_sample_html, answers)])
    return table(rows)


def _input_html(asked: str, files: Sequence[str] = ()) -> str:
    """Return a prompt with the pictures that it shows, or a file by its name, to see or to hear."""
    name = Path(asked).name if os.path.exists(asked) else asked  # noqa: PTH110  A prompt may be no valid path.
    shown = dict.fromkeys([*files, asked])
    return _text_html(name) + "".join(map(media.input_html, shown))


def _text_html(text: str) -> str:
    return div("said", plain(shortened(text))) if text.strip() else quiet("(nothing)")


def _sample_html(sample: Sample) -> str:
    return media.file_html(Path(sample.file)) if sample.file else div("said", plain(sample.text))


def answers_table(answers: Sequence[Mapping[str, Any]]) -> str:
    """Return a row for each input: its expected answer if it has one, the base model's and the result's."""
    columns = {key: name for key, name in _ANSWER_COLUMNS.items() if key in answers[0]}
    rows = [[quiet("Input"), *map(quiet, columns.values())]]
    for answer in answers:
        files = [answer["file"]] if answer.get("file") else []
        rows.append([_input_html(answer["input"], files), *(_text_html(answer[key]) for key in columns)])
    return table(rows)


def worst_table(worst: Sequence[Mapping[str, Any]]) -> str:
    """Return the worst validation examples, each with its label and the model's output."""
    titles = "Input", "Expected", "Result", metric_named(worst[0]["metric"]).title
    rows = [[quiet(name) for name in titles]]
    for example in worst:
        asked = _input_html(example["input"], example.get("pictures", ()))
        if example["place"] != example["input"]:
            asked += quiet(Path(example["place"]).name)
        score = format_score(example["metric"], example["value"])
        rows.append([asked, _text_html(example["label"]), _text_html(example["output"]), score])
    return table(rows)


def metrics_table(columns: Mapping[str, Mapping[str, float]], examples: Sequence[int | None] = ()) -> str:
    """Return a row for each metric of the first column, with what it means.

    `examples` gives, for each column, the number of examples whose outputs were scored.
    """
    rows = [["", *map(quiet, columns), ""]]
    for metric in map(metric_named, next(iter(columns.values()))):
        cells = [
            f"<b>{metric.format(scores[metric.name])}</b>" if metric.name in scores else quiet("measured at the end")
            for scores in columns.values()
        ]
        better = "Higher is better." if metric.higher_is_better else "Lower is better."
        meaning = f"{_MEANINGS.get(metric.name, '')} {better}".strip()
        rows.append([plain(metric.title), *cells, explanation(meaning)])
    if len(set(filter(None, examples))) > 1:
        rows.append([quiet("Outputs scored"), *(quiet(f"{count:,}") if count else "" for count in examples), ""])
    return table(rows)
