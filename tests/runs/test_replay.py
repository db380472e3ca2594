"""Drift and replay: against transformers and plain PyTorch, through a run, and in the forecast."""

import json
import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, WhisperForConditionalGeneration

from nbmem import InputError, Recipe, hardware
from nbmem.api.model_card import model_card
from nbmem.data.unlabelled_audio import read_unlabelled_audio
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language import tiny_types, writing
from nbmem.models.language.replay import TextReplay
from nbmem.models.language.scoring import ScoredTask
from nbmem.models.replay import LEAST_REST
from nbmem.runs.folder import RunFolder
from nbmem.training.general_set import GeneralSet
from nbmem.training.loop import open_trainer
from nbmem.training.replay import ReplaySchedule
from nbmem.worker.doctor import plain_plan
from tests.data.test_mixture import write_sets
from tests.ranks.test_engines import history, losses, on_ranks  # noqa: F401

FIRST_TOKEN_OF_TOWERS = 280
LEAN = {"micro_batch_size": 2, "step_in_backward": True, "checkpointing": "deep", "offload": "cpu"}


@pytest.fixture
def chat(tiny, monkeypatch):
    monkeypatch.setattr(ScoredTask, "metrics", lambda *_: [])  # Writing answers to score would take most of the time.
    return tiny("language").replace(replay="auto", sample_share=0)


def loaded(recipe, machine=None, **changes):
    """Return the recipe's data, and a context that holds its base."""
    plan = plain_plan(recipe, **{"clipping": "off", "max_grad_norm": "auto"} | changes)
    family = load_family(plan.recipe)
    data = Dataset.read(plan.recipe).preprocessed(family)
    return data, open_trainer(family, plan, Device(machine or hardware.this_cpu()), data.general, lambda *_: None)


def plain_log_probs(model, row):
    return model(row["ids"][None]).logits[0, row["places"]].log_softmax(-1)


def plain_divergences(model, row):
    """Return the KL at each place from torch's own `kl_div`, with all other tokens gathered into one."""

    def with_rest(log_probs):
        return torch.cat([log_probs, (1 - log_probs.exp().sum(1, keepdim=True) + LEAST_REST).log()], 1)

    own = plain_log_probs(model, row).gather(1, row["top_ids"].long())
    return F.kl_div(with_rest(own), with_rest(row["top_log_probs"]), log_target=True, reduction="none").sum(1)


def check_recordings(recipe, model, tolerance=1e-4, machine=None):
    data, base = loaded(recipe, machine, replay=0.5)
    with base as trainer:
        general = GeneralSet.record(trainer, data, 3, answers=False)
        assert general.drift(trainer) < tolerance
    # A random model also writes its towers' tokens, which transformers takes for pictures and sound.
    rows = [row for row, _ in general.held_out + general.replayed if row["ids"].max() < FIRST_TOKEN_OF_TOWERS]
    assert len(rows) > 2
    for row in rows:
        with torch.no_grad():
            expected = plain_log_probs(model, row).topk(row["top_ids"].shape[1]).values
        torch.testing.assert_close(row["top_log_probs"], expected, atol=tolerance, rtol=0)
    return general


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen3_5", "gemma4", "lfm2"))]
)
def test_the_base_records_its_own_probabilities_and_has_no_drift(chat, tmp_path, kind):
    recipe = chat.replace(model=tiny_types.write_tiny_model(tmp_path, kind))
    general = check_recordings(recipe, tiny_types.tiny_model(kind).eval())
    texts = {tuple(row["ids"].tolist()) for row, _ in general.held_out + general.replayed}
    assert len(texts) == len(general.held_out) + 3


@pytest.mark.gpu
def test_recording_and_replay_on_a_gpu(chat, train_here):
    check_recordings(chat, AutoModelForCausalLM.from_pretrained(chat.model), 1e-3, hardware.find("here"))
    run = train_here(chat.replace(precision="fp16-true", **LEAN | {"offload": "auto"}, sample_share=0.1))
    assert 0 < run.forgetting["drift"] < 1


def test_a_chat_model_writes_chats_and_a_plain_one_text(chat, tmp_path, monkeypatch):
    def first_text(recipe):
        data, base = loaded(recipe)
        with base as trainer:
            (row,) = trainer.family.replay.record(trainer, trainer.family.replay.held_out(data.general)[:1])
            decode = trainer.family.task.processor.tokenizer.decode
            return decode(row["ids"][: row["places"][0] + 1])

    monkeypatch.setattr("nbmem.models.language.model.CausalModel.find_untrained", lambda *_: [])
    prompt = first_text(chat)
    assert prompt.startswith("<|user|>" + writing.PROMPT_OPENINGS[0]) and prompt.endswith("<|end|>\n<|assistant|>")
    shutil.copytree(chat.model, tmp_path / "plain")
    (tmp_path / "plain/chat_template.jinja").unlink()
    assert first_text(chat.replace(model=tmp_path / "plain")) == writing.TEXT_OPENINGS[0]


@pytest.mark.parametrize("changes", [{}, LEAN])
def test_an_update_has_the_loss_and_gradients_of_plain_pytorch(chat, changes):
    model = AutoModelForCausalLM.from_pretrained(chat.model)
    data, base = loaded(chat, **changes)
    with base as trainer:
        general = GeneralSet.record(trainer, data, 5, answers=False)
        torch.manual_seed(0)
        for name, weight in model.named_parameters():
            weight.data += 0.02 * torch.randn_like(weight)
            trainer.engine.overwrite(trainer.engine.tensors[name], weight.data)
        drift = general.drift(trainer)
        loss = trainer.replay_step(1, trainer.collator.for_replay(general.replayed), 0.0).item()
        state = {name: trainer.engine.get(tensor) for name, tensor in trainer.engine.state()[0].items()}

    rows = [row for row, _ in general.replayed]
    weights = torch.cat([row["weights"] for row in rows])
    expected = (torch.cat([plain_divergences(model, row) for row in rows]) * weights).sum() / weights.sum()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-3) and loss > 1e-3
    for name, weight in model.named_parameters():  # After one step, AdamW's mean is a tenth of the gradient.
        torch.testing.assert_close(10 * state[f"{name}/mean"].flatten(), weight.grad.flatten(), atol=1e-6, rtol=1e-3)

    original = AutoModelForCausalLM.from_pretrained(chat.model)
    with torch.no_grad():
        held = [row for row, _ in general.held_out]
        assert drift == pytest.approx(
            torch.cat([plain_divergences(model, row) for row in held]).mean().item(), rel=1e-3
        )
        own, of_base = (torch.cat([plain_log_probs(one, row) for row in held]) for one in (model, original))
        assert drift <= F.kl_div(own, of_base, log_target=True, reduction="batchmean")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma4", {"optimizer": "adafactor", "step_in_backward": True}),
        ("qwen3_5", {"precision": "fp16-true", "checkpointing": "blocks"}),
        ("llama", {"lora": 4, "frozen_precision": "nf4"}),
        ("llama", {"precision": "int12", "optimizer": "adafactor", "step_in_backward": True, "offload": "disk"}),
    ],
)
def test_replay_pulls_a_model_back_under_other_techniques(chat, tmp_path, kind, changes):
    data, base = loaded(chat.replace(model=tiny_types.write_tiny_model(tmp_path, kind)), **changes)
    with base as trainer:
        general = GeneralSet.record(trainer, data, 4, answers=False)
        torch.manual_seed(0)
        for weight in trainer.engine.trained().values():  # Steps on a task would also leave their momentum.
            value = trainer.engine.get(weight)
            trainer.engine.overwrite(weight, value + 0.03 * torch.randn_like(value))
        on_replayed = GeneralSet(general.replayed)  # A random model has nothing in common between its texts.
        drift = on_replayed.drift(trainer)
        for step in range(1, 13):
            trainer.replay_step(step, trainer.collator.for_replay(general.replayed), 2e-3 * (1 - step / 13))
        assert on_replayed.drift(trainer) < 0.8 * drift


@pytest.mark.parametrize(("share", "batch_size"), [(0.25, 8), (0.125, 8), (0.4, 5), (1, 3), (0.05, 2)])
def test_the_schedule_replays_its_share_and_every_row_alike(share, batch_size):
    schedule = ReplaySchedule.of(Recipe(replay=share, batch_size=batch_size).decided())
    updates = [schedule.indices(step, set_size=7) for step in range(1, 401)]
    counts = Counter(index for update in updates for index in update)
    assert counts.total() == pytest.approx(share * batch_size * 400, rel=0.01)
    assert max(counts.values()) - min(counts.values()) <= 1 and len(counts) == 7
    assert max(map(len, updates)) <= batch_size


def test_replay_is_the_default_and_lowers_the_drift(chat, start, tmp_path):
    recipe = chat.replace(steps=16, eval_every=16, sample_share=0.1)
    default, without = start(recipe, tmp_path / "default"), start(recipe.replace(replay=0), tmp_path / "without")
    assert default.recipe.replay > 0
    assert default.history.steps[0]["loss"] == without.history.steps[0]["loss"]
    assert 0 < default.forgetting["drift"] < without.forgetting["drift"]
    for ours, theirs in zip(default.forgetting["answers"], without.forgetting["answers"], strict=True):
        assert (ours["input"], ours["before"]) == (theirs["input"], theirs["before"])
    assert any(answer["after"] != answer["before"] for answer in without.forgetting["answers"])


def test_a_run_resumes_exactly_from_its_backup_and_never_records_twice(chat, start, tmp_path, monkeypatch):
    recipe = chat.replace(steps=6, replay=0.5, clipping="previous", max_grad_norm=1e-3)
    whole = start(recipe, tmp_path / "whole")
    monkeypatch.setattr(TextReplay, "record", lambda *_: pytest.fail("The base was asked again."))
    recipe = recipe.replace(backup=tmp_path / "backup")
    assert start(recipe, tmp_path / "run", stop_after=4).status == "stopped"  # Its set comes from the cache.

    shutil.rmtree(tmp_path / "run")
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "another machine"))
    resumed = start(recipe, tmp_path / "run")
    weights = [load_file(run.model / "model.safetensors") for run in (resumed, whole)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert resumed.forgetting["drift"] == whole.forgetting["drift"]


def test_the_users_text_is_replayed_and_cannot_change_midway(chat, start, tmp_path):
    general = tmp_path / "general.jsonl"
    rows = [{"prompt": f"Say {word}.", "answer": word} for word in ("red", "green", "blue")]
    general.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    recipe = chat.replace(replay_data=general, replay=0.25)
    run = start(recipe, tmp_path / "run", stop_after=2)
    replayed = GeneralSet.read(RunFolder(run.folder), Dataset()).replayed
    tokenizer = AutoTokenizer.from_pretrained(chat.model)
    answers = {tokenizer.decode(row["ids"][row["places"][1:]]) for row, _ in replayed}
    assert answers == {"red", "green", "blue"}

    other = tmp_path / "other.jsonl"
    other.write_text(general.read_text().replace("red", "pink"))
    assert "`replay_data` no longer holds" in start(recipe.replace(replay_data=other), tmp_path / "run").error
    assert start(None, tmp_path / "run").status == "finished"


def test_whisper_replays_audio_without_transcripts(tiny, start, tmp_path):
    recipe = tiny("whisper").replace(sample_share=0, steps=2)
    (tmp_path / "audio").mkdir()
    for clip in Dataset.read(recipe).training[:3]:
        shutil.copy(clip.file, tmp_path / "audio")
    (tmp_path / "audio/broken.wav").write_bytes(b"no sound")
    recipe = recipe.replace(replay_data=tmp_path / "audio")

    data, base = loaded(recipe, replay=0.5)
    assert len(data.general) == 3 and "broken.wav" in data.notices[-1]
    model = WhisperForConditionalGeneration.from_pretrained(recipe.model).eval()
    with base as trainer:
        general = GeneralSet.record(trainer, data, 2)
        assert general.drift(trainer) < 1e-5
        for row, clip in general.replayed:
            features = trainer.family.task.encoders()[0].inputs(clip)["features"]
            with torch.no_grad():
                logits = model(features[None], decoder_input_ids=row["ids"][None]).logits[0]
            expected = logits.log_softmax(-1).gather(1, row["top_ids"].long())
            torch.testing.assert_close(row["top_log_probs"], expected, atol=1e-4, rtol=0)

    run = start(recipe.replace(train="decoder"), tmp_path / "run")
    assert run.recipe.replay == 0.25 and run.recipe.encoders == "cache" and run.forgetting["drift"] > 0


def test_long_audio_is_cut_into_equal_clips(tiny):
    file = Dataset.read(tiny("whisper")).training[0].file
    (whole,) = read_unlabelled_audio(file, max_s=30).examples
    parts = read_unlabelled_audio(file, max_s=whole.duration_s / 2.5).examples
    third_s = whole.duration_s / 3
    assert [part.span_s for part in parts] == [pytest.approx((index * third_s, third_s)) for index in range(3)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "sd-1.5", "replay": 0.25}, "has no replay"),
        ({"model": "sd-1.5", "replay_data": "."}, "Remove `replay_data`"),
        ({"model": "whisper-tiny", "replay": 0.25}, "Set `replay_data`"),
        ({"model": "smollm2-135m", "replay": 0.25, "random_weights": True}, "knows nothing"),
    ],
)
def test_replay_is_refused_where_it_cannot_work(start, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        start(Recipe(data=tmp_path, **settings), tmp_path / "run")


@pytest.mark.slow
def test_two_ranks_replay_as_one_process_does(tiny, on_ranks, tmp_path, monkeypatch):  # noqa: F811
    chat = tiny("language").replace(sample_share=0)
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    # Each update has one row, so that one rank has only a filler, or three, which they share unevenly.
    cases = [
        (chat.replace(replay=0.25, batch_size=2), {"steps": 3}),
        (chat.replace(replay=1, batch_size=3, sample_share=0.1), {"engine": "fsdp", "step_in_backward": True}),
    ]
    for several, one in zip(on_ranks(cases), on_ranks(cases, 1), strict=True):
        assert losses(several) == pytest.approx(losses(one), rel=1e-4)
        assert history(several).forgetting["drift"] == pytest.approx(history(one).forgetting["drift"], rel=1e-2)


def test_the_forecast_counts_replay(chat, forecast_here):
    recipe = chat.replace(steps=400)
    without, default, more = (forecast_here(recipe.replace(replay=share)).estimate for share in (0, "auto", 1))
    assert without.seconds_per_step < default.seconds_per_step < more.seconds_per_step
    assert default.total_seconds - without.total_seconds > 400 * (default.seconds_per_step - without.seconds_per_step)
    assert more.phases["training"] > without.phases["training"]  # These examples are shorter than a written chat.
    assert forecast_here(chat.replace(random_weights=True)).plan.recipe.replay == 0


def test_a_mixture_sets_the_epoch_and_resumes(chat, start, tmp_path):
    mine, large = write_sets(tmp_path, mine=10, large=100)
    recipe = chat.replace(data={mine: 1, large: 0.5}, steps="auto", epochs=1, replay=0)
    assert start(recipe, tmp_path / "run", stop_after=1).recipe.steps == 3  # Eight of mine, and four others.
    assert "no longer holds" in start(recipe.replace(data={mine: 1, large: 2}), tmp_path / "run").error
    run = start(recipe, tmp_path / "run")
    assert run.status == "finished" and str(tmp_path) not in model_card(run, "mixed")
