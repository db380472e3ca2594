"""A fine-tune kept as its change from the base, and made whole again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nbmem import InputError
from nbmem.memory import tensor_files
from nbmem.models import catalog
from nbmem.training import delta
from nbmem.worker import jobs


@pytest.fixture
def through_a_delta(train_here, tmp_path):
    """Train a recipe, export it as `delta`, and merge that into `merged`."""

    def run(recipe):
        trained = train_here(recipe.replace(sample_share=0))
        jobs.export(trained.folder, str(tmp_path / "delta"), "last", "delta")
        jobs.merge(recipe, str(tmp_path / "delta"), str(tmp_path / "merged"), "model")
        return trained

    return run


@pytest.mark.parametrize("family", catalog.families())
def test_the_merged_model_keeps_the_gain(tiny, train_here, through_a_delta, tmp_path, family):
    recipe = tiny(family).replace(steps=2)
    run = through_a_delta(recipe)
    merged, exported = (
        train_here(recipe.replace(model=model, steps=1, sample_share=0)).before["loss"]
        for model in (tmp_path / "merged", run.model)
    )
    share = 0.2 if family in ("sdxl", "zimage") else 0.05  # Their losses move by a mere 2% in two steps.
    assert abs(merged - exported) < share * abs(run.before["loss"] - exported)


@pytest.mark.parametrize("changes", [{}, {"precision": "fp16-true", "ema": True}, {"train": "last:1"}], ids=str)
def test_each_weight_is_within_a_step_of_nf4_and_the_others_are_untouched(
    tiny, through_a_delta, tmp_path, monkeypatch, changes
):
    monkeypatch.setattr(delta, "CHUNK_ELEMENTS", 640)
    monkeypatch.setattr(tensor_files, "SLICE_BYTES", 2**12)
    recipe = tiny("language").replace(**changes)
    run = through_a_delta(recipe)
    folders = recipe.model, run.model, tmp_path / "merged"
    base, tuned, merged = (load_file(f"{folder}/model.safetensors") for folder in folders)
    assert {name: one.dtype for name, one in merged.items()} == {name: one.dtype for name, one in tuned.items()}
    for name, weight in tuned.items():
        # Half of nf4's widest gap is 0.152 of a block's largest change, and rounding to 16 bits may double that.
        most = 0.31 * (weight - base[name]).abs().max() if weight.ndim > 1 else 0
        assert (merged[name] - weight).abs().max() <= most
    stored = load_file(tmp_path / "delta")
    matrices = [name for name in stored if tuned[name].ndim > 1]
    assert sum(stored[name].nbytes * 8 for name in matrices) == 4.5 * sum(tuned[name].numel() for name in matrices) > 0


def test_another_base_is_refused_even_where_only_a_frozen_weight_differs(tiny, through_a_delta, tmp_path):
    recipe = tiny("language").replace(train="last:1")
    through_a_delta(recipe)
    file = shutil.copytree(recipe.model, tmp_path / "other") / "model.safetensors"
    weights = load_file(file)
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] += 1e-3
    save_file(weights, file)
    with pytest.raises(InputError, match=r"is not the base that delta was trained from.*differ in .*0.mlp.up_proj"):
        jobs.merge(recipe.replace(model=file.parent), str(tmp_path / "delta"), str(tmp_path / "wrong"), "model")
    with pytest.raises(InputError, match="has no tensor called"):
        jobs.merge(tiny("ddpm"), str(tmp_path / "delta"), str(tmp_path / "wrong"), "model")
    with pytest.raises(InputError, match="is a delta already"):
        jobs.merge(recipe, str(tmp_path / "delta"), str(tmp_path / "wrong"), "trained")
    assert not list(tmp_path.glob("*wrong*"))


def test_the_stored_layout_never_changes():
    """The first element of a pair is in the high bits, and the scale is little-endian. No change is exactly none."""
    change = torch.tensor([-2.0, 2.0, *[0.0] * 63])
    rows = torch.tensor([[0x0F, *[0x77] * 31, 0, 0, 0, 0x40]], dtype=torch.uint8)
    assert torch.equal(delta._quantize(change)[:1], rows) and torch.equal(delta._dequantize(rows), change[:64])
    assert not delta._dequantize(delta._quantize(change))[64:].any()
