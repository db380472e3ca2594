"""Flux against diffusers: the loss, samples and fp16; and its runs on a short disk."""

import dataclasses
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxTransformer2DModel
from PIL import Image
from safetensors.torch import load_file
from transformers import T5EncoderModel

from nbmem import hardware
from nbmem.api import launch
from nbmem.data.images import load_image
from nbmem.data.pictures import Picture
from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.worker.jobs import export, forecast
from nbmem.worker.training import train
from tests.models.pictures import (
    assert_same_picture,
    edited,
    enlarged,
    opened,
    relative_error,
    stock_pipeline,
    with_options,
)

pytest_plugins = ["tests.services"]


def test_the_loss_is_flow_matching_as_the_pipeline_and_scheduler_state_it(tiny):
    recipe = with_options(tiny("flux"), guidance=2.0)
    with opened(recipe) as (trainer, examples), trainer.evaluating():
        example = next(one for one in examples if one.height != one.width)
        batch, (height, width) = trainer.batch([example]), trainer.family.task.size_of(example)
        ours = trainer.loss(batch)
    pipeline, outputs = stock_pipeline(recipe.model), []
    pipeline.scheduler, vae = FlowMatchEulerDiscreteScheduler(), pipeline.vae
    pixels = pipeline.image_processor.preprocess(Image.fromarray(load_image(example, height, width)))
    posterior = vae.encode(pixels).latent_dist
    latents = posterior.mean + posterior.std * batch["posterior_noise"]
    clean, noise = (
        pipeline._pack_latents(tensor, *tensor.shape)
        for tensor in ((latents - vae.config.shift_factor) * vae.config.scaling_factor, batch["noise"])
    )
    sigmas = batch["timestep"].tolist()
    pipeline.scheduler.set_timesteps(sigmas=sigmas)
    noisy = pipeline.scheduler.scale_noise(clean, pipeline.scheduler.timesteps, noise)
    pipeline.transformer.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    sizes = {"height": height, "width": width, "max_sequence_length": 16}
    pipeline(example.text, latents=noisy, sigmas=sigmas, guidance_scale=2.0, output_type="latent", **sizes)
    assert ours == (pytest.approx((outputs[0] - (noise - clean)).square().mean().item(), rel=1e-5), 1)


@pytest.mark.parametrize("version", ["dev", "schnell"])
def test_a_sample_is_what_the_stock_pipeline_draws(version, tiny, tmp_path):
    recipe = with_options(tiny("flux"), resolution="32x64", sample_steps=3)
    if version == "schnell":
        changes = {
            "transformer/config.json": {"guidance_embeds": False},
            "scheduler/scheduler_config.json": {"shift": 1.0, "use_dynamic_shifting": False},
        }
        recipe = edited(recipe, tmp_path, changes)
    with opened(recipe) as (trainer, _), trainer.evaluating():
        (sample,) = trainer.family.sampler.sample(trainer, [Picture("", "a red dog")], tmp_path / "sample")
    call = {"height": 32, "width": 64, "num_inference_steps": 3, "max_sequence_length": 16}
    theirs = stock_pipeline(recipe.model)("a red dog", generator=torch.Generator().manual_seed(0), **call).images[0]
    assert_same_picture(Image.open(sample.file), theirs)


def peaks_into(module):
    peaks = []
    module.register_forward_pre_hook(lambda _, args: peaks.append(args[0].abs().max().item()))
    return peaks


@pytest.mark.parametrize(
    ("precision", "factors"),
    [
        ("fp16-true", {"ff.net.0.": 256, "ff.net.2.": 8192, "ff_context.net.0.": 256, "ff_context.net.2.": 8192}),
        ("fp16-mixed", {"_embedder.weight": 98304}),
    ],
    ids=["branches", "embedders"],
)
def test_streams_beyond_fp16s_range_still_match_fp32(precision, factors, tiny, tmp_path):
    recipe, velocities = enlarged(tiny("flux"), tmp_path, "transformer", factors), {}
    for name in ("fp32", precision):
        with opened(recipe, precision=name) as (trainer, examples), trainer.evaluating():
            batch, peaks = trainer.batch(examples[:1]), peaks_into(trainer.model.norm_out)
            inputs = batch["noise"], batch["timestep"], batch
            velocities[name] = trainer.family.model.predict(trainer.model, *inputs, trainer.dtype)
    stock = FluxTransformer2DModel.from_pretrained(recipe.model, subfolder="transformer", torch_dtype=torch.float16)
    theirs = trainer.family.model.predict(stock.requires_grad_(False), *inputs, torch.float16)
    assert peaks[0] > 1e5
    assert relative_error(velocities[precision], velocities["fp32"]) < 0.005
    assert not relative_error(theirs, velocities["fp32"]) < 0.1


@pytest.mark.slow
def test_training_on_such_streams_follows_fp32(tiny, tmp_path, train_here):
    recipe = enlarged(tiny("flux"), tmp_path, "transformer", {"ff_context.net.0.": 256, "ff_context.net.2.": 8192})
    exact, half = (train_here(recipe.replace(precision=name, lr=3e-3)) for name in ("fp32", "fp16-true"))
    gain = exact.before["loss"] - exact.after["loss"]
    assert half.losses == pytest.approx(exact.losses, rel=0.02)
    assert half.before["loss"] - half.after["loss"] == pytest.approx(gain, rel=0.2)


def test_t5_beyond_fp16s_range_still_matches_fp32(tiny, tmp_path):
    recipe = enlarged(tiny("flux"), tmp_path, "text_encoder_2", {".wi_1.": 32768, ".wo.": 8, ".o.": 16384})
    with opened(recipe, precision="fp16-true") as (trainer, examples), trainer.evaluating():
        ours = trainer.batch(examples[:1])["t5"]
        ids = trainer.family.task.main_encoder.tokens(examples[0].text)["input_ids"][None]
    exact, half = (
        T5EncoderModel.from_pretrained(recipe.model, subfolder="text_encoder_2", dtype=dtype).requires_grad_(False)
        for dtype in (torch.float32, torch.float16)
    )
    peaks, truth = peaks_into(exact.encoder.final_layer_norm), exact(ids)[0]
    assert peaks[0] > 1e5
    assert ours.dtype == torch.float16 and relative_error(ours, truth) < 0.005
    assert not relative_error(half(ids)[0], truth) < 0.1


def test_a_partial_fine_tune_is_kept_alone_and_merged_later(tiny, train_here):
    recipe = tiny("flux").replace(train="last:1", frozen_precision="nf4", precision="fp16-mixed", steps=1)
    run = train_here(recipe)
    trained, single = (load_file(export(run.folder, None, "last", format)) for format in ("trained", "comfyui"))
    assert trained and all(name.startswith("single_transformer_blocks.1.") for name in trained)
    merged = FluxTransformer2DModel.from_pretrained(recipe.model, subfolder="transformer")
    merged.load_state_dict(trained, strict=False)
    exported = stock_pipeline(run.model).transformer.state_dict()
    assert all(torch.equal(tensor, exported[name]) for name, tensor in merged.state_dict().items())
    assert torch.equal(single["single_blocks.1.linear2.weight"], trained["single_transformer_blocks.1.proj_out.weight"])
    assert single["single_blocks.0.linear2.weight"].dtype == torch.bfloat16


def train_on_a_short_disk(recipe, out):
    """Train on a disk that is one byte too small to keep the download, the checkpoints and the export together."""
    recipe, folder = recipe.replace(steps=2, save_every=1), RunFolder(out)
    roomy = forecast(recipe, hardware.this_cpu())
    assert not roomy.plan.storage.prunes_before_export
    short = dataclasses.replace(roomy.hardware, disk_bytes=roomy.estimate.disk_bytes - 1)
    with launch.begin(recipe, folder):
        assert train(recipe, folder, short, False, lambda: False) == "finished"
    return folder


@pytest.mark.slow
def test_on_a_short_disk_the_original_weights_make_room_for_the_checkpoints(tiny, tmp_path, hub):
    hub.models["nbmem-tests/flux"] = Path(tiny("flux").model)
    folder = train_on_a_short_disk(tiny("flux").replace(model="nbmem-tests/flux"), tmp_path / "run")
    downloaded = {file.parent.name for file in hub.cache.glob("*/snapshots/*/*/*.safetensors")}
    assert downloaded == {"vae", "text_encoder", "text_encoder_2"} and not folder.downloads.exists()
    stock_pipeline(folder.model)


@pytest.mark.slow
def test_on_a_short_disk_the_older_checkpoint_makes_room_for_a_merged_export(tiny, tmp_path):
    folder = train_on_a_short_disk(tiny("flux").replace(train="last:1"), tmp_path)
    assert len(checkpoints.kept(folder.saves)) == 1 and folder.model.exists()
