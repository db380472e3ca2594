"""ipywidgets' own widgets, made to share their layouts and styles.

Each widget normally brings a layout and a style of its own, which are widgets too. A reloaded page rebuilds them all
in one go. If JupyterLab's two seconds of waiting for a widget end meanwhile, it shows "model not found" for good. So
the fewer there are, the surer a reload is. A shared layout must never be changed: `change_layout` swaps it.
"""

from typing import Any

import ipywidgets
from ipywidgets import Layout

_shared: dict[tuple[Any, ...], Any] = {}


def _shared_instance(kind: type, values: dict[str, Any]) -> Any:
    key = kind, *sorted(values.items())
    if key not in _shared or _shared[key].comm is None:  # The user may have closed all widgets.
        _shared[key] = kind(**values)
    return _shared[key]


def change_layout(widget: Any, **changes: str | None) -> None:
    """Change some properties of a lean widget's layout. None removes one."""
    widget.layout_values = {name: value for name, value in (widget.layout_values | changes).items() if value}
    widget.layout = _shared_instance(Layout, widget.layout_values)


class _Lean:
    def __init__(self, *arguments: Any, layout: dict[str, str] | None = None, **values: Any) -> None:
        self.layout_values = layout or {}
        values["layout"] = _shared_instance(Layout, self.layout_values)
        style = getattr(type(self), "style", None)
        if style:
            values["style"] = _shared_instance(style.klass, {})
        super().__init__(*arguments, **values)


class Button(_Lean, ipywidgets.Button): ...


class Checkbox(_Lean, ipywidgets.Checkbox): ...


class Dropdown(_Lean, ipywidgets.Dropdown): ...


class FloatSlider(_Lean, ipywidgets.FloatSlider): ...


class HBox(_Lean, ipywidgets.HBox): ...


class HTML(_Lean, ipywidgets.HTML): ...


class Select(_Lean, ipywidgets.Select): ...


class SelectMultiple(_Lean, ipywidgets.SelectMultiple): ...


class Text(_Lean, ipywidgets.Text): ...


class Textarea(_Lean, ipywidgets.Textarea): ...


class ToggleButtons(_Lean, ipywidgets.ToggleButtons): ...


class VBox(_Lean, ipywidgets.VBox): ...
