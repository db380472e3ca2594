"""HunyuanDiT against diffusers: the loss, samples, and doing without T5."""

import json
import shutil

import pytest
import torch
from diffusers import HunyuanDiT2DModel
from PIL import Image

from nbmem import hardware
from nbmem.data.images import load_image
from nbmem.worker import jobs
from tests.models.pictures import (
    assert_same_picture,
    call_of,
    calls_of,
    edited,
    opened,
    stock_pipeline,
    with_options,
)


def draw(pipeline, prompt, height=48, width=48, **arguments):
    arguments = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)} | arguments
    return pipeline(prompt, height, width, use_resolution_binning=False, **arguments).images[0]


@pytest.mark.parametrize(("version", "target"), [("1.2", "v_prediction"), ("1.0", "v_prediction"), ("1.2", "epsilon")])
def test_the_loss_is_the_schedulers_target_on_the_pipelines_inputs(version, target, tiny, tmp_path):
    recipe = edited(tiny("hunyuandit"), tmp_path, {"scheduler/scheduler_config.json": {"prediction_type": target}})
    if version == "1.0":
        model = tmp_path / "model"
        config = json.loads((model / "transformer/config.json").read_text())
        older = HunyuanDiT2DModel.from_config(config | {"use_style_cond_and_image_meta_size": True})
        older.save_pretrained(model / "transformer")
    with opened(recipe) as (trainer, examples), trainer.evaluating():
        example = next(one for one in examples if one.text == "红")
        batch, size = trainer.batch([example]), trainer.family.task.size_of(example)
        ours = trainer.loss(batch)
    pipeline = stock_pipeline(recipe.model)
    calls, scheduler = calls_of(pipeline.transformer), pipeline.scheduler
    draw(pipeline, example.text, *size, num_inference_steps=1, guidance_scale=1)
    posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(Image.fromarray(load_image(example, *size))))[0]
    clean = (posterior.mean + posterior.std * batch["posterior_noise"]) * pipeline.vae.config.scaling_factor
    drawn = clean, batch["noise"], batch["timestep"].long()
    output = pipeline.transformer(scheduler.add_noise(*drawn), batch["timestep"], **calls[0][1])[0]
    assert size[0] != size[1]
    wanted = batch["noise"] if target == "epsilon" else scheduler.get_velocity(*drawn)
    assert ours == (pytest.approx((output[:, :4] - wanted).square().mean().item(), rel=1e-5), 1)


@pytest.mark.parametrize(
    ("scheduler", "guidance"),
    [("DDPM", 5.0), ("DDPM", 0.5), ("EulerAncestralDiscrete", 2.0), ("UniPCMultistep", 2.0)],
)
def test_a_sample_is_what_the_stock_pipeline_draws_even_from_the_cache(scheduler, guidance, tiny, tmp_path):
    index = {"model_index.json": {"scheduler": ["diffusers", f"{scheduler}Scheduler"]}}
    options = {"resolution": "64x32", "sample_prompts": "红 dog", "caption_dropout": 0, "sample_guidance": guidance}
    recipe = with_options(edited(tiny("hunyuandit"), tmp_path, index), **options)
    with opened(recipe, encoders="cache") as (trainer, _), trainer.evaluating():
        calls = calls_of(trainer.model)
        (sample,) = trainer.family.sampler.sample(trainer, trainer.family.sampler.requests([], []), tmp_path / "sample")
    theirs = draw(stock_pipeline(recipe.model), "红 dog", 64, 32, guidance_scale=guidance)
    assert_same_picture(Image.open(sample.file), theirs)
    assert len(calls) == trainer.family.sampler.passes_per_sample


def test_bf16_does_not_round_the_timestep(tiny):
    with opened(tiny("hunyuandit"), precision="bf16-true") as (trainer, examples), trainer.evaluating():
        calls = calls_of(trainer.model.time_extra_emb.time_proj)
        trainer.loss(trainer.batch(examples[:1]) | {"timestep": torch.tensor([999.0])})
    assert calls[0][0][0].item() == 999


def test_without_t5_a_run_needs_none_of_its_files_and_its_export_draws_as_it_does(tiny, tmp_path, train_here):
    model = shutil.copytree(tiny("hunyuandit").model, tmp_path / "model", ignore=shutil.ignore_patterns("*_2"))
    run = train_here(with_options(tiny("hunyuandit"), t5=False).replace(model=model, steps=1))
    assert "T5 is off" in (run.folder / "events.jsonl").read_text()
    zeros = {"prompt_embeds_2": torch.zeros(1, 256, 64), "prompt_attention_mask_2": torch.zeros(1, 256)}
    zeros |= {f"negative_{name}": value for name, value in zeros.items()}
    pipeline, generator = stock_pipeline(run.model), torch.Generator().manual_seed(0)
    (ours,) = jobs.sample(run.folder, ["red"], hardware.this_cpu())
    theirs = pipeline("red", num_inference_steps=2, generator=generator, use_resolution_binning=False).images[0]
    assert_same_picture(Image.open(ours["file"]), theirs)
    assert_same_picture(draw(pipeline, "red", **zeros), theirs)
    assert call_of(run)["use_resolution_binning"] is False
    assert train_here(tiny("hunyuandit").replace(model=run.model, steps=1, sample_share=0)).before == run.after
