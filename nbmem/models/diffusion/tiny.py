"""What the tiny models share: pipelines written as the Hub has them, with random weights, and made-up pictures."""

import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer, T5Tokenizer

from nbmem.models.diffusion.pipeline import WEIGHT_STEMS, Pipeline, write_json
from nbmem.models.model import Tensors
from nbmem.models.source import ModelSpec, Source

TINY_VAE = {"block_out_channels": [8] * 4, "norm_num_groups": 2, "layers_per_block": 1, "scaling_factor": 3.0}
TINY_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1, "vocab_size": 256}
TINY_ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY_QWEN = TINY_ENCODER | {"num_hidden_layers": 4, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 264}
_CHAT_TEMPLATE = "<|im_start|>{{ messages[0].content }}<|im_end|>{% if not enable_thinking %}</think>{% endif %}"
LETTERS = string.ascii_lowercase + "红绿蓝"


def write_pipeline(
    folder: Path,
    model: ModelSpec,
    shrunk: dict[str, dict[str, Any]],
    dtypes: Sequence[torch.dtype] = (torch.float32,),
    shards: Mapping[str, int] | None = None,
) -> Path:
    """Write a small version of a released model, and return the folder. `shrunk` overrides each network's config.

    Each network is written once for each of `dtypes`. The fp16 files are named as diffusers' `fp16` variant. `shards`
    gives the number of files for a network that has several.
    """
    for file, config in model.configs.items():
        write_json(folder / file, config | shrunk.get(file.split("/")[0], {}))
    pipeline = Pipeline(Source(model.name, folder=folder))
    for component in shrunk:
        tensors = _as_released(pipeline.build(component))
        library, _ = pipeline.index[component]
        stem = WEIGHT_STEMS[library]
        for dtype in dtypes:
            name = f"{stem}.fp16" if dtype == torch.float16 else stem
            _write_weights(folder / component / name, tensors, dtype, (shards or {}).get(component, 1))
    for component in pipeline.components:
        if component.startswith("tokenizer"):
            _write_tokenizer(folder / component, pipeline.index[component][1])
    return folder


def _as_released(network: Any) -> Tensors:
    """Return a new network's tensors under the released names, adjusted where random values would mislead."""
    tensors = network.state_dict()  # It shares memory with the network, so it sees the changes below.
    kind = type(network).__name__
    if kind == "AutoencoderKLFlux2":
        network.bn.running_mean.normal_(std=0.1)
        network.bn.running_var.uniform_(0.05, 0.2)
    elif kind == "ZImageTransformer2DModel":
        network.x_pad_token.data.normal_()
        network.cap_pad_token.data.normal_()
    elif kind == "Qwen3ForCausalLM":
        del tensors["lm_head.weight"]
    elif kind == "Qwen3Model":
        return {f"model.{key}": tensor for key, tensor in tensors.items()}
    elif kind.startswith("AutoencoderKL") and kind != "AutoencoderKLWan":
        # A trained VAE's posterior is narrow. A random one's would drown the picture in noise.
        last_layer = network.quant_conv or network.encoder.conv_out
        last_layer.bias.data[network.config.latent_channels :] = -12  # These outputs are the log variance.
    elif kind.endswith("T5EncoderModel"):
        del tensors["encoder.embed_tokens.weight"]
    elif kind == "CLIPTextModel":
        return {f"text_model.{key.removeprefix('text_model.')}": tensor for key, tensor in tensors.items()}
    return tensors


def _write_weights(stem: Path, tensors: Tensors, dtype: torch.dtype, shards: int) -> None:
    if shards == 1:
        names = [stem.name]
    else:
        names = [f"{stem.name}-{number:05}-of-{shards:05}" for number in range(1, shards + 1)]
    weight_map = {key: f"{names[index * shards // len(tensors)]}.safetensors" for index, key in enumerate(tensors)}
    for file in set(weight_map.values()):
        shard = {key: tensors[key].to(dtype) for key in tensors if weight_map[key] == file}
        save_file(shard, stem.with_name(file), {"format": "pt"})
    if shards > 1:
        write_json(stem.with_name(f"{stem.name}.safetensors.index.json"), {"metadata": {}, "weight_map": weight_map})


def _write_tokenizer(folder: Path, kind: str) -> None:
    """Write a tokenizer that knows only `LETTERS`, in the files that its kind was released with."""
    write_json(folder / "tokenizer_config.json", {"model_max_length": 256 if "T5" in kind else 77, "extra_ids": 0})
    if kind == "CLIPTokenizer":
        tokens = [letter + end for end in ("", "</w>") for letter in LETTERS] + ["<|startoftext|>", "<|endoftext|>"]
        write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
        (folder / "merges.txt").write_text("#version: 0.2\n")
    elif kind.startswith("Qwen2"):  # It knows every byte.
        tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
        tokenizer = Qwen2Tokenizer(
            {token: index for index, token in enumerate(tokens)}, [], chat_template=_CHAT_TEMPLATE
        )
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "</think>"])
        tokenizer.save_pretrained(folder)
    elif kind == "BertTokenizer":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
        (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    elif kind == "T5TokenizerFast":
        pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *LETTERS)]
        T5Tokenizer(pieces, extra_ids=0).save_pretrained(folder)
    else:
        with (folder / "spiece.model").open("wb") as file:
            ids: dict[str, Any] = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
            SentencePieceTrainer.train(
                sentence_iterator=iter([LETTERS]), model_writer=file, vocab_size=33, minloglevel=2, **ids
            )


def gradient_picture(seed: int, height: int, width: int) -> Image.Image:
    """Return a picture that fades between four random colours at its corners."""
    corners = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def write_pictures(folder: Path) -> Path:
    """Write five captioned pictures of two shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, caption in enumerate(("red", "green", "blue", "红", "蓝")):
        size = (32, 72) if index % 2 else (48, 48)
        gradient_picture(index, *size).save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(caption, encoding="utf-8")
    return folder
