"""What the latent diffusion families share."""

import dataclasses
import gc
import math
import random
import shutil
import weakref
from pathlib import Path

import diffusers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from safetensors.torch import load_file

from nbmem import Recipe, hardware
from nbmem.data.pictures import Picture, Video
from nbmem.errors import InputError
from nbmem.memory.device import Device
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.diffusion.buckets import Buckets
from nbmem.models.diffusion.objectives import Discrete, Edm, Flow
from nbmem.models.diffusion.tiny import gradient_picture
from nbmem.models.family import load_family
from nbmem.training.loop import with_variants
from nbmem.training.weights import build_empty
from tests.models.pictures import (
    captioned,
    edited,
    notices,
    opened,
    overfit,
    relative_error,
    stock_pipeline,
    with_options,
)

pytest_plugins = ["tests.services"]

FAMILIES = ("flux", "hunyuandit", "klein", "sd", "sdxl", "svd", "wan", "zimage")


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name, (family, _) in catalog.models().items() if family.name in FAMILIES])
def test_the_catalog_states_the_released_architectures(model, shared):
    def describe(family):
        parts = [
            family.model.network(),
            family.model.vae.network("decoder"),
            *(encoder.part for encoder in family.task.encoders()),
        ]
        modules = [build_empty(part) for part in parts]
        scheduler = family.model.scheduler().config
        vae = family.model.vae
        classes = {name: family.model.pipeline.index[name] for name in family.model.pipeline.components}
        facts = [vae.scale, vae.shift, vae.config.get("latents_mean"), vae.config.get("latents_std")]
        # Only the catalog's own SD 1.5 is trusted to have a VAE that stays within fp16.
        facts += [[part.fp32_layers for part in parts if model != "sd-1.5" or "vae" not in part.name], classes]
        return modules, [*map(repr, modules), *facts], {key: scheduler[key] for key in scheduler if key[0] != "_"}

    modules, ours, our_scheduler = describe(load_family(Recipe(model)))
    _, released, released_scheduler = describe(load_family(Recipe(shared / "models/configs" / model)))
    assert ours == released
    assert our_scheduler.items() <= released_scheduler.items()
    assert sum(weight.numel() for weight in modules[0].parameters()) == catalog.models()[model][1].parameters


@pytest.mark.parametrize("name", ["epsilon", "v_prediction", "sample", "edm", "flow"])
def test_diffusers_schedulers_get_the_data_back_from_an_objectives_target(name):
    generator = torch.Generator().manual_seed(0)
    objective = {"edm": Edm(), "flow": Flow()}.get(name) or Discrete({"prediction_type": name})
    clean, noise = torch.randn(2, 3, 4, 2, 2, generator=generator)
    draws = [objective.draw(generator) for _ in clean]
    drawn = {key: torch.stack([draw[key] for draw in draws]) for key in draws[0]}
    for draw, wanted, noisy, target in zip(draws, clean, *objective.noisy_and_target(clean, noise, drawn), strict=True):
        if name == "flow":
            scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
            scheduler.set_timesteps(sigmas=[draw["timestep"].item()])
        elif name == "edm":
            scheduler = diffusers.EulerDiscreteScheduler(prediction_type="v_prediction", timestep_type="continuous")
            scheduler.set_timesteps(sigmas=[draw["sigma"].item(), 0.0])
            noisy = noisy / scheduler.scale_model_input(torch.ones(()), scheduler.timesteps[0])
        else:
            scheduler = diffusers.DDPMScheduler(prediction_type=name, clip_sample=False)
            scheduler.set_timesteps(timesteps=[int(draw["timestep"])])
        (time,) = scheduler.timesteps
        step = scheduler.step(target, time, noisy)
        assert objective.timestep(float(time)) == pytest.approx(draw["timestep"].item(), rel=1e-5)
        torch.testing.assert_close(step.get("pred_original_sample", step.prev_sample), wanted, atol=1e-3, rtol=0)


def test_a_prediction_type_or_a_class_that_is_unknown_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="prediction_type velocity"):
        Discrete({"prediction_type": "velocity"})
    recipe = edited(tiny("flux"), tmp_path, {"model_index.json": {"scheduler": ["os", "system"]}})
    with pytest.raises(InputError, match="gives scheduler no class"):
        load_family(recipe).model.scheduler()


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 80), st.integers(1, 80), st.sampled_from([16, 64]), st.integers(1, 9000), st.integers(1, 9000))
def test_no_bucket_needs_more_memory_than_the_resolution(rows, columns, multiple, height, width):
    size = rows * multiple, columns * multiple
    buckets = Buckets(f"{size[0]}x{size[1]}", multiple, keeps_shapes=True)
    bucket = buckets.size_for(height, width)
    assert 0 < math.prod(bucket) <= math.prod(size)
    assert bucket[0] % multiple == bucket[1] % multiple == 0
    assert buckets.size_for(*size) == size
    if min(height, width) >= multiple:
        assert bucket[0] <= 1.05 * height and bucket[1] <= 1.05 * width


def test_a_video_keeps_its_shape_unless_buckets_are_off():
    upright = Video("phone.mp4", height=1920, width=1080)
    assert load_family(Recipe("svd-xt")).task.size_of(upright) == (1024, 576)
    assert load_family(Recipe("svd-xt", options={"buckets": False})).task.size_of(upright) == (576, 1024)


def test_an_epoch_meets_every_picture_in_full_batches_of_one_size():
    family = load_family(Recipe("flux.1-dev"))
    examples = [Picture(f"{index}.png", height=900, width=450 + 120 * index) for index in range(13)]
    epochs = [family.task.batches(examples, 3, random.Random(seed)) for seed in range(2)]
    assert epochs[0] != epochs[1] and len(epochs[0]) == len(epochs[1])
    assert {example for batch in epochs[0] for example in batch} == set(examples)
    assert all(len(batch) == 3 and len(set(map(family.task.size_of, batch))) == 1 for batch in epochs[0])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("svd-xt", {"resolution": "720x1280"}, "multiples of 64. Use 704x1280"),
        ("flux.1-dev", {"resolution": 500}, "multiples of 16. Use 496"),
        ("flux.1-dev", {"text_tokens": 600}, "from 1 to 512"),
        ("flux.1-schnell", {"guidance": 2}, "no guidance input"),
        ("svd-xt", {"conditioning_dropout": 0.5}, "0 to 0.33"),
    ],
)
def test_impossible_options_are_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        load_family(Recipe(model, options=options))


def test_captions_are_dropped_as_often_as_asked_and_only_into_cached_forms():
    family, rng = load_family(Recipe("flux.1-dev", options={"caption_dropout": 0.25})), random.Random(0)
    example = Picture("cat.png", "a cat")
    drawn = [family.task.vary(example, rng) for _ in range(2000)]
    assert set(drawn) == set(family.task.variants(example)) == {example, Picture("cat.png", "")}
    assert drawn.count(example) == pytest.approx(1500, abs=60)


def test_one_prompt_stands_in_for_captions_and_is_what_is_sampled(tiny, tmp_path):
    for index in range(3):
        gradient_picture(index, 48, 48).save(tmp_path / f"{index}.png")
    recipe = with_options(tiny("flux"), prompt="my dog").replace(data=tmp_path)
    data = Dataset.read(recipe)
    assert [example.text for example in data.training + data.validation] == ["my dog"] * 3
    assert load_family(recipe).sampler.requests([], data.validation) == [Picture("", "my dog")]
    family = load_family(with_options(recipe, sample_prompts="one\ntwo"))
    assert [request.text for request in family.sampler.requests([], [])] == ["one", "two"]
    assert [request.text for request in family.sampler.requests(["three"], [])] == ["three"]


def test_prior_pictures_take_every_second_step_and_are_cached(tiny, tmp_path):
    for index in range(3):
        gradient_picture(10 + index, 48, 48).save(tmp_path / f"{index}.png")
    recipe = with_options(tiny("flux"), prior_data=str(tmp_path), prior_prompt="a dog")
    batches = load_family(recipe).task.batches(Dataset.read(recipe).training, 2, random.Random(0))
    is_prior = [{example.text == "a dog" for example in batch} for batch in batches]
    assert is_prior == [{False}, {True}] * (len(batches) // 2)
    with opened(recipe, encoders="cache") as (trainer, _):
        assert len(trainer.collator.for_training(batches[1], seed=0)["moments"]) == 2
    with pytest.raises(InputError, match="without `prior_data`"):
        Dataset.read(with_options(tiny("flux"), prior_prompt="a dog"))


def test_a_reg_folder_is_the_prior_and_does_not_decide_the_exports_size(tiny, tmp_path):
    captioned(tmp_path / "img/2_zork dog", "a", "b", "c")
    captioned(tmp_path / "reg/1_dog", *["dog"] * 6, size=(32, 72))
    recipe = tiny("flux").replace(data=tmp_path)
    family = load_family(recipe)
    data = Dataset.read(recipe).preprocessed(family)
    steps = [example for (example,) in family.task.batches(data.training, 1, random.Random(0))]
    assert [example.text == "dog" for example in steps] == [False, True] * 2
    assert family.task.pipeline_call() == {"height": 48, "width": 48, "max_sequence_length": 16}


def test_each_line_of_a_caption_is_trained_and_cached(tiny, tmp_path):
    recipe = with_options(tiny("flux"), caption_dropout=0, caption_lines="alternatives")
    recipe = recipe.replace(data=captioned(tmp_path, "red\nblue", "red\nblue"))
    with opened(recipe, encoders="cache") as (trainer, (example, _)):
        drawn = {trainer.family.task.vary(example, random.Random(seed)) for seed in range(20)}
        first, second = trainer.collator.for_training(list(drawn), seed=0)["t5"]
    assert {one.text for one in drawn} == {"red", "blue"} and not torch.equal(first, second)


def test_the_trigger_is_filled_into_captions_and_prompts(tiny, tmp_path):
    recipe = with_options(tiny("flux"), trigger="zork", prompt="a [trigger]", sample_prompts="[trigger] asleep")
    data, family = Dataset.read(recipe), load_family(recipe)
    assert {example.text for example in data.training} == {"a zork"}
    assert family.sampler.requests([], []) == [Picture("", "zork asleep")]
    family = load_family(with_options(recipe, prompt="a dog", sample_prompts=None))
    assert family.sampler.requests([], data.validation) == [Picture("", "a zork")]


def test_captions_and_pictures_that_options_cut_or_enlarge_are_pointed_out(tiny, tmp_path):
    data = captioned(tmp_path, "red", "green", "a\nblueish")
    recipe = with_options(tiny("flux"), resolution=96, buckets=False, text_tokens=5, caption_lines="alternatives")
    said = notices(recipe.replace(data=data, validation_data=data))
    assert "3 of 3 examples have under half the pixels" in said
    assert f"2 of the 4 captions are cut to 5 tokens, such as that of {data / '1.png'}" in said
    assert "cannot read" not in said


@pytest.mark.parametrize(("name", "first"), [("flux", "CLIP"), ("hunyuandit", "BERT")])
def test_what_a_text_encoder_cannot_read_is_named(name, first, tiny, tmp_path):
    data = captioned(tmp_path, "a red cat", "a 猫", "red\nกข", "🐈 cat")
    said = notices(
        with_options(tiny(name), sample_prompts="red\n狗", caption_lines="alternatives").replace(
            data=data, validation_data=data
        )
    )
    for encoder in (first, "T5"):
        assert f"{encoder} cannot read all of 3 of the 5 captions, such as that of {data / '1.png'}" in said
        assert f'{encoder} cannot read all of 1 of the 2 `sample_prompts`, such as "狗"' in said
    assert "lacks 猫 กข 🐈," in said


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        ("flux", {"resolution": 1024, "text_tokens": 512}, None),
        ("flux", {"resolution": 1024, "text_tokens": 256}, "max_sequence_length=256,"),
        ("hunyuandit", {"resolution": 1024}, None),
        ("hunyuandit", {"resolution": "1024x512"}, "width=512, use_resolution_binning=False,"),
        ("svd", {"resolution": "576x1024"}, None),
        ("svd", {"resolution": "576x1024", "fps": 24, "motion": 40}, "fps=24, motion_bucket_id=40,"),
    ],
)
def test_a_run_says_where_the_pipelines_defaults_are_not_what_it_trains(name, options, arguments, tiny):
    said = notices(with_options(tiny(name), buckets=False, **options))
    assert f"Call the exported one with {arguments}" in said if arguments else "defaults" not in said


@pytest.mark.parametrize("name", FAMILIES)
def test_cached_and_resident_encoders_give_the_same_loss(name, tiny):
    losses = {}
    for encoders in ("cache", "resident"):
        with opened(tiny(name), encoders=encoders) as (trainer, examples), trainer.evaluating():
            batches = [
                trainer.collator.for_training([one], seed=0) for one in with_variants(trainer.family, examples[:1])
            ]
            losses[encoders] = [float(trainer.loss(trainer.on_device(batch))[0]) for batch in batches]
    assert losses["cache"] == losses["resident"]
    assert len(set(losses["cache"])) == (1 if name == "svd" else 2)  # Dropping a caption changes the loss.


@pytest.mark.parametrize("name", FAMILIES)
def test_the_encoders_memory_is_returned_before_the_network_loads(name, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path))
    family, device = load_family(tiny(name)), Device(hardware.this_cpu())
    encoders, network, weights, moments = family.task.encoders(), family.model.network(), [], []

    def watched(encoder):
        def run(module, batch, dtype):
            weights.extend(weakref.ref(weight.untyped_storage()) for weight in module.parameters())
            return encoder.run(module, batch, dtype)

        return dataclasses.replace(encoder, run=run)

    def weight_files():
        gc.collect()
        moments.append((sum(weight() is not None for weight in weights), device.meter.live_bytes))
        return network.weight_files()

    family.task.encoders = lambda: list(map(watched, encoders))
    family.model.network = lambda: dataclasses.replace(network, weight_files=weight_files)
    with opened(tiny(name), family, device, encoders="cache") as (trainer, _):
        rotary_table_bytes = sum(buffer.nbytes for buffer in trainer.model.buffers()) if name == "wan" else 0
        first_weight_bytes = next(trainer.model.parameters()).nbytes
    # Before the files are first read, only Wan's tables are loaded, and room is made for the first weight.
    assert weights and moments == [(0, rotary_table_bytes + first_weight_bytes)]


@pytest.mark.parametrize("name", ["flux", "svd"])
def test_the_export_loads_in_diffusers_and_shares_no_file_with_the_base(name, tiny, train_here):
    recipe = tiny(name).replace(steps=1)
    run, trained = train_here(recipe), "unet" if name == "svd" else "transformer"
    exported, original = (getattr(stock_pipeline(folder), trained).state_dict() for folder in (run.model, recipe.model))
    saved = load_file(run.model / trained / "diffusion_pytorch_model.safetensors")
    assert all(torch.equal(saved[key], exported[key]) for key in original)
    assert sum(not torch.equal(saved[key], original[key]) for key in original) > 0.8 * len(original)
    frozen = [file for file in run.model.glob("*/*.safetensors") if file.parent.name != trained]
    assert len(frozen) == (2 if name == "svd" else 4)
    for file in frozen:
        original = Path(recipe.model, file.relative_to(run.model))
        assert file.read_bytes() == original.read_bytes()
        assert not file.samefile(original)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "downloaded"),
    [
        ("svd", {}, {"unet/fp16", "image_encoder/fp16", "vae/full"}),
        ("hunyuandit", {"t5": False}, {"transformer/full", "text_encoder/full", "vae/full"}),
    ],
)
def test_only_the_weights_that_the_recipe_needs_are_downloaded(name, options, downloaded, tiny, hub):
    hub.models[f"nbmem-tests/{name}"] = Path(tiny(name).model)
    with opened(with_options(tiny(name), **options).replace(model=f"nbmem-tests/{name}")):
        files = list(hub.cache.glob("*/snapshots/*/*/*.safetensors"))
    assert {f"{file.parent.name}/{'fp16' if 'fp16' in file.name else 'full'}" for file in files} == downloaded
    assert not list(hub.cache.glob("*/snapshots/*/tokenizer_2"))


def test_random_weights_need_no_tokenizer_and_a_real_run_says_that_it_is_missing(tiny, tmp_path):
    model = shutil.copytree(tiny("hunyuandit").model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    recipe = tiny("hunyuandit").replace(model=model)
    with pytest.raises(InputError, match="no files in tokenizer_2/"):
        load_family(recipe).task.setup([])
    with opened(recipe.replace(random_weights=True)) as (trainer, examples), trainer.evaluating():
        assert trainer.loss(trainer.batch(examples[:1]))[0].isfinite()


def test_only_vaes_that_ask_for_fp32_get_it(tiny):
    for name, dtype in (("flux", torch.float32), ("hunyuandit", torch.float16)):
        with opened(tiny(name), precision="fp16-true") as (trainer, examples), trainer.evaluating():
            assert trainer.batch(examples[:1])["moments"].dtype == dtype


def test_tiles_of_a_large_picture_join_up(tiny):
    """A random decoder is far more sensitive to what surrounds a tile than a trained one."""
    latents = torch.randn(1, 4, 8, 130, generator=torch.Generator().manual_seed(0))
    with opened(tiny("hunyuandit")) as (trainer, _), trainer.evaluating():
        vae = trainer.family.model.vae
        tiled = torch.from_numpy(vae.decode(trainer, latents)).permute(0, 3, 1, 2) / 127.5 - 1
        with trainer.load_network(vae.network("decoder")) as decoder:
            whole = decoder.decode(latents / vae.scale).sample.clamp(-1, 1)
    assert relative_error(tiled, whole) < relative_error(tiled.roll(8, -1), whole) / 3


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("flux", 400), ("hunyuandit", 1200)])
def test_two_pictures_are_learnt_and_come_back_from_the_stock_pipeline(name, steps, tiny, tmp_path, train_here):
    """The pipeline keeps its own steps and guidance. A tiny model's VAE is random, so latents are compared."""
    captions = "red", "blue"
    data = captioned(tmp_path / "data", *captions, size=(16, 16))
    recipe = with_options(tiny(name), resolution=16).replace(data=data)
    if name == "hunyuandit":
        # A random VAE gives any two pictures latents that differ far less than the noise does. The unconditional pass
        # then cannot tell them apart, and classifier-free guidance overshoots to the end. So one picture becomes the
        # other's negative, the latents are scaled until they differ as real ones do, and that pass trains more.
        ImageOps.invert(Image.open(data / "0.png")).save(data / "1.png")
        recipe = edited(recipe, tmp_path, {"vae/config.json": {"scaling_factor": 9.0}})
        recipe = with_options(recipe, caption_dropout=0.3)
    before, after, call = overfit(recipe.replace(steps=steps, batch_size=8, lr=4e-3), train_here)
    pixels = after.image_processor.preprocess([Image.open(data / f"{index}.png") for index in range(2)])
    config = after.vae.config
    truth = (after.vae.encode(pixels)[0].mean.flatten(1) - (config.shift_factor or 0)) * config.scaling_factor

    def errors(pipeline, caption, **more):
        latents = pipeline(caption, generator=torch.manual_seed(0), output_type="latent", **call | more).images
        return (latents.flatten() - truth).square().mean(1)

    for own, caption in enumerate(captions):
        other = 1 - own
        trained = errors(after, caption)
        unguided = errors(after, caption, guidance_scale=1.0)
        assert trained[own] < min(errors(before, caption)[own], trained[other]) / 4
        assert unguided[own] < unguided[other] / 10
