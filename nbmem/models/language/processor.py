"""A language model's tokenizer, chat template and limit on length, which its task, sampler and exporter share."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from nbmem.data.conversations import SYSTEM, TOOLS, Conversation, Turn
from nbmem.data.examples import Listing
from nbmem.errors import InputError
from nbmem.models.language.answer_reading import AnswerReader
from nbmem.models.language.call_writing import RefusedByTemplate
from nbmem.models.language.chat_messages import END_THINK, THINK
from nbmem.models.language.model import CausalModel
from nbmem.models.language.new_tokens import NewRows, add_tokens
from nbmem.models.language.sequences import Sequencer
from nbmem.models.language.spec import DEFAULT_MAX_TOKENS
from nbmem.models.language.template import ChatTemplate, DataTraits
from nbmem.models.language.tokens import byte_tokenizer, load_tokenizer
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.source import Source

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja")
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class TextProcessor:
    """Loads its parts when they are first used. Until `setup`, it uses only files that are on this machine."""

    def __init__(self, source: Source, model: CausalModel, max_tokens: int | Literal["auto"]) -> None:
        self._source = source
        self._model = model
        self._asked_max_tokens = max_tokens
        self.traits = DataTraits()
        self._new_rows: NewRows = {}

    def setup(self, traits: DataTraits) -> None:
        """Download the config and the tokenizer, and prepare the template for data with these traits."""
        self._check_max_tokens()  # Whatever is refused, is refused before a download.
        source = self._source
        for file in ("config.json", "generation_config.json", *TOKENIZER_FILES):
            source.fetch(file)
        if not (source.local("tokenizer.json") and source.local("tokenizer_config.json")):
            for file in OLDER_TOKENIZER_FILES:
                source.fetch(file)
        if not (self.tokenizer_folder() or source.random_weights):
            raise InputError(f"{source.name} has no tokenizer. Add the tokenizer.json of the model it came from.")
        self.expect(traits)

    def expect(self, traits: DataTraits) -> None:
        """Prepare for data with these traits, and download nothing. A forecast may have loaded the parts for others."""
        self.traits = traits
        for name in ("tokenizer", "template", "sequencer", "answers"):
            vars(self).pop(name, None)

    def tokenizer_folder(self) -> Path | None:
        """Return the folder of the model's tokenizer, if that is on this machine."""
        for name in VOCABULARY_FILES:
            file = self._source.local(name)
            if file:
                return file.parent
        return None

    @property
    def context_tokens(self) -> int | None:
        """Return how many tokens the model can read, if it has a limit."""
        return self._model.architecture.context_tokens

    @property
    def max_tokens(self) -> int:
        """Return the length of the longest sequence."""
        self._check_max_tokens()
        if self._asked_max_tokens != "auto":
            return self._asked_max_tokens
        return min(DEFAULT_MAX_TOKENS, self.context_tokens or DEFAULT_MAX_TOKENS)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """Return the model's tokenizer, or one of bytes where random weights come without any."""
        tokenizer = self._load_tokenizer()
        # An added token may lack an embedding row as long as nothing uses it, as Gemma 3 1B's image token does.
        rows = self._model.architecture.vocabulary_rows
        if max(tokenizer.vocab_size, tokenizer.eos_token_id + 1) > rows:
            raise InputError(
                f"The tokenizer of {self._source.name} has more than the model's {rows:,} tokens. Use its own."
            )
        self._new_rows = add_tokens(tokenizer, self.traits.new_tokens)
        return tokenizer

    def _load_tokenizer(self) -> Any:
        folder = self.tokenizer_folder()
        return load_tokenizer(self._source.name, folder) if folder else byte_tokenizer("</s>")

    @property
    def new_rows(self) -> NewRows:
        """Return the ids that `new_tokens` has added, each with those of the pieces that its text had before."""
        return self._new_rows if self.tokenizer is not None else {}  # They are found as the tokenizer loads.

    @functools.cached_property
    def answers(self) -> AnswerReader:
        """Return what reads the reasoning and the tool calls in the model's answers."""
        return AnswerReader(self.template)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """Return the chat template that the model trains and answers with."""
        return ChatTemplate(self.tokenizer, self.traits, self._model.architecture.vocabulary_rows)

    @functools.cached_property
    def sequencer(self) -> Sequencer:
        """Return what makes the training sequences."""
        return Sequencer(self.tokenizer, self.template, self.max_tokens, self._model.architecture.vocabulary_rows)

    def tokenize(self, listing: Listing) -> Listing:
        """Return the listing's training sequences, with notices on how the template was changed for them."""
        tokenized = self.sequencer.tokenize(listing)
        if any(isinstance(example, Conversation) for example in listing.examples):
            tokenized.notices += self.template.changes
        return tokenized

    def with_usual_opening(self, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
        """Return a user's prompt with the tools and the system prompt that all the training data had, or its own."""
        if not turns:
            return turns
        opening = []
        for role, usual_text in ((TOOLS, self.traits.usual_tools), (SYSTEM, self.traits.usual_system)):
            if turns and turns[0].role == role:
                opening.append(turns[0])
                turns = turns[1:]
            elif usual_text:
                opening.append(Turn(role, usual_text))
        return (*opening, *turns)

    def prompt_ids(self, turns: tuple[Turn, ...], text: str) -> list[int]:
        """Return the ids after which the model answers the turns or, if there are none, continues the text."""
        try:
            ids = self.sequencer.pieces.encode(self.template.prompt(turns)) if turns else self.sequencer.text_ids(text)
        except RefusedByTemplate as reason:
            raise InputError(f"This conversation {reason}.") from None
        self.sequencer.check_rows(ids, "The prompt")
        return ids.tolist()

    @contextlib.contextmanager
    def generation_inputs(
        self, trainer: LoadedModel, prompts: Sequence[Sequence[Turn]], ids: Tensor
    ) -> Iterator[Tensors]:
        """Give what `generate` needs of these prompts beside their ids, such as the pixels of their pictures."""
        yield {}

    def stop_ids(self) -> list[int]:
        """Return the ids that end an answer: first the trained end of a turn, then those that the base model had."""
        ends = [self.template.end_of_turn, self.tokenizer.eos_token]
        if self.template.calls:
            ends.append(self.template.calls.end_of_calls)
        ids = self.tokenizer.convert_tokens_to_ids(ends)
        return list(dict.fromkeys(ids + self._stop_ids_of_base()))

    def untrained_control_ids(self) -> list[int]:
        """Return the ids of the template's special tokens that the base model has never learned to write.

        A base that was not tuned to chat has such tokens. If its weights cannot be inspected, its stop tokens decide:
        a base that stops at the template's end of turn has learned them all, and any other base none.
        """
        tokens = {self.tokenizer.eos_token}
        if self.traits.chats:
            tokens |= self.template.control_tokens - {self.tokenizer.bos_token}
        if self.traits.thinks:
            tokens |= {THINK, END_THINK} & self.tokenizer.get_added_vocab().keys()
        rows = self._model.architecture.vocabulary_rows
        ids = sorted(one for one in self.tokenizer.convert_tokens_to_ids(list(tokens)) if one < rows)
        untrained = self._model.find_untrained(ids)
        if untrained is not None:
            return untrained
        stops_already = not self.traits.chats or self.stop_ids()[0] in self._stop_ids_of_base()
        return [] if stops_already else ids

    def generation_config(self) -> dict[str, Any]:
        """Return the base model's generation_config.json, or {} if it has none."""
        if not self._source.local("generation_config.json"):
            return {}
        return self._source.config("generation_config.json")

    def _stop_ids_of_base(self) -> list[int]:
        ids = []
        for config in (self.generation_config(), self._model.architecture.stated):
            stated = config.get("eos_token_id")
            if isinstance(stated, list):
                ids += stated
            elif stated is not None:
                ids.append(stated)
        return ids

    def _check_max_tokens(self) -> None:
        asked = self._asked_max_tokens
        context = self.context_tokens
        if asked != "auto" and context and asked > context:
            raise InputError(
                f"`max_tokens={asked}` is past the {context:,} tokens that {self._source.name} reads. Lower it.",
                setting="max_tokens",
            )
