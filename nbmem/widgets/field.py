"""One setting as widgets: its label, a list or a text box, and its help."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nbmem import data_sets, settings
from nbmem.settings import Setting
from nbmem.ui.controls import named, read_from, set_visible, write_into
from nbmem.ui.elements import div, explanation, plain, quiet
from nbmem.ui.lean import HTML, Dropdown, Text, Textarea, VBox
from nbmem.ui.wording import in_panel_words
from nbmem.widgets import plain_words

OTHER = "other…"  # The entry of a list that shows the text box.


def as_text(value: Any, setting: Setting | None = None) -> str:
    """Return a setting's value as text that its parser reads back."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if setting and setting.parse is data_sets.parse:
        return data_sets.as_text(value)
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    if setting and setting.parse is settings.hours:
        written = f"{value:g} h" if value >= 1 else f"{60 * value:g} min"
        return written if settings.hours(written) == value else str(value)
    return str(value)


class Field:
    """A list where a setting has choices, a text box where it has none, and both where other values are allowed too.

    It holds its value itself, and makes its widgets only once `widget` is asked for: most fields are never opened.
    `changed` is called after each of the user's edits.
    """

    def __init__(self, name: str, setting: Setting, changed: Callable[[], None]) -> None:
        self.name = name
        self.setting = setting
        self.label = setting.labelled(name)
        self._changed = changed
        self._default = as_text(setting.default)
        self._choices: dict[str, str] = {}  # The label of each value in the list.
        self._listed = ""  # The list's last choice. It still holds while the box under “other…” is empty.
        self._typed = ""
        self._decided = ""
        self._has_widgets = False
        self._is_drawing = False

        self._takes_text = setting.parse not in (None, settings.boolean)
        values = list(setting.choices)
        if setting.parse is settings.boolean:
            values += ["true", "false"]
        if len(values) > 1:  # A lone `auto` or `off` is simply typed.
            self.offer({value: plain_words.choice(name, value) for value in values})

    def offer(self, choices: Mapping[str, str]) -> None:
        """Set the list's choices, each with its label, and go back to the default or else to the first."""
        self._choices = dict(choices)
        self._listed = self._default if self._default in choices else next(iter(choices))
        self.text = ""

    @property
    def text(self) -> str:
        """The value as text. It is empty for the default."""
        if self._typed.strip():
            return self._typed
        return "" if self._listed == self._default else self._listed

    @text.setter
    def text(self, text: str) -> None:
        word = text or self._default
        if word in self._choices:
            self._listed = word
            text = ""
        self._typed = text
        self._draw()

    def show_decided(self, value: Any) -> None:
        """Show beside the label what the planner made of an `auto`. None shows nothing."""
        self._decided = "" if value is None else plain_words.decided(self.name, as_text(value))
        if self._has_widgets:
            self._draw_heading()

    @functools.cached_property
    def widget(self) -> VBox:
        """The label, the list, the box and the help, above each other."""
        self._heading = HTML()
        box_type = Textarea if self.setting.parse is settings.texts else Text
        placeholder = self.setting.hint or self._default
        self._box = box_type(placeholder=placeholder, continuous_update=False, layout={"width": "100%"})
        self._list = Dropdown(layout={"width": "100%"})
        self._has_widgets = True
        self._draw()
        self._draw_heading()
        for widget in (self._list, self._box):
            widget.observe(lambda _: self._take_edit(), "value")

        help = plain_words.HELP.get(self.name) or in_panel_words(self.setting.help)
        layout = {"flex": "1 1 45%", "min_width": "130px"}
        box = VBox([self._heading, self._list, self._box, HTML(explanation(help))], layout=layout)
        return named(named(box, "field"), f"set-{self.name}")

    def _take_edit(self) -> None:
        if self._is_drawing:
            return
        before = self.text
        is_other = self._list.value == OTHER
        set_visible(self._box, is_other)
        self._typed = read_from(self._box) if is_other else ""
        if not is_other:
            self._listed = self._list.value
        if self.text != before:
            self._changed()

    def _draw(self) -> None:
        if not self._has_widgets:
            return
        options = [(label, value) for value, label in self._choices.items()]
        if self._takes_text or self._typed or not options:
            options.append((OTHER, OTHER))
        is_other = bool(self._typed) or not self._choices
        self._is_drawing = True
        try:
            if list(self._list.options) != options:
                self._list.options = options
            self._list.value = OTHER if is_other else self._listed
            write_into(self._box, self._typed)
        finally:
            self._is_drawing = False
        set_visible(self._list, self._choices)
        set_visible(self._box, is_other)

    def _draw_heading(self) -> None:
        self._heading.value = div("label", plain(self.label), quiet(f" · {self._decided}") if self._decided else "")
