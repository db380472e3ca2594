"""A recipe as widgets. They are made from the settings' declarations, so a new setting or option appears by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ipywidgets import HTML, HBox, VBox

from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import Source
from nbmem.recipe import SETTINGS, Recipe, settings_with
from nbmem.settings import Trait
from nbmem.ui.controls import fold, named, row
from nbmem.ui.elements import div, plain, quiet
from nbmem.units import format_bytes, format_count
from nbmem.widgets.field import Field, as_text

QUESTIONS = "model", "data", "max_hours"  # At the top of the panel.
CHOICES = "train", "precision", "checkpointing", "optimizer"  # Beside the forecast. All others are folded away.
# These name layers or depend on what trains, so they are reset when the model's family changes.
FAMILY_SPECIFIC = "frozen_precision", "fp32_layers"


class Form:
    """A field for every setting, and for each option of the chosen model. `changed` is called after every edit."""

    def __init__(self, recipe: Recipe, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._is_filling = False
        self._find = functools.cache(catalog.find)  # For a Hub id it asks the network.
        self._family: FamilySpec | None = None
        self._fields = {
            name: Field(name, setting, self._edited, "28%" if name in QUESTIONS else "45%")
            for name, setting in SETTINGS.items()
        }
        self._options: dict[str, Field] = {}
        self._about = named(HTML(), "about")
        self._folded_summary = named(HTML(), "hidden")
        self._folded = row(align="flex-start")
        with self._filling():
            self._fields["model"].offer(list(catalog.models()))
        self.fill(recipe)

        self.questions = VBox([self._row_of(QUESTIONS), self._about])
        more = fold("More settings", self._folded, tallest="260px")  # So that the forecast stays in view.
        self.choices = VBox([self._row_of(CHOICES), self._folded_summary, more])

    @property
    def recipe(self) -> Recipe:
        """The recipe that the widgets show. It raises if one holds something that its setting cannot be."""
        family, _ = self.find()
        typed = {name: field.text for name, field in self._options.items() if field.text.strip()}
        options = {name: value for name, value in family.read_options(typed).items() if name in typed}
        return Recipe(**{name: field.text.strip() for name, field in self._fields.items()}, options=options)

    def find(self) -> tuple[FamilySpec, Source]:
        """Return the family of the chosen model, and where its files are."""
        model = SETTINGS["model"].read("model", self._fields["model"].text.strip())
        return self._find(model, self._fields["random_weights"].text == "true")

    def set_value(self, name: str, text: str) -> None:
        """Set one setting or option, as if the user had typed it."""
        with self._filling():
            (self._options | self._fields)[name].text = text
        self._edited()

    def fill(self, recipe: Recipe) -> None:
        """Set every widget from a recipe, without calling `changed`."""
        family, source = self._find(recipe.model, recipe.random_weights)
        options = family.read_options(recipe.options)
        with self._filling():
            self._adopt(family, source)
            for name, field in self._fields.items():
                value = getattr(recipe, name)
                field.text = "" if value == field.setting.default else as_text(value)
            for name, field in self._options.items():
                field.text = as_text(options[name]) if name in recipe.options else ""
        self._show_folded_summary()

    def show_decided(self, asked: Recipe | None, decided: Recipe | None) -> None:
        """Show beside each `auto` what the planner made of it. Without recipes, show nothing there."""
        for name, field in self._fields.items():
            value = getattr(decided, name) if asked and getattr(asked, name) == "auto" else None
            field.show_decided(None if value == "auto" else value)

    def _row_of(self, names: Sequence[str]) -> HBox:
        return row(*(self._fields[name].widget for name in names), align="flex-start")

    def _edited(self) -> None:
        if self._is_filling:
            return
        with self._filling():
            self._about.value = ""
            with contextlib.suppress(ValueError):  # An unknown model, which whoever reads the recipe next reports.
                self._adopt(*self.find())
        self._show_folded_summary()
        self._changed()

    def _folded_fields(self) -> list[Field]:
        """Return the fields under "More settings", with the common ones first."""
        fields = [field for name, field in (self._options | self._fields).items() if name not in QUESTIONS + CHOICES]
        return sorted(fields, key=lambda field: Trait.COMMON not in field.setting.traits)

    def _show_folded_summary(self) -> None:
        """List the folded settings that are not at their defaults, so that none acts unseen."""
        stated = [f"{field.label}: {field.text[:40]}" for field in self._folded_fields() if field.text.strip()]
        html = div("help", plain(f"Under More settings — {' · '.join(stated)}")) if stated else ""
        self._folded_summary.value = html

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        """Change widgets inside this context without that counting as the user's edit."""
        self._is_filling = True
        try:
            yield
        finally:
            self._is_filling = False

    def _adopt(self, family: FamilySpec, source: Source) -> None:
        """Describe the chosen model. If it is of another family, offer its options and its choices for `train`."""
        self._about.value = _about_html(family, source)
        if family is self._family:
            return
        self._family = family
        self._options = {name: Field(name, option, self._edited) for name, option in family.options.items()}
        self._fields["train"].offer(["all", *family.splits, "last:2", "last:4"])
        for name in FAMILY_SPECIFIC:
            self._fields[name].text = ""
        self._folded.children = [field.widget for field in self._folded_fields()]


def _about_html(family: FamilySpec, source: Source) -> str:
    """Return a line on the model, so that its size and its licence are in view before anything is downloaded."""
    entry = source.entry
    facts = [family.title]
    licence = "as its publisher states"
    if entry:
        licence = plain(entry.licence)
        facts.append(f"{format_count(entry.parameters)} parameters")
        if source.random_weights:
            facts.append("random weights")
        elif entry.hub_id:
            facts.append(f"a download of {format_bytes(entry.download_bytes)}")
        else:
            facts.append("no weights on the Hub: set “Random weights”")
    if source.hub_id:
        link = f'href="https://huggingface.co/{plain(source.hub_id)}" target="_blank" rel="noopener"'
        licence += f" (<a {link}>model card</a>)"
    return f"{quiet(' · '.join([*facts, 'Licence:']))} {licence}"


def values_having(trait: Trait, recipe: Recipe, family: FamilySpec) -> dict[str, Any]:
    """Return the values of the settings and the options that have this trait."""
    values = vars(recipe) | family.read_options(recipe.options)
    return {name: values[name] for name in settings_with(trait, SETTINGS | dict(family.options))}
