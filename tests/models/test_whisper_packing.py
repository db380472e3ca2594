"""Short clips that share Whisper's window."""

import random
from collections import Counter

import numpy as np
import pytest
import soundfile

from nbmem import InputError, Recipe
from nbmem.api import checks
from nbmem.data.audio import load_audio
from nbmem.data.clips import Clip
from nbmem.data.keypad import write_keypad_clips
from nbmem.forecast.training_defaults import with_training_defaults
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.whisper.windows import GAP_S, Window, load_window
from nbmem.runs.folder import RunFolder

PACKED = {"options": {"pack": True}}


@pytest.mark.parametrize("seed", range(5))
def test_every_clip_is_met_in_windows_that_fit_and_keep_languages_apart(seed):
    rng, family = random.Random(seed), load_family(Recipe("whisper-tiny", **PACKED))
    clips = [
        Clip(str(at), "a" * rng.randrange(1, 150), duration_s=rng.uniform(1, 8), language=rng.choice(["en", "sw"]))
        for at in range(rng.randrange(100, 300))
    ]
    clips += [Clip("silent", duration_s=1), Clip("timed", "a", duration_s=1, segments=((0, 1, "a"),))]
    epochs = [family.task.batches(clips, 4, random.Random(epoch)) for epoch in range(4)]
    assert len(set(map(len, epochs))) == 1 and len(epochs[0]) < len(clips) / 4 / 2 and epochs[0] != epochs[1]
    for batches in epochs:
        windows = [one for batch in batches for one in batch]
        shared = [one for one in windows if isinstance(one, Window)]
        assert {len(batch) for batch in batches} == {4} and 0.15 < 1 - len(shared) / len(windows) < 0.4
        assert {clip for one in windows for clip in getattr(one, "clips", [one])} == set(clips)
        assert max(Counter(clip for one in shared for clip in one.clips).values()) == 1
        for one in shared:
            assert one.duration_s <= 30 and len(family.task.tokens.labels(one)) <= 448
            assert {clip.language for clip in one.clips} == {one.language} != {""}
            assert one.text.split() == [clip.text for clip in one.clips]


@pytest.fixture
def short(tiny, tmp_path):
    """Cuts of 0.3 s, so that several fit the tiny model's window."""
    write_keypad_clips(tmp_path / "data", clips=20, seed=0)
    for file in (tmp_path / "data").rglob("*.wav"):
        sound, rate = soundfile.read(file)
        soundfile.write(file, sound[: int(0.3 * rate)], rate)
    return tiny("whisper").replace(data=tmp_path / "data", sample_share=0)


def test_a_window_sounds_as_its_clips_in_the_order_of_their_texts(short):
    recipe = short.replace(**PACKED)
    family = load_family(recipe)
    batches = family.task.batches(Dataset.read(recipe).preprocessed(family).training, 4, random.Random(0))
    window = next(one for batch in batches for one in batch if isinstance(one, Window))
    sound = load_window(window, 16000)
    start = 0
    for clip in (load_audio(one, 16000) for one in window.clips):
        assert np.array_equal(sound[start : start + len(clip)], clip)
        start += len(clip) + round(GAP_S * 16000)
    assert len(sound) / 16000 == pytest.approx(window.duration_s, abs=0.01)


def test_validation_is_not_packed_and_a_resume_is_exact(short, train_here, tmp_path):
    recipe = short.replace(**PACKED, train="decoder")
    plain = train_here(short)
    packed = train_here(recipe)
    assert packed.before == plain.before and packed.losses[0] != plain.losses[0]
    assert packed.recipe.encoders == "resident" and packed.peak_bytes <= packed.forecast_bytes
    out = tmp_path / "run"
    train_here(recipe, out, should_stop=lambda: b'"step": 1' in (out / "events.jsonl").read_bytes())
    assert train_here(recipe, out).losses == packed.losses


def test_by_default_short_clips_are_packed_unless_the_batch_is_set_or_the_encoder_is_frozen():
    def batch_and_steps(seconds, stored=None, **settings):
        task = load_family(Recipe("whisper-tiny", **settings)).task
        task.from_data = stored
        clips = [Clip(str(at), "a", duration_s=seconds) for at in range(240)]
        batch_size = task.default_batch_size(clips, 8)
        return batch_size, len(task.batches(clips, batch_size, random.Random(0)))

    padded = 8, 30
    assert batch_and_steps(0.5) == (1, 40) and batch_and_steps(7.2) == (1, 80)
    assert batch_and_steps(12) == batch_and_steps(0.5, batch_size=8) == batch_and_steps(0.5, train="decoder") == padded
    # A run from before `auto` goes on as it began: padded, or with as many clips in a window as fit.
    assert batch_and_steps(0.5, stored={}) == padded and batch_and_steps(0.5, stored={}, **PACKED) == (1, 8)


@pytest.mark.parametrize(
    ("model", "seconds", "settings", "lr"),
    [
        ("whisper-tiny", 12, {}, 5e-5),
        ("whisper-tiny", 1, {}, 2e-5),
        ("whisper-tiny", 1, {"batch_size": 8}, 5e-5),
        ("whisper-tiny", 1, {"batch_size": 2, "options": {"pack": "true"}}, 2e-5),
        ("whisper-tiny", 1, {"lora": 8}, 5e-4),
        ("whisper-tiny", 1, {"lr": 1e-4}, 1e-4),
        ("whisper-tiny", 12, {"replay_data": "podcasts"}, 2e-5),
        ("whisper-small", 1, {}, 1e-5),
    ],
)
def test_packing_and_replay_limit_the_default_learning_rate(model, seconds, settings, lr):
    recipe = Recipe(model, **settings)
    clips = [Clip(str(at), "a", duration_s=seconds) for at in range(240)]
    decided, _ = with_training_defaults(recipe, load_family(recipe), clips)
    assert decided.lr == lr


def test_a_default_run_packs_as_it_was_forecast_to_and_resumes_so(short, train_here, forecast_here, tmp_path):
    recipe = short.replace(batch_size="auto", steps=2)
    assert forecast_here(short).estimate.recipe.batch_size == short.batch_size
    batch_size = forecast_here(recipe).estimate.recipe.batch_size
    out = tmp_path / "run"
    train_here(recipe, out, should_stop=lambda: b'"step": 1' in (out / "events.jsonl").read_bytes())
    assert batch_size < 4
    losses = train_here(recipe, out).losses
    assert losses == train_here(recipe.replace(batch_size=batch_size, **PACKED)).losses
    assert losses == train_here(forecast_here(recipe).estimate.recipe).losses  # As `nbmem plan` prints it.
    assert not checks.check_resumable(recipe, RunFolder(out))


def test_the_forecast_suggests_it_for_short_clips_only(short, tiny, forecast_here):
    assert "With `pack`, about 4 of them" in str(forecast_here(short).advised().advice)
    assert "`pack`" not in str(forecast_here(short.replace(train="decoder")).advised().advice)
    assert (
        forecast_here(short.replace(**PACKED)).advised().advice == forecast_here(tiny("whisper")).advised().advice == []
    )
    with pytest.raises(InputError, match="`pack` draws its windows afresh"):
        forecast_here(short.replace(**PACKED, train="decoder", encoders="cache")).estimate  # noqa: B018
