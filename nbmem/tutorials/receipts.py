"""Draws made-up receipts, with the JSON that a model is to read from each. They need no download and no licence."""

import csv
import datetime
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Read this receipt as JSON, with the keys shop, date, total and paid_by."
WIDTH_PIXELS = 384
MARGIN_PIXELS = 24
_PLACES = (
    "Harbour",
    "Maple",
    "Corner",
    "Station",
    "Willow",
    "Market",
    "Castle",
    "River",
    "Orchard",
    "Summit",
    "Bridge",
)
_TRADES = ("Bakery", "Grocer", "Cafe", "Books", "Hardware", "Deli", "Pharmacy", "Florist", "Kitchen", "Stores")
_GOODS = ("Bread", "Coffee", "Apples", "Notebook", "Soap", "Cheese", "Batteries", "Tea", "Candle", "Rice", "Tape")
_PAYMENTS = ("cash", "card", "voucher")


def write_receipts(folder: str | Path, count: int, seed: int = 0) -> Path:
    """Write so many receipts and their `metadata.csv` into a folder, and return it. Another seed gives others."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "question", "answer"])
        for number in range(count):
            picture, fields = draw_receipt(random.Random(f"{seed} {number}"))
            name = f"receipt-{number:04}.png"
            picture.save(folder / name)
            table.writerow([name, QUESTION, json.dumps(fields)])
    return folder


def draw_receipt(rng: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """Return a receipt and its fields. The total stands among other amounts, so it has to be found as well as read."""
    prices_cents = {name: rng.randrange(60, 2500) for name in rng.sample(_GOODS, rng.randint(2, 5))}
    subtotal_cents = sum(prices_cents.values())
    tax_cents = round(0.08 * subtotal_cents)
    fields = {
        "shop": f"{rng.choice(_PLACES)} {rng.choice(_TRADES)}",
        "date": str(datetime.date(2022, 1, 1) + datetime.timedelta(rng.randrange(4 * 365))),
        "total": _amount(subtotal_cents + tax_cents),
        "paid_by": rng.choice(_PAYMENTS),
    }
    lines = [
        (fields["date"], f"{rng.randrange(8, 21):02}:{rng.randrange(60):02}"),
        ("", ""),
        *((name, _amount(cents)) for name, cents in prices_cents.items()),
        ("", ""),
        ("Subtotal", _amount(subtotal_cents)),
        ("Tax", _amount(tax_cents)),
        ("TOTAL", fields["total"]),
        ("Paid by", fields["paid_by"]),
    ]
    return draw_page(fields["shop"], lines, rng), fields


def draw_page(title: str, lines: list[tuple[str, str]], rng: random.Random) -> Image.Image:
    """Print the title in the middle, and each line's two texts at the edges, on slightly tilted and tinted paper."""
    font_pixels = rng.randint(19, 24)
    line_pixels = round(1.4 * font_pixels)
    paper = tuple(rng.randint(232, 255) for _ in range(3))
    ink = (rng.randint(0, 70),) * 3
    picture = Image.new("RGB", (WIDTH_PIXELS, 2 * MARGIN_PIXELS + (len(lines) + 2) * line_pixels), paper)
    pen = ImageDraw.Draw(picture)
    pen.text((WIDTH_PIXELS / 2, MARGIN_PIXELS), title, ink, ImageFont.load_default(font_pixels + 8), anchor="ma")
    font = ImageFont.load_default(font_pixels)
    for index, (left, right) in enumerate(lines):
        top = MARGIN_PIXELS + (index + 2) * line_pixels
        pen.text((MARGIN_PIXELS, top), left, ink, font)
        pen.text((WIDTH_PIXELS - MARGIN_PIXELS, top), right, ink, font, anchor="ra")
    return picture.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=paper)


def _amount(cents: int) -> str:
    return f"{cents / 100:.2f}"
