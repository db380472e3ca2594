"""Wan: flow matching on the latents of clips, conditioned on umT5. A picture is a clip of one frame."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nbmem.data.pictures import Picture, Video
from nbmem.data.video import load_frames, write_video
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.flow_transformer import FlowTransformer, TransformerExporter
from nbmem.models.diffusion.options import SampleOptions, TrainOptions
from nbmem.models.diffusion.original_names import t5_at
from nbmem.models.diffusion.overflow import widen_outputs
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.diffusion.text_encoders import Lengths, TextEncoder
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.diffusion.vae import Vae, to_signal
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.models.source import Source
from nbmem.models.task import Encoder
from nbmem.models.wan.attention import use_own_attention
from nbmem.models.wan.spec import FPS, FRAMES_PER_LATENT, LAYOUT, MOST_TEXT_TOKENS


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = WanModel(source)
    lengths = Lengths.from_option(options["text_tokens"], default=512, most=MOST_TEXT_TOKENS)
    umt5 = TextEncoder("umT5", model.pipeline, "text_encoder", lengths, _umt5_states, _cleaned)
    sampling = SampleOptions.read(options, steps=25, guidance=5.0)
    task = WanTask(model, umt5, TrainOptions.read(options), sampling, options["frames"], options["frame_stride"])
    return Family(spec, source, options, model, task, WanSampler(task, sampling), WanExporter(task))


def _umt5_states(umt5: Any, tokens: Tensors) -> Tensors:
    """Return umT5's states with zeros at the padding, as in Wan's pre-training. The transformer takes no mask."""
    states = umt5(tokens["input_ids"], attention_mask=tokens["attention_mask"])[0]
    return {"states": states * tokens["attention_mask"][..., None]}


def _cleaned(text: str) -> str:
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    return prompt_clean(text)


class ClipVae(Vae):
    """Wan's video VAE. Its latents are the posterior's mode, standardized, as channels x frames x height x width."""

    tile_side = 32
    tile_overlap = 8
    frames_at_once = sys.maxsize  # Each frame depends on all before it.

    def fits_fp16(self) -> bool:
        return True  # ComfyUI runs it so.

    def encode(self, vae: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        clips = (to_signal(clip).transpose(0, 1)[None].to(dtype) for clip in pixels)
        modes = torch.cat([vae.encode(clip).latent_dist.mode() for clip in clips]).float()
        mean, deviation = self._statistics(modes)
        return (modes - mean) / deviation

    def latents(self, moments: Tensor, noise: Tensor) -> Tensor:
        """Return what `encode` made, which is the finished latents. Nothing is drawn from the posterior."""
        return moments.float()

    def frames(self, latents: Tensor) -> Tensor:
        return latents[0].transpose(0, 1)

    def decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics(latents)
        clip = latents.transpose(0, 1)[None] * deviation + mean
        return self.frames(vae.decode(clip.to(vae.decoder.conv_in.weight.dtype)).sample)

    def _statistics(self, like: Tensor) -> Tensor:
        """Return the channels' means and standard deviations, each shaped to broadcast over a clip."""
        return like.new_tensor([self.config["latents_mean"], self.config["latents_std"]]).view(2, -1, 1, 1, 1)


class WanModel(FlowTransformer):
    """Blocks of self-attention over a whole clip, cross-attention to the text, and a feed-forward layer."""

    layout = LAYOUT
    vae_class = ClipVae
    pipeline_defaults: ClassVar = {"height": 480, "width": 832, "num_frames": 81, "max_sequence_length": 512}
    text_encoders_in_file: ClassVar = {"text_encoder": t5_at("text_encoders.umt5xxl.transformer.")}

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if "transformer_2" in self.pipeline.components or self.pipeline.index.get("expand_timesteps"):
            raise InputError(f"{source.name} is a Wan 2.2, which nbmem cannot train. Use a Wan 2.1 for text to video.")

    def build(self) -> nn.Module:
        network = super().build()
        use_own_attention(network)
        return network

    def guard(self, network: Any) -> None:
        """Keep the stream in fp32, as Wan's authors do. diffusers' blocks keep the dtype that it starts in."""
        widen_outputs(network.patch_embedding)

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.blocks)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [attention for block in model.blocks for attention in (block.attn1, block.attn2)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[block.ffn] for block in model.blocks]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        return network(noisy.to(dtype), 1000 * timestep, given["states"].to(dtype)).sample


class WanTask(TextToImageTask):
    """Learns from clips and pictures. The reader has given each clip its stride and its number of frames."""

    def __init__(
        self,
        model: WanModel,
        umt5: TextEncoder,
        options: TrainOptions,
        sampling: SampleOptions,
        frames: int,
        stride: int | str,
    ) -> None:
        super().__init__(model, [umt5], options, sampling)
        self.frames = frames
        self.stride = stride  # As the option has it, which may be `auto`.

    def decide(self, examples: Sequence[Picture]) -> dict[str, Any]:
        return super().decide(examples) | {"follows_frame_rate": True}

    def setup(self, examples: Sequence[Picture]) -> None:
        super().setup(examples)
        # A run that was started by a release without `frame_stride=auto` goes on taking every frame.
        if self.stride == "auto" and not self.from_data["follows_frame_rate"]:
            self.stride = 1

    def frames_of(self, example: Picture) -> int:
        if isinstance(example, Video):
            return example.frames
        if example.file:
            return 1
        return self.frames  # It is a prompt.

    def latent_shape(self, example: Picture) -> tuple[int, ...]:
        channels, height, width = super().latent_shape(example)
        return channels, math.ceil(self.frames_of(example) / FRAMES_PER_LATENT), height, width

    def pixels(self, example: Picture) -> Tensor:
        if not isinstance(example, Video):
            return super().pixels(example)[None]
        return torch.from_numpy(load_frames(example, example.frames, example.stride, *self.size_of(example)))

    def pixels_shape(self, example: Picture) -> tuple[int, ...]:
        return self.frames_of(example), *super().pixels_shape(example)

    def vae_encoder(self) -> Encoder:
        encoder = super().vae_encoder()
        return replace(encoder, settings=(*encoder.settings, self.frames, self.stride))

    def data_notices(self, examples: Sequence[Picture]) -> list[str]:
        notices = super().data_notices(examples)
        clips = [example for example in examples if isinstance(example, Video) and example.fps and example.frames > 1]
        off_speed = [clip for clip in clips if clip.stride != max(1, round(clip.fps / FPS))]
        if off_speed and self.stride != "auto":
            clip = off_speed[0]
            notices.append(
                f"Wan plays {FPS} frames a second. With `frame_stride={self.stride}`, {len(off_speed)} of {len(clips)} "
                f"clips are further from that than they need be: {clip.file} gives {clip.fps / clip.stride:.3g}. "
                "Wan will learn their motion at another speed."
            )
        return notices

    def pipeline_call(self) -> dict[str, Any]:
        return super().pipeline_call() | {"num_frames": self.frames}


class WanSampler(PromptSampler):
    def write(self, stem: str, frames: np.ndarray, request: Picture) -> str:
        if len(frames) == 1:
            return super().write(stem, frames, request)
        file = f"{stem}.mp4"
        write_video(file, frames, FPS)
        return file


class WanExporter(TransformerExporter):
    def comfyui_layer(self, name: str) -> str | None:
        """Return the original name, because ComfyUI reads none of diffusers' names for Wan."""
        return self.original_layer(name)
