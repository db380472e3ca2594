from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from nbmem.data import pixels
from nbmem.data.images import image_example, load_image, read_captioned, read_images
from nbmem.data.source import DataSource
from nbmem.errors import InputError

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def red_then_blue():
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image


def clear_palette():
    image = Image.new("P", (8, 8))
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), WHITE),
        ("half.png", Image.new("LA", (8, 8), (0, 128)), (127,) * 3),
        ("palette.png", Image.new("RGB", (8, 8), BLUE).quantize(), BLUE),
        ("clear.gif", clear_palette(), WHITE),
        ("grey.JPG", Image.new("L", (8, 8), 90), (90,) * 3),
        ("deep.png", Image.new("I;16", (8, 8), 90 * 257), (90,) * 3),
        ("deep.tif", Image.new("I;16B", (8, 8), 90 * 257), (90,) * 3),
        ("float.tif", Image.new("F", (8, 8), 0.2), (51,) * 3),
        ("print.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), RED),
        ("web.webp", Image.new("RGB", (8, 8), RED), RED),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    [example] = read_images(str(tmp_path), captions=False).examples
    loaded = load_image(example, 4, 6)
    assert (loaded.shape, loaded.dtype) == ((4, 6, 3), np.uint8)
    assert loaded[2, 3].tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".heic"])
def test_a_photo_taken_sideways_is_upright(tmp_path, suffix):
    if suffix == ".heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    red_then_blue().save(tmp_path / f"a{suffix}", exif=exif.tobytes())
    example = image_example(str(tmp_path / f"a{suffix}"))
    assert (example.height, example.width) == (64, 32)
    assert np.abs(load_image(example, 32, 16)[[4, 28], 8] - np.array([RED, BLUE])).max() < 10


def test_the_crop_is_central_and_nothing_is_stretched(tmp_path):
    image = Image.new("RGB", (90, 30), RED)
    image.paste(BLUE, (20, 0, 70, 30))
    image.save(tmp_path / "a.png")
    assert (load_image(image_example(str(tmp_path / "a.png")), 10, 10) == BLUE).all()


@pytest.mark.parametrize("listed", [False, True])
def test_skipping_a_file_shifts_no_caption(tmp_path, listed):
    names = ["1.jpg", "2.jpg", "3.png", "4.webp", "5.png", "6.png", "10.png"]
    for name in names:
        Image.effect_noise((64, 64), 50).save(tmp_path / name)
    for file in [tmp_path / name for name in names[1:4]]:
        file.write_bytes(file.read_bytes()[:-500])
    captions = {name: f"of {name}" for name in names if name != "5.png"}
    if listed:
        (tmp_path / "captions.csv").write_text("image,caption\n" + "\n".join(map(",".join, captions.items())))
    else:
        for name, caption in captions.items():
            (tmp_path / name).with_suffix(".txt").write_text(caption)
    listing = read_images(str(tmp_path), captions=True)
    assert [(Path(image.file).name, image.text) for image in listing.examples] == [
        (name, f"of {name}") for name in ["1.jpg", "6.png", "10.png"]
    ]
    assert [Path(skip.file).name for skip in listing.skipped] == names[1:5]
    assert len(read_images(str(tmp_path), captions=False).examples) == 4


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "MOST_PIXELS", 2000)
    red_then_blue().save(tmp_path / "a.png")
    with pytest.raises(InputError, match="limit of 2,000 pixels"):
        read_images(str(tmp_path), captions=False)


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, so that the right colour is known exactly."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


@pytest.mark.parametrize(
    ("name", "image", "profile", "colour"),
    [
        ("a.jpg", Image.new("RGB", (8, 8), (200, 60, 40)), swapped_profile(), (40, 60, 200)),
        ("a.png", Image.new("RGB", (8, 8), RED).quantize(), swapped_profile(), BLUE),
        ("a.png", Image.new("RGBA", (8, 8), (*RED, 128)), swapped_profile(), (127, 127, 255)),
        ("a.png", Image.new("RGB", (8, 8), RED), b"broken", RED),
    ],
    ids=["jpeg", "palette", "transparent", "broken"],
)
def test_a_colour_profile_is_applied(tmp_path, name, image, profile, colour):
    image.save(tmp_path / name, icc_profile=profile)
    assert image_example(str(tmp_path / name)).is_recoloured
    assert load_image(image_example(str(tmp_path / name)), 4, 4)[2, 2].tolist() == pytest.approx(colour, abs=3)


def draw(folder, captions):
    for name, caption in captions.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), WHITE).save(file)
        if caption:
            file.with_suffix(".txt").write_text(caption)
    return str(folder)


def test_masks_and_maps_are_no_examples(tmp_path):
    masks = [
        "a-masklabel.png",
        "a_depth.png",
        "gas_mask.mask.png",
        "masks/b.png",
    ]
    pictures = {"a.jpg": "", "images/b.png": "", "a_mask.jpg": "a mask", "gas_mask.png": "", "masks/venetian.png": ""}
    listing = read_captioned(draw(tmp_path, dict.fromkeys(masks) | pictures), prompt="zork")
    assert {str(Path(one.file).relative_to(tmp_path)) for one in listing.examples} == set(pictures)
    assert not listing.skipped
    assert "a_depth.png: left out." in " ".join(listing.notices)


@pytest.mark.parametrize(
    ("control", "result", "name"),
    [
        ("control_directory/{}_0.png", "image_directory/{}.png", "control_directory"),  # musubi-tuner
        ("control_2/{}.png", "dataset/{}.jpg", "control_2"),  # ai-toolkit
        ("conditioning_images/{}.png", "images/{}.png", "conditioning_images"),  # diffusers
        ("before/{}.png", "after/{}.png", "before"),
        ("refs/{}.png", "{}.png", "refs"),
        ("train_A/{}.png", "train_B/{}.png", "train_A"),
        ("{}_start.png", "{}_end.png", "start"),
        ("{}-condlabel.png", "{}.png", "condlabel"),  # OneTrainer
    ],
)
@pytest.mark.parametrize("prompt", [None, "zork"])
def test_control_pictures_are_refused_by_name(tmp_path, control, result, name, prompt):
    results = {result.format(stem): "make it blue" for stem in ("cat", "dog")}
    folder = draw(tmp_path, results | {control.format(stem): "" for stem in ("cat", "dog")})
    with pytest.raises(InputError, match="control pictures, or pictures before and after an edit") as raised:
        read_captioned(folder, prompt=prompt)
    assert list(raised.value.choices) == [f"{name}=ignore"]
    listing = read_captioned(DataSource(folder, columns={name: "ignore"}), prompt=prompt)
    assert [str(Path(one.file).relative_to(tmp_path)) for one in listing.examples] == list(results)
    assert (listing.skipped, listing.named_columns) == ([], [name])
    assert read_captioned(DataSource(folder, is_legacy=True), prompt=prompt).examples


def test_a_folder_of_any_name_is_a_control_if_it_mirrors_the_captioned_one(tmp_path):
    names = {"neu/cat.png": "make it blue", "neu/dog.png": "make it red", "alt/cat.png": "", "alt/dog.png": ""}
    with pytest.raises(InputError, match="`columns=alt=ignore`"):
        read_captioned(draw(tmp_path, names))


@pytest.mark.parametrize("caption", ["", "a dancer"])
def test_folders_of_subjects_may_number_their_pictures_alike(tmp_path, caption):
    names = [f"{folder}/{number}.png" for folder in ("pose", "face", "reference") for number in (1, 2)]
    assert len(read_captioned(draw(tmp_path, dict.fromkeys(names, caption)), prompt="zork").examples) == 6


def test_kohyas_folders(tmp_path):
    names = {
        "img/20_zork dog/0.png": "",
        "img/4_meadow/0.png": "grass",
        "reg/1_dog/0.png": "",
        "reg/1_dog/1.png": "a pug",
    }
    listing = read_captioned(draw(tmp_path, names))
    assert [(one.text, one.repeats) for one in listing.examples] == [("grass", 1), ("zork dog", 5)]
    assert [(one.text, one.is_prior) for one in listing.prior] == [("dog", True), ("a pug", True)]
    assert "4_meadow 1x, 20_zork dog 5x" in listing.notices[-1]
    assert [one.text for one in read_captioned(str(tmp_path), prompt="zork").prior] == ["dog", "a pug"]
    assert len(read_captioned(str(tmp_path), prior_data=str(tmp_path / "img/4_meadow")).prior) == 1
    assert len(read_captioned(str(tmp_path / "reg")).examples) == 2
    with pytest.raises(InputError, match="no effect without `prior_data`"):
        read_captioned(str(tmp_path / "img"), prior_prompt="a dog")


def test_a_reg_folder_needs_no_captions_beside_a_prior_prompt(tmp_path):
    listing = read_captioned(draw(tmp_path, {"own/0.png": "zork", "reg/0.png": ""}), prior_prompt="a dog")
    assert ([one.text for one in listing.prior], listing.skipped) == (["a dog"], [])


@pytest.mark.parametrize(
    "folders",
    [
        ["2023_trip", "2024_trip"],
        ["100_FUJI", "101_FUJI"],
        ["01_a", "02_b"],
        ["1_a", "2_b", "3_c"],
        ["20_a", "b"],
        ["20_a"],
    ],
)
def test_numbers_that_repeat_nothing(tmp_path, folders):
    listing = read_captioned(draw(tmp_path, {f"{folder}/0.png": "a dog" for folder in folders}))
    assert [one.repeats for one in listing.examples] == [1] * len(folders)


def test_each_line_is_a_caption_and_each_gets_the_trigger(tmp_path):
    folder = draw(tmp_path, {"a.png": "[trigger] at dusk\r\n\r\nbarn, red,\r\noutdoors\r\n", "b.png": "zork asleep\n"})
    first, second = read_captioned(folder, trigger="zork").examples
    assert (first.text, first.captions) == ("zork at dusk", ("zork at dusk", "zork barn, red, outdoors"))
    assert (second.text, second.captions) == ("zork asleep", ())
    with pytest.raises(InputError, match="Set `trigger`") as raised:
        read_captioned(folder)
    assert raised.value.setting == "trigger"
