"""The family outside a run: train.yaml, units, features, decoding and WeNet's folder."""

import copy
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import yaml
from torch.nn.utils.rnn import pad_sequence

from nbmem.data.clips import Clip
from nbmem.data.examples import Listing
from nbmem.errors import InputError
from nbmem.models.family import load_family
from nbmem.models.reading import read_data
from nbmem.models.wenet.config import FeatureConfig, read_config
from nbmem.models.wenet.features import augment
from nbmem.models.wenet.spec import CONFORMER, SPEC, U2PP
from nbmem.models.wenet.tiny import TEXTS, shrink, write_tiny
from nbmem.models.wenet.units import SPECIAL, Splitter, Units
from nbmem.recipe import Recipe
from nbmem.training.weights import Weights, build_empty


def changed(train_yaml, name, value):
    """Return a copy of the file's content in which the dotted name has this value."""
    section = result = copy.deepcopy(train_yaml)
    *parents, key = name.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[key] = value
    return result


def fetched(recipe):
    """Return the family, set up on the recipe's clips, and those clips."""
    family = load_family(recipe)
    examples = read_data(recipe)[0].examples
    family.task.setup(examples)
    return family, examples


def batch_of(family, examples):
    rows = [family.task.inputs(example, torch.Generator(), training=False) for example in examples]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {key: pad_sequence(cells, True) if cells[0].ndim else torch.stack(cells) for key, cells in columns.items()}


def export(family, folder):
    state = family.model.network().build().state_dict()
    family.exporter.export(folder, SimpleNamespace(names=list(state), read=state.get))
    return yaml.safe_load((folder / "train.yaml").read_text())


@pytest.fixture
def recipe(tmp_path):
    torch.manual_seed(0)
    return write_tiny(tmp_path)


@pytest.mark.parametrize("entry", SPEC.models, ids=lambda entry: entry.name)
def test_the_catalog_states_the_released_recipes(entry, shared):
    family = load_family(Recipe(entry.name))
    released = yaml.safe_load((shared / "models/configs" / entry.name / "train.yaml").read_text())
    assert family.model.config == read_config(released)
    assert sum(parameter.numel() for parameter in build_empty(family.model.network()).parameters()) == entry.parameters


def test_a_catalog_name_says_where_its_weights_are():
    with pytest.raises(InputError, match=r"archive.*random_weights"):
        load_family(Recipe("wenet-u2pp")).task.setup([])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("encoder", "squeezeformer"),
        ("encoder", "transformer"),  # With the Conformer's kernel left in.
        ("model", "transducer"),
        ("predictor", "rnn"),
        ("tokenizer", "whisper"),
        ("encoder_conf", "large"),
        ("encoder_conf.input_layer", "linear"),
        ("encoder_conf.pos_enc_layer_type", "rope_pos"),
        ("encoder_conf.use_dynamic_left_chunk", True),
        ("encoder_conf.never_heard_of", 3),
        ("encoder_conf.num_blocks", "many"),
        ("encoder_conf.cnn_module_kernel", 8),
        ("decoder_conf.attention_heads", 3),
        ("decoder_conf.tie_word_embedding", True),
        ("model_conf.ctc_weight", 2),
        ("model_conf.reverse_weight", 0.3),
        ("model_conf.length_normalized_loss", True),
        ("dataset_conf.feats_type", "mfcc"),
        ("dataset_conf.resample_conf.resample_rate", 8000),
        ("input_dim", 40),
    ],
)
def test_what_nbmem_lacks_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name.rpartition(".")[2]):
        read_config(changed(CONFORMER, name, value))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("units.txt", None),
        ("units.txt", "a 0\nb 5\nc 1\n"),
        ("units.txt", "<blank> 0\n<unk> 1\n<sos/eos> 2\n"),
        ("units.txt", "<blank> 0\n<unk> 1\n▁THE 2\n"),
        ("global_cmvn", None),
        ("global_cmvn", "[ 1 2 3 ]"),
        ("global_cmvn", '{"mean_stat": [1], "var_stat": [2], "frame_num": 1}'),
    ],
)
def test_a_missing_or_damaged_file_is_named(recipe, tmp_path, file, content):
    path = tmp_path / "model" / file
    if content:
        path.write_text(content, encoding="utf-8")
    else:
        path.unlink()
    with pytest.raises(InputError, match=file):
        fetched(recipe)


def test_an_old_folder_is_read_and_exported_in_todays_layout(recipe, tmp_path):
    old = {key: value for key, value in shrink(U2PP).items() if not key.startswith(("cmvn", "tokenizer"))}
    old |= {"cmvn_file": "exp/gone/global_cmvn", "is_json_cmvn": True, "output_dim": 7}
    (tmp_path / "model/train.yaml").write_text(yaml.safe_dump(old))
    family, _ = fetched(recipe)
    assert family.model.network().build().sos == 6
    exported = export(family, tmp_path / "out")
    assert exported["tokenizer_conf"]["special_tokens"]["<eos>"] == 6
    assert (exported["cmvn"], exported["cmvn_conf"]["cmvn_file"]) == ("global_cmvn", "global_cmvn")
    assert fetched(recipe.replace(model=tmp_path / "out"))[0].model.statistics == family.model.statistics


def test_random_weights_take_units_and_statistics_from_the_data(recipe, tmp_path):
    for file in ("units.txt", "global_cmvn", "final.pt"):
        (tmp_path / "model" / file).unlink()
    (tmp_path / "model/train.yaml").write_text(yaml.safe_dump(shrink(CONFORMER)))
    family, examples = fetched(recipe.replace(random_weights=True))
    assert family.task.units.symbols == [*SPECIAL, "a", "b", "c", "▁"]
    features = torch.cat([family.task.inputs(example, torch.Generator(), False)["features"] for example in examples])
    std, mean = torch.std_mean(family.model.network().build().encoder.global_cmvn(features), 0)
    assert mean.abs().max() < 0.02
    assert (std - 1).abs().max() < 0.02
    assert export(family, tmp_path / "out")["output_dim"] == 7
    assert json.loads((tmp_path / "out/global_cmvn").read_text())["frame_num"] == len(features)


def test_units_follow_the_models_case_and_spacing():
    units = Units([*SPECIAL, "A", "你", "好"], Splitter(False, None))
    assert units.encode(" 你 好 a") == [4, 5, 3]
    assert units.unknown([" 你 好 a!"]) == ["!"]
    assert units.unknown(["a a"]) == ["▁"], "English words must not run together."
    with pytest.raises(InputError, match="no unit for '!'"):
        units.encode("a!")
    for whole_words, count in ((False, 8), (True, 2)):
        units = Units.gather(["six five"], Splitter(whole_words, None))
        assert len(units.encode("five  six")) == count
        assert units.decode(units.encode("five  six")) == "five six"


@pytest.mark.parametrize(
    ("whole_words", "text", "expected"),
    [
        (False, "a [noise] <unk>", "a ▁ [noise] ▁ <unk>"),
        (False, "a[NOISE]{brk}b", "a [noise] {BRK} b"),
        (False, "[a] b", "[ a ] ▁ b"),
        (True, "a[noise] b", "a [noise] b"),
    ],
)
def test_tags_that_are_units_stay_whole(whole_words, text, expected):
    units = Units([*SPECIAL, "▁", "a", "b", "[noise]", "{BRK}"], Splitter(whole_words, None))
    assert units.spell(text) == expected.split()


def test_a_model_with_a_list_of_tags_is_exported_with_one(recipe, tmp_path):
    train_yaml = changed(shrink(U2PP), "tokenizer_conf.non_lang_syms_path", "data/local/tags.txt") | {"output_dim": 8}
    (tmp_path / "model/train.yaml").write_text(yaml.safe_dump(train_yaml))
    with (tmp_path / "model/units.txt").open("a") as units:
        units.write("{BRK} 7\n")
    name = export(fetched(recipe)[0], tmp_path / "out")["tokenizer_conf"]["non_lang_syms_path"]
    assert "{BRK}" in (tmp_path / "out" / name).read_text().split()


def test_word_pieces_travel_with_the_export(recipe, tmp_path):
    from sentencepiece import SentencePieceTrainer

    with (tmp_path / "model/pieces.model").open("wb") as file:
        texts = (text.upper() for text in TEXTS)
        SentencePieceTrainer.train(sentence_iterator=texts, model_writer=file, vocab_size=12, model_type="bpe")
    train_yaml = changed(shrink(U2PP) | {"tokenizer": "bpe"}, "tokenizer_conf.bpe_path", "data/lang/pieces.model")
    (tmp_path / "model/train.yaml").write_text(yaml.safe_dump(train_yaml))
    export(fetched(recipe.replace(random_weights=True))[0], tmp_path / "out")
    units = fetched(recipe.replace(model=tmp_path / "out"))[0].task.units
    assert len(units.encode("ab c")) < 4
    assert units.decode(units.encode("ab c")) == "AB C"
    assert units.encode("ab <unk> c") == [*units.encode("ab"), 1, *units.encode("c")]
    assert units.unknown(["ab жук"]) == ["Ж", "К", "У", "▁"]


def test_transcripts_that_cannot_be_learnt_are_skipped_and_add_no_unit(recipe):
    family, (clip, *_) = fetched(recipe)
    texts = ["ab", "ab é", "ab" * 10, "xy" * 100, "ab <sos/eos>", "<|0.00|> ab"]
    listing = family.task.preprocess(Listing([replace(clip, text=text) for text in texts]))
    assert [kept.text for kept in listing.examples] == texts[:3]
    assert len(listing.skipped) == 3
    assert family.task.units.added == ["é"]


def test_a_released_run_goes_on_with_unk_and_gets_no_rows(recipe):
    family = load_family(recipe)
    family.task.from_data = {}
    family.task.setup([])
    listing = family.task.preprocess(Listing([Clip("a.wav", "aé", duration_s=1)]))
    assert family.task.units.encode(listing.examples[0].text) == [3, 1]
    assert family.model.network().build().ctc["ctc_lo"].out_features == 7


def test_clips_too_short_for_ctc_are_skipped_if_it_is_all_the_loss_and_a_question_if_many(recipe):
    family, clips = fetched(recipe)
    short = replace(clips[0], text="ab" * 10)
    family.task.setup([*clips, short])
    assert family.task.notices(None, [])[0].startswith("1 of 13 clips")

    only_ctc, _ = fetched(recipe.replace(options={"ctc_weight": 1}))
    assert only_ctc.task.preprocess(Listing([short, *clips])).examples == clips

    with pytest.raises(InputError, match="1 of 2 clips") as question:
        load_family(recipe).task.setup([short, clips[1]])
    assert (question.value.setting, list(question.value.choices)) == ("ctc_weight", ["0", "0.3"])
    load_family(recipe.replace(options={"ctc_weight": 0.3})).task.setup([short, clips[1]])


@pytest.mark.parametrize(
    ("name", "value", "unused"), [("cmvn", None, "global_cmvn"), ("decoder_conf.r_num_blocks", 0, "right_decoder")]
)
def test_weights_that_train_yaml_leaves_out_are_refused(recipe, tmp_path, name, value, unused):
    file = tmp_path / "model/train.yaml"
    file.write_text(yaml.safe_dump(changed(yaml.safe_load(file.read_text()), name, value)))
    network = fetched(recipe)[0].model.network()
    with pytest.raises(InputError, match=unused):
        Weights(network, build_empty(network), recipe).read("ctc.ctc_lo.bias")


def test_the_largest_inputs_bound_every_augmented_example(recipe):
    family, examples = fetched(recipe)
    rows = [
        family.task.inputs(example, torch.Generator().manual_seed(seed), True)
        for example in examples
        for seed in range(6)
    ]
    for key, largest in family.task.largest_inputs(examples).items():
        assert largest.shape == max(row[key].shape for row in rows)


def test_augmentation_masks_bounded_spans_and_copies_only_from_the_past():
    features = torch.arange(1.0, 101)[:, None].expand(100, 80)
    for seed in range(20):
        masked = augment(features, FeatureConfig(time_masks=(2, 5), frequency_masks=(1, 7)), random.Random(seed)) == 0
        assert 1 <= masked.all(1).sum() <= 10
        assert 1 <= masked.all(0).sum() <= 7
        copied = augment(features, FeatureConfig(substitutions=(3, 10)), random.Random(seed))
        assert (copied <= features).all()
        assert 1 <= (copied != features).any(1).sum() <= 30
    trimmed = {len(augment(features, FeatureConfig(most_trimmed=70), random.Random(seed))) for seed in range(20)}
    assert 50 < min(trimmed) < 100


def test_dynamic_chunks_vary_in_training_only_and_alike_in_micro_batches(recipe):
    family, examples = fetched(recipe)
    model = family.model.network().build()

    def loss(examples, seed):
        return family.task.loss(model, batch_of(family, examples), torch.float32, random.Random(seed))[0].item()

    losses = [loss(examples[:2], seed) for seed in range(8)]
    assert len(set(losses)) > 1
    assert losses == pytest.approx([loss(examples[:1], seed) + loss(examples[1:2], seed) for seed in range(8)])
    model.eval()
    assert len({loss(examples[:2], seed) for seed in range(8)}) == 1


def test_a_very_short_clip_trains_alone_under_batch_norm(tmp_path):
    family, examples = fetched(write_tiny(tmp_path, shrink(CONFORMER)))
    batch = batch_of(family, [replace(examples[0], duration_s=0.02)])
    assert family.task.loss(family.model.network().build(), batch, torch.float32, random.Random(0))[0].isfinite()
