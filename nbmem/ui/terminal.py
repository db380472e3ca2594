"""Runs and data as plain text."""

import contextlib
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

from nbmem.data.examples import Example, Listing
from nbmem.files import printable
from nbmem.places import cache_home
from nbmem.runs import cache
from nbmem.runs.history import History
from nbmem.runs.record import RunRecord
from nbmem.units import format_bytes, format_score, format_seconds

SHOWN_EXAMPLES, SHOWN_CONVERSATIONS, SHOWN_CHARACTERS = 5, 2, 300
WORST_TITLE = "The worst validation examples. Check their labels."
LOG_EVERY_S = 15  # Where the output is a file, a redrawn bar would fill it.


def scores_text(scores: dict[str, float], examples: int | None = None) -> str:
    """`examples` are those behind the error rates."""
    named = (f"{name if name == 'loss' else name.upper()} {format_score(name, scores[name])}" for name in scores)
    return ", ".join(named) + (f" (on {examples:,} examples)" if examples and len(scores) > 1 else "")


def worst_text(worst: Sequence[dict[str, Any]]) -> str:
    lines = [WORST_TITLE]
    for miss in worst:
        lines.append(f"  {miss['place']}: {scores_text({miss['metric']: miss['value']})}")
        shown = ["input"] * (miss["metric"] == "loss") + ["label", "output"]
        lines += [f"    {name:<8}{shortened(miss[name])}" for name in shown]
    return printable("\n".join(lines))


def shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}…"


def backup_text(history: History) -> str:
    """Where the last checkpoint is, and whether that is certain."""
    folder, step, confirmed_step, problem = (
        history.backup[key] for key in ("folder", "step", "confirmed_step", "problem")
    )
    if not step:
        text = f"No checkpoint has been copied to {folder} yet."
    else:
        verb = "and the model are" if history.backup["model"] else "is"
        text = f"The checkpoint of step {step:,} {verb} in {folder}"
        if step == confirmed_step:
            text += ", confirmed."
        else:
            earlier = f" (step {confirmed_step:,} is)" if confirmed_step else ""
            text += f", but the upload is not confirmed{earlier}. Before you leave, call run.confirm_backup()."
    if history.saved_step > step:
        text += f" The checkpoint of step {history.saved_step:,} is only on this machine so far."
    return text + (f" Copying failed: {problem}." if problem else "")


@contextlib.contextmanager
def progress_bar(run: RunRecord) -> Iterator[Callable[[], None]]:
    said: set[str] = set()
    logged_at_s = time.monotonic()

    def refresh() -> None:
        nonlocal logged_at_s
        history, forecast = run.history, run.forecast
        lines = [forecast.verdict, *forecast.reasons] if forecast else []
        counts = history.scored_examples
        lines += history.notices + [
            f"Step {at}: {scores_text(one, counts.get(at))}" for at, one in history.scores.items()
        ]
        lines += filter(None, [history.overfitting if run.status == "running" else None])
        for line in lines + ([backup_text(history)] if history.backup else []):
            if line not in said:
                said.add(line)
                tqdm.write(line, sys.stderr)
        phase, bar.n = history.phase, len(history.steps)
        bar.total = int(forecast.recipe.steps) if forecast else 1
        bar.desc = phase["doing"] + (f" ({phase['done']} of {phase['total']})" if phase["total"] else "")
        if history.steps:
            last, left_s = history.steps[-1], (bar.total - bar.n) * (history.seconds_per_step or 0)
            loss = scores_text({"loss": last["loss"]})
            bar.postfix = f"{loss}, peak {format_bytes(last['peak_bytes'])}, {format_seconds(left_s)} left"
        if sys.stderr.isatty():
            bar.refresh()
        elif time.monotonic() - logged_at_s > LOG_EVERY_S:
            logged_at_s = time.monotonic()
            print(
                f"{bar.desc}, step {bar.n} of {bar.total}{f', {bar.postfix}' if bar.postfix else ''}", file=sys.stderr
            )

    with open_bar() as bar:
        yield refresh


def open_bar() -> tqdm:
    layout = "{desc} |{bar:20}| {n}/{total}{postfix}"
    bar = tqdm(total=1, bar_format=layout, leave=False, disable=not sys.stderr.isatty())
    bar.desc = bar.postfix = ""
    return bar


def run_text(run: RunRecord) -> str:
    forecast = run.forecast
    lines = [f"The run {run.status} after {run.steps} steps."]
    lines += [
        f"{name:<8}{scores_text(scores)}" for name, scores in (("Before", run.before), ("After", run.after)) if scores
    ]
    if forecast and run.peak_bytes:
        measured = f"{format_bytes(run.peak_bytes)} measured on {forecast.hardware}"
        lines.append(f"{'Peak':<8}{measured}; the forecast was {format_bytes(forecast.peak_bytes)}")
    if run.status == "finished":
        if run.model:
            lines.append(f"{'Model':<8}{run.model}" + f", of step {run.model_step}" * (run.model_step != run.steps))
        if run.result != run.model:
            lines.append(f"{'Adapter' if run.recipe.lora else 'Delta':<8}{run.result}")
        lines += filter(
            None, [run.history.regression, run.history.overfitting, worst_text(run.worst) if run.worst else ""]
        )
    else:
        lines.append(f"Go on with: nbmem resume {run.folder}")
    return "\n".join(lines + ([backup_text(run.history)] if run.backup else []))


def cache_text(entries: Sequence[cache.Entry], freed_bytes: int | None) -> str:
    def size(some: Iterable[cache.Entry]) -> str:
        return format_bytes(sum(entry.size_bytes for entry in some))

    lines = [f"{cache_home()} holds {size(entries)}."]
    for kind, title in cache.KINDS.items():
        if alike := [entry for entry in entries if entry.kind == kind]:
            lines.append(f"  {size(alike):>10}  {title}")
            for run in dict.fromkeys(run for entry in alike for run in entry.used_by):
                lines.append(f"{'':14}{size(entry for entry in alike if run in entry.used_by)} in use by {run}")
    if freed_bytes is not None:
        lines.append(f"Freed {format_bytes(freed_bytes)}.")
    elif unused := [entry for entry in entries if not entry.used_by]:
        lines.append(f"`nbmem cache --prune` frees {size(unused)}.")
    return printable("\n".join([*lines, "Downloaded models are in the Hub's own cache, which `hf cache` manages."]))


def tokens_text(examples: Sequence[Example]) -> str:
    counts = sorted(one.tokens for one in examples)
    return (
        f"{sum(counts):,} tokens, of which {sum(one.trained_tokens for one in examples):,} are trained. "
        f"The median example has {counts[len(counts) // 2]:,}, and the longest {counts[-1]:,}."
    )


def _tokenized_lines(examples: Sequence[Example]) -> list[str]:
    lines = [tokens_text(examples), "As the model sees them, with the trained part in ⟦ ⟧:"]
    for one in examples[:SHOWN_CONVERSATIONS]:
        marked = "".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in one.pieces())
        lines += [
            f"  {one.place}: {one.tokens:,} tokens, {one.trained_tokens:,} trained",
            textwrap.indent(marked, " " * 4),
        ]
    return lines


def listing_text(title: str, listing: Listing) -> str:
    lines = [f"{title}: {len(listing.examples):,} examples, {len(listing.skipped):,} skipped", *listing.notices]
    if any(one.tokens for one in listing.examples):
        lines += _tokenized_lines(listing.examples)
    else:
        lines += [f"  {example.file}  {example.text}".rstrip() for example in listing.examples[:SHOWN_EXAMPLES]]
        lines += ["  ..."] * (len(listing.examples) > SHOWN_EXAMPLES)
    return printable("\n".join(lines + [f"Skipped {one.file}: {one.reason}" for one in listing.skipped]))
