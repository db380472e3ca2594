"""Small widgets, made only of what ipywidgets 7 and 8 share and Colab shows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from IPython.display import display
from ipywidgets import HTML, Button, HBox, VBox, Widget

from nbmem.errors import InputError, RunError
from nbmem.hardware import on_colab
from nbmem.ui.elements import note
from nbmem.ui.style import ROOT_CLASSES, STYLE


def named(widget: Any, name: str) -> Any:
    widget.add_class(f"nbmem-{name}")
    return widget


def button(label: str, action: Callable[[], object], **looks: Any) -> Button:
    widget = Button(description=label, **looks)
    widget.on_click(lambda _: action())
    return widget


def row(*children: Widget, align: str = "center") -> HBox:
    return HBox(children, layout={"flex_flow": "row wrap", "align_items": align})


def card(*children: Widget, **layout: str) -> VBox:
    return named(VBox(children, layout=layout), "card")


def set_visible(widget: Any, is_visible: object) -> None:
    widget.layout.display = None if is_visible else "none"


def fold(label: str, *children: Widget) -> VBox:
    """In place of an Accordion, which Colab stops showing once any library asks for custom widgets."""
    body = VBox(children, layout={"display": "none"})

    def toggle() -> None:
        opens = body.layout.display == "none"
        set_visible(body, opens)
        handle.description = f"{'▾' if opens else '▸'} {label}"

    handle = named(button(f"▸ {label}", toggle), "fold")
    return VBox([handle, body])


@contextlib.contextmanager
def reporting(message: HTML) -> Iterator[None]:
    """An error raised by a click would go to a log that nobody reads."""
    message.value = ""
    try:
        yield
    except (InputError, RunError) as error:
        message.value = note(error, "bad")


def root(*children: Widget) -> VBox:
    box = VBox([HTML(STYLE), *children])
    for name in ROOT_CLASSES.split():
        box.add_class(name)
    return box


def show(widget: Widget) -> None:
    if on_colab():
        with contextlib.suppress(ImportError):
            from google.colab.output import no_vertical_scroll

            no_vertical_scroll()
    display(widget)
