"""The box for trying a run's result: on a file or a prompt or, where the model holds conversations, in a chat."""

from collections.abc import Callable, Sequence

from ipywidgets import HTML, Text, VBox

from nbmem.runs.folder import Sample
from nbmem.ui.controls import button, named, reporting, row, set_visible
from nbmem.ui.elements import div, plain, quiet, table
from nbmem.ui.markup import samples_table
from nbmem.ui.redrawing import Latest

Messages = list[dict[str, str]]
# Makes samples, given the inputs and a callback for progress messages.
Sampler = Callable[[Sequence[str], Callable[[str], None]], Sequence[Sample]]
# Returns the next answer in a conversation. An empty conversation ends the chat.
Chatter = Callable[[Messages], str]

_SPEAKERS = {"user": "You", "assistant": "The model"}


class Trial:
    """A text box, its buttons and the model's answers. It is hidden until the run has something to try."""

    def __init__(self, sample: Sampler, chat: Chatter) -> None:
        self.chats = False  # Whether the model holds conversations. The live view sets it.
        self.asked = named(Text(layout={"flex": "1"}), "trial")
        self._sample = sample
        self._chat = chat
        self._background = Latest()
        self._messages: Messages = []
        self._conversation = named(HTML(), "chat")
        self._answer = named(HTML(), "answer")
        self._button = button("Try the model", lambda: self._background.do(self._try))
        self._end_button = button(
            "End the chat", lambda: self._background.do(self._end), tooltip="Frees the model's memory"
        )
        set_visible(self._end_button, False)
        controls = row(self.asked, self._button, self._end_button)
        self.widget = VBox([self._conversation, controls, self._answer], layout={"display": "none"})

    def _try(self) -> None:
        self._button.disabled = True
        try:
            with reporting(self._answer):
                self._answer_to(self.asked.value.strip())
        finally:
            self._button.disabled = False

    def _answer_to(self, text: str) -> None:
        self._answer.value = quiet("Answering…" if self._messages else "Loading the model…")
        if self.chats:
            self._say(text)
        else:
            samples = self._sample([text] if text else [], self._show_progress)
            self._answer.value = samples_table({"Result": samples})

    def _show_progress(self, doing: str) -> None:
        self._answer.value = quiet(f"{doing}…")

    def _say(self, text: str) -> None:
        """Send one message. If that fails, the message stays in the box, and out of the conversation."""
        if not text:
            self._answer.value = quiet("Type a message first.")
            return
        messages = [*self._messages, {"role": "user", "content": text}]
        answer = self._chat(messages)
        self._show([*messages, {"role": "assistant", "content": answer}])
        self.asked.value = ""
        self._answer.value = ""

    def _end(self) -> None:
        self._chat([])
        self._show([])

    def _show(self, messages: Messages) -> None:
        self._messages = messages
        rows = [(quiet(_SPEAKERS[one["role"]]), div("said", plain(one["content"]))) for one in messages]
        self._conversation.value = table(rows)
        self._button.description = "Send" if messages else "Try the model"
        set_visible(self._end_button, messages)
