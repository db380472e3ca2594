"""Trying a run's last checkpoint: on a file or a prompt or, where the model holds conversations, in a chat."""

from collections.abc import Callable, Sequence

from ipywidgets import HTML, Text, VBox

from nbmem.runs.folder import Sample
from nbmem.ui.controls import Latest, button, named, reporting, row, set_visible
from nbmem.ui.elements import div, plain, quiet, table
from nbmem.ui.markup import samples_table

Messages = list[dict[str, str]]
Sampler = Callable[[Sequence[str], Callable[[str], None]], Sequence[Sample]]  # From inputs, and who hears of progress.
Chatter = Callable[[Messages], str]  # Gives the next answer. No messages end the chat.


class Trial:
    def __init__(self, sample: Sampler, chat: Chatter) -> None:
        self.chats = False
        self._sample, self._chat, self._aside = sample, chat, Latest()
        self._messages: Messages = []
        self._said, self._answer = named(HTML(), "chat"), named(HTML(), "answer")
        self.asked = Text(layout={"flex": "1"})
        self._button = button("Try the model", lambda: self._aside.do(self._try))
        self._end_button = button("End the chat", lambda: self._aside.do(self._end), tooltip="Frees the model's memory")
        set_visible(self._end_button, False)
        controls = row(named(self.asked, "trial"), self._button, self._end_button)
        self.widget = VBox([self._said, controls, self._answer], layout={"display": "none"})

    def _try(self) -> None:
        self._button.disabled = True
        with reporting(self._answer):
            self._answer.value = quiet("Answering…" if self._messages else "Loading the model…")
            if self.chats:
                self._say(self.asked.value.strip())
            else:
                samples = self._sample(list(filter(None, [self.asked.value.strip()])), self._show_progress)
                self._answer.value = samples_table({"Result": samples})
        self._button.disabled = False

    def _show_progress(self, doing: str) -> None:
        self._answer.value = quiet(f"{doing}…")

    def _say(self, text: str) -> None:
        """A message that fails stays in the box, and out of the conversation."""
        if text:
            messages = [*self._messages, {"role": "user", "content": text}]
            self._show([*messages, {"role": "assistant", "content": self._chat(messages)}])
            self.asked.value = ""
        self._answer.value = "" if text else quiet("Type a message first.")

    def _end(self) -> None:
        self._chat([])
        self._show([])

    def _show(self, messages: Messages) -> None:
        self._messages, names = messages, {"user": "You", "assistant": "The model"}
        self._said.value = table([(quiet(names[one["role"]]), div("said", plain(one["content"]))) for one in messages])
        self._button.description = "Send" if messages else "Try the model"
        set_visible(self._end_button, messages)
