"""Qwen3.5, Gemma 4, LFM2 and Ministral 3 against transformers' own classes."""

import functools
import gc
import json
import weakref
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, pipeline

import nbmem
from nbmem import InputError, Recipe
from nbmem.api import client
from nbmem.models import catalog
from nbmem.models.family import load_family
from nbmem.models.language import delta_rule
from nbmem.models.language.architecture import Architecture
from nbmem.models.language.tiny_types import CONFIGS
from nbmem.models.language.tokens import byte_tokenizer, leading_ids
from nbmem.runs.history import History
from nbmem.techniques.checkpointing import checkpoint_modules
from nbmem.techniques.lora import DOWN, UP
from nbmem.techniques.loss_scale import LossScale
from tests import simulated_gpu
from tests.models.language_types import TYPES, first_step, lifelike_model, plain_step, save
from tests.ranks import each_rank
from tests.techniques.gradients import gradient_error

RELEASES = "qwen3.5-0.8b", "qwen3.5-2b", "qwen3.5-4b", "qwen3.5-9b", "gemma-4-e2b", "gemma-4-e4b", "lfm2.5-1.2b"
LEAN = {"step_in_backward": True, "checkpointing": "deep", "offload": "cpu", "micro_batch_size": 3}
# The settings, and how far any gradient may be from transformers' in fp32, as a share of its length.
TECHNIQUES = {
    "lean": (LEAN, 1e-4),
    "lean and padded": (LEAN | {"options": {"pack": False}}, 1e-4),
    "plain": ({}, 1e-4),
    "plain and padded": ({"options": {"pack": False}}, 1e-4),
    "some blocks": ({"checkpointing": 0.25, "step_in_backward": True}, 1e-4),
    "offload alone": ({"offload": "disk", "step_in_backward": True}, 1e-4),
    "last blocks": ({"train": "last:3", "checkpointing": "blocks"}, 1e-4),
    "lora": ({"lora": 2, "checkpointing": "blocks", "offload": "cpu"}, 1e-4),
    "fp16-true": (LEAN | {"precision": "fp16-true", "checkpointing": "blocks"}, 0.02),
    "fp16-mixed": ({"precision": "fp16-mixed", "checkpointing": 0.5, "options": {"pack": False}}, 0.02),
    "int12": (LEAN | {"precision": "int12"}, 0.03),
    "int8": ({"precision": "fp16-true", "train": "last:1", "frozen_precision": "int8"}, 0.15),
}


def cases():
    for model_type in TYPES:
        for technique in TECHNIQUES:
            slow = [] if technique == "lean" else [pytest.mark.slow]
            yield pytest.param(model_type, technique, marks=slow, id=f"{model_type}, {technique}, cpu")
            slow = [] if (model_type, technique) == ("gemma4", "fp16-true") else [pytest.mark.slow]
            yield pytest.param(model_type, technique, marks=[pytest.mark.gpu, *slow], id=f"{model_type}, {technique}")


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """base("gemma4") is transformers' tiny model of that type, and the tiny recipe for its files."""

    @functools.cache
    def write(model_type):
        model = lifelike_model(model_type)
        return model, tiny("language").replace(model=save(model, tmp_path_factory.mktemp(model_type)))

    return write


def adapter_gradients(plain_gradients, adapters):
    """Return what a new LoRA of scale 1 must get. B is zero, so A gets nothing, and B gets the weight's times A'."""
    expected = {}
    for name, down in adapters.items():
        if name.endswith(DOWN):
            of_weight = plain_gradients[name.replace(DOWN, "weight")].view(-1, down.shape[1])
            expected[name] = torch.zeros(down.numel())
            expected[name.replace(DOWN, UP)] = (of_weight @ down.T).flatten()
    return expected


@pytest.mark.parametrize(("model_type", "technique"), list(cases()))
def test_loss_and_gradients_are_those_of_transformers(base, monkeypatch, model_type, technique):
    monkeypatch.setattr(delta_rule, "CHUNK_TOKENS", 8)
    changes, tolerance = TECHNIQUES[technique]
    model, recipe = base(model_type)
    step = first_step(recipe, **changes)
    plain_loss, expected = plain_step(model, step.examples)
    if "lora" in changes:
        expected = adapter_gradients(expected, step.start)
    if "train" not in changes:
        assert step.gradients.keys() == expected.keys()  # Every parameter that text reaches, and none of the towers.
    assert step.loss == pytest.approx(plain_loss, rel=tolerance / 10)
    assert gradient_error(step.gradients, expected) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gemma4_text"])
def test_a_text_model_without_its_towers_trains_too(base, model_type):
    model, recipe = base(model_type)
    step = first_step(recipe)
    assert gradient_error(step.gradients, plain_step(model, step.examples)[1]) < 1e-4


# fp16.


@torch.no_grad()
def with_large_products(model):
    mlp = model.get_decoder().layers[1].mlp
    mlp.gate_proj.weight.mul_(3000)
    mlp.up_proj.weight.mul_(3000)
    mlp.down_proj.weight.mul_(30)


@torch.no_grad()
def with_tiny_linear_attention(model):
    """The norm after the delta rule then amplifies its output, and the gate that output's gradient."""
    layer = model.get_decoder().layers[1].linear_attn
    layer.conv1d.weight[-layer.value_dim :].mul_(1e-3)
    layer.in_proj_z.weight.mul_(3000)
    layer.out_proj.weight.mul_(0.1)


@pytest.mark.parametrize(
    ("model_type", "make_overflow", "precision"),
    [
        ("gemma4", with_large_products, "fp16-true"),
        ("qwen3_5", with_tiny_linear_attention, "fp16-mixed"),
        pytest.param("gemma4", with_large_products, "fp16-mixed", marks=[pytest.mark.slow, pytest.mark.gpu]),
        pytest.param("qwen3_5", with_tiny_linear_attention, "fp16-mixed", marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
)
def test_fp16_stays_near_fp32_where_transformers_overflows(tiny, tmp_path, model_type, make_overflow, precision):
    model = lifelike_model(model_type)
    make_overflow(model)
    step = first_step(tiny("language").replace(model=save(model, tmp_path)), precision=precision)
    plain_loss, expected = plain_step(model, step.examples)
    assert not step.skipped and step.loss == pytest.approx(plain_loss, rel=1e-3)
    assert gradient_error(step.gradients, expected) < 0.02

    if precision == "fp16-true":
        model.half()
    with torch.autocast("cpu", torch.float16, enabled=precision == "fp16-mixed"):
        _, of_plain_fp16 = plain_step(model, step.examples, LossScale.START)
    assert not all(gradient.isfinite().all() for gradient in of_plain_fp16.values())


def test_an_abandoned_pass_of_gemma_4_gives_back_its_shared_keys():
    network = Architecture("tiny", CONFIGS["gemma4_text"] | {"model_type": "gemma4_text"}).build()
    decoder = network.get_decoder()
    values = []
    decoder.layers[1].self_attn.v_norm.register_forward_hook(
        lambda _, inputs, output: values.append(weakref.ref(output.untyped_storage()))
    )
    checkpoint_modules(decoder.layers, ExitStack())
    output = decoder(input_ids=torch.ones(1, 5, dtype=torch.long), use_cache=False)
    assert values[0]() is not None
    del output
    network.get_input_embeddings().weight_for_head = None
    gc.collect()
    assert values[0]() is None


def test_gemma_4s_plain_text_starts_with_bos_though_its_tokenizer_adds_none():
    tokenizer = byte_tokenizer("<eos>", "<bos>")
    tokenizer.bos_token = "<bos>"
    assert leading_ids(tokenizer) == []
    tokenizer.add_tokens(["<|turn>"], special_tokens=True)
    assert leading_ids(tokenizer) == [tokenizer.bos_token_id] != tokenizer("a").input_ids


# Towers, and the export.


def test_the_towers_take_no_memory_and_cannot_be_trained(base):
    _, recipe = base("mistral3")
    held_bytes = {}

    def count(trainer):
        held_bytes.update({name: one.untyped_storage().nbytes() for name, one in trainer.model.named_parameters()})

    step = first_step(recipe, before=count)
    towers = held_bytes.keys() - step.start.keys()
    assert {name.split(".")[1] for name in towers} == {"vision_tower", "multi_modal_projector"}
    assert max(held_bytes[name] for name in towers) == 4  # One shared placeholder.
    with pytest.raises(InputError, match="matches no parameter that can be trained"):
        first_step(recipe, train="*.vision_tower.*")


def release(model, folder):
    """Save a model as its makers do: with a processor's file, and with a tensor that transformers does not load."""
    save(model, folder)
    drafting = {"mtp.fc.weight": torch.full((4, 4), 7.0)}
    save_file(load_file(folder / "model.safetensors") | drafting, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"size": 7}')
    return folder


@pytest.mark.parametrize(
    ("model_type", "precision", "loaded_in"),
    [
        ("qwen3_5", "fp16-true", torch.float16),
        pytest.param("gemma4", "fp16-true", torch.float32, marks=pytest.mark.slow),
        pytest.param("mistral3", "fp32", torch.float32, marks=pytest.mark.slow),
    ],
)
def test_the_export_is_the_whole_released_model(tiny, tmp_path, model_type, precision, loaded_in):
    released = lifelike_model(model_type).bfloat16()
    options = {"sample_prompts": ["What is 1 + 1?"], "sample_tokens": 3}
    recipe = tiny("language").replace(model=release(released, tmp_path / "base"), replay=0, options=options)
    each_rank.train(recipe, {"steps": 1, "precision": precision}, tmp_path / "run")
    export = tmp_path / "run/model"

    exported, loading = AutoModelForImageTextToText.from_pretrained(export, output_loading_info=True)
    assert type(exported) is type(released) and exported.dtype == loaded_in
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    before = released.state_dict()
    changed = {name for name, one in exported.state_dict().items() if not torch.equal(one, before[name].to(one.dtype))}
    assert changed and all(name.startswith(("model.language_model.", "lm_head.")) for name in changed)
    assert load_file(export / "model.safetensors")["mtp.fc.weight"].eq(7).all()
    assert json.loads((export / "preprocessor_config.json").read_text()) == {"size": 7}

    ask = pipeline("text-generation", str(export), dtype=torch.float32)
    (reply,) = ask([{"role": "user", "content": "What is 1 + 1?"}], do_sample=False, max_new_tokens=3)
    (sample,) = History(tmp_path / "run/events.jsonl").refresh().samples[1]
    assert sample["text"].removesuffix(" …").strip() == reply["generated_text"][-1]["content"].strip()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_peft_loads_the_adapter_onto_the_whole_model(base, tmp_path, model_type):
    peft = pytest.importorskip("peft")
    _, recipe = base(model_type)
    each_rank.train(recipe.replace(replay=0), {"steps": 1, "lora": 2, "lr": 0.01, "sample_share": 0}, tmp_path)
    ids = torch.arange(1, 20)[None]
    whole = AutoModelForImageTextToText.from_pretrained(recipe.model)
    before = whole(ids).logits
    adapted = peft.PeftModel.from_pretrained(whole, tmp_path / "lora")(ids).logits
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "model")(ids).logits
    assert (adapted - merged).norm() < 0.01 * (adapted - before).norm()


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4", "lfm2"])
def test_a_planned_run_follows_its_forecast_and_samples(base, train_here, model_type):
    gc.collect()  # Or an earlier test's garbage counts as held, and is freed before the peak.
    held_bytes = torch.cuda.memory_allocated()
    run = train_here(base(model_type)[1].replace(steps=2, replay=0, options={"sample_tokens": 3}))
    assert run.status == "finished" and run.after["loss"] < run.before["loss"] and run.history.samples[2]
    if simulated_gpu.is_installed():  # A real GPU's workspaces dwarf a tiny model.
        forecast_bytes = max(size for phase, size in run.forecast.phases.items() if phase != "sampling")
        assert 0.9 < (run.peak_bytes - held_bytes) / forecast_bytes < 1.03  # Two steps need not meet the worst batch.


# What is refused, and the catalog.


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "qwen3_5_moe"}, "mixture of experts"),
        ({"model_type": "lfm2_moe"}, "mixture of experts"),
        ({"model_type": "gemma4", "text_config": {"enable_moe_block": True, "num_experts": 128}}, "mixture of experts"),
        ({"model_type": "mistral3", "quantization_config": {"quant_method": "fp8"}}, "-BF16"),
    ],
)
def test_their_relatives_are_refused_from_the_config(config, reason):
    with pytest.raises(InputError, match=reason):
        Architecture("relative", config)


def test_a_head_that_only_the_text_config_unties_is_untied():
    stated = CONFIGS["mistral3"] | {"model_type": "mistral3"}
    stated["text_config"] = stated["text_config"] | {"tie_word_embeddings": False}
    network = Architecture("ministral", stated).skeleton
    assert network.lm_head.weight is not network.get_input_embeddings().weight


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_the_catalogs_config_has_the_released_count_of_parameters(name):
    skeleton = load_family(Recipe(name)).model.architecture.skeleton
    assert skeleton.num_parameters() == catalog.models()[name][1].parameters


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-9b", "gemma-4-e4b"])
def test_every_language_parameter_fits_a_free_colab_with_nothing_on_disk(name):
    """In a fresh worker, because the forecast counts the RAM that its own process holds."""
    client.forecaster.close()
    estimate = nbmem.estimate(Recipe(name, options={"max_tokens": 2048}), hardware="t4")
    assert estimate.fits and estimate.recipe.offload != "disk" and estimate.recipe.precision == "fp16-true"
