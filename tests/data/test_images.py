from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nbmem.data import limits
from nbmem.data.images import image_example, load_image, read_images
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
    pixels = load_image(example, 4, 6)
    assert (pixels.shape, pixels.dtype) == ((4, 6, 3), np.uint8)
    assert pixels[2, 3].tolist() == pytest.approx(colour, abs=3)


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
    for name, caption in {} if listed else captions.items():
        (tmp_path / name).with_suffix(".txt").write_text(caption)
    listing = read_images(str(tmp_path), captions=True)
    assert [(Path(image.file).name, image.text) for image in listing.examples] == [
        (name, f"of {name}") for name in ["1.jpg", "6.png", "10.png"]
    ]
    assert [Path(skip.file).name for skip in listing.skipped] == names[1:5]
    assert len(read_images(str(tmp_path), captions=False).examples) == 4


def test_too_many_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PIXELS", 2000)
    red_then_blue().save(tmp_path / "a.png")
    with pytest.raises(InputError, match="limit of 2,000 pixels"):
        read_images(str(tmp_path), captions=False)
