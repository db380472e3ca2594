"""`--strength` exports the base plus a share of the change."""

import pytest
import torch
from safetensors.torch import load_file

from nbmem import InputError
from nbmem.files import sha256
from nbmem.memory import tensor_files
from nbmem.training.formats import STRENGTH, formats_for
from nbmem.worker import jobs

QUICK = {"steps": 2, "sample_share": 0, "replay": 0, "lr": 1e-2}


def weights_in(folder):
    return load_file(f"{folder}/model.safetensors")


def assert_partway(exported, recipe, run, strength, atol=1e-6):
    base, trained = weights_in(recipe.model), weights_in(run.model)
    assert max((trained[name] - base[name]).abs().max() for name in base) > 10 * atol
    expected = {name: base[name] + strength * (trained[name].float() - base[name]) for name in base}
    torch.testing.assert_close(weights_in(exported), expected, atol=atol, rtol=0, check_dtype=False)


@pytest.mark.parametrize("lora", [None, 2])
def test_every_format_holds_a_share_of_the_change(lora, tiny, train_here, tmp_path):
    recipe = tiny("language").replace(lora=lora, **QUICK)
    run = train_here(recipe)
    result = sha256(run.model / "model.safetensors")

    exported = jobs.export(run.folder, None, "last", "model", strength=0.3)
    assert exported == str(run.folder / "model-strength-0.3") and sha256(run.model / "model.safetensors") == result
    assert_partway(exported, recipe, run, 0.3)

    for format, atol in [("lora", 1e-6)] if lora else [("trained", 1e-6), ("delta", 1e-3)]:
        assert format in formats_for(run.recipe)
        small = jobs.export(run.folder, None, "last", format, strength=0.3)
        assert_partway(jobs.merge(recipe, small, str(tmp_path / format), "model"), recipe, run, 0.3, atol)
    assert ("delta" in formats_for(run.recipe)) != bool(lora) and "comfyui" not in formats_for(run.recipe)

    small = jobs.export(run.folder, None, "last", "lora" if lora else "trained")
    assert_partway(jobs.merge(recipe, small, str(tmp_path / "half"), "model", strength=0.5), recipe, run, 0.5)


def test_a_change_of_single_steps_of_16_bits_keeps_its_share(tiny, train_here, monkeypatch):
    """The base is in fp32 and the result in fp16, so the two are also cut into slices at other rows."""
    recipe = tiny("language").replace(**QUICK | {"precision": "fp16-true", "lr": 2e-5})
    run = train_here(recipe)
    monkeypatch.setattr(tensor_files, "SLICE_BYTES", 2**14)
    exported = weights_in(jobs.export(run.folder, None, "last", "model", strength=0.3))
    base, trained = weights_in(recipe.model), weights_in(run.model)
    change = torch.cat([(trained[name] - base[name]).flatten() for name in base])
    kept = torch.cat([(exported[name] - base[name]).flatten() for name in base])
    assert {tensor.dtype for tensor in exported.values()} == {torch.float16}
    assert float(kept @ change / (change @ change)) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("value", ["70", "-0.5", "nan", "strong"])
def test_a_strength_out_of_range_is_refused(value):
    with pytest.raises(InputError, match=r"`strength` cannot be .* such as 0\.7"):
        STRENGTH.read("strength", value)


def test_a_model_from_random_weights_has_no_strength(tiny, train_here):
    run = train_here(tiny("language").replace(random_weights=True, **QUICK))
    with pytest.raises(InputError, match="no base to go back towards"):
        jobs.export(run.folder, None, "last", "model", strength=0.5)
    assert not (run.folder / "model-strength-0.5").exists()
