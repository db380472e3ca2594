"""The widget for one setting, chosen by how the setting is declared."""

from collections.abc import Callable, Sequence
from typing import Any

from ipywidgets import HTML, Dropdown, Text, Textarea, VBox

from nbmem import settings
from nbmem.settings import Setting
from nbmem.ui.controls import named, set_visible
from nbmem.ui.elements import plain, quiet

OTHER = "other…"
LABELS = {
    **{"lr": "Learning rate", "train": "What trains", "micro_batch_size": "Micro-batch", "fp32_layers": "fp32 layers"},
    **{"gpu_memory": "GPU memory", "gpus": "GPUs", "ema": "EMA", "ctc_weight": "CTC weight"},
    "deepspeed_config": "DeepSpeed config",
}


def as_text(value: Any) -> str:
    """As a setting's parser reads it."""
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Field:
    """A list where there are choices, a box to type in where there are none, and both where there may be others."""

    def __init__(self, name: str, setting: Setting, changed: Callable[[], None], wide: bool = False) -> None:
        self._name, self._setting, self._label = name, setting, HTML()
        fill = {"width": "100%"}
        box = Textarea if setting.parse is settings.texts else Text
        self._box = box(placeholder=as_text(setting.default), continuous_update=False, layout=fill)
        self._list = Dropdown(layout=fill)
        if setting.parse is settings.boolean:
            self.offer([*setting.choices, "true", "false"], or_other=False)
        else:
            self.offer(setting.choices if len(setting.choices) > 1 else (), or_other=bool(setting.parse))
        self.show_decided(None)
        layout = {"flex": "1 1 100%" if wide else "1 1 30%", "min_width": "120px"}
        self.widget = named(named(VBox([self._label, self._list, self._box], layout=layout), "field"), f"set-{name}")
        self._list.observe(lambda _: self._show_box(), "value")
        for widget in (self._list, self._box):
            widget.observe(lambda _: changed(), "value")

    def offer(self, choices: Sequence[str], or_other: bool = True, hint: str = "") -> None:
        """Sets the choices, and goes back to the default."""
        self._list.options = [*choices, *[OTHER] * or_other]
        self._box.placeholder = hint or self._box.placeholder
        set_visible(self._list, choices)
        self.text = ""

    @property
    def text(self) -> str:
        """Empty for the default."""
        if self._list.value == OTHER:
            return self._box.value
        return "" if self._list.value == as_text(self._setting.default) else self._list.value

    @text.setter
    def text(self, text: str) -> None:
        word = text or as_text(self._setting.default)
        is_listed = word in self._list.options
        self._list.value, self._box.value = (word, "") if is_listed else (OTHER, text)
        self._show_box()

    def show_decided(self, value: Any) -> None:
        """Beside the label, what the planner made of an `auto`."""
        label = LABELS.get(self._name, self._name.replace("_", " ").capitalize())
        decided = "" if value is None else quiet(f" → {as_text(value)}")
        self._label.value = f'<div class="nbmem-label" title="{plain(self._setting.help)}">{label}{decided}</div>'

    def _show_box(self) -> None:
        set_visible(self._box, self._list.value == OTHER)
