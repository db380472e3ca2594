"""For each architecture, the keys from which llama.cpp builds its graph, and the form in which it wants the tensors.

Sizes are read from the modules where transformers' configs spell them in several ways. A setting that llama.cpp's graph
would ignore is refused, because the file would load and then answer wrongly.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from nbmem.models.language.gguf_export import ARCHITECTURES, refusal

Conversion = Callable[[Tensor], Tensor]

_FREQUENCY_DIVISORS = "rope_freqs.weight"
_NEVER_TURNS = 1e30  # As the divisor of a frequency, it leaves that pair of channels unrotated.


class Layout:
    """A plain decoder, as Qwen2 and Qwen3 are. `decoder` is the text model, without weights."""

    activation = "silu"
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder
        self.config = decoder.config
        self.architecture = ARCHITECTURES[self.config.model_type]
        (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self._names = gguf.get_tensor_name_map(number, len(decoder.layers))

    @property
    def rope(self) -> Mapping[str, Any]:
        """The settings of the rotary embedding in the layers with full attention."""
        return self.config.rope_parameters

    @property
    def attention(self) -> Any:
        """The last layer's attention that sees every token."""
        return next(layer.self_attn for layer in reversed(self.decoder.layers) if hasattr(layer, "self_attn"))

    def check(self) -> None:
        """Raise if the model computes something that llama.cpp's graph for its architecture does not."""
        config = self.config
        activation = getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", self.activation)
        if activation != self.activation:
            raise refusal(f"its activation is {activation}")
        if self.rope["rope_type"] not in self.rope_types:
            raise refusal(f"its rotary embedding is of the type {self.rope['rope_type']}")
        if getattr(config, "use_sliding_window", False):
            raise refusal("it has a sliding window")

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        """State the model's sizes and constants."""
        config = self.config
        writer.add_block_count(len(self.decoder.layers))
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(_one_or_each(self.mlp_widths()))
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(_one_or_each(self.key_value_heads()))
        writer.add_key_length(self.attention.head_dim)
        writer.add_value_length(self.attention.head_dim)
        writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", None) or config.norm_eps)
        writer.add_rope_dimension_count(self.rotated_channels())
        writer.add_rope_freq_base(self.rope["rope_theta"])
        self._add_rope_scaling(writer)

    def mlp_widths(self) -> list[int]:
        return [layer.mlp.gate_proj.out_features for layer in self.decoder.layers]

    def key_value_heads(self) -> list[int]:
        return [self.config.num_key_value_heads]

    def rotated_channels(self) -> int:
        return self.attention.head_dim

    def _add_rope_scaling(self, writer: gguf.GGUFWriter) -> None:
        rope = self.rope
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
            writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32.0)
            writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1.0)

    def gguf_name(self, name: str) -> str:
        """Return llama.cpp's name for a tensor, from its name in a plain causal model, such as `model.norm.weight`."""
        found = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        if found is None:
            raise refusal(f"llama.cpp has no place for its tensor {name}")
        return found

    def conversion(self, name: str) -> Conversion | None:
        """Return what turns a whole fp32 tensor into llama.cpp's, or None if that is the same."""
        return None

    def extra_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that llama.cpp needs and the model does not store."""
        return {}


class Llama(Layout):
    """llama.cpp rotates neighbouring channels here, where transformers pairs the two halves of a head."""

    rope_types = (*Layout.rope_types, "llama3")

    def conversion(self, name: str) -> Conversion | None:
        if ".q_proj." in name or ".k_proj." in name:
            return functools.partial(_interleave_halves, head_size=self.attention.head_dim)
        return None

    def extra_tensors(self) -> dict[str, Tensor]:
        """Return, for Llama 3, by how much each rotary frequency is lowered."""
        if self.rope["rope_type"] != "llama3":
            return {}
        size = self.attention.head_dim
        unscaled = self.rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        return {_FREQUENCY_DIVISORS: unscaled / self.decoder.rotary_emb.inv_freq}


class Ministral3(Llama):
    """A Llama with YaRN, whose queries grow slowly with their position."""

    rope_types = ("yarn",)

    def check(self) -> None:
        super().check()
        if self.config.sliding_window:
            raise refusal("it has a sliding window")

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_rope_scaling_yarn_log_mul(self.rope.get("mscale_all_dim") or 0.0)
        writer.add_attn_temperature_scale(self.rope["llama_4_scaling_beta"])


class Qwen3VL(Layout):
    """Qwen3 with positions on three axes, which are all the same for text."""

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_rope_dimension_sections([*self.decoder.rotary_emb.mrope_section, 0])


class Qwen35(Qwen3VL):
    """Three layers of gated delta rule to each of attention."""

    @property
    def _attention_every(self) -> int:
        return self.config.layer_types.index("full_attention") + 1

    def check(self) -> None:
        super().check()
        config = self.config
        has_attention = [kind == "full_attention" for kind in config.layer_types]
        if has_attention != [(index + 1) % self._attention_every == 0 for index in range(len(has_attention))]:
            raise refusal("its layers of attention are not evenly spaced")
        if config.linear_key_head_dim != config.linear_value_head_dim:
            raise refusal("the keys and the values of its linear attention differ in size")

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        config = self.config
        writer.add_full_attention_interval(self._attention_every)
        # llama.cpp describes the delta rule with the keys of state space models.
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def rotated_channels(self) -> int:
        return 2 * len(self.decoder.rotary_emb.inv_freq)

    def gguf_name(self, name: str) -> str:
        return super().gguf_name(name.replace(".dt_bias", ".dt_proj.bias"))

    def conversion(self, name: str) -> Conversion | None:
        _, is_linear_attention, part = name.partition(".linear_attn.")
        if not is_linear_attention:
            # These norms multiply by 1 + weight, and llama.cpp's by the weight.
            return (lambda weight: weight + 1) if name.endswith("norm.weight") else None
        config = self.config
        heads = self._value_heads_in_turns()
        size = config.linear_value_head_dim
        values = (heads[:, None] * size + torch.arange(size)).flatten()
        queries_and_keys = torch.arange(2 * config.linear_num_key_heads * config.linear_key_head_dim)
        channels = torch.cat([queries_and_keys, len(queries_and_keys) + values])
        conversions: dict[str, Conversion] = {
            "in_proj_qkv.weight": lambda weight: weight[channels],
            "conv1d.weight": lambda weight: weight[channels, 0],
            "in_proj_z.weight": lambda weight: weight[values],
            "out_proj.weight": lambda weight: weight[:, values],
            "in_proj_a.weight": lambda weight: weight[heads],
            "in_proj_b.weight": lambda weight: weight[heads],
            "dt_bias": lambda bias: bias[heads],
            "A_log": lambda log_rate: -log_rate[heads].exp(),
        }
        return conversions.get(part)

    def _value_heads_in_turns(self) -> Tensor:
        """Return llama.cpp's order of the value heads: each key head's first, then each one's second, and so on.

        transformers keeps the value heads of one key head together.
        """
        return torch.arange(self.config.linear_num_value_heads).view(self.config.linear_num_key_heads, -1).T.flatten()


class Gemma4(Layout):
    """Sliding and full attention with heads of two sizes, shared keys and values, and an embedding for each layer."""

    activation = "gelu_pytorch_tanh"
    rope_types = ("proportional",)

    @property
    def rope(self) -> Mapping[str, Any]:
        return self.config.rope_parameters["full_attention"]

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        config = self.config
        is_sliding = [kind == "sliding_attention" for kind in config.layer_types]
        sliding_head_size = self.decoder.layers[0].self_attn.head_dim
        writer.add_sliding_window_pattern(is_sliding)
        writer.add_sliding_window(config.sliding_window)
        writer.add_key_length_swa(sliding_head_size)
        writer.add_value_length_swa(sliding_head_size)
        writer.add_rope_dimension_count_swa(sliding_head_size)
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input or 0)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)  # Unstated, it would be 30.

    def key_value_heads(self) -> list[int]:
        query_heads = self.config.num_attention_heads
        return [query_heads // layer.self_attn.num_key_value_groups for layer in self.decoder.layers]

    def gguf_name(self, name: str) -> str:
        return super().gguf_name(name.replace(".layer_scalar", ".layer_scalar.weight"))

    def extra_tensors(self) -> dict[str, Tensor]:
        """Return the divisors that leave all but the first frequencies of full attention unrotated."""
        is_rotated = self.decoder.rotary_emb.full_attention_inv_freq > 0
        return {_FREQUENCY_DIVISORS: torch.where(is_rotated, 1.0, _NEVER_TURNS)}


class Lfm2(Layout):
    """Gated short convolutions between layers of attention."""

    def add_keys(self, writer: gguf.GGUFWriter) -> None:
        super().add_keys(writer)
        writer.add_shortconv_l_cache(self.config.conv_L_cache)

    def mlp_widths(self) -> list[int]:
        return [layer.feed_forward.w1.out_features for layer in self.decoder.layers]

    def key_value_heads(self) -> list[int]:
        """Return 0 for each layer of convolution, which is how llama.cpp tells them."""
        return [self.config.num_key_value_heads if hasattr(layer, "self_attn") else 0 for layer in self.decoder.layers]

    def conversion(self, name: str) -> Conversion | None:
        return (lambda kernel: kernel[:, 0]) if name.endswith(".conv.conv.weight") else None


_LAYOUTS: dict[str, type[Layout]] = {
    "llama": Llama,
    "mistral3": Ministral3,
    "qwen3vl": Qwen3VL,
    "qwen35": Qwen35,
    "gemma4": Gemma4,
    "lfm2": Lfm2,
}


def layout_of(decoder: Any) -> Layout:
    """Return the layout of a text model. Raise if it has none here."""
    model_type = decoder.config.model_type
    if model_type not in ARCHITECTURES:
        raise refusal(f"its architecture is {model_type}")
    layout = _LAYOUTS.get(ARCHITECTURES[model_type], Layout)(decoder)
    layout.check()
    return layout


def _interleave_halves(weight: Tensor, head_size: int) -> Tensor:
    """Reorder each head's rows from 0, 1, 2, ... to 0, half, 1, half + 1, ..."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)


def _one_or_each(by_layer: list[int]) -> int | list[int]:
    return by_layer[0] if len(set(by_layer)) == 1 else by_layer
