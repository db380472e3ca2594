"""A recipe as widgets. A new setting or option appears here by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ipywidgets import HTML, Dropdown, Text, Textarea, VBox

from nbmem import settings
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import Source
from nbmem.recipe import SETTINGS, Recipe, settings_with
from nbmem.settings import Setting, Trait
from nbmem.ui.controls import fold, named, read_from, row, set_visible, write_into
from nbmem.ui.elements import div, plain, quiet
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes, format_count

OTHER = "other…"
QUESTIONS = "model", "data", "max_hours"
CHOICES = "train", "precision", "checkpointing", "optimizer"
OF_ONE_FAMILY = "frozen_precision", "fp32_layers"  # They name layers, or depend on what trains, which is reset too.


class Form:
    """`questions` is filled in first. `choices` stands beside the forecast, with all else folded under it."""

    def __init__(self, recipe: Recipe, changed: Callable[[], None]) -> None:
        self._changed, self._is_filling = changed, False
        self._find = functools.cache(catalog.find)  # For a hub id it asks the network.
        self._family: FamilySpec | None = None
        self._fields = {name: Field(name, one, self._edited) for name, one in SETTINGS.items()}
        self._options: dict[str, Field] = {}
        self._about, self._hidden = named(HTML(), "about"), named(HTML(), "hidden")
        self._folded = row(align="flex-start")
        with self._filling():
            self._fields["model"].offer(list(catalog.models()))
        self.fill(recipe)
        first, choices = (
            row(*(self._fields[name].widget for name in names), align="flex-start") for names in (QUESTIONS, CHOICES)
        )
        self.questions = VBox([first, self._about])
        more = fold("More settings", self._folded, tallest="260px")  # So that the forecast stays in view.
        self.choices = VBox([choices, self._hidden, more])

    def set_data(self, path: str) -> None:
        with self._filling():
            self._fields["data"].text = path
        self._changed()

    @property
    def recipe(self) -> Recipe:
        """Raises InputError if a widget holds something that its setting cannot be."""
        family, _ = self.find()
        typed = {name: field.text for name, field in self._options.items() if field.text.strip()}
        options = {name: value for name, value in family.read_options(typed).items() if name in typed}
        return Recipe(**{name: field.text.strip() for name, field in self._fields.items()}, options=options)

    def find(self) -> tuple[FamilySpec, Source]:
        model = SETTINGS["model"].read("model", self._fields["model"].text.strip())
        return self._find(model, self._fields["random_weights"].text == "true")

    def fill(self, recipe: Recipe) -> None:
        """Sets every widget, and reports no change."""
        family, source = self._find(recipe.model, recipe.random_weights)
        options = family.read_options(recipe.options)
        with self._filling():
            self._adopt(family, source)
            for name, field in self._fields.items():
                field.text = "" if getattr(recipe, name) == SETTINGS[name].default else as_text(getattr(recipe, name))
            for name, field in self._options.items():
                field.text = as_text(options[name]) if name in recipe.options else ""
        self._show_hidden()

    def show_decided(self, asked: Recipe | None, decided: Recipe | None) -> None:
        for name, field in self._fields.items():
            was_open = asked and decided and getattr(asked, name) == "auto" != getattr(decided, name)
            field.show_decided(getattr(decided, name) if was_open else None)

    def _edited(self) -> None:
        if self._is_filling:
            return
        with self._filling():
            self._about.value = ""
            with contextlib.suppress(ValueError):  # Whoever reads the recipe next reports it.
                self._adopt(*self.find())
        self._show_hidden()
        self._changed()

    def _hidden_fields(self) -> dict[str, "Field"]:
        fields = {name: one for name, one in (self._options | self._fields).items() if name not in QUESTIONS + CHOICES}
        return dict(sorted(fields.items(), key=lambda item: Trait.COMMON not in item[1].setting.traits))

    def _show_hidden(self) -> None:
        """No setting acts out of sight."""
        stated = [f"{one.label}: {one.text[:40]}" for one in self._hidden_fields().values() if one.text.strip()]
        self._hidden.value = div("help", plain(f"Under More settings — {' · '.join(stated)}")) if stated else ""

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        self._is_filling = True
        try:
            yield
        finally:
            self._is_filling = False

    def _adopt(self, family: FamilySpec, source: Source) -> None:
        """Another family brings its own options and splits."""
        self._about.value = _about_html(family, source)
        if family is self._family:
            return
        self._family = family
        self._options = {name: Field(name, one, self._edited) for name, one in family.options.items()}
        self._fields["train"].offer(["all", *family.splits, "last:2", "last:4"])
        for name in OF_ONE_FAMILY:
            self._fields[name].text = ""
        self._folded.children = [field.widget for field in self._hidden_fields().values()]


def _about_html(family: FamilySpec, source: Source) -> str:
    """The licence is in view before anything is downloaded."""
    entry, facts = source.entry, [family.title]
    if entry:
        facts.append(f"{format_count(entry.parameters)} parameters")
        if source.random_weights or not entry.hub_id:
            facts.append("random weights" if source.random_weights else "no weights on the Hub: set “Random weights”")
        else:
            facts.append(f"a download of {format_bytes(entry.download_bytes)}")
    licence = plain(entry.licence) if entry else "as its publisher states"
    if source.hub_id:
        link = f'href="https://huggingface.co/{plain(source.hub_id)}" target="_blank" rel="noopener"'
        licence += f" (<a {link}>model card</a>)"
    return f"{quiet(' · '.join([*facts, 'Licence:']))} {licence}"


def values_having(trait: Trait, recipe: Recipe, family: FamilySpec) -> dict[str, Any]:
    """The values of the settings and the options that have this trait."""
    values = vars(recipe) | family.read_options(recipe.options)
    return {name: values[name] for name in settings_with(trait, SETTINGS | dict(family.options))}


def as_text(value: Any) -> str:
    """As a setting's parser reads it."""
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Field:
    """A list where there are choices, a box to type in where there are none, and both where there may be others."""

    def __init__(self, name: str, setting: Setting, changed: Callable[[], None]) -> None:
        self.setting, self.label, self._heading = setting, setting.labelled(name), HTML()
        fill = {"width": "100%"}
        box = Textarea if setting.parse is settings.texts else Text
        self._box = box(placeholder=setting.hint or as_text(setting.default), continuous_update=False, layout=fill)
        self._list = Dropdown(layout=fill)
        if setting.parse is settings.boolean:
            self.offer([*setting.choices, "true", "false"], or_other=False)
        else:
            self.offer(setting.choices if len(setting.choices) > 1 else (), or_other=bool(setting.parse))
        self.show_decided(None)
        parts = [self._heading, self._list, self._box, HTML(div("help", plain(in_panel_words(setting.help))))]
        layout = {"flex": "1 1 28%" if name in QUESTIONS else "1 1 45%", "min_width": "130px"}
        self.widget = named(named(VBox(parts, layout=layout), "field"), f"set-{name}")
        self._list.observe(lambda _: self._show_box(), "value")
        for widget in (self._list, self._box):
            widget.observe(lambda _: changed(), "value")

    def offer(self, choices: Sequence[str], or_other: bool = True) -> None:
        """Sets the choices, and goes back to the default."""
        self._list.options = [*choices, *[OTHER] * or_other]
        set_visible(self._list, choices)
        self.text = ""

    @property
    def text(self) -> str:
        """Empty for the default."""
        if self._list.value == OTHER:
            return read_from(self._box)
        return "" if self._list.value == as_text(self.setting.default) else self._list.value

    @text.setter
    def text(self, text: str) -> None:
        word = text or as_text(self.setting.default)
        is_listed = word in self._list.options
        self._list.value = word if is_listed else OTHER
        write_into(self._box, "" if is_listed else text)
        self._show_box()

    def show_decided(self, value: Any) -> None:
        """Beside the label, what the planner made of an `auto`."""
        self._heading.value = div("label", self.label, "" if value is None else quiet(f" → {as_text(value)}"))

    def _show_box(self) -> None:
        set_visible(self._box, self._list.value == OTHER)
