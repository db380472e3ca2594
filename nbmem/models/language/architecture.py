"""transformers' class for a config, with nbmem's head in it; or the reason why it cannot be trained."""

import copy
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from nbmem.errors import InputError
from nbmem.models.language.head import Embedding, Head, Squash
from nbmem.models.language.spec import WITH_A_TEXT_MODEL
from nbmem.models.model import Stored

_COUNTS_OF_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_OTHER_OBJECTIVES = "cpmant", "git", "moshi", "reformer", "xlm", "xlnet"  # transformers lists them as causal.
_KINDS_OF_ATTENTION = {"full_attention", "sliding_attention"}
# Gemma's residual stream passes fp16's range. These norms write to it, and as fp32 layers they keep it in fp32.
_STREAM_NORMS = "*.post_attention_layernorm", "*.post_feedforward_layernorm"


class Architecture:
    def __init__(self, name: str, stated: dict[str, Any]) -> None:
        """`stated` is the model's config.json."""
        self.name, self.stated, kind = name, stated, stated["model_type"]
        self.title = (stated.get("architectures") or [kind])[0]
        if kind not in CONFIG_MAPPING:
            needs = "code from its repository, which nbmem never runs" if "auto_map" in stated else "a newer release"
            raise self._refusal(f"transformers {transformers.__version__} does not know it: it needs {needs}")
        if stated.get("quantization_config"):
            raise self._refusal("its weights are quantized", "Name the 16-bit model that it was made from.")
        self.config = config = CONFIG_MAPPING[kind].from_dict(copy.deepcopy(stated))
        if kind in WITH_A_TEXT_MODEL:
            self.config = config = config.text_config
            self.stated = config.to_diff_dict() | {key: stated[key] for key in stated.keys() & {"eos_token_id"}}
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise self._refusal("it is not a causal language model")
        self.model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        self._renamings = [
            step
            for key in (self.model_class.__name__, config.model_type)
            for step in get_checkpoint_conversion_mapping(key) or ()
        ]
        self.context_tokens: int | None = getattr(config, "max_position_embeddings", None)
        self.fp32_layers = _STREAM_NORMS if config.model_type.startswith("gemma") else ()
        self._layer_kinds = set(getattr(config, "layer_types", None) or ())
        self._check()

    def _check(self) -> None:
        config = self.config
        reasons = {
            "it is several models in one": config.get_text_config() is not config,
            "it does not simply predict the next token": config.model_type in _OTHER_OBJECTIVES
            or getattr(config, "use_bidirectional_attention", False) in (True, "all"),
            "it is a mixture of experts, whose memory depends on the data": any(
                getattr(config, key, None) not in (None, 0, 1) for key in _COUNTS_OF_EXPERTS
            ),
            "it has layers other than attention between its tokens": self._layer_kinds - _KINDS_OF_ATTENTION
            or not any(hasattr(config, key) for key in ("num_attention_heads", "n_head")),
            "transformers rearranges its weights as it loads them": not all(
                isinstance(step, WeightRenaming) for step in self._renamings
            ),
        }
        for reason in (reason for reason, holds in reasons.items() if holds):
            raise self._refusal(reason)

    def _refusal(
        self, reason: str, cure: str = "Choose another, or use nbmem.prepare in a loop of your own."
    ) -> Exception:
        return InputError(f"nbmem cannot train {self.name} ({self.title}): {reason}. {cure}")

    def build(self) -> nn.Module:
        model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        if type(head) is not nn.Linear or not isinstance(embedding, nn.Embedding):
            raise self._refusal("its embedding or its head is not a plain layer")
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        squash = Squash(scale, getattr(self.config, "final_logit_softcapping", None))
        if not _ends_in(model, head, squash):
            raise self._refusal("its logits do not come straight from one linear layer")
        head.__class__, head.squash = Head, squash  # type: ignore[assignment]
        if head.weight is embedding.weight:
            # Below the model's own class, which may scale what it looks up.
            bases = (Embedding,) if type(embedding) is nn.Embedding else (type(embedding), Embedding)
            embedding.__class__ = type(type(embedding).__name__, bases, {})
        return model

    def as_in_memory(self, stored: dict[str, Stored], wanted: Mapping[str, torch.Size]) -> dict[str, Stored]:
        """The files' tensors under the model's names. A tied head that is stored as well is left out."""
        found = {}
        for key, tensor in stored.items():
            for step in self._renamings:
                key = step.rename_source_key(key)[0]
            key = key.removeprefix("language_model.").replace("model.language_model.", "model.")
            found[key if key in wanted else f"{self.model_class.base_model_prefix}.{key}"] = tensor
        return {name: found[name] for name in wanted if name in found}

    def check_packing(self) -> None:
        if not (self.model_class._supports_attention_backend and self.model_class._supports_sdpa):
            raise InputError(f"pack cannot keep the examples apart in {self.name} ({self.title}). Set pack to false.")

    def masks(self, positions: Tensor) -> Tensor | dict[str, Tensor]:
        """For packed rows, in which each example's positions start at 0: a token sees its own example, up to itself."""
        index = torch.arange(positions.shape[1], device=positions.device)
        window = getattr(self.config, "sliding_window", None)
        kinds = self._layer_kinds or {"sliding_attention" if window else "full_attention"}
        masks = {}
        for kind in kinds:
            reach = positions.clamp(max=window - 1) if kind == "sliding_attention" and window else positions
            masks[kind] = ((index <= index[:, None]) & (index >= (index - reach)[..., None]))[:, None]
        return masks if len(masks) > 1 else masks.popitem()[1]


def _ends_in(model: Any, head: nn.Linear, squash: Squash) -> bool:
    """Whether the model's own logits are `squash(head(hidden))`. It is asked with both layers taken out."""
    hidden = torch.linspace(-40, 40, head.in_features).view(1, 1, -1)
    output = BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden)
    with (
        mock.patch.object(model.get_decoder(), "forward", lambda *_, **__: output),
        mock.patch.object(head, "forward", torch.clone),
    ):
        try:
            logits = model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits
            return torch.allclose(logits, squash(hidden.clone()))
        except Exception:  # Whatever a layer raises that has no weights yet.
            return False
