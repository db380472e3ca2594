"""An evaluation as text and as HTML. Both take what `Evaluation.to_dict` gives."""

from collections.abc import Mapping
from typing import Any

from nbmem.files import printable
from nbmem.metrics import metric_named
from nbmem.runs.folder import Sample
from nbmem.ui import media
from nbmem.ui.elements import div, heading, note, page, plain, quiet, table
from nbmem.ui.markup import samples_table
from nbmem.ui.terminal import answers_text, shortened, table_text

SHOWN_ANSWERS = 10
COLUMNS = {"before": "Base model", "after": "Result"}
TONES = {"better": "good", "worse": "bad", "cannot tell": "warning"}


def evaluation_text(evaluation: Mapping[str, Any]) -> str:
    """Return the verdict, the metrics, and a few outputs of both models."""
    lines = [evaluation["verdict"], table_text([["", *COLUMNS.values()], *_metric_rows(evaluation)])]
    lines += evaluation["notices"]
    if evaluation["answers"]:
        lines.append(answers_text(evaluation["answers"]))
    for base, result in zip(*evaluation["samples"].values(), strict=True):
        shown = [shortened(sample["file"] or sample["text"]) for sample in (base, result)]
        lines += [f"  {shortened(base['input'])}", f"    base    {shown[0]}", f"    result  {shown[1]}"]
    return printable("\n".join(lines))


def evaluation_html(evaluation: Mapping[str, Any]) -> str:
    """Return the same as an output of a notebook."""
    rows = [["", *map(quiet, COLUMNS.values())], *([plain(cell) for cell in row] for row in _metric_rows(evaluation))]
    parts = [note(evaluation["verdict"], TONES[evaluation["judgement"]["outcome"]]), div("metrics", table(rows))]
    parts += [note(notice) for notice in evaluation["notices"]]
    if evaluation["answers"]:
        titles = [quiet(title) for title in ("Example", "Its label", *COLUMNS.values())]
        shown = evaluation["answers"][:SHOWN_ANSWERS]
        count = quiet(f"{len(shown):,} of {len(evaluation['answers']):,}")
        parts.append(heading("Answers", count) + table([titles, *map(_answer_row, shown)]))
    samples = {COLUMNS[side]: [Sample(**one) for one in some] for side, some in evaluation["samples"].items() if some}
    if samples:
        parts.append(samples_table(samples))
    return page(*parts)


def _metric_rows(evaluation: Mapping[str, Any]) -> list[list[str]]:
    metrics = map(metric_named, evaluation["after"])
    return [[one.title, *(one.format(evaluation[side][one.name]) for side in COLUMNS)] for one in metrics]


def _answer_row(answer: Mapping[str, Any]) -> list[str]:
    cells = [div("said", plain(shortened(answer[name]))) for name in ("input", "label", *COLUMNS)]
    if answer["file"]:
        cells[0] += media.input_html(answer["file"])
    return cells
