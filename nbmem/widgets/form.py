"""A recipe as widgets. They are made from the settings' declarations, so a new setting or option appears by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from nbmem.data.kinds import Kind
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.source import Source
from nbmem.recipe import SETTINGS, Recipe, settings_with
from nbmem.settings import Trait
from nbmem.ui.controls import fold, named, replace_children, row
from nbmem.ui.elements import explanation
from nbmem.ui.lean import HTML, Checkbox, HBox, ToggleButtons, VBox
from nbmem.widgets import model_list, plain_words
from nbmem.widgets.field import Field, as_text

IN_VIEW = "train", "precision", "checkpointing", "max_hours"  # Beside the forecast.
FIRST_SCREEN = "data", "model", *IN_VIEW  # All others are under “More settings”.
# These name layers or depend on what trains, so they are reset when the model's family changes.
FAMILY_SPECIFIC = "frozen_precision", "fp32_layers"
DEFAULT_RANK = 16
_FORCE_HELP = "Start even if the forecast says that it cannot fit, or a setting looks like a slip"


class Form:
    """A field for every setting, and for each option of the chosen model. `changed` is called after every edit.

    Its widgets are `subject`, `data`, `model`, `method`, `choices` and `force`, which the panel lays out.
    """

    def __init__(self, recipe: Recipe, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._is_filling = False
        self._find = functools.cache(catalog.find)  # For a Hub id it asks the network.
        self._family: FamilySpec | None = None
        self._kind: Kind | None = None
        self._fields = {name: Field(name, setting, self._edited) for name, setting in SETTINGS.items()}
        self._options: dict[str, Field] = {}
        self._about = named(HTML(), "about")
        self._folded_summary = named(HTML(), "hidden")
        self._topics = named(VBox(), "topics")
        self._topic_rows: dict[str, HBox] = {}  # Of the topics that have been opened.

        subjects = [(label, kind) for kind, (label, _) in plain_words.SUBJECTS.items()]
        self._subject = named(ToggleButtons(options=subjects), "subject")
        self._subject.observe(lambda _: self._choose_subject(), "value")
        self._subject_help = HTML()
        self.method = named(ToggleButtons(options=[("Full fine-tuning", False), ("LoRA", True)]), "method")
        self.method.observe(lambda _: self._choose_method(), "value")
        self.force = Checkbox(
            description="Start anyway, despite a warning", tooltip=_FORCE_HELP, indent=False, layout={"width": "auto"}
        )
        self.force.observe(lambda _: changed(), "value")
        self.fill(recipe)

        self.subject = row(self._subject, self._subject_help)
        self.data = row(self._fields["data"].widget)
        self.model = VBox([row(self._fields["model"].widget), self._about])
        in_view = row(*(self._fields[name].widget for name in IN_VIEW), align="flex-start")
        self.choices = VBox([in_view, self._folded_summary, fold("More settings", self._open_topics)])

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

    def text_of(self, name: str) -> str:
        """Return one setting as it was typed, even while another holds a mistake."""
        return self._fields[name].text.strip()

    def set_value(self, name: str, text: str) -> None:
        """Set one setting or option, as if the user had typed it."""
        (self._options | self._fields)[name].text = text
        self._edited()

    def fill(self, recipe: Recipe) -> None:
        """Set every widget from a recipe, without calling `changed`."""
        family, source = self._find(recipe.model, recipe.random_weights)
        options = family.read_options(recipe.options)
        self._adopt(family, source)
        for name, field in self._fields.items():
            value = getattr(recipe, name)
            field.text = "" if value == field.setting.default else as_text(value, field.setting)
        for name, field in self._options.items():
            field.text = as_text(options[name]) if name in recipe.options else ""
        self._show_folded()

    def show_decided(self, asked: Recipe | None, decided: Recipe | None) -> None:
        """Show beside each `auto` what the planner made of it. Without recipes, show nothing there."""
        for name, field in self._fields.items():
            value = getattr(decided, name) if asked and getattr(asked, name) == "auto" else None
            field.show_decided(None if value == "auto" else value)

    # The user's edits.

    def _edited(self) -> None:
        self._about.value = ""
        with contextlib.suppress(ValueError):  # An unknown model, which whoever reads the recipe next reports.
            self._adopt(*self.find())
        self._show_folded()
        self._changed()

    def _choose_subject(self) -> None:
        if not self._is_filling:
            self.set_value("model", model_list.starter(self._subject.value))

    def _choose_method(self) -> None:
        if self._is_filling:
            return
        if self.method.value:
            self.set_value("lora", str(DEFAULT_RANK))
            return
        self._fields["lora_alpha"].text = ""
        if not self._fields["train"].text:  # With the whole model trained, nothing is frozen.
            self._fields["frozen_precision"].text = ""
        self.set_value("lora", "")

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        """Change the two rows of buttons inside this context without that counting as the user's edit."""
        self._is_filling = True
        try:
            yield
        finally:
            self._is_filling = False

    # Following the model.

    def _adopt(self, family: FamilySpec, source: Source) -> None:
        """Describe the chosen model. If it is of another family, offer its options and its choices for `train`."""
        self._about.value = model_list.about_html(family, source)
        if family is self._family:
            return
        is_variant = self._family is not None and self._family.name == family.name  # Such as one that reads pictures.
        kept = {name: field.text for name, field in self._options.items()} if is_variant else {}
        train = self.text_of("train")
        self._family = family
        self._show_subject(family.learns_from)
        self._options = {name: Field(name, option, self._edited) for name, option in family.options.items()}
        for name, field in self._options.items():
            field.text = kept.get(name, "")
        parts = ["all", *family.splits, "last:2", "last:4"]
        self._fields["train"].offer({part: plain_words.choice("train", part) for part in parts})
        if is_variant:
            self._fields["train"].text = train
        else:
            for name in FAMILY_SPECIFIC:
                self._fields[name].text = ""
        for topic in self._topic_rows:
            self._fill_topic(topic)

    def _show_subject(self, kind: Kind) -> None:
        if kind is self._kind:
            return
        self._kind = kind
        with self._filling():
            self._subject.value = kind
        _, meaning = plain_words.SUBJECTS[kind]
        self._subject_help.value = explanation(meaning)
        model = self._fields["model"]
        chosen = model.text
        model.offer(model_list.models_for(kind))
        model.text = chosen

    # More settings.

    def _open_topics(self) -> list[VBox]:
        self._topics.children = [
            fold(topic, functools.partial(self._open_topic, topic)) for topic in plain_words.TOPICS
        ]
        return [self._topics]

    def _open_topic(self, topic: str) -> list[HBox]:
        self._topic_rows[topic] = row(align="flex-start")
        self._fill_topic(topic)
        return [self._topic_rows[topic]]

    def _fill_topic(self, topic: str) -> None:
        """Show a topic's fields, with the common ones first."""
        fields = [
            field
            for field in self._folded_fields()
            if plain_words.topic_of(field.name, field.setting, field.name in self._options) == topic
        ]
        fields.sort(key=lambda field: Trait.COMMON not in field.setting.traits)
        replace_children(self._topic_rows[topic], [field.widget for field in fields])

    def _folded_fields(self) -> list[Field]:
        return [field for name, field in (self._options | self._fields).items() if name not in FIRST_SCREEN]

    def _show_folded(self) -> None:
        """Show on the first screen whatever is set under “More settings”, so that nothing acts unseen."""
        with self._filling():
            self.method.value = bool(self.text_of("lora"))
        filled = [field for field in self._folded_fields() if field.text.strip()]
        stated = [f"{field.label}: {field.text[:80]}{'…' if field.text[80:] else ''}" for field in filled]
        self._folded_summary.value = explanation(f"Under More settings — {' · '.join(stated)}") if stated else ""


def values_having(trait: Trait, recipe: Recipe, family: FamilySpec) -> dict[str, Any]:
    """Return the values of the settings and the options that have this trait."""
    values = vars(recipe) | family.read_options(recipe.options)
    return {name: values[name] for name in settings_with(trait, SETTINGS | dict(family.options))}
