"""The network of a causal language model, and the loss of each of its tokens.

Tasks reach the network only through `hidden_at` and `token_losses`. So another model, such as one that also reads
pictures, can serve the same tasks by overriding `hidden_states` and `packs`.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nbmem.memory.weight_files import open_weights
from nbmem.models.language import gemma4, new_rows, packing, vocabulary_weights
from nbmem.models.language.architecture import Architecture, name_of
from nbmem.models.language.embedding import take_tied_weight
from nbmem.models.language.new_tokens import NewRows
from nbmem.models.model import Model, NetworkSpec, Stored, Tensors, find_blocks
from nbmem.models.source import Source

IGNORED = -100  # The label of a token that is not trained.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# What prepares the towers' inputs. The export of a model with towers has them, whatever it was trained on.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "linear_attn")
MLP_NAMES = ("mlp", "feed_forward")

# Where the head's weight comes from, if the config ties it to the embedding:
#   own            the files hold a head that differs from the embedding, so it is untied, as transformers does
#   tied           it is the embedding, and files that turn out to hold a different head are refused
#   as configured  it is the embedding, whatever the files hold, because a stored run began so
# If the config does not tie the head, the value is "tied" all the same, and has no effect.
HeadWeight = Literal["own", "tied", "as configured"]


class CausalModel(Model):
    """Any causal language model of transformers' that `Architecture` accepts."""

    reads_pictures = False

    def __init__(self, source: Source, *, packs: bool | Literal["auto"]) -> None:
        self._source = source
        self.pack = packs  # The option. A stored run that began without packing turns `auto` off.
        self._head_weight: HeadWeight = "tied"
        self.adapted_rows: list[int] = []  # The tokens whose rows of the embedding and the head train beside a LoRA.
        self.new_rows: NewRows = {}  # Those that the option `new_tokens` adds. Set it before a `reload`.

    @functools.cached_property
    def architecture(self) -> Architecture:
        """Return the checked config. Until config.json is downloaded, the catalog's copy is used."""
        describe = functools.partial(
            Architecture, self._source.name, has_own_head=self._head_weight == "own", reads_pictures=self.reads_pictures
        )
        stated = self._source.config("config.json")
        architecture = describe(stated)
        if max(self.new_rows, default=0) >= architecture.vocabulary_rows:  # Some models have spare rows, as Qwen3 has.
            architecture = describe(new_rows.config_with_rows(stated, max(self.new_rows) + 1))
        if self.pack is True:
            architecture.check_packing()
        return architecture

    def reload(self, head_weight: HeadWeight) -> None:
        """Read the config again when it is next needed, since it may have been downloaded meanwhile."""
        self._head_weight = head_weight
        vars(self).pop("architecture", None)

    # The network.

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="language model",
            build=self._build,
            weight_files=self._weight_files,
            convert=self._convert,
            fp32_layers=self.architecture.fp32_layers,
        )

    def unused_parts(self) -> list[str]:
        return self.architecture.towers

    def blocks(self, model: Any) -> list[nn.Module]:
        return find_blocks(model.get_decoder())

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return self._children_of_blocks(model, ATTENTION_NAMES)

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[mlp] for mlp in self._children_of_blocks(model, MLP_NAMES)]

    def host_tables(self, model: Any) -> list[nn.Embedding]:
        if self.architecture.text_config.model_type not in gemma4.MODEL_TYPES:
            return []
        return gemma4.per_layer_tables(model.get_decoder())

    def _children_of_blocks(self, model: Any, names: Collection[str]) -> list[nn.Module]:
        return [child for block in self.blocks(model) for name, child in block.named_children() if name in names]

    def _weight_files(self) -> list[Path]:
        if self.architecture.has_towers:
            for name in PROCESSOR_FILES:  # Now, so that the export needs no network.
                self._source.fetch(name)
        return self._source.weight_files(*WEIGHT_FILES)

    def _build(self) -> nn.Module:
        network = self.architecture.build()
        network.get_input_embeddings().adapted_rows = self.adapted_rows
        network.get_output_embeddings().adapted_rows = self.adapted_rows
        if self.pack and self.architecture.can_pack:
            packing.accept_packing(network)
        return network

    def _convert(self, stored: dict[str, Stored], shapes: Mapping[str, torch.Size]) -> dict[str, Stored]:
        """Return the files' tensors by the network's names, with a tied head, for the loader to check its tie."""
        wanted = dict.fromkeys(shapes)
        if self._head_weight == "tied":
            _, head_name = self._vocabulary_names
            wanted[head_name] = None
        renamed = self.architecture.rename(stored, wanted)
        if self.new_rows:
            embedding_name, head_name = self._vocabulary_names
            tables = embedding_name, head_name, head_name.removesuffix("weight") + "bias", *new_rows.OTHER_TABLES
            for name in [name for name in renamed if name.endswith(tables)]:
                renamed[name] = new_rows.with_new_rows(renamed[name], self.architecture.vocabulary_rows, self.new_rows)
        return renamed

    def vocabulary_weight_names(self) -> list[str]:
        """Return the names of the embedding's weight and, unless it is tied to that, of the head's."""
        embedding_name, head_name = self._vocabulary_names
        is_tied = getattr(self.architecture.config, "tie_word_embeddings", False)
        return [embedding_name] if is_tied else [embedding_name, head_name]

    def tensors_beside_network(self) -> dict[str, Stored]:
        """Return what the files of a model with towers hold for other libraries, and transformers does not load.

        Those are Qwen3.5's layer that drafts further tokens, and the keys and values that Gemma 4 never computes.
        Without unused towers there are none, because such a run may have deleted its base to make room.
        """
        if not self.unused_parts() or self._source.random_weights:
            return {}
        names = self.architecture.skeleton.state_dict().keys()
        stored = {key: tensor for file in self._weight_files() for key, tensor in open_weights(file).items()}
        return {key: one for key, one in stored.items() if self.architecture.name_in_network(key, names) not in names}

    # The forward pass.

    def hidden_states(self, network: Any, batch: Tensors) -> Tensor:
        """Return the decoder's output for all of a batch. Rows are padded on the right, and so need no mask."""
        return network.get_decoder()(input_ids=batch["ids"], use_cache=False)[0]

    def packs(self, batch: Tensors) -> bool:
        """Return whether this batch runs without its padding, and with its rows' shared starts computed once."""
        return bool(self.pack) and self.architecture.can_pack

    def hidden_at(self, network: Any, batch: Tensors, places: Tensor) -> Tensor:
        """Return the decoder's output at these indices of the flattened `ids`, a row for each."""
        if self.packs(batch):
            return packing.hidden_at(network.get_decoder(), batch, places)
        return self.hidden_states(network, batch).flatten(0, 1).index_select(0, places)

    def token_losses(self, network: Any, batch: Tensors) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy of each token that has a label, and its index in the flattened batch."""
        labels = batch["labels"].flatten()
        # `nonzero` synchronises with the GPU, which costs least before the forward pass is queued.
        places = (labels != IGNORED).nonzero()[:, 0]
        hidden = self.hidden_at(network, batch, places)
        tied_weight = take_tied_weight(network.get_input_embeddings())
        head = network.get_output_embeddings()
        return head(hidden, labels[places], tied_weight), places

    # What only the base's weights tell. Nothing here downloads them.

    def find_head_weight(self) -> HeadWeight:
        """Return where the head's weight must come from, for the model to be the one in the files."""
        if not getattr(self.architecture.config, "tie_word_embeddings", False):
            return "tied"
        return "own" if vocabulary_weights.has_own_head(*self._stored_vocabulary()) else "tied"

    def find_untrained(self, tokens: Sequence[int]) -> list[int] | None:
        """Return those of the tokens that the base has never learned to write, or None if its weights do not tell.

        A Hub id's weights are never read: they may not be downloaded yet, and the cache must not change what trains.
        """
        if self._source.entry or self._source.random_weights:  # The catalog's models all follow instructions.
            return []
        if self._source.hub_id:
            return None
        embedding, head = self._stored_vocabulary()
        head = head or embedding
        if head is None:
            return None
        (_, shape), _ = head
        if shape[0] != self.architecture.vocabulary_rows:
            return None
        return vocabulary_weights.untrained_tokens(head, tokens)

    def _stored_vocabulary(self) -> tuple[Stored | None, Stored | None]:
        """Return the embedding's and the head's weight, each if the files on this machine hold it."""
        if self._source.entry or self._source.random_weights:
            return None, None
        files = self._source.local_weight_files(*WEIGHT_FILES)
        if not files:
            return None, None
        stored = {key: tensor for file in files for key, tensor in open_weights(file).items()}
        embedding_name, head_name = self._vocabulary_names
        found = self.architecture.rename(stored, [embedding_name, head_name])
        return found.get(embedding_name), found.get(head_name)

    @functools.cached_property
    def _vocabulary_names(self) -> tuple[str, str]:
        """Return the names of the embedding's weight and of the head's."""
        network = self.architecture.skeleton
        embedding = name_of(network.get_input_embeddings(), network)
        return f"{embedding}.weight", f"{name_of(network.get_output_embeddings(), network)}.weight"
