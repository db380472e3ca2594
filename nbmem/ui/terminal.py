"""Runs, data and the cache as plain text, and a run's progress in a terminal."""

import contextlib
import io
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from nbmem.data.conversations import Preview
from nbmem.data.examples import Listing
from nbmem.files import printable
from nbmem.metrics import LITTLE_DRIFT, SEVERE_DRIFT
from nbmem.places import cache_home, in_notebook
from nbmem.runs import cache
from nbmem.runs.history import History
from nbmem.runs.record import RunRecord
from nbmem.units import counted, format_bytes, format_score, format_seconds

SHOWN_EXAMPLES = 5
PREVIEWED_EXAMPLES = 4
SHOWN_CONVERSATIONS = 2
SHOWN_CHARACTERS = 300
SHOWN_ANSWERS = 3
WORST_TITLE = "The worst validation examples. Check their labels."
LOG_EVERY_S = 15  # Where the output is a file, a bar that is redrawn would fill it, so there is a line now and then.


def table_text(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows of text in aligned columns, without wrapping any."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))  # As Text, brackets in a user's words are not markup.
    written = io.StringIO()
    Console(file=written, width=10_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines())


def shortened(text: str) -> str:
    """Return a text on one line, cut off if it is long."""
    text = " ".join(text.split())
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


# A run.


def scores_text(scores: dict[str, float], examples: int | None = None) -> str:
    """Return metrics on one line. `examples` is how many examples the model's outputs were scored on."""
    parts = []
    for name, value in scores.items():
        label = name.upper() if name in ("wer", "cer") else name
        parts.append(f"{label} {format_score(name, value)}")
    text = ", ".join(parts)
    if examples and len(scores) > 1:
        text += f" (on {counted(examples, 'example')})"
    return text


def worst_text(worst: Sequence[dict[str, Any]]) -> str:
    """Return the worst validation examples, each with its label and the model's output."""
    lines = [WORST_TITLE]
    for example in worst:
        lines.append(f"  {example['place']}: {scores_text({example['metric']: example['value']})}")
        is_text = example["metric"] == "loss"  # Any other input is a file, which the line above names.
        shown = ("input", "label", "output") if is_text else ("label", "output")
        lines += [f"    {name:<8}{shortened(example[name])}" for name in shown]
    return printable("\n".join(lines))


def answers_text(answers: Sequence[Mapping[str, Any]]) -> str:
    """Return a few inputs, each with its label if it has one, and with the answers of the base and the result."""
    lines = []
    for answer in answers[:SHOWN_ANSWERS]:
        lines.append(f"  {shortened(answer['input'])}")
        for name, title in (("label", "label"), ("before", "base"), ("after", "result")):
            if name in answer:
                lines.append(f"    {title:<8}{shortened(answer[name])}")
    return printable("\n".join(lines))


def drift_text(drift: float | None) -> str:
    """Say how far the result has moved from the base model on general text."""
    how_much = "much"
    if drift is not None and drift < SEVERE_DRIFT:
        how_much = "little" if drift < LITTLE_DRIFT else "some"
    amount = format_score("drift", drift)
    return f"It has forgotten {how_much}: its drift from the base model on general inputs is {amount} nats a token."


def strengths_text(strengths: Sequence[Mapping[str, Any]]) -> str:
    """Return the scores of the base plus each share of the change."""
    rows = [(f"  {row['strength']:g}", scores_text(row["scores"])) for row in strengths]
    return f"With a share of the change, as `nbmem export --strength` gives it:\n{table_text(rows)}"


def backup_text(history: History) -> str:
    """Say how far the backup has come, and whether that is certain."""
    backup = history.backup
    sentences = [_copied_text(backup)]
    if history.saved_step > backup["step"]:
        sentences.append(f"The checkpoint of step {history.saved_step:,} is only on this machine so far.")
    if backup["problem"]:
        sentences.append(f"Copying failed: {backup['problem']}.")
    return " ".join(sentences)


def _copied_text(backup: dict[str, Any]) -> str:
    if not backup["step"]:
        return f"No checkpoint has been copied to {backup['folder']} yet."
    verb = "and the model are" if backup["model"] else "is"
    copied = f"The checkpoint of step {backup['step']:,} {verb} in {backup['folder']}"
    if backup["step"] == backup["confirmed_step"]:
        return f"{copied}, confirmed."
    earlier = f" (step {backup['confirmed_step']:,} is)" if backup["confirmed_step"] else ""
    return f"{copied}, but the upload is not confirmed{earlier}. Before you leave, call run.confirm_backup()."


def run_text(run: RunRecord) -> str:
    """Return the summary of a run that has ended."""
    rows = []
    if run.before:
        rows.append(("Before", scores_text(run.before)))
    if run.after:
        rows.append(("After", scores_text(run.after)))
    forecast = run.forecast
    if forecast and run.peak_bytes:
        measured = f"{format_bytes(run.peak_bytes)} measured on {forecast.hardware}"
        rows.append(("Peak", f"{measured}; the forecast was {format_bytes(forecast.peak_bytes)}"))

    if run.status == "finished":
        rows += _result_rows(run)
        remarks = _remarks_on_result(run)
    else:
        remarks = [f"Go on with: nbmem resume {run.folder}"]
    if run.backup:
        remarks.append(backup_text(run.history))
    lines = [run.verdict, f"The run {run.status} after {counted(run.steps, 'step')}.", table_text(rows), *remarks]
    return "\n".join(line for line in lines if line)


def _remarks_on_result(run: RunRecord) -> list[str | None]:
    remarks = [run.history.advice, run.history.overfitting]
    if run.history.best_step and run.history.best_step < run.steps:
        remarks.append(
            f"The result is the best checkpoint, of step {run.history.best_step:,}. "
            "`nbmem export --save last` gives the last one."
        )
    if run.answers:
        remarks += ["Some validation examples:", answers_text(run.answers)]
    if run.forgetting:
        remarks += [drift_text(run.forgetting["drift"]), answers_text(run.forgetting["answers"])]
    if run.strengths:
        remarks.append(strengths_text(run.strengths))
    if run.worst:
        remarks.append(worst_text(run.worst))
    return remarks


def _result_rows(run: RunRecord) -> list[tuple[str, str]]:
    rows = []
    if run.model:
        earlier_step = "" if run.model_step == run.steps else f", of step {run.model_step}"
        rows.append(("Model", f"{run.model}{earlier_step}"))
    if run.result != run.model:
        rows.append(("Adapter" if run.recipe.lora else "Delta", str(run.result)))
    return rows


@contextlib.contextmanager
def progress_bar(run: RunRecord) -> Iterator[Callable[[], None]]:
    """Show a run on standard error for as long as the context lasts. It gives the function that redraws."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        console=Console(stderr=True, force_jupyter=False),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    ) as progress:
        yield _TerminalView(run, progress).refresh


@contextlib.contextmanager
def status_line(shown_by: Callable[[str], None] | None = None) -> Iterator[Callable[[str], None]]:
    """Give a function that shows what some long work is doing, on a line that goes when the context ends.

    If the caller has a function of its own for that, it is `shown_by`.
    """
    if shown_by:
        yield shown_by
        return
    is_watched = sys.stderr.isatty() or in_notebook()
    width = 0

    def show(doing: str) -> None:
        nonlocal width
        if is_watched:
            print(f"\r{doing:<{width}}\r", end="", file=sys.stdout if in_notebook() else sys.stderr, flush=True)
            width = len(doing)

    try:
        yield show
    finally:
        show("")


class _TerminalView:
    """Prints each of a run's messages once, above a bar."""

    def __init__(self, run: RunRecord, progress: Progress) -> None:
        self._run = run
        self._progress = progress
        self._bar = progress.add_task("", total=1, figures="")
        self._printed: set[str] = set()
        self._logged_at_s = time.monotonic()

    def refresh(self) -> None:
        for message in self._messages():
            if message not in self._printed:
                self._printed.add(message)
                print(message, file=sys.stderr)  # While the bar is shown, rich puts this above it.

        history = self._run.history
        forecast = self._run.forecast
        done = len(history.steps)
        total = int(forecast.recipe.steps) if forecast else 1
        figures = ""
        if history.steps:
            last = history.steps[-1]
            left = format_seconds((total - done) * (history.seconds_per_step or 0))
            figures = f"{scores_text({'loss': last['loss']})}, peak {format_bytes(last['peak_bytes'])}, {left} left"
        doing = phase_text(history)
        if not self._progress.disable:
            self._progress.update(
                self._bar, description=doing, completed=done, total=total, figures=figures, refresh=True
            )
        elif time.monotonic() - self._logged_at_s > LOG_EVERY_S:
            self._logged_at_s = time.monotonic()
            print(", ".join(filter(None, [doing, f"step {done} of {total}", figures])), file=sys.stderr)

    def _messages(self) -> Iterator[str]:
        history = self._run.history
        forecast = self._run.forecast
        if forecast:
            yield forecast.verdict
            yield from forecast.reasons
        yield from history.notices
        for step, scores in history.scores.items():
            yield f"Step {step}: {scores_text(scores, history.scored_examples.get(step))}"
        if self._run.status == "running" and history.overfitting:  # The summary says it at the end.
            yield history.overfitting
        if history.backup:
            yield backup_text(history)


def phase_text(history: History) -> str:
    """Say what a run is doing, and how far it is with that."""
    phase = history.phase
    if phase["total"]:
        return f"{phase['doing']} ({phase['done']:,} of {phase['total']:,})"
    return phase["doing"]


# The cache.


def cache_text(entries: Sequence[cache.Entry], freed_bytes: int | None) -> str:
    """Return what the cache holds, by kind, and which runs use it. `freed_bytes` is None unless it was just pruned."""

    def size(some: Iterable[cache.Entry]) -> str:
        return format_bytes(sum(entry.size_bytes for entry in some))

    lines = [f"{cache_home()} holds {size(entries)}."]
    for kind, title in cache.KINDS.items():
        alike = [entry for entry in entries if entry.kind == kind]
        if alike:
            lines.append(f"  {size(alike):>10}  {title}")
        for run in dict.fromkeys(run for entry in alike for run in entry.used_by):
            lines.append(f"{'':14}{size(entry for entry in alike if run in entry.used_by)} in use by {run}")

    unused = [entry for entry in entries if not entry.used_by]
    if freed_bytes is not None:
        lines.append(f"Freed {format_bytes(freed_bytes)}.")
    elif unused:
        lines.append(f"`nbmem cache --prune` frees {size(unused)}.")
    foreign = cache.unrecognized()
    if foreign:
        lines.append(f"nbmem never deletes what it did not write: {len(foreign):,} here, such as {foreign[0]}.")
    lines.append("Downloaded models are in the Hub's own cache, which `hf cache` manages.")
    return printable("\n".join(lines))


# Data.


def shown_indices(count: int) -> range:
    """Return the indices of the few examples that a preview shows, spread over so many."""
    return range(0, count, max(1, count // PREVIEWED_EXAMPLES))[:PREVIEWED_EXAMPLES]


def tokens_text(examples: Sequence[Any]) -> str:
    """Say how many tokens these tokenized examples have."""
    counts = sorted(example.tokens for example in examples)
    return (
        f"{sum(counts):,} tokens, of which {sum(example.trained_tokens for example in examples):,} are trained. "
        f"The median example has {counts[len(counts) // 2]:,}, and the longest {counts[-1]:,}."
    )


def listing_text(title: str, listing: Listing) -> str:
    """Return what was read from the data: the counts, the first few examples, and all that was skipped."""
    examples = listing.examples
    lines = [f"{title}: {counted(len(examples), 'example')}, {len(listing.skipped):,} skipped", *listing.notices]
    if examples and isinstance(examples[0], Preview):
        lines += _tokenized_lines(examples)
    else:
        lines += [f"  {example.file}  {example.text}".rstrip() for example in examples[:SHOWN_EXAMPLES]]
        if len(examples) > SHOWN_EXAMPLES:
            lines.append("  ...")
    lines += [f"Skipped {skipped.file}: {skipped.reason}" for skipped in listing.skipped]
    return printable("\n".join(lines))


def _tokenized_lines(examples: Sequence[Any]) -> list[str]:
    lines = [tokens_text(examples), "As the model sees them, with the trained part in ⟦ ⟧:"]
    for index in shown_indices(len(examples))[:SHOWN_CONVERSATIONS]:
        example = examples[index]
        marked = "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in example.pieces())
        lines.append(f"  {example.place}: {example.tokens:,} tokens, {example.trained_tokens:,} trained")
        lines.append(textwrap.indent(marked, "    "))
    return lines
