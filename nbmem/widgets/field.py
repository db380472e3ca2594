"""One setting as widgets: its label, a list or a text box, and its help."""

from collections.abc import Callable, Sequence
from typing import Any

from ipywidgets import HTML, Dropdown, Text, Textarea, VBox

from nbmem import settings
from nbmem.settings import Setting
from nbmem.ui.controls import named, read_from, set_visible, write_into
from nbmem.ui.elements import div, plain, quiet
from nbmem.ui.wording import in_panel_words

OTHER = "other…"  # The entry of a list that shows the text box.


def as_text(value: Any) -> str:
    """Return a setting's value as text that its parser reads back."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return str(value)


class Field:
    """A list where a setting has choices, a text box where it has none, and both where other values are allowed too.

    `changed` is called after every edit. `row_share` is about how much of a row's width the field takes.
    """

    def __init__(self, name: str, setting: Setting, changed: Callable[[], None], row_share: str = "45%") -> None:
        self.setting = setting
        self.label = setting.labelled(name)
        self._heading = HTML()
        box_type = Textarea if setting.parse is settings.texts else Text
        placeholder = setting.hint or as_text(setting.default)
        self._box = box_type(placeholder=placeholder, continuous_update=False, layout={"width": "100%"})
        self._list = Dropdown(layout={"width": "100%"})
        if setting.parse is settings.boolean:
            self.offer([*setting.choices, "true", "false"], or_other=False)
        else:
            has_a_choice = len(setting.choices) > 1  # A lone `auto` or `off` is simply typed.
            self.offer(setting.choices if has_a_choice else (), or_other=setting.parse is not None)
        self.show_decided(None)

        help = HTML(div("help", plain(in_panel_words(setting.help))))
        layout = {"flex": f"1 1 {row_share}", "min_width": "130px"}
        self.widget = named(
            named(VBox([self._heading, self._list, self._box, help], layout=layout), "field"), f"set-{name}"
        )
        self._list.observe(lambda _: self._show_box(), "value")
        for widget in (self._list, self._box):
            widget.observe(lambda _: changed(), "value")

    def offer(self, choices: Sequence[str], or_other: bool = True) -> None:
        """Set the list's choices, and go back to the default."""
        self._list.options = [*choices, OTHER] if or_other else list(choices)
        set_visible(self._list, choices)
        self.text = ""

    @property
    def text(self) -> str:
        """The value as text. It is empty for the default."""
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
        """Show beside the label what the planner made of an `auto`. None shows nothing."""
        decided = "" if value is None else quiet(f" → {as_text(value)}")
        self._heading.value = div("label", self.label, decided)

    def _show_box(self) -> None:
        set_visible(self._box, self._list.value == OTHER)
