"""Pictures that go with another one: those before an edit, and masks."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nbmem import InputError, Recipe
from nbmem.data.examples import Example
from nbmem.data.images import read_captioned
from nbmem.data.masks import load_weights
from nbmem.data.source import DataSource
from nbmem.data.split import hold_out
from nbmem.models.dataset import Dataset
from nbmem.models.reading import read_data

STEMS = ("cat", "dog")


def write(folder, pictures=(), captions=(), stems=STEMS):
    for stem in stems:
        for name in pictures:
            file = folder / name.format(stem)
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (16, 8), "red").save(file)
        for name in captions:
            (folder / name.format(stem)).write_text(f"paint the {stem} blue")


def read(data, model="flux.2-klein-4b", columns=None, **options):
    return read_data(Recipe(model, data=data, columns=columns, options=options))[0]


def pairs(listing, folder):
    return [
        ([str(Path(file).relative_to(folder)) for file in (one.file, *one.controls)], one.text)
        for one in listing.examples
    ]


@pytest.mark.parametrize(
    ("files", "caption", "data", "control"),
    [
        (["images/{}.jpg", "vorher/{}.png"], "images/{}.txt", "images", "vorher"),
        (["images/{}.jpg", "vorher/{}.png"], "images/{}.txt", ".", "vorher"),
        (["images/{}.png", "c/{}_0.png", "c/{}_1.png"], "images/{}.txt", "images", "c"),  # musubi-tuner
        (["images/{}.png", "c/one/{}.png", "c/two/{}.png"], "images/{}.txt", "images", "c"),  # ai-toolkit
        (["images/{}.png", "one/{}.png", "two/{}.png"], "images/{}.txt", "images", "."),
        (["target/{}.png", "control_1/{}.png", "control_2/{}.png"], "target/{}.txt", ".", None),
        (["images/{}.png", "control/{}_0.png", "control/{}_1.png"], "images/{}.txt", ".", None),
        (["after/{}.png", "before/{}.png"], "before/{}.txt", ".", None),
        (["{}_end.png", "{}_start.png"], "{}.txt", ".", None),
        (["{}.png", "{}-condlabel.png"], "{}.txt", ".", None),  # OneTrainer
    ],
)
def test_each_layout_of_folders_gives_the_same_edits(tmp_path, files, caption, data, control):
    write(tmp_path, files, [caption])
    listing = read(tmp_path / data, control=control and tmp_path / control)
    expected = [([name.format(stem) for name in files], f"paint the {stem} blue") for stem in STEMS]
    assert pairs(listing, tmp_path) == expected
    assert not listing.skipped
    assert [Example.from_dict(json.loads(json.dumps(one.to_dict()))) for one in listing.examples] == listing.examples


@pytest.mark.parametrize(
    ("after", "before", "text", "settings"),
    [
        ("image_path", ["control_path"], "caption", {}),
        ("image_path", ["control_path_0", "control_path_1"], "caption", {}),
        ("edited_image", ["input_image"], "edit_prompt", {}),
        ("output", ["file_name"], "instruction", {}),
        ("Target", ["Source"], "Prompt", {}),
        ("nachher", ["vorher"], "text", {"columns": "vorher=control,nachher=file"}),
        ("image", ["vorher"], "text", {"control": "vorher"}),
    ],
)
def test_each_layout_of_lists_gives_the_same_edits(tmp_path, after, before, text, settings):
    columns = {name: f"{{}} {index}.png" for index, name in enumerate([after, *before])}
    write(tmp_path, columns.values())
    rows = [
        {name: file.format(stem) for name, file in reversed(columns.items())} | {text: f"paint the {stem} blue"}
        for stem in STEMS
    ]
    (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = [[name.format(stem) for name in columns.values()] for stem in STEMS]
    listing = read(tmp_path, **settings)
    assert pairs(listing, tmp_path) == [(one, row[text]) for one, row in zip(files, rows, strict=True)]
    assert not listing.skipped
    assert pairs(read(tmp_path, prompt="blue", **settings), tmp_path) == [(one, "blue") for one in files]


@pytest.mark.parametrize("data", [".", "metadata.csv"])
@pytest.mark.parametrize(
    "files", [("after/{}.png", "before/{}.png"), ("{}.png", "control/{}.png"), ("{}_after.png", "{}_before.png")]
)
def test_a_list_that_names_only_the_results_still_gives_edits(tmp_path, files, data):
    write(tmp_path, files)
    lines = [f"{files[0].format(stem)},paint it blue" for stem in STEMS]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,text", *lines]))
    expected = [([name.format(stem) for name in files], "paint it blue") for stem in STEMS]
    assert pairs(read(tmp_path / data), tmp_path) == expected


def test_a_list_of_a_few_results_gives_edits_whatever_its_other_columns(tmp_path):
    write(tmp_path, ["images/{}.png", "source/{}.png", "source/._{}.png"], stems=range(9))
    (tmp_path / "val.csv").write_text("file_name,text,taken_as\nimages/1.png,blue,a.jpg\nimages/2.png,red,b.jpg")
    files = [files for files, _ in pairs(read(tmp_path / "val.csv", columns="taken_as=ignore"), tmp_path)]
    assert files == [[f"images/{stem}.png", f"source/{stem}.png"] for stem in (1, 2)]


def test_originals_outside_the_folder_of_a_list_are_no_controls(tmp_path):
    write(tmp_path, ["cropped/{}.png", "originals/{}.jpg"])
    (tmp_path / "cropped/metadata.csv").write_text("file_name,text\ncat.png,a cat\ndog.png,a dog")
    assert [one.kind for one in read(tmp_path / "cropped/metadata.csv").examples] == ["picture"] * 2


@pytest.mark.parametrize("data", [".", "metadata.csv"])
@pytest.mark.parametrize("model", ["flux.2-klein-4b", "sdxl"])
def test_an_ignored_column_of_controls_is_not_found_again_as_a_folder(tmp_path, model, data):
    write(tmp_path, ["after/{}.png", "before/{}.png"])
    lines = [f"after/{stem}.png,before/{stem}.png,blue" for stem in STEMS]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,input_image,text", *lines]))
    assert [one.kind for one in read(tmp_path / data, model, "input_image=ignore").examples] == ["picture"] * 2


def test_sets_that_number_their_pairs_alike_are_not_mixed(tmp_path):
    write(tmp_path, ["{}/before/1.png", "{}/after/1.png"], ["{}/after/1.txt"])
    assert [files for files, _ in pairs(read(tmp_path), tmp_path)] == [
        [f"{stem}/after/1.png", f"{stem}/before/1.png"] for stem in STEMS
    ]


def test_an_instruction_never_trains_as_a_caption(tmp_path):
    write(tmp_path, ["after/{}.png", "before/{}.png"], ["after/{}.txt"])
    write(tmp_path, ["after/{}.png"], ["after/{}.txt"], stems=["fox"])
    for listing in (read(tmp_path), read(tmp_path / "after", control=tmp_path / "before")):
        assert [(Path(one.file).name, one.reason) for one in listing.skipped] == [
            ("fox.png", "has no picture before the edit, under the same name")
        ]
    assert [one.kind for one in read(tmp_path, columns="before=ignore").examples] == ["picture"] * 3


def test_doubtful_pairs_and_a_wrong_control_are_questions(tmp_path):
    write(tmp_path, ["pairs/neu/{}.png", "pairs/alt/{}.png", "other/no {}.png"], ["pairs/neu/{}.txt"])
    with pytest.raises(InputError, match="seems to hold pairs") as raised:
        read(tmp_path / "pairs")
    assert list(raised.value.choices) == [str(tmp_path / "pairs/alt")]
    with pytest.raises(InputError, match="has the name of one in"):
        read(tmp_path / "pairs/neu", control=tmp_path / "other")
    with pytest.raises(InputError, match="neither a folder nor a column"):
        read(tmp_path / "pairs/neu", control=tmp_path / "missing")


def test_a_picture_that_is_edited_twice_is_on_one_side_of_the_split(tmp_path):
    write(tmp_path, ["control/{}.png", "blue/{}.png", "red/{}.png"], ["blue/{}.txt", "red/{}.txt"], stems=range(8))
    training, validation = hold_out(read(tmp_path).examples)
    assert validation and len(training) + len(validation) == 16
    assert {one.controls for one in training}.isdisjoint(one.controls for one in validation)


@pytest.mark.parametrize("mask", ["{}-masklabel.png", "{}_mask.png", "masks/{}.png"])
@pytest.mark.parametrize("model", ["sdxl", "flux.2-klein-4b", "wan2.1-1.3b", "ddpm-cifar10"])
def test_masks_are_found_by_name(tmp_path, model, mask):
    write(tmp_path, ["{}.jpg", mask], ["{}.txt"])
    assert [one.mask for one in read(tmp_path, model).examples] == [str(tmp_path / mask.format(one)) for one in STEMS]
    assert [one.mask for one in read(tmp_path, model, "mask=ignore").examples] == ["", ""]
    assert [one.mask for one in read_captioned(DataSource(str(tmp_path), is_legacy=True)).examples] == ["", ""]


def test_a_list_names_masks_and_those_that_do_not_fit_are_told(tmp_path):
    write(tmp_path, ["{}.png", "m{}.png"], stems=range(5))
    Image.new("L", (16, 8), 0).save(tmp_path / "m2.png")
    Image.new("L", (8, 8), 255).save(tmp_path / "m3.png")
    rows = ["0.png,a,m0.png", "1.png,b,", "2.png,c,m2.png", "3.png,d,m3.png", "4.png,e,gone.png"]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,text,mask", *rows]))
    listing = read(tmp_path / "metadata.csv", "sdxl")
    assert [one.mask for one in listing.examples] == [str(tmp_path / "m0.png"), ""]
    for skipped, reason in zip(listing.skipped, ["all black", "another shape", "gone.png"], strict=True):
        assert reason in skipped.reason


@pytest.mark.parametrize(
    ("mode", "outside", "inside"),
    [
        ("L", 0, 255),
        ("L", 0, 1),
        ("I;16", 0, 60000),
        ("RGB", "black", "red"),
        ("RGBA", (255, 255, 255, 0), "white"),
        ("RGBA", (0, 0, 0, 0), "black"),
    ],
)
def test_a_mask_gives_the_same_weights_however_it_is_saved(tmp_path, mode, outside, inside):
    mask = Image.new(mode, (64, 32), outside)
    mask.paste(Image.new(mode, (24, 32), inside))
    mask.save(tmp_path / "mask.png")
    # The square in the middle is kept, of which the first quarter is inside.
    np.testing.assert_allclose(load_weights(str(tmp_path / "mask.png"), 4, 4), [[4, 0, 0, 0]] * 4, rtol=1e-6)


def test_each_set_has_its_own_pictures_before_the_edit(tmp_path):
    for name in ("train", "more", "val"):
        write(tmp_path / name, ["after/{}.png", "before/{}.png"], ["after/{}.txt"], stems=["cat"])
    sets = {"data": [tmp_path / "train/after", tmp_path / "more"], "validation_data": tmp_path / "val/after"}
    listing, held = read_data(Recipe("flux.2-klein-4b", **sets, options={"control": tmp_path / "train/before"}))
    found = [files for files, _ in pairs(listing, tmp_path) + pairs(held, tmp_path)]
    assert found == [[f"{name}/after/cat.png", f"{name}/before/cat.png"] for name in ("train", "more", "val")]


@pytest.mark.parametrize("mask", ["images/{}_mask.png", "masks/{}.png", "images/masks/{}.png"])
def test_masks_are_found_when_the_data_is_the_path_of_a_list(tmp_path, mask):
    write(tmp_path, ["images/{}.png", mask])
    (tmp_path / "list.csv").write_text("file_name,text\nimages/cat.png,a cat\nimages/dog.png,a dog\n")
    masks = [one.mask for one in read(tmp_path / "list.csv", "sd-1.5").examples]
    assert masks == [str(tmp_path / mask.format(stem)) for stem in STEMS]


def test_a_run_that_began_before_masks_were_used_goes_on_without_them(tmp_path):
    write(tmp_path, ["{}.png", "{}_mask.png"], ["{}.txt"])
    read_by = [Dataset.read(Recipe("sd-1.5", data=tmp_path), data_rules=rules) for rules in (2, 3)]
    assert [len(data.files()) for data in read_by] == [2, 4]


def test_a_prompt_is_for_the_sets_that_need_one(tmp_path):
    write(tmp_path / "scans", ["{}.png"], ["{}.txt"])
    chats = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for file in chats:
        file.write_text(f"prompt,answer\nWho is {file.stem}?,Nobody\n")
    recipe = Recipe("smolvlm-256m", data=[chats[0], tmp_path / "scans"], options={"prompt": "Read this."})
    listing, held = read_data(recipe.replace(validation_data=chats[1]))
    endings = [one.turns[0].text[-6:] for one in listing.examples + held.examples]
    assert endings == [
        " is a?",
        " this.",
        " this.",
        " is b?",
    ]
    with pytest.raises(InputError, match=r"a\.csv has none"):
        read_data(recipe.replace(data=chats))
