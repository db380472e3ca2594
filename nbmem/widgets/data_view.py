"""The panel's preview of the data. Reading can take minutes, so it is done on a thread, and only when it must be."""

import threading
import uuid
from typing import Any, NamedTuple

from nbmem.api import launch
from nbmem.errors import InputError, RunError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.dataset import read_sides, require_mostly_usable
from nbmem.recipe import Recipe
from nbmem.settings import Trait
from nbmem.ui.controls import Choices, Setter, named
from nbmem.ui.elements import note, quiet
from nbmem.ui.lean import HTML, VBox
from nbmem.ui.preview import preview_html
from nbmem.ui.redrawing import Latest
from nbmem.ui.wording import in_panel_words
from nbmem.widgets.form import values_having
from nbmem.widgets.run_folders import data_changed_at_ns


class _Request(NamedTuple):
    """All that a reading of the data depends on."""

    settings: tuple[Any, ...]
    changed_at_ns: tuple[int, ...]


class _Reading(NamedTuple):
    """The outcome of reading the data once."""

    request: _Request
    html: str
    name: str  # A fresh id for each reading, so that the forecaster knows when to reread. Empty if reading failed.
    error: InputError | None
    example_count: int = 0  # With their repeats.


class DataView:
    """Shows what was read from the data. Where that raises a question, it offers the answers."""

    def __init__(self, set_value: Setter) -> None:
        self._page = named(HTML(), "data")
        self._choices = Choices(set_value)
        self.widget = VBox([self._page, self._choices.widget])
        self._background = Latest()
        self._read_lock = threading.Lock()
        self._wanted: _Request | None = None  # What the page is to show.
        self._last: _Reading | None = None

    def show(self, recipe: Recipe, family: FamilySpec) -> None:
        """Show this recipe's data, unless it is shown already."""
        request = _request_for(recipe)
        if request == self._wanted:
            return
        self._wanted = request
        self._page.value = quiet("Reading the data…" if recipe.data else family.data_help)
        self._choices.offer(None)
        if recipe.data:
            self._background.do(lambda: self._draw(recipe, family, request))

    def forget(self) -> None:
        """Make the next `show` read the data again."""
        self._wanted = None
        self._last = None

    def name_listing(self, recipe: Recipe) -> str:
        """Return the forecaster's cache key for this recipe's data, or "" if the data cannot be read."""
        return self._read(recipe).name

    def is_usable(self, recipe: Recipe) -> bool:
        """Return whether a run could start on this recipe's data."""
        return self._read(recipe).error is None

    def count(self, recipe: Recipe) -> int:
        """Return how many examples the data has, or 0 if it cannot be used."""
        return self._read(recipe).example_count

    def _draw(self, recipe: Recipe, family: FamilySpec, request: _Request) -> None:
        """Show the raw data, and then for text its tokens, which is slower. Stop if the form changes meanwhile."""
        reading = self._read(recipe)
        if request != self._wanted:
            return
        self._page.value = reading.html
        self._choices.offer(reading.error)
        if family.has_tokens and not reading.error:
            html = _as_tokenized(recipe, reading.html)
            if request == self._wanted:
                self._page.value = html

    def _read(self, recipe: Recipe) -> _Reading:
        with self._read_lock:
            request = _request_for(recipe)
            reading = self._last
            if reading is None or reading.request != request:
                reading = self._last = _read_anew(recipe, request)
            return reading


def _read_anew(recipe: Recipe, request: _Request) -> _Reading:
    try:
        listing, validation = read_sides(recipe)
    except InputError as error:
        return _Reading(request, note(in_panel_words(error), "bad"), "", error)
    html = preview_html(listing, validation)
    try:
        require_mostly_usable(len(listing.examples), listing.skipped, recipe.max_skipped)
    except InputError as error:
        return _Reading(request, html + note(in_panel_words(error), "bad"), uuid.uuid4().hex, error)
    return _Reading(request, html, uuid.uuid4().hex, None, sum(example.repeats for example in listing.examples))


def _as_tokenized(recipe: Recipe, as_read_html: str) -> str:
    try:
        return preview_html(*launch.listings(recipe))
    except (InputError, RunError) as error:  # Such as for a gated model, whose forecast needs no token.
        return as_read_html + note(f"The tokens cannot be shown. {in_panel_words(error)}", "warning")


def _request_for(recipe: Recipe) -> _Request:
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    tokenizer = (recipe.model, recipe.random_weights) if family.has_tokens else None
    settings = family.name, tokenizer, recipe.max_skipped, values_having(Trait.DATA, recipe, family)
    return _Request(settings, data_changed_at_ns(recipe))
