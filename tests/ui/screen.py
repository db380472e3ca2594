"""Using widgets with no browser."""

import html
import re

import ipywidgets


def walk(widget, visible=False):
    if not (visible and widget.layout.display == "none"):
        yield widget
        for child in getattr(widget, "children", ()):
            yield from walk(child, visible)


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<(style|svg).*?</\1>|<[^>]*>", " ", markup, flags=re.S)).split())


class Screen:
    def __init__(self, widget):
        self.root = widget

    def part(self, name):
        return next(widget for widget in walk(self.root) if f"nbmem-{name}" in widget._dom_classes)

    def text(self, name=None):
        shown = walk(self.part(name) if name else self.root, visible=True)
        return text_of(" ".join(widget.value for widget in shown if isinstance(widget, ipywidgets.HTML)))

    def buttons(self):
        return [widget for widget in walk(self.root, visible=True) if isinstance(widget, ipywidgets.Button)]

    def press(self, label):
        found = [button for button in self.buttons() if label in button.description and not button.disabled]
        min(found, key=lambda button: len(button.description)).click()

    def set(self, setting, text):
        _, choices, box, _ = self.part(f"set-{setting}").children
        if text in choices.options:
            choices.value = text
        else:
            box.value = text
            choices.value = "other…"
