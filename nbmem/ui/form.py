"""A recipe as widgets. A new setting or option appears here by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from ipywidgets import HTML, VBox

from nbmem import catalog
from nbmem.catalog.entries import FamilyEntry
from nbmem.catalog.source import Source
from nbmem.recipe import SETTINGS, Recipe
from nbmem.ui.controls import fold, named, row
from nbmem.ui.elements import plain, quiet
from nbmem.ui.fields import Field, as_text
from nbmem.units import format_bytes, format_count

DATA = ("data", "validation_data")
IN_VIEW = (
    *("batch_size", "steps", "lr"),
    *("precision", "checkpointing", "optimizer", "step_in_backward", "micro_batch_size", "offload"),
    *("gpus", "engine", "backup"),
)
OPTIONS_IN_VIEW = 3


class Form:
    def __init__(self, recipe: Recipe, changed: Callable[[], None], under_data: VBox) -> None:
        self._changed, self._is_filling = changed, False
        self._find = functools.cache(catalog.find)  # For a hub id it asks the network.
        self._family: FamilyEntry | None = None
        self._fields = {name: Field(name, one, self._edited, name == "model") for name, one in SETTINGS.items()}
        self._options: dict[str, Field] = {}
        self._about = named(HTML(), "about")
        self._own, self._rare = row(align="flex-start"), row(align="flex-start")
        with self._filling():
            self._fields["model"].offer(list(catalog.models()), hint="A hub id or a folder")
            self._fields["checkpointing"].offer(SETTINGS["checkpointing"].choices, hint="A share, such as 0.5")
        self.fill(recipe)
        model, data = row(self._fields["model"].widget), row(*(self._fields[name].widget for name in DATA))
        common = row(*(self._fields[name].widget for name in IN_VIEW), align="flex-start")
        self.widget = VBox([model, self._about, data, under_data, self._own, common, fold("More settings", self._rare)])

    @property
    def recipe(self) -> Recipe:
        """Raises InputError if a widget holds something that its setting cannot be."""
        family, _ = self.find()
        stated = {name: field.text for name, field in self._options.items() if field.text.strip()}
        options = {name: value for name, value in family.read_options(stated).items() if name in stated}
        return Recipe(**{name: field.text.strip() for name, field in self._fields.items()}, options=options)

    def find(self) -> tuple[FamilyEntry, Source]:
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
        self._changed()

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        self._is_filling = True
        try:
            yield
        finally:
            self._is_filling = False

    def _adopt(self, family: FamilyEntry, source: Source) -> None:
        """Another family brings its own options and splits."""
        self._about.value = _about_html(family, source)
        if family is self._family:
            return
        self._family, fields = family, self._fields
        self._options = {name: Field(name, one, self._edited) for name, one in family.options.items()}
        fields["train"].offer(["all", *family.splits, "last:2", "last:4"], hint="last:N, or glob patterns")
        options = [field.widget for field in self._options.values()]
        rare = [field.widget for name, field in fields.items() if name not in ("model", "train", *DATA, *IN_VIEW)]
        self._own.children = [*options[:OPTIONS_IN_VIEW], fields["train"].widget]
        self._rare.children = [*options[OPTIONS_IN_VIEW:], *rare]


def _about_html(family: FamilyEntry, source: Source) -> str:
    """The licence is in view before anything is downloaded."""
    entry, facts = source.entry, [family.title]
    if entry:
        facts.append(f"{format_count(entry.parameters)} weights")
        if source.random_weights or not entry.hub_id:
            facts.append("random weights" if source.random_weights else "none on the hub: set random weights")
        else:
            facts.append(f"a download of {format_bytes(entry.download_bytes)}")
    licence = plain(entry.licence) if entry else "as its publisher states"
    if source.hub_id:
        link = f'href="https://huggingface.co/{plain(source.hub_id)}" target="_blank" rel="noopener"'
        licence += f" (<a {link}>model card</a>)"
    return f"{quiet(' · '.join(facts))}<br>{quiet('Licence:')} {licence}"
