"""klein's edits against diffusers, and the masked loss of every picture model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import nbmem
from nbmem.data.source import Reading
from nbmem.models.dataset import Dataset
from nbmem.models.diffusion.tiny import gradient_picture
from nbmem.runs.folder import RunFolder
from nbmem.worker.predicting import input_reader
from nbmem.worker.trained import TrainedRun
from tests.models.pictures import assert_same_picture, call_of, captioned, opened, set_up, stock_pipeline, with_options


def inversions(recipe, folder, count=4, size=(64, 64)):
    """Return the recipe with pairs whose edit inverts the colours."""
    for side in ("after", "before"):
        (folder / side).mkdir()
    for index in range(count):
        picture = gradient_picture(index, *size)
        picture.save(folder / f"before/{index}.png")
        ImageOps.invert(picture).save(folder / f"after/{index}.png")
    options = {"control": folder / "before", "prompt": "invert", "resolution": "64", "sample_guidance": 3}
    return with_options(recipe, **options).replace(data=folder / "after")


@pytest.mark.parametrize(("encoders", "references"), [("cache", 1), ("resident", 2)])
def test_an_edit_is_the_stock_pipelines_from_the_same_noise(tiny, tmp_path, encoders, references):
    recipe = inversions(tiny("klein"), tmp_path)
    files = [str(tmp_path / f"before/{index}.png") for index in range(references)]
    (request,) = set_up(recipe).sampler.requests([*files, "red"], [])
    with opened(recipe, encoders=encoders, cached=[request]) as (trainer, _), trainer.evaluating():
        ours = trainer.family.sampler.draw(trainer, request, seed=0)[0]
        call = trainer.family.task.pipeline_call()
    theirs = stock_pipeline(recipe.model)(
        image=[Image.open(file) for file in files],
        prompt="red",
        num_inference_steps=2,
        guidance_scale=3,
        generator=torch.Generator().manual_seed(0),
        **call,
    ).images[0]
    assert_same_picture(ours, theirs)


def test_a_pair_is_cropped_alike_and_a_reference_keeps_its_shape(tiny, tmp_path):
    recipe = inversions(tiny("klein"), tmp_path, size=(100, 170))
    Image.open(tmp_path / "before/0.png").resize((85, 50)).save(tmp_path / "before/0.png")
    gradient_picture(0, 200, 100).save(tmp_path / "before/1.png")
    task = set_up(recipe).task
    smaller, tall, *_ = Dataset.read(recipe.replace(validation_data=recipe.data)).training
    (before,) = task.control_pixels(smaller)
    assert (before.int() + task.pixels(smaller) - 255).abs().max() <= 3
    ((height, width),) = task.control_sizes(tall)
    assert height > 1.5 * width


def test_a_run_shows_before_expected_and_result_and_edits_a_new_picture(tiny, train_here, tmp_path):
    recipe = inversions(tiny("klein"), tmp_path).replace(steps=1)
    run = train_here(recipe)
    strip = np.asarray(Image.open(max(run.folder.glob("samples/*.png"))), int)
    before, expected, _ = np.split(strip, 3, axis=1)
    assert before.shape == (64, 64, 3) and (before + expected == 255).all()
    assert "height" not in call_of(run)
    sampler = set_up(recipe).sampler
    (request,) = sampler.requests([str(tmp_path / "before/1.png")], [])
    assert (request.text, request.controls) == ("invert", (str(tmp_path / "before/1.png"),))
    assert sampler.requests([f"{tmp_path / 'before/1.png'}\ninvert"], []) == [request]


@pytest.mark.slow
def test_a_short_run_learns_to_invert_colours(tiny, train_here, tmp_path):
    """Given another picture before the edit, the trained model must do worse: it has learned to read that one."""
    recipe = with_options(inversions(tiny("klein"), tmp_path, count=64, size=(16, 16)), caption_dropout=0)
    run = train_here(recipe.replace(steps=300, batch_size=8, lr=3e-3, sample_share=0, eval_every=300))
    assert run.after["loss"] < run.before["loss"] / 2
    with opened(recipe.replace(model=run.model)) as (trainer, _), trainer.evaluating():
        batch = trainer.on_device(trainer.collator.for_validation(Dataset.read(recipe).validation))
        right, _ = trainer.loss(batch)
        wrong, _ = trainer.loss(batch | {"control_0": batch["control_0"].roll(1, 0)})
    assert wrong > 1.1 * right


@pytest.mark.slow
def test_klein_edits_at_768_px_on_a_free_colab():
    recipe = nbmem.Recipe("flux.2-klein-4b", options={"resolution": 768})
    edits = nbmem.estimate(with_options(recipe, control="before"), "t4")
    assert edits.fits and edits.recipe.offload != "disk"
    assert edits.seconds_per_step > 1.4 * nbmem.estimate(recipe, "t4").seconds_per_step


@pytest.mark.parametrize("name", ["ddpm", "sd", "wan"])
def test_what_is_masked_out_gives_no_gradient(tiny, tmp_path, name):
    """The first picture's mask is white in its upper half, and the second picture has none."""
    data = captioned(tmp_path, "red", "blue", size=(32, 32))
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 32, 16))
    mask.save(data / "0-masklabel.png")
    recipe = tiny(name).replace(data=data, validation_data=data)
    with opened(recipe) as (trainer, examples):
        model = trainer.family.model
        batch = trainer.on_device(trainer.collator.for_training(examples[:2], seed=0))
        prediction = torch.zeros_like(batch["noise"], requires_grad=True)
        model.predict = lambda *_: prediction
        masked, whole = torch.autograd.grad(trainer.loss(batch)[0], prediction)[0]
        del batch["loss_mask"]
        plain = torch.autograd.grad(trainer.loss(batch)[0], prediction)[0]
    half = masked.shape[-2] // 2
    assert not masked[..., half:, :].any()
    torch.testing.assert_close(masked[..., :half, :], 2 * plain[0, ..., :half, :])
    assert torch.equal(whole, plain[1])


def test_predict_edits_each_rows_own_picture_by_its_own_instruction(tiny, train_here, tmp_path):
    run = train_here(inversions(tiny("klein"), tmp_path).replace(steps=1, sample_share=0))
    trained = TrainedRun(RunFolder(run.folder))
    predictor = trained.family.sampler.predictor(trained.data.to_sample_from)

    def asked(path):
        inputs = input_reader(trained, predictor, Reading()).from_path(tmp_path / path)
        return [(Path(edit.controls[0]).name, edit.text) for one in inputs for edit in predictor.requests(one)]

    rows = ["edited_image,input_image,instruction", "after/0.png,before/1.png,red", "after/0.png,before/2.png,"]
    (tmp_path / "edits.csv").write_text("\n".join(rows))
    assert asked("edits.csv") == [("1.png", "red"), ("2.png", "invert")]
    (tmp_path / "before/0.txt").write_text("blue")
    assert asked("before")[:2] == [("0.png", "blue"), ("1.png", "invert")]
    assert RunFolder(run.folder).read_plan()["reads_pictures"]
