"""Small pieces of HTML. Arguments called `text` are escaped here, and `html` ones are trusted.

Saved outputs are also read on GitHub and in notebooks that are not trusted, where styles and scripts are stripped. So
whatever has a colour or a length is a picture, and whatever has columns is a real table.
"""

import functools
import io
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from PIL import Image

from nbmem.files import printable
from nbmem.ui.style import PAGE_STYLE, ROOT_CLASSES
from nbmem.units import format_bytes

COLOURS = {
    "weights": "#4f83e3",
    "gradients": "#f0a23b",
    "optimizer": "#a277e0",
    "activations": "#2fb49b",
    "overhead": "#939aa5",
    "offloaded": "#b5cbf3",
    "limit": "#e5534b",
}
RANK_COLOURS = "#d6336c", "#5c940d", "#0b7285", "#9c6644", "#e8590c", "#5f3dc4", "#868e96", "#c9a400"
BAR_PIXELS = 480  # The width of a bar's picture, and so of the bar itself where there is no style sheet.
KEY_PIXELS = 9
_TRACK_COLOUR = "#88888833"


def rank_colour(rank: int) -> str:
    """Return the colour of a rank, or of a run among several."""
    return RANK_COLOURS[rank % len(RANK_COLOURS)]


def plain(text: object) -> str:
    """Escape text for HTML. Bytes of a file's name that are not UTF-8 are escaped too."""
    return escape(printable(str(text)))


def with_code(text: str) -> str:
    """Escape a sentence of nbmem's own, and set what it has in backticks as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", plain(text))


def div(kind: str, *html: str) -> str:
    """Wrap HTML in a div of the class `nbmem-KIND`."""
    return f'<div class="nbmem-{kind}">{"".join(html)}</div>'


def page(*html: str) -> str:
    """Return the HTML of a whole output, with the style sheet, as Colab isolates each cell's output."""
    return f'{PAGE_STYLE}<div class="{ROOT_CLASSES}">{div("stack", *html)}</div>'


def quiet(text: object) -> str:
    """Return text in a faded colour."""
    return f'<span class="nbmem-quiet">{plain(text)}</span>'


def note(text: object, tone: str = "plain") -> str:
    """Return text in a box, whose tone is plain, good, warning or bad."""
    return f'<blockquote class="nbmem-note nbmem-{tone}">{plain(text)}</blockquote>'


def heading(text: str, beside_html: str = "") -> str:
    """Return a bold title, with something at the right end of its line."""
    return _titled(f"<b>{plain(text)}</b>", beside_html)


def title(text: str, beside_html: str = "") -> str:
    """Return a larger `heading`, for a whole card."""
    return _titled(f'<b class="nbmem-title">{plain(text)}</b>', beside_html)


def _titled(title_html: str, beside_html: str) -> str:
    if not beside_html:
        return div("spread", title_html)
    return div("spread", title_html, '<span class="nbmem-unstyled">: </span>', f"<span>{beside_html}</span>")


def explanation(text: str) -> str:
    """Return a sentence of help, in small type."""
    return div("help", plain(text))


def folded(text: str, html: str, tone: str = "") -> str:
    """Return a title that shows `html` on a click. With a tone it looks like a `note`."""
    kind = f' class="nbmem-note nbmem-{tone}"' if tone else ""
    return f"<details{kind}><summary>{plain(text)}</summary>{html}</details>"


def table(rows_html: Sequence[Sequence[str]], scrolls: bool = False) -> str:
    """Return a table of these cells, row by row."""
    if not rows_html:
        return ""
    rows = ("".join(f'<td align="left">{cell}</td>' for cell in row) for row in rows_html)
    html = f"<table cellpadding=4><tbody>{''.join(f'<tr>{row}</tr>' for row in rows)}</tbody></table>"
    return div("scrolls", html) if scrolls else html


def bar(amounts: Mapping[str, float], limit: float, thin: bool = False, whole: float = 0) -> str:
    """Return a bar of stacked amounts, each named by its key in `COLOURS`. A red line marks a limit that they pass.

    Bars that are given the same `whole`, which is what the full width stands for, are drawn to one scale.
    """
    total = sum(amounts.values())
    pixels_per_unit = BAR_PIXELS / (whole or max(total, limit) or 1)
    height = 7 if thin else 18
    picture = Image.new("RGBA", (BAR_PIXELS, height))

    def paint(colour: str, start: float, end: float) -> None:
        picture.paste(colour, (round(start * pixels_per_unit), 0, round(end * pixels_per_unit), height))

    paint(_TRACK_COLOUR, 0, limit or whole or 1)
    start = 0.0
    for name, amount in amounts.items():
        paint(COLOURS[name], start, start + amount)
        start += amount
    if total > limit:
        place = round(limit * pixels_per_unit)
        picture.paste("white", (place - 3, 0, place + 3, height))
        picture.paste(COLOURS["limit"], (place - 2, 0, place + 2, height))
    kind = "bar nbmem-thin" if thin else "bar"
    return picture_html(picture, kind, f"A bar, at {total / (limit or 1):.0%} of its limit")


def picture_html(picture: Image.Image, kind: str, description: str, width: int | None = None) -> str:
    """Return a picture as a PNG inside the page, of the class `nbmem-KIND`. `width` holds where styles are stripped."""
    file = io.BytesIO()
    picture.save(file, "PNG")
    source = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
    return f'<img class="nbmem-{kind}" alt="{plain(description)}" width="{width or picture.width}" src="{source}">'


def legend(entries: Iterable[tuple[str, str]]) -> str:
    """Return a colour key. Each entry is a colour, or its key in `COLOURS`, and a text."""
    keys = (f"<span>{_swatch(COLOURS.get(name, name))}&nbsp;{plain(text)}</span>" for name, text in entries)
    return div("legend", '<span class="nbmem-unstyled"> &nbsp; </span>'.join(keys))


@functools.cache
def _swatch(colour: str) -> str:
    return picture_html(Image.new("RGB", (KEY_PIXELS, KEY_PIXELS), colour), "key", "■")


def sizes_legend(sizes_bytes: Mapping[str, int]) -> str:
    """Return the colour key of a bar of memory, with the size of each category."""
    return legend((name, f"{name} {format_bytes(size)}") for name, size in sizes_bytes.items() if size)


def gauge(text: str, sizes_bytes: Mapping[str, int], limit_bytes: int, thin: bool = False) -> str:
    """Return a titled bar of memory, with its total and its limit in figures."""
    against = f"<b>{format_bytes(sum(sizes_bytes.values()))}</b> {quiet(f'of {format_bytes(limit_bytes)}')}"
    return f"<div>{heading(text, against)}{bar(sizes_bytes, limit_bytes, thin)}</div>"
