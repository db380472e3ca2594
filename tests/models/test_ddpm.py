"""Unconditional diffusion against diffusers."""

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DiffusionPipeline, UNet2DModel
from PIL import Image

from nbmem import InputError, Recipe
from nbmem.models import catalog
from nbmem.models.family import load_family
from nbmem.seeds import seed_for
from nbmem.training.weights import Weights, build_empty
from tests.models.pictures import (
    assert_same_picture,
    edited,
    opened,
    stock_pipeline,
)


def test_the_catalogs_unet_with_the_released_weights_is_that_of_diffusers():
    recipe, entry = Recipe("ddpm-cifar10"), catalog.models()["ddpm-cifar10"][1]
    part, theirs = load_family(recipe).model.network(), UNet2DModel.from_pretrained(entry.hub_id)
    weights, ours = Weights(part, build_empty(part), recipe), UNet2DModel.from_config(entry.configs["config.json"])
    ours.load_state_dict({name: weights.read(name) for name in ours.state_dict()})
    noise = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(ours(noise, 500).sample, theirs(noise, 500).sample, rtol=0, atol=1e-4)
    assert ours.num_parameters() == entry.parameters


def test_a_grid_holds_what_the_stock_ddim_pipeline_draws(tiny, tmp_path):
    recipe = edited(tiny("ddpm"), tmp_path, {"scheduler/scheduler_config.json": {"prediction_type": "v_prediction"}})
    with opened(recipe) as (trainer, _), trainer.evaluating():
        trainer.batch_size = 9
        (sample,) = trainer.family.sampler.sample(
            trainer, trainer.family.sampler.requests(["7"], []), tmp_path / "sample"
        )
    generator = torch.Generator().manual_seed(seed_for("7"))
    theirs = DDIMPipeline.from_pretrained(recipe.model)(9, generator, num_inference_steps=15).images
    assert_same_picture(np.asarray(Image.open(sample.file))[:128:8, 128:256:8], theirs[1])


@pytest.mark.slow
def test_two_images_are_learnt_and_come_back_from_the_stock_pipeline(tiny, tmp_path, train_here):
    """At the size and with the prediction type of the training. They are their own mirror images."""
    recipe = edited(tiny("ddpm"), tmp_path, {"scheduler/scheduler_config.json": {"prediction_type": "sample"}})
    data = tmp_path / "data"
    data.mkdir()
    truth = np.array([[(220, 30, 30), (240, 240, 240)], [(20, 20, 20), (30, 200, 220)]], np.uint8)
    truth = truth[:, :, None].repeat(2, 1).repeat(8, 2)
    for index, image in enumerate(truth):
        Image.fromarray(image).save(data / f"{index}.png")
    more = {"steps": 150, "eval_every": 150, "batch_size": 16, "lr": 5e-3, "sample_share": 0}
    run = train_here(recipe.replace(data=data, validation_data=data, options={"resolution": "4x8"}, **more))
    drawn = np.array(stock_pipeline(run.model)(8, torch.manual_seed(0)).images, int)
    errors = np.abs(drawn[:, None] - truth).mean((2, 3, 4))
    assert errors.min(1).max() < 10 and set(errors.argmin(1)) == {0, 1}


def test_a_run_lowers_the_loss_draws_grids_and_exports_a_pipeline(tiny, train_here):
    run = train_here(tiny("ddpm"))
    assert run.after["loss"] < run.before["loss"]
    assert Image.open(run.folder / run.history.samples[4][0]["file"]).size == (384, 384)
    assert DiffusionPipeline.from_pretrained(run.model)(num_inference_steps=2).images[0].size == (16, 16)


def test_a_size_that_the_unet_cannot_halve_is_refused(forecast_here):
    with pytest.raises(InputError, match="multiples of 8"):
        forecast_here(Recipe("ddpm-cifar10", options={"resolution": 30})).advised()
