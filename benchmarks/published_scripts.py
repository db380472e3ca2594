"""What each source of a published measurement ran, restated in plain PyTorch. Nothing here counts memory."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.published_rows import Row
from nbmem.memory import patches

# What the rows' notes say also sits on the card, where no config is given for it. Its own passes are not traced.
_FROZEN_BYTES = {
    "flux2-klein-4b": 500_000_000,  # DINOv2 and the prompt cache.
    "flux1-dev": 2 * (4_762_310_656 + 123_060_480 + 83_819_683),  # T5, CLIP and the VAE.
    "svd-unet": 2 * (632_076_800 + 97_742_847),  # CLIP and the VAE.
}
_TRAINED_NAMES = {
    "all": ("",),
    "lora": ("lora_",),
    "norm_q and norm_k weights": (".norm_q.", ".norm_k."),
    "RMSNorm weights": ("norm.",),
    "temporal_transformer_blocks": ("temporal_transformer_blocks",),
}


def build(row: Row, dtype: str | None = None) -> nn.Module:
    """Build a row's model as `from_pretrained` does: in its dtype from the start, so that fp32 buffers stay fp32."""
    spec = row["spec"]
    torch.set_default_dtype(getattr(torch, dtype or row["weight_dtype"]))
    try:
        if spec is None:
            from nbmem.models.f5.architecture import Architecture
            from nbmem.models.f5.backbones import DiT

            sizes = {"dim": 1024, "depth": 22, "heads": 16, "ff_mult": 2, "text_dim": 512, "conv_layers": 4}
            return DiT(Architecture(backbone="DiT", text_num_embeds=2545, **sizes))
        kind = getattr(importlib.import_module(spec["library"]), spec["class"])
        if spec["library"] == "diffusers":
            return nn.Module.to(kind(**spec["config"]), torch.get_default_dtype())
        return kind(kind.config_class(**spec["config"], attn_implementation=row["attention"]))
    finally:
        torch.set_default_dtype(torch.float32)


def steps(model: nn.Module, row: Row) -> Iterator[None]:
    """Take two steps as the row's source did, and yield after each."""
    model.train()
    if row["optimizer"] == "none":
        return _passes_only(model, row)
    return _training(model, row)


def _passes_only(model: nn.Module, row: Row) -> Iterator[None]:
    """Run the script of transformers' attention tables. Its last output stays alive through the next forward pass."""
    ids = torch.ones(row["batch_size"], row["input"]["seq_len"], dtype=torch.long)
    mask = torch.ones_like(ids)
    for _ in range(2):
        model.zero_grad()
        outputs = model(input_ids=ids, attention_mask=mask)
        loss = outputs.logits.sum()
        loss.backward()
        yield


def _training(model: Any, row: Row) -> Iterator[None]:
    """Run a training loop with the row's optimizer, autocast, gradient checkpointing and gradient accumulation."""
    _beside = torch.empty(_FROZEN_BYTES.get(row["model"], 0), dtype=torch.uint8)
    _average = copy.deepcopy(model) if row["spec"] is None else None  # F5-TTS's trainer keeps one on the card.
    trained = _choose_trained(model, row)
    if row["checkpointing"]:
        if hasattr(model, "enable_gradient_checkpointing"):  # diffusers' name for it.
            model.enable_gradient_checkpointing()
        else:
            model.gradient_checkpointing_enable()
    optimizer = _optimizer(trained, row["optimizer"])
    dtype = getattr(torch, row["autocast_dtype"]) if row["autocast_dtype"] else None
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    loss_of = next(loss for prefix, loss in _LOSSES.items() if row["model"].startswith(prefix))
    # The second step's worst pass is the one that finds the gradients already there.
    for passes in (1, min(2, row.get("grad_accumulation", 1))):
        for index in range(passes):
            with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
                loss = loss_of(model, row)
            if optimizer and row.get("grads_live_in_forward") and index == 0:
                optimizer.zero_grad(set_to_none=row["model"] != "bert-large")  # PyTorch 1.10 zeroed them in place.
            scaler.scale(loss).backward()
        if optimizer:
            scaler.step(optimizer)
            scaler.update()
            if not row.get("grads_live_in_forward"):
                optimizer.zero_grad()
        yield


def _choose_trained(model: nn.Module, row: Row) -> list[nn.Parameter]:
    """Add the row's adapters, freeze what it did not train, and return the weights that train."""
    lora = row.get("lora")
    if lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=lora["rank"], target_modules=lora["targets"]), model)
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and any(part in name for part in _TRAINED_NAMES[row["trainable"]]))
        if lora and weight.requires_grad:
            weight.data = weight.data.to(getattr(torch, lora["dtype"]))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    count = sum(weight.numel() for weight in trained)
    if count != row.get("trainable_parameters", count):
        raise ValueError(f"{row['id']} trained {row['trainable_parameters']} parameters, and this trains {count}.")
    return trained


def _optimizer(weights: list[nn.Parameter], name: str) -> torch.optim.Optimizer | None:
    """Return the optimizer that a row names, or None for one that hooks itself into the backward pass."""
    if "stepped in backward" in name:
        optimizers = {weight: torch.optim.Adam([weight], foreach=False) for weight in weights}

        def update(weight: Tensor) -> None:
            optimizers[weight].step()
            optimizers[weight].zero_grad()

        for weight in weights:
            weight.register_post_accumulate_grad_hook(update)
        return None
    if "8bit" in name:
        patches.bitsandbytes()  # Imports bitsandbytes without letting it ask the hub for a kernel.
        return importlib.import_module("bitsandbytes.optim").AdamW8bit(weights)
    if name.startswith("adafactor"):
        import transformers

        return transformers.Adafactor(weights, lr=1e-5, relative_step=False, scale_parameter=False)
    if name.startswith("sgd"):
        return torch.optim.SGD(weights)
    # With None, torch makes its own choice.
    fused = True if "fused" in name else None
    foreach = False if "loop" in name else None
    return torch.optim.AdamW(weights, fused=fused, foreach=foreach)


# Each model's loss, on inputs of the row's sizes.


def _ids(row: Row, length: int | None = None) -> Tensor:
    return torch.ones(row["batch_size"], length or row["input"]["seq_len"], dtype=torch.long)


def _floats(row: Row, *shape: int) -> Tensor:
    return torch.ones(row["batch_size"], *shape, dtype=getattr(torch, row["weight_dtype"]))


def _latent_size(row: Row, shrink: int) -> tuple[int, int]:
    height, width = row["input"]["resolution"]
    return height // shrink, width // shrink


def _denoising_loss(output: Any) -> Tensor:
    return F.mse_loss(output.sample.float(), torch.ones(output.sample.shape))


def _bert(model: Any, row: Row) -> Tensor:
    return model(_ids(row), labels=_ids(row, 1)).loss


def _vit(model: Any, row: Row) -> Tensor:
    return model(_floats(row, 3, *row["input"]["resolution"])).logits.sum()


def _gpt(model: Any, row: Row) -> Tensor:
    return F.cross_entropy(model(_ids(row)).logits.flatten(0, 1), _ids(row).flatten())


def _llama(model: Any, row: Row) -> Tensor:
    return model(_ids(row), labels=_ids(row)).loss


def _whisper(model: Any, row: Row) -> Tensor:
    return model(_floats(row, model.config.num_mel_bins, 3000), labels=_ids(row), use_cache=False).loss


def _flux(model: Any, row: Row) -> Tensor:
    config = model.config
    height, width = _latent_size(row, 16)
    words = row["input"]["text_tokens"]
    axes = len(config.axes_dims_rope)
    for_flux_1 = {}
    if row["model"] == "flux1-dev":
        for_flux_1 = {"guidance": _floats(row), "pooled_projections": _floats(row, 768)}
    output = model(
        hidden_states=_floats(row, height * width, config.in_channels),
        encoder_hidden_states=_floats(row, words, config.joint_attention_dim),
        timestep=_floats(row),
        img_ids=torch.ones(height * width, axes),
        txt_ids=torch.ones(words, axes),
        **for_flux_1,
    )
    return _denoising_loss(output)


def _ltx(model: Any, row: Row) -> Tensor:
    frames = row["input"]["frames"] // 8 + 1
    height, width = _latent_size(row, 32)
    words = row["input"]["text_tokens"]
    video, text = _floats(row, frames * height * width, 128), _floats(row, words, 4096)
    return _denoising_loss(model(video, text, _ids(row, 1), _floats(row, words), frames, height, width))


def _cogvideo(model: Any, row: Row) -> Tensor:
    frames = row["input"]["frames"] // 4 + 1
    height, width = _latent_size(row, 8)
    video, text = _floats(row, frames, 16, height, width), _floats(row, row["input"]["text_tokens"], 4096)
    turns = torch.ones(2, frames * height * width // 4, 64).unbind()
    rotary = turns if model.config.use_rotary_positional_embeddings else None
    return _denoising_loss(model(video, text, _floats(row), image_rotary_emb=rotary))


def _hunyuan_video(model: Any, row: Row) -> Tensor:
    video = _floats(row, 16, row["input"]["frames"] // 4 + 1, *_latent_size(row, 8))
    words = row["input"]["text_tokens"]
    text = _floats(row, words, 4096), _ids(row, words), _floats(row, 768)
    return _denoising_loss(model(video, _floats(row), *text, guidance=_floats(row)))


def _svd(model: Any, row: Row) -> Tensor:
    video = _floats(row, row["input"]["frames"], 8, *_latent_size(row, 8))
    return _denoising_loss(model(video, _floats(row), _floats(row, 1, 1024), _floats(row, 3)))


def _f5(model: Any, row: Row) -> Tensor:
    frames = row["input"]["mel_frames_per_batch"] // row["batch_size"]
    mel, valid = _floats(row, frames, 100), _ids(row, frames).bool()
    return F.mse_loss(model(mel, mel, _ids(row, frames // 6), _floats(row), valid), mel)


_LOSSES: dict[str, Callable[[Any, Row], Tensor]] = {
    "bert": _bert,
    "vit": _vit,
    "gpt2": _gpt,
    "llama": _llama,
    "whisper": _whisper,
    "flux": _flux,
    "ltx": _ltx,
    "cogvideo": _cogvideo,
    "hunyuan-video": _hunyuan_video,
    "svd": _svd,
    "F5": _f5,
}
