import copy
import json

import pytest
import torch
from torch import nn

import nbmem
from nbmem import InputError
from nbmem.memory.tiers import Tiers


class Tied(nn.Module):
    """With a tied head, a weight that two blocks share, a layer that never runs, dropout and BatchNorm."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.head.weight, self.blocks[3].mix.weight = self.embed.weight, self.blocks[0].mix.weight

    def forward(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = block(hidden=hidden)
        return nn.functional.cross_entropy(self.head(hidden).float(), ids.roll(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.unused = nn.BatchNorm1d(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.wide = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, hidden):
        return hidden + self.wide(nn.functional.dropout(self.mix(self.norm(hidden)), 0.1, self.training))


IDS = torch.arange(64) % 50


def take_steps(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        optimizer.backward(model(IDS))
        optimizer.step()


@pytest.mark.parametrize(
    "settings",
    [
        {"step_in_backward": True},
        {"checkpointing": "deep", "step_in_backward": True},
        {"offload": "cpu"},
        {"offload": "disk", "step_in_backward": True},
        {"offload": "disk", "checkpointing": "deep", "step_in_backward": True},
    ],
    ids=str,
)
def test_techniques_equal_a_plain_loop_and_come_off_again(settings):
    model, plain = Tied(), Tied()
    optimizer = nbmem.prepare(model, clipping="off", lr=1e-4, **settings)
    take_steps(model, optimizer, range(3))
    optimizer.undo()
    other = torch.optim.AdamW(plain.parameters(), lr=1e-4, weight_decay=0)
    for step in range(3):
        torch.manual_seed(step)
        plain(IDS).backward()
        other.step()
        other.zero_grad()
    weights, expected = model.state_dict(), plain.state_dict()
    # A bias before BatchNorm has a gradient of rounding noise, which AdamW turns into a full step.
    for name in (name for name in expected if not name.endswith(("bias", "running_mean"))):
        torch.testing.assert_close(weights[name], expected[name], rtol=1e-4, atol=5e-6, msg=name)
    assert model.head.weight is model.embed.weight
    assert not any("forward" in vars(module) for module in model.modules())
    model(IDS).backward()
    assert model.embed.weight.grad is not None


def test_preparing_again_undoes_the_last_time():
    model = Tied()
    original = copy.deepcopy(model.state_dict())
    first = nbmem.prepare(model, precision="bf16-mixed", train="last:1", frozen_precision="nf4", offload="disk")
    take_steps(model, first, range(1))
    with pytest.raises(InputError, match="undo"):
        model.state_dict()
    second = nbmem.prepare(model)
    assert model.state_dict().keys() == original.keys()
    assert torch.equal(model.blocks[1].mix.weight, original["blocks.1.mix.weight"])
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in model.parameters())
    take_steps(model, second, range(1))
    with pytest.raises(InputError, match="prepared again"):
        first.backward(model(IDS))


@pytest.mark.parametrize("settings", [{"precision": "int12"}, {"train": "last:1", "frozen_precision": "int8"}], ids=str)
def test_torchs_own_transformer_runs_on_packed_or_quantized_weights(settings):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True), 3)
    inputs = torch.randn(2, 5, 32)
    expected = model(inputs).detach()
    nbmem.prepare(model, **settings)
    assert torch.allclose(model(inputs).float(), expected, atol=0.05)
    with torch.no_grad():  # Here torch has a fast path, which does not call the linear layers.
        assert torch.allclose(model.eval()(inputs).float(), expected, atol=0.05)


def test_undoing_quantization_keeps_the_trained_batch_norm_statistics():
    model = Tied()
    optimizer = nbmem.prepare(model, train="last:1", frozen_precision="int8")
    take_steps(model, optimizer, range(2))
    trained_mean = model.blocks[-1].norm.running_mean.clone()
    optimizer.undo()
    assert trained_mean.any() and torch.equal(model.blocks[-1].norm.running_mean, trained_mean)


def test_the_state_dict_and_a_scheduler_carry_a_loop_on_exactly(tmp_path):
    settings = {"precision": "fp16-true", "optimizer": "adamw-8bit", "step_in_backward": True, "lr": 1e-3}
    model = Tied()
    optimizer = nbmem.prepare(model, **settings)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    take_steps(model, optimizer, range(2))
    scheduler.step()
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
    take_steps(model, optimizer, range(2, 4))

    weights, state = torch.load(tmp_path / "state.pt", weights_only=True)
    again = Tied()
    again.load_state_dict(weights)
    other = nbmem.prepare(again, **settings)
    other.load_state_dict(state)
    take_steps(again, other, range(2, 4))
    assert other.param_groups[0]["lr"] == 5e-4
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_misuse_is_named():
    model = Tied()
    for settings, message in [({"batch_size": 2}, "no setting"), ({"precision": "auto"}, "cannot decide")]:
        with pytest.raises(InputError, match=message):
            nbmem.prepare(model, **settings)
    with pytest.raises(InputError, match="No repeated blocks"):
        nbmem.prepare(nn.Linear(2, 2), checkpointing="blocks")
    with nbmem.dry_run("t4"), pytest.raises(InputError, match="built there"):
        nbmem.prepare(model)
    optimizer = nbmem.prepare(model, step_in_backward=True)
    with pytest.raises(InputError, match=r"in place of loss\.backward"):
        optimizer.step()
    optimizer.backward(model(IDS))
    with pytest.raises(InputError, match="accumulate=True"):
        optimizer.backward(model(IDS))


def test_distilgpt2_learns_in_half_the_memory_as_forecast():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    lean = {"precision": "fp16-true", "optimizer": "adafactor", "checkpointing": "blocks"}
    ids = AutoTokenizer.from_pretrained(name)(
        "A free GPU holds fourteen and a half gibibytes.", return_tensors="pt"
    ).input_ids
    model = AutoModelForCausalLM.from_pretrained(name).half()

    def train(model, device):
        optimizer = nbmem.prepare(model, step_in_backward=True, lr=1e-4, **lean)
        for _ in range(4):
            loss = model(ids.to(device), labels=ids.to(device)).loss
            optimizer.backward(loss)
            optimizer.step()
            yield loss.item()

    with nbmem.dry_run() as forecast:
        list(train(AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.half), forecast.device))
    with nbmem.track() as measured:
        losses = list(train(model, measured.device))
    assert losses[-1] < losses[0] - 0.2
    assert measured.peak_bytes == pytest.approx(forecast.peak_bytes, rel=0.03)
    assert measured.peak_bytes < 16 * model.num_parameters() / 2


def llama(dtype=torch.float32):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).to(dtype)


def loss_of(model):
    return model(IDS.view(4, 16), labels=IDS.view(4, 16)).loss


@pytest.mark.parametrize(
    ("loaded", "settings", "left"),
    [
        (torch.bfloat16, {"precision": "fp16-true"}, torch.float16),
        (torch.bfloat16, {"precision": "fp16-mixed", "train": "last:1"}, torch.float32),
        (torch.float16, {"offload": "cpu"}, torch.float32),
        (torch.bfloat16, {"precision": "bf16-true"}, torch.bfloat16),
        (torch.float32, {"precision": "fp16-true"}, torch.float32),
    ],
    ids=str,
)
def test_undo_keeps_what_was_learned(loaded, settings, left):
    model = llama(loaded)
    nbmem.prepare(model, **settings).undo()
    assert model.dtype == loaded
    optimizer = nbmem.prepare(model, **settings)
    optimizer.backward(loss_of(model))
    optimizer.step()
    trained = {name: optimizer._engine.get(weight).float() for name, weight in model.named_parameters()}
    optimizer.undo()
    assert {weight.dtype for weight in model.parameters()} == {left} and loss_of(model).isfinite()
    assert all(torch.equal(weight.float(), trained[name]) for name, weight in model.named_parameters())


def true_norm():
    model = llama()
    loss_of(model).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed", "fp16-true"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_clipping_by_hand_sees_the_true_norm_and_takes_effect(precision):
    model = llama()
    optimizer = nbmem.prepare(model, precision=precision, clipping="off")
    optimizer.backward(loss_of(model) / 2)
    optimizer.backward(loss_of(model) / 2)
    assert optimizer.grad_norm == pytest.approx(true_norm(), rel=0.01)
    if precision == "fp16-true":
        optimizer.unscale_()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1).item() == pytest.approx(true_norm(), rel=0.01)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(0.1, rel=0.01)


def clip_by_hand(parameters, limit):
    for weight in parameters:
        if weight.grad is not None:
            weight.grad = weight.grad.clamp(-limit, limit)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, clip_by_hand])
@pytest.mark.parametrize(
    ("settings", "accumulate", "cure"),
    [
        ({"step_in_backward": True}, False, "optimizer.grad_norm"),
        ({"precision": "fp16-true"}, False, "unscale_"),
        ({"precision": "fp16-mixed"}, True, "unscale_"),
    ],
    ids=str,
)
def test_clipping_by_hand_raises_where_it_cannot_be_right(clip, settings, accumulate, cure):
    model = llama()
    optimizer = nbmem.prepare(model, **settings)
    optimizer.backward(loss_of(model), accumulate=accumulate)
    assert optimizer.grad_norm == pytest.approx(true_norm(), rel=0.01)
    optimizer.step()

    optimizer.backward(loss_of(model), accumulate=accumulate)
    assert optimizer.grad_norm > 0  # Reading it leaves the guard on.
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=cure):
        clip(model.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    optimizer.undo()
    assert all(weight.grad is None for weight in model.parameters())


def test_other_models_are_clipped_as_ever_while_one_is_prepared():
    model = llama()
    optimizer = nbmem.prepare(model, step_in_backward=True)
    optimizer.backward(loss_of(model))
    assert nn.utils.clip_grad_norm_(llama().parameters(), 1.0) == 0


@pytest.mark.parametrize("settings", [{"offload": "disk"}, {"precision": "int12", "offload": "cpu"}], ids=str)
def test_a_prepare_that_fails_halfway_leaves_the_model_as_it_came(monkeypatch, settings):
    reserve = Tiers.reserve
    slots = []

    def reserve_only_nine(tiers, *arguments, **options):
        if len(slots) == 9:
            raise MemoryError
        slots.append(reserve(tiers, *arguments, **options))
        return slots[-1]

    model = llama()
    original = copy.deepcopy(model.state_dict())
    monkeypatch.setattr(Tiers, "reserve", reserve_only_nine)
    with pytest.raises(MemoryError):
        nbmem.prepare(model, train="*.layers.*", checkpointing="blocks", **settings)
    rounding = 1e-4 if "precision" in settings else 0
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=rounding)
    assert all(weight.requires_grad for weight in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


def test_attention_of_ones_own_with_grouped_queries_stays_linear_on_a_t4():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(64, 64)

        def forward(self, heads):
            heads = self.project(heads)
            return nn.functional.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], enable_gqa=True)

    with nbmem.dry_run("t4") as memory:
        model = nn.Sequential(Attention(), Attention())
        optimizer = nbmem.prepare(model, checkpointing="blocks")
        optimizer.backward(model(torch.ones(1, 8, 4096, 64)).sum())
    assert memory.peak_bytes < 8 * 4096 * 4096 * 4 / 4  # A quarter of one layer's scores.


def test_a_model_saved_while_prepared_keeps_its_cache(tmp_path):
    model = llama()
    optimizer = nbmem.prepare(model, checkpointing="blocks")
    optimizer.backward(loss_of(model))
    assert optimizer.grad_norm == pytest.approx(true_norm())
    assert model.model(IDS[None]).past_key_values is None
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["use_cache"] is True


def trainer_for(model, folder, optimizer=None, **arguments):
    from transformers import Trainer, TrainingArguments

    defaults = {"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}
    defaults |= {"learning_rate": 1e-3, "save_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    rows = [{"input_ids": row, "labels": row} for row in IDS.view(8, 8)]
    arguments = TrainingArguments(folder, **defaults | arguments)
    return Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"checkpointing": "blocks"}, 1e-4), ({"precision": "fp16-true", "step_in_backward": True}, 0.02)],
    ids=str,
)
def test_trainer_trains_saves_and_resumes_a_prepared_model_as_it_does_a_plain_one(tmp_path, settings, tolerance):
    def logged(trainer):
        return [one[key] for one in trainer.state.log_history[:4] for key in ("loss", "grad_norm", "learning_rate")]

    def trained(**how):
        model = llama()
        optimizer = nbmem.prepare(model, lr=1e-3, **settings)
        trainer = trainer_for(model, tmp_path / "ours", optimizer)
        optimizer.attach(trainer)
        trainer.train(**how)
        return trainer

    plain = trainer_for(llama(), tmp_path / "plain")
    plain.train()
    whole, resumed = trained(), trained(resume_from_checkpoint=str(tmp_path / "ours/checkpoint-2"))
    assert logged(whole) == pytest.approx(logged(plain), rel=tolerance)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert json.loads((tmp_path / "ours/checkpoint-4/config.json").read_text())["use_cache"] is True


def test_trainers_arguments_are_not_ignored_in_silence(tmp_path):
    model = llama()
    optimizer = nbmem.prepare(model, lr=1e-3, offload="cpu")
    for arguments, cure in [
        ({"learning_rate": 0.1}, "lr=0.1"),
        ({"max_grad_norm": 0}, "clipping='off'"),
        ({"gradient_checkpointing": True}, "give `checkpointing`"),
        ({"optim": "adafactor"}, "give `optimizer`"),
        ({}, "save_strategy"),
    ]:
        with pytest.raises(InputError, match=cure):
            optimizer.attach(trainer_for(model, tmp_path, **arguments))
    trainer = trainer_for(model, tmp_path, save_strategy="no")
    optimizer.attach(trainer)
    assert trainer.train().training_loss < loss_of(llama())
    with pytest.raises(InputError, match="attach"):
        trainer_for(model, tmp_path, nbmem.prepare(model)).train()
