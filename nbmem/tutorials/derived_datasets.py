"""Makes the data of further tasks from the tutorials' public datasets, so that those need no downloads of their own.

Each function takes the public dataset's folder, and writes its own data into a new one.
"""

import csv
import itertools
import json
import random
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageFilter, ImageOps

from nbmem.tutorials.receipts import draw_page

RESTAURANT_COUNT = 200
CARD_QUESTION = "Read this card as JSON."
TILE_PIXELS = 48
_KEYS = {"eatType": "kind", "priceRange": "price", "customer rating": "rating", "familyFriendly": "for_families"}
_TOOL_KEYS = "name", "food", "area"


class _Restaurant(NamedTuple):
    listing: str  # Its facts as E2E writes them: name[The Punter], food[French].
    sentence: str

    @property
    def facts(self) -> dict[str, str]:
        return {_KEYS.get(key, key): value for key, value in re.findall(r"(\w[\w ]*)\[(.*?)\]", self.listing)}


def _restaurants(source: Path) -> list[_Restaurant]:
    """Return some of E2E's rows, no two of them with the same facts."""
    with (source / "devset.csv").open(newline="", encoding="utf-8") as file:
        sentences = {row["mr"]: row["ref"] for row in csv.DictReader(file)}
    listings = random.Random(0).sample(list(sentences), RESTAURANT_COUNT)
    return [_Restaurant(listing, sentences[listing]) for listing in listings]


def _write_lines(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def write_cards(source: Path, folder: Path) -> None:
    """Print each restaurant's name and two of its facts on a card, with those facts as the JSON to read from it."""
    rows = []
    for number, restaurant in enumerate(_restaurants(source)):
        rng = random.Random(number)
        name, *others = restaurant.facts.items()
        printed = rng.sample(others, 2)
        facts = dict([name, *printed])
        lines = [(key.replace("_", " ").capitalize(), value) for key, value in printed]
        draw_page(facts["name"], lines, rng).save(folder / f"{number}.png")
        rows.append({"file_name": f"{number}.png", "question": CARD_QUESTION, "answer": json.dumps(facts)})
    _write_lines(folder / "metadata.jsonl", rows)


def write_tool_calls(source: Path, folder: Path) -> None:
    """Answer each sentence about a restaurant with a call that saves those of its facts that the sentence spells."""
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in _TOOL_KEYS}}
    tool = {"name": "save_restaurant", "description": "Adds a restaurant to the guide.", "parameters": parameters}
    rows = []
    for restaurant in _restaurants(source):
        told = {key: value for key, value in restaurant.facts.items() if value in restaurant.sentence}
        call = {"name": tool["name"], "arguments": {key: told[key] for key in _TOOL_KEYS if key in told}}
        messages = [
            {"role": "user", "content": f"Save this: {restaurant.sentence}"},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        ]
        rows.append({"messages": messages, "tools": [{"type": "function", "function": tool}]})
    _write_lines(folder / "calls.jsonl", rows)


def write_pairs(source: Path, folder: Path) -> None:
    """Prefer each restaurant's own sentence to one that has its name, and the facts of another."""
    restaurants = [one for one in _restaurants(source) if one.facts["name"] in one.sentence]
    rows = []
    for own, other in itertools.pairwise(restaurants):
        wrong = other.sentence.replace(other.facts["name"], own.facts["name"])
        rows.append({"prompt": f"Describe this restaurant: {own.listing}", "chosen": own.sentence, "rejected": wrong})
    _write_lines(folder / "pairs.jsonl", rows)


def write_galaxies(source: Path, folder: Path) -> None:
    """Cut the Hubble Deep Field into small tiles, and keep the brighter ones."""
    with Image.open(source / "hubble_deep_field.jpg") as sky:
        corners = itertools.product(*(range(0, side - TILE_PIXELS, TILE_PIXELS) for side in sky.size))
        tiles = [sky.crop((left, top, left + TILE_PIXELS, top + TILE_PIXELS)) for left, top in corners]
    tiles.sort(key=lambda tile: sum(tile.convert("L").tobytes()), reverse=True)
    for number, tile in enumerate(tiles[: len(tiles) // 3]):
        tile.save(folder / f"{number}.png")


def write_sketches(source: Path, folder: Path) -> None:
    """Pair each photo, in `before`, with a drawing of its edges, in `after`."""
    for side in ("before", "after"):
        (folder / side).mkdir()
    for file in [*source.glob("*.png"), *source.glob("*.jpg")]:
        with Image.open(file) as photo:
            photo.save(folder / "before" / f"{file.stem}.png")
            edges = photo.convert("L").filter(ImageFilter.GaussianBlur(1.5)).filter(ImageFilter.CONTOUR)
        ImageOps.autocontrast(edges, cutoff=2).save(folder / "after" / f"{file.stem}.png")


class Derived(NamedTuple):
    """Data that is made from one of `public_data.DATASETS`."""

    source: str
    write: Callable[[Path, Path], None]
    change: str  # What was done to the source, as its credit must say.


DERIVED = {
    "cards": Derived("restaurants", write_cards, "Its facts are printed on cards here."),
    "calls": Derived("restaurants", write_tool_calls, "Its facts are turned into tool calls here."),
    "pairs": Derived("restaurants", write_pairs, "The rejected answers are its sentences for other restaurants."),
    "galaxies": Derived("photos", write_galaxies, "NASA's Hubble Deep Field is cut into tiles here."),
    "sketches": Derived("photos", write_sketches, "The sketches are made from them by a filter."),
}
