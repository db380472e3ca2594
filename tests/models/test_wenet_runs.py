"""WeNet under the techniques, and whole runs."""

import shutil

import pytest
import soundfile
import torch
import yaml

from nbmem import InputError, hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.wenet.config import read_config
from nbmem.models.wenet.features import fbank
from nbmem.models.wenet.network import Network
from nbmem.models.wenet.spec import CONFORMER, U2PP
from nbmem.models.wenet.tiny import shrink, write_tiny
from nbmem.run_plan import Plan
from nbmem.training.loop import open_trainer
from nbmem.worker import jobs

TRANSFORMER = CONFORMER | {"encoder": "transformer", "encoder_conf": {"dropout_rate": 0.1}}
KINDS = {"conformer": CONFORMER, "u2pp": U2PP, "transformer": TRANSFORMER}
PLAIN = {"precision": "fp32", "optimizer": "adamw", "step_in_backward": False, "micro_batch_size": 4, "steps": 2}
TECHNIQUES = {
    "plain": {},
    "deep, step in backward": {"checkpointing": "deep", "step_in_backward": True, "optimizer": "adafactor"},
    "fp16-true, 8-bit": {"precision": "fp16-true", "optimizer": "adamw-8bit", "checkpointing": 0.5},
    "bf16-mixed, micro-batches": {"precision": "bf16-mixed", "micro_batch_size": 2, "checkpointing": "blocks"},
    "nf4": {"train": "attention", "frozen_precision": "nf4"},
}


def tiny_with_dropout(folder, kind):
    torch.manual_seed(0)
    train_yaml = shrink(KINDS[kind])
    for section in (train_yaml["encoder_conf"], train_yaml["decoder_conf"]):
        section |= {key: 0.2 for key in section if key.endswith("dropout_rate")}
    return write_tiny(folder, train_yaml).replace(**PLAIN)


def trainer_for(recipe, offload_bytes=0, **settings):
    decided = {"checkpointing": "off", "clipping": "off", "offload": "off", "encoders": "resident"}
    recipe = recipe.replace(**decided | settings)
    family = load_family(recipe)
    examples = Dataset.read(recipe).preprocessed(family).training[:4]
    plan = Plan(recipe, offload_bytes)
    return open_trainer(family, plan, Device(hardware.this_cpu()), examples, lambda *_: None), examples


def state_of(folder):
    return torch.load(folder / "final.pt")


@pytest.mark.parametrize("kind", KINDS)
def test_checkpointing_changes_no_gradient_and_no_batch_statistic(tmp_path, kind):
    recipe = tiny_with_dropout(tmp_path, kind)

    def gradients_and_buffers(checkpointing):
        opened, examples = trainer_for(recipe, checkpointing=checkpointing)
        with opened as trainer:
            torch.manual_seed(0)
            with trainer.engine.forward_pass():
                loss, _ = trainer.loss(trainer.batch(examples))
            names, weights = zip(*trainer.model.named_parameters(), strict=True)
            gradients = torch.autograd.grad(loss, weights)
            buffers = {name: buffer.clone() for name, buffer in trainer.model.named_buffers()}
            return dict(zip(names, gradients, strict=True)) | buffers

    plain = gradients_and_buffers("off")
    for checkpointing in (0.5, "blocks", "deep"):
        torch.testing.assert_close(gradients_and_buffers(checkpointing), plain, rtol=0, atol=0)
    assert [int(count) for name, count in plain.items() if "tracked" in name] == ([1] if kind == "conformer" else [])


@pytest.mark.slow
@pytest.mark.parametrize("technique", [*TECHNIQUES, "offload"])
@pytest.mark.parametrize(("ctc_weight", "idle", "busy"), [(0, "ctc.", "decoder."), (1, "decoder.", "encoder.")])
def test_one_head_alone_trains_under_every_technique(tmp_path, ctc_weight, idle, busy, technique):
    recipe = tiny_with_dropout(tmp_path, "conformer").replace(options={"ctc_weight": ctc_weight})
    settings = TECHNIQUES.get(technique, {"offload": "disk", "checkpointing": "blocks", "offload_bytes": 10**9})
    opened, examples = trainer_for(recipe, **settings)
    with opened as trainer:
        batch = trainer.collator.for_validation(examples)
        before = trainer.validate(examples, scored=True, progress=lambda *_: None).scores["loss"]
        for step in range(1, 9 if "fp16" in technique else 4):  # Under fp16 the loss scale must settle first.
            assert trainer.train_step(step, batch, lr=2e-3).isfinite()
        assert trainer.validate(examples, scored=False, progress=lambda *_: None).scores["loss"] < before
        trained = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    assert any(name.startswith(busy) for name in trained)
    assert not any(name.startswith(idle) for name in trained)


def test_the_export_scripts_alike_with_and_without_checkpointing(tmp_path, train_here):
    recipe = tiny_with_dropout(tmp_path, "conformer")
    inputs, outputs = (10 + torch.randn(2, 40, 80), torch.tensor([40, 31])), []
    for checkpointing in ("off", "blocks"):
        exported = train_here(recipe.replace(checkpointing=checkpointing)).model
        assert {file.stem for file in exported.iterdir()} == {"final", "global_cmvn", "train", "units", "nbmem"}
        model = load_family(recipe.replace(model=exported)).model.network().build().eval()
        model.load_state_dict(state_of(exported))
        assert model.encoder.encoders[0].conv_module.norm.num_batches_tracked == recipe.steps
        outputs.append(torch.jit.script(model)(*inputs))
        torch.testing.assert_close(outputs[-1], model(*inputs))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_a_frozen_encoder_is_exported_as_it_came_even_from_an_old_checkpoint(tmp_path, train_here):
    recipe, original = tiny_with_dropout(tmp_path, "conformer"), state_of(tmp_path / "model")
    torch.save({name: one for name, one in original.items() if not name.endswith(".pe")}, tmp_path / "model/final.pt")
    exported = state_of(train_here(recipe.replace(train="decoder")).model)
    changed = {name.partition(".")[0] for name in original if not torch.equal(original[name], exported[name])}
    assert changed == {"decoder", "ctc"}


def test_a_run_from_scratch_keeps_its_units_when_the_data_is_gone(tmp_path, train_here):
    run = train_here(tiny_with_dropout(tmp_path, "transformer").replace(random_weights=True))
    shutil.rmtree(tmp_path / "data")
    jobs.export(folder=run.folder, to=tmp_path / "again", save="last", format="model")
    for file in ("units.txt", "global_cmvn"):
        assert (tmp_path / "again" / file).read_bytes() == (run.model / file).read_bytes()


@pytest.fixture
def with_new_symbols(tmp_path):
    """Transcripts that have é for c, and a model in the layout of 2022, whose last unit is the marker."""
    recipe = tiny_with_dropout(tmp_path, "u2pp").replace(sample_share=0)
    train_yaml = yaml.safe_load((tmp_path / "model/train.yaml").read_text())
    del train_yaml["tokenizer_conf"]
    (tmp_path / "model/train.yaml").write_text(yaml.safe_dump(train_yaml))
    (tmp_path / "model/units.txt").write_text("<blank> 0\n<unk> 1\n▁ 2\na 3\nb 4\nc 5\n<sos/eos> 6\n", "utf-8")
    (tmp_path / "data/train.csv").write_text("0.wav|ab é\n2.wav|é ab\n3.wav|éab\n5.wav|bé a\n", "utf-8")
    (tmp_path / "data/held.csv").write_text("6.wav|éä\n", "utf-8")
    return recipe.replace(data=tmp_path / "data/train.csv", validation_data=tmp_path / "data/held.csv")


def test_new_symbols_get_rows_that_train_resume_and_export(with_new_symbols, tmp_path, train_here):
    recipe, out = with_new_symbols.replace(steps=3), tmp_path / "run"
    straight = train_here(recipe)
    train_here(recipe, out, should_stop=lambda: b'"step": 1' in (out / "events.jsonl").read_bytes())
    assert train_here(recipe, out).losses == straight.losses

    shutil.rmtree(tmp_path / "data")
    folder = tmp_path / "again"
    jobs.export(folder=out, to=folder, save="last", format="model")
    assert (folder / "units.txt").read_text("utf-8").split()[-6:] == ["<sos/eos>", "6", "é", "7", "ä", "8"]
    config = read_config(yaml.safe_load((folder / "train.yaml").read_text()))
    assert (config.unit_count, config.sos, config.eos) == (9, 6, 6)
    state, original = state_of(folder), state_of(tmp_path / "model")
    Network(config, config.unit_count, None).load_state_dict(state)
    for name in ("ctc.ctc_lo", "decoder.left_decoder.embed.0", "decoder.right_decoder.output_layer"):
        change = (state[f"{name}.weight"][7] - original[f"{name}.weight"].mean(0)).abs().max()
        assert 1e-4 < change < 0.02, name  # It began as the mean row, and took three steps.


@pytest.mark.parametrize("frozen", [{"train": "attention"}, {"lora": 2}], ids=str)
def test_new_symbols_are_refused_where_their_rows_would_not_train(with_new_symbols, train_here, frozen):
    with pytest.raises(InputError, match=r"lacks: 'é' \(U\+00E9\)\. .*ctc_lo") as refusal:
        train_here(with_new_symbols.replace(**frozen))
    assert refusal.value.setting == "train"


def test_train_yaml_can_ask_for_checkpointing(tmp_path, forecast_here):
    recipe = tiny_with_dropout(tmp_path, "transformer")
    assert forecast_here(recipe).plan.recipe.checkpointing == "off"
    train_yaml = yaml.safe_load((tmp_path / "model/train.yaml").read_text())
    train_yaml["encoder_conf"]["gradient_checkpointing"] = True
    (shutil.copytree(tmp_path / "model", tmp_path / "asks") / "train.yaml").write_text(yaml.safe_dump(train_yaml))
    assert forecast_here(recipe.replace(model=tmp_path / "asks")).plan.recipe.checkpointing == "blocks"


@pytest.mark.slow
def test_the_exports_files_alone_write_what_was_trained_by_either_head(tmp_path, train_here):
    torch.manual_seed(0)
    plain = {"dataset_conf": {"spec_aug": False, "fbank_conf": {"dither": 1.0}}}
    recipe, texts = write_tiny(tmp_path, shrink(U2PP) | plain), ["ab c", "[noise]a", "c ab"]
    model_folder = tmp_path / "model"  # Its unit "<unk>" becomes a tag.
    (model_folder / "units.txt").write_text((model_folder / "units.txt").read_text().replace("<unk>", "[noise]"))
    file = tmp_path / "data/few.csv"
    file.write_text("".join(f"{at}.wav|{text}\n" for at, text in enumerate(texts)))
    recipe = recipe.replace(
        data=file, validation_data=tmp_path / "data/held.csv", batch_size=3, sample_share=0, eval_every=200
    )
    (tmp_path / "data/held.csv").write_text("3.wav|cab\n")
    folder = train_here(recipe.replace(steps=200, save_every=200, lr=1e-2)).model

    config = read_config(yaml.safe_load((folder / "train.yaml").read_text()))
    model, units = Network(config, config.unit_count, None).eval(), (folder / "units.txt").read_text().split()[::2]
    model.load_state_dict(state_of(folder))
    for at, text in enumerate(texts):
        features = fbank(
            torch.tensor(soundfile.read(tmp_path / f"data/{at}.wav")[0]), config.features, torch.Generator()
        )
        encoded = model.encoder(features[None], torch.tensor([len(features)]))
        for decode in (model.decode_ctc, model.decode_attention):
            assert "".join(units[index] for index in decode(*encoded)[0]) == text.replace(" ", "▁")
