"""`--strength` exports the base plus a share of the change."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from nbmem import InputError, hardware
from nbmem.files import sha256
from nbmem.memory import tensor_files
from nbmem.models.family import load_family
from nbmem.runs.folder import RunFolder
from nbmem.training import strength_trials
from nbmem.training.export import export
from nbmem.training.formats import STRENGTH, formats_for
from nbmem.worker import jobs
from nbmem.worker.trained import TrainedRun, find_checkpoint


def weights_in(folder):
    return load_file(f"{folder}/model.safetensors")


def assert_partway(exported, base, trained, strength, atol=1e-6):
    assert max((trained[name] - base[name]).abs().max() for name in base) > 10 * atol
    expected = {name: base[name] + strength * (trained[name] - base[name]) for name in base}
    torch.testing.assert_close(weights_in(exported), expected, atol=atol, rtol=0)


@pytest.fixture
def exporter(tiny, tmp_path):
    """Give a function that exports the tiny language model with these trained tensors."""

    def export_with(trained, format, strength, recipe=None):
        recipe = recipe or tiny("language")
        family = load_family(recipe)
        family.task.setup([])
        save_file(trained, tmp_path / "weights.safetensors")
        return export(family, recipe, [tmp_path / "weights.safetensors"], tmp_path / format, format, strength=strength)

    return export_with


def test_each_format_of_a_full_fine_tune_holds_a_share_of_the_change(tiny, exporter, tmp_path):
    recipe = tiny("language")
    base = weights_in(recipe.model)
    torch.manual_seed(0)
    trained = {name: tensor + 0.01 * torch.rand_like(tensor) for name, tensor in base.items()}
    assert_partway(exporter(trained, "model", 0.3), base, trained, 0.3)
    for format, atol in (("trained", 1e-6), ("delta", 5e-4)):
        assert format in formats_for(recipe)
        merged = jobs.merge(recipe, exporter(trained, format, 0.6), tmp_path / f"of-{format}", "model", strength=0.5)
        assert_partway(merged, base, trained, 0.3, atol)


def test_a_lora_run_is_scaled_beside_its_own_result(tiny, train_here, tmp_path):
    recipe = tiny("language").replace(lora=2, steps=2, sample_share=0, replay=0, lr=1e-2)
    run = train_here(recipe)
    assert list(run.formats) == ["model", "gguf", "lora"]
    base, trained, result = weights_in(recipe.model), weights_in(run.model), sha256(run.model / "model.safetensors")

    exported = jobs.export(run.folder, None, "last", "model", strength=0.3)
    assert exported == str(run.folder / "model-strength-0.3") and sha256(run.model / "model.safetensors") == result
    assert_partway(exported, base, trained, 0.3)
    adapter = jobs.export(run.folder, None, "last", "lora", strength=0.3)
    assert_partway(jobs.merge(recipe, adapter, tmp_path / "merged", "model"), base, trained, 0.3)
    gguf = jobs.export(run.folder, None, "last", "gguf", strength=0.3)
    assert gguf == str(run.folder / "gguf-strength-0.3/model.gguf")

    reopened = TrainedRun(RunFolder(run.folder))
    saved = find_checkpoint(RunFolder(run.folder), "last").result_files
    ids = torch.arange(8)[None]
    with reopened.loaded(saved, [], hardware.find("cpu"), strength=0.3) as trainer, trainer.evaluating():
        hidden = trainer.model.get_decoder()(ids)[0]
    torch.testing.assert_close(hidden, AutoModel.from_pretrained(exported)(ids)[0], atol=1e-4, rtol=0)


def test_a_change_of_single_steps_of_16_bits_keeps_its_share(tiny, exporter, monkeypatch):
    """The base is in fp32 and the result in fp16, so the two are also cut into slices at other rows."""
    monkeypatch.setattr(tensor_files, "SLICE_BYTES", 2**14)
    base = weights_in(tiny("language").model)
    trained = {name: (tensor.half().view(torch.int16) + 1).view(torch.float16) for name, tensor in base.items()}
    exported = weights_in(exporter(trained, "model", 0.2))
    change = torch.cat([(trained[name] - base[name]).flatten() for name in base if "norm" in name])
    kept = torch.cat([(exported[name] - base[name]).flatten() for name in base if "norm" in name])
    assert float(kept.sum() / change.sum()) == pytest.approx(0.2, abs=0.05)
    torch.testing.assert_close(exported, {name: tensor.half() for name, tensor in base.items()}, rtol=3e-3, atol=1e-6)


@pytest.mark.parametrize("value", ["70", "-0.5", "nan", "strong"])
def test_a_strength_out_of_range_is_refused(value):
    with pytest.raises(InputError, match=r"`strength` cannot be .* such as 0\.7"):
        STRENGTH.read("strength", value)


def test_a_model_from_random_weights_has_no_strength(tiny, exporter):
    recipe = tiny("language").replace(random_weights=True)
    with pytest.raises(InputError, match="no base to go back towards"):
        exporter(weights_in(recipe.model), "model", 0.5, recipe)


@pytest.mark.slow
def test_a_run_that_learned_and_drifted_is_scored_at_other_strengths(tiny, train_here, tmp_path, monkeypatch):
    monkeypatch.setattr(strength_trials, "LITTLE_DRIFT", 0.001)  # A random model has little to forget.
    (tmp_path / "data.csv").write_text("prompt,answer\n" + "".join(f"Is {number} whole?,y\n" for number in range(100)))
    run = train_here(tiny("language").replace(data=tmp_path / "data.csv", steps=12, lr=3e-3, replay=0))
    assert [row["strength"] for row in run.strengths] == [1, 0.75, 0.5]
    assert run.strengths[0]["scores"] == {name: run.after[name] for name in ("exact", "drift")}
    drifts = [row["scores"]["drift"] for row in run.strengths]
    assert drifts[0] > drifts[1] > drifts[2] > 0
    last = load_file(find_checkpoint(RunFolder(run.folder), "result").weights_file)
    torch.testing.assert_close(weights_in(run.model), last, atol=0, rtol=0)
