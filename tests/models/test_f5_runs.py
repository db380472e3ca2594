"""Every F5-TTS backbone through the engine: checkpointing, 16 bits, samples and the export."""

import random
import shutil

import pytest
import soundfile
import torch
import yaml
from safetensors.torch import load_file

from nbmem import InputError, hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.f5 import backbones, flow, sound, vocoder
from nbmem.models.f5.architecture import Architecture
from nbmem.models.f5.exporter import KEY_PREFIX
from nbmem.models.f5.frames import HOP_SAMPLES, SAMPLE_RATE
from nbmem.models.f5.tiny import write_model
from nbmem.models.family import load_family
from nbmem.run_plan import Plan
from nbmem.training.loop import open_trainer
from nbmem.training.weights import Weights, build_empty
from nbmem.worker import jobs

BACKBONES = ["DiT", "UNetT", "MMDiT"]


@pytest.fixture
def with_backbone(tiny, tmp_path):
    def recipe(backbone, **arch):
        torch.manual_seed(0)
        write_model(tmp_path / backbone, backbone, **arch)
        return tiny("f5").replace(model=tmp_path / backbone)

    return recipe


@pytest.mark.parametrize("backbone", BACKBONES)
def test_checkpointing_leaves_gradients_equal_with_dropout_on(with_backbone, forecast_here, backbone):
    recipe = with_backbone(backbone, dropout=0.3).replace(precision="fp32", step_in_backward=False, micro_batch_size=4)
    family, plan = load_family(recipe), forecast_here(recipe.replace(checkpointing="off")).plan
    clips = Dataset.read(recipe).preprocessed(family).training[-4:]

    def backward(checkpointing, seed=0):
        chosen = Plan(plan.recipe.replace(checkpointing=checkpointing))
        with open_trainer(family, chosen, Device(hardware.this_cpu()), clips, lambda *_: None) as trainer:
            runs = []
            for block in family.model.blocks(trainer.model):
                next(one for one in block.modules() if isinstance(one, torch.nn.Dropout)).register_forward_pre_hook(
                    lambda *_: runs.append(1)
                )
            torch.manual_seed(seed)
            total, count = family.task.loss(trainer.model, trainer.batch(clips), torch.float32, random.Random(0))
            return torch.autograd.grad(total / count, list(trainer.model.parameters())), len(runs)

    plain, runs = backward("off")
    assert runs == 2
    assert not torch.equal(plain[0], backward("off", seed=1)[0][0])
    for checkpointing, least_runs in ((0.5, 3), ("blocks", 4), ("deep", 5)):
        gradients, runs = backward(checkpointing)
        assert runs >= least_runs
        torch.testing.assert_close(gradients, plain, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-true"])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_keeps_to_the_rules_of_a_t4(with_backbone, forecast_here, backbone, precision):
    recipe = with_backbone(backbone, qk_norm="rms_norm", attn_mask_enabled=True)
    forecast = forecast_here(recipe.replace(precision=precision, checkpointing="blocks"), "t4")
    assert forecast.estimate.fits
    assert not forecast.tracer.whole(forecast.plan).quadratic_attention


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_run_speaks_before_and_after_and_exports_upstreams_layout(with_backbone, train_here, monkeypatch, backbone):
    monkeypatch.setattr("nbmem.training.evaluation.SHORTEST_RUN_S", float("inf"))  # A slow machine would skip samples.
    recipe = with_backbone(backbone)
    run = train_here(recipe.replace(precision="fp16-true", optimizer="adafactor", step_in_backward=True, offload="off"))
    assert run.after["loss"] < run.before["loss"]
    (before, rate), (after, _) = map(soundfile.read, sorted((run.model.parent / "samples").glob("*.wav")))
    assert rate == SAMPLE_RATE and before.shape == after.shape and abs(before - after).max() > 0
    original, exported = load_file(f"{recipe.model}/model.safetensors"), load_file(run.model / "model.safetensors")
    assert exported.keys() == {*original, "initted", "step"}
    assert (exported["initted"].dtype, exported["step"].dtype) == (torch.bool, torch.int64)
    assert exported[f"{KEY_PREFIX}rotary_embed.inv_freq"].dtype == torch.float32


@pytest.mark.slow
def test_the_export_of_the_average_is_a_model_to_train_on(tiny, train_here):
    recipe = tiny("f5").replace(steps=10)
    plain, averaged = train_here(recipe), train_here(recipe.replace(ema=True))
    assert averaged.losses == plain.losses and averaged.peak_bytes == plain.peak_bytes
    assert averaged.after != plain.after
    assert train_here(recipe.replace(model=averaged.model, steps=1)).before == pytest.approx(averaged.after)


def test_speech_takes_the_pace_of_the_reference_however_long_the_text(tiny, train_here):
    recipe = tiny("f5")
    voice = {"reference_audio": f"{recipe.data}/wavs/bead.wav", "reference_text": "bead"}
    run = train_here(recipe.replace(options=recipe.options | voice, steps=1))
    texts = ["a faded cabbage", "a faded cabbage, " * 3]
    samples = jobs.sample(run.model.parent, texts, hardware.this_cpu())
    for text, sample in zip(texts, samples, strict=True):
        assert soundfile.info(sample["file"]).frames / HOP_SAMPLES == pytest.approx(len(text) * 31 / 4, rel=0.1)


def test_from_scratch_the_backbone_starts_shut_and_the_vocoder_stays_real(with_backbone):
    recipe = with_backbone("MMDiT").replace(random_weights=True)
    family = load_family(recipe)
    part, source = family.model.network(), vocoder.find_vocoder(family.source)
    weights = Weights(part, build_empty(part), recipe)
    assert not weights.read("transformer_blocks.0.attn_norm_c.linear.weight").any()
    assert weights.read("transformer_blocks.0.attn.to_q.weight").any()
    part = vocoder.vocoder_network(source)
    stored = torch.load(source.local(vocoder.WEIGHTS))["head.out.weight"]
    assert torch.equal(Weights(part, build_empty(part), recipe).read("head.out.weight"), stored)


def test_a_single_file_trains_and_its_export_is_a_whole_folder(with_backbone, train_here, tmp_path):
    recipe = with_backbone("DiT").replace(model=tmp_path / "DiT/model.safetensors", steps=1, sample_share=0)
    (tmp_path / "DiT/config.yaml").unlink()
    (tmp_path / "DiT/vocos/.env").write_text("KEY=1")
    run = train_here(recipe)
    assert {file.name for file in (run.model / "vocos").iterdir()} == {"config.yaml", "pytorch_model.bin"}
    assert all(file.stat().st_nlink == 1 for file in (tmp_path / "DiT").rglob("*.*"))
    assert any("no config" in text and "v1" in text for text in run.history.notices)
    assert load_family(recipe.replace(model=run.model)).model.architecture == load_family(recipe).model.architecture
    assert {"config.yaml", "model.safetensors", "vocab.txt", "vocos"} <= {file.name for file in run.model.iterdir()}


def test_trained_weights_whose_loss_does_not_show_their_version_are_a_question(with_backbone, train_here, tmp_path):
    """With one head and no text blocks, both versions compute the same."""
    recipe = with_backbone("DiT", heads=1, conv_layers=0).replace(sample_share=0)
    trained = train_here(recipe.replace(steps=30, lr=1e-2, eval_every=30, save_every=30))
    bare = shutil.copytree(trained.model, tmp_path / "bare")
    (bare / "config.yaml").unlink()
    recipe = recipe.replace(model=bare, steps=1)
    with pytest.raises(InputError, match="does not show which version") as question:
        train_here(recipe)
    assert (question.value.setting, set(question.value.choices)) == ("f5_version", {"v0", "v1"})
    run = train_here(recipe.replace(options=recipe.options | {"f5_version": "v0"}))
    assert load_family(recipe.replace(model=run.model)).model.architecture.version == "v0"


def test_new_symbols_get_rows_that_train_resume_and_export(tiny, train_here, tmp_path):
    waves = f"{tiny('f5').data}/wavs"
    (tmp_path / "list.csv").write_text(f"{waves}/cafe.wav|café\n{waves}/face.wav|façe\n", "utf-8")
    (tmp_path / "held.csv").write_text(f"{waves}/bead.wav|béad!\n", "utf-8")
    recipe = tiny("f5").replace(data=tmp_path / "list.csv", validation_data=tmp_path / "held.csv", sample_share=0)
    straight, out = train_here(recipe), tmp_path / "run"
    train_here(recipe, out, should_stop=lambda: b'"step": 1' in (out / "events.jsonl").read_bytes())
    resumed = train_here(recipe, out)
    assert resumed.losses == straight.losses

    assert (resumed.model / "vocab.txt").read_text("utf-8").endswith("Z\nç\né\n!\n")
    key = f"{KEY_PREFIX}text_embed.text_embed.weight"
    before, after = (load_file(f"{folder}/model.safetensors")[key] for folder in (recipe.model, resumed.model))
    assert len(after) == len(before) + 3
    changes = (after[-3:] - before.mean(0)).abs().amax(1)
    assert changes[:2].min() > 1e-4 > changes[2], "All three began as the mean row, and training met only two."
    assert train_here(recipe.replace(model=resumed.model, steps=1)).before == pytest.approx(resumed.after)

    with pytest.raises(InputError, match=r"'ç'.*'é' \(U\+00E9\)\. .*text_embed") as refusal:
        train_here(recipe.replace(lora=2))
    assert refusal.value.setting == "train"


@pytest.mark.slow
def test_the_exports_files_alone_speak_the_words_that_were_trained(with_backbone, train_here, tmp_path):
    words, recipe = ["bead", "cafe", "aged"], with_backbone("DiT", dim=160, text_mask_padding=False, pe_attn_head=1)
    waves = f"{recipe.data}/wavs"
    (tmp_path / "list.csv").write_text("".join(f"{waves}/{word}.wav|{word}\n" for word in words))
    (tmp_path / "held.csv").write_text(f"{waves}/face.wav|face\n")
    recipe = recipe.replace(data=tmp_path / "list.csv", validation_data=tmp_path / "held.csv", sample_share=0)
    trained = train_here(recipe.replace(steps=400, lr=3e-3, eval_every=400, save_every=400))
    folder = trained.model

    # As upstream's loader reads them: strictly, and with a token's id from its line.
    config, lines = yaml.safe_load((folder / "config.yaml").read_text())["model"], (folder / "vocab.txt").read_text()
    arch = Architecture(backbone=config["backbone"], text_num_embeds=lines.count("\n"), **config["arch"])
    model, stored = (
        backbones.BACKBONES[arch.backbone](arch).eval().requires_grad_(False),
        load_file(folder / "model.safetensors"),
    )
    model.load_state_dict({key.removeprefix(KEY_PREFIX): stored[key] for key in stored.keys() - {"initted", "step"}})
    middles = [4, 11, 19, 26]  # Of the four notes, in frames.
    for word in words:
        real = sound.log_mel(torch.tensor(soundfile.read(f"{waves}/{word}.wav")[0]).float())
        ids = torch.tensor([[lines.split("\n").index(letter) + 1 for letter in word]])
        noise = torch.randn(1, *real.shape, generator=torch.Generator().manual_seed(0))
        spoken = flow.continue_mel(model, real[None, :0], ids, noise, 32, torch.float32)[0]
        assert (spoken[middles].argmax(1) - real[middles].argmax(1)).abs().max() <= 1, word

    # Without its config the file looks like v1. Its loss shows that it is v0, also to a later export.
    bare = shutil.copytree(folder, tmp_path / "bare")
    (bare / "config.yaml").unlink()
    run = train_here(recipe.replace(model=bare, steps=1))
    assert run.before == pytest.approx(trained.after)
    jobs.export(folder=run.folder, to=tmp_path / "again", save="last", format="model")
    assert load_family(recipe.replace(model=tmp_path / "again")).model.architecture.version == "v0"
