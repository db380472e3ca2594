"""Using widgets with no browser."""

import base64
import html
import json
import re
import time
import uuid

import ipywidgets


def walk(widget, visible=False):
    is_unseen = {"nbmem-unseen", "nbmem-orphaned", "nbmem-remarks"} & {*widget._dom_classes}  # The style sheet's doing.
    if not (visible and (widget.layout.display == "none" or is_unseen)):
        yield widget
        for child in getattr(widget, "children", ()):
            yield from walk(child, visible)


def text_of(markup):
    markup = markup.replace('<span class="nbmem-unstyled">: </span>', " ")
    return " ".join(html.unescape(re.sub(r"<(style|svg).*?</\1>|<[^>]*>", " ", markup, flags=re.S)).split())


class Screen:
    def __init__(self, widget):
        self.root = widget

    def find(self, name):
        return next((widget for widget in walk(self.root) if f"nbmem-{name}" in widget._dom_classes), None)

    def part(self, name):
        """Opens the folded sections if it has to."""
        if not self.find(name):
            self.unfold()
        assert self.find(name), name
        return self.find(name)

    def unfold(self):
        while folded := [button for button in self.buttons() if button.description.startswith("▸")]:
            folded[0].click()

    def text(self, name=None):
        shown = walk(self.part(name) if name else self.root, visible=True)
        return text_of(" ".join(widget.value for widget in shown if isinstance(widget, ipywidgets.HTML)))

    def wait_for(self, text, name):
        deadline = time.monotonic() + 120
        while not (self.find(name) and text in self.text(name)):
            assert time.monotonic() < deadline, self.text()
            time.sleep(0.05)

    def buttons(self):
        return [widget for widget in walk(self.root, visible=True) if isinstance(widget, ipywidgets.Button)]

    def labels(self):
        return [button.description for button in self.buttons() if not button.disabled]

    def press(self, label):
        found = [button for button in self.buttons() if label in button.description and not button.disabled]
        min(found, key=lambda button: len(button.description)).click()

    def set(self, setting, text):
        _, choices, box, _ = self.part(f"set-{setting}").children
        if text in dict(choices.options).values():
            choices.value = text
        else:
            choices.value = "other…"
            box.value = text

    def open_run(self, name):
        runs = self.part("runs")
        runs.value = next(line for line in runs.options if line.startswith(f"{name} "))

    def upload(self, files, **more):
        """Sends {name: bytes} as the page's script does, with each file in two pieces. Returns the last receipt."""
        box, receipt = self.part("pieces"), self.part("receipt")
        piece = {"batch": uuid.uuid4().hex, "total_bytes": sum(map(len, files.values()))}
        halves = [(name, start, end) for name in files for start, end in ((0, 3), (3, None))]
        for number, (name, start, end) in enumerate(halves):
            part = {"name": name, "offset": start, "data": base64.b64encode(files[name][start:end]).decode()}
            is_last = number == len(halves) - 1
            box.value = json.dumps(piece | {"number": number, "parts": [part], "is_last": is_last} | more)
            if "data-more" not in receipt.value:
                break
        return text_of(receipt.value)
