"""Forecasts, samples and metrics as HTML."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import Sample
from nbmem.ui import media
from nbmem.ui.elements import bar, div, folded, gauge, heading, note, page, plain, quiet, sizes_legend, table, title
from nbmem.ui.plots import Chart, draw_timeline
from nbmem.ui.terminal import WORST_TITLE, shortened
from nbmem.units import format_bytes, format_count, format_score, format_seconds

METRIC_NAMES = {"loss": "Validation loss", "wer": "Word error rate", "cer": "Character error rate"}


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
    return "Memory for training, with no GPU" if "CPU" in estimate.hardware else "GPU memory"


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
    caption = quiet("The bar shows the worst moment of a step.")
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


def step_html(estimate: Estimate, is_still: bool = False) -> str:
    """Return the plot of memory through one step, and under it the forecast's details, folded."""
    chart = ""
    if estimate.timeline:
        chart = heading("Through one step") + Chart(draw_timeline, 6, 1.7, is_still=is_still).html(estimate)
    phases = [(plain(phase), format_bytes(size)) for phase, size in estimate.phases.items()]
    details = [
        folded("Which parts train", table([_part_row(part) for part in estimate.parts], scrolls=True)),
        folded("The peak of each phase", table(phases)),
    ]
    if estimate.reasons:
        reasons = [f"<div>{plain(reason)}</div>" for reason in estimate.reasons]
        details.append(folded("What nbmem chose, and why", div("stack", *reasons)))
    return f"<div>{chart}</div><div>{''.join(details)}</div>"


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
        asked = answers[0].input
        name = Path(asked).name if os.path.exists(asked) else asked  # noqa: PTH110  A prompt may be no valid path.
        rows.append([plain(name) + media.input_html(asked), *map(_sample_html, answers)])
    return table(rows)


def _sample_html(sample: Sample) -> str:
    return media.file_html(Path(sample.file)) if sample.file else div("said", plain(sample.text))


def worst_table(worst: Sequence[Mapping[str, Any]]) -> str:
    """Return the worst validation examples, each with its label and the model's output."""

    def text_html(text: str) -> str:
        return div("said", plain(shortened(text)))

    titles = "Example", "Its label", "The model's output", METRIC_NAMES[worst[0]["metric"]]
    rows = [[quiet(title) for title in titles]]
    for example in worst:
        is_text = example["metric"] == "loss"  # Any other input is a file.
        asked = text_html(example["input"]) if is_text else media.input_html(example["input"])
        score = format_score(example["metric"], example["value"])
        rows.append([plain(example["place"]) + asked, text_html(example["label"]), text_html(example["output"]), score])
    return heading(WORST_TITLE) + table(rows)


def metrics_table(columns: Mapping[str, Mapping[str, float]], examples: Sequence[int | None] = ()) -> str:
    """Return a row for each metric of the first column.

    `examples` gives, for each column, the number of examples that its error rates were measured on.
    """
    rows = [["", *map(quiet, columns)]]
    first_column = next(iter(columns.values()))
    for name in first_column:
        cells = [
            f"<b>{format_score(name, scores[name])}</b>" if name in scores else quiet("measured at the end")
            for scores in columns.values()
        ]
        rows.append([plain(METRIC_NAMES.get(name, name)), *cells])
    if any(examples):
        counts = [quiet(f"{count:,}") if count else "" for count in examples]
        rows.append([quiet("Examples behind the error rates"), *counts])
    return table(rows)
