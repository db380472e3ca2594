"""Finds transformers' class for a config and builds it with nbmem's head, or says why it cannot be trained.

Everything here follows from config.json alone, so a model is refused before any of its weights are downloaded.

A model that also reads pictures or sound has *towers* beside its text model, the decoder. It is built whole, with the
names that transformers gives it, so that its checkpoints, adapters and export are those of the released model.
"""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from nbmem.errors import InputError
from nbmem.memory.torch_compat import on_host
from nbmem.models.language import gemma4
from nbmem.models.language.embedding import hook_look_up
from nbmem.models.language.head import Head, Squash
from nbmem.models.model import Stored

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
# The other types of layer that nbmem trains, by the type of the model that has them.
_OTHER_LAYER_TYPES = {"qwen3_5_text": "linear_attention", "lfm2": "conv"}
_TEXT_MODEL_ALONE = ("gemma3",)  # With text data, their decoder is trained and exported without the towers.
_COUNTS_OF_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_OTHER_OBJECTIVES = ("cpmant", "git", "moshi", "reformer", "xlm", "xlnet")  # transformers lists them as causal.
# Gemma's residual stream overflows fp16. These norms write to it, and as fp32 layers they keep it in fp32.
_GEMMA_STREAM_NORMS = ("*.post_attention_layernorm", "*.post_feedforward_layernorm")
_CHOOSE_ANOTHER = "Choose another, or use nbmem.prepare in a loop of your own."


class Architecture:
    """A causal language model's config, checked to be one that nbmem can train, and the network that it describes."""

    def __init__(
        self, name: str, stated: dict[str, Any], *, has_own_head: bool = False, reads_pictures: bool = False
    ) -> None:
        """`stated` is the model's config.json. `has_own_head` unties the head, even if the config ties it."""
        model_type = stated["model_type"]
        self.name = name
        self.title = (stated.get("architectures") or [model_type])[0]
        self._check_stated(stated)
        if model_type in _TEXT_MODEL_ALONE and not reads_pictures:
            stated = _stated_of_text_model(stated)
        self.stated = _with_tie_stated(stated, has_own_head)  # The config.json of the model that is trained.
        self.config = _config_of(self.stated)
        self.text_config = self.config.get_text_config()  # The same object, unless the model has towers.
        self.has_towers = self.text_config is not self.config

        classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if self.has_towers else MODEL_FOR_CAUSAL_LM_MAPPING
        if type(self.config) not in classes or self.config.is_encoder_decoder:
            raise self._refusal("it is not a causal language model")
        self.model_class = classes[type(self.config)]
        self._layer_types = set(getattr(self.text_config, "layer_types", None) or ())
        self._check_config()

        self.context_tokens: int | None = getattr(self.text_config, "max_position_embeddings", None)
        self.vocabulary_rows: int = self.text_config.vocab_size
        text_type = self.text_config.model_type
        self.fp32_layers: tuple[str, ...] = _GEMMA_STREAM_NORMS if text_type.startswith("gemma") else ()
        if text_type in gemma4.MODEL_TYPES:
            self.fp32_layers += gemma4.FP32_LAYERS

    def build(self) -> Any:
        """Return the network, with a head that computes the loss in chunks and layers that are safe in fp16."""
        auto_class = AutoModelForImageTextToText if self.has_towers else AutoModelForCausalLM
        network = auto_class.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        head = network.get_output_embeddings()
        embedding = network.get_input_embeddings()
        if type(head) is not nn.Linear or not isinstance(embedding, nn.Embedding):
            raise self._refusal("its embedding or its head is not a plain layer")
        squash = self._squash()
        body = network.base_model if self.has_towers else network.get_decoder()
        if not _ends_in_head(network, body, head, squash):
            raise self._refusal("its logits do not come straight from one linear layer")
        network.set_submodule(name_of(head, network), Head.in_place_of(head, squash))
        hook_look_up(embedding, is_tied=head.weight is embedding.weight)

        if "linear_attention" in self._layer_types:
            from nbmem.models.language import linear_attention  # It imports Qwen3.5's code, which others do not need.

            linear_attention.replace_layers(network.get_decoder())
        if self.text_config.model_type in gemma4.MODEL_TYPES:
            gemma4.prepare(network.get_decoder())
        return network

    @functools.cached_property
    def skeleton(self) -> Any:
        """transformers' own network on `meta`, for the names and the shapes of its parts."""
        with on_host(), torch.device("meta"):
            return self.model_class(self.config)

    @functools.cached_property
    def towers(self) -> list[str]:
        """The names of the parts beside the decoder and the head: the encoders of pictures or sound, and projectors."""
        if not self.has_towers:
            return []
        network = self.skeleton
        of_text = network.get_decoder(), network.get_output_embeddings()
        return _parts_beside(network, [name_of(module, network) for module in of_text])

    @functools.cached_property
    def text_parameters(self) -> int:
        """How many parameters the model has without its towers."""
        network = self.skeleton
        return network.num_parameters() - sum(
            weight.numel() for name in self.towers for weight in network.get_submodule(name).parameters()
        )

    def name_in_network(self, key: str, names: Collection[str]) -> str:
        """Return the name that a file's tensor has in the network, whose tensors have these `names`."""
        for renaming in self._conversions:
            key, _ = renaming.rename_source_key(key)
        if not self.has_towers:  # The files may be a whole model's, with the text model under one of these prefixes.
            key = key.removeprefix("language_model.").replace("model.language_model.", "model.")
        with_prefix = f"{self.model_class.base_model_prefix}.{key}"  # GPT-2's files, for instance, lack theirs.
        return with_prefix if key not in names and with_prefix in names else key

    def rename(self, stored: Mapping[str, Stored], wanted: Collection[str]) -> dict[str, Stored]:
        """Return the stored tensors whose names in the network are among `wanted`, by those names."""
        found = {self.name_in_network(key, wanted): tensor for key, tensor in stored.items()}
        return {name: found[name] for name in wanted if name in found}

    @functools.cached_property
    def _conversions(self) -> list[Any]:
        """What transformers does to the tensors of a file as it loads them."""
        if self.has_towers:  # Each tower may bring conversions of its own.
            return get_model_conversion_mapping(self.skeleton, add_legacy=False)
        return [
            *(get_checkpoint_conversion_mapping(self.model_class.__name__) or ()),
            *(get_checkpoint_conversion_mapping(self.config.model_type) or ()),
        ]

    @property
    def can_pack(self) -> bool:
        """Whether the model accepts another attention function, which is what keeps packed examples apart."""
        if self.text_config.model_type == "qwen3_5_text":  # It does, though its class does not say so.
            return True
        return self.model_class._supports_attention_backend and self.model_class._supports_sdpa

    def check_packing(self) -> None:
        """Raise unless the model can be packed."""
        if not self.can_pack:
            raise InputError(
                f"`pack` cannot keep the examples apart in {self.name} ({self.title}). Set `pack=false`.",
                setting="pack",
            )

    def _squash(self) -> Squash:
        """Return what the model does to its logits. Cohere multiplies them, Granite divides, and Gemma 2 caps."""
        factor = getattr(self.text_config, "logit_scale", None) or 1
        divisor = getattr(self.text_config, "logits_scaling", None) or 1
        return Squash(factor / divisor, getattr(self.text_config, "final_logit_softcapping", None))

    def _check_stated(self, stated: Mapping[str, Any]) -> None:
        if stated["model_type"] not in CONFIG_MAPPING:
            needs = "code from its repository, which nbmem never runs" if "auto_map" in stated else "a newer release"
            raise self._refusal(f"transformers {transformers.__version__} does not know it: it needs {needs}")
        if stated.get("quantization_config"):
            cure = "Name the 16-bit model that it was made from"
            if stated["model_type"] == "mistral3":
                cure += ", whose name Mistral ends in -BF16"
            raise self._refusal("its weights are quantized", f"{cure}.")

    def _check_config(self) -> None:
        config = self.text_config
        is_bidirectional = getattr(config, "use_bidirectional_attention", False) in (True, "all")
        if is_bidirectional or config.model_type in _OTHER_OBJECTIVES:
            raise self._refusal("it does not simply predict the next token")
        if any(getattr(config, key, None) not in (None, 0, 1) for key in _COUNTS_OF_EXPERTS):
            raise self._refusal("it is a mixture of experts, whose memory depends on the data")
        has_attention = hasattr(config, "num_attention_heads") or hasattr(config, "n_head")
        known_layer_types = {FULL_ATTENTION, SLIDING_ATTENTION, _OTHER_LAYER_TYPES.get(config.model_type)}
        if not has_attention or self._layer_types - known_layer_types:
            raise self._refusal("it has layers other than attention between its tokens")
        if not all(isinstance(conversion, WeightRenaming) for conversion in self._conversions):
            raise self._refusal("transformers rearranges its weights as it loads them")

    def _refusal(self, reason: str, cure: str = _CHOOSE_ANOTHER) -> InputError:
        return InputError(f"nbmem cannot train {self.name} ({self.title}): {reason}. {cure}", setting="model")


def name_of(module: nn.Module, network: nn.Module) -> str:
    """Return the dotted name that a module has in a network."""
    return next(name for name, candidate in network.named_modules() if candidate is module)


def _config_of(stated: dict[str, Any]) -> Any:
    return CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated))


def _stated_of_text_model(stated: dict[str, Any]) -> dict[str, Any]:
    """Return the config.json of a model's decoder alone, which stops at the tokens that the whole model stops at."""
    stop = {"eos_token_id": stated["eos_token_id"]} if "eos_token_id" in stated else {}
    return _config_of(stated).text_config.to_diff_dict() | stop


def _with_tie_stated(stated: dict[str, Any], has_own_head: bool) -> dict[str, Any]:
    """Return a config.json that says at its top whether the head is tied, which is where transformers looks."""
    tie = "tie_word_embeddings"
    text = stated.get("text_config") or {}
    if has_own_head and text:
        return stated | {tie: False, "text_config": text | {tie: False}}
    if has_own_head:
        return stated | {tie: False}
    if tie in text and tie not in stated:
        return stated | {tie: text[tie]}
    return stated


def _parts_beside(module: nn.Module, kept: Collection[str], prefix: str = "") -> list[str]:
    """Return the names of the largest submodules that neither are nor hold one of the `kept` ones."""
    parts = []
    for child_name, child in module.named_children():
        name = prefix + child_name
        if any(other.startswith(f"{name}.") for other in kept):
            parts += _parts_beside(child, kept, f"{name}.")
        elif name not in kept:
            parts.append(name)
    return parts


def _ends_in_head(network: Any, body: nn.Module, head: nn.Linear, squash: Squash) -> bool:
    """Return whether the network's own logits are exactly `squash(head(body(ids)))`, as the loss assumes.

    The network has no weights yet, so it runs with stubs: a body that returns known values, and an identity head.
    """
    if body is network:
        return False
    hidden = torch.linspace(-40, 40, head.in_features).view(1, 1, -1)  # Wide enough for a cap to show.
    stand_ins = {
        name_of(body, network): _StandIn(body, lambda *args, **kwargs: _OnlyHiddenStates(hidden)),
        name_of(head, network): _StandIn(head, torch.clone),
    }
    for name, stand_in in stand_ins.items():
        network.set_submodule(name, stand_in)
    try:
        logits = network(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits
        return torch.allclose(logits, squash.apply_(hidden.clone()))
    except Exception:  # Some further layer ran, and raised because it has no weights.
        return False
    finally:
        for name, stand_in in stand_ins.items():
            network.set_submodule(name, stand_in.original)


class _OnlyHiddenStates:
    """A body's output with the last hidden states. Its other fields, which differ from model to model, are None."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _StandIn(nn.Module):
    """A stub that has the attributes of another module, and calls a given function as its forward pass."""

    def __init__(self, original: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.original = original
        self.function = function

    def __getattr__(self, name: str) -> Any:
        if name == "original":
            return super().__getattr__(name)
        return getattr(self.original, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)
