"""FLUX.2 klein, Z-Image and Wan against diffusers: the loss, samples, fp16, adapters and the single file."""

import copy
import random
import shutil

import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import load_file, save_file

from nbmem import InputError, Recipe, hardware
from nbmem.data.video import write_video
from nbmem.forecast.trace import Tracer
from nbmem.memory.device import Device
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.diffusion.overflow import guard, guard_with_bias
from nbmem.models.family import load_family
from nbmem.training import encoding
from nbmem.training.weights import build_empty
from nbmem.units import total_bytes
from nbmem.worker import jobs
from nbmem.worker.doctor import plain_plan
from tests.models.pictures import (
    assert_same_picture,
    call_of,
    captioned,
    edited,
    enlarged,
    opened,
    relative_error,
    stock_pipeline,
    with_options,
)

each = pytest.mark.parametrize("name", ["klein", "zimage", "wan"])


def klein_errors(stock, pixels, text, noise, sigma, _posterior_noise):
    clean = stock._encode_vae_image(pixels, None)
    states, text_ids = stock.encode_prompt(text, max_sequence_length=16, text_encoder_out_layers=(1, 2, 3))
    noisy = stock._pack_latents((1 - sigma) * clean + sigma * noise)
    predicted = stock.transformer(noisy, states, sigma, stock._prepare_latent_ids(clean), text_ids).sample
    return predicted - stock._pack_latents(noise - clean)


def zimage_errors(stock, pixels, text, noise, sigma, posterior_noise):
    posterior, config = stock.vae.encode(pixels).latent_dist, stock.vae.config
    clean = (posterior.mean + posterior.std * posterior_noise - config.shift_factor) * config.scaling_factor
    states, _ = stock.encode_prompt(text, do_classifier_free_guidance=False)
    noisy = (1 - sigma) * clean + sigma * noise
    return stock.transformer([noisy.transpose(0, 1)], 1 - sigma, states).sample[0].transpose(0, 1) - (clean - noise)


def wan_errors(stock, pixels, text, noise, sigma, _posterior_noise):
    config = stock.vae.config
    mean, deviation = (torch.tensor(one).view(-1, 1, 1, 1) for one in (config.latents_mean, config.latents_std))
    clean = (stock.vae.encode(pixels.transpose(1, 2)).latent_dist.mode() - mean) / deviation
    states, _ = stock.encode_prompt(text, do_classifier_free_guidance=False, max_sequence_length=16)
    return stock.transformer((1 - sigma) * clean + sigma * noise, 1000 * sigma, states).sample - (noise - clean)


STOCK_ERRORS = {"klein": klein_errors, "zimage": zimage_errors, "wan": wan_errors}


@each
@pytest.mark.parametrize("encoders", ["resident", "cache"])
@torch.no_grad()
def test_a_batchs_loss_is_that_of_the_stock_pipelines_parts_on_the_same_noise(tiny, tmp_path, name, encoders):
    """The two captions differ in length by more than Z-Image pads them. Wan also gets two clips."""
    data = captioned(tmp_path, "red  &amp; blue", "a long caption, " * 3, size=(32, 48))
    recipe = with_options(tiny(name), prompt=None, sample_prompts="a long caption, " * 2).replace(data=data)
    recipes = [recipe, tiny(name)] if name == "wan" else [recipe]
    stock = stock_pipeline(recipe.model)
    for recipe in recipes:
        examples = Dataset.read(recipe.replace(validation_data=recipe.data)).training[:2]
        with opened(recipe, encoders=encoders, cached=examples) as (trainer, _), trainer.evaluating():
            batch = trainer.collator.for_training(examples, seed=3)
            ours = trainer.loss(trainer.on_device(batch))[0]
        theirs = 0
        for row, example in enumerate(examples):
            pixels = trainer.family.task.pixels(example).movedim(-1, -3)[None] / 127.5 - 1
            drawn = [batch[key][row, None] for key in ("noise", "timestep", "posterior_noise")]
            theirs += STOCK_ERRORS[name](stock, pixels, example.text, *drawn).square().mean()
        assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    assert name != "wan" or pixels.shape[1] == 5


@each
def test_the_sampler_draws_what_the_stock_pipeline_does(tiny, tmp_path, name):
    recipe = with_options(tiny(name), sample_steps=3, sample_guidance=3, sample_prompts="red")
    with opened(recipe, encoders="cache") as (trainer, _), trainer.evaluating():
        family = trainer.family
        (request,) = family.sampler.requests([], [])
        ours = family.sampler.draw(trainer, request, seed=0)
    file = family.sampler.write(str(tmp_path / "sample"), ours, request)
    height, width = family.task.buckets.size
    call = family.task.pipeline_call() | {"height": height, "width": width, "output_type": "np"}
    theirs = stock_pipeline(recipe.model)(
        prompt="red", num_inference_steps=3, guidance_scale=3, generator=torch.Generator().manual_seed(0), **call
    )[0]
    assert_same_picture(ours, (theirs.reshape(ours.shape) * 255).round())
    assert ours.std() > 5 and file.endswith(".mp4" if name == "wan" else ".png")


@each
def test_the_export_the_single_file_and_the_adapter_load_in_diffusers(tiny, train_here, tmp_path, name):
    recipe = tiny(name).replace(steps=1, sample_share=0)
    run = train_here(recipe)
    stock = stock_pipeline(run.model)
    assert np.isfinite(stock(prompt="red", num_inference_steps=1, output_type="np", **call_of(run))[0]).all()
    folder = shutil.copytree(recipe.model, tmp_path / "rest")
    file = jobs.export(run.folder, str(folder / "tuned.safetensors"), "last", "comfyui")
    converter = {
        "klein": converters.convert_flux2_transformer_checkpoint_to_diffusers,
        "zimage": converters.convert_z_image_transformer_checkpoint_to_diffusers,
        "wan": converters.convert_wan_transformer_to_diffusers,
    }[name]
    tensors = load_file(file)
    assert not any(word in key for key in tensors for word in ("to_q", "to_out", "all_", "scale_shift"))
    torch.testing.assert_close(converter(dict(tensors)), stock.transformer.state_dict(), rtol=0, atol=0)
    save_file({f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}, file)
    assert train_here(recipe.replace(model=file)).before == run.after

    adapter = tmp_path / "adapter"
    jobs.export(run.folder, str(adapter), "last", "lora", rank=2)
    diffusers_file = adapter / "pytorch_lora_weights.safetensors"
    stock.load_lora_weights(adapter, weight_name=diffusers_file.name)
    adapted = [key for key, _ in stock.transformer.named_parameters() if ".lora_" in key]
    assert len(adapted) == len(load_file(diffusers_file)) > 0
    assert (adapter / "comfyui.safetensors").exists() == (name == "wan")
    if name == "wan":
        layers = {key.partition(".lora_")[0] for key in load_file(adapter / "comfyui.safetensors")}
        assert {f"{layer.removeprefix('diffusion_model.')}.weight" for layer in layers} <= tensors.keys()


@pytest.mark.parametrize(("model", "tensors"), [("flux.2-klein-4b", 149), ("z-image", 453), ("wan2.1-1.3b", 825)])
def test_a_full_size_file_is_known_by_its_header_and_any_other_is_refused(tmp_path, monkeypatch, model, tensors):
    family = load_family(Recipe(model))
    shapes = {name: weight.shape for name, weight in build_empty(family.model.network()).named_parameters()}
    pieces = family.model.layout.pieces(shapes)
    header = {key: ("BF16", [sum(shapes[name].numel() for name in names)]) for key, names in pieces.items()}
    for module in ("flux.layout", "sd.spec", "diffusion.spec"):
        monkeypatch.setattr(f"nbmem.models.{module}.tensors_in", lambda _: header)
    file = tmp_path / "model.safetensors"
    save_file({"a": torch.zeros(1)}, file)
    entry, source = catalog.find(str(file))
    assert len(pieces) == tensors and (entry, source.hub_id) == (family.spec, family.source.hub_id)
    assert source.entry.download_bytes < family.source.entry.download_bytes
    del header[max(header, key=lambda key: header[key][1])]
    with pytest.raises(InputError, match="another size, a shard, or quantized"):
        catalog.find(str(file))


@pytest.mark.parametrize(
    ("name", "component", "factors"),
    [
        ("zimage", "transformer", {".w1.": 64, ".w3.": 65536, ".w2.": 4096, ".to_v.": 65536, ".to_out.": 4096}),
        ("klein", "transformer", {".linear_in.": 1024, ".linear_out.": 4096, ".to_out.": 8192}),
        ("wan", "transformer", {"blocks.0.scale_shift_table": 128, "blocks.0.ffn.net.2.": 1024}),
        ("wan", "text_encoder", {".wi_1.": 32768, ".wo.": 8192, ".v.": 32768, ".o.": 16384}),
        ("klein", "text_encoder", {"up_proj": 262144, "down_proj": 65536, "gate_proj": 64}),
        ("zimage", "text_encoder", {"up_proj": 262144, "down_proj": 65536, "gate_proj": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_activations_far_beyond_fp16s_range_still_give_fp32s_output(tiny, tmp_path, name, component, factors):
    recipe, outputs = enlarged(tiny(name), tmp_path, component, factors), {}
    for precision in ("fp32", "fp16-true"):
        with opened(recipe, precision=precision) as (trainer, examples), trainer.evaluating():
            batch = trainer.batch(examples[:1])
            inputs = batch["noise"], batch["timestep"], batch
            outputs[precision] = trainer.family.model.predict(trainer.model, *inputs, trainer.dtype)
    assert relative_error(outputs["fp16-true"], outputs["fp32"]) < 0.02

    def stock(dtype):
        pipeline = stock_pipeline(recipe.model)
        pipeline.text_encoder.to(dtype)
        pipeline.transformer.to(dtype)
        noise = batch["noise"].to(dtype if name == "klein" else torch.float32)
        call = (
            {"height": 8, "width": 8}
            | trainer.family.task.pipeline_call()
            | {"output_type": "latent", "latents": noise}
        )
        call |= dict(zip(("height", "width"), trainer.family.task.size_of(examples[0]), strict=True))
        return pipeline(prompt=examples[0].text, num_inference_steps=1, **call)[0].float()

    assert not relative_error(stock(torch.float16), stock(torch.float32)) < 0.1


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_guard_changes_nothing_in_fp32_and_keeps_gradients_in_fp16(has_bias):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(64, 8, bias=has_bias))
    guarded = copy.deepcopy(plain)
    if has_bias:
        guard_with_bias(guarded, "0")
    else:
        guard(guarded[0])
    rows = torch.randn(5, 64) * torch.tensor([0, 1e-2, 1, 1e6, 1e12])[:, None]
    # A plain layer adds its bias inside the product, which rounds in another order.
    torch.testing.assert_close(guarded(rows), plain(rows), rtol=1e-6 if has_bias else 0, atol=1e-7 if has_bias else 0)
    with torch.autocast("cpu", torch.float16):
        half = guarded(rows)
    for output in (half, plain(rows)):
        torch.nn.functional.normalize(output[1:]).sum().backward()
    for ours, theirs in zip(guarded.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.005


@pytest.mark.parametrize("name", ["klein", "zimage", "wan", "flux", pytest.param("wan", marks=pytest.mark.gpu)])
def test_an_encoder_that_outgrows_the_device_gives_the_same_bits_block_by_block(tiny, tmp_path, monkeypatch, name):
    recipe, results = tiny(name), []
    monkeypatch.setattr(encoding, "GROUP_SIZE", 2)
    for share in (1, 0):
        monkeypatch.setattr(encoding, "MOST_OF_DEVICE", share)
        monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / str(share)))
        with opened(recipe, None, Device(hardware.find("here")), "fp16-true", "cache") as (trainer, examples):
            variants = trainer.family.task.variants(examples[0])
            results.append([trainer.collator.for_validation([one]) for one in variants])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_umt5_fits_a_gpu_of_half_its_size():
    recipe = plain_plan(Recipe("wan2.1-1.3b", batch_size=1, gpu_memory="5GiB"), precision="fp16-true").recipe
    encoded = Tracer(load_family(recipe), Dataset(), hardware.find("t4")).encoded(1, recipe)
    assert 2 * 2**30 < total_bytes(encoded.peak) < 3 * 2**30


def test_wan_batches_clips_and_pictures_apart(tiny, tmp_path):
    data = shutil.copytree(tiny("wan").data, tmp_path / "data")
    write_video(str(data / "fast.mp4"), np.zeros((30, 32, 48, 3), np.uint8), 30)
    (data / "fast.txt").write_text("fast")
    write_video(str(data / "short.mp4"), np.zeros((3, 32, 48, 3), np.uint8), 30)
    (data / "short.txt").write_text("short")
    shutil.copy(data / "0.mp4", data / "bare.mp4")
    recipe = tiny("wan").replace(data=data, validation_data=data)
    family, listed = load_family(recipe), Dataset.read(recipe)
    assert sorted(one.reason[:18] for one in listed.skipped) == ["has no caption, in", "has too few frames"]
    batches = family.task.batches(listed.training, 4, random.Random(0)) + family.task.validation_batches(
        listed.validation, 4
    )
    assert {frozenset(map(family.task.latent_shape, batch)) for batch in batches} == {
        frozenset([(16, frames, 4, 6)]) for frames in (1, 2)
    }


def test_what_these_families_cannot_do_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="one more than a multiple of 4"):
        load_family(Recipe("wan2.1-1.3b", options={"frames": 32}))
    with pytest.raises(InputError, match=r"Wan 2\.2"):
        load_family(edited(tiny("wan"), tmp_path / "wan", {"model_index.json": {"expand_timesteps": True}}))
    distilled = edited(tiny("klein"), tmp_path, {"model_index.json": {"is_distilled": True}})
    assert not load_family(distilled).sampler.options.is_guided
    with pytest.raises(InputError, match="is distilled"):
        load_family(with_options(distilled, sample_guidance=4))
