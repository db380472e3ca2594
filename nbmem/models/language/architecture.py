"""Finds transformers' class for a config and builds it with nbmem's head, or says why it cannot be trained.

Everything here follows from config.json alone, so a model is refused before any of its weights are downloaded.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from nbmem.errors import InputError
from nbmem.models.language.embedding import hook_look_up
from nbmem.models.language.head import Head, Squash
from nbmem.models.language.spec import WITH_A_TEXT_MODEL
from nbmem.models.model import Stored

FULL_ATTENTION, SLIDING_ATTENTION = "full_attention", "sliding_attention"
_COUNTS_OF_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_OTHER_OBJECTIVES = ("cpmant", "git", "moshi", "reformer", "xlm", "xlnet")  # transformers lists them as causal.
# Gemma's residual stream overflows fp16. These norms write to it, and as fp32 layers they keep it in fp32.
_GEMMA_STREAM_NORMS = ("*.post_attention_layernorm", "*.post_feedforward_layernorm")
_CHOOSE_ANOTHER = "Choose another, or use nbmem.prepare in a loop of your own."


class Architecture:
    """A causal language model's config, checked to be one that nbmem can train, and the network that it describes."""

    def __init__(self, name: str, stated: dict[str, Any], *, has_own_head: bool = False) -> None:
        """`stated` is the model's config.json. `has_own_head` unties the head, even if the config ties it."""
        model_type = stated["model_type"]
        self.name = name
        self.title = (stated.get("architectures") or [model_type])[0]
        self._check_stated(stated)
        config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(stated))
        if model_type in WITH_A_TEXT_MODEL:
            config = config.text_config
            stop = {"eos_token_id": stated["eos_token_id"]} if "eos_token_id" in stated else {}
            stated = config.to_diff_dict() | stop
        if has_own_head:
            config.tie_word_embeddings = False
            stated = stated | {"tie_word_embeddings": False}
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise self._refusal("it is not a causal language model")

        self.config = config
        self.stated = stated  # The config.json of the model that is trained.
        self.model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        self.context_tokens: int | None = getattr(config, "max_position_embeddings", None)
        self.fp32_layers = _GEMMA_STREAM_NORMS if config.model_type.startswith("gemma") else ()
        self._layer_types = set(getattr(config, "layer_types", None) or ())
        # What transformers does to the tensors of a file as it loads them.
        self._conversions = [
            *(get_checkpoint_conversion_mapping(self.model_class.__name__) or ()),
            *(get_checkpoint_conversion_mapping(config.model_type) or ()),
        ]
        self._check_config()
        self.vocabulary_rows: int = config.vocab_size

    def build(self) -> Any:
        """Return the network, with a head that computes the loss in chunks."""
        network = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        head = network.get_output_embeddings()
        embedding = network.get_input_embeddings()
        if type(head) is not nn.Linear or not isinstance(embedding, nn.Embedding):
            raise self._refusal("its embedding or its head is not a plain layer")
        squash = self._squash()
        if not _ends_in_head(network, head, squash):
            raise self._refusal("its logits do not come straight from one linear layer")
        network.set_submodule(name_of(head, network), Head.in_place_of(head, squash))
        hook_look_up(embedding, is_tied=head.weight is embedding.weight)
        return network

    def rename(self, stored: Mapping[str, Stored], wanted: Collection[str]) -> dict[str, Stored]:
        """Return the stored tensors whose names in the network are among `wanted`, by those names."""
        found = {}
        for key, tensor in stored.items():
            for renaming in self._conversions:
                key, _ = renaming.rename_source_key(key)
            # A vision-language model stores its text model under one of these two prefixes.
            key = key.removeprefix("language_model.").replace("model.language_model.", "model.")
            if key not in wanted:  # GPT-2's files, for instance, lack the prefix "transformer.".
                key = f"{self.model_class.base_model_prefix}.{key}"
            found[key] = tensor
        return {name: found[name] for name in wanted if name in found}

    @property
    def can_pack(self) -> bool:
        """Whether the model accepts another attention function, which is what keeps packed examples apart."""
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
        factor = getattr(self.config, "logit_scale", None) or 1
        divisor = getattr(self.config, "logits_scaling", None) or 1
        return Squash(factor / divisor, getattr(self.config, "final_logit_softcapping", None))

    def _check_stated(self, stated: Mapping[str, Any]) -> None:
        if stated["model_type"] not in CONFIG_MAPPING:
            needs = "code from its repository, which nbmem never runs" if "auto_map" in stated else "a newer release"
            raise self._refusal(f"transformers {transformers.__version__} does not know it: it needs {needs}")
        if stated.get("quantization_config"):
            raise self._refusal("its weights are quantized", "Name the 16-bit model that it was made from.")

    def _check_config(self) -> None:
        config = self.config
        if config.get_text_config() is not config:
            raise self._refusal("it is several models in one")
        is_bidirectional = getattr(config, "use_bidirectional_attention", False) in (True, "all")
        if is_bidirectional or config.model_type in _OTHER_OBJECTIVES:
            raise self._refusal("it does not simply predict the next token")
        if any(getattr(config, key, None) not in (None, 0, 1) for key in _COUNTS_OF_EXPERTS):
            raise self._refusal("it is a mixture of experts, whose memory depends on the data")
        has_attention = hasattr(config, "num_attention_heads") or hasattr(config, "n_head")
        if not has_attention or self._layer_types - {FULL_ATTENTION, SLIDING_ATTENTION}:
            raise self._refusal("it has layers other than attention between its tokens")
        if not all(isinstance(conversion, WeightRenaming) for conversion in self._conversions):
            raise self._refusal("transformers rearranges its weights as it loads them")

    def _refusal(self, reason: str, cure: str = _CHOOSE_ANOTHER) -> InputError:
        return InputError(f"nbmem cannot train {self.name} ({self.title}): {reason}. {cure}", setting="model")


def name_of(module: nn.Module, network: nn.Module) -> str:
    """Return the dotted name that a module has in a network."""
    return next(name for name, candidate in network.named_modules() if candidate is module)


def _ends_in_head(network: Any, head: nn.Linear, squash: Squash) -> bool:
    """Return whether the network's own logits are exactly `squash(head(decoder(ids)))`, as the loss assumes.

    The network has no weights yet, so it runs with stubs: a decoder that returns known values, and an identity head.
    """
    decoder = network.get_decoder()
    if decoder is network:
        return False
    hidden = torch.linspace(-40, 40, head.in_features).view(1, 1, -1)  # Wide enough for a cap to show.
    decoded = BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden)
    stand_ins = {
        name_of(decoder, network): _StandIn(decoder, lambda *args, **kwargs: decoded),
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
