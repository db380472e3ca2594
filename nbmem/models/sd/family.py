"""Stable Diffusion: a UNet that predicts the noise or the velocity of latents, conditioned on CLIP's states."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.exporter import PipelineExporter
from nbmem.models.diffusion.model import LatentDenoiser
from nbmem.models.diffusion.options import SampleOptions, TrainOptions, unless_auto
from nbmem.models.diffusion.original_names import Locator, clip_at, original_unet_name, pack, unet_at, vae_at
from nbmem.models.diffusion.pipeline import write_stored
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.diffusion.unet import original_place, unet_blocks
from nbmem.models.diffusion.vae import Vae
from nbmem.models.exporter import ExportedWeights
from nbmem.models.family import Family
from nbmem.models.model import Stored, Tensors
from nbmem.models.sd.clip import WINDOW, Clip
from nbmem.models.sd.schedule import Schedule
from nbmem.models.sd.spec import CLIP_PREFIX, UNET_PREFIX, VAE_PREFIX
from nbmem.models.source import Source


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = SdModel(source, options["prediction_type"])
    clip = Clip("CLIP", model.pipeline, "text_encoder", options["caption_tokens"], _last_states)
    sampling = SampleOptions.read(options, steps=25, guidance=7.5)
    task = TextToImageTask(model, [clip], TrainOptions.read(options), sampling)
    return Family(spec, source, options, model, task, PromptSampler(task, sampling), SdExporter(task))


def _last_states(clip: Any, tokens: Tensors) -> Tensors:
    """Run CLIP on each window alone, and join the windows' last hidden states."""
    ids = tokens["input_ids"]
    return {"states": clip(ids.view(-1, WINDOW))[0].view(*ids.shape, -1)}


class SdVae(Vae):
    def fits_fp16(self) -> bool:
        """The stock pipeline runs the released SD 1.5's VAE in fp16. Those of some checkpoints on it overflow."""
        source = self.pipeline.source
        is_released = source.entry is not None and source.file is None
        is_sd = self.pipeline.index["_class_name"] == "StableDiffusionPipeline"
        return (is_released and is_sd) or super().fits_fp16()


class SdModel(LatentDenoiser):
    """The UNet of a pipeline, or of a single file that holds the VAE and the text encoders too."""

    component = "unet"
    vae_class = SdVae
    pipeline_defaults: ClassVar = {"height": 512, "width": 512}
    text_encoders_in_file: ClassVar[Mapping[str, Locator]] = {"text_encoder": clip_at(CLIP_PREFIX)}

    def __init__(self, source: Source, prediction_type: str) -> None:
        super().__init__(source)
        if self.config.get("in_channels", 4) != 4:
            raise InputError(f"{source.name} also takes a picture, as inpainting models do. Use a text-to-image one.")
        if str(self.pipeline.config("scheduler").get("_class_name")).startswith("EDM"):
            raise InputError(
                f"{source.name} was trained on EDM's noise schedule, as Playground v2.5 was, which nbmem cannot train. "
                "Use a model with Stable Diffusion's own schedule."
            )
        if self.pipeline.index["_class_name"] == "StableDiffusionPipeline":
            self.pipeline.leave_out("safety_checker", "feature_extractor")
            self.pipeline.index["requires_safety_checker"] = False
        if source.file:
            self.pipeline.in_file |= self.locators()
        self._asked_prediction_type: str | None = unless_auto(prediction_type, None)
        if self._asked_prediction_type:
            self.pipeline.changes["scheduler"] = {"prediction_type": self._asked_prediction_type}

    def locators(self) -> dict[str, Locator]:
        """Return where a single file keeps each component."""
        unet = unet_at(UNET_PREFIX, self.config)
        return {"vae": vae_at(VAE_PREFIX, self.vae.config), **self.text_encoders_in_file, "unet": unet}

    def read_file(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Give the scheduler the file's noise schedule, which training, samples and exports then all follow."""
        file = self.source.file
        if not file:
            return {}
        if "schedule" in recorded:
            stated = Schedule(**recorded["schedule"])
        elif not recorded["reads_whole_file"]:
            stated = Schedule.of_markers(file)
        else:
            stated = Schedule.of_file(file)
            if not self._asked_prediction_type:
                stated.require_clear(file)
        self._follow(stated)
        return {"schedule": dataclasses.asdict(stated)}

    def _follow(self, stated: Schedule) -> None:
        """Change the scheduler's config to the file's schedule. The `prediction_type` option overrides the file."""
        prediction_type = self._asked_prediction_type or stated.prediction_type
        if not prediction_type:
            return
        changes: dict[str, Any] = {"prediction_type": prediction_type}
        if stated.has_zero_terminal_snr and prediction_type == "v_prediction":
            # Such a model must be sampled from the very last timestep, which Euler's trailing spacing does.
            self.pipeline.index["scheduler"] = ["diffusers", "EulerDiscreteScheduler"]
            changes["_class_name"] = "EulerDiscreteScheduler"
            changes["rescale_betas_zero_snr"] = True
            changes["timestep_spacing"] = "trailing"
        self.pipeline.changes["scheduler"] = changes

    def blocks(self, model: Any) -> list[nn.Module]:
        """Return residual and transformer blocks. One of SDXL's attention blocks holds up to ten of the latter."""
        return [inner for block in unet_blocks(model) for inner in getattr(block, "transformer_blocks", [block])]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block for block in unet_blocks(model) if hasattr(block, "transformer_blocks")]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[module] for name, module in model.named_modules() if name.endswith(".ff")]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        return network(noisy.to(dtype), timestep, given["states"].to(dtype)).sample


class SdExporter(PipelineExporter):
    """Also writes the whole model as one file. That file and every adapter state the noise schedule."""

    model: SdModel
    lora_component = "unet"

    def export_as(self, format: str, path: Path, weights: ExportedWeights) -> None:
        dtype = torch.float16 if format == "comfyui-fp16" else None
        tensors: dict[str, Stored] = {}
        for component, locate in self.model.locators().items():
            if component == "unet":
                own = {name: (weights.spec(name), functools.partial(weights.read, name)) for name in weights.names}
                tensors |= pack(locate, own, dtype)
            else:
                tensors |= pack(locate, self.model.pipeline.frozen_tensors(component), dtype)
        schedule = self._schedule()
        for marker in schedule.markers:
            tensors[marker] = (torch.float32, (0,)), lambda: torch.zeros(0)
        write_stored(path, tensors, schedule.metadata)

    def adapter_metadata(self) -> dict[str, str]:
        return self._schedule().metadata

    def comfyui_layer(self, name: str) -> str | None:
        if not original_place(name, self.model.config):
            return None
        return original_unet_name(name, self.model.config)

    def kohya_layer(self, name: str) -> str | None:
        """Return the layer's own name, because kohya's trainer uses diffusers' UNet for Stable Diffusion 1.5."""
        return name

    def _schedule(self) -> Schedule:
        return Schedule.of_config(self.model.pipeline.config("scheduler"))
