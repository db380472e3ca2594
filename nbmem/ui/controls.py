"""Small widgets, made only of what ipywidgets 7 and 8 share and Colab shows, and the pace at which they are drawn."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from IPython.display import display
from ipywidgets import HTML, Button, HBox, VBox, Widget

from nbmem.errors import InputError, RunError
from nbmem.files import printable
from nbmem.places import in_notebook, on_colab
from nbmem.ui.elements import ROOT_CLASSES, STYLE, note, page
from nbmem.ui.wording import in_panel_words

_looking: list[threading.Event] = []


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


def write_into(box: Any, text: str) -> None:
    """A file's name need not be valid UTF-8, but a widget's value must. The box shows escapes, and keeps the name."""
    box.exact_text = text
    box.value = printable(text)


def read_from(box: Any) -> str:
    exact_text = getattr(box, "exact_text", "")
    return exact_text if box.value == printable(exact_text) else box.value


def fold(label: str, *children: Widget, tallest: str | None = None) -> VBox:
    """In place of an Accordion, which Colab stops showing once any library asks for custom widgets."""
    body = VBox(children, layout={"display": "none", "max_height": tallest, "overflow": tallest and "hidden auto"})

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
        message.value = note(in_panel_words(error), "bad")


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


class Still:
    """An output of plain HTML. Unlike a widget, it is saved with the notebook and shows again without a kernel."""

    def __init__(self) -> None:
        self._html, self._outputs = "", list[Any]()

    def place(self) -> None:
        self._outputs.append(display(self._bundle(), raw=True, display_id=True))

    def show(self, html: str) -> None:
        self._html = html
        for output in filter(None, self._outputs):
            output.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        return {"text/html": page(self._html), "text/plain": ""}


def every(seconds: float, look: Callable[[], None]) -> None:
    """Until a newer panel asks for the same, but not on Colab, which would lose what is drawn."""

    def keep_looking() -> None:
        while not overtaken.wait(seconds):
            with contextlib.suppress(OSError, InputError):  # Files come and go.
                look()

    if in_notebook() and not on_colab():
        while _looking:
            _looking.pop().set()
        _looking.append(overtaken := threading.Event())
        threading.Thread(target=keep_looking, name="nbmem", daemon=True).start()


class Latest:
    """Does one job at a time on a thread, and drops those that a newer one overtakes while they wait.

    Colab loses what a thread does to a widget, so there the job is done at once, by the caller.
    """

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._wanted: Callable[[], None] | None = None

    def do(self, job: Callable[[], None]) -> None:
        self._wanted = job
        if on_colab():
            job()
        else:
            threading.Thread(target=self._in_turn, args=(job,), name="nbmem", daemon=True).start()

    def _in_turn(self, job: Callable[[], None]) -> None:
        with self._turn:
            if job is self._wanted:
                job()


class Throttle:
    """Holds a drawing to a share of one core, by waiting in proportion to what it costs."""

    def __init__(self, core_share: float, shortest_wait_s: float = 0.5) -> None:
        self._core_share, self._shortest_wait_s = core_share, shortest_wait_s
        self._due_s = self._cost_s = 0.0
        self._drawn: object = None

    def draw(self, state: object, drawing: Callable[[], None], at_once: bool = False) -> None:
        """Nothing is drawn for the state that was drawn last."""
        if state == self._drawn or not (at_once or time.monotonic() >= self._due_s):
            return
        started_s = time.thread_time()
        drawing()
        cost_s = time.thread_time() - started_s
        # The lesser of two, so that loading a font or collecting garbage does not freeze the view for a minute.
        wait_s = max(self._shortest_wait_s, min(cost_s, self._cost_s) / self._core_share)
        self._drawn, self._cost_s, self._due_s = state, cost_s, time.monotonic() + wait_s
