"""Stable Video Diffusion against diffusers: the loss, its conditions and samples."""

import dataclasses
from collections import Counter
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from diffusers.pipelines.stable_video_diffusion.pipeline_stable_video_diffusion import _resize_with_antialiasing
from PIL import Image, ImageChops

from nbmem import Recipe
from nbmem.data.pictures import Picture, Video
from nbmem.data.video import load_frames
from nbmem.models.dataset import Dataset
from nbmem.models.diffusion.tiny import gradient_picture
from nbmem.models.family import load_family
from nbmem.models.svd.task import NOISE_LEVELS, clip_pixels
from nbmem.seeds import seed_for
from nbmem.training.build import build_frozen_as_asked
from tests.models.pictures import (
    assert_same_picture,
    calls_of,
    opened,
    overfit,
    stock_pipeline,
    with_options,
)


def animate(pipeline, frame, example, **arguments):
    """Run the stock pipeline with the noise that nbmem adds to this example's first frame."""
    generator = torch.Generator().manual_seed(seed_for(Path(example.file).name, example.span_s[0]))
    return pipeline(Image.fromarray(frame), *frame.shape[:2], num_frames=3, generator=generator, **arguments).frames


def test_the_loss_is_edms_weighted_error_on_the_pipelines_inputs(tiny):
    recipe = with_options(tiny("svd"), fps=12, motion=40)
    with opened(recipe) as (trainer, examples), trainer.evaluating():
        batch, example = trainer.batch(examples[:1]), examples[0]
        ours, frames = trainer.loss(batch), load_frames(example, 3, 1, *trainer.family.task.size_of(example))
    pipeline, sigma = stock_pipeline(recipe.model), batch["sigma"].item()
    posterior = pipeline.vae.encode(pipeline.video_processor.preprocess(list(map(Image.fromarray, frames))))[0]
    clean = (posterior.mean + posterior.std * batch["posterior_noise"]) * pipeline.vae.config.scaling_factor
    noisy = clean + sigma * batch["noise"]
    # One Euler step from sigma to zero gives the denoised clip. The pipeline scales the latents that it starts from.
    call = {"sigmas": [sigma, 0.0], "max_guidance_scale": 1, "fps": 12, "motion_bucket_id": 40, "output_type": "latent"}
    denoised = animate(pipeline, frames[0], example, latents=noisy / (sigma**2 + 1) ** 0.5, **call)
    assert ours == (pytest.approx((1 + sigma**-2) * (denoised - clean).square().mean().item(), rel=1e-4), 1)


def test_a_picture_comes_to_life_as_in_the_stock_pipeline(tiny, tmp_path):
    picture = gradient_picture(0, 8, 16)
    file = tmp_path / "still.png"
    picture.save(file)
    noise = torch.randn(1, 3, 4, 4, 8, generator=torch.Generator().manual_seed(0))
    with opened(tiny("svd")) as (trainer, _), trainer.evaluating():
        family = trainer.family
        (request,) = family.sampler.requests([str(file)], [])
        ours = family.sampler.draw(trainer, request, seed=0)
        (sample,) = family.sampler.sample(trainer, [request], tmp_path / "sample")
    pipeline = stock_pipeline(tiny("svd").model)
    assert_same_picture(ours, animate(pipeline, np.array(picture), request, latents=noise, num_inference_steps=2)[0])
    header, *frames = imageio_ffmpeg.read_frames(sample.file)
    assert (header["size"], header["fps"], len(frames)) == ((16, 8), 7, 3)


def test_clip_sees_a_large_frame_as_the_pipeline_shows_it():
    frame = torch.rand(3, 576, 1024, generator=torch.Generator().manual_seed(0)) * 2 - 1
    ours = clip_pixels(frame, 224, {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    torch.testing.assert_close(ours, _resize_with_antialiasing(frame[None], (224, 224))[0], atol=1e-5, rtol=0)


def test_noise_levels_and_conditioning_dropout_follow_the_published_recipe(tiny):
    family, generator = load_family(tiny("svd")), torch.Generator().manual_seed(0)
    draws = [family.task.inputs(Picture(""), generator, training=True) for _ in range(2000)]
    kept = Counter((bool(draw["keep_context"]), bool(draw["keep_frame"])) for draw in draws)
    expected = {(True, True): 1400, (True, False): 200, (False, True): 200, (False, False): 200}
    assert kept == pytest.approx(expected, abs=50)
    log_sigmas = torch.stack([draw["sigma"] for draw in draws]).log()
    assert (log_sigmas.mean().item(), log_sigmas.std().item()) == pytest.approx((0.7, 1.6), abs=0.1)
    levels = torch.stack([draw["time_ids"][2] for draw in draws])
    assert levels.tolist() == pytest.approx([NOISE_LEVELS[draw["level"]] for draw in draws])
    assert (levels.log().mean().item(), levels.log().std().item()) == pytest.approx((-3, 0.5), abs=0.1)


def test_each_clip_of_a_batch_gets_its_own_draw_of_the_first_frame(tiny):
    with opened(tiny("svd")) as (trainer, examples), trainer.evaluating():
        calls, batch = calls_of(trainer.model), trainer.batch(examples[:1] * 3)
        trainer.loss(batch | {"level": torch.tensor([1, 4, 2]), "keep_frame": torch.tensor([True, True, False])})
    given = calls[0][0][0][:, -1, 4:]
    assert torch.equal(given[:2], batch["first_frames"][0, [1, 4]]) and not given[2].any()
    assert not torch.equal(given[0], given[1])


def test_a_video_gives_several_windows_and_tells_its_frame_rate(shared):
    recipe = Recipe("svd-xt", data=shared / "data/videos/nasa_webb.mp4", options={"frame_stride": 3})
    clips = Dataset.read(recipe).training
    assert len({clip.start_s for clip in clips}) > 2
    assert load_family(recipe).task.inputs(clips[0], torch.Generator(), False)["time_ids"].tolist()[:2] == [10 - 1, 127]


def test_a_picture_is_animated_at_the_frame_rate_that_was_trained(tiny):
    clip = Video("a.mp4", duration_s=1, height=16, width=8, fps=30)
    recipe = with_options(tiny("svd"), frame_stride=2)
    family = load_family(recipe)
    family.task.setup([dataclasses.replace(clip, fps=24), clip, clip])
    later = load_family(recipe)  # As a run is reopened when its data is gone.
    later.task.from_data = family.task.from_data
    later.task.setup([])
    assert later.task.pipeline_call() == {"height": 16, "width": 8, "fps": 15, "motion_bucket_id": 127}
    assert later.task.inputs(Picture("a.png", height=8, width=8), torch.Generator(), False)["time_ids"][0] == 15 - 1


@pytest.mark.slow
def test_splits_and_blocks_of_the_released_model():
    family = load_family(Recipe("svd-xt"))
    temporal, spatial = (build_frozen_as_asked(family, Recipe(train=split)) for split in ("temporal", "spatial"))
    assert sum(weight.numel() for weight in temporal.parameters() if weight.requires_grad) == 397_620_480
    assert not any("temporal" in name for name, weight in spatial.named_parameters() if weight.requires_grad)
    ran, blocks = [], family.model.blocks(temporal)
    for block in blocks:
        block.register_forward_pre_hook(lambda module, _: ran.append(module))
    with torch.device("meta"), torch.no_grad():
        temporal(torch.empty(1, 2, 8, 8, 8), torch.empty(1), torch.empty(1, 1, 1024), torch.empty(1, 3))
    assert ran == blocks
    covered = {weight for block in blocks for weight in block.parameters()}
    assert all(weight in covered for weight in temporal.parameters() if weight.requires_grad)


@pytest.mark.slow
def test_two_clips_are_learnt_and_come_back_from_the_stock_pipeline(tiny, tmp_path, train_here):
    """With its own frame count, steps and guidance. A tiny model's VAE is random, so clips are compared as latents."""
    clips = [[ImageChops.offset(gradient_picture(seed, 8, 8), 2 * at, 0) for at in range(3)] for seed in range(2)]
    for index, clip in enumerate(clips):
        (tmp_path / str(index)).mkdir()
        for at, frame in enumerate(clip):
            frame.save(tmp_path / f"{index}/{at}.png")
    recipe = with_options(tiny("svd"), resolution="8x8", fps=20, motion=30)
    before, after, call = overfit(recipe.replace(data=tmp_path, steps=300, batch_size=4, lr=3e-3), train_here)
    posteriors = [after.vae.encode(after.video_processor.preprocess(clip))[0] for clip in clips]
    truth = torch.stack([posterior.mean.flatten() for posterior in posteriors]) * after.vae.config.scaling_factor
    for index, clip in enumerate(clips):
        call |= {"output_type": "latent", "generator": torch.manual_seed(0)}
        drawn = before(clip[0], num_frames=3, **call), after(clip[0], **call)
        untrained, trained = ((latents.frames.flatten() - truth).square().mean(1) for latents in drawn)
        assert trained[index] < min(untrained[index], trained[1 - index]) / 4
