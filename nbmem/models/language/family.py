"""A causal language model: tokens in, the cross-entropy of the answers' tokens out."""

import functools
import json
import random
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from nbmem.data.chats import read_messages
from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.models.exporter import ExportedWeights
from nbmem.models.language import batches
from nbmem.models.language.architecture import Architecture
from nbmem.models.language.spec import DEFAULT_MAX_TOKENS
from nbmem.models.language.tokens import Tokens, byte_tokenizer, load_tokenizer, observe
from nbmem.models.model import LoadedModel, NetworkSpec, Tensors
from nbmem.models.unsplit import UnsplitFamily
from nbmem.runs.folder import Sample, WorstExample

OLDER_TOKENIZER_FILES = "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"
STEP_TOKENS = 4096  # The default batch is as many as fit in this. An 8 B model takes it in one pass on a T4.
DEFAULT_SAMPLES, SAMPLED_AT_ONCE, ASKED_ANSWER_TOKENS = 3, 4, 512
OPENING_CHARACTERS, DEFAULT_PROMPT_TOKENS = 100, 320


class LanguageModel(UnsplitFamily):
    padding: ClassVar = {"labels": batches.IGNORED}
    links_checkpoint = True
    has_one_right_output = True
    peft_task = "CAUSAL_LM"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._guessed: dict[int, tuple[Sequence[Example], list[Example]]] = {}  # Each keeps its id in use.
        self.passes_per_sample = self.options["sample_tokens"] // 16  # Each takes one token, and prompts share them.

    @functools.cached_property
    def architecture(self) -> Architecture:
        architecture = Architecture(self.source.name, self.source.config("config.json"))
        if self.options["pack"]:
            architecture.check_packing()
        return architecture

    @functools.cached_property
    def max_tokens(self) -> int:
        asked, context = self.options["max_tokens"], self.architecture.context_tokens
        if asked != "auto" and context and asked > context:
            raise InputError(
                f"max_tokens={asked} is past the {context:,} tokens that {self.source.name} reads. Lower it."
            )
        return min(DEFAULT_MAX_TOKENS, context or DEFAULT_MAX_TOKENS) if asked == "auto" else asked

    @functools.cached_property
    def tokens(self) -> Tokens:
        found = self._tokenizer_file()
        tokenizer = load_tokenizer(self.source.name, found.parent) if found else byte_tokenizer("</s>")
        # Added tokens do not count: Gemma 3 1B's tokenizer has one for pictures, which its embedding lacks.
        if max(tokenizer.vocab_size, tokenizer.eos_token_id + 1) > (rows := self.architecture.config.vocab_size):
            raise InputError(f"The tokenizer of {self.source.name} has more than its {rows:,} tokens. Use its own.")
        return Tokens(tokenizer, self.max_tokens, self.from_data or observe([]))

    def _tokenizer_file(self) -> Path | None:
        return next(filter(None, map(self.source.local, ("tokenizer.json", "tokenizer.model", "vocab.json"))), None)

    # The model.

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="language model",
            build=self.architecture.build,
            weight_files=lambda: self.source.weight_files("model.safetensors", "pytorch_model.bin"),
            convert=self.architecture.as_in_memory,
            fp32_layers=self.architecture.fp32_layers,
        )

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        names = "self_attn", "attn", "attention", "self_attention"
        return [module for block in self.blocks(model) for name, module in block.named_children() if name in names]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[module] for block in self.blocks(model) for name, module in block.named_children() if name == "mlp"]

    # The data.

    def setup(self, examples: Sequence[Example]) -> None:
        self.max_tokens  # noqa: B018  Whatever is refused, is refused before a download.
        for file in ("config.json", "generation_config.json", *TOKENIZER_FILES):
            self.source.fetch(file)
        if not (self.source.local("tokenizer.json") and self.source.local("tokenizer_config.json")):
            for file in OLDER_TOKENIZER_FILES:
                self.source.fetch(file)
        if not (self._tokenizer_file() or self.source.random_weights):
            raise InputError(f"{self.source.name} has no tokenizer. Add the tokenizer.json of the model it came from.")
        for name in ("architecture", "tokens"):
            vars(self).pop(name, None)  # They may have been made from the catalog's stand-ins.
        self.from_data = self.from_data or observe(examples)
        self.chats = self.from_data["chats"]

    def preprocess(self, listing: Listing) -> Listing:
        kept, tokens = self.tokens.preprocess(listing), self.tokens
        if any(one.turns for one in listing.examples) and tokens.template != tokens.own_template:
            kept.notices.append(
                "The answers hold no reasoning, so the model trains and answers with enable_thinking off."
                if tokens.own_template
                else f"{self.source.name} has no chat template, so it learns a plain one, which its export carries."
            )
        return kept

    def _sized(self, examples: Sequence[Example]) -> Sequence[Example]:
        """With their lengths. Those of a forecast are not screened, and there may be no tokenizer yet."""
        if not examples or examples[0].tokens:
            return examples
        if id(examples) not in self._guessed:
            screen = self.tokens.preprocess if self._tokenizer_file() else None
            self._guessed[id(examples)] = examples, batches.guess_lengths(examples, self.max_tokens, screen)
        return self._guessed[id(examples)][1]

    def _worst_rows(self, examples: Sequence[Example], batch_size: int) -> list[Example]:
        worst = batches.longest(self._sized(examples) or [Example("", tokens=self.max_tokens)], batch_size)
        return batches.pack(worst, self.max_tokens, batch_size) if self.options["pack"] else worst

    def default_batch_size(self, examples: Sequence[Example], family_default: int) -> int:
        return max(1, min(family_default, STEP_TOKENS // self._worst_rows(examples, 1)[0].tokens))

    def _packed(self, groups: list[list[Example]], examples: Sequence[Example], size: int) -> list[list[Example]]:
        """Each group keeps its examples, in no more rows than the worst batch has and in none longer."""
        if not self.options["pack"] or any(isinstance(one, batches.Packed) for one in examples):
            return groups
        worst = self._worst_rows(examples, size)
        return [batches.pack(group, max(row.tokens for row in worst), len(worst)) for group in groups]

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        steps = batches.by_length(super().batches(self._sized(examples), batch_size, rng), rng)
        return self._packed(steps, examples, batch_size)

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Example]]:
        groups = super().validation_batches(sorted(examples, key=lambda one: one.tokens), batch_size)
        return self._packed(groups, examples, batch_size)

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        return batches.row_inputs(example, self.options["pack"])

    def worst_batches(self, examples: Sequence[Example], batch_size: int) -> list[tuple[int, Tensors]]:
        rows = self._worst_rows(examples, batch_size)
        ids = torch.empty(max(row.tokens for row in rows), dtype=torch.long)
        # The dry run takes every label for a trained one, so it is given only as many as a row can have.
        most = max((one.trained_tokens for one in self._sized(examples)), default=0) or len(ids)
        inputs = {"ids": ids, "labels": ids[: most * -(-batch_size // len(rows))]}
        return [(len(rows), inputs | ({"positions": ids} if self.options["pack"] else {}))]

    # Training and its results.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        losses, places = self._token_losses(model, batch)
        return losses.sum(), losses.new_full((), len(places))

    def _token_losses(self, model: Any, batch: Tensors) -> tuple[Tensor, Tensor]:
        """Of the trained tokens, and their places in the flattened batch."""
        labels = batch["labels"].flatten()
        # Before the forward pass is queued, because the host must wait to learn how many there are.
        places = (labels != batches.IGNORED).nonzero()[:, 0]
        packing = {}  # Unpacked rows are padded on the right, where causal attention needs no mask.
        if (positions := batch.get("positions")) is not None:
            packing = {"position_ids": positions, "attention_mask": self.architecture.masks(positions)}
        hidden = model.get_decoder()(input_ids=batch["ids"], use_cache=False, **packing)[0]
        tied = vars(model.get_input_embeddings()).pop("passed_on", None)
        losses = model.get_output_embeddings()(hidden.flatten(0, 1).index_select(0, places), labels[places], tied)
        return losses, places

    def worst_examples(
        self, trainer: LoadedModel, examples: Sequence[Example], answers: Sequence[tuple[Example, str]], count: int
    ) -> list[WorstExample]:
        """By the mean loss of the trained tokens. The model then gives its own first answer to each."""
        means, ordered = [], sorted(examples, key=lambda one: one.tokens)
        for start in range(0, len(ordered), trainer.batch_size):
            batch = trainer.batch(ordered[start : start + trainer.batch_size])
            counts = (batch["labels"] != batches.IGNORED).sum(1).tolist()
            means += [float(some.mean()) for some in self._token_losses(trainer.model, batch)[0].split(counts)]
        worst = sorted(zip(means, ordered, strict=True), key=lambda pair: -pair[0])[: min(count, SAMPLED_AT_ONCE)]
        openings = [_opening(one, self.options["sample_tokens"]) for _, one in worst]
        return [
            WorstExample(opening.text, one.place, _sequel(one, opening), output, "loss", mean)
            for (mean, one), opening, output in zip(worst, openings, self._answer(trainer, openings), strict=True)
        ]

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        """A request's `tokens` are the most that its answer may have."""
        limit = max(self.options["sample_tokens"], ASKED_ANSWER_TOKENS if asked else 0)
        if prompts := asked or self.options["sample_prompts"]:
            return [replace(self._request(prompt), tokens=limit) for prompt in prompts]
        usual = dict.fromkeys(_opening(one, limit) for one in validation)
        longest = DEFAULT_PROMPT_TOKENS * batches.BYTES_PER_TOKEN
        return sorted(usual, key=lambda request: len(request.text) > longest)[:DEFAULT_SAMPLES]

    def _request(self, prompt: str) -> Example:
        """A conversation so far comes as JSON."""
        try:
            turns = tuple(read_messages(prompt))
        except ValueError:
            turns = (("user", prompt, False),) * self.chats
        return Example("", turns[-1][1] if turns else prompt, turns=turns)

    def sample(self, trainer: LoadedModel, requests: Sequence[Example], stem: Path) -> list[Sample]:
        groups = [requests[at : at + SAMPLED_AT_ONCE] for at in range(0, len(requests), SAMPLED_AT_ONCE)]
        answers = [answer for group in groups for answer in self._answer(trainer, group)]
        return [Sample(request.text, answer) for request, answer in zip(requests, answers, strict=True)]

    def _answer(self, trainer: LoadedModel, requests: Sequence[Example]) -> list[str]:
        """Greedily and together: where blocks are offloaded, they travel once for a token of every answer."""
        prompts, stop_ids = [self.tokens.prompt_ids(one) for one in requests], self._stop_ids()
        width, context = max(map(len, prompts)), self.architecture.context_tokens or 2**62
        if width >= context:
            raise InputError(f"The prompt has {width:,} tokens, and the model reads {context:,}. Shorten it.")
        ids = torch.tensor([stop_ids[:1] * (width - len(one)) + one for one in prompts], device=trainer.device)
        mask = torch.tensor([[at >= width - len(one) for at in range(width)] for one in prompts], device=trainer.device)
        limit = min(requests[0].tokens, context - width)
        settings = GenerationConfig(
            max_new_tokens=limit, eos_token_id=stop_ids, pad_token_id=stop_ids[0], use_cache=True
        )
        model: Any = trainer.model
        written = model.generate(ids, settings, attention_mask=mask.long(), synced_gpus=False)[:, width:].tolist()
        ends = [next((at for at, token in enumerate(row) if token in stop_ids), None) for row in written]
        return [
            self.tokens.tokenizer.decode(row[:end]) + " …" * (end is None)
            for row, end in zip(written, ends, strict=True)
        ]

    def _stop_ids(self) -> list[int]:
        """The end of a turn that was trained, and those that the base model had."""
        stated = [self._generation_config().get("eos_token_id"), self.architecture.stated.get("eos_token_id")]
        older = [one for ids in stated for one in (ids if isinstance(ids, list) else [ids]) if one is not None]
        return list(dict.fromkeys(self.tokens.stop_ids + older))

    def _generation_config(self) -> dict[str, Any]:
        return self.source.config("generation_config.json") if self.source.local("generation_config.json") else {}

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """One pass over prompts with answers of the full length, which leaves as many keys and values as sampling."""
        count = min(len(self.options["sample_prompts"]) or DEFAULT_SAMPLES, SAMPLED_AT_ONCE)
        model: Any = trainer.model
        length = min(batch["ids"].shape[1], DEFAULT_PROMPT_TOKENS) + self.options["sample_tokens"]
        output = model.get_decoder()(input_ids=batch["ids"].new_zeros(count, length), use_cache=True)
        model.get_output_embeddings()(output[0][:, -1])

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        """The released files, changed as little as can be: llama.cpp knows a tokenizer by a hash of its output."""
        tokens, architecture = self.tokens, self.architecture
        for name in (*TOKENIZER_FILES, *OLDER_TOKENIZER_FILES):
            if found := self.source.local(name):
                shutil.copyfile(found, folder / name)
        if not self._tokenizer_file():
            tokens.tokenizer.save_pretrained(folder)
        dtype = str(weights.dtype).removeprefix("torch.")
        config = architecture.stated | {"dtype": dtype, "torch_dtype": dtype, "use_cache": True}
        config |= {"architectures": [architecture.model_class.__name__]}
        config.pop("auto_map", None)
        generation = self._generation_config() | {"eos_token_id": self._stop_ids()}
        generation.pop("_from_model_config", None)  # Or transformers would make it anew from config.json.
        generation.setdefault("pad_token_id", tokens.stop_ids[0])
        if not generation.keys() & {"max_length", "max_new_tokens"}:  # transformers would end an answer at 20 tokens.
            generation["max_new_tokens"] = self.max_tokens
        files = {"config.json": config, "generation_config.json": generation}
        if self.chats and tokens.template != tokens.own_template:
            (folder / "chat_template.jinja").write_text(tokens.template, encoding="utf-8")
            if self.source.local(name := "tokenizer_config.json"):
                files[name] = self.source.config(name) | {"chat_template": tokens.template}
        for name, values in files.items():
            (folder / name).write_text(json.dumps(values, indent=2))
        weights.write(folder / "model.safetensors")


def _opening(example: Example, answer_tokens: int) -> Example:
    """A conversation up to its first answer, or the first words of a text."""
    if not example.turns:
        return Example("", example.text[:OPENING_CHARACTERS].rsplit(" ", 1)[0], tokens=answer_tokens)
    turns = example.turns[: [is_trained for *_, is_trained in example.turns].index(True)]
    return Example("", turns[-1][1] if turns else "", turns=turns, tokens=answer_tokens)


def _sequel(example: Example, opening: Example) -> str:
    """What the data has after it."""
    return example.turns[len(opening.turns)][1] if example.turns else example.text[len(opening.text) :]


FAMILY = LanguageModel
