"""Models that read pictures, against transformers' own classes and processors."""

import functools
import json

import pytest
import torch
import transformers
from PIL import Image

from nbmem import Recipe, hardware
from nbmem.errors import InputError
from nbmem.forecast.trace import Tracer
from nbmem.memory.device import Device
from nbmem.models import catalog
from nbmem.models.dataset import Dataset, read_sides
from nbmem.models.family import load_family
from nbmem.models.language import tiny_types
from nbmem.models.language.generation import answer_all
from nbmem.models.language.sampler import split_example
from nbmem.models.language.vision import made_up, tiny
from nbmem.models.language.vision.tower import OUTPUT_FORMS
from nbmem.training.build import build_frozen_as_asked
from nbmem.training.loop import open_trainer
from nbmem.ui.preview import preview_html
from nbmem.units import total_bytes
from nbmem.worker import jobs
from nbmem.worker.doctor import plain_plan, take_steps
from tests.techniques.gradients import gradient_error

CATALOG_TYPES = "idefics3", "qwen3_vl", "qwen3_5", "gemma4"
OTHER_TYPES = "llava", "gemma3", "qwen2_5_vl", "qwen2_vl", "paddleocr_vl"
QUICK_TYPES = "idefics3", "qwen3_vl"


def marked(model_types):
    return [one if one in QUICK_TYPES else pytest.param(one, marks=pytest.mark.slow) for one in model_types]


EVERY_TYPE = marked(CATALOG_TYPES + OTHER_TYPES)
LEAN = {"checkpointing": "deep", "step_in_backward": True, "offload": "cpu", "micro_batch_size": 3}


def write_other(folder, model_type):
    """Write a tiny model of a type that the catalog lacks, as its users would save it."""
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    text = tiny_types.CONFIGS["llama"]
    named, settings, written = {}, {}, "<image>"
    if model_type == "llava":
        values = {"text_config": text, "vision_config": tower, "image_token_index": 282}
        square = {"height": 16, "width": 16}
        image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        settings = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    elif model_type != "gemma3":
        rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
        tower = {
            "qwen2_vl": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
            "qwen2_5_vl": {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
            | {"num_heads": 2, "patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
            "paddleocr_vl": tower,
        }[model_type]
        text = text | {"rope_parameters": rope, "head_dim": 16}
        values = {"text_config": text, "vision_config": tower, "image_token_id": 282}
        name = "PaddleOCRVLImageProcessorPil" if model_type == "paddleocr_vl" else "Qwen2VLImageProcessorPil"
        image_processor = getattr(transformers, name)(patch_size=4, min_pixels=64, max_pixels=1024)
        named, written = {"image_token": "<image>"}, "<start><image><end>"
    else:
        values = {"text_config": text | {"head_dim": 16, "sliding_window": 9}, "vision_config": tower}
        values |= {"mm_tokens_per_image": 4, "image_token_index": 282}
        image_processor = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        named = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"}
        settings, written = {"image_seq_length": 4}, "<start>"
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(values)))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if model_type == "gemma3":  # It starts at zero, which would give the tower no gradient.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    if model_type in ("qwen2_5_vl", "paddleocr_vl"):  # Their releases have the text model's settings at the top.
        stated = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stated.pop("text_config") | stated))
    others = ["<start>", "<end>"]
    made_up._tokenizer(config, "<image>", written, others, extra_special_tokens=named).save_pretrained(folder)
    image_processor.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def recipe_of(tmp_path_factory):
    @functools.cache
    def recipe(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        if model_type in CATALOG_TYPES:
            return tiny.write_tiny(folder, model_type)
        return recipe("idefics3").replace(model=write_other(folder, model_type), options={"sample_tokens": 8})

    return recipe


def prepared(recipe):
    family = load_family(recipe)
    return family, Dataset.read(recipe).preprocessed(family)


def messages_of(turns):
    """Return turns as a processor's users write them. Each question of the tiny data begins with its pictures."""
    return [
        {
            "role": turn.role,
            "content": [{"type": "image", "image": file} for file in turn.pictures]
            + [{"type": "text", "text": turn.text.replace("<image>", "")}],
        }
        for turn in turns
    ]


def processed(processor, turns, **settings):
    return processor.apply_chat_template(
        messages_of(turns), tokenize=True, return_dict=True, return_tensors="pt", **settings
    )


@functools.cache
def plain_step(recipe):
    """Return transformers' loss and gradients on the first four rows, which have 1, 2, 1 and 0 pictures."""
    family, data = prepared(recipe)
    processor = family.model.pictures.processor
    model = transformers.AutoModelForImageTextToText.from_pretrained(recipe.model)
    examples = sorted(data.training + data.validation, key=lambda one: one.row)[:4]
    assert [len(one.pictures) for one in examples] == [1, 2, 1, 0]
    total = 0.0
    for example in examples:
        inputs = processed(processor, example.source.turns)
        labels = inputs["input_ids"].clone()
        labels[
            :, : processed(processor, example.source.turns[:1], add_generation_prompt=True)["input_ids"].shape[1]
        ] = -100
        labels[:, -1] = -100  # The newline after the end of the turn.
        loss = model(**inputs, labels=labels, use_cache=False).loss
        loss = loss * example.trained_tokens / sum(one.trained_tokens for one in examples)
        loss.backward()
        total += loss.item()
    gradients = {name: weight.grad.flatten() for name, weight in model.named_parameters() if weight.grad is not None}
    return total, gradients


def first_step(recipe, machine=None, **changes):
    """Return nbmem's loss and gradients on the same rows, and the bytes of the weights that it held."""
    plan = plain_plan(recipe, **{"clipping": "off", "max_grad_norm": "auto"} | changes)
    family, data = prepared(plan.recipe)
    examples = sorted(data.training + data.validation, key=lambda one: one.row)[:4]
    device = Device(machine or hardware.this_cpu())
    with open_trainer(family, plan, device, examples, lambda *_: None) as trainer:
        loss = trainer.train_step(1, trainer.collator.for_training(examples, seed=0), 0.0).item()
        states = trainer.engine.optimizer_state.items()
        # After one step, AdamW's mean is a tenth of the gradient.
        return loss, {name: 10 * trainer.engine.get(state["mean"]) for name, state in states if "mean" in state}


def assert_as_transformers(recipe, tolerance, machine=None, **changes):
    loss, gradients = first_step(recipe, machine, **changes)
    plain_loss, plain_gradients = plain_step(recipe)
    assert loss == pytest.approx(plain_loss, rel=tolerance / 10)
    # LLaVA never uses its tower's last layer.
    gradients = {name: one for name, one in gradients.items() if name in plain_gradients or one.any()}
    if "train" not in changes:
        # Gemma 4's table has an update of its own, with no mean, which test_language_types.py checks.
        assert gradients.keys() == plain_gradients.keys() - {"model.language_model.embed_tokens_per_layer.weight"}
    assert gradient_error(gradients, plain_gradients) < tolerance
    of_pictures = {
        name: one for name, one in gradients.items() if "language_model" not in name and "text_model" not in name
    }
    of_pictures.pop("lm_head.weight", None)
    assert not of_pictures or gradient_error(of_pictures, plain_gradients) < tolerance


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_the_leanest_step_gives_transformers_loss_and_gradients(recipe_of, model_type):
    """Its second micro-batch has no picture."""
    assert_as_transformers(recipe_of(model_type), 1e-4, **LEAN)


@pytest.mark.parametrize("model_type", marked(one for one in CATALOG_TYPES + OTHER_TYPES if one in OUTPUT_FORMS))
def test_a_cached_tower_gives_them_too_and_never_runs_again(recipe_of, monkeypatch, model_type):
    recipe = recipe_of(model_type)
    assert_as_transformers(recipe, 1e-4, train="language", encoders="cache")
    monkeypatch.setattr("nbmem.models.language.vision.tower.run_alone", None)
    first_step(recipe, train="language", encoders="cache")


TECHNIQUES = {
    "plain": ({}, 1e-4),
    "checkpointing": ({"checkpointing": "blocks"}, 1e-4),
    "some blocks": ({"checkpointing": 0.4}, 1e-4),
    "accumulation": ({"micro_batch_size": 1}, 1e-4),
    "offload to disk": ({"offload": "disk", "step_in_backward": True}, 1e-4),
    "vision": ({"train": "vision"}, 1e-4),
    "projector": ({"train": "projector"}, 1e-4),
    "fp16-mixed": ({"precision": "fp16-mixed"}, 0.02),
    "fp16-true, lean": ({"precision": "fp16-true", **LEAN}, 0.02),
    "fp16-true, cached": ({"precision": "fp16-true", "train": "language", "encoders": "cache"}, 0.02),
    "int12": ({"precision": "int12", "step_in_backward": True}, 0.05),
    "int8": ({"precision": "fp16-true", "train": "last:1", "frozen_precision": "int8"}, 0.15),
}


@pytest.mark.slow
@pytest.mark.parametrize("technique", TECHNIQUES)
@pytest.mark.parametrize("model_type", CATALOG_TYPES)
@pytest.mark.parametrize("machine", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_technique_gives_transformers_loss_and_gradients(recipe_of, machine, model_type, technique):
    changes, tolerance = TECHNIQUES[technique]
    assert_as_transformers(recipe_of(model_type), tolerance, machine == "gpu" and hardware.find("here"), **changes)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", CATALOG_TYPES)
@pytest.mark.parametrize("changes", [{"lora": 2, "frozen_precision": "nf4"}, {"optimizer": "adafactor"}], ids=str)
@pytest.mark.parametrize("machine", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_adapters_and_other_optimizers_lower_the_loss(recipe_of, machine, model_type, changes):
    plan = plain_plan(recipe_of(model_type), precision="fp16-true", **LEAN, **changes)
    losses, _ = take_steps(plan, hardware.find("here") if machine == "gpu" else hardware.this_cpu())
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_the_three_parts_divide_the_model(recipe_of, model_type):
    family, _ = prepared(recipe_of(model_type))

    def trained(train):
        model = build_frozen_as_asked(family, recipe_of(model_type).replace(train=train))
        return {name for name, weight in model.named_parameters() if weight.requires_grad}

    parts = [trained(part) for part in ("language", "vision", "projector")]
    assert all(parts) and sum(map(len, parts)) == len(trained("all")) == len(set().union(*parts))
    assert not any("audio" in name for name in trained("all"))


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_answers_in_a_batch_are_transformers_own_with_the_tower_loaded_or_not(recipe_of, model_type):
    recipe = recipe_of(model_type)
    family, data = prepared(recipe)
    requests = [split_example(one, 6)[0] for one in sorted(data.training, key=lambda one: one.picture_count)[::4]]
    model = transformers.AutoModelForImageTextToText.from_pretrained(recipe.model)
    processor = family.model.pictures.processor
    expected = []
    for request in requests:
        inputs = processed(processor, request.turns, add_generation_prompt=True)
        written = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(processor.tokenizer.decode(written))
    cached = [{"train": "language", "encoders": "cache"}] if family.model.output_form else []
    for changes in ({}, *cached):
        plan = plain_plan(recipe, **changes)
        with (
            open_trainer(family, plan, Device(hardware.this_cpu()), [], lambda *_: None) as trainer,
            trainer.evaluating(),
        ):
            assert [answer.text for answer in answer_all(trainer, family.task.processor, requests)] == expected


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_the_dry_run_bounds_the_real_peak(recipe_of, model_type):
    """Every row of the dry run has the largest row's pictures, and here so does every real one."""
    plan = plain_plan(recipe_of(model_type), checkpointing="blocks")
    family, data = prepared(plan.recipe)
    traced = Tracer(family, data, hardware.this_cpu()).whole(plan)
    largest = [max(data.training + data.validation, key=lambda one: one.tokens)] * 4
    device = Device(hardware.this_cpu())
    with open_trainer(family, plan, device, largest, lambda *_: None) as trainer:
        trainer.train_step(1, trainer.collator.for_training(largest, seed=0), 0.0)
        assert total_bytes(traced.peaks["training"]) == pytest.approx(total_bytes(device.meter.peak()), rel=0.1)


@pytest.mark.parametrize("model_type", QUICK_TYPES)
def test_image_size_bounds_a_pictures_tokens(recipe_of, model_type):
    def most_tokens(image_size):
        pictures = load_family(recipe_of(model_type).replace(options={"image_size": image_size})).model.pictures
        return max(pictures.tokens(size).replaced for size in ((400, 400), (200, 700), (20, 20)))

    assert (most_tokens(16), most_tokens(32)) == {"idefics3": (4, 20), "qwen3_vl": (4, 16)}[model_type]


def test_a_row_that_is_too_long_is_skipped_and_never_cut(recipe_of):
    recipe = recipe_of("idefics3")
    family, data = prepared(recipe.replace(options={**recipe.options, "max_tokens": 64}))
    assert data.skipped and all("raise `max_tokens=64`" in one.reason for one in data.skipped)
    for example in data.training:
        is_picture = example.ids == family.model.pictures.token_id
        assert is_picture.sum() == sum(family.model.pictures.tokens(size).replaced for size in example.sizes)
        assert not (is_picture & example.is_trained).any()


def test_a_typed_picture_token_is_text(recipe_of, tmp_path):
    Image.new("RGB", (16, 16)).save(tmp_path / "page.png")
    (tmp_path / "page.txt").write_text("<svg><image></svg>")
    family, data = prepared(recipe_of("idefics3").replace(data=tmp_path))
    (example,) = data.training
    assert (example.ids == family.model.pictures.token_id).sum() == 20 and "<svg><image></svg>" in example.decoded()


def test_the_preview_shows_each_picture_and_counts_its_tokens(recipe_of):
    assert "<img" in preview_html(*read_sides(recipe_of("idefics3")))  # Before any tokenizer is there.
    from nbmem.data.examples import Listing

    page = preview_html(Listing.from_dict(jobs.tokenized(recipe_of("idefics3"))[0]), None)
    assert "<img" in page and "&lt;image&gt;×4" in page and "A picture takes" in page


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("idefics3", {"options": {"pack": True}}, "`pack` cannot join"),
        ("idefics3", {"data": "text", "options": {"image_size": 64}}, "the data has no pictures"),
        ("llava", {"options": {"image_size": 64}}, "`image_size` would have no effect"),
        ("gemma4", {"options": {"image_size": 64}}, "`image_size=101`"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(recipe_of, tiny_text, model_type, changes, message):
    if "data" in changes:
        changes = changes | {"data": tiny_text}
    with pytest.raises(InputError, match=message):
        prepared(recipe_of(model_type).replace(**changes))


@pytest.fixture
def tiny_text(tmp_path):
    (tmp_path / "text.csv").write_text("question,answer\na,b\nc,d\n")
    return tmp_path / "text.csv"


def test_a_model_without_a_processor_is_refused_by_name(recipe_of, tmp_path):
    recipe = recipe_of("idefics3").replace(model=tiny_types.write_tiny_model(tmp_path, "mistral3"), options={})
    with pytest.raises(InputError, match=r"\(Mistral3ForConditionalGeneration\) on pictures: it has no preprocessor"):
        prepared(recipe)


def test_a_run_exports_a_model_that_answers_alike_in_transformers(recipe_of, train_here):
    recipe = recipe_of("idefics3").replace(train="language,projector", encoders="cache", steps=6, lr=3e-3)
    run = train_here(recipe)
    picture = f"{recipe.data}/0-0.png"
    (sample,) = jobs.sample(run.folder, [picture], hardware.this_cpu())
    assert list(sample["pictures"]) == [picture] and sample["input"] == "[0-0.png] Which colours?"

    processor = transformers.AutoProcessor.from_pretrained(run.model)
    assert processor.image_processor.size["longest_edge"] == 32
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "Which colours?"}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(run.model)
    written = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert sample["text"].startswith(processor.decode(written, skip_special_tokens=True))


@pytest.mark.parametrize("name", ["smolvlm-256m", "qwen3-vl-2b", "qwen3-vl-4b"])
def test_the_catalogs_configs_have_the_released_number_of_parameters(name):
    skeleton = load_family(Recipe(name, random_weights=True)).model.architecture.skeleton
    assert skeleton.num_parameters() == catalog.models()[name][1].parameters


@pytest.mark.slow
def test_predict_and_evaluate_see_the_pictures(recipe_of, train_here, tmp_path):
    recipe = recipe_of("qwen3_vl").replace(steps=40, lr=3e-3)
    recipe = recipe.replace(validation_data=recipe.data)
    run = train_here(recipe)
    evaluation = run.evaluate()
    assert "<img" in evaluation._repr_html_()
    rows = jobs.JOBS["predict"](run.folder, str(recipe.data), str(tmp_path / "out.jsonl"), hardware.this_cpu())["rows"]
    assert [row["prediction"][:3] for row in rows] == [answer["after"][:3] for answer in evaluation.answers]
    # The question is the same for both colours, so only the picture can tell them apart.
    assert {row["prediction"][:2] for row in rows if row["answer"] == "red"} == {"re"}
    assert "bl" in {row["prediction"][:2] for row in rows if row["answer"] == "blue"}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4", "gemma3", "qwen2_5_vl"])
def test_an_export_is_the_trained_model_with_its_size(recipe_of, train_here, model_type):
    recipe = recipe_of(model_type).replace(steps=2, sample_share=0)
    if model_type == "qwen2_5_vl":  # Its file states the size in the older way.
        recipe = recipe.replace(options={"image_size": 24})
    run = train_here(recipe)
    exported = recipe.replace(model=run.model, options={})
    assert plain_step(exported)[0] != plain_step(recipe)[0]
    assert_as_transformers(exported, 1e-4)
    tokens = [load_family(one).model.pictures.tokens((40, 40)) for one in (recipe, exported)]
    assert tokens[0] == tokens[1]


@pytest.mark.slow
@pytest.mark.gpu
def test_a_default_run_on_a_gpu_samples_with_its_pictures(recipe_of, train_here):
    run = train_here(recipe_of("qwen3_vl").replace(steps=3, replay="auto", train="language", encoders="cache"))
    assert run.status == "finished"
    assert any(sample["pictures"] for sample in run.history.samples[3])


def test_the_projector_alone_trains_through_a_batch_without_pictures(recipe_of, train_here):
    recipe = recipe_of("idefics3").replace(train="projector", batch_size=1, steps="auto", epochs=1, sample_share=0)
    assert not all(len(example.files) > 1 for example in Dataset.read(recipe).training)
    assert train_here(recipe).status == "finished"


def test_new_tokens_train_with_the_language_model_and_a_merge_keeps_the_size(recipe_of, train_here, tmp_path):
    base = recipe_of("idefics3")
    options = {**base.options, "new_tokens": ["<total>"], "image_size": 48}
    run = train_here(base.replace(train="language", options=options, steps=1, sample_share=0))
    trained = jobs.export(
        run.folder, str(tmp_path / "t.safetensors"), "result", "trained", hardware=hardware.this_cpu()
    )
    merged = jobs.merge(Recipe(base.model), trained, str(tmp_path / "merged"), "model")
    sizes = [transformers.AutoProcessor.from_pretrained(one).image_processor.size for one in (merged, run.model)]
    assert sizes[0] == sizes[1] != transformers.AutoProcessor.from_pretrained(base.model).image_processor.size


@pytest.mark.slow
def test_every_parameter_of_qwen3_vl_4b_fits_a_free_colab_with_nothing_on_disk(forecast_here):
    estimate = forecast_here(Recipe("qwen3-vl-4b", options={"image_size": 1024}), "t4").estimate
    assert estimate.fits and estimate.recipe.offload != "disk"
    assert estimate.trainable_parameters == catalog.models()["qwen3-vl-4b"][1].parameters
