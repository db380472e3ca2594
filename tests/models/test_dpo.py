"""DPO against plain PyTorch with a second model, and its reference through caches, resumes and backups."""

import copy
import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import nbmem
from nbmem import InputError, hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.runs.folder import RunFolder
from nbmem.training import references
from nbmem.training.loop import open_trainer
from nbmem.worker.doctor import plain_plan
from nbmem.worker.jobs import tokenized

LN_2 = math.log(2)
LEAN = {"micro_batch_size": 2, "step_in_backward": True, "checkpointing": "deep", "offload": "cpu"}


def write_pairs(file, count=24):
    rows = [
        {"prompt": f"Is {n} a number?", "chosen": "Yes, it is.", "rejected": f"No{'!' * (n % 5)}"} for n in range(count)
    ]
    file.write_text(json.dumps(rows))
    return file


@pytest.fixture
def recipe(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    return tiny("language").replace(data=write_pairs(tmp_path / "pairs.json"), sample_share=0)


@pytest.fixture
def scored_pairs(monkeypatch):
    """Give the list of the pairs that the base model is run on."""
    scored = []
    fill = references.ReferencePass.fill

    def counting(self, base, examples, progress):
        if self.lacks(examples):
            scored.extend(base.family.task.reference.missing(examples))
        fill(self, base, examples, progress)

    monkeypatch.setattr(references.ReferencePass, "fill", counting)
    return scored


def two_steps(recipe, machine=None, **changes):
    """Take two steps on six pairs. Return those, the losses, the weights between the steps, and the last gradients."""
    plan = plain_plan(recipe, **{"clipping": "off", "max_grad_norm": "auto", "batch_size": 6} | changes)
    family = load_family(plan.recipe)
    pairs = Dataset.read(plan.recipe).preprocessed(family).training[:6]
    with open_trainer(family, plan, Device(machine or hardware.this_cpu()), pairs, lambda *_: None) as trainer:
        engine = trainer.engine
        batch = trainer.collator.for_training(pairs, seed=0)
        first_loss = trainer.train_step(1, batch, 1e-3).item()
        weights = {name: engine.get(tensor) for name, tensor in engine.tensors.items()}
        before = {name: engine.get(tensor) for name, tensor in engine.state()[0].items()}
        second_loss = trainer.train_step(2, batch, 0.0).item()
        after = {name: engine.get(tensor) for name, tensor in engine.state()[0].items()}
        means = [f"{name}/mean" for name in engine.trained() if f"{name}/mean" in after]
        gradients = {name.removesuffix("/mean"): 10 * (after[name] - 0.9 * before[name]).flatten() for name in means}
    return pairs, (first_loss, second_loss), weights, gradients


def log_probability(model, sequence):
    ids = torch.tensor([sequence.ids.tolist()])
    of_tokens = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return of_tokens[torch.from_numpy(sequence.is_trained[1:])].sum()


@pytest.mark.parametrize(("pack", "changes"), [(False, {}), (True, LEAN)], ids=["padded", "packed and lean"])
def test_loss_and_gradients_are_those_of_plain_pytorch_with_a_second_model(recipe, tmp_path, pack, changes):
    base = tmp_path / "base"  # It has dropout, which must be off.
    shutil.copytree(recipe.model, base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.5}))
    recipe = recipe.replace(model=base, options={"pack": pack, "beta": 0.3})
    pairs, losses, weights, gradients = two_steps(recipe, **changes)

    frozen = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    model = copy.deepcopy(frozen).requires_grad_(True)
    model.load_state_dict(weights, strict=False)

    def gain(sequence):
        return log_probability(model, sequence) - log_probability(frozen, sequence)

    loss = torch.stack([-F.logsigmoid(0.3 * (gain(pair) - gain(pair.rejected))) for pair in pairs]).mean()
    loss.backward()
    assert losses == pytest.approx((LN_2, loss.item()), rel=1e-4) and loss < 0.9 * LN_2
    plain_gradients = {name: weight.grad.flatten() for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, plain_gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_the_reference_is_the_base_as_it_is_quantized(recipe):
    two_steps(recipe, lora=4)  # Its cache must not serve the next.
    _, (first, second), _, _ = two_steps(recipe, lora=4, frozen_precision="nf4")
    assert first == pytest.approx(LN_2, abs=1e-5) and second < first


@pytest.mark.gpu
def test_it_trains_in_fp16_on_a_gpu(recipe):
    _, (first, second), _, _ = two_steps(recipe, hardware.find("here"), precision="fp16-true", **LEAN)
    assert first == pytest.approx(LN_2, abs=2e-3) and second < 0.95 * first


def losses_of(run):
    return [step["loss"] for step in run.history.steps]


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(recipe, train_here, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/encoded").touch()
    assert train_here(recipe.replace(steps=1)).status == "finished"


def test_a_run_learns_the_order_and_resumes_exactly_without_its_cache(recipe, train_here, tmp_path, scored_pairs):
    whole = train_here(recipe)
    assert (whole.before["loss"], whole.before["preferred"]) == pytest.approx((LN_2, 0.5), abs=1e-5)
    assert whole.after["preferred"] == 1 and losses_of(whole)[0] == pytest.approx(LN_2, abs=1e-5)
    assert len(scored_pairs) == len({pair.digest for pair in scored_pairs}) > 0

    scored_pairs.clear()
    out = tmp_path / "run"
    train_here(recipe, out, should_stop=lambda: nbmem.Run(out).steps == 2)
    assert nbmem.Run(out).steps == 2
    shutil.rmtree(tmp_path / "cache")
    resumed = train_here(recipe, out)
    assert not scored_pairs  # The first start found them in the cache, and the second in its folder.
    assert losses_of(resumed) == losses_of(whole)
    torch.testing.assert_close(*(load_file(run.folder / "model/model.safetensors") for run in (whole, resumed)))


@pytest.mark.slow
def test_a_backup_takes_the_reference_to_another_machine(recipe, capsys, tmp_path):
    recipe = recipe.replace(backup=tmp_path / "drive", steps=2)
    first = nbmem.train(recipe, tmp_path / "run")
    assert first.verdict in " ".join(capsys.readouterr().err.split())  # A script is told it too.
    scores = load_file(RunFolder(first.folder).reference)
    for gone in ("run", "cache"):
        shutil.rmtree(tmp_path / gone)
    longer = nbmem.train(recipe.replace(steps=4), tmp_path / "run")
    now = load_file(RunFolder(longer.folder).reference)
    assert longer.steps == 4 and len(now["keys"]) > len(scores["keys"])
    assert torch.equal(now["values"][: len(scores["keys"])], scores["values"])
    assert longer.after["loss"] < 0.9 * LN_2


@pytest.mark.slow
def test_replay_can_be_asked_for_beside_it(recipe, train_here, tmp_path):
    (tmp_path / "general.txt").write_text("The ferry leaves at nine, and is back by noon. " * 40)
    run = train_here(recipe.replace(replay=0.25, replay_data=tmp_path / "general.txt"))
    assert losses_of(run)[0] == pytest.approx(LN_2, abs=1e-3) and run.after["preferred"] == 1 and "drift" in run.after


def test_pairs_that_a_checkpoint_has_not_met_are_scored_by_the_base(recipe, tmp_path):
    pairs, (_, expected), weights, _ = two_steps(recipe)
    shutil.rmtree(tmp_path / "cache")
    torch.save(weights, tmp_path / "trained.pt")
    plan = plain_plan(recipe)
    family = load_family(plan.recipe)
    Dataset.read(plan.recipe).preprocessed(family)
    saved = [tmp_path / "trained.pt"]
    with open_trainer(family, plan, Device(hardware.this_cpu()), pairs, lambda *_: None, saved) as trainer:
        loss = trainer.train_step(2, trainer.collator.for_training(pairs, seed=0), 0.0).item()
    assert loss == pytest.approx(expected, rel=1e-4) and loss < 0.95 * LN_2


def trained_parts(recipe):
    listing, _ = tokenized(recipe)
    parts = [[one["text"][start:end] for start, end in one["trained"]] for one in listing["examples"]]
    return parts, [one["reason"] for one in listing["skipped"]]


def test_the_objective_says_which_answers_train(recipe):
    assert trained_parts(recipe)[0][1] == ["Yes, it is.<|end|>", "No!<|end|>"]
    assert trained_parts(recipe.replace(objective="sft"))[0][1] == ["Yes, it is.<|end|>"]


def test_plain_texts_train_after_the_start_that_they_share(recipe, tmp_path):
    rows = [{"chosen": "The sky is blue.", "rejected": f"The sky is {word}"} for word in ("grey.", "x" * 300)]
    (tmp_path / "texts.json").write_text(json.dumps(rows))
    parts, (reason,) = trained_parts(recipe.replace(data=tmp_path / "texts.json"))
    assert parts == [["blue.</s>", "grey.</s>"]] and "does not end within `max_tokens=256`" in reason


def test_pairs_beside_other_rows_are_a_question(recipe, tiny, tmp_path):
    shutil.copytree(tiny("language").data, tmp_path / "both")
    write_pairs(tmp_path / "both/pairs.json")
    both = recipe.replace(data=tmp_path / "both")
    with pytest.raises(InputError, match="24 of the 44 examples are preference pairs") as raised:
        trained_parts(both)
    assert [len(trained_parts(both.replace(objective=one))[0]) for one in raised.value.choices] == [44, 24]


def test_settings_that_would_do_nothing_are_refused(recipe, tiny):
    with pytest.raises(InputError, match="needs rows with a chosen and a rejected answer"):
        trained_parts(tiny("language").replace(objective="dpo"))
    with pytest.raises(InputError, match="`beta` is for DPO"):
        trained_parts(recipe.replace(objective="sft", options={"beta": 0.5}))
    with pytest.raises(InputError, match="`objective=dpo` is for language models"):
        load_family(nbmem.Recipe("whisper-tiny", objective="dpo"))
    assert load_family(nbmem.Recipe("sd-1.5", objective="sft"))


def test_the_default_learning_rate_is_a_tenth(recipe, forecast_here):
    asked = recipe.replace(lr="auto")
    dpo, sft = (forecast_here(asked.replace(objective=one)).plan.recipe for one in ("auto", "sft"))
    assert dpo.lr == pytest.approx(sft.lr / 10) and not dpo.replay


@pytest.mark.slow
def test_qwen3_4b_fits_a_free_colab(forecast_here):
    forecast = forecast_here(nbmem.Recipe("qwen3-4b", objective="dpo"), "t4")
    assert forecast.estimate.fits and forecast.plan.recipe.offload != "disk"
