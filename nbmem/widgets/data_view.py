"""What was read from the data and how, and each file that was not."""

import contextlib
import threading
import uuid
from pathlib import Path
from typing import Any

from ipywidgets import HTML, VBox

from nbmem.api import launch
from nbmem.data.examples import Example, Listing
from nbmem.data.split import hold_out
from nbmem.errors import InputError, RunError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe
from nbmem.settings import Trait
from nbmem.ui.controls import Latest, named
from nbmem.ui.elements import div, folded, heading, note, plain, quiet, table
from nbmem.ui.media import example_html
from nbmem.ui.terminal import tokens_text
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_seconds
from nbmem.widgets.form import values_having

SHOWN_EXAMPLES, SHOWN_SKIPS = 4, 1000


class DataView:
    """Listing can take minutes, so it is done again only when a setting changes, or the files in the folder itself."""

    def __init__(self) -> None:
        self._page = named(HTML(), "data")
        self.widget = VBox([self._page])
        self._aside, self._reading = Latest(), threading.Lock()
        self._wanted: Any = None
        self._last: tuple[Any, str, str] = (None, "", "")  # What was read, its page, and its name.

    def show(self, recipe: Recipe, family: FamilySpec) -> None:
        def draw() -> None:
            html, name = self._read(recipe)
            if self._wanted == wanted:
                self._page.value = html
            if family.has_tokens and name and self._wanted == wanted:
                html = _as_tokenized(recipe, html)
                if self._wanted == wanted:
                    self._page.value = html

        wanted = _what_is_read(recipe)
        if wanted == self._wanted:
            return
        self._wanted = wanted
        self._page.value = quiet("Reading the data…" if recipe.data else family.data_help)
        if recipe.data:
            self._aside.do(draw)

    def has_other_files(self, recipe: Recipe) -> bool:
        """Whether the same place holds other files than when it was last shown."""
        *settings, changed_at = _what_is_read(recipe)
        return bool(self._wanted) and list(self._wanted[:-1]) == settings and self._wanted[-1] != changed_at

    def forget(self) -> None:
        self._wanted, self._last = None, (None, "", "")

    def name_listing(self, recipe: Recipe) -> str:
        """New for each reading, so that the forecaster knows when to read again. Empty if the data is unusable."""
        return self._read(recipe)[1]

    def _read(self, recipe: Recipe) -> tuple[str, str]:
        with self._reading:
            if self._last[0] != (what := _what_is_read(recipe)):
                try:
                    self._last = what, preview_html(*read_data(recipe)), uuid.uuid4().hex
                except InputError as error:
                    self._last = what, note(in_panel_words(error), "bad"), ""
            return self._last[1:]


def _as_tokenized(recipe: Recipe, as_read_html: str) -> str:
    try:
        return preview_html(*launch.listings(recipe))
    except (InputError, RunError) as error:  # Such as a gated model, whose forecast needs no token.
        return as_read_html + note(f"The tokens cannot be shown. {in_panel_words(error)}", "warning")


def preview_html(listing: Listing, held: Listing | None) -> str:
    if held:
        return listing_html(listing, "examples") + listing_html(held, "held out for validation", shown_count=0)
    return listing_html(
        listing, f"examples, of which {len(hold_out(listing.examples)[1]):,} are held out for validation"
    )


def _example_html(one: Example) -> str:
    if one.height or one.duration_s:
        return f"<div>{example_html(one)}{plain(one.text)} {quiet(_short(one.file))}</div>"
    marked = "".join(f"<mark>{plain(text)}</mark>" if trains else plain(text) for text, trains in one.pieces())
    counts = f": {one.tokens:,} tokens, {one.trained_tokens:,} trained" if one.tokens else ""
    return f"<div>{quiet(_short(one.place) + counts)}<pre>{marked}</pre></div>"


def listing_html(listing: Listing, noun: str, shown_count: int = SHOWN_EXAMPLES) -> str:
    examples, skipped = listing.examples, listing.skipped
    shown = examples[:: max(1, len(examples) // SHOWN_EXAMPLES)][:shown_count]
    sound_s = sum(one.duration_s for one in examples if not one.height)
    html = heading(f"{len(examples):,} {noun}", quiet(f"{format_seconds(sound_s)} of sound") if sound_s else "")
    html += div("examples", *map(_example_html, shown))
    counts = [f"{tokens_text(examples)} The trained part is marked."] if shown and shown[0].tokens else []
    html += div("help", " ".join(plain(in_panel_words(line)) for line in counts + listing.notices))
    if skipped:
        reasons = [(plain(_short(one.file)), plain(in_panel_words(one.reason))) for one in skipped[:SHOWN_SKIPS]]
        more = quiet(f"These are the first {SHOWN_SKIPS:,}.") if len(skipped) > SHOWN_SKIPS else ""
        html += folded(f"{len(skipped):,} skipped", table(reasons, scrolls=True) + more, tone="warning")
    return html


def _what_is_read(recipe: Recipe) -> tuple:
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    return (
        family.name,
        family.has_tokens and (recipe.model, recipe.random_weights),
        values_having(Trait.DATA, recipe, family),
        _changed_at(recipe.data),
    )


def _changed_at(data: str | None) -> list[int]:
    """A folder's time changes when a file is added to it or removed, but not when its list is edited."""
    times_ns = []
    for name in ("", "metadata.csv") if data else ():
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            times_ns.append(Path(str(data), name).expanduser().stat().st_mtime_ns)
    return times_ns


def _short(file: str) -> str:
    """With its folder, because files in different folders often share a name."""
    return str(Path(*Path(file).parts[-2:]))
