"""Small widgets, made only of what ipywidgets 7 and 8 share and Colab shows."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from IPython.display import display
from ipywidgets import Widget

from nbmem.errors import InputError, RunError
from nbmem.files import printable
from nbmem.places import on_colab
from nbmem.ui.elements import div, note, page, plain, quiet
from nbmem.ui.lean import HTML, Button, HBox, VBox, change_layout
from nbmem.ui.redrawing import Latest
from nbmem.ui.script import SCRIPT_HTML
from nbmem.ui.style import PAGE_STYLE, ROOT_CLASSES, WIDGET_STYLE
from nbmem.ui.wording import in_panel_words, label_of

# Sets a setting or an option of the panel, given its name and its value as text.
Setter = Callable[[str, str], None]
ORPHANED = (
    "The notebook's kernel has restarted or is out of reach, so these controls no longer work. After a restart, a run "
    "that was training has saved a checkpoint and stopped. Run the cells up to this one again, to see it and go on."
)


def named(widget: Any, name: str) -> Any:
    """Give a widget the CSS class `nbmem-NAME`, by which the style sheet and the browser tests find it. Return it."""
    widget.add_class(f"nbmem-{name}")
    return widget


def button(label: str, action: Callable[[], object], **looks: Any) -> Button:
    """Return a button that calls `action`."""
    widget = Button(description=label, **looks)
    widget.on_click(lambda _: action())
    return widget


def row(*children: Widget, align: str = "center") -> HBox:
    """Return widgets side by side, wrapping where the page is narrow."""
    return HBox(children, layout={"flex_flow": "row wrap", "align_items": align})


def card(*children: Widget, **layout: str) -> VBox:
    """Return widgets above each other, in a frame."""
    return named(VBox(children, layout=layout), "card")


def set_visible(widget: Any, is_visible: object) -> None:
    """Show or hide a widget."""
    change_layout(widget, display=None if is_visible else "none")


def is_visible(widget: Any) -> bool:
    """Return whether a widget is shown."""
    return widget.layout.display != "none"


def write_into(box: Any, text: str) -> None:
    """Put a path into a text box. A file's name need not be valid UTF-8 but a widget's value must, so both are kept."""
    box.exact_text = text
    box.value = printable(text)


def read_from(box: Any) -> str:
    """Return a text box's text: exactly as `write_into` was given it, unless the user has changed it since."""
    exact_text = getattr(box, "exact_text", "")
    return exact_text if box.value == printable(exact_text) else box.value


def fold(label: str, build: Callable[[], Sequence[Widget]]) -> VBox:
    """Return a section that opens on a click. Colab stops showing an Accordion once any library has custom widgets.

    `build` gives its content when it is first opened, because every widget slows a reload of the page.
    """
    body = VBox(layout={"display": "none"})

    def toggle() -> None:
        if not body.children:
            body.children = list(build())
        set_visible(body, not is_visible(body))
        arrow = "▾" if is_visible(body) else "▸"
        handle.description = f"{arrow} {label}"

    handle = named(button(f"▸ {label}", toggle), "fold")
    return VBox([handle, body])


def replace_children(box: Any, children: Sequence[Widget]) -> None:
    """Give a box new children, and close the old ones. Otherwise the kernel would keep them for good."""
    old = box.children
    box.children = list(children)
    for child in old:
        if child not in children:
            _close(child)


def _close(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close(child)
    widget.close()


@contextlib.contextmanager
def reporting(message: HTML) -> Iterator[None]:
    """Show an error of nbmem's in `message`. ipywidgets would only write a click handler's error to its log."""
    message.value = ""
    try:
        yield
    except (InputError, RunError) as error:
        message.value = note(in_panel_words(error), "bad")


class OneAtATime:
    """Does slow jobs in the background, and drops a click that comes while one is at work."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._busy_at: HTML | None = None

    def do(self, job: Callable[[], None], message: HTML) -> None:
        """Have the job done. `message` shows its error, or that another job is in the way."""
        if not self._busy.acquire(timeout=0.1):  # A job may have drawn its result, and be about to end.
            if message is not self._busy_at:  # Otherwise this is a double click.
                message.value = note("The model is busy with something else. Press again when that has ended.")
            return
        self._busy_at = message

        def work() -> None:
            try:
                with reporting(message):
                    job()
            finally:
                self._busy.release()

        Latest().do(work)


class Choices:
    """Shows the `choices` of an `InputError`, each with a button that sets the error's setting to that value."""

    def __init__(self, set_value: Setter) -> None:
        self._set_value = set_value
        self.widget = named(VBox(), "choices")

    def offer(self, error: Exception | None) -> None:
        """Show the choices of this error. None, or an error without choices, clears the list."""
        if isinstance(error, InputError) and error.setting and label_of(error.setting):
            setting = error.setting
            replace_children(self.widget, [self._choice(setting, *choice) for choice in error.choices.items()])
        else:
            replace_children(self.widget, ())

    def _choice(self, setting: str, value: str, meaning: str) -> HBox:
        effect = quiet(f"· It sets “{label_of(setting)}” to {value}")
        text = HTML(f"{plain(in_panel_words(meaning))} {effect}", layout={"flex": "1"})
        return row(button("Choose", lambda: self._set_value(setting, value)), text)


class _Root(VBox):
    def __repr__(self) -> str:
        """This is what a notebook shows where it does not show widgets, such as one that is not trusted."""
        return "Run this cell again to bring back its controls."


def root(*children: Widget, in_place_of: "Still") -> VBox:
    """Return the outermost box of an output, which carries the style sheet and the script.

    It also carries the rule that hides its saved copy, so the copy shows exactly where the widgets do not.
    """
    hiding = f"<style>.nbmem-{in_place_of.name} {{ display: none; }}</style>"
    unseen = named(HTML(PAGE_STYLE + WIDGET_STYLE + hiding + SCRIPT_HTML), "unseen")
    box = _Root([unseen, named(HTML(note(ORPHANED, "warning")), "orphaned"), *children])
    for name in ROOT_CLASSES.split():
        box.add_class(name)
    return box


def show(widget: Widget) -> None:
    """Display a widget at its full height. Colab would put a tall one into a scrolling frame."""
    if on_colab():
        with contextlib.suppress(ImportError):
            from google.colab.output import no_vertical_scroll

            no_vertical_scroll()
    display(widget)


class Still:
    """An output of plain HTML. Unlike a widget, it is saved with the notebook and shows again without a kernel."""

    def __init__(self) -> None:
        self.name = f"copy-{uuid.uuid4().hex[:8]}"
        self._html = ""
        self._outputs: list[Any] = []

    def place(self) -> None:
        """Add the output to the cell that is running."""
        output = display(self._bundle(), raw=True, display_id=True)
        if output:  # There is none outside a notebook.
            self._outputs.append(output)

    def show(self, html: str) -> None:
        """Replace the content, in every cell where it was placed."""
        self._html = html
        for output in self._outputs:
            output.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        return {"text/html": page(div(self.name, self._html)), "text/plain": ""}
