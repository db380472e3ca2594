"""The CUDA path. `pytest -m gpu` runs it on a real GPU, and every other test run on the simulated one."""

import contextlib
import copy
import dataclasses
import gc

import pytest
import torch
import torch.nn.functional as F
import transformers

import nbmem
from nbmem import hardware
from nbmem.memory.budget import Budget
from nbmem.memory.device import Device
from nbmem.memory.out_of_memory import is_out_of_memory
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.techniques.offload import Offloader
from nbmem.training.loader import Schedule
from nbmem.training.loop import Loop
from nbmem.worker import jobs
from nbmem.worker.doctor import plain_plan, take_steps
from tests import simulated_gpu

pytestmark = pytest.mark.gpu
only_simulated = pytest.mark.skipif(not simulated_gpu.is_installed(), reason="counts on the simulated GPU")

# Between them, every technique that a T4 can run.
TECHNIQUES = {
    "leanest": "precision=fp16-true optimizer=adafactor step_in_backward=true checkpointing=deep offload=disk",
    "mixed": "precision=fp16-mixed optimizer=adamw-8bit checkpointing=0.5 micro_batch_size=1 clipping=global",
    "int8": "precision=fp16-true train=last:1 frozen_precision=int8 checkpointing=blocks ema=true",
    "int12": "precision=int12 optimizer=adafactor step_in_backward=true checkpointing=blocks offload=cpu",
    "lora": "precision=fp16-mixed lora=2 frozen_precision=nf4 checkpointing=blocks",
    "nf4": "precision=fp32 train=last:1 frozen_precision=nf4 offload=cpu step_in_backward=true clipping=previous",
}
CASES = [
    pytest.param(family, name, marks=[] if name == "leanest" or family == "whisper" else pytest.mark.slow)
    for family in catalog.families()
    for name in TECHNIQUES
]


def run_loop(plan, path, stop_at=None):
    """Train by this plan and return the history. The planner is left out, for it would never offload a tiny model."""
    family, folder, history = load_family(plan.recipe), RunFolder(path), History(path / "events.jsonl")
    path.mkdir(exist_ok=True)
    folder.plan.write_text("{}")  # The loop adds to it.
    data, budget = Dataset.read(plan.recipe).preprocessed(family), Budget.of(plan.recipe, hardware.find("here"))
    status = Loop(family, data, plan, budget, folder, lambda: len(history.refresh().steps) == stop_at).run()
    assert status == ("stopped" if stop_at else "finished")
    return history.refresh()


@pytest.mark.parametrize(("family", "techniques"), CASES)
def test_a_run_stops_resumes_samples_and_exports_as_if_resident_and_undisturbed(tiny, tmp_path, family, techniques):
    changes = dict(pair.split("=") for pair in TECHNIQUES[techniques].split())
    recipe = tiny(family).replace(batch_size=2)
    has_separate_encoder = any(not isinstance(one.part, str) for one in load_family(recipe).task.encoders())
    if has_separate_encoder and techniques not in ("mixed", "lora"):
        changes["encoders"] = "cache"
    plan = plain_plan(recipe, steps=2, sample_share=0, **changes)
    undisturbed = run_loop(dataclasses.replace(plan, offload_bytes=0), tmp_path / "undisturbed")
    run_loop(plan, tmp_path / "run", stop_at=1)
    run = run_loop(plain_plan(recipe, steps=2, **changes), tmp_path / "run")

    def losses(history):
        return [step["loss"] for step in history.steps] + [history.scores[step]["loss"] for step in (0, 2)]

    # A real GPU adds up attention's and convolutions' gradients in no fixed order.
    assert losses(run) == pytest.approx(losses(undisturbed), rel=0 if simulated_gpu.is_installed() else 1e-2, abs=0)
    assert run.scores[2]["loss"] != run.scores[0]["loss"]
    assert run.samples.get(2), run.notices
    assert any((tmp_path / "run/model").iterdir())


@pytest.mark.parametrize(
    "family", [name if name == "whisper" else pytest.param(name, marks=pytest.mark.slow) for name in catalog.families()]
)
def test_a_planned_run_follows_its_forecast_and_samples_afterwards(tiny, train_here, family):
    gc.collect()  # Or an earlier test's garbage counts as held, and is freed before the peak.
    held_bytes = torch.cuda.memory_allocated()
    run = train_here(tiny(family).replace(steps=2, sample_share=0))
    assert run.status == "finished" and run.recipe.precision.endswith("mixed")
    if simulated_gpu.is_installed():  # A real GPU's workspaces dwarf a tiny model. doctor's is large enough.
        forecast_bytes = max(size for phase, size in run.forecast.phases.items() if phase != "sampling")
        # A forecast counts on the start that all examples share, and those of one batch may share a longer one.
        least_share = 0.92 if family == "language" else 0.97
        assert least_share <= (run.peak_bytes - held_bytes) / forecast_bytes <= 1.03
    assert jobs.sample(run.folder, [], hardware.find("here"))


def test_a_frozen_encoder_is_cached_and_its_export_loads_in_transformers(tiny, train_here):
    run = train_here(tiny("whisper").replace(steps=2, sample_share=0, train="decoder", encoders="cache"))
    before, after = map(transformers.WhisperForConditionalGeneration.from_pretrained, (run.recipe.model, run.model))
    assert torch.equal(before.model.encoder.conv1.weight, after.model.encoder.conv1.weight)
    assert not torch.equal(before.model.decoder.layers[0].fc1.weight, after.model.decoder.layers[0].fc1.weight)


@pytest.mark.slow
def test_a_whole_run_in_a_child_process(tiny, tmp_path):
    run = nbmem.train(tiny("whisper").replace(steps=20), tmp_path)
    assert run.recipe.precision.endswith("mixed") and run.after["loss"] < run.before["loss"]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))


def two_steps(model, settings, place):
    optimizer, losses = nbmem.prepare(model, lr=1e-3, clipping="off", **settings), []
    for _ in range(2):
        ids = (torch.arange(512, device=place) % 50)[None]
        loss = model(ids, labels=ids, use_cache=False).loss
        optimizer.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    optimizer.undo()
    return losses


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp16-mixed", "checkpointing": "blocks"},
        {"precision": "fp16-true", "checkpointing": "deep", "step_in_backward": True, "offload": "disk"},
    ],
    ids=str,
)
def test_a_prepared_model_with_grouped_queries_trains_in_linear_memory_as_forecast(settings):
    plain, ids, expected = llama(), (torch.arange(512) % 50)[None], []
    model, optimizer = copy.deepcopy(plain), torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0)
    for _ in range(2):
        loss = plain(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert two_steps(model, settings, "cuda") == pytest.approx(expected, rel=1e-3)

    gc.collect()
    held_bytes = torch.cuda.memory_allocated()  # By now with cuBLAS's workspaces.
    with nbmem.track() as measured:
        two_steps(model, settings, "cuda")
    with nbmem.dry_run() as forecast:
        two_steps(llama(), settings, forecast.device)
    assert measured.peak_bytes - held_bytes < 8 * 512 * 512 * 4  # The scores of one layer.
    assert forecast.peak_bytes == pytest.approx(measured.peak_bytes - held_bytes, rel=0.1)


def test_a_part_of_a_prepared_model_is_recomputed_as_it_ran():
    model = llama()
    optimizer = nbmem.prepare(model, checkpointing="blocks")
    optimizer.backward(model.model(torch.arange(16, device="cuda")[None]).last_hidden_state.square().mean())
    assert model.model.embed_tokens.weight.grad.any()


def test_a_dry_run_forecasts_the_quadratic_kernel_for_a_model_that_was_not_prepared():
    with nbmem.dry_run("t4") as forecast:
        llama()(torch.zeros(1, 512, dtype=torch.long))
    assert forecast.peak_bytes > 8 * 512 * 512 * 4


@pytest.mark.slow
def test_transformers_trainer_trains_a_prepared_model(tmp_path):
    model = llama()
    optimizer = nbmem.prepare(model, lr=1e-3, precision="fp16-true", checkpointing="blocks")
    arguments = transformers.TrainingArguments(tmp_path, max_steps=4, learning_rate=1e-3, logging_steps=1, report_to=[])
    rows = [{"input_ids": row, "labels": row} for row in (torch.arange(128) % 50).view(8, 16)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))
    optimizer.attach(trainer)
    trainer.train()
    assert model.device.type == "cuda" and trainer.state.log_history[3]["loss"] < trainer.state.log_history[0]["loss"]


def test_tensors_larger_than_the_pinned_buffers_travel_whole(monkeypatch):
    monkeypatch.setattr("nbmem.memory.cuda.STAGING_BYTES", 2**16)
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(250, 250)) for _ in range(4)))
    rows = torch.randn(2, 250)
    expected = model(rows)
    optimizer = nbmem.prepare(model, offload="disk", optimizer="adafactor")
    torch.testing.assert_close(model(rows.cuda()).cpu(), expected, rtol=1e-3, atol=1e-4)
    optimizer.undo()


def test_the_budget_caps_the_allocator():
    with pytest.raises(torch.OutOfMemoryError), nbmem.track(gpu_memory="1GiB") as memory:
        torch.ones(2**29, device=memory.device)


def fill_the_allocator():
    """Return tensors that take all that the allocator will give, to the last MiB. They take no real memory."""
    held = []
    simulated_gpu.hollow(True)
    for size_bytes in (2**30, 2**25, 2**20):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size_bytes, dtype=torch.uint8, device="cuda"))
    simulated_gpu.hollow(False)
    return held[:-1]  # With room for a small result.


@only_simulated
@pytest.mark.parametrize("work", [lambda one: one[0] @ one[0], lambda one: F.conv1d(one, one)], ids=["cuBLAS", "cuDNN"])
def test_by_default_the_allocator_leaves_room_for_the_libraries(work):
    operand = torch.ones(4, 4, 4, device="cuda")
    simulated_gpu.set_capacity()
    held = fill_the_allocator()
    with pytest.raises(RuntimeError, match="ALLOC_FAILED") as failure:
        work(operand)
    assert is_out_of_memory(failure.value) and not isinstance(failure.value, torch.OutOfMemoryError)
    held.clear()

    Device(hardware.find("here"))
    held = fill_the_allocator()
    assert work(operand).isfinite().all()
    assert sum(tensor.nbytes for tensor in held) > 0.97 * simulated_gpu.TOTAL_BYTES
    held.clear()


@only_simulated
def test_a_start_that_runs_out_of_memory_gives_back_its_pinned_ram(tiny, monkeypatch):
    pinned_at_failure = []

    def run_out(*_):
        pinned_at_failure.append(simulated_gpu.registered_buffers())
        raise torch.OutOfMemoryError("CUDA out of memory.")

    pinned_before = simulated_gpu.registered_buffers()
    monkeypatch.setattr(Offloader, "zeros_for", run_out)  # After the weights have been loaded.
    with pytest.raises(torch.OutOfMemoryError):
        take_steps(plain_plan(tiny("whisper"), offload="cpu"), hardware.find("here"))
    assert pinned_at_failure[0] > pinned_before
    assert simulated_gpu.registered_buffers() == pinned_before


def test_the_emulated_autocast_gives_the_dtypes_of_the_real_one():
    def dtypes(device, dtype):
        with device.computing(in_16_bits=True), device.autocast(torch.float16):
            x = torch.ones(8, 8, dtype=dtype, device=device.place)
            results = {name: getattr(x, name)() for name in unary}
            results |= {name: getattr(F, name)(x, x) for name in binary}
            results |= {"matmul": x @ x, "power": x**2, "softmax": x.softmax(-1), "cumsum": x.cumsum(0)}
            results |= {"layer_norm": F.layer_norm(x, (8,)), "group_norm": F.group_norm(x, 2), "gelu": F.gelu(x)}
            results |= {"rms_norm": F.rms_norm(x, (8,)), "normalize": F.normalize(x), "silu": F.silu(x)}
            results |= {"conv1d": F.conv1d(x[None], x[..., None]), "interpolate": F.interpolate(x[None], 16)}
            return {name: result.dtype for name, result in results.items()}

    unary = ["exp", "log", "log1p", "reciprocal", "rsqrt", "sqrt", "square"]
    unary += ["sum", "mean", "norm", "tanh", "sin", "sigmoid"]
    binary = "linear", "mse_loss", "l1_loss", "cross_entropy", "cosine_similarity"
    for dtype in (torch.float16, torch.float32):
        assert dtypes(Device(hardware.this_cpu()), dtype) == dtypes(Device(hardware.find("here")), dtype)


@only_simulated
@pytest.mark.parametrize("offload", ["off", "cpu"])
@pytest.mark.parametrize("family", ["whisper", "language", "flux"])
def test_the_host_waits_a_handful_of_times_in_a_step(tiny, family, offload):
    settings = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "blocks"}
    if family == "flux":
        settings["encoders"] = "cache"
    counts = {}

    def count_a_step(trainer):
        examples = Dataset.read(trainer.recipe).preprocessed(trainer.family).training
        batch = trainer.collator.for_training(Schedule(trainer.family, examples, trainer.recipe).examples(1), seed=0)
        batch = {name: one.pin_memory() for name, one in batch.items()}
        trainer.next_batch = lambda: batch
        loss = trainer.train_step(2, batch, 0.0).item()  # Offloaded activations have pinned room from now on.
        assert trainer._device._early_uploads._copies
        trainer.next_batch = lambda: None
        simulated_gpu.counts()
        assert trainer.train_step(2, batch, 0.0).item() == loss
        counts.update(simulated_gpu.counts())
        assert not trainer._device._early_uploads._copies

    take_steps(plain_plan(tiny(family), offload=offload, **settings), hardware.find("here"), count_a_step)
    assert 0 < sum(count for name, count in counts.items() if name.startswith("sync:")) <= 5
    assert ("launch" in counts) == hardware.find("here").has_triton


def test_blocks_still_travel_where_the_driver_will_not_pin_them(tiny, monkeypatch):
    plan = plain_plan(tiny("whisper"), offload="cpu", step_in_backward=True)
    pinned, _ = take_steps(plan, hardware.find("here"))
    monkeypatch.setattr("nbmem.memory.cuda.pin_in_place", lambda _: False)
    assert take_steps(plan, hardware.find("here"))[0] == pytest.approx(pinned, rel=1e-3)
