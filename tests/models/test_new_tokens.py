"""The option `new_tokens`: the rows that it adds, and exports that plain transformers and peft load."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nbmem import InputError, hardware
from nbmem.memory import tensor_files, weight_files
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language.new_rows import with_new_rows
from nbmem.models.language.tiny_types import VOCABULARY_ROWS, write_tiny_model
from nbmem.training.loop import open_trainer
from nbmem.worker.doctor import plain_plan


@pytest.fixture
def recipe(tiny, tmp_path):
    rows = [{"prompt": f"<mood> {n}?", "answer": "<glad>" if n % 2 else "<sad>"} for n in range(12)]
    (tmp_path / "moods.json").write_text(json.dumps(rows))
    options = {"new_tokens": "<mood>, <glad>, <sad>"}
    return tiny("language").replace(data=tmp_path / "moods.json", steps=2, replay=0, sample_share=0, options=options)


@pytest.mark.parametrize("lora", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_the_export_has_the_tokens_and_their_trained_rows(recipe, train_here, lora):
    run = train_here(recipe.replace(lora=lora))
    folder = run.folder / ("lora" if lora else "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(recipe.model)
    old_rows = base.get_input_embeddings().weight.detach().clone()
    ids = tokenizer.encode("<mood><glad><sad>")
    assert ids == [len(old_rows) + at for at in range(3)]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<mood><glad><sad>"

    if lora:
        peft = pytest.importorskip("peft")
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    start = old_rows[AutoTokenizer.from_pretrained(recipe.model).encode("<glad>")].mean(0)
    assert 0 < (model.get_input_embeddings().weight[ids[1]] - start).abs().max() < 3 * recipe.lr


@pytest.mark.parametrize(
    ("kind", "count"), [("llama", 3), ("gemma4", 40), pytest.param("qwen3_5", 40, marks=pytest.mark.slow)]
)
def test_spare_rows_are_used_and_every_table_grows_past_them(recipe, tmp_path, kind, count):
    write_tiny_model(tmp_path / "base", kind)
    tokens = [f"<{n}>" for n in range(count - 1)] + ["<glad>"]
    plan = plain_plan(recipe.replace(model=tmp_path / "base", options={"new_tokens": tokens}))
    family = load_family(plan.recipe)
    rows = Dataset.read(plan.recipe).preprocessed(family).training[:4]
    last_id = family.task.processor.tokenizer.convert_tokens_to_ids("<glad>")
    assert family.model.architecture.vocabulary_rows == max(VOCABULARY_ROWS, last_id + 1)
    assert any(last_id in row.ids for row in rows)
    with open_trainer(family, plan, Device(hardware.this_cpu()), rows, lambda *_: None) as trainer:
        batch = trainer.collator.for_training(rows, seed=0)
        assert trainer.train_step(1, batch, 1e-3) > trainer.train_step(2, batch, 1e-3)


def test_a_large_table_grows_a_slice_at_a_time(monkeypatch):
    for module in (tensor_files, weight_files):
        monkeypatch.setattr(module, "SLICE_BYTES", 1)
    table = torch.randn(1000, 2)
    grown = with_new_rows(((table.dtype, table.shape), table.clone), 1300, {999: [0], 1299: [3, 900, 3]})
    expected = torch.cat([table[:999], table[:1], torch.zeros(299, 2), table[[3, 900, 3]].mean(0, keepdim=True)])
    slices = list(weight_files.slices_of(grown))
    assert len(slices) > 2 and torch.equal(torch.cat(slices), expected) and torch.equal(grown[1](), expected)


def test_rows_that_would_stay_frozen_are_a_question(recipe):
    def set_up(train):
        return Dataset.read(recipe).preprocessed(load_family(recipe.replace(train=train)))

    with pytest.raises(InputError, match="which `train=last:1` freezes") as raised:
        set_up("last:1")
    assert all(set_up(choice).training for choice in raised.value.choices)
