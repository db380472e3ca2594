"""Language models against transformers and plain PyTorch, and their exports in transformers."""

import json
import random
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

import nbmem
import nbmem.models.language
from nbmem import InputError, Recipe, hardware
from nbmem.api import client
from nbmem.forecast.trace import Tracer
from nbmem.memory.device import Device
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language import head
from nbmem.models.language.architecture import Architecture
from nbmem.models.language.supervised_task import SEQUENCE_OVERHEAD_BYTES
from nbmem.training.loop import open_trainer
from nbmem.training.weights import build_empty
from nbmem.ui.controls import Still
from nbmem.ui.live import LiveView
from nbmem.worker.doctor import plain_plan
from tests.ui.screen import Screen

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": 270, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
GEMMA = GROUPED | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "gemma3_text": GEMMA | {"final_logit_softcapping": 2.0},
    "mistral": GROUPED | {"sliding_window": 9},
    "phi": {},
    "phi3": {"num_key_value_heads": 2},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
WITH_REFERENCE = (
    "smollm2-",
    "qwen3-0",
    "qwen3-1",
    "qwen3-4",
    "qwen3-8",
    "llama-",
)  # Their released configs are in ../shared.
RELEASES = [model.name for model in catalog.families()["language"].models if model.name.startswith(WITH_REFERENCE)]


@pytest.fixture
def recipe_for(tiny, tmp_path):
    """Give a function that returns the tiny recipe, with its tokenizer and data, for another model."""

    def save(model):
        shutil.copytree(tiny("language").model, tmp_path / "base")
        model.save_pretrained(tmp_path / "base")
        return tiny("language").replace(model=tmp_path / "base")

    return save


def build(kind):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind]))


def first_step(recipe, **changes):
    """Take one step on all the data. Return its examples, its rows' count, its loss and the gradients."""
    plan = plain_plan(recipe, **{"clipping": "off", "max_grad_norm": "auto"} | changes)
    family = load_family(plan.recipe)
    examples = Dataset.read(plan.recipe).preprocessed(family).training
    (rows,) = family.task.batches(examples, len(examples), random.Random(0))
    with open_trainer(family, plan, Device(hardware.this_cpu()), rows, lambda *_: None) as trainer:
        loss = trainer.train_step(1, trainer.collator.for_training(rows, seed=0), 0.0).item()
        state = {name: trainer.engine.get(tensor) for name, tensor in trainer.engine.state()[0].items()}
        # After one step, AdamW's mean is a tenth of the gradient.
        return (
            examples,
            len(rows),
            loss,
            {name: 10 * state[f"{name}/mean"].flatten() for name in trainer.engine.trained()},
        )


def plain_step(model, examples):
    """Return the loss and the gradients of one example at a time, so with no padding and no mask."""
    count = sum(one.trained_tokens for one in examples)
    total = 0.0
    for one in examples:
        ids = torch.tensor([one.ids.tolist()])
        labels = ids.where(torch.from_numpy(one.is_trained), -100)
        loss = model(ids, labels=labels).loss * one.trained_tokens / count
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad.flatten() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(
    "changes",
    [{}, {"pack": True, "micro_batch_size": 2, "step_in_backward": True, "checkpointing": "deep", "offload": "cpu"}],
    ids=["padded", "packed and lean"],
)
def test_loss_and_gradients_are_those_of_plain_pytorch(recipe_for, monkeypatch, kind, changes):
    monkeypatch.setattr(head, "CHUNK_ELEMENTS", 1)
    model, changes = build(kind), dict(changes)
    options = {"pack": changes.pop("pack", False), "max_tokens": 128}
    examples, rows, loss, gradients = first_step(recipe_for(model).replace(options=options), **changes)
    plain_loss, plain_gradients = plain_step(model, examples)
    assert loss == pytest.approx(plain_loss, rel=1e-5) and rows == len(examples)
    torch.testing.assert_close(gradients, plain_gradients, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_grouped_queries_keep_the_efficient_kernel_on_a_t4(recipe_for, kind, pack):
    plan = plain_plan(recipe_for(build(kind)).replace(options={"pack": pack}), precision="fp16-true")
    family = load_family(plan.recipe)
    trace = Tracer(family, Dataset.read(plan.recipe).preprocessed(family), hardware.find("t4")).whole(plan)
    assert not trace.quadratic_attention


def test_the_loss_never_holds_the_whole_logits(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_ELEMENTS", 2**16)
    layer, labels = head.Head(16, 8192, bias=False), torch.randint(8192, (256,))
    with nbmem.track() as memory:
        layer(torch.randn(256, 16, requires_grad=True), labels).sum().backward()
    assert layer.weight.grad.any() and memory.peak_bytes < 256 * 8192 * 4 / 3


def test_gemmas_stream_passes_fp16s_range_and_still_trains(recipe_for):
    model = build("gemma3_text")
    model.model.layers[0].post_attention_layernorm.weight.data.fill_(60_000)
    examples, _, loss, gradients = first_step(recipe_for(model), precision="fp16-true")
    assert loss == pytest.approx(plain_step(model, examples)[0], rel=0.01)
    assert all(one.isfinite().all() for one in gradients.values()) and gradients["model.norm.weight"].any()
    assert not model.half()(torch.ones(1, 3).long()).logits.isfinite().all()


def test_the_text_model_of_a_gemma_that_sees_is_loaded_and_exported_alone(recipe_for, train_here):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA, vision_config=vision, mm_tokens_per_image=4)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    run = train_here(recipe_for(whole).replace(steps=1, lr=1e-9))
    exported, loading = AutoModelForCausalLM.from_pretrained(run.model, output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(exported.model.state_dict(), whole.model.language_model.state_dict())


@pytest.fixture
def taught(tiny, train_here, tmp_path):
    rows = [{"prompt": "Cat?", "answer": "It purrs, and it sleeps all day."}, {"prompt": "Dog?", "answer": "Woof."}]
    file = tmp_path / "pets.json"
    file.write_text(json.dumps(rows))
    data = {"data": file, "validation_data": file, "options": {"sample_prompts": ["Cat?", "Dog?"], "sample_tokens": 40}}
    lean = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "sample_share": 1}
    return train_here(tiny("language").replace(batch_size=2, steps=80, lr=5e-3, **data | lean)), rows


def test_the_export_answers_and_stops_as_the_samples_and_the_chat_box_do(taught):
    run, rows = taught
    answers = [row["answer"] for row in rows]
    before, after = ([one["text"] for one in run.history.samples[step]] for step in (0, 80))
    assert before != after == answers
    assert "lm_head.weight" not in load_file(run.model / "model.safetensors")
    ask = pipeline("text-generation", str(run.model))
    assert ask.model.lm_head.weight is ask.model.model.embed_tokens.weight
    for row in rows:
        (reply,) = ask([{"role": "user", "content": row["prompt"]}], do_sample=False)
        assert reply["generated_text"][-1]["content"] == row["answer"]

    view = LiveView(run, run._sample, run._chat, Still())
    view.refresh()
    screen = Screen(view.widget)
    for label, text in (("Try the model", "Dog?"), ("Send", "<b>Cat?")):
        screen.part("trial").value = text
        screen.press(label)
        while screen.part("trial").value or any(one.disabled for one in screen.buttons()):
            assert screen.text("answer") in ("", "Loading the model…", "Answering…")
            time.sleep(0.05)
    assert screen.text("chat").startswith("You Dog? The model Woof. You <b>Cat? The model")
    run._chat([])


@pytest.mark.parametrize(("lora", "result"), [(None, "model"), (2, "lora")])
def test_a_model_without_a_template_exports_the_one_that_it_learned(recipe_for, train_here, lora, result):
    recipe = recipe_for(build("gpt2"))
    Path(recipe.model, "chat_template.jinja").unlink()
    run = train_here(recipe.replace(steps=1, lora=lora, sample_share=0))
    assert any("has no chat template" in notice for notice in run.history.notices)
    asked = [{"role": "user", "content": "Hi"}]
    prompt = AutoTokenizer.from_pretrained(run.folder / result).apply_chat_template(
        asked, tokenize=False, add_generation_prompt=True
    )
    assert prompt == "### User:\nHi\n\n### Assistant:\n"


def test_a_head_that_differs_from_its_tied_embedding_is_kept(recipe_for, train_here):
    recipe = recipe_for(build("qwen3"))
    file = Path(recipe.model, "model.safetensors")
    head_weight = 0.1 * torch.randn(SIZES["vocab_size"], SIZES["hidden_size"])
    save_file(load_file(file) | {"lm_head.weight": head_weight}, file, {"format": "pt"})
    exported = AutoModelForCausalLM.from_pretrained(train_here(recipe.replace(steps=1, lr=1e-9)).model)
    assert not exported.config.tie_word_embeddings
    torch.testing.assert_close(exported.lm_head.weight, head_weight)
    torch.testing.assert_close(exported.model.embed_tokens.weight, load_file(file)["model.embed_tokens.weight"])


def with_unseen_control_tokens(kind):
    """Make a base that was never tuned to chat: the tokens after its EOS all have the same row."""
    model = build(kind)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[257:] = layer.weight.data[257].clone()
    return model


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"], ids=["own head", "tied, scaled and capped"])
def test_the_rows_that_train_beside_a_lora_get_plain_pytorchs_gradients(recipe_for, monkeypatch, kind):
    monkeypatch.setattr(head, "CHUNK_ELEMENTS", 1)
    model = with_unseen_control_tokens(kind)
    examples, _, _, gradients = first_step(recipe_for(model).replace(lora=2))
    _, plain_gradients = plain_step(model, examples)
    rows = {name: gradient for name, gradient in gradients.items() if name.endswith("lora_rows")}
    assert len(rows) == (1 if model.config.tie_word_embeddings else 2)
    for name, gradient in rows.items():
        whole = plain_gradients[name.replace("lora_rows", "weight")].view(SIZES["vocab_size"], -1)
        torch.testing.assert_close(gradient, whole[257:261].flatten(), rtol=1e-3, atol=1e-6)


def test_a_lora_of_such_a_base_learns_to_stop(recipe_for, train_here):
    base = with_unseen_control_tokens("llama")
    run = train_here(recipe_for(base).replace(lora=8, steps=60, lr=2e-2, sample_share=0))
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    ids = tokenizer("<|user|>What is 1 + 2?<|end|>\n<|assistant|>one and two: 3", return_tensors="pt").input_ids
    chances = AutoModelForCausalLM.from_pretrained(run.model)(ids).logits[0, -1].softmax(-1)
    assert chances[tokenizer.convert_tokens_to_ids("<|end|>")] > 0.5  # A frozen head would share it among 13 rows.


def test_a_base_that_knows_its_control_tokens_gets_a_plain_adapter(tiny):
    _, _, _, gradients = first_step(tiny("language").replace(lora=2))
    assert gradients and all(name.endswith(("lora_A", "lora_B")) for name in gradients)


# The example in docs/architecture.md.
NEW_TASK = '''
from nbmem.data.conversations import Conversation
from nbmem.models.language.supervised_task import SupervisedTask


class FocalTask(SupervisedTask):
    """For answers of one word, weighs down the tokens that the model already gets right."""

    @classmethod
    def suits(cls, examples):
        return all(isinstance(one, Conversation) and " " not in one.turns[-1].text for one in examples)

    def loss(self, model, batch, dtype, rng):
        losses, _ = self.model.token_losses(model, batch)
        return (losses * (1 - (-losses).exp()) ** 2).sum(), losses.new_full((), len(losses))


TASK = FocalTask
'''


def test_a_new_task_is_one_file_and_is_chosen_by_the_data(tiny, tmp_path, monkeypatch, request):
    file = tmp_path / "labels.json"
    file.write_text(json.dumps([{"text": f"Door {number}", "label": "shut"} for number in range(8)]))
    labels = tiny("language").replace(data=file)
    before = [first_step(recipe)[2] for recipe in (labels, tiny("language"))]

    (tmp_path / "focal_task.py").write_text(NEW_TASK)
    monkeypatch.setattr(nbmem.models.language, "__path__", [*nbmem.models.language.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop("nbmem.models.language.focal_task"))
    after = [first_step(recipe)[2] for recipe in (labels, tiny("language"))]
    assert 0.98 * before[0] < after[0] < 0.999 * before[0]  # A random model is right about once in 261 times.
    assert after[1] == before[1]


def test_the_forecast_counts_the_tokens_that_a_run_will_hold(tiny):
    family = load_family(tiny("language"))
    data = Dataset.read(tiny("language"))
    expected_bytes = family.task.preprocessing_bytes(data.training)
    sequences = data.preprocessed(family).training
    assert expected_bytes == sum(sequence.ids.nbytes + SEQUENCE_OVERHEAD_BYTES for sequence in sequences)
    assert family.task.preprocessing_bytes(sequences) == 0


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM.*mixture of experts"),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*other than attention"),
        ({"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": {"AutoConfig": "a.B"}}, "never runs"),
        ({"model_type": "llama", "vocab_size": 9, "quantization_config": {"bits": 4}}, "16-bit model"),
    ],
)
def test_what_cannot_train_is_refused_from_its_config_alone(tmp_path, forecast_here, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "a.py").write_text("raise SystemExit('Remote code ran.')")
    with pytest.raises(InputError, match=reason):
        forecast_here(Recipe(tmp_path, random_weights=True)).advised()


def test_settings_that_a_model_cannot_honour_are_refused(tiny, forecast_here):
    with pytest.raises(InputError, match="past the 256 tokens"):
        forecast_here(tiny("language").replace(options={"max_tokens": 257})).advised()
    with pytest.raises(InputError, match="pack=false"):
        Architecture("bloom", {"model_type": "bloom"}).check_packing()


@pytest.mark.parametrize("name", RELEASES)
def test_the_catalog_states_the_released_architecture(shared, name):
    entry = catalog.models()[name][1]
    released, stated = AutoConfig.from_pretrained(shared / "models/configs" / name), entry.configs["config.json"]
    ours = Architecture(name, stated).config.to_dict()
    keys = stated.keys() - {"rope_theta", "rope_scaling"} | {"rope_parameters", "head_dim"}
    assert {key: ours[key] for key in keys} == {key: released.to_dict()[key] for key in keys}
    assert build_empty(load_family(Recipe(name)).model.network()).num_parameters() == entry.parameters


@pytest.mark.slow
@pytest.mark.parametrize(("name", "offload"), [("qwen3-4b", "off"), ("qwen3-8b", "cpu"), ("llama-3.1-8b", "cpu")])
def test_every_parameter_fits_a_free_colab(name, offload):
    """In a fresh worker, because the forecast counts the RAM that its own process holds."""
    client.forecaster.close()
    estimate = nbmem.estimate(Recipe(name, options={"max_tokens": 2048}), hardware="t4")
    assert estimate.fits and estimate.recipe.offload == offload
