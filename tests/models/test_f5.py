"""What is particular to F5-TTS: its text, its batches, its configs and what it samples."""

import random
import sys
from dataclasses import replace

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import nbmem
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing
from nbmem.errors import InputError
from nbmem.models.f5 import flow
from nbmem.models.f5.frames import frame_count
from nbmem.models.f5.sampler import pieces
from nbmem.models.f5.text import Vocabulary, read_tokens, tokenize
from nbmem.models.f5.tiny import write_model
from nbmem.models.family import load_family, write_tiny
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe
from nbmem.training.weights import Weights, build_empty


@pytest.fixture
def recipe(tmp_path):
    return write_tiny("f5", tmp_path)


def fetched(recipe, **options):
    """Return the family with these options, set up on the recipe's clips, and those clips."""
    recipe = recipe.replace(options=recipe.options | options)
    family = load_family(recipe)
    clips = read_data(recipe)[0].examples
    family.task.setup(clips)
    return family, clips


def test_text_without_chinese_is_cut_where_jieba_cuts_it():
    pytest.importorskip("rjieba")
    rng = random.Random(0)
    texts = ["".join(rng.choices("abD12 .,-_%+#&'\":;é“Я—", k=12)) for _ in range(2000)]
    for text in [*texts, "(AT&T) uses C++, c# and C#."]:
        assert [*tokenize(text), " ", "hao3"] == tokenize(f"{text}好"), text


def test_chinese_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    assert tokenize("née") == ["n", "é", "e"]
    with pytest.raises(InputError, match="pip install pypinyin rjieba"):
        tokenize("你好")


def test_a_vocabulary_survives_its_file(tmp_path):
    vocabulary = Vocabulary([" ", "a", "\u2028", "\x85", "ni2"])
    vocabulary.write(tmp_path / "vocab.txt")
    assert read_tokens(tmp_path / "vocab.txt") == vocabulary.tokens


def test_unknown_symbols_are_added_for_clips_and_refused_in_prompts(recipe):
    family, held_out = fetched(recipe)
    texts = ["fine; yes", "Жé 5€，", "ß" * 99]
    clips = [Clip(str(index), text, duration_s=1) for index, text in enumerate(texts)]
    screened = family.task.preprocess(Listing(clips, notices=["earlier"]))
    assert (screened.examples, screened.notices) == (clips[:2], ["earlier"])
    assert "99 characters" in screened.skipped[0].reason
    vocabulary = family.task.vocabulary
    assert vocabulary.tokens[56:] == ["5", "é", "Ж", "€", "，"]
    assert "".join(vocabulary.tokens[line - 1] for line in vocabulary.encode(texts[1])) == texts[1]
    assert family.model.architecture.text_num_embeds == 61
    assert family.sampler.requests(["café"], held_out)[0].prompt == "café"
    with pytest.raises(InputError, match="'7'"):
        family.sampler.requests(["take 7"], held_out)


def test_only_forms_that_read_the_same_are_changed():
    assert Vocabulary([*" abé"]).spell("e\u0301\u00a0a\u200bb…😀") == [*"é ab…😀"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("好：（a）；『b』～，。", ' hao3:(a),"b"~，。'),
        ("ａ１ e\u0301", "a1 é"),
        ("a…b‽a\u200bb\u00a0😀", "a.b ab  "),
    ],
)
def test_a_released_run_reads_other_signs_for_those_that_the_vocabulary_lacks(text, expected):
    vocabulary = Vocabulary([*' ab1é:(),."~，。', "hao3"], replaces_unknown=True)
    assert "".join(vocabulary.spell(text)) == expected


def test_a_released_run_adds_no_tokens_and_skips_the_same_clips(recipe):
    family = load_family(recipe)
    family.task.from_data = {}
    family.task.setup([])
    screened = family.task.preprocess(Listing([Clip("a", "yes，no！", duration_s=1), Clip("b", "Ж", duration_s=1)]))
    assert [clip.file for clip in screened.examples] == ["a"]
    assert "".join(family.task.vocabulary.spell("yes，no！")) == "yes, no "
    assert family.model.architecture.text_num_embeds == 56

    from_scratch = load_family(Recipe("f5-mmdit", random_weights=True))
    from_scratch.task.from_data = [" ", "Ж"]
    from_scratch.task.setup([])
    assert from_scratch.task.vocabulary.tokens[:3] == [" ", "Ж", "<unused0>"]


def test_a_control_token_is_not_spelled_out(recipe):
    screened = fetched(recipe)[0].task.preprocess(Listing([Clip("a", "<|en|> yes", duration_s=1)]))
    assert "control token <|en|>" in screened.skipped[0].reason


@pytest.mark.parametrize("has_config", [True, False])
def test_a_model_of_characters_gets_characters(recipe, tmp_path, has_config):
    text, folder = "über “学校”; へ", tmp_path / "model"
    tokens = list(dict.fromkeys([" ", *text, *read_tokens(folder / "vocab.txt")]))[:56]
    Vocabulary(tokens).write(folder / "vocab.txt")
    file = folder / "config.yaml"
    file.write_text(file.read_text().replace("pinyin", "char"))
    if not has_config:
        file.unlink()
    family, _ = fetched(recipe)
    assert "".join(tokens[at - 1] for at in family.task.vocabulary.encode(text)) == text
    assert len(family.task.largest_inputs([Clip("a", text, duration_s=1)])["ids"]) == len(text)


@pytest.mark.parametrize(
    ("backbone", "arch", "name", "layout"),
    [
        ("DiT", {"qk_norm": "rms_norm", "long_skip_connection": True}, "mine.safetensors", {"": "ema_model."}),
        ("DiT", {"depth": 11, "heads": 3, "dim_head": 8, "ff_mult": 1}, "model_1200.safetensors", {"": ""}),
        ("UNetT", {"text_mask_padding": False, "pe_attn_head": 1}, "model_last.pt", {"model_state_dict": ""}),
        ("MMDiT", {}, "model_7.pt", {"ema_model_state_dict": "ema_model.", "model_state_dict": ""}),
    ],
)
def test_weights_with_no_config_are_a_model_as_a_file_and_as_a_folder(tmp_path, backbone, arch, name, layout):
    write_model(tmp_path, backbone, dropout=0.1, **arch)
    stated = load_family(Recipe(tmp_path)).model.architecture
    state = {
        key.removeprefix("ema_model."): one.clone() for key, one in load_file(tmp_path / "model.safetensors").items()
    }
    for file in ("config.yaml", "model.safetensors"):
        (tmp_path / file).unlink()
    content = {  # The first part is the one to be used.
        part: {prefix + key: one + index for key, one in state.items()}
        for index, (part, prefix) in enumerate(layout.items())
    }
    if name.endswith(".safetensors"):
        save_file(content[""], tmp_path / name)
    else:
        torch.save(content | {"update": 7}, tmp_path / name)
    for recipe in (Recipe(tmp_path), Recipe(tmp_path / name)):
        family = load_family(recipe)
        assert replace(family.model.architecture, text_dim=stated.text_dim) == stated
        network = family.model.network()
        weights = Weights(network, build_empty(network), recipe)
        assert all(torch.equal(weights.read(key.removeprefix("transformer.")), one) for key, one in state.items())


def test_what_weights_leave_open_is_asked_for(recipe, tmp_path):
    folder, v0 = tmp_path / "model", {"options": {"f5_version": "v0"}}
    file = (folder / "model.safetensors").rename(folder / "model_1.safetensors")
    (folder / "config.yaml").rename(folder / "F5TTS_Mine.yaml")
    with pytest.raises(InputError, match="`f5_version` is for weights with no config"):
        load_family(Recipe(file, **v0))
    (folder / "F5TTS_Mine.yaml").unlink()
    assert [load_family(Recipe(file, **more)).model.architecture.pe_attn_head for more in ({}, v0)] == [None, 1]
    save_file(load_file(file) | {"ema_model.mel_spec.mel_stft.mel_scale.fb": torch.ones(1)}, folder / "old.safetensors")
    assert load_family(Recipe(folder / "old.safetensors")).model.architecture.pe_attn_head == 1
    with pytest.raises(InputError, match=r"several checkpoints \(model_1.safetensors, old.safetensors\)"):
        load_family(Recipe(folder)).model.network().build()
    (folder / "vocab.txt").unlink()
    with pytest.raises(InputError, match=r"knows 56 tokens, but the released vocab\.txt has 2545"):
        load_family(Recipe(file)).model.network().build()


@pytest.mark.parametrize("name", ["other.safetensors", "other.pt", "notes.txt"])
def test_other_files_are_not_taken_for_f5(tmp_path, name):
    save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    (tmp_path / "notes.txt").write_text("transformer.time_embed.time_mlp.0.weight")
    with pytest.raises(InputError, match="holds no weights of"):
        load_family(Recipe(tmp_path / name))


def test_from_scratch_the_vocabulary_comes_from_the_data():
    family = load_family(Recipe("f5-mmdit", random_weights=True))
    family.task.setup([Clip("a", "Привет")])
    assert not family.task.vocabulary.unknown(["Привет, world!"])
    assert len(set(family.task.vocabulary.tokens)) == family.model.architecture.text_num_embeds
    reopened = load_family(Recipe("f5-mmdit", random_weights=True))
    reopened.task.from_data = family.task.from_data
    reopened.task.setup([])
    assert reopened.task.vocabulary.tokens == family.task.vocabulary.tokens
    with pytest.raises(InputError, match="Set `random_weights`"):
        load_family(Recipe("f5-mmdit")).task.setup([])


def test_weights_without_their_vocabulary_are_refused(recipe, tmp_path):
    (tmp_path / "model" / "vocab.txt").unlink()
    with pytest.raises(InputError, match=r"has no vocab\.txt"):
        fetched(recipe)


def first_weight(recipe):
    network = fetched(recipe)[0].model.network()
    return Weights(network, build_empty(network), recipe).read("proj_out.bias")


def test_a_vocabulary_of_another_size_is_refused(recipe, tmp_path):
    with (tmp_path / "model/vocab.txt").open("a") as file:
        file.write("7\n")
    with pytest.raises(InputError, match=r"knows 56 tokens, but its vocab\.txt has 57"):
        first_weight(recipe)


def test_weights_that_the_config_leaves_out_are_refused(recipe, tmp_path):
    file = tmp_path / "model/config.yaml"
    file.write_text(file.read_text().replace("depth: 2", "depth: 1"))
    with pytest.raises(InputError, match=r"transformer_blocks\.1\."):
        first_weight(recipe)


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_batches_keep_to_the_budget_and_under_the_forecast(batch_size):
    rng, family = random.Random(0), load_family(Recipe("f5-mmdit"))
    clips = [Clip(str(n), "a" * rng.randint(1, 25), duration_s=rng.randint(1, 60) ** 2 / 125 + 0.3) for n in range(500)]
    worst = dict(family.task.worst_batches(clips, batch_size))
    allowed = dict(family.task.worst_batches([], batch_size))
    epochs = [family.task.batches(clips, batch_size, random.Random(seed)) for seed in range(3)]
    assert len({len(batches) for batches in epochs}) == 1 and epochs[0] != epochs[1]
    for batches in epochs:
        assert sorted(int(clip.file) for batch in batches for clip in batch) == list(range(500))
        padded = 0
        for batch in batches:
            size, frames = len(batch), max(frame_count(clip.duration_s) for clip in batch)
            assert size <= batch_size and size * frames <= 3200
            assert frames <= len(worst[size]["mel"]) <= len(allowed[size]["mel"])
            assert max(len(clip.text) for clip in batch) <= len(worst[size]["ids"])
            padded += size * frames
        assert padded < 1.05 * sum(frame_count(clip.duration_s) for clip in clips)


def test_real_clips_have_the_shapes_that_the_forecast_takes(shared):
    family, clips = fetched(Recipe("f5tts-v1-base", data=shared / "data/ljspeech", random_weights=True))
    assert len(clips) == 8
    for clip in clips:
        real, blank = family.task.inputs(clip, torch.Generator(), True), family.task.largest_inputs([clip])
        assert {key: (at.shape, at.dtype) for key, at in real.items()} == {
            key: (at.shape, at.dtype) for key, at in blank.items()
        }


def test_a_clip_over_the_budget_is_skipped_with_the_option_named(recipe):
    listing, _ = read_data(recipe.replace(options={"batch_frames": 32}))
    assert len(listing.examples) == 8
    assert [skipped.reason for skipped in listing.skipped] == ["has 38 frames, more than `batch_frames=32`"] * 4


def test_the_hidden_span_is_one_run_of_most_of_the_clip():
    generator = torch.Generator().manual_seed(0)
    spans = torch.stack([flow.draw_inputs(torch.zeros(100, 1), None, generator)["span"] for _ in range(300)]).int()
    assert spans.sum(1).min() == 70 and spans.sum(1).max() == 99
    assert spans.diff().abs().sum(1).max() == 2
    assert spans.argmax(1).max() > 20


def test_conditions_are_dropped_in_training_only(recipe):
    family, _ = fetched(recipe)
    batch = {key: tensor[None] for key, tensor in flow.blank_inputs(2, 1).items()}
    batch |= {"mel": torch.ones(1, 2, 100), "span": torch.tensor([[True, False]])}
    seen = []

    def model(noisy, known, ids, time, valid, drop_text):
        seen.append((not known.any(), drop_text))
        return noisy

    for model.training in (False, True):
        for seed in range(1000):
            family.task.loss(model, batch, torch.float32, random.Random(seed))
    assert set(seen[:1000]) == {(False, False)}
    shares = [seen[1000:].count(drops) / 1000 for drops in [(False, False), (True, False), (True, True)]]
    assert shares == pytest.approx([0.56, 0.24, 0.2], abs=0.04)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("arch", "text_embedding_average_upsampling", True),
        ("arch", "qk_norm", "layer_norm"),
        ("arch", "dim", 100),
        ("arch", "heads", "many"),
        ("mel_spec", "mel_spec_type", "bigvgan"),
        ("mel_spec", "target_sample_rate", 16000),
    ],
)
def test_a_config_that_asks_for_what_we_lack_is_refused_by_name(recipe, tmp_path, section, key, value):
    file = tmp_path / "model" / "config.yaml"
    config = yaml.safe_load(file.read_bytes())
    config["model"][section][key] = value
    file.write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=f"{key}.*{value}"):
        load_family(recipe).model.network().build()


def test_requests_take_the_given_voice_or_a_held_out_one(recipe):
    family, clips = fetched(recipe)
    short, long = clips[0], clips[-1]
    [default] = family.sampler.requests([], [short, long])
    assert (default.file, default.text, default.prompt) == (long.file, long.text, short.text)
    family, _ = fetched(recipe, reference_audio=short.file, reference_text="A bead.", sample_prompts="one\ntwo")
    assert [(at.file, at.text, at.prompt) for at in family.sampler.requests([], [long])] == [
        (short.file, "A bead.", prompt) for prompt in ("one", "two")
    ]
    assert [at.prompt for at in family.sampler.requests(["two\nlines"], [])] == ["two lines"]
    with pytest.raises(InputError, match="nothing to say"):
        family.sampler.requests([" "], [])
    with pytest.raises(InputError, match="Set both"):
        nbmem.estimate(recipe.replace(options={"reference_audio": short.file}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes. It is so, he said", ["Yes.", "It is so,", "he said"]),
        ("three small words", ["three small", "words"]),
        ("你好，世界你好吗", ["你好，", "世界你好", "吗"]),
    ],
)
def test_a_long_text_is_spoken_in_pieces(text, expected):
    assert list(pieces(text, 12)) == expected
