"""Several ranks train as one process does."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from nbmem import hardware
from nbmem.forecast.trace import Tracer
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.runs.history import History
from nbmem.units import total_bytes
from nbmem.worker.doctor import plain_plan
from tests.models.language_types import lifelike_model, save
from tests.models.test_dpo import write_pairs
from tests.ranks import each_rank

LEAN = {"step_in_backward": True, "checkpointing": "deep", "optimizer": "adafactor"}


@pytest.fixture
def on_ranks(tmp_path):
    """Trains each (recipe, changes) on so many ranks, and gives their folders."""

    def run(cases, ranks=2, folders=None):
        folders = folders or [tmp_path / f"{ranks}-ranks-{index}" for index in range(len(cases))]
        jobs = [(recipe.to_dict(), changes, str(out)) for (recipe, changes), out in zip(cases, folders, strict=True)]
        if ranks == 1:
            for (recipe, changes), out in zip(cases, folders, strict=True):
                each_rank.train(recipe, changes | {"engine": "ddp"}, out)
        else:
            launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
            command = [*launcher, each_rank.__file__, json.dumps(jobs)]
            ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1500)
            assert ended.returncode == 0, ended.stdout
        return folders

    return run


def history(folder):
    return History(folder / "events.jsonl").refresh()


def losses(folder):
    return [step["loss"] for step in history(folder).steps] + [one["loss"] for one in history(folder).scores.values()]


def first_gradients(folder):
    """Return what the optimizer's state tells of the gradients after one step, in their own units."""
    state = load_file(folder / "saves/step-000001/optimizer.safetensors")
    kinds = {name: name.rpartition("/")[2] for name in state}
    # AdamW's mean is a tenth of the gradient, as is the largest of each block of the 8-bit kind.
    means = {name: 10 * state[name] for name, kind in kinds.items() if kind in ("mean", "mean_scales")}
    # Adafactor's are its mean squares.
    return means or {name: state[name].sqrt() for name, kind in kinds.items() if kind != "steps"}


def assert_alike(several, one, tolerance=1e-4):
    assert losses(several) == pytest.approx(losses(one), rel=tolerance), several
    assert len(losses(one)) > 2
    gradients = first_gradients(one)
    largest = max(gradient.abs().max().item() for gradient in gradients.values())
    assert largest > 1e-4
    torch.testing.assert_close(first_gradients(several), gradients, rtol=tolerance, atol=tolerance * largest / 10)
    hashes = [file.read_text() for file in several.glob("rank-*.sha256")]
    assert len(hashes) > 1 and len(set(hashes)) == 1
    exports = [sorted(file.relative_to(run) for file in (run / "model").rglob("*")) for run in (several, one)]
    assert exports[0] == exports[1] != []


def compare(on_ranks, cases):
    several = on_ranks(cases)
    for pair, (_, changes) in zip(zip(several, on_ranks(cases, 1), strict=True), cases, strict=True):
        assert_alike(*pair, tolerance=1e-4 if changes.get("precision", "fp32") == "fp32" else 1e-2)
    return several


def loads(recipe, folder):
    """Return whether a new run that starts from this export begins at the loss that the old one ended with."""
    each_rank.train(recipe.replace(model=folder / "model"), {"steps": 1, "sample_share": 0}, folder / "again")
    return history(folder / "again").scores[0]["loss"] == pytest.approx(history(folder).scores[2]["loss"], rel=1e-3)


def test_whisper_on_two_ranks(tiny, on_ranks):
    recipe = tiny("whisper").replace(sample_share=0)
    uneven = {"batch_size": 5, "micro_batch_size": 1, "clipping": "global"}
    selective = {"engine": "fsdp", "checkpointing": 0.25}
    changes = [uneven, LEAN | {"precision": "fp16-true"}, uneven | selective, LEAN | {"engine": "fsdp"}]
    folders = compare(on_ranks, [(recipe, one) for one in changes])
    assert loads(recipe, folders[2])

    masks = [json.loads(file.read_text()) for file in sorted(folders[0].glob("rank-*.masks"))]
    assert len({mask for rank in masks for mask in rank}) == 2 * 2  # Each rank has its own dropout at each step.

    plan = plain_plan(recipe.replace(gpus=2), **changes[2])
    family = load_family(plan.recipe)
    forecast = Tracer(family, Dataset.read(recipe).preprocessed(family), hardware.this_cpu()).step(plan)
    whole, sharded = (history(folders[index]).steps[-1]["breakdown"] for index in (0, 2))
    assert total_bytes(forecast.peak) == pytest.approx(total_bytes(sharded), rel=0.05)
    assert sharded["optimizer"] < 0.6 * whole["optimizer"]


@pytest.mark.slow
@pytest.mark.parametrize("family", catalog.families())
def test_every_tiny_model_on_two_ranks(tiny, on_ranks, family):
    recipe = tiny(family)
    cases = [(recipe.replace(batch_size=2), {"engine": engine, "max_grad_norm": 1e9}) for engine in ("ddp", "fsdp")]
    cases += [(recipe.replace(batch_size=3, sample_share=0), LEAN | {"engine": "fsdp"})]
    cases += [(cases[2][0], {"engine": "fsdp", "train": "last:1", "checkpointing": "blocks"})]
    folders = compare(on_ranks, cases)
    assert loads(recipe, folders[1])
    assert all(history(folder).samples and "failed" not in str(history(folder).notices) for folder in folders[:2])


@pytest.mark.slow
def test_a_table_on_the_host_and_shared_keys_on_two_ranks(tiny, on_ranks, tmp_path):
    folder = save(lifelike_model("gemma4"), tmp_path / "gemma4")
    recipe = tiny("language").replace(model=folder, sample_share=0, replay=0, options={"sample_tokens": 2})
    compare(on_ranks, [(recipe, {"clipping": "global"}), (recipe, LEAN | {"engine": "fsdp"})])


@pytest.mark.slow
def test_unused_weights_offload_16_bits_and_a_cache_on_two_ranks(tiny, on_ranks):
    wenet, whisper = (tiny(name).replace(sample_share=0) for name in ("wenet", "whisper"))
    cases = [
        (wenet.replace(options={"ctc_weight": weight}), {"engine": engine, "step_in_backward": bool(weight)})
        for weight in (0, 1)
        for engine in ("ddp", "fsdp")
    ]
    narrow = {"optimizer": "adafactor", "engine": "fsdp"}
    cases += [
        (whisper, {"offload": "disk", "checkpointing": "blocks", "step_in_backward": True}),
        (whisper, {"optimizer": "adamw-8bit", "precision": "bf16-true", "train": "*.fc1.weight"}),
        (whisper, {"train": "decoder", "encoders": "cache", "engine": "fsdp"}),
        (whisper, narrow | {"precision": "fp16-mixed", "train": "last:1"}),
        (whisper, narrow | {"precision": "fp16-true", "fp32_layers": "*.fc2", "step_in_backward": True}),
    ]
    compare(on_ranks, cases)


@pytest.mark.slow
def test_deepspeed_on_two_ranks(tiny, on_ranks):
    pytest.importorskip("deepspeed")
    recipe = tiny("whisper")
    changes = [{"engine": f"zero{stage}", "clipping": "global", "micro_batch_size": 1} for stage in (1, 2, 3)]
    changes[2]["checkpointing"] = 0.25
    changes += [changes[2] | {"train": "decoder", "encoders": "cache", "checkpointing": "deep", "batch_size": 3}]
    folders = compare(on_ranks, [(recipe, one) for one in changes])
    assert loads(recipe, folders[2]) and history(folders[2]).samples
    (mixed,) = on_ranks([(recipe, changes[1] | {"precision": "fp16-mixed"})], folders=[folders[0] / "mixed"])
    assert losses(mixed) == pytest.approx(losses(folders[0]), rel=1e-2)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_ranks_and_engines(tiny, on_ranks, tmp_path):
    recipe, whole = tiny("whisper").replace(sample_share=0), {"steps": 4, "clipping": "global"}
    (undisturbed,) = on_ranks([(recipe, whole)], 1)
    engines = ["fsdp"]
    if importlib.util.find_spec("deepspeed"):
        engines += ["zero1", "zero3"]
    folders = [shutil.copytree(undisturbed, tmp_path / engine) for engine in engines]
    for ranks in (3, 2):  # From one process's checkpoint of step 3, to one of step 4 that is as one process's.
        for folder in folders:
            shutil.rmtree(folder / "saves/step-000004")
        longer = [(recipe, whole | {"engine": engine}) for engine in engines]
        for folder in on_ranks(longer, ranks, folders):
            assert losses(folder) == pytest.approx(losses(undisturbed), rel=1e-4)
            states = [load_file(run / "saves/step-000004/optimizer.safetensors") for run in (folder, undisturbed)]
            torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_rank_without_pictures_keeps_in_step(on_ranks, tmp_path):
    """With micro-batches of one, a rank meets a row of text while the other runs the vision tower."""
    from nbmem.models.language.vision.tiny import write_tiny

    recipe = write_tiny(tmp_path, "qwen3_vl").replace(batch_size=8)
    compare(on_ranks, [(recipe, {"micro_batch_size": 1, "step_in_backward": True}), (recipe, {"engine": "fsdp"})])


@pytest.mark.slow
def test_dpo_on_two_ranks(tiny, on_ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    recipe = tiny("language").replace(data=write_pairs(tmp_path / "pairs.json"), batch_size=3, sample_share=0)
    # Each has a reference of its own, so that the ranks compute both.
    compare(on_ranks, [(recipe, {"engine": "ddp"}), (recipe, {"engine": "fsdp", "train": "last:2"})])
