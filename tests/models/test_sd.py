"""Stable Diffusion 1.5 and SDXL against diffusers: the loss, samples, adapters and the single file."""

import random
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from diffusers.training_utils import compute_snr
from PIL import Image
from safetensors.torch import load_file, save_file

from nbmem import InputError, Recipe
from nbmem.data.images import load_image
from nbmem.data.pictures import Picture
from nbmem.memory.tensor_files import TensorFile
from nbmem.models import catalog
from nbmem.models.family import load_family
from nbmem.worker import jobs
from tests.models.pictures import (
    assert_same_picture,
    captioned,
    notices,
    opened,
    set_up,
    stock_pipeline,
    with_options,
)

both = pytest.mark.parametrize("name", ["sd", "sdxl"])


@pytest.mark.parametrize(
    ("name", "options"),
    [("sd", {}), ("sd", {"min_snr": 0.01}), ("sdxl", {}), ("sdxl", {"prediction_type": "v_prediction", "min_snr": 5})],
    ids=str,
)
@torch.no_grad()
def test_the_loss_is_that_of_the_stock_pipelines_parts_on_the_same_noise(tiny, tmp_path, name, options):
    recipe = with_options(tiny(name), **options).replace(data=captioned(tmp_path, "red", "blue", size=(60, 64)))
    with opened(recipe) as (trainer, (example, _)), trainer.evaluating():
        batch = trainer.collator.for_training([example], seed=3)
        ours = trainer.loss(trainer.on_device(batch))[0]
    stock, timestep, noise = stock_pipeline(recipe.model), batch["timestep"].long(), batch["noise"]
    posterior = stock.vae.encode(
        torch.tensor(load_image(example, 48, 48)).permute(2, 0, 1)[None] / 127.5 - 1
    ).latent_dist
    clean = (posterior.mean + posterior.std * batch["posterior_noise"]) * stock.vae.config.scaling_factor
    schedule = diffusers.DDPMScheduler.from_config(stock.scheduler.config)
    text = stock.encode_prompt(example.text, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False)
    added = {"text_embeds": text[2], "time_ids": torch.tensor([[60, 64, 0, 2, 48, 48]])} if name == "sdxl" else None
    predicted = stock.unet(
        schedule.add_noise(clean, noise, timestep), timestep, text[0], added_cond_kwargs=added
    ).sample
    is_velocity, snr = "prediction_type" in options, compute_snr(schedule, timestep)
    error = (predicted - (schedule.get_velocity(clean, noise, timestep) if is_velocity else noise)).square().mean()
    weight = snr.clamp(max=options["min_snr"]) / (snr + is_velocity) if options else 1
    assert ours.item() == pytest.approx(float(weight * error), rel=1e-4) and (weight != 1) == bool(options)


@both
def test_each_seed_of_the_grid_draws_the_stock_pipelines_picture(tiny, tmp_path, name):
    recipe = with_options(tiny(name), sample_seeds=2, sample_steps=3, sample_prompts="red")
    with opened(recipe, encoders="cache") as (trainer, _), trainer.evaluating():
        samples = trainer.family.sampler.sample(trainer, trainer.family.sampler.requests([], []), tmp_path / "sample")
    assert [one.input for one in samples] == ["red (seed 0)", "red (seed 1)"]
    stock = stock_pipeline(recipe.model)
    for seed, sample in enumerate(samples):
        drawn = stock("red", height=48, width=48, num_inference_steps=3, generator=torch.Generator().manual_seed(seed))
        assert_same_picture(Image.open(sample.file), drawn.images[0])


@pytest.fixture
def as_one_file(tiny, train_here, tmp_path):
    """A run, and its export as one file in a folder that has the pipeline's configs and no other weights."""

    def run(name):
        trained = train_here(tiny(name).replace(steps=1, sample_share=0))
        folder = shutil.copytree(trained.model, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
        return trained, jobs.export(trained.folder, str(folder / "tuned.safetensors"), "last", "comfyui")

    return run


@both
def test_the_single_file_goes_back_through_diffusers_converters_and_through_ours(as_one_file, tiny, train_here, name):
    run, file = as_one_file(name)
    stock, tensors = stock_pipeline(run.model), load_file(file)

    def same(converted, module):
        own = {key.removeprefix("text_model."): one for key, one in module.state_dict().items()}
        torch.testing.assert_close(
            {key.removeprefix("text_model."): one for key, one in converted.items()}, own, rtol=0, atol=0
        )

    same(converters.convert_ldm_unet_checkpoint(dict(tensors), stock.unet.config), stock.unet)
    same(converters.convert_ldm_vae_checkpoint(dict(tensors), stock.vae.config), stock.vae)
    same(converters.convert_ldm_clip_checkpoint(tensors), stock.text_encoder)
    if name == "sdxl":
        prefix = "conditioner.embedders.1.model."
        same(converters.convert_open_clip_checkpoint(stock.text_encoder_2, tensors, prefix), stock.text_encoder_2)

    again = train_here(tiny(name).replace(model=file, steps=1, sample_share=0, encoders="cache"))
    assert again.before == run.after
    exported = stock_pipeline(again.model)
    for part in stock.components.keys() & {"vae", "text_encoder", "text_encoder_2"}:
        same(getattr(exported, part).state_dict(), getattr(stock, part))


def test_a_files_header_decides_the_objective_and_every_export_states_it(as_one_file, tiny, train_here, tmp_path):
    _, plain = as_one_file("sdxl")
    file = f"{plain}.v.safetensors"
    save_file(load_file(plain), file, {"modelspec.prediction_type": "v", "ss_zero_terminal_snr": "True"})
    recipe = with_options(tiny("sdxl"), min_snr=5).replace(model=file, steps=1)
    run = train_here(recipe)
    config = stock_pipeline(run.model).scheduler.config
    assert (config.prediction_type, config.rescale_betas_zero_snr) == ("v_prediction", True)
    assert run.history.samples[1]

    task = set_up(recipe).task
    last = task.objective.at_quantile(torch.tensor(1.0))
    assert task.objective.prediction_type == "v_prediction"
    assert last["alpha_cumprod"] == 0 == task.objective.for_training(last, task.options)["loss_weight"]

    written = Path(jobs.export(run.folder, str(tmp_path / "out"), "last", "comfyui-fp16"))
    tensors = load_file(written)
    assert {"v_pred", "ztsnr"} <= tensors.keys()
    assert {tensor.dtype for tensor in tensors.values() if tensor.numel()} == {torch.float16}
    adapter = Path(jobs.export(run.folder, str(tmp_path / "adapter"), "last", "lora", rank=2))
    for export in (written, adapter / "kohya.safetensors"):
        assert TensorFile(export).metadata["modelspec.prediction_type"] == "v"


def stating(tiny, folder, tensors, header, config=None):
    """Return a recipe for a file that has only what is read before its weights, in the tiny pipeline's folder."""
    folder = shutil.copytree(tiny("sd").model, folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    networks = {
        "model.diffusion_model.input_blocks.0.0.weight": torch.zeros(8, 4, 3, 3),
        "first_stage_model.a": torch.zeros(1),
        "cond_stage_model.transformer.a": torch.zeros(1),
    }
    save_file(networks | tensors, folder / "mine.safetensors", header)
    if config:
        (folder / "mine.yaml").write_text(config)
    return tiny("sd").replace(model=folder / "mine.safetensors")


def schedule_of(family):
    config = family.model.scheduler().config
    return family.task.objective.prediction_type, bool(config.get("rescale_betas_zero_snr"))


V_PRED, ZTSNR = {"v_pred": torch.zeros(0)}, {"ztsnr": torch.zeros(0)}


@pytest.mark.parametrize(
    ("tensors", "header", "config", "expected"),
    [
        ({}, {}, None, ("epsilon", False)),
        (V_PRED | ZTSNR, {}, None, ("v_prediction", True)),
        (V_PRED, {"modelspec.prediction_type": "epsilon"}, None, ("v_prediction", False)),
        (ZTSNR, {"modelspec.prediction_type": "V-Prediction"}, None, ("v_prediction", True)),
        ({}, {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "False"}, None, ("v_prediction", False)),
        ({}, {"modelspec.prediction_type": "epsilon", "ss_zero_terminal_snr": "True"}, None, ("epsilon", False)),
        (V_PRED | {"alphas_cumprod": torch.tensor([1, 0.0047])}, {}, None, ("v_prediction", False)),
        (V_PRED | {"alphas_cumprod": torch.tensor([1, 4.9e-8])}, {}, None, ("v_prediction", True)),
        ({}, {}, "model: {params: {parameterization: v}}", ("v_prediction", False)),
        ({}, {}, "notes of another tool", ("epsilon", False)),
    ],
)
def test_each_way_of_stating_a_schedule_is_read(tiny, tmp_path, tensors, header, config, expected):
    assert schedule_of(set_up(stating(tiny, tmp_path, tensors, header, config))) == expected


@pytest.mark.parametrize(("tensors", "header"), [(ZTSNR, {}), ({}, {"modelspec.prediction_type": "flow"})])
def test_a_file_that_leaves_its_prediction_type_open_is_a_question(tiny, tmp_path, tensors, header):
    recipe = stating(tiny, tmp_path, tensors, header)
    with pytest.raises(InputError) as refusal:
        set_up(recipe)
    assert (refusal.value.setting, set(refusal.value.choices)) == ("prediction_type", {"epsilon", "v_prediction"})
    assert schedule_of(set_up(with_options(recipe, prediction_type="epsilon"))) == ("epsilon", False)


def test_a_stored_run_keeps_the_schedule_that_it_began_with(tiny, tmp_path):
    recipe = stating(tiny, tmp_path, {}, {}, "model: {params: {parameterization: v}}")
    assert schedule_of(set_up(recipe, from_data={"height": 48, "width": 48})) == ("epsilon", False)  # Of a release.
    recorded = set_up(recipe).task.from_data
    Path(recipe.model).with_suffix(".yaml").unlink()
    assert schedule_of(set_up(recipe, recorded)) == ("v_prediction", False)


@pytest.mark.parametrize(
    ("keys", "channels", "message"),
    [
        (["first_stage_model.a", "cond_stage_model.transformer.a"], 9, "inpainting"),
        (["cond_stage_model.transformer.a"], 4, "nothing under first_stage_model"),
        (["first_stage_model.a", "cond_stage_model.transformer.a", "edm_vpred.sigma_max"], 4, "EDM's noise schedule"),
        (["first_stage_model.a", "cond_stage_model.model.a"], 4, "nothing under cond_stage_model.transformer"),
    ],
)
def test_a_file_that_cannot_be_trained_is_refused_by_its_header(tmp_path, keys, channels, message):
    first = {"model.diffusion_model.input_blocks.0.0.weight": torch.zeros(8, channels, 3, 3)}
    file = tmp_path / "model.safetensors"
    save_file(first | {key: torch.zeros(1) for key in keys}, file)
    with pytest.raises(InputError, match=message):
        catalog.find(str(file))


@both
def test_the_stock_pipeline_loads_an_adapter_and_comfyuis_has_the_single_files_names(tiny, train_here, tmp_path, name):
    run = train_here(tiny(name).replace(lora=2, steps=1, sample_share=0))
    stock = stock_pipeline(run.model)
    stock.load_lora_weights(run.folder / "lora")
    adapted = {key.partition(".lora_")[0] for key, _ in stock.unet.named_parameters() if ".lora_" in key}
    layers = {key.partition(".lora_")[0] for key in load_file(run.folder / "lora/comfyui.safetensors")}
    whole = load_file(jobs.export(run.folder, str(tmp_path / "whole"), "last", "comfyui"))
    assert len(layers) == len(adapted) > 0 and all(f"model.{layer}.weight" in whole for layer in layers)


def test_a_long_caption_is_read_in_windows(tiny, tmp_path):
    data = captioned(tmp_path, *["a " * 75 + "b " * 10] * 2)
    recipe = tiny("sdxl").replace(data=data)
    assert "cut to" not in notices(recipe)
    assert "cut to 75 tokens" in notices(with_options(recipe, caption_tokens=75))
    with opened(recipe) as (trainer, (example, _)), trainer.evaluating():
        ours = trainer.batch([example])
        states = torch.cat([ours["states"], ours["more_states"]], -1)
    with torch.no_grad():
        first, _, pooled, _ = stock_pipeline(recipe.model).encode_prompt(
            ["a " * 75, "b " * 10], do_classifier_free_guidance=False
        )
    torch.testing.assert_close((states[0], ours["pooled"][0]), (first.flatten(0, 1), pooled[0]))


def test_shuffled_tags_keep_the_first_and_keep_only_the_text_encoders_in_memory(tiny, train_here):
    recipe = with_options(tiny("sd"), shuffle_tags=True, keep_tags=1, caption_dropout=0)
    family = load_family(recipe)
    drawn = {
        family.task.vary(Picture("a.png", "sks, red,blue , green,"), random.Random(seed)).text for seed in range(99)
    }
    assert len(drawn) == 6 and all(
        sorted(one.split(", ")[1:]) == ["blue", "green", "red"] and one[:3] == "sks" for one in drawn
    )
    assert [bool(one.never_cached) for one in family.task.encoders()] == [False, True]
    run = train_here(recipe.replace(steps=1, sample_share=0))
    assert run.recipe.encoders == "cache" and "captions cannot be cached" in str(run.history.notices)
    with pytest.raises(InputError, match="`keep_tags` has no effect"):
        family.spec.check_options(family.spec.read_options({"keep_tags": 1}))


def test_the_noise_offset_and_the_shift_change_training_and_not_validation():
    def inputs(training, **options):
        family = load_family(Recipe("flux.1-dev", options=options))
        return family.task.inputs(Picture(""), torch.Generator().manual_seed(0), training)

    plain, changed = inputs(True), inputs(True, noise_offset=0.1, timestep_shift=3)
    offsets = (changed["noise"] - plain["noise"]).flatten(1)
    assert offsets.std(1).max() < 1e-6 and 0.04 < offsets[:, 0].std() < 0.2
    assert (changed["timestep"].logit() - plain["timestep"].logit()).exp().item() == pytest.approx(3, rel=1e-4)
    torch.testing.assert_close(inputs(False, noise_offset=0.1, timestep_shift=3), plain, rtol=0, atol=0)


def test_a_vae_that_overflows_fp16_still_gives_latents_and_pictures(tiny, tmp_path):
    model = shutil.copytree(tiny("sdxl").model, tmp_path / "model")
    file = model / "vae/diffusion_pytorch_model.safetensors"
    weights = load_file(file)
    save_file({key: one * (1e6 if "conv_in" in key else 1) for key, one in weights.items()}, file)
    results = []
    for precision in ("fp32", "fp16-true"):
        with (
            opened(tiny("sdxl").replace(model=model), precision=precision) as (trainer, examples),
            trainer.evaluating(),
        ):
            latents = trainer.family.task.clean(trainer.batch(examples[:1]))
            results.append((latents, trainer.family.model.vae.decode(trainer, latents)))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-3, atol=1e-3)
    assert_same_picture(results[1][1], results[0][1])
    assert not stock_pipeline(model).vae.half().encoder.conv_in(torch.ones(1, 3, 8, 8).half()).isfinite().all()
