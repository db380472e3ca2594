"""Estimates, samples and metrics as HTML."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import Sample
from nbmem.ui import media
from nbmem.ui.elements import div, folded, gauge, heading, note, page, plain, quiet, sizes_legend, table
from nbmem.ui.plots import Chart, draw_timeline
from nbmem.ui.terminal import WORST_TITLE, shortened
from nbmem.units import format_bytes, format_count, format_score, format_seconds

METRIC_NAMES = {"loss": "Validation loss", "wer": "Word error rate", "cer": "Character error rate"}


def estimate_html(estimate: Estimate) -> str:
    title = div("title", plain(f"Forecast for {estimate.recipe.model} on {estimate.hardware}"))
    left, right = div("stack", verdict_html(estimate), costs_html(estimate)), div("stack", step_html(estimate, True))
    return page(title, div("row", left, right))


def peak_html(estimate: Estimate, title: str = "Device memory") -> str:
    sizes_bytes = estimate.breakdown | {"overhead": estimate.overhead_bytes}
    return f"<div>{gauge(title, sizes_bytes, estimate.limit_bytes)}{sizes_legend(sizes_bytes)}</div>"


def verdict_html(estimate: Estimate) -> str:
    advice = (note(line, "warning") for line in estimate.advice if line != estimate.verdict)
    worst = quiet("The bar shows the worst moment of a step.")
    return div(
        "stack",
        f"<div>{peak_html(estimate)}{worst}</div>",
        note(estimate.verdict, "good" if estimate.fits else "bad"),
        *advice,
    )


def costs_html(estimate: Estimate) -> str:
    host = gauge("Host RAM", {"overhead": estimate.host_bytes}, estimate.host_limit_bytes, thin=True)
    disk = gauge("Disk", {"overhead": estimate.disk_bytes}, estimate.disk_limit_bytes, thin=True)
    time = f"{format_seconds(estimate.seconds_per_step)} a step, {format_seconds(estimate.total_seconds)} in all"
    download = format_bytes(estimate.download_bytes) if estimate.download_bytes else "nothing"
    facts = {
        "Trained parameters": _share(estimate.trainable_parameters, estimate.parameters),
        "Time, roughly": time,
        "Files": f"{download} to download, {format_bytes(estimate.save_bytes)} for each checkpoint",
        "Result": format_bytes(estimate.result_bytes) + ", as an adapter" * bool(estimate.recipe.lora),
    }
    return div("stack", div("row nbmem-pair", host, disk), table([(quiet(name), fact) for name, fact in facts.items()]))


def step_html(estimate: Estimate, is_still: bool = False) -> str:
    """The chart of one step, and under it the details, folded."""
    plot = Chart(draw_timeline, 6, 1.7, is_still=is_still)
    chart = heading("Through one step") + plot.html(estimate) if estimate.timeline else ""
    parts = [
        (plain(part["name"]), _share(part["trainable_parameters"], part["parameters"]))
        if part["trainable_parameters"]
        else (quiet(part["name"]), quiet(f"{format_count(part['parameters'])}, frozen"))
        for part in estimate.parts
    ]
    phases = [(plain(phase), format_bytes(size)) for phase, size in estimate.phases.items()]
    reasons = "".join(f"<div>{plain(reason)}</div>" for reason in estimate.reasons)
    return (
        f"<div>{chart}</div><div>"
        + folded("Which parts train", table(parts, scrolls=True))
        + folded("The peak of each phase", table(phases))
        + (folded("What nbmem chose, and why", div("stack", reasons)) if reasons else "")
        + "</div>"
    )


def samples_html(samples: Sequence[Sample]) -> str:
    return page(samples_table({"Result": samples}))


def samples_table(columns: Mapping[str, Sequence[Sample]]) -> str:
    """Each column answers the same inputs."""
    rows = [[quiet("Input"), *map(quiet, columns)]]
    for answers in zip(*columns.values(), strict=False):
        asked = answers[0].input
        name = Path(asked).name if os.path.exists(asked) else asked  # noqa: PTH110  A prompt may be no valid path.
        results = (media.file_html(Path(one.file)) if one.file else div("said", plain(one.text)) for one in answers)
        rows.append([plain(name) + media.input_html(asked), *results])
    return table(rows)


def worst_table(worst: Sequence[Mapping[str, Any]]) -> str:
    rows = [[*map(quiet, ("Example", "Its label", "The model's output", METRIC_NAMES[worst[0]["metric"]]))]]
    for miss in worst:
        asked = (
            div("said", plain(shortened(miss["input"])))
            if miss["metric"] == "loss"
            else media.input_html(miss["input"])
        )
        said = (div("said", plain(shortened(miss[name]))) for name in ("label", "output"))
        rows.append([plain(miss["place"]) + asked, *said, format_score(miss["metric"], miss["value"])])
    return heading(WORST_TITLE) + table(rows)


def metrics_table(columns: Mapping[str, Mapping[str, float]], examples: Sequence[int | None] = ()) -> str:
    """`examples` has, for each column, how many are behind its error rates."""
    rows = [["", *map(quiet, columns)]]
    for name in next(iter(columns.values())):
        values = (
            f"<b>{format_score(name, one[name])}</b>" if name in one else quiet("measured at the end")
            for one in columns.values()
        )
        rows.append([plain(METRIC_NAMES.get(name, name)), *values])
    if any(examples):
        rows.append(
            [quiet("Examples behind the error rates"), *(quiet(f"{count:,}") if count else "" for count in examples)]
        )
    return table(rows)


def _share(trained: int, whole: int) -> str:
    return f"all {format_count(whole)}" if trained == whole else f"{format_count(trained)} of {format_count(whole)}"
