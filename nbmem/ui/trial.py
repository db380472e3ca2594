"""The box for trying a run's result: on a file or a prompt or, where the model holds conversations, in a chat."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbmem.data import suffixes
from nbmem.data.conversations import Conversation
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe
from nbmem.runs.folder import RunFolder, Sample
from nbmem.runs.record import RunRecord
from nbmem.ui import media
from nbmem.ui.controls import OneAtATime, button, named, read_from, row, set_visible, write_into
from nbmem.ui.elements import div, heading, plain, quiet, table
from nbmem.ui.file_browser import InputPicker
from nbmem.ui.lean import HTML, Checkbox, Text, VBox
from nbmem.ui.markup import samples_table
from nbmem.ui.paths import nearby

Message = dict[str, Any]
# Makes samples, given the inputs and a callback for progress messages.
Sampler = Callable[[Sequence[str], Callable[[str], None]], Sequence[Sample]]
# Returns the next answer in a conversation. An empty conversation frees the model's memory.
Chatter = Callable[[list[Message]], str]

LOOKED_AT_EXAMPLES = 1000
_SPEAKERS = {"user": "You", "assistant": "The model"}


class Trial:
    """A text box, its buttons and the model's answers, for a run that has a checkpoint."""

    def __init__(self, run: RunRecord, sample: Sampler, chat: Chatter, jobs: OneAtATime) -> None:
        self._run = run
        self._sample = sample
        self._chat = chat
        self._jobs = jobs
        plan = RunFolder(run.folder).read_plan() or {}
        self._chats = plan.get("chats", False)
        tried_on, self._file_suffixes = _tried_on(run)
        self._messages: list[Message] = []
        self._picture = ""  # It goes with the next message.
        self._is_loaded = False
        self._has_chatted = False

        self._asked = named(Text(placeholder=tried_on, continuous_update=False, layout={"flex": "1"}), "trial")
        self._conversation = named(HTML(), "chat")
        self._attached = named(HTML(), "attached")
        self._answer = named(HTML(), "answer")
        self._button = button("Try the model", lambda: jobs.do(self._try, self._answer))
        self._remembers = Checkbox(description="The model sees the earlier turns", indent=False)
        self._chat_buttons = row(
            button("New chat", lambda: self._show([])),
            button("Unload the model", lambda: jobs.do(self._unload, self._answer), tooltip="Frees its memory"),
            self._remembers,
        )
        set_visible(self._chat_buttons, False)

        children = [HTML(heading(f"Try {nearby(run.folder)}")), self._conversation, self._attached]
        children.append(named(row(self._asked, self._button), "enters"))
        if plan.get("reads_pictures"):
            asked = "A question about the picture" if self._chats else "What to change in the picture"
            self._asked.placeholder = f"{asked}, or nothing for the words that it was trained on"
            children.append(_picker(run, self._attach, suffixes.IMAGES))
        elif self._chats:
            self._asked.placeholder = "A message. Enter sends it."
        elif self._file_suffixes:
            children.append(_picker(run, lambda path: write_into(self._asked, path), self._file_suffixes))
        self.widget = named(VBox([*children, self._chat_buttons, self._answer]), "trying")

    def close(self) -> None:
        """Free the memory of a model that was loaded for this chat."""
        if self._is_loaded:
            self._unload()

    def _try(self) -> None:
        text = read_from(self._asked).strip()
        if self._chats:
            self._say(text)
            return
        if self._file_suffixes and text and not Path(text).expanduser().exists():
            raise InputError(f"There is no file called {text}. Upload one, or press “Choose a file”.")
        self._show_progress("Loading the model")
        samples = self._sample(list(filter(None, [self._picture, text])), self._show_progress)
        self._answer.value = samples_table({"Result": samples})

    def _show_progress(self, doing: str) -> None:
        self._answer.value = quiet(f"{doing}…")

    def _attach(self, picture: str) -> None:
        self._picture = str(Path(picture).absolute()) if picture else ""
        self._attached.value = media.input_html(picture) + quiet(picture) if picture else ""

    def _say(self, text: str) -> None:
        """Send one message. If that fails, the message stays in the box, and out of the conversation."""
        if not (text or self._picture):
            self._answer.value = quiet("Type a message first.")
            return
        self._show_progress("Answering" if self._is_loaded else "Loading the model")
        if not self._has_chatted:
            self._remembers.value = _has_long_chats(self._run.recipe)
            self._has_chatted = True
        message = {"role": "user", "content": _content(text, self._picture)}
        answer = self._chat([*self._messages, message] if self._remembers.value else [message])
        self._is_loaded = True
        self._show([*self._messages, message, {"role": "assistant", "content": answer}])
        set_visible(self._chat_buttons, True)
        self._attach("")
        self._asked.value = ""
        self._answer.value = ""

    def _unload(self) -> None:
        self._chat([])
        self._is_loaded = False
        self._show([])
        set_visible(self._chat_buttons, False)

    def _show(self, messages: list[Message]) -> None:
        self._messages = messages
        self._conversation.value = table([(quiet(_SPEAKERS[one["role"]]), _said_html(one)) for one in messages])
        self._button.description = "Send" if messages else "Try the model"


def _tried_on(run: RunRecord) -> tuple[str, tuple[str, ...]]:
    """Return what the model is tried on, such as "A prompt", and the endings of such files if it takes files."""
    try:
        spec, _ = catalog.find(run.recipe.model, run.recipe.random_weights)
    except InputError:  # The base model is missing. “Try the model” reports that.
        return "", ()
    return spec.tried_on, spec.tried_on_files


def _has_long_chats(recipe: Recipe) -> bool:
    """Return whether the data goes on after an answer. If not, the model has never seen a second question."""
    try:
        listing, _ = read_data(recipe)
    except InputError:  # A trained model must not need its data.
        return False
    chats = (one for one in listing.examples[:LOOKED_AT_EXAMPLES] if isinstance(one, Conversation))
    return any(sum(turn.role == "user" for turn in chat.turns) > 1 for chat in chats)


def _picker(run: RunRecord, choose: Callable[[str], None], endings: Sequence[str]) -> VBox:
    """Return the buttons for picking a file. Their list starts among the run's own data."""
    picker = InputPicker(choose, endings, takes_many=False)
    data = run.recipe.data
    if isinstance(data, str) and Path(data).is_dir():
        picker.browser.folder = Path(data).absolute()
    return picker.widget


def _content(text: str, picture: str) -> str | list[dict[str, str]]:
    if not picture:
        return text
    parts = [{"type": "image", "image": picture}]
    if text:
        parts.append({"type": "text", "text": text})
    return parts


def _said_html(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return div("said", plain(content))
    return "".join(media.input_html(part["image"]) if "image" in part else plain(part["text"]) for part in content)
