"""Made-up data that needs no network. Users' copies of released notebooks ask for it."""

import itertools
import json
from pathlib import Path

from PIL import Image, ImageDraw

from nbmem.data.keypad import write_keypad_clips
from nbmem.demo import write_once

INKS = {"red": "#d6453d", "blue": "#3f6fd1", "green": "#2f9e6e", "yellow": "#e8b931"}
PAPER = "#f4efe3"


def practice_data(kind: str, folder: str = "runs/practice") -> str:
    """Writes made-up `clips`, `pictures`, `videos` or `chats`, and returns their folder."""
    write = {"clips": _write_clips, "pictures": _write_pictures, "videos": _write_videos, "chats": _write_chats}[kind]
    return str(write_once(Path(folder, kind), write))


def _write_clips(folder: Path) -> None:
    write_keypad_clips(folder, clips=60, seed=1)


def _write_pictures(folder: Path) -> None:
    for colour, (shape, sides) in itertools.product(INKS, {"triangle": 3, "square": 4, "hexagon": 6}.items()):
        _paper_shape((1024, 1024), (512, 512), sides, colour).save(folder / f"{colour}-{shape}.png")
        (folder / f"{colour}-{shape}.txt").write_text(f"a {colour} paper {shape}")


def _write_videos(folder: Path) -> None:
    for colour in INKS:
        (frames := folder / colour).mkdir(exist_ok=True)
        for frame in range(25):
            _paper_shape((512, 320), (110 + 12 * frame, 160), 4, colour, -6 * frame).save(frames / f"{frame}.png")


def _write_chats(folder: Path) -> None:
    """Orders as people say them, and as a till wants them."""
    drinks, sizes, counts = ("tea", "coffee", "cocoa", "lemonade"), ("small", "large"), ("one", "two", "three", "four")
    phrases = "Could I have {}, please?", "{} for me.", "We would like {}.", "Hello! Just {}, thanks."
    with (folder / "train.jsonl").open("w") as lines:
        for drink, size, (count, word), phrase in itertools.product(drinks, sizes, enumerate(counts, 1), phrases):
            prompt = phrase.format(f"{word} {size} {drink}{'s' * (count > 1)}")
            answer = json.dumps({"drink": drink, "size": size, "count": count})
            print(json.dumps({"prompt": prompt, "answer": answer}), file=lines)


def _paper_shape(size: tuple[int, int], centre: tuple[int, int], sides: int, colour: str, turn: int = 0) -> Image.Image:
    picture, radius = Image.new("RGB", size, PAPER), min(size) // 3
    for offset, fill in ((radius // 16, "#cfc8b8"), (0, INKS[colour])):
        ImageDraw.Draw(picture).regular_polygon((centre[0] + offset, centre[1] + offset, radius), sides, turn, fill)
    return picture
