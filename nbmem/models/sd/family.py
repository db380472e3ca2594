"""Stable Diffusion: a UNet that predicts the noise or the velocity of latents, conditioned on CLIP's states."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.models.diffusion.text_encoders import TextEncoder
from nbmem.models.diffusion.text_to_image import TextToImage
from nbmem.models.diffusion.unet import original_place, unet_blocks
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.sd.layout import Checkpoint, unet_name
from nbmem.models.sd.spec import ENCODER
from nbmem.models.single_file import tensors_in

WINDOW = 77  # 75 of a caption's tokens, between a start and an end.


class Clip(TextEncoder):
    """A long caption is read a window at a time, as the usual interfaces do, and the states are joined."""

    def tokens(self, text: str) -> Tensors:
        if self.tokenizer is None or self.length == WINDOW:
            return super().tokens(text)
        ids, tokenizer, room = self._ids(text), self.tokenizer, WINDOW - 2
        windows = (
            [
                tokenizer.bos_token_id,
                *ids[start : start + room],
                tokenizer.eos_token_id,
                *[tokenizer.pad_token_id] * room,
            ][:WINDOW]
            for start in range(0, self.length // WINDOW * room, room)
        )
        padded = torch.tensor(list(windows)).flatten()
        return {"input_ids": padded, "attention_mask": torch.ones_like(padded)}

    def cuts(self, text: str) -> bool:
        return len(self._ids(text)) > self.length // WINDOW * (WINDOW - 2)

    def part(self) -> NetworkSpec:
        """SDXL's second encoder needs its projection too."""
        return self.pipeline.part(self.component) if self.component.endswith("2") else super().part()

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _last_states(clip: Any, tokens: Tensors) -> Tensors:
    ids = tokens["input_ids"]
    return {"states": clip(ids.view(-1, WINDOW))[0].view(*ids.shape, -1)}


class StableDiffusion(TextToImage):
    trained = lora_component = "unet"
    sample_guidance = 7.5
    pipeline: Checkpoint
    pipeline_defaults: ClassVar = {"height": 512, "width": 512}
    encoders_in_file: ClassVar[Sequence[str]] = (ENCODER,)
    formats: ClassVar = {
        "comfyui": "One checkpoint with the VAE and the text encoders, in the original layout, which ComfyUI loads.",
        "comfyui-fp16": "The same, all in fp16.",
    }

    def open_pipeline(self) -> Checkpoint:
        """diffusers ignores a file's markers, and would train and sample such a model as if it predicted noise."""
        pipeline = Checkpoint(self.source, self.encoders_in_file)
        if pipeline.config("unet").get("in_channels", 4) != 4:
            raise InputError(
                f"{self.source.name} also takes a picture, as inpainting models do. Use a text-to-image one."
            )
        if pipeline.index["_class_name"] == "StableDiffusionPipeline":
            pipeline.leave_out("safety_checker", "feature_extractor")
            pipeline.index["requires_safety_checker"] = False
        markers = tensors_in(self.source.file) if self.source.file else {}
        prediction = self.option("prediction_type", "v_prediction" if "v_pred" in markers else None)
        changes = pipeline.changes["scheduler"] = {"prediction_type": prediction} if prediction else {}
        if "ztsnr" in markers and prediction == "v_prediction":  # Sampling must then begin at the very last timestep.
            pipeline.index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
            changes |= {
                "_class_name": "EulerDiscreteScheduler",
                "rescale_betas_zero_snr": True,
                "timestep_spacing": "trailing",
            }
        return pipeline

    def blocks(self, model: Any) -> list[nn.Module]:
        """An attention block of SDXL holds up to ten transformer blocks, which are the better unit."""
        return [inner for block in unet_blocks(model) for inner in getattr(block, "transformer_blocks", [block])]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block for block in unet_blocks(model) if hasattr(block, "transformer_blocks")]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[module] for name, module in model.named_modules() if name.endswith(".ff")]

    @functools.cached_property
    def text_tokens(self) -> int:
        return int(self.options["caption_tokens"]) // (WINDOW - 2) * WINDOW

    def text_encoders(self) -> list[TextEncoder]:
        return [Clip("CLIP", self.pipeline, "text_encoder", self.text_tokens, _last_states)]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        return model(noisy.to(dtype), timestep, given["states"].to(dtype)).sample

    def export_as(self, format: str, path: Path, weights: ExportedWeights) -> None:
        config = self.scheduler().config
        markers = {"v_pred": config.prediction_type == "v_prediction", "ztsnr": config.get("rescale_betas_zero_snr")}
        self.pipeline.write(path, weights, [name for name in markers if markers[name]], in_fp16=format.endswith("fp16"))

    def comfyui_layer(self, name: str) -> str | None:
        return unet_name(name, self.config) if original_place(name, self.config) else None


FAMILY = StableDiffusion
